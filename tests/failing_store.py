"""Makes the storage calls of TensorFlow fail on purpose."""

import contextlib
import errno
import functools
from unittest import mock

import tensorflow as tf

_KINDS = (
    "FailedPrecondition NotFound Unavailable DeadlineExceeded PermissionDenied Unauthenticated ResourceExhausted "
    "Aborted Internal Unknown Cancelled InvalidArgument Unimplemented AlreadyExists DataLoss OutOfRange"
)
ERRORS = {kind: functools.partial(getattr(tf.errors, f"{kind}Error"), None, None, "planted") for kind in _KINDS.split()}
ERRORS["EIO"] = functools.partial(OSError, errno.EIO, "planted")

_CALLS = [
    *((tf.io.gfile, name) for name in ["copy", "exists", "listdir", "makedirs", "remove", "rename", "rmtree", "stat"]),
    *((tf.io.gfile.GFile, name) for name in ("read", "write")),
    *((tf.raw_ops, name) for name in ("SaveV2", "RestoreV2")),
    (tf.compat.v1.train, "NewCheckpointReader"),
]


class Outage:
    """Fails storage call number `at`: "once", "once it is done", "for good", or with "all that follow"."""

    def __init__(self, at=None, how="once", error="Unavailable"):
        self._at, self._how, self._error = at, how, ERRORS[error]
        self.calls = []

    def _call(self, name, original, *arguments, **options):
        self.calls.append(name)
        if self._at is None or len(self.calls) <= self._at:
            return original(*arguments, **options)
        first = len(self.calls) == self._at + 1
        if first and self._how == "once it is done":
            with contextlib.suppress(tf.errors.OpError):
                original(*arguments, **options)
        if first or self._how == "all that follow" or (self._how == "for good" and name == self.calls[self._at]):
            raise self._error()
        return original(*arguments, **options)

    @contextlib.contextmanager
    def active(self):
        with contextlib.ExitStack() as stack:
            self.sleep = stack.enter_context(mock.patch("time.sleep"))
            for owner, name in _CALLS:
                call = functools.partial(self._call, name, getattr(owner, name))
                stack.enter_context(mock.patch.object(owner, name, lambda *a, call=call, **k: call(*a, **k)))
            yield self
