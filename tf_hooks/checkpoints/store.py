"""A folder of checkpoints with one writer, which a kill at any moment leaves usable."""

from __future__ import annotations

import functools
import itertools
import os
import re
import time
from collections.abc import Callable, Collection, Iterable
from typing import Any, NamedTuple

from tf_hooks.checkpoints import (
    checkpoint_format,
    failure_note,
    frozen_weights,
    iterator_files,
    listing,
    ownership,
    results,
    starting_point,
)
from tf_hooks.checkpoints.bundle_reader import INDEX
from tf_hooks.checkpoints.frozen_weights import FrozenValues
from tf_hooks.checkpoints.listing import Checkpoint
from tf_hooks.common import log
from tf_hooks.common.unique_names import unique
from tf_hooks.core.api.state import Snapshot, Values
from tf_hooks.storage import files
from tf_hooks.storage.commit import Committer, Group
from tf_hooks.storage.outages import Outage

_OUR_NAME = re.compile(r"(?:model|tf_hooks)\.ckpt-([0-9]+)")
#: Takes the steps of all the checkpoints, and returns some.
Keep = Callable[[list[int]], Collection[int]]
#: The small files that only the folder's owner writes. A kill can leave a temporary copy of each.
_REWRITTEN = (listing.STATE_FILE, ownership.OWNER, results.NAME, starting_point.MARK, failure_note.NAME)
#: Where the writer of formats 1 and 2 staged a checkpoint.
_OLD_STAGING = re.compile(r"\.tf_hooks-staging-[0-9a-f]{8}")


def _data_files_among(entries: Iterable[str]) -> dict[str, list[str]]:
    found: dict[str, list[str]] = {}
    for entry in sorted(entries):
        if ending := checkpoint_format.ANY_DATA.search(entry):
            found.setdefault(entry.removesuffix(ending[0]), []).append(ending[0])
    return found


def load_latest(
    directory: str, found: list[Checkpoint] | None = None, split_shapes: Collection[tuple[int, ...]] = ()
) -> tuple[tuple[Checkpoint, Snapshot] | None, list[Checkpoint]]:
    """Returns the newest of our checkpoints that reads whole, and the damaged ones that were passed over.

    Args:
        directory: The folder.
        found: Its checkpoints, if they have been listed.
        split_shapes: Those of the tensors to leave in the files.
    """
    found = listing.scan(directory) if found is None else found
    damaged = {one: one.damage for one in found if one.damage and one.step is not None}
    for checkpoint in reversed([one for one in found if one.ours and not one.damage]):
        try:
            snapshot = checkpoint_format.read(checkpoint.prefix, split_shapes)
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


class _Staged(NamedTuple):
    """A checkpoint that has been written, and is yet to be put in its place."""

    checkpoint: Checkpoint
    folder: str
    frozen: FrozenValues | None
    #: Those of its data files.
    endings: list[str]

    @classmethod
    def of(cls, checkpoint: Checkpoint, folder: str, frozen: FrozenValues | None) -> _Staged:
        endings = _data_files_among(files.names_in(folder)).get(checkpoint.name, list(checkpoint_format.ONE_FILE))
        return cls(checkpoint, folder, frozen, endings)


