"""`HealthPillHook`, and reading back what it wrote."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import checks, log
from tf_hooks.core.api import fetches
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.hook_base import RunContext, RunValues, SessionRunArgs
from tf_hooks.core.api.session import Session
from tf_hooks.core.api.values import Nest, is_off_the_host
from tf_hooks.frontends.hook import Hook
from tf_hooks.health import device_pills, pill_stream, pills
from tf_hooks.health.alerts import NumericsAlert
from tf_hooks.storage import event_files, urls

_EVERYTHING = {"": "outputs/*", "variables": "variables/*", "gradients": "gradients/*"}
_PREFIXES = {"gradients": "gradients/"}
_DOUBLE = tf.float64.as_datatype_enum


class HealthPillHook(Hook):
    """Writes the counts and moments of tensors to an event file, and tells you of each that is not finite.

    A batch that `NumericsGuard` refuses is written too.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.HealthPillHook("runs/a", every_n_steps=2, on_alert=print)])
    ```

    Args:
        logdir: The folder.
        tensors: A list or dict of fetches; by default every layer's output, every weight and every gradient.
        every_n_steps: The steps between two sets of pills.
        on_alert: Gets a `NumericsAlert` for each tensor that holds a NaN or an Inf.

    Raises:
        ValueError: If `every_n_steps` is below 1. As the run starts, if there is no such fetch.
    """

    def __init__(
        self,
        logdir: checks.PathLike,
        tensors: Nest = None,
        *,
        every_n_steps: int = 100,
        on_alert: Callable[[NumericsAlert], Any] | None = None,
    ) -> None:
        super().__init__(every_n_steps=checks.integer("every_n_steps", every_n_steps))
        self._logdir = urls.checked("logdir", logdir)
        self._tensors = None if tensors is None else fetches.tagged("tensors", tensors)
        self._wanted = tf.nest.map_structure(fetches.OnDevice, self._tensors or _EVERYTHING)
        self._on_alert = checks.function("on_alert", on_alert, optional=True)

    def after_create_session(self, session: Session, coord: Session) -> None:
        session.check(self._wanted)
        self._reported = False
        self._writer = session.event_writer(self._logdir)

    def before_run(self, run_context: RunContext) -> SessionRunArgs:
        return SessionRunArgs(self._wanted)

    def after_run(self, run_context: RunContext, run_values: RunValues) -> None:
        self._record(run_context.step, run_values.results)

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        if fault.symptoms:
            self._record(fault.step, run_context.session.run(self._wanted))

    def _record(self, step: int, results: dict[str, Any]) -> None:
        event, alerts = event_files.Event(wall_time=time.time(), step=step), []
        for name, pill in _pills_of(self._by_name(results)):
            numbers = pill.to_array()
            tensor = event.summary.value.add(tag=name, node_name=name + pill_stream.PILL_SUFFIX).tensor
            tensor.dtype, tensor.tensor_content = _DOUBLE, numbers.tobytes()
            tensor.tensor_shape.dim.add(size=len(numbers))
            if not pill.is_finite:
                counts = pill.nan_count, pill.neg_inf_count, pill.pos_inf_count
                alerts.append(NumericsAlert(pill_stream.DEFAULT_DEVICE, name, event.wall_time, *counts))
        if self._writer is not None:
            self._writer.write_event(event)
        if alerts and not self._reported:
            self._reported = True
            log.event(f"step {step}: {len(alerts)} tensors hold a NaN or an Inf, the first {alerts[0].tensor_name}.")
        if self._on_alert is not None:
            for alert in alerts:
                self._on_alert(alert)

    def _by_name(self, results: dict[str, Any]) -> Iterator[tuple[str, Nest]]:
        """Takes apart the dicts that wildcards give."""
        for tag, value in results.items():
            if self._tensors is None:
                yield from ((_PREFIXES.get(tag, "") + name, nest) for name, nest in value.items())
            elif tag.endswith("/*"):
                yield from ((tag.removesuffix("*") + name, nest) for name, nest in value.items())
            else:
                yield tag, value


def _pills_of(nests: Iterable[tuple[str, Nest]]) -> list[tuple[str, pills.HealthPill]]:
    found: list[tuple[str, pills.HealthPill | None]] = []
    on_devices = []
    for name, nest in nests:
        leaves = [nest] if isinstance(nest, np.ndarray) else [x for x in tf.nest.flatten(nest) if x is not None]
        for index, leaf in enumerate(map(pills.stored_values, leaves)):
            full_name = f"{name.removesuffix(':0')}:{index}"
            if is_off_the_host(leaf) and device_pills.can_summarize(leaf):
                found.append((full_name, None))
                on_devices.append(leaf)
            elif pills.is_real(array := pills.as_array(leaf)):
                found.append((full_name, pills.summarize(array, exact=False)))
    from_devices = iter(device_pills.summarize(on_devices))
    return [(name, pill or next(from_devices)) for name, pill in found]


def read_pills(logdir: str) -> Iterator[tuple[int, str, pills.HealthPill]]:
    """Yields the step, tensor name and pill of everything that the hook wrote to a folder."""
    for event in event_files.read_events(logdir):
        for value in event.summary.value:
            if value.node_name.endswith(pill_stream.PILL_SUFFIX):
                name = value.node_name.removesuffix(pill_stream.PILL_SUFFIX)
                yield event.step, name, pills.HealthPill.from_array(tf.make_ndarray(value.tensor))
