"""Alerts about tensors that hold a NaN or an Inf."""

from __future__ import annotations

import re
import threading
from typing import NamedTuple

from tf_hooks.common import checks


class NumericsAlert(NamedTuple):
    """One sighting of bad values in one tensor.

    Attributes:
        device_name: The device that the tensor was on.
        tensor_name: Its name.
        timestamp: When it was seen, in seconds since 1970.
        nan_count: How many of its values were NaN.
        neg_inf_count: How many were -inf.
        pos_inf_count: How many were +inf.
    """

    device_name: str
    tensor_name: str
    timestamp: float
    nan_count: int
    neg_inf_count: int
    pos_inf_count: int


class AlertSummary(NamedTuple):
    """How many alerts about one tensor had each kind of bad value."""

    device_name: str
    tensor_name: str
    first_timestamp: float
    nan_event_count: int
    neg_inf_event_count: int
    pos_inf_event_count: int


class NumericsAlertRegistry:
    """Sums up the alerts of the first tensors to go bad, which are the ones nearest to the cause.

    ```python
    registry = tf_hooks.NumericsAlertRegistry()
    model.fit(x, y, callbacks=[tf_hooks.HealthPillHook("runs/a", every_n_steps=2, on_alert=registry.register)])
    assert registry.report() == []
    ```

    Args:
        capacity: How many tensors it keeps.

    Raises:
        ValueError: If that is below 1.
    """

    def __init__(self, capacity: int = 100) -> None:
        self._capacity = checks.integer("capacity", capacity)
        self._rows: dict[tuple[str, str], AlertSummary] = {}
        self._lock = threading.Lock()

    def register(self, numerics_alert: NumericsAlert) -> None:
        """Takes in an alert, from any thread.

        Args:
            numerics_alert: The alert.
        """
        device, tensor, timestamp, *counts = numerics_alert
        with self._lock:
            if (device, tensor) in self._rows or len(self._rows) < self._capacity:
                row = self._rows.get((device, tensor), AlertSummary(device, tensor, timestamp, 0, 0, 0))
                totals = (total + bool(count) for total, count in zip(row[3:], counts, strict=True))
                self._rows[device, tensor] = AlertSummary(device, tensor, min(timestamp, row.first_timestamp), *totals)

    def report(
        self, device_name_filter: str | None = None, tensor_name_filter: str | None = None
    ) -> list[AlertSummary]:
        """Sums up what it has taken in.

        Args:
            device_name_filter: A regular expression that must match from the start of a device's name.
            tensor_name_filter: The same for a tensor's.

        Returns:
            A row for each tensor, the earliest first. It has `device_name`, `tensor_name`, `first_timestamp`,
            `nan_event_count`, `neg_inf_event_count` and `pos_inf_event_count`.
        """
        with self._lock:
            rows = sorted(self._rows.values(), key=lambda row: row.first_timestamp)
        return [
            row
            for row in rows
            if re.match(device_name_filter or "", row.device_name)
            and re.match(tensor_name_filter or "", row.tensor_name)
        ]
