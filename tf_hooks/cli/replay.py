"""`tf-hooks replay`."""

from __future__ import annotations

import argparse
import contextlib
import importlib
import os
import runpy
import sys
from typing import Any

from tf_hooks.cli import output
from tf_hooks.numerics import fault_bundles


def _build(reference: str) -> Any:
    """Calls the function that the user named on the command line. A bundle never names code."""
    place, _, name = reference.rpartition(":")
    if not place:
        raise ValueError(f"--model must be FILE.py:FUNCTION or MODULE:FUNCTION. Received: {reference!r}.")
    is_file = place.endswith(".py")
    sys.path.insert(0, os.path.dirname(os.path.abspath(place)) if is_file else os.getcwd())
    names = runpy.run_path(place, run_name="__replay__") if is_file else vars(importlib.import_module(place))
    if not callable(names.get(name)):
        raise ValueError(f"{place} has no function {name!r}. Name the one that returns the compiled model.")
    return names[name]()


def run(arguments: argparse.Namespace) -> int:
    fault_bundles.load(arguments.bundle)
    with contextlib.redirect_stdout(sys.stderr):
        report = fault_bundles.replay(arguments.bundle, _build(arguments.model))
    if arguments.json:
        output.print_json(report.to_json())
    else:
        print(report)
    return int(not report.reproduced)
