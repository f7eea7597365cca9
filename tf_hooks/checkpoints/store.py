"""A folder of checkpoints with one writer, which a kill at any moment leaves usable."""

from __future__ import annotations

import contextlib
import pathlib
import re
import socket
import time
import uuid
from collections.abc import Callable, Collection, Iterable
from typing import Any

from tf_hooks.checkpoints import checkpoint_format, frozen_weights, iterator_files, listing
from tf_hooks.checkpoints.bundle_reader import INDEX
from tf_hooks.checkpoints.listing import Checkpoint
from tf_hooks.common import log
from tf_hooks.common.unique_names import unique
from tf_hooks.core.api.state import Snapshot, Values
from tf_hooks.storage import files, locks

_LOCK, _OWNER, _STAGING = ".tf_hooks-lock", ".tf_hooks-owner", ".tf_hooks-staging-"
_OWNER_BYTES = 1000
# One each second. NFS has leases of 90 seconds.
_LOCK_TRIES = 120
_OUR_NAME = re.compile(r"(?:model|tf_hooks)\.ckpt-([0-9]+)")


def _this_boot() -> str:
    """Containers on one machine share its locks, and a machine that has started again has none of its old ones."""
    with contextlib.suppress(OSError):
        return pathlib.Path("/proc/sys/kernel/random/boot_id").read_text().strip()
    return socket.gethostname()


