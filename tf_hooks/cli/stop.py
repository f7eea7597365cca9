"""`tf-hooks stop`."""

from __future__ import annotations

import argparse

from tf_hooks.cli import output
from tf_hooks.status.job_requests import request_stop


def run(arguments: argparse.Namespace) -> int:
    step = request_stop(arguments.directory)
    if arguments.json:
        output.print_json({"step": step})
    else:
        print(f"Stopped at step {step}.")
    return 0
