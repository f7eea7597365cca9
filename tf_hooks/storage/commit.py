"""The one way in which several files come and go as a whole: a checkpoint, an export or a fault bundle.

The last file of such a group is its mark. Readers take the group to exist only while the mark does, so that comes last
and goes first. Before it touches the folder, a writer notes the groups in its journal. After a kill, the next writer
removes the files of each noted group that has no mark. Nothing else is ever removed.

On a disk the files are written to a staging folder and renamed. For a store they are written to local scratch, and
uploaded to their final names. Only a group that replaces another is staged in the store too, so that a kill leaves one
of the two; the journal then names the staging folder, and the next writer finishes the move.
"""

from __future__ import annotations

import contextlib
import json
import os
import posixpath
import re
import shutil
import uuid
from collections.abc import Callable, Iterator, Mapping, Sequence

from tf_hooks.common.format_versions import check_version
from tf_hooks.storage import files, local, scratch

#: Paths relative to the folder, the mark last.
Group = Sequence[str]
#: Makes a file at the given path from one that the store has, or returns False.
Copier = Callable[[str], bool]
VERSION = 1
_PREFIX = ".tf_hooks-commit-"
_STAGING = re.compile(re.escape(_PREFIX) + "[0-9a-f]{8}")
_JOURNAL = re.compile(_STAGING.pattern + r"\.json")
_MOST_JOURNAL_BYTES = 2**24


def is_moving(entries: Sequence[str]) -> bool:
    """Returns whether a folder with these entries may be between a group and its replacement."""
    return any(map(_STAGING.fullmatch, entries))


