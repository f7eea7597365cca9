"""`DumpingDebugWrapper`."""

from __future__ import annotations

import itertools
from collections.abc import Callable
from typing import Any

import tensorflow as tf

from tf_hooks.cluster import run_config
from tf_hooks.common import checks
from tf_hooks.core.api.fetches import Watch
from tf_hooks.core.tf_internals import op_outputs
from tf_hooks.dumps import budget, dump_dir, dump_writer


class DumpingDebugWrapper:
    """Calls a `tf.function`, and dumps its ops' outputs as `DumpingDebugHook` does.

    Call the wrapper as you would the function. Each call is a step, counted on from the last one in the folder.

    ```python
    double = tf_hooks.DumpingDebugWrapper(tf.function(lambda x: tf.multiply(x, 2.0, name="twice")), "dumps")
    double(tf.constant(21.0))
    assert tf_hooks.DebugDumpDir("dumps").get_tensors("twice") == [42.0]
    ```

    Args:
        fn: The function.
        session_root: The folder, or a URL.
        watch_fn: Takes the function's name, and its arguments by position and keyword. It returns what the hook's does.
        max_bytes: The limit on the folder's tensor bytes; by default TFDBG_DISK_BYTES_LIMIT, or else 100 GiB.
        log_usage: Is ignored. TensorFlow's wrapper took it.

    Raises:
        ValueError: If the folder is a file, or the wrapper is called inside a `tf.function`.
        DumpLimitError: From a call whose dump would pass the limit.
    """

    def __init__(
        self,
        fn: Callable[..., Any],
        session_root: checks.PathLike,
        watch_fn: dump_writer.WatchFn | None = None,
        *,
        max_bytes: int | None = None,
        log_usage: Any = None,
    ) -> None:
        self._fn = checks.function("fn", fn)
        self._watch_fn = checks.function("watch_fn", watch_fn, optional=True)
        root = budget.checked_folder("session_root", session_root)
        task = run_config.task_name(run_config.RunConfig())
        self._writer = dump_writer.DumpWriter(root, budget.limit_from(max_bytes), task=task)
        self._steps = itertools.count(1 + max((tensor.step for tensor in dump_dir.stored_in(root)), default=0))
        self._functions: dict[Watch, Any] = {}

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not tf.executing_eagerly():
            raise ValueError("A DumpingDebugWrapper cannot be called inside a tf.function. Wrap the outermost one.")
        debug_ops, watch = dump_writer.ask(
            self._watch_fn, getattr(self._fn, "__name__", "fn"), {**dict(enumerate(args)), **kwargs}
        )
        if watch not in self._functions:
            self._functions[watch] = self._watched(watch)
        result, outputs = self._functions[watch](*args, **kwargs)
        self._writer.write(next(self._steps), debug_ops, outputs)
        return result

    def _watched(self, watch: Watch) -> Any:
        body = getattr(self._fn, "python_function", self._fn)
        pick = tf.autograph.experimental.do_not_convert(op_outputs.pick)

        def watched(*args: Any, **kwargs: Any) -> Any:
            with op_outputs.collecting() as made:
                result = body(*args, **kwargs)
            return result, pick(watch, made)

        function = tf.function(watched)
        signature = getattr(self._fn, "input_signature", None)
        if signature is None:
            return function

        def converted(*args: Any, **kwargs: Any) -> Any:
            specs = zip(args, signature, strict=False)
            tensors = [tf.convert_to_tensor(a, s.dtype) if isinstance(s, tf.TensorSpec) else a for a, s in specs]
            return function(*tensors, **kwargs)

        return converted