class CheckpointStore:
    """Writes and prunes. A checkpoint exists from the moment that its index file has its final name."""

    def __init__(self, directory: str, keep_max: int | None, keep_every_secs: float | None) -> None:
        self._directory = directory
        self._keep_max = keep_max
        self._keep_every_secs = keep_every_secs
        self.is_on_a_disk = files.abilities(directory).is_a_disk
        self.outage = Outage(directory, "The checkpoints so far are safe, and saving goes on when it is back.")
        self._ownership, self._committer = ownership.Ownership(directory), Committer(directory)
        self._frozen = frozen_weights.FrozenWeights()
        self._claim()

    def _claim(self) -> None:
        try:
            self._ownership.claim()
            #: What the folder held when it was claimed.
            self.entries = entries = self._recovered_entries()
            #: The endings of each checkpoint's data files, by its name.
            self._data = _data_files_among(entries)
            found = [*self._without_an_index(set(entries)), *listing.among(self._directory, entries)]
            #: Our whole checkpoints by name, the oldest first; and those that are damaged or another program's.
            self._good = {one.name: one for one in found if one.ours and not one.damage}
            self._others = {one.name: one for one in found if one.name not in self._good}
            self._iterators = iterator_files.names_among(entries)
            self._drop([])
        except BaseException:
            self.close()
            raise

    def was_deleted(self) -> bool:
        return self._ownership.was_deleted()

    def _claim_again(self) -> None:
        had = len(self._good)
        self._ownership.release()
        self._claim()
        log.warn(
            f"{self._directory} was deleted or emptied during the run, and {had - len(self._good)} checkpoints with "
            "it. It has been made again, and gets a new checkpoint now."
        )

    def close(self) -> None:
        self._committer.close()
        self._ownership.release()

    def _path(self, *names: str) -> str:
        return files.join(self._directory, *names)

    def _entries(self) -> list[str]:
        """Lists the folder. We have written a file there, so a listing without that file is the store's mistake."""

        def attempt() -> list[str]:
            entries = files.names_in(self._directory)
            if ownership.OWNER not in entries:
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

    def _recovered_entries(self) -> list[str]:
        """Clears up after a killed writer, and returns what the folder then holds."""
        entries = self._entries()
        has_changed = self._committer.recover(entries)
        for entry in entries:
            if any(files.is_temporary(entry, name) for name in _REWRITTEN):
                files.remove(self._path(entry))
            elif _OLD_STAGING.fullmatch(entry):
                self._finish_an_old_save(self._path(entry), entries)
                has_changed = True
        return self._entries() if has_changed else entries

    def _finish_an_old_save(self, staging: str, entries: list[str]) -> None:
        """There a staged index meant a whole checkpoint or, without its data, one that was being deleted."""
        staged = files.names_in(staging)
        for name in (entry.removesuffix(INDEX) for entry in staged if entry.endswith(INDEX) and entry not in entries):
            endings = tuple(sorted(set(_data_files_among([*staged, *entries]).get(name, ()))))
            if endings in (checkpoint_format.ONE_FILE, checkpoint_format.TWO_FILES):
                for ending in (*endings, INDEX):
                    files.move(files.join(staging, name + ending), self._path(name + ending))
            else:
                files.remove(*(self._path(name + ending) for ending in endings))
        files.remove_folder(staging)

    def _group(self, name: str) -> Group:
        return [name + ending for ending in (*self._data.get(name, ()), INDEX)]

    def set_aside(self, checkpoint: Checkpoint) -> None:
        """Renames a damaged checkpoint, so that it is neither the latest nor lost."""
        for name in reversed(self._group(checkpoint.name)):
            files.move(self._path(name), self._path(unique(name + ".damaged", self._entries())))
        self._forget(checkpoint)

    def _forget(self, checkpoint: Checkpoint) -> None:
        for known in (self._data, self._good, self._others):
            known.pop(checkpoint.name, None)

    def go_back(self, later: list[Checkpoint]) -> str:
        """Moves checkpoints into a folder of their own, and returns that. A try that was cut short ends in the same."""
        names = [name for checkpoint in later for name in self._group(checkpoint.name)]
        names = [name for name in names if name in self.entries]
        folders = (self._path(f"set_aside-{number}") for number in itertools.count(1))
        folder = next(one for one in folders if set(files.names_in(one)).isdisjoint(names))
        files.make_folder(folder)
        for name in names:
            files.move(self._path(name), files.join(folder, name))
        for checkpoint in later:
            self._forget(checkpoint)
        if not self._foreign():
            listing.point_at(self._directory, list(self._good), [*self._good.values()][-1].stamp["serial"])
        return folder

    def save(
        self,
        snapshot: Snapshot,
        vet: Callable[[Values], None] = lambda values: None,
        keep: Keep = lambda steps: (),
        *,
        again: bool = False,
        before_upload: Callable[[], None] = lambda: None,
    ) -> str:
        """Writes a checkpoint durably, prunes, and returns its prefix. It waits for a store that is down.

        Args:
            snapshot: What to write.
            vet: Raises for values that must not be saved. It is not asked again about those of an earlier checkpoint.
            keep: Chooses the checkpoints that stay, though they are old.
            again: Whether it replaces the latest with the same weights, so that followers need not read it.
            before_upload: Is called once a checkpoint for a store is in local scratch, and the values are not needed.
        """
        frozen = self._frozen.part_of(snapshot)
        known = frozen.values if frozen is not None and frozen.is_unchanged else {}
        vet({name: replicas for name, replicas in snapshot.values.items() if name not in known})
        checkpoint = self._describe(snapshot, again)
        action, write = f"write {checkpoint.prefix}", functools.partial(self._write, checkpoint, snapshot, frozen)
        if not files.abilities(self._directory).rename:
            with self._committer.staged(action, write) as folder:
                before_upload()
                publish = functools.partial(self._publish, _Staged.of(checkpoint, folder, frozen), snapshot, keep)
                self._even_if_deleted(publish)
            return checkpoint.prefix

        def write_and_publish() -> None:
            self._ownership.check()
            with self._committer.staged(action, write) as folder:
                self._publish(_Staged.of(checkpoint, folder, frozen), snapshot, keep)

        self._even_if_deleted(write_and_publish)
        return checkpoint.prefix

    def _even_if_deleted(self, save: Callable[[], None]) -> None:
        try:
            save()
        except OSError as error:
            if not isinstance(error, ownership.FolderDeletedError) and not (self.is_on_a_disk and self.was_deleted()):
                raise
            self._claim_again()
            save()

    def _describe(self, snapshot: Snapshot, again: bool) -> Checkpoint:
        name = f"model.ckpt-{snapshot.step}"
        if name in self._foreign():
            name = f"tf_hooks.ckpt-{snapshot.step}"
        stamp = self._good[name].stamp if again and name in self._good else self._stamp()
        is_final = snapshot.ending == "finished"
        return Checkpoint(self._path(name), name, snapshot.step, True, None, stamp, tuple(snapshot.iterators), is_final)

    def _foreign(self) -> set[str]:
        return {name for name, other in self._others.items() if not other.damage}

    def _write(self, checkpoint: Checkpoint, snapshot: Snapshot, frozen: FrozenValues | None, folder: str) -> None:
        prefix = os.path.join(folder, checkpoint.name)
        tensors = checkpoint_format.tensors_of(snapshot, checkpoint.stamp, frozen.values if frozen else ())
        if frozen is None:
            checkpoint_format.write(prefix, tensors)
        else:
            earlier = [one.prefix for one in self._good.values() if one.name != checkpoint.name and self._keep_max != 1]
            self._frozen.write(prefix, frozen, tensors, earlier[-1] if earlier else None)

    def _patiently(self, action: Callable[..., object], *arguments: object) -> None:
        def attempt() -> None:
            if self.outage.is_under_way:
                # Another job may have begun since the last try.
                self._ownership.check()
            action(*arguments)

        self.outage.outlast(attempt)

    def _publish(self, staged: _Staged, snapshot: Snapshot, keep: Keep) -> None:
        checkpoint, name = staged.checkpoint, staged.checkpoint.name
        self._iterators.update(name for name, content in snapshot.iterators.items() if content is not None)
        self._patiently(iterator_files.write, self._directory, snapshot.iterators)
        if name in self._others:
            self._patiently(self.set_aside, self._others[name])
        good = [*(one for one in self._good.values() if one.name != name), checkpoint]
        too_old = good[: -self._keep_max] if self._keep_max else []
        kept_steps = self.outage.outlast(lambda: keep([one.step or 0 for one in good])) if too_old else ()
        doomed = [one.name for one in too_old if not one.stamp["milestone"] and one.step not in kept_steps]
        self._patiently(self._commit, staged, doomed)
        self._data[name], self._good = list(staged.endings), {one.name: one for one in good}
        if staged.frozen is not None:
            self._patiently(self._frozen.note_commit, checkpoint.prefix, staged.frozen)
        if not self._foreign():
            kept = [one for one in self._good if one not in doomed]
            self._patiently(listing.point_at, self._directory, kept, checkpoint.stamp["serial"])
        self._patiently(self._drop, doomed)

    def _commit(self, staged: _Staged, doomed: list[str]) -> None:
        name, copiers = staged.checkpoint.name, {}
        if staged.frozen is not None:
            local = os.path.join(staged.folder, name)
            copiers[name + frozen_weights.ENDING] = functools.partial(
                self._frozen.copy_in_the_store, local, staged.frozen
            )
        self._committer.commit(
            staged.folder,
            [name + ending for ending in (*staged.endings, INDEX)],
            replaced=self._group(name) if name in self._good else (),
            to_drop=list(map(self._group, doomed)),
            copiers=copiers,
            check=self._ownership.check,
        )
        if self.is_on_a_disk:
            # The staged files may have been deleted with the rest.
            self._ownership.check()

    def _drop(self, doomed: list[str]) -> None:
        """Keeps the saved iterators of the latest checkpoint and, in case that is damaged, of the one before."""
        newest = [one for one in list(self._good.values())[-2:] if one.name not in doomed]
        if newest and newest[-1].is_final:
            del newest[:-1]
        unused = self._iterators.difference(*(checkpoint.iterators for checkpoint in newest))
        self._committer.drop(list(map(self._group, doomed)), iterator_files.entries_of(unused))
        self._iterators -= unused
        for name in doomed:
            del self._good[name]
            self._data.pop(name, None)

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
