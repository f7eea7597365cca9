"""`list_checkpoints`."""

from __future__ import annotations

import dataclasses
import re

from tf_hooks.checkpoints import listing, results
from tf_hooks.common import checks
from tf_hooks.storage import files, urls


@dataclasses.dataclass(frozen=True)
class CheckpointInfo:
    """One checkpoint of a folder. It can stand for its path.

    Attributes:
        step: Its global step.
        path: What `start_from`, `warm_start` and `average_checkpoints` take.
        time: When it was written, in seconds since 1970. None for another program's.
        metrics: The results at its step: an epoch's logs, such as `val_loss`, and evaluations, such as `eval/loss`.
        bytes: The size of its files, of which that with frozen weights may be shared with others.
    """

    step: int
    path: str
    time: float | None
    metrics: dict[str, float]
    bytes: int

    def __fspath__(self) -> str:
        return self.path


def list_checkpoints(model_dir: checks.PathLike) -> list[CheckpointInfo]:
    """Returns the checkpoints of a folder, the oldest first. It leaves out those that are damaged or set aside.

    ```python
    model.fit(x, y, epochs=3, validation_split=0.25, callbacks=[tf_hooks.CheckpointSaverHook("runs/a", save_steps=3)])
    best = min(tf_hooks.list_checkpoints("runs/a")[1:], key=lambda checkpoint: checkpoint.metrics["val_loss"])
    ```

    Args:
        model_dir: The folder. One that does not exist has none.

    Raises:
        OSError: If the folder cannot be read.
    """
    directory = urls.checked("model_dir", model_dir)
    entries = files.names_in(directory)
    known = results.of_evaluations(directory, results.evaluations_among(entries))
    if results.NAME in entries:
        known = results.merged(results.read(directory), known)
    found = []
    for checkpoint in listing.among(directory, entries):
        if checkpoint.damage is None and checkpoint.step is not None:
            own = filter(re.compile(re.escape(checkpoint.name) + r"\.(index|data-\d+-of-\d+)").fullmatch, entries)
            size = sum(files.size(files.join(directory, entry)) or 0 for entry in own)
            metrics = known.get(checkpoint.step, {})
            found.append(
                CheckpointInfo(checkpoint.step, checkpoint.prefix, checkpoint.stamp.get("time"), metrics, size)
            )
    return found
