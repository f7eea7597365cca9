"""`tf-hooks save`."""

from __future__ import annotations

import argparse

from tf_hooks.cli import output
from tf_hooks.status.job_requests import request_save


def run(arguments: argparse.Namespace) -> int:
    step = request_save(arguments.directory)
    if arguments.json:
        output.print_json({"step": step})
    else:
        print(f"Saved step {step}.")
    return 0
