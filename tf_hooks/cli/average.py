"""`tf-hooks average`."""

from __future__ import annotations

import argparse

from tf_hooks.cli import output
from tf_hooks.common.formatting import printable
from tf_hooks.storage import urls
from tf_hooks.warm_starting.averaging import average_checkpoints


def run(arguments: argparse.Namespace) -> int:
    path = urls.without_secrets(average_checkpoints(arguments.sources, arguments.output))
    if arguments.json:
        output.print_json({"path": path})
    else:
        print(printable(f"Wrote the mean of {len(arguments.sources)} checkpoints to {path}."))
    return 0
