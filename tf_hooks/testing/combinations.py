"""The strategies that a test should run under."""

from __future__ import annotations

import contextlib
import itertools
import os
import unittest
from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from tf_hooks.cluster import strategies as cluster_strategies
from tf_hooks.common import checks
from tf_hooks.core.tf_internals import iterators

_DEVICES = {
    "default": [],
    "one_device": ["CPU:0"],
    "mirrored": ["CPU:0", "CPU:1"],
    "one_gpu": ["GPU:0"],
    "mirrored_cpu_gpu": ["CPU:0", "GPU:0"],
    "mirrored_two_gpus": ["GPU:0", "GPU:1"],
}
#: The names that `get_strategy` takes.
STRATEGIES = tuple(_DEVICES)
# The Bazel macro `strategy_py_test` sets this variable.
_TARGET = "TF_HOOKS_STRATEGY"


class _OfAnotherTarget(str):
    """The strategy of a case that another of Bazel's targets runs."""


def set_up_devices() -> None:
    """Splits the CPU into two devices. It works only before TensorFlow's first op; `combinations` calls it."""
    cpu = tf.config.list_physical_devices("CPU")[0]
    if not tf.config.get_logical_device_configuration(cpu):
        with contextlib.suppress(RuntimeError):
            tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)


def get_strategy(name: str) -> tf.distribute.Strategy:
    """Returns a strategy for a test.

    ```python
    with tf_hooks.testing.get_strategy("one_device").scope():
        model = build_model()
    ```

    Args:
        name: One of `STRATEGIES`: "default", "one_device", "mirrored", "one_gpu", "mirrored_cpu_gpu" or
            "mirrored_two_gpus".

    Raises:
        unittest.SkipTest: If it needs a GPU that is not there, or is a case of another target of `strategy_py_test`.
        RuntimeError: If it needs two CPU devices, and TensorFlow has started with one.
        ValueError: If there is no such name.
    """
    if isinstance(name, _OfAnotherTarget):
        raise unittest.SkipTest(f"{_TARGET} is not {name}")
    devices = _DEVICES[checks.one_of("strategy", name, STRATEGIES)]
    set_up_devices()
    gpus = sum(device.startswith("GPU") for device in devices)
    if len(tf.config.list_logical_devices("GPU")) < gpus:
        needed = "1 GPU" if gpus == 1 else f"{gpus} GPUs"
        raise unittest.SkipTest(f"{name} needs {needed}")
    if "CPU:1" in devices and len(tf.config.list_logical_devices("CPU")) < 2:
        raise RuntimeError(
            "TensorFlow started with one CPU device. Call tf_hooks.testing.set_up_devices() before any op."
        )
    if not devices:
        return tf.distribute.get_strategy()
    if len(devices) == 1:
        return iterators.repair_strategy(tf.distribute.OneDeviceStrategy(devices[0]))
    return iterators.repair_strategy(cluster_strategies.mirrored([f"/device:{device}" for device in devices]))


def combinations(strategy: Sequence[str] = STRATEGIES, **axes: Sequence[Any]) -> list[dict[str, Any]]:
    """Returns cases for `parameterized.named_parameters`: each strategy's name with each value of each axis.

    ```python
    from absl.testing import parameterized


    class MyTest(parameterized.TestCase):
        @parameterized.named_parameters(tf_hooks.testing.combinations(steps_per_execution=[1, 4]))
        def test_it(self, strategy, steps_per_execution):
            with tf_hooks.testing.get_strategy(strategy).scope():
                ...
    ```

    Args:
        strategy: The names of the strategies; by default all of `STRATEGIES`.
        **axes: The values of each further argument of the test.

    Raises:
        ValueError: If there is no such strategy.
    """
    set_up_devices()
    names = [checks.one_of("strategy", name, STRATEGIES) for name in strategy]
    if os.environ.get(_TARGET):
        only = checks.one_of(_TARGET, os.environ[_TARGET], STRATEGIES)
        names = [name if name == only else _OfAnotherTarget(name) for name in names]
    grid = {"strategy": names, **axes}
    cases = [dict(zip(grid, values, strict=True)) for values in itertools.product(*grid.values())]
    return [
        {"testcase_name": "_".join([case["strategy"], *(f"{axis}_{case[axis]}" for axis in axes)]), **case}
        for case in cases
    ]


def parametrize(strategy: Sequence[str] = STRATEGIES, **axes: Sequence[Any]) -> Any:
    """Returns `combinations` as a `pytest.mark.parametrize` decorator.

    Args:
        strategy: The names of the strategies; by default all of `STRATEGIES`.
        **axes: The values of each further argument of the test.

    Raises:
        ValueError: If there is no such strategy.
    """
    import pytest

    names = ["strategy", *axes]
    cases = [pytest.param(*map(case.get, names), id=case["testcase_name"]) for case in combinations(strategy, **axes)]
    return pytest.mark.parametrize(names, cases)
