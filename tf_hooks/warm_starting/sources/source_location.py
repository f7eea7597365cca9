"""Finds the file or checkpoint that a path stands for, and tells its kind by its content."""

from __future__ import annotations

import enum
import os
import re
import zipfile
from typing import BinaryIO, NamedTuple

from tf_hooks.checkpoints import bundle_reader, listing, model_folders
from tf_hooks.checkpoints.listing import Checkpoint
from tf_hooks.common import log
from tf_hooks.common.unique_names import few_of
from tf_hooks.storage import files, urls
from tf_hooks.warm_starting.sources import averages
from tf_hooks.warm_starting.warm_start_report import WarmStartError

FORMATS = "a TensorFlow checkpoint, a SavedModel, a Keras .h5 or .keras file, safetensors or .npz"
KERAS_WEIGHTS = "model.weights.h5"


class SourceKind(enum.Enum):
    CHECKPOINT = enum.auto()
    HDF5 = enum.auto()
    #: A `.keras` file.
    KERAS = enum.auto()
    NPZ = enum.auto()
    SAFETENSORS = enum.auto()
    #: JSON that names the shards of HDF5 or safetensors.
    SHARD_INDEX = enum.auto()
    PICKLE = enum.auto()
    LFS_POINTER = enum.auto()


#: What is said of a file that looks like weights and cannot give any.
_REFUSALS = {
    SourceKind.PICKLE: "is a pickle, which is never loaded. Save its tensors as safetensors.",
    SourceKind.LFS_POINTER: "is a Git LFS pointer, and not the file itself. Run `git lfs pull` in its repository.",
}


class Location(NamedTuple):
    path: str
    kind: SourceKind


def locate(path: str) -> Location:
    """Returns what to read, given a file, a checkpoint prefix or a folder."""
    if urls.scheme_of(path) in ("http", "https"):
        return _on_the_web(path)
    # A store without folders takes the prefix of a checkpoint for one.
    if files.is_folder(path) and not files.exists(path + bundle_reader.INDEX):
        return _in_folder(path)
    for prefix in (path, re.sub(r"\.(index|meta|data-[0-9]{5}-of-[0-9]{5})$", "", path)):
        if files.exists(prefix + bundle_reader.INDEX):
            return Location(prefix, SourceKind.CHECKPOINT)
    if not files.exists(path):
        return _of_shards(path)
    kind = kind_of(path)
    if kind in _REFUSALS:
        raise WarmStartError(f"{path} {_REFUSALS[kind]}")
    if kind is SourceKind.CHECKPOINT:
        return Location(bundle_reader.as_pattern(path), kind)
    if kind is not None:
        return Location(path, kind)
    if os.path.basename(path) in (listing.STATE_FILE, *model_folders.SAVED_MODEL_FILES):
        return _in_folder(os.path.dirname(path) or ".")
    raise WarmStartError(f"{path} is damaged, or in no format that can be read. Give {FORMATS}.")


def _on_the_web(path: str) -> Location:
    """A web server lists no folders, and a signed URL gives access to one file."""
    kind = kind_of(path) if files.exists(path) else None
    if kind is None or kind in _REFUSALS or kind is SourceKind.CHECKPOINT:
        raise WarmStartError(
            f"{path} cannot be reached, or is no single file of weights. Download it first, and give the path that "
            "keras.utils.get_file returns."
        )
    return Location(path, kind)


def _of_shards(path: str) -> Location:
    """Returns the shards that go by a name which no file has."""
    index = re.sub(r"\.weights\.h5$", ".weights.json", path)
    if index != path and files.exists(index):
        return locate(index)
    folder, name = os.path.split(path)
    for entry in files.names_in(folder or "."):
        pattern = bundle_reader.as_pattern(entry)
        if pattern != entry and name in (pattern, bundle_reader.ANY_SHARD.sub("", pattern)):
            return Location(path.removesuffix(name) + pattern, SourceKind.CHECKPOINT)
    raise WarmStartError(f"There is no file, folder or checkpoint at {path}. Give {FORMATS}.")


