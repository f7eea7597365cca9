"""Recognises a source of weights by its content."""

from __future__ import annotations

import contextlib
import functools
import io
import os
import re
import shutil
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterator

import h5py
import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints import bundles, listing, reader
from tf_hooks.common import files, log
from tf_hooks.common.files import gfile
from tf_hooks.common.versions import FormatVersionError
from tf_hooks.warm_starting.report import WarmStartError
from tf_hooks.warm_starting.sources import arrays, hdf5, tensorflow
from tf_hooks.warm_starting.sources.source import Source, shards_of

#: What reading a damaged file of any format raises.
READ_ERRORS = (
    *bundles.DAMAGE,
    tf.errors.OpError,
    RuntimeError,
    OSError,
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    AttributeError,
)
_FORMATS = "a TensorFlow checkpoint, a SavedModel, a Keras .h5 or .keras file, safetensors or .npz"
_MAX_EXPANSION = 1000


@contextlib.contextmanager
def open_source(path: str) -> Iterator[Source]:
    """Opens a file, a checkpoint prefix or a folder."""
    with contextlib.ExitStack() as stack:
        try:
            source = _open(_in_folder(path) if files.is_folder(path) else path, stack)
        except (WarmStartError, files.StorageError):
            raise
        except (*READ_ERRORS, FormatVersionError) as error:
            raise WarmStartError(f"Cannot read {path}, which is damaged or unsafe: {log.first_line(error)}.") from error
        yield source


def read_tensor(source: Source, name: str) -> np.ndarray:
    try:
        return source.tensors[name].read()
    except files.StorageError:
        raise
    except READ_ERRORS as error:
        raise WarmStartError(f"{name} in {source.path} is damaged: {log.first_line(error)}") from error


def _in_folder(folder: str) -> str:
    names = files.names_in(folder)
    if {"saved_model.pb", "saved_model.pbtxt"} & set(names):
        return files.join(folder, "variables", "variables")
    if checkpoints := listing.among(folder, names):
        whole = [checkpoint for checkpoint in checkpoints if checkpoint.damage is None]
        return (whole or checkpoints)[-1].prefix
    paths = [files.join(folder, name) for name in names]
    kinds = {path: kind for path in paths if not files.is_folder(path) and (kind := _kind_of(path))}
    candidates = [path for path, kind in kinds.items() if kind == "shards"] or list(kinds)
    if len(candidates) == 1:
        return candidates[0]
    if candidates:
        raise WarmStartError(
            f"{folder} holds several sources: {', '.join(map(os.path.basename, candidates))}. Name one."
        )
    raise WarmStartError(f"{folder} holds no weights. Give {_FORMATS}.")


def _kind_of(path: str) -> str | None:
    return files.retried(f"read {path}", lambda: _kind_by_content(path))


def _kind_by_content(path: str) -> str | None:
    with gfile.GFile(path, "rb") as file:
        head = file.read(4096)
        if head.startswith(b"\x89HDF\r\n\x1a\n"):
            return "hdf5"
        if head.startswith(b"PK\x03\x04"):
            return "zip"
        if head[8:9] == b"{" and head[5:8] == b"\0\0\0":
            return "safetensors"
        if b'"weight_map"' in head.replace(b"\0", b""):
            return "shards"
        file.seek(max(0, file.size() - len(reader.TABLE_MAGIC)))
        return "table" if file.read() == reader.TABLE_MAGIC else None


def _open(path: str, stack: contextlib.ExitStack) -> Source:
    prefixes = (path, re.sub(r"\.(index|meta|data-[0-9]{5}-of-[0-9]{5})$", "", path))
    prefix = next((prefix for prefix in prefixes if files.exists(prefix + reader.INDEX)), None)
    if prefix is None and not files.exists(path):
        index = re.sub(r"\.weights\.h5$", ".weights.json", path)
        if index != path and files.exists(index):
            return _open(index, stack)
        raise WarmStartError(f"There is no file, folder or checkpoint at {path}. Give {_FORMATS}.")
    kind = "table" if prefix else _kind_of(path)
    if kind == "table":
        return tensorflow.read_checkpoint(prefix or path, stack.enter_context(reader.open_bundle(prefix or path)))
    if kind is None and os.path.basename(path) in (listing.STATE_FILE, "saved_model.pb"):
        return _open(_in_folder(os.path.dirname(path) or "."), stack)
    if kind is None:
        raise WarmStartError(f"{path} is damaged, or in no format that can be read. Give {_FORMATS}.")
    parts = [_local(part, stack) for part in (shards_of(path) if kind == "shards" else [path])]
    kind = _kind_of(parts[0])
    if kind == "safetensors":
        return arrays.read_safetensors(path, parts)
    if kind == "zip":
        archive = stack.enter_context(zipfile.ZipFile(parts[0]))
        if all(member.endswith(".npy") for member in archive.namelist()):
            return arrays.read_npz(path, archive)
        source = hdf5.read_hdf5(path, [stack.enter_context(h5py.File(_extracted_weights(path, archive, stack), "r"))])
        members = [member for member in archive.infolist() if member.filename.endswith("vocabulary.txt")]
        source.vocabularies = [functools.partial(_text_in, archive, member) for member in members]
        return source
    return hdf5.read_hdf5(path, [stack.enter_context(h5py.File(part, "r")) for part in parts])


def _text_in(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> str:
    with io.TextIOWrapper(archive.open(member), "utf-8", errors="replace") as file:
        return file.read(_MAX_EXPANSION * max(member.compress_size, 2**16))


def _scratch_file(stack: contextlib.ExitStack) -> str:
    return os.path.join(stack.enter_context(tempfile.TemporaryDirectory()), "weights")


def _local(path: str, stack: contextlib.ExitStack) -> str:
    if not files.exists(path):
        raise FileNotFoundError(f"{path} is missing")
    if files.is_local(path):
        return path
    copy = _scratch_file(stack)
    files.retried(f"read {path}", lambda: gfile.copy(path, copy, overwrite=True))
    return copy


def _extracted_weights(path: str, archive: zipfile.ZipFile, stack: contextlib.ExitStack) -> str:
    """Copies the weights out of a `.keras` file, since HDF5 seeks and a zip member does that slowly."""
    if "model.weights.h5" not in archive.namelist():
        raise WarmStartError(
            f"{path} is a zip file with no model.weights.h5; a pickle is never loaded. Give {_FORMATS}."
        )
    member = archive.getinfo("model.weights.h5")
    if member.file_size > _MAX_EXPANSION * max(member.compress_size, 2**16):
        raise ValueError(f"its weights unpack to over {_MAX_EXPANSION} times their size")
    with archive.open(member) as packed, open(copy := _scratch_file(stack), "wb") as unpacked:
        shutil.copyfileobj(packed, unpacked)
    return copy
