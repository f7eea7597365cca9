"""Whether and why a run stops."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from tf_hooks.core.api.hook_base import StopReason
from tf_hooks.core.supervision.signals import Signals


class StopRequest(NamedTuple):
    """What one worker says about stopping, in a round."""

    #: The step and the words of its reason.
    stop: tuple[int, str] | None
    signal: int | None


class StopState:
    """A stop is first asked for, by a hook or a signal on any worker. Once a round has agreed on it, the run halts.

    Args:
        signals: Those of this process. An evaluation shares them with the training around it.
    """

    def __init__(self, signals: Signals) -> None:
        self.signals = signals
        self._asked: StopReason | None = None
        self._after_step: StopReason | None = None
        self._halted = self._is_firm = False
        self._agreed_signal: int | None = None
        self._over = False

    @property
    def reason(self) -> StopReason | None:
        """The first stop that was asked for."""
        return self._asked

    @property
    def halted(self) -> bool:
        """Whether all workers have agreed to take no more steps."""
        return self._halted

    @property
    def agreed_signal(self) -> int | None:
        """The signal on which all workers have agreed to exit."""
        return self._agreed_signal

    @property
    def interrupted(self) -> bool:
        """Whether this worker knows of a signal."""
        return self.signals.pending is not None

    @property
    def is_firm(self) -> bool:
        """Whether this worker has a cause to stop that cannot be taken back."""
        return self._is_firm or self.interrupted

    def ask(self, reason: StopReason, *, firmly: bool = True) -> None:
        if self._over:
            raise RuntimeError(
                "request_stop came too late: the run has ended. Call it from a hook while the run lasts."
            )
        self._is_firm |= firmly
        if self._asked is None:
            self._asked = reason

    def take_back(self) -> None:
        """Lets the run go on. All workers call this together."""
        self._asked = self._after_step = None
        self._halted = False

    def put_off_until_step_ends(self) -> None:
        """As in Estimator, a stop asked for just before a step takes effect after it."""
        self._after_step = self._after_step or self._asked
        self._asked = None

    def step_ended(self, step: int) -> None:
        if self._after_step is not None:
            waiting, self._after_step = self._after_step, None
            self.ask(StopReason(waiting.hook, step, waiting.reason), firmly=False)

    def stop_request(self) -> StopRequest:
        if self._asked is None:
            return StopRequest(None, self.signals.pending)
        return StopRequest((self._asked.step, str(self._asked)), self.signals.pending)

    def agree(self, stop_requests: Sequence[StopRequest], *, may_halt: bool = True) -> None:
        """Takes in every worker's request, this one's too. Inside a step, the run may not halt yet."""
        for stop, signal in stop_requests:
            if stop is not None:
                self.ask(StopReason(None, *stop), firmly=False)
            if signal is not None:
                self.signals.hear_of(signal)
            if may_halt and (stop is not None or signal is not None):
                self._halted = True
                self._agreed_signal = self._agreed_signal or signal

    def close(self) -> None:
        self._over = True
