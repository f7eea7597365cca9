"""`NanTensorHook`."""

from __future__ import annotations

from tf_hooks.common import log
from tf_hooks.core.api import fetches
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.hook_base import RunContext
from tf_hooks.core.api.session import Session
from tf_hooks.frontends.hook import Hook

#: After the hooks that observe, so that they have logged and dumped the step, and before those that save.
CHECK_ORDER = 10


class NanLossDuringTrainingError(RuntimeError):
    """`NanTensorHook` saw a NaN.

    Args:
        message: What it saw, and on which step.
    """

    def __init__(self, message: str = "NaN loss during training.") -> None:
        super().__init__(message)


class NanTensorHook(Hook):
    """Ends the run after the first step on which a fetch holds a NaN.

    The test runs inside the graph, so long stretches stay long. The update has been applied by then, but is not saved.
    `NumericsGuard` refuses it.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.NanTensorHook()])
    ```

    Args:
        loss_tensor: The fetch.
        fail_on_nan_loss: Whether to raise. Otherwise the run stops.

    Raises:
        NanLossDuringTrainingError: During the run, for a NaN.
        ValueError: As the run starts, if there is no such fetch.
    """

    run_order = CHECK_ORDER

    def __init__(self, loss_tensor: fetches.Fetch = "loss", fail_on_nan_loss: bool = True) -> None:
        super().__init__()
        self._fetch = fetches.checked("loss_tensor", loss_tensor)
        self._fail = fail_on_nan_loss

    def after_create_session(self, session: Session, coord: Session) -> None:
        session.watch_for_nan(self._fetch)

    def after_fault(self, run_context: RunContext, fault: Fault) -> None:
        if not any(fetch is self._fetch for fetch in fault.nans):
            return
        name = getattr(self._fetch, "name", self._fetch)
        what = "A loss" if name == "losses/*" else repr(name)
        message = f"NaN loss during training. {what} is NaN at step {fault.step}."
        if self._fail:
            raise NanLossDuringTrainingError(f"{message} tf_hooks.NumericsGuard can find the cause.")
        log.event(message)
        run_context.request_stop(message)
