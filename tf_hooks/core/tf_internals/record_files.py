"""Finds the TFRecord file behind an error, which names only an offset."""

from __future__ import annotations

import re
import time
from collections.abc import Collection, Sequence
from typing import NamedTuple

import tensorflow as tf
from tensorflow.python.lib.io import _pywrap_record_io, tf_record

from tf_hooks.core.api import activity

#: What TensorFlow says of a record that is damaged, with its offset or that of its payload.
DAMAGE = re.compile(r"(?:corrupted|truncated) record at ([0-9]+)|inflate\(\) failed|Truncated")
_HEADER_BYTES, _FOOTER_BYTES = 12, 4
_LONGEST_SEARCH_SECS = 120.0


class DamagedFile(NamedTuple):
    path: str
    offset: int
    #: From there to the end; None if the file is compressed.
    bytes_left: int | None


def find(damage: re.Match[str], paths: Sequence[str], compressions: Collection[str]) -> DamagedFile | None:
    """Returns None if no file gives that error again.

    Raises:
        TimeoutError: If there are too many to read.
    """
    deadline = time.monotonic() + _LONGEST_SEARCH_SECS
    searches = [(_at_the_offset, "")] if damage[1] and "" in compressions else []
    searches += [(_from_the_start, compression) for compression in compressions]
    with activity.Doing("input"), activity.excused(2 * _LONGEST_SEARCH_SECS):
        for search, compression in searches:
            for path in paths:
                if time.monotonic() > deadline:
                    raise TimeoutError
                offset = search(path, damage, compression)
                if offset is not None:
                    return DamagedFile(path, offset, None if compression else tf.io.gfile.stat(path).length - offset)
    return None


def _at_the_offset(path: str, damage: re.Match[str], compression: str) -> int | None:
    """Reads one record. That tells only if its header is sound, since no other file has a header just there."""
    offset = int(damage[1]) - _HEADER_BYTES * damage[0].startswith("corrupted")
    try:
        if offset >= 0:
            tf_record.tf_record_random_reader(path).read(offset)
    except (tf.errors.OpError, IndexError) as error:
        if _is_the_same(error, damage):
            return offset
    return None


def _from_the_start(path: str, damage: re.Match[str], compression: str) -> int | None:
    offset = 0
    try:
        for record in _pywrap_record_io.RecordIterator(path, compression):
            offset += _HEADER_BYTES + len(record) + _FOOTER_BYTES
            if damage[1] and offset > int(damage[1]):
                break
    except tf.errors.OpError as error:
        if _is_the_same(error, damage):
            return offset
    return None


def _is_the_same(error: Exception, damage: re.Match[str]) -> bool:
    found = DAMAGE.search(str(error))
    return found is not None and found[0] == damage[0]
