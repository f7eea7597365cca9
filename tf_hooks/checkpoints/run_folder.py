"""A folder of checkpoints, as a run that starts in it sees it."""

from __future__ import annotations

import os
from collections.abc import Collection

from tf_hooks.checkpoints import checkpoint_format, iterator_files, listing, starting_point, store
from tf_hooks.checkpoints.listing import Checkpoint
from tf_hooks.checkpoints.starting_point import StartingPoint
from tf_hooks.common import log
from tf_hooks.core.api.state import Snapshot
from tf_hooks.storage import files, urls

#: Holds the serial number of the checkpoint after which a later fit has begun.
_LATER_FIT = ".tf_hooks-later-fit"


class RunFolder:
    """
    Args:
        directory: The folder.
        writer: The chief's store. Any other task only reads.
        split_shapes: Those of the run's tables that are split over parameter servers.

    Attributes:
        entries: What the folder held when the run began.
        start: Until `go_to_the_start`, what the run sees in place of the folder's own checkpoints.
        loaded: The checkpoint that has been read most lately.
        damaged: Those that were passed over on the way to the latest.
    """

    def __init__(
        self, directory: str, writer: store.CheckpointStore | None, split_shapes: Collection[tuple[int, ...]] = ()
    ) -> None:
        self._directory, self._writer, self._split_shapes = directory, writer, split_shapes
        self.path = urls.canonical(directory)
        self.entries = files.names_in(directory) if writer is None else writer.entries
        self.start: StartingPoint | None = None
        self.loaded: Checkpoint | None = None
        self.damaged: list[Checkpoint] = []

    def _found(self) -> list[Checkpoint]:
        if self.start is not None:
            return self.start.history
        return listing.scan(self._directory) if self._writer is None else self._writer.checkpoints()

    def choose_the_start(self, start_from: int | str | None) -> None:
        """It changes nothing, since the run may yet be refused."""
        found = listing.among(self._directory, self.entries) if self._writer is None else self._found()
        self.start = starting_point.find(self._directory, self.entries, found, start_from)

    def go_to_the_start(self, start_from: int | str | None) -> None:
        """Comes when all workers have loaded what they need."""
        start, self.start = self.start, None
        if self._writer is None:
            return
        if start is not None and start.later:
            folder = self._writer.go_back(start.later)
            log.event(
                f"Going back to step {start.checkpoint.step}. The {len(start.later)} later checkpoints are in {folder}."
            )
        if start is not None and start.mark is not None:
            starting_point.write_mark(self._directory, start.mark)
        elif start_from is None and starting_point.MARK in self.entries:
            files.remove(files.join(self._directory, starting_point.MARK))

    def latest(self) -> Checkpoint | None:
        passed_over = {one.name for one in self.damaged}
        return next(
            (one for one in self._found()[::-1] if one.ours and not one.damage and one.name not in passed_over), None
        )

    def latest_step(self) -> int | None:
        latest = self.latest()
        return None if latest is None else latest.step

    def load_latest(self) -> Snapshot | None:
        if self.start is None:
            loaded, self.damaged = store.load_latest(self._directory, self._found(), self._split_shapes)
        else:
            loaded = self.start.checkpoint, _read_whole(self.start.checkpoint, self._split_shapes)
        if loaded is None:
            return None
        self.loaded, snapshot = loaded
        if self._writer is not None:
            snapshot.iterators = iterator_files.read(os.path.dirname(self.loaded.prefix), snapshot.iterators)
        return snapshot

    def load(self, step: int) -> Snapshot | None:
        for checkpoint in self._found():
            if checkpoint.ours and checkpoint.step == step and not checkpoint.damage:
                try:
                    snapshot, self.loaded = checkpoint_format.read(checkpoint.prefix, self._split_shapes), checkpoint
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


def _read_whole(checkpoint: Checkpoint, split_shapes: Collection[tuple[int, ...]]) -> Snapshot:
    """No other may stand in for one that was asked for."""
    try:
        return checkpoint_format.read(checkpoint.prefix, split_shapes)
    except checkpoint_format.DAMAGE as error:
        raise ValueError(f"{checkpoint.prefix} is damaged ({log.first_line(error)}). Start from another.") from error
