"""Reading past batches that a run has used already."""

from __future__ import annotations

import itertools
import time
import zlib
from collections.abc import Callable, Iterator
from typing import Any

import tensorflow as tf

from tf_hooks.core.api import activity
from tf_hooks.core.api.values import Nest

_CHUNK = 200


def skip(iterator: Iterator[Nest], wanted: int, gives_up: Callable[[int, float], bool]) -> tuple[int, bool]:
    """Returns how many batches it has skipped, and whether the data ended first.

    Args:
        iterator: One of `tf.data`, or of Python.
        wanted: How many to skip.
        gives_up: Is asked now and then, with the batches skipped and the seconds spent.
    """
    # TensorFlow warns when one piece of code is traced often, unless each trace is asked for by name.
    skip_in_graph = None
    if wanted and hasattr(iterator, "get_next_as_optional"):
        count_spec = tf.TensorSpec((), tf.int32)
        skip_in_graph = tf.function(_skip_in_graph, autograph=False).get_concrete_function(iterator, count_spec)
    done, started = 0, time.monotonic()
    while done < wanted:
        count = min(_CHUNK, wanted - done, 8 + done)
        if skip_in_graph is not None:
            skipped = int(skip_in_graph(iterator, tf.constant(count)))
        else:
            skipped = sum(1 for _ in itertools.islice(iterator, count))
        if done == 0:
            # The first call has paid for filling buffers, which says nothing of the rest.
            started = time.monotonic()
        done += skipped
        activity.note_progress()
        if skipped < count:
            return done, True
        if done < wanted and gives_up(done, time.monotonic() - started):
            break
    return done, False


def _skip_in_graph(iterator: tf.data.Iterator, count: tf.Tensor) -> tf.Tensor:
    def body(done: tf.Tensor, _: tf.Tensor) -> tuple[tf.Tensor, tf.Tensor]:
        found = iterator.get_next_as_optional().has_value()
        return done + tf.cast(found, tf.int32), found

    return tf.while_loop(lambda done, found: found & (done < count), body, (tf.constant(0), tf.constant(True)))[0]


def fingerprint(flat: list[tf.Tensor]) -> list[Any]:
    """Returns the shapes of a batch and a checksum, by which a replay can tell that it has come to the same one."""
    shapes = repr([tensor.shape.as_list() for tensor in flat])
    return [shapes, zlib.crc32(tf.io.serialize_tensor(flat[0]).numpy())]