def _in_folder(folder: str) -> Location:
    entries = files.names_in(folder)
    checkpoints = model_folders.checkpoints_in(folder, entries)
    if checkpoints:
        return Location(_latest_whole(folder, checkpoints).prefix, SourceKind.CHECKPOINT)
    if model_folders.SAVED_MODEL_FILES.intersection(entries):
        return locate(files.join(folder, "variables", "variables"))
    paths = [files.join(folder, entry) for entry in entries]
    kinds = {path: kind_of(path) for path in paths if not files.is_folder(path)}
    sources = [path for path, kind in kinds.items() if kind is SourceKind.SHARD_INDEX]
    if not sources:
        sources = [path for path, kind in kinds.items() if kind is not None and kind not in _REFUSALS]
    if len(sources) == 1:
        return locate(sources[0])
    if sources:
        names = [os.path.basename(path) for path in sources]
        raise WarmStartError(f"{folder} holds several sources: {few_of(names, 6)}. Name one.")
    newest = model_folders.newest_numbered(folder, entries)
    if newest is not None:
        return _in_folder(newest)
    raise WarmStartError(f"{folder} holds no weights that can be read. {_advice(folder, kinds)}")


def _latest_whole(folder: str, checkpoints: list[Checkpoint]) -> Checkpoint:
    latest = checkpoints[-1]
    whole = [checkpoint for checkpoint in checkpoints if checkpoint.damage is None]
    if latest.damage is not None and whole:
        log.warn(f"{latest.prefix} is damaged ({latest.damage}), so {whole[-1].name} is read in its place.")
        return whole[-1]
    if latest.prefix != files.join(folder, latest.name):
        log.info(f"The checkpoint file in {folder} names {latest.prefix}, so that is read.")
    return latest


def _advice(folder: str, kinds: dict[str, SourceKind | None]) -> str:
    pointer = listing.pointer_in(folder)
    if pointer is not None:
        return f"Its checkpoint file names {pointer.path}, which is missing or remote. Give the checkpoint's own path."
    for path, kind in kinds.items():
        if kind in _REFUSALS:
            return f"{os.path.basename(path)} {_REFUSALS[kind]}"
    return f"Give {FORMATS}."


def kind_of(path: str) -> SourceKind | None:
    """Returns None for a file that is no source of weights."""
    return files.retried(f"read {path}", lambda: _kind_by_content(path))


def _kind_by_content(path: str) -> SourceKind | None:
    with files.opened(path) as file:
        head = file.read(4096)
        if head.startswith(b"PK\x03\x04"):
            return _kind_of_archive(file)
    if head.startswith(b"\x89HDF\r\n\x1a\n"):
        return SourceKind.HDF5
    if head[5:9] == b"\0\0\0{":
        return SourceKind.SAFETENSORS
    if b'"weight_map"' in head.replace(b"\0", b""):
        return SourceKind.SHARD_INDEX
    if head.startswith(b"version https://git-lfs"):
        return SourceKind.LFS_POINTER
    if bundle_reader.ends_like_a_table(path):
        return SourceKind.CHECKPOINT
    if re.match(rb"\x80[\x02-\x05]", head):
        return SourceKind.PICKLE
    return None


def _kind_of_archive(file: BinaryIO) -> SourceKind | None:
    try:
        members = zipfile.ZipFile(file).namelist()
    except zipfile.BadZipFile:
        # It may be the very file that the user means, so opening it is left to say that it is damaged.
        return SourceKind.KERAS
    if KERAS_WEIGHTS in members:
        return SourceKind.KERAS
    if all(member.endswith(".npy") or member == averages.KEY for member in members):
        return SourceKind.NPZ
    if any(member.endswith(".pkl") for member in members):
        return SourceKind.PICKLE
    return None
