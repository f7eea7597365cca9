"""The results that belong to a folder's checkpoints: the logs of epochs, and those of evaluations."""

from __future__ import annotations

import json
import re
from collections.abc import Iterable
from typing import Any

from tf_hooks.common.formatting import strict_json
from tf_hooks.storage import event_files, files, versioned_json

#: By step and name. Those of an evaluation are named like `eval/loss`.
Results = dict[int, dict[str, float]]
NAME = "tf_hooks_results.json"
#: In the folder of an evaluator task: the step that it has last begun on.
_CLAIM = ".tf_hooks-evaluating"
VERSION, _MOST_BYTES = 1, 2**26
_EVALUATION = re.compile(r"eval(_.+)?")


def read(directory: str) -> Results:
    """Returns those that the saver has heard of."""

    def parse(fields: dict[str, Any]) -> Results:
        by_step = fields["results"].items()
        return {int(step): {name: float(value) for name, value in its.items()} for step, its in by_step}

    return versioned_json.read(files.join(directory, NAME), VERSION, _MOST_BYTES, parse) or {}


def write(directory: str, results: Results) -> None:
    fields = {"version": VERSION, "results": {str(step): its for step, its in results.items()}}
    files.write_atomically(files.join(directory, NAME), json.dumps(strict_json(fields)).encode())


def evaluations_among(entries: Iterable[str]) -> list[str]:
    return list(filter(_EVALUATION.fullmatch, entries))


def of_evaluations(directory: str, folders: Iterable[str], *, only_comparable: bool = False) -> Results:
    found: Results = {}
    for folder in folders:
        for step, its in event_files.read_scalars(
            files.join(directory, folder), only_comparable=only_comparable
        ).items():
            found.setdefault(step, {}).update({f"{folder}/{name}": value for name, value in its.items()})
    return found


def merged(first: Results, second: Results) -> Results:
    return {step: {**first.get(step, {}), **second.get(step, {})} for step in sorted({*first, *second})}


def claim(eval_dir: str, step: int) -> None:
    """Keeps the trainer from deleting a checkpoint that may turn out to be among the best."""
    files.make_folder(eval_dir)
    files.write_atomically(files.join(eval_dir, _CLAIM), str(step).encode())


def claimed(eval_dir: str) -> set[int]:
    content = files.read_if_there(files.join(eval_dir, _CLAIM), 20) or b""
    return {int(content)} if content.isdigit() else set()
