"""What each kind of storage must offer, and what it says of its abilities."""

from __future__ import annotations

import abc
from collections.abc import Iterator, Sequence
from typing import NamedTuple


class StorageError(OSError):
    """A storage call failed each time that it was tried. That says nothing about the files."""


class RefusedError(StorageError):
    """A store has no such bucket, or does not accept the key. Trying again will not help."""


class FileInfo(NamedTuple):
    size: int
    is_folder: bool
    #: Changes whenever the content does.
    signature: str = ""


class Abilities(NamedTuple):
    """What can be done in one folder. An object store can do none of it, even when it is mounted like a disk."""

    rename: bool = False
    rename_folders: bool = False
    append: bool = False
    link: bool = False

    @property
    def is_a_disk(self) -> bool:
        """Then locks work too, a call is cheap, and a failure will not pass by itself."""
        return self.rename and self.append


class Storage(abc.ABC):
    """Each method is one try. It raises `FileNotFoundError` only for a file that is missing, and else any `OSError`.

    Where nothing can be renamed, a file appears whole or not at all. With `exclusive`, a store that has conditional
    writes raises `FileExistsError` in place of replacing a file.
    """

    #: Whether TensorFlow's own readers take its paths.
    tensorflow_reads = True

    def abilities(self, folder: str) -> Abilities:
        return Abilities()

    @abc.abstractmethod
    def info(self, path: str) -> FileInfo: ...

    @abc.abstractmethod
    def entries(self, folder: str) -> list[str]: ...

    def files_under(self, folder: str) -> Iterator[tuple[str, int]]:
        """Yields the relative path and the size of each file, at any depth."""
        for name in self.entries(folder):
            try:
                info = self.info(f"{folder}/{name}")
                inner = list(self.files_under(f"{folder}/{name}")) if info.is_folder else []
            except FileNotFoundError:
                continue
            yield from ((f"{name}/{path}", size) for path, size in inner) if info.is_folder else [(name, info.size)]

    @abc.abstractmethod
    def read(self, path: str, start: int, length: int | None) -> bytes:
        """Returns less at the end of the file."""

    @abc.abstractmethod
    def write(self, path: str, content: bytes, *, private: bool = False) -> None:
        """Writes durably. A `private` file is for its owner alone, where the storage has such a thing."""

    @abc.abstractmethod
    def upload(self, local_path: str, path: str, *, exclusive: bool = False) -> None: ...

    @abc.abstractmethod
    def copy(self, source: str, target: str, size: int) -> FileInfo:
        """Copies a file of `size` bytes inside the storage, and describes the copy."""

    @abc.abstractmethod
    def remove(self, paths: Sequence[str]) -> None:
        """Removes those of the files that exist, in their order or all at once."""

    def make_folder(self, folder: str) -> None:  # noqa: B027
        """An object store has no folders but the beginnings of its files' names."""

    def remove_empty_folders(self, folder: str) -> None:  # noqa: B027
        """Removes a folder and those in it, as far as they hold no file."""

    def abort_uploads(self, path: str) -> None:  # noqa: B027
        """Frees the parts that a killed upload of this file has left in the store."""
