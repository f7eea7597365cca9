"""Distributed iterators that can be dropped while they prefetch.

TensorFlow tops a distributed pipeline with `with_options`. When the iterator goes, it frees that top before it stops
the thread that reads through it, and the process can die of a segmentation fault. Only a pipeline that tf.data does not
rewrite is hit, and Keras makes one of those from arrays. Any real op on top is kept alive by its own iterator.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Iterator
from typing import Any

import tensorflow as tf

from tf_hooks.core.bridge import privates


def _pipelines(dataset: Any) -> list[tf.data.Dataset]:
    if not isinstance(dataset, tf.distribute.DistributedDataset):
        return []
    name = "_datasets" if hasattr(dataset, "_datasets") else "_cloned_datasets"
    privates.require(dataset, name)
    return list(getattr(dataset, name))


def _with_a_lasting_top(pipeline: tf.data.Dataset, *args: Any, **kwargs: Any) -> tf.data.Dataset:
    return type(pipeline).with_options(pipeline, *args, **kwargs).take(-1)


@contextlib.contextmanager
def safe_to_drop(dataset: Any) -> Iterator[None]:
    """Iterators made of `dataset` inside the block can be dropped at any time, also after it."""
    with contextlib.ExitStack() as stack:
        for pipeline in _pipelines(dataset):
            repaired = functools.partial(_with_a_lasting_top, pipeline)
            stack.enter_context(privates.patched(pipeline, "with_options", repaired))
        yield


def repair_strategy(strategy: tf.distribute.Strategy) -> tf.distribute.Strategy:
    """Does the same, for good, to every dataset that `strategy` distributes: those of a bare `fit` too."""

    def distribute(*args: Any, **kwargs: Any) -> Any:
        dataset = type(strategy).experimental_distribute_dataset(strategy, *args, **kwargs)
        for pipeline in _pipelines(dataset):
            vars(pipeline)["with_options"] = functools.partial(_with_a_lasting_top, pipeline)
        return dataset

    vars(strategy)["experimental_distribute_dataset"] = distribute
    return strategy