class Committer:
    """The one writer of a folder's groups. Each method that has failed may be called again."""

    def __init__(self, folder: str) -> None:
        self._folder = folder
        self._can = files.abilities(folder)
        self._journal = self._path(f"{_new_name()}.json")
        #: The groups in the journal, if there is one.
        self._noted: list[list[str]] | None = None
        #: The staging folder that the journal may name, which may then hold the only copy of a group.
        self._moving: str | None = None
        #: Whether the last change was cut short, so that the next writer needs the journal.
        self._is_unfinished = False

    def _path(self, *names: str) -> str:
        return files.join(self._folder, *names)

    @contextlib.contextmanager
    def staged(self, action: str, write: Callable[[str], None]) -> Iterator[str]:
        """Has `write` fill an empty local folder with a group, and yields that. `action` completes "Could not"."""
        with contextlib.ExitStack() as stack:
            folder = self._path(_new_name()) if self._can.rename else stack.enter_context(scratch.folder())

            def write_afresh() -> None:
                shutil.rmtree(folder, ignore_errors=True)
                os.mkdir(folder)
                write(folder)
                for name in files.sizes_under(folder) if self._can.rename else ():
                    local.sync(os.path.join(folder, name))

            try:
                files.make_folder(os.path.dirname(folder))
                files.retried(action, write_afresh)
                yield folder
            finally:
                if self._moving != folder:
                    shutil.rmtree(folder, ignore_errors=True)

    def commit(
        self,
        staging: str,
        group: Group,
        *,
        replaced: Group = (),
        to_drop: Sequence[Group] = (),
        copiers: Mapping[str, Copier] | None = None,
        check: Callable[[], None] = lambda: None,
    ) -> None:
        """Puts a staged group in place, durably.

        Args:
            staging: The folder from `staged`.
            group: The files.
            replaced: The group that has the same mark, if there is one.
            to_drop: Groups that will be dropped next. To note them now saves a request.
            copiers: For files that a store may have already, by name.
            check: Raises if the folder has become another writer's.
        """
        noted = [group, *([replaced] if replaced else []), *to_drop]
        self._is_unfinished = True
        if self._can.rename:
            check()
            self._note(noted, os.path.basename(staging))
            self._moving = staging
            self._rename_in(staging, group, replaced)
        elif replaced:
            if self._moving is None:
                remote = self._journal.removesuffix(".json")
                self._upload(staging, remote, group, copiers or {}, check)
                self._moving = remote
            self._note(noted, posixpath.basename(self._moving))
            self._copy_in(self._moving, group, replaced)
        else:
            self._note(noted)
            self._upload(staging, self._folder, group, copiers or {}, check)
        self._moving, self._is_unfinished = None, False

    def _note(self, groups: Sequence[Group], staging: str | None = None) -> None:
        listed, self._noted = list(map(list, groups)), None
        journal = {"version": VERSION, "groups": listed, "staging": staging}
        files.write_atomically(self._journal, json.dumps(journal).encode())
        self._noted = listed

    def _upload(
        self, staging: str, folder: str, group: Group, copiers: Mapping[str, Copier], check: Callable[[], None]
    ) -> None:
        for name in group:
            source, target = os.path.join(staging, name), files.join(folder, name)
            if name == group[-1]:
                check()
            if name in copiers and copiers[name](target):
                continue
            try:
                files.upload(source, target, exclusive=True)
            except FileExistsError:
                # It is from a try that only seemed to fail, or from a writer that has lost the folder; or that is us.
                check()
                files.upload(source, target)

    def _remove_replaced(self, group: Group, replaced: Group) -> None:
        files.remove(*(self._path(name) for name in reversed(replaced) if name == group[-1] or name not in group))

    def _rename_in(self, staging: str, group: Group, replaced: Group) -> None:
        """Whenever this is cut short, each file is either still staged or in its place."""
        if files.exists(files.join(staging, group[-1])):
            self._remove_replaced(group, replaced)
            top = posixpath.commonpath(group) if len(group) > 1 else ""
            # A server that watches for a new folder then finds it whole.
            is_one_folder = top and self._can.rename_folders and not files.exists(self._path(top))
            for name in [top] if is_one_folder else group:
                files.make_folder(os.path.dirname(self._path(name)))
                files.rename(files.join(staging, name), self._path(name))
        files.retried(f"flush {self._folder}", lambda: local.sync(self._folder))

    def _copy_in(self, staging: str, group: Group, replaced: Group) -> None:
        """The staged files stay until all are in their places."""
        sizes = files.sizes_under(staging)
        if sizes.keys() >= set(group):
            self._remove_replaced(group, replaced)
            for name in group:
                files.copy(files.join(staging, name), self._path(name), sizes[name])
        files.remove(*(files.join(staging, name) for name in reversed(group)))
        files.remove_empty_folders(staging)

    def drop(self, groups: Sequence[Group], others: Sequence[str] = ()) -> None:
        """Removes groups, and with them `others`, which are files of no group."""
        if any(list(group) not in (self._noted or ()) for group in groups):
            self._note(groups)
        self._remove(groups, others)

    def _remove(self, groups: Sequence[Group], others: Sequence[str] = ()) -> None:
        self._is_unfinished = True
        names = [name for group in groups for name in reversed(group)]
        files.remove(*map(self._path, [*names, *others]))
        for top in {name.partition("/")[0] for name in names if "/" in name}:
            files.remove_empty_folders(self._path(top))
        self._is_unfinished = False

    def close(self) -> None:
        """Removes the journal, unless the next writer needs it."""
        if self._noted is not None and not self._is_unfinished:
            files.discard(self._journal)
            self._noted = None

    def recover(self, entries: Sequence[str]) -> bool:
        """Finishes or undoes what killed writers left among the folder's entries. Returns whether there was any."""
        for name in filter(_JOURNAL.fullmatch, entries):
            groups, staging = self._read_journal(name)
            if staging is not None:
                replaced = next((other for other in groups[1:] if other[-1] == groups[0][-1]), ())
                move_in = self._rename_in if self._can.rename else self._copy_in
                move_in(self._path(staging), groups[0], replaced)
            unmarked = [group for group in groups if not files.exists(self._path(group[-1]))]
            files.abort_uploads([self._path(name) for group in unmarked for name in group])
            self._remove(unmarked)
            files.remove(self._path(name))
        leftovers = [name for name in entries if name.startswith((_PREFIX, local.PROBE_PREFIX))]
        for name in leftovers:
            if _STAGING.fullmatch(name) or name.startswith(local.PROBE_PREFIX):
                files.remove_folder(self._path(name))
            elif files.is_temporary(name, name.rpartition(".tmp-")[0]):
                files.remove(self._path(name))
        return bool(leftovers)

    def _read_journal(self, name: str) -> tuple[list[list[str]], str | None]:
        """A journal that is damaged, or that points outside its folder, notes nothing."""
        content = files.read_if_there(self._path(name), _MOST_JOURNAL_BYTES)
        with contextlib.suppress(ValueError, LookupError, TypeError, AttributeError):
            journal = json.loads(content or b"")
            check_version(journal["version"], VERSION, self._path(name))
            groups, staging = journal["groups"], journal["staging"]
            parts = {part for group in groups for path in group for part in re.split(r"[/\\]", path)}
            if groups and all(groups) and parts.isdisjoint(("", "..")) and (not staging or _STAGING.fullmatch(staging)):
                return groups, staging
        return [], None


def _new_name() -> str:
    return _PREFIX + uuid.uuid4().hex[:8]
