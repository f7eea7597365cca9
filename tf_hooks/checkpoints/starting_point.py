"""Which checkpoint a run is to start from, where that is not its folder's latest."""

from __future__ import annotations

import json
import numbers
import os
from typing import Any, NamedTuple

from tf_hooks.checkpoints import listing
from tf_hooks.checkpoints.bundle_reader import INDEX
from tf_hooks.checkpoints.listing import Checkpoint
from tf_hooks.common import checks
from tf_hooks.storage import files, urls, versioned_json

#: Says which `start_from` has been carried out, so that a restart does not go back again.
MARK = "tf_hooks_start.json"
VERSION, _MOST_BYTES = 1, 10_000
_STEPS_LISTED = 30


class StartingPoint(NamedTuple):
    #: Those of its folder up to the one to start from, which is last.
    history: list[Checkpoint]
    #: Those of the run's own folder that are to be set aside.
    later: list[Checkpoint]
    #: Whether it lies in another folder.
    is_a_branch: bool = False
    #: What `MARK` is to hold once it has been carried out.
    mark: dict[str, Any] | None = None

    @property
    def checkpoint(self) -> Checkpoint:
        return self.history[-1]


def checked(start_from: object) -> int | str | None:
    if start_from is None or isinstance(start_from, numbers.Number):
        return checks.optional_integer("start_from", start_from, minimum=0)
    if isinstance(start_from, str) and start_from.isdecimal() and not os.path.exists(start_from):
        raise TypeError(f"start_from takes a step as an int, and a path as text. Received: {start_from=}.")
    return urls.checked("start_from", start_from).removesuffix(INDEX).rstrip("/")


def find(
    directory: str, entries: list[str], found: list[Checkpoint], start_from: int | str | None
) -> StartingPoint | None:
    """Returns None for a run that is to resume as usual. It changes nothing.

    Args:
        directory: The run's folder.
        entries: What that holds.
        found: Its checkpoints.
        start_from: What `checked` gave.
    """
    done = _read_mark(directory) if MARK in entries else {}
    if isinstance(start_from, str) and urls.canonical(os.path.dirname(start_from) or ".") != urls.canonical(directory):
        if not found or not _is_done(start_from, done):
            return _branch(directory, found, start_from)
    elif start_from is not None:
        wanted = start_from if isinstance(start_from, int) else os.path.basename(start_from)
        if done.get("start_from") != wanted:
            chosen = _chosen(found, wanted, directory, f"start_from={start_from!r}")
            return _within(found, chosen)._replace(mark={"start_from": wanted})
    pointer = listing.pointer_in(directory) if listing.STATE_FILE in entries else None
    return None if pointer is None or pointer.is_ours else _by_the_pointer(directory, found, pointer)


def _usable(found: list[Checkpoint]) -> list[Checkpoint]:
    return [one for one in found if one.ours and not one.damage]


def _chosen(found: list[Checkpoint], wanted: int | str, directory: str, asker: str) -> Checkpoint:
    usable = _usable(found)
    for checkpoint in reversed(usable):
        if wanted in (checkpoint.step, checkpoint.name):
            return checkpoint
    steps = ", ".join(str(one.step) for one in usable[-_STEPS_LISTED:])
    there = f"Its {'latest ' * (len(usable) > _STEPS_LISTED)}steps are {steps}" if usable else "It has none of ours"
    raise ValueError(f"{asker} names no whole checkpoint in {directory}. {there}.")


def _within(found: list[Checkpoint], chosen: Checkpoint) -> StartingPoint:
    usable = _usable(found)
    end = usable.index(chosen) + 1
    damaged = [one for one in found if one.damage and (one.step or 0) > (chosen.step or 0)]
    return StartingPoint(usable[:end], [*damaged, *usable[end:]])


def _is_done(start_from: str, done: dict[str, Any]) -> bool:
    """The source may have moved, or been pruned."""
    if done.get("branch_of") != os.path.basename(start_from):
        return False
    if not files.is_folder(start_from):
        source = listing.examine(*os.path.split(start_from))
        return source is None or source.stamp.get("time") == done.get("time")
    if done.get("path") == urls.canonical(start_from):
        return True
    times = [one.stamp.get("time") for one in _usable(listing.scan(start_from))]
    return not times or done.get("time") in times


def _branch(directory: str, found: list[Checkpoint], start_from: str) -> StartingPoint:
    if found:
        raise ValueError(
            f"start_from={start_from!r} is no checkpoint of {directory}, which holds a run already. Branch into a new "
            "folder, or give the step of this one to go back to."
        )
    if files.is_folder(start_from):
        theirs = listing.scan(start_from)
        chosen = _chosen(theirs, next((one.name for one in _usable(theirs)[::-1]), ""), start_from, "start_from")
    else:
        folder, name = os.path.split(start_from)
        theirs = listing.scan(folder or ".")
        chosen = _chosen(theirs, name, folder or ".", f"start_from={start_from!r}")
    mark = {"branch_of": os.path.basename(start_from), "path": urls.canonical(start_from), "time": chosen.stamp["time"]}
    return StartingPoint(_within(theirs, chosen).history, [], is_a_branch=True, mark=mark)


def _by_the_pointer(directory: str, found: list[Checkpoint], pointer: listing.Pointer) -> StartingPoint | None:
    """Another program's file, or that of an older release, may name what is no longer there."""
    usable = _usable(found)
    if not usable or len(usable) < len([one for one in found if not one.damage]):
        return None
    if not pointer.is_edited and pointer.name not in {one.name for one in usable}:
        return None
    asker = f"The file `{listing.STATE_FILE}`, with {pointer.name!r},"
    start = _within(found, _chosen(found, pointer.name, directory, asker))
    return start if start.checkpoint is not usable[-1] else None


def _read_mark(directory: str) -> dict[str, Any]:
    return versioned_json.read(files.join(directory, MARK), VERSION, _MOST_BYTES, dict) or {}


def write_mark(directory: str, mark: dict[str, Any]) -> None:
    files.write_atomically(files.join(directory, MARK), json.dumps({"version": VERSION, **mark}).encode())
