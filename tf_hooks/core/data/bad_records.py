"""Tells an error that a record has caused from one of the store or the machine, and leads to that record."""

from __future__ import annotations

import glob
import os
import re
from collections.abc import Container

import tensorflow as tf

from tf_hooks.common import stacks
from tf_hooks.common.redaction import redacted
from tf_hooks.core.api.faults import BadRecord
from tf_hooks.core.data.training_input import Input
from tf_hooks.core.tf_internals import record_files
from tf_hooks.core.tf_internals.pipelines import Pipeline

# Python's ValueError and TypeError come as an InvalidArgumentError, and most others as an UnknownError.
_PYTHONS_OWN = re.compile(r"(Key|Index|UnidentifiedImage|DecompressionBomb)Error|OSError: (image file|broken data)")
_WRAPPING = re.compile(r"\{\{function_node .*?\}\} |Error in user-defined function .*? iterator: \S+ | \[Op:.*")
_NOT_OF_DATA = re.compile("[Cc]ollective|must feed a value")
_NODE = re.compile(r"\{\{node ([^}]+)\}\}")
_NO_CAUSE = re.compile(r"\s|Graph exec|Detected at|<stack|.*root error")
_FRAME = re.compile(r'File "(.+)", line ([0-9]+)')
_LONGEST_ERROR = 300


def caused_by_data(error: BaseException) -> bool:
    """A failing store, a missing file and a lack of memory each have other types."""
    if not isinstance(error, tf.errors.OpError) or _NOT_OF_DATA.search(error.message):
        return False
    if isinstance(error, tf.errors.UnknownError):
        return bool(_PYTHONS_OWN.match(_first_line(error)))
    return isinstance(error, (tf.errors.InvalidArgumentError, tf.errors.DataLossError))


def behind(error: tf.errors.OpError, source: Input, named: Container[object], *, can_jump: bool) -> BadRecord | None:
    """Returns None unless a record is to blame.

    Args:
        error: What the input has raised.
        source: That input.
        named: The files that have been blamed already. Of several with the same damage, another comes first.
        can_jump: Whether indexed data can be opened after the record.
    """
    if not caused_by_data(error):
        return None
    is_generated = source.kind == "python" or source.pipeline.has_a_generator
    record = BadRecord(f"{type(error).__name__}: {_first_line(error)}", ends_the_input=is_generated and not can_jump)
    damage = record_files.DAMAGE.search(error.message) if isinstance(error, tf.errors.DataLossError) else None
    if damage is not None:
        return _with_its_file(record, damage, source.pipeline, named)
    ops = filter(None, map(source.pipeline.op_named, _NODE.findall(error.message)))
    op = next(ops, None)
    if op is None or "PyFunc" in op.type:
        traceback = error.message.rpartition("Traceback (most recent call last)")[2]
        return record._replace(source=stacks.users_code((path, int(line)) for path, line in _FRAME.findall(traceback)))
    return record._replace(
        op_type=op.type, source=stacks.users_code((one.filename, one.lineno) for one in op.traceback)
    )


def _first_line(error: tf.errors.OpError) -> str:
    """In a graph the cause comes after a stack trace, and before any of Python's own."""
    text = _WRAPPING.sub("", error.message.partition("Traceback (most recent call last)")[0])
    text = re.sub(r"^ *\(0\) [A-Z_]+: +", "", text, flags=re.MULTILINE)
    lines = [line for line in text.splitlines() if line.strip() and not _NO_CAUSE.match(line)]
    return redacted(next(iter(lines), text.strip()))[:_LONGEST_ERROR].rstrip(". ")


def _with_its_file(
    record: BadRecord, damage: re.Match[str], pipeline: Pipeline, named: Container[object]
) -> BadRecord | None:
    """Where all the files are sound on a second reading, it was the store that failed."""
    strings = sorted(
        os.fsdecode(string) for string in pipeline.strings() if 0 < len(string) < 4096 and b"\0" not in string
    )
    paths = sorted((path for string in strings for path in _files_meant_by(string)), key=named.__contains__)
    compressions: list[str] = [kind for kind in ("GZIP", "ZLIB") if kind in strings] or [""]
    try:
        found = record_files.find(damage, paths, compressions)
    except TimeoutError:
        return record
    if found is None:
        return None if paths else record
    return record._replace(file=found.path, offset=found.offset, bytes_lost=found.bytes_left)


def _files_meant_by(string: str) -> list[str]:
    if "://" in string or os.path.isfile(string):
        return [string]
    return sorted(filter(os.path.isfile, glob.glob(string))) if "*" in string else []
