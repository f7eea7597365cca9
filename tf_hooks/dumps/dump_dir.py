"""`DebugDumpDir`."""

from __future__ import annotations

import collections
import contextlib

import numpy as np

from tf_hooks.common import checks
from tf_hooks.dumps import budget, dump_format
from tf_hooks.storage import files


def stored_in(root: str) -> list[dump_format.DumpedTensor]:
    found: list[dump_format.DumpedTensor] = []
    for _, path in budget.dump_files(budget.sizes_under(root)):
        with contextlib.suppress(FileNotFoundError):
            found += dump_format.scan(path)
    return sorted(found, key=lambda tensor: tensor.step)


class DebugDumpDir:
    """The dumps in a folder, as they are now. Values are read only when asked for.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.DumpingDebugHook("dumps", every_n_steps=2)])
    dumps = tf_hooks.DebugDumpDir("dumps")
    print(dumps.steps, dumps.bytes_used, dumps.first_bad(), dumps.get_tensors(dumps.nodes()[0], step=2))
    ```

    Args:
        path: The `session_root` of a hook or a wrapper.

    Attributes:
        tensors: Each dumped tensor, with its `step`, `name`, `node_name`, `op_type`, `dtype` and `shape`, and a
            `read()`.

    Raises:
        FileNotFoundError: If there is no such folder.
        FormatVersionError: If a later release wrote the dumps.
    """

    def __init__(self, path: checks.PathLike) -> None:
        self._root = budget.checked_folder("path", path)
        if not files.is_folder(self._root):
            raise FileNotFoundError(f"There is no folder {self._root}. Give the session_root of a dump.")
        self.tensors = stored_in(self._root)
        self._by_name = collections.defaultdict(list)
        for tensor in self.tensors:
            self._by_name[tensor.node_name].append(tensor)
            self._by_name[tensor.name].append(tensor)

    @property
    def steps(self) -> list[int]:
        """The steps that were dumped."""
        return list(dict.fromkeys(tensor.step for tensor in self.tensors))

    @property
    def bytes_used(self) -> int:
        """The tensor bytes that count against the limit, those of fault bundles included."""
        return sum(map(dump_format.tensor_bytes_in, budget.sizes_under(self._root)))

    def nodes(self) -> list[str]:
        """Returns the names of the dumped nodes, in the order of the graph."""
        return list(dict.fromkeys(tensor.node_name for tensor in self.tensors))

    def get_tensors(self, node_name: str, step: int | None = None, *, debug_op: str | None = None) -> list[np.ndarray]:
        """Returns a node's values in the order of the steps. A pill comes as its array.

        Args:
            node_name: A node, or one output of it such as `name:1`.
            step: Leaves out the other steps.
            debug_op: Leaves out what another debug op dumped.

        Raises:
            ValueError: If no such node was dumped.
        """
        if node_name not in self._by_name:
            raise ValueError(
                f"No node {node_name!r} was dumped in {self._root}. {checks.nearest(node_name, self.nodes())}"
            )
        found = self._by_name[node_name]
        return [
            tensor.read() for tensor in found if step in (None, tensor.step) and debug_op in (None, tensor.debug_op)
        ]

    def first_bad(self) -> dump_format.DumpedTensor | None:
        """Returns the earliest of `tensors` with a NaN or an Inf, but for constants, which have them on purpose."""
        return next((tensor for tensor in self.tensors if tensor.bad and tensor.op_type != "Const"), None)