def _data_files_among(entries: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for entry in entries:
        for ending in (*checkpoint_format.ONE_FILE, *checkpoint_format.TWO_FILES):
            if entry.endswith(ending):
                found.setdefault(entry.removesuffix(ending), []).append(ending)
    return found


def load_latest(
    directory: str, found: list[Checkpoint] | None = None
) -> tuple[tuple[Checkpoint, Snapshot] | None, list[Checkpoint]]:
    """Returns the newest of our checkpoints that reads whole, and the damaged ones that were passed over.

    Args:
        directory: The folder.
        found: Its checkpoints, if they have been listed.
    """
    found = listing.scan(directory) if found is None else found
    damaged = {one: one.damage for one in found if one.damage and one.step is not None}
    for checkpoint in reversed([one for one in found if one.ours and not one.damage]):
        try:
            snapshot = checkpoint_format.read(checkpoint.prefix)
        except checkpoint_format.DAMAGE as error:
            damaged[checkpoint] = log.first_line(error)
            continue
        later = [one for one in damaged if one.stamp or (one.step or 0) > snapshot.step]
        if later:
            reasons = "; ".join(f"{one.prefix} is damaged ({damaged[one]})" for one in later)
            log.warn(f"{reasons}. Resuming from {checkpoint.name}.")
        return (checkpoint, snapshot), later
    foreign = [one for one in found if not one.ours and not one.damage and one.step is not None]
    if foreign:
        raise ValueError(
            f"{foreign[-1].prefix} was written by Estimator or another program, so it cannot be resumed. Train in a "
            f"new folder, and warm start from this one: WarmStartHook(WarmStartSettings({directory!r}, "
            "training_state=True)), or warm_start."
        )
    if damaged:
        reasons = "; ".join(f"{one.name}: {why}" for one, why in damaged.items())
        raise ValueError(f"Every checkpoint in {directory} is damaged ({reasons}). Move them away to start afresh.")
    return None, []


class CheckpointStore:
    """Writes and prunes. A checkpoint exists from the moment that its index file has its final name."""

    def __init__(self, directory: str, keep_max: int | None, keep_every_secs: float | None) -> None:
        self._directory = directory
        self._keep_max = keep_max
        self._keep_every_secs = keep_every_secs
        self._token = f"{uuid.uuid4().hex} {_this_boot()}".encode()
        self._lock = contextlib.ExitStack()
        self.is_local = files.is_local(directory)
        self._frozen = frozen_weights.FrozenWeights()
        self._claim()

    def _claim(self) -> None:
        files.make_folder(self._directory)
        try:
            if self.is_local:
                self._take_the_lock()
            files.write_atomically(self._path(_OWNER), self._token)
            self._recover()
            entries = self._entries()
            #: The endings of each checkpoint's data files, by its name.
            self._data = _data_files_among(entries)
            found = [*self._without_an_index(set(entries)), *listing.among(self._directory, entries)]
            #: Our whole checkpoints by name, the oldest first; and those that are damaged or another program's.
            self._good = {one.name: one for one in found if one.ours and not one.damage}
            self._others = {one.name: one for one in found if one.name not in self._good}
            self._iterators = iterator_files.names_among(entries)
            self._prune_iterators()
        except BaseException as error:
            self.close()
            if isinstance(error, BlockingIOError):
                raise self._taken() from None
            raise

    def _take_the_lock(self) -> None:
        """A network disk keeps the lock of a machine that has died until its lease is over."""
        for tries in range(_LOCK_TRIES, -1, -1):
            try:
                self._lock.enter_context(locks.locked(self._path(_LOCK), wait=False))
                return
            except BlockingIOError:
                holder = (files.read_if_there(self._path(_OWNER), _OWNER_BYTES) or b"").partition(b" ")[2]
                if not tries or holder in (b"", _this_boot().encode()):
                    raise
            if tries == _LOCK_TRIES:
                log.info(f"Another machine has the lock on {self._directory}. Waiting for up to {_LOCK_TRIES} s.")
            time.sleep(1)

    def was_deleted(self) -> bool:
        """A folder that cannot be looked at has not been deleted."""
        with contextlib.suppress(files.StorageError):
            return not files.exists(self._path(_OWNER))
        return False

    def _claim_again(self) -> None:
        had = len(self._good)
        self.close()
        self._claim()
        log.warn(
            f"{self._directory} was deleted or emptied during the run, and {had - len(self._good)} checkpoints with "
            "it. It has been made again, and gets a new checkpoint now."
        )

    def close(self) -> None:
        self._lock.close()

    def _path(self, *names: str) -> str:
        return files.join(self._directory, *names)

    def _entries(self) -> list[str]:
        """Lists the folder. We have written a file there, so a listing without that file is the store's mistake."""

        def attempt() -> list[str]:
            entries = files.names_in(self._directory)
            if _OWNER not in entries:
                raise OSError("its listing lacks a file that was just written")
            return entries

        return files.retried(f"list {self._directory}", attempt)

    def _without_an_index(self, entries: set[str]) -> list[Checkpoint]:
        """Only the writer can tell that an index is lost. To a reader, that checkpoint may be on its way in."""
        matches = [_OUR_NAME.fullmatch(name) for name in self._data if name + INDEX not in entries]
        return [
            Checkpoint(self._path(match[0]), match[0], int(match[1]), damage="its index is missing")
            for match in matches
            if match
        ]

    def checkpoints(self) -> list[Checkpoint]:
        """Returns the latest last."""
        return [*self._others.values(), *self._good.values()]

    def _taken(self) -> RuntimeError:
        return RuntimeError(f"Another job is writing checkpoints to {self._directory}. Give each job its own folder.")

    def _recover(self) -> None:
        """Finishes what a killed writer left: a staged index means that its checkpoint is whole."""
        for entry in self._entries():
            if any(files.is_temporary(entry, name) for name in (listing.STATE_FILE, _OWNER)):
                files.remove(self._path(entry))
            elif entry.startswith(_STAGING):
                for staged in files.names_in(self._path(entry)):
                    if staged.endswith(INDEX) and not files.exists(self._path(staged)):
                        self._commit_if_whole(self._path(entry), staged.removesuffix(INDEX))
                files.remove(self._path(entry))

    def _commit_if_whole(self, staging: str, name: str) -> None:
        """An index without all its data is that of a checkpoint which was being deleted."""
        staged = _data_files_among(files.names_in(staging)).get(name, [])
        moved = _data_files_among(self._entries()).get(name, [])
        for endings in (checkpoint_format.ONE_FILE, checkpoint_format.TWO_FILES):
            if set(staged) <= set(endings) <= {*staged, *moved}:
                self._commit(staging, name, endings)
                return
        for ending in moved:
            files.remove(self._path(name + ending))

    def _commit(self, staging: str, name: str, endings: Iterable[str]) -> None:
        """Moves a checkpoint into place, the index last. A killed writer may have moved the data already."""
        for ending in (*endings, INDEX):
            files.rename(files.join(staging, name + ending), self._path(name + ending))
        files.retried(f"flush {self._directory}", lambda: files.sync(self._directory))

    def _new_staging(self) -> str:
        staging = self._path(_STAGING + uuid.uuid4().hex[:8])
        files.make_folder(staging)
        return staging

    def _delete(self, checkpoint: Checkpoint) -> None:
        # The index goes first, so that no reader sees half a checkpoint, and to where `_recover` will find it.
        staging = self._new_staging()
        if files.exists(checkpoint.prefix + INDEX):
            files.rename(checkpoint.prefix + INDEX, files.join(staging, checkpoint.name + INDEX))
        for ending in self._data.pop(checkpoint.name, ()):
            files.remove(checkpoint.prefix + ending)
        files.remove(staging)
        del self._good[checkpoint.name]

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Renames a damaged checkpoint, so that it is neither the latest nor lost."""
        for name in [checkpoint.name + ending for ending in (INDEX, *self._data.pop(checkpoint.name, ()))]:
            if files.exists(self._path(name)):
                files.rename(self._path(name), self._path(unique(name + ".damaged", self._entries())))
        self._good.pop(checkpoint.name, None)
        self._others.pop(checkpoint.name, None)

    def save(
        self,
        snapshot: Snapshot,
        vet: Callable[[Values], None] = lambda values: None,
        keep: Collection[int] = (),
        *,
        again: bool = False,
    ) -> str:
        """Writes a checkpoint durably, prunes, and returns its prefix.

        Args:
            snapshot: What to write.
            vet: Raises for values that must not be saved. It is not asked again about those of an earlier checkpoint.
            keep: The steps of checkpoints that stay, though they are old.
            again: Whether it replaces the latest with the same weights, so that followers need not read it.
        """
        part = self._frozen.part_of(snapshot) if self.is_local else None
        known = part.values if part is not None and part.is_unchanged else {}
        vet({name: replicas for name, replicas in snapshot.values.items() if name not in known})
        # Where there are no locks, the job that started later wins, and this one finds out here.
        owner = files.read_if_there(self._path(_OWNER), _OWNER_BYTES)
        if owner not in (None, self._token):
            raise self._taken()
        if owner is not None:
            try:
                return self._save(snapshot, part, keep, again)
            except OSError:
                if not self.was_deleted():
                    raise
        self._claim_again()
        return self._save(snapshot, part, keep, again)

    def _save(
        self, snapshot: Snapshot, part: frozen_weights.FrozenValues | None, keep: Collection[int], again: bool
    ) -> str:
        foreign = {name for name, other in self._others.items() if not other.damage}
        name = f"model.ckpt-{snapshot.step}"
        if name in foreign:
            name = f"tf_hooks.ckpt-{snapshot.step}"
        stamp = self._good[name].stamp if again and name in self._good else self._stamp()
        endings = checkpoint_format.ONE_FILE if part is None else checkpoint_format.TWO_FILES
        self._iterators.update(name for name, content in snapshot.iterators.items() if content is not None)
        iterator_files.write(self._directory, snapshot.iterators)
        staging = self._stage(
            name, endings, part, checkpoint_format.tensors_of(snapshot, stamp, part.values if part else ())
        )
        if name in self._good:
            self._delete(self._good[name])
        elif name in self._others:
            self.set_aside(self._others[name])
        self._commit(staging, name, endings)
        files.remove(staging)
        self._data[name] = list(endings)
        self._good[name] = Checkpoint(
            self._path(name),
            name,
            snapshot.step,
            True,
            None,
            stamp,
            tuple(snapshot.iterators),
            snapshot.ending == "finished",
        )
        if part is not None:
            self._frozen.note_commit(self._path(name), part)
        self._prune(keep, point=not foreign)
        self._prune_iterators()
        return self._path(name)

    def _stage(
        self, name: str, endings: Iterable[str], part: frozen_weights.FrozenValues | None, tensors: dict[str, Any]
    ) -> str:
        """Returns a new staging folder with the checkpoint in it."""
        staging = self._new_staging()
        # Only finished, synced files get the names that `_recover` trusts.
        partial = files.join(staging, "partial", name)
        earlier = (one.prefix for one in reversed(self._good.values()) if one.name != name and self._keep_max != 1)
        neighbour = next(earlier, None)

        def write() -> None:
            if part is None:
                checkpoint_format.write(partial, tensors)
            else:
                self._frozen.write(partial, part, tensors, neighbour)
            for ending in (*endings, INDEX):
                files.sync(partial + ending)

        try:
            files.retried(f"write {self._path(name)}", write)
            for ending in (*endings, INDEX):
                files.rename(partial + ending, files.join(staging, name + ending))
        except BaseException:
            files.discard(staging)
            raise
        return staging

    def _prune(self, keep: Collection[int], *, point: bool) -> None:
        good = list(self._good.values())
        too_old = good[: -self._keep_max] if self._keep_max else []
        doomed = {one.name: one for one in too_old if not one.stamp["milestone"] and one.step not in keep}
        if point:
            listing.point_at(
                self._directory, [name for name in self._good if name not in doomed], good[-1].stamp["serial"]
            )
        for checkpoint in doomed.values():
            self._delete(checkpoint)

    def _prune_iterators(self) -> None:
        """Keeps those of the latest checkpoint and, in case that is damaged, of the one before."""
        newest = list(self._good.values())[-2:]
        if newest and newest[-1].is_final:
            del newest[:-1]
        unused = self._iterators.difference(*(checkpoint.iterators for checkpoint in newest))
        iterator_files.remove(self._directory, unused)
        self._iterators -= unused

    def _stamp(self) -> dict[str, Any]:
        now = time.time()
        stamps = (checkpoint.stamp for checkpoint in reversed(self._good.values()))
        last = next(stamps, {"serial": 0, "last_milestone": now})
        milestone = self._keep_every_secs is not None and now - last["last_milestone"] >= self._keep_every_secs
        return {
            "serial": last["serial"] + 1,
            "time": now,
            "milestone": milestone,
            "last_milestone": now if milestone else last["last_milestone"],
        }
