"""A folder of checkpoints, as a run that starts in it sees it."""

from __future__ import annotations

from tf_hooks.checkpoints import checkpoint_format, iterator_files, listing, store
from tf_hooks.checkpoints.listing import Checkpoint
from tf_hooks.core.api.state import Snapshot
from tf_hooks.storage import files, urls

#: Holds the serial number of the checkpoint after which a later fit has begun.
_LATER_FIT = ".tf_hooks-later-fit"


class RunFolder:
    """
    Args:
        directory: The folder.
        writer: The chief's store. Any other task only reads.

    Attributes:
        loaded: The checkpoint that has been read most lately.
        damaged: Those that were passed over on the way to the latest.
    """

    def __init__(self, directory: str, writer: store.CheckpointStore | None) -> None:
        self._directory, self._writer = directory, writer
        self.path = urls.canonical(directory)
        self.loaded: Checkpoint | None = None
        self.damaged: list[Checkpoint] = []

    def _found(self) -> list[Checkpoint]:
        return listing.scan(self._directory) if self._writer is None else self._writer.checkpoints()

    def latest(self) -> Checkpoint | None:
        passed_over = {one.name for one in self.damaged}
        return next(
            (one for one in self._found()[::-1] if one.ours and not one.damage and one.name not in passed_over), None
        )

    def latest_step(self) -> int | None:
        latest = self.latest()
        return None if latest is None else latest.step

    def load_latest(self) -> Snapshot | None:
        loaded, self.damaged = store.load_latest(self._directory, self._found())
        if loaded is None:
            return None
        self.loaded, snapshot = loaded
        if self._writer is not None:
            snapshot.iterators = iterator_files.read(self._directory, snapshot.iterators)
        return snapshot

    def load(self, step: int) -> Snapshot | None:
        for checkpoint in self._found():
            if checkpoint.ours and checkpoint.step == step and not checkpoint.damage:
                try:
                    snapshot, self.loaded = checkpoint_format.read(checkpoint.prefix), checkpoint
                except checkpoint_format.DAMAGE:
                    return None
                return snapshot
        return None

    def _mark(self) -> bytes | None:
        latest = self.latest()
        return None if latest is None else f"{latest.stamp['serial']} {latest.stamp['time']}".encode()

    def note_a_later_fit(self) -> None:
        mark = self._mark() if self._writer is not None else None
        if mark is not None:
            files.write(files.join(self._directory, _LATER_FIT), mark)

    def has_a_later_fit(self) -> bool:
        content = files.read_if_there(files.join(self._directory, _LATER_FIT), 100)
        return content is not None and content == self._mark()
