"""Makes the calls of any storage fail on purpose."""

import contextlib
import errno
import functools
import os
import threading
from unittest import mock

import tensorflow as tf

from tf_hooks.storage.fsspec_storage import FsspecStorage
from tf_hooks.storage.local import LocalStorage

_KINDS = (
    "FailedPrecondition NotFound Unavailable DeadlineExceeded ResourceExhausted Aborted Internal Unknown Cancelled "
    "InvalidArgument Unimplemented AlreadyExists DataLoss OutOfRange"
)
#: Those of TensorFlow's file systems.
ERRORS = {kind: functools.partial(getattr(tf.errors, f"{kind}Error"), None, None, "planted") for kind in _KINDS.split()}
ERRORS["EIO"] = functools.partial(OSError, errno.EIO, "planted")

_METHODS = ("info", "entries", "read", "write", "upload", "copy", "remove")
CALLS = [
    *((storage, name) for storage in (LocalStorage, FsspecStorage) for name in _METHODS),
    *((os, name) for name in ("replace", "fsync")),
    *((tf.io.gfile, name) for name in ("copy", "exists", "listdir", "makedirs", "remove", "rmtree", "stat")),
    *((tf.io.gfile.GFile, name) for name in ("read", "write")),
    *((tf.raw_ops, name) for name in ("SaveV2", "RestoreV2")),
    (tf.compat.v1.train, "NewCheckpointReader"),
]


@contextlib.contextmanager
def around_each_call(wrapper):
    """`wrapper(name, call)` stands in for each storage call that is not inside another."""
    inside = threading.local()

    def wrapped(name, original, *arguments, **options):
        if getattr(inside, "call", False):
            return original(*arguments, **options)
        inside.call = True
        try:
            return wrapper(name, lambda: original(*arguments, **options))
        finally:
            inside.call = False

    with contextlib.ExitStack() as stack:
        for owner, name in CALLS:
            call = functools.partial(wrapped, name, getattr(owner, name))
            stack.enter_context(mock.patch.object(owner, name, lambda *a, call=call, **k: call(*a, **k)))
        yield


class FailingCall:
    """Fails storage call number `at`: "once", "once it is done", "for good", or with "all that follow"."""

    def __init__(self, at=None, how="once", error="EIO"):
        self._at, self._how, self._error = at, how, ERRORS[error]
        self.calls = []

    def _call(self, name, call):
        self.calls.append(name)
        if self._at is None or len(self.calls) <= self._at:
            return call()
        first = len(self.calls) == self._at + 1
        if first and self._how == "once it is done":
            with contextlib.suppress(tf.errors.OpError, OSError):
                call()
        if first or self._how == "all that follow" or (self._how == "for good" and name == self.calls[self._at]):
            raise self._error()
        return call()

    @contextlib.contextmanager
    def active(self):
        with (
            mock.patch("time.sleep") as self.sleep,
            mock.patch("tf_hooks.storage.outages.LONGEST_SECS", 1),
            around_each_call(self._call),
        ):
            yield self
