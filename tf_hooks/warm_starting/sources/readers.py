"""Opens a source of weights with the reader for its format."""

from __future__ import annotations

import contextlib
import functools
import io
import json
import os
import shutil
import struct
import zipfile
import zlib
from collections.abc import Iterator

import h5py
import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints import bundle_reader, checkpoint_format
from tf_hooks.common import log
from tf_hooks.common.format_versions import FormatVersionError
from tf_hooks.storage import files, scratch
from tf_hooks.storage.backend import StorageError
from tf_hooks.warm_starting.sources import (
    array_files,
    h5_files,
    hdf5,
    keras_files,
    saved_tokens,
    source_location,
    tf_checkpoints,
)
from tf_hooks.warm_starting.sources.source import MAX_JSON_BYTES, Source, shards_of
from tf_hooks.warm_starting.sources.source_location import Location, SourceKind
from tf_hooks.warm_starting.warm_start_report import WarmStartError

#: What reading a damaged file of any format raises.
READ_ERRORS = (
    *checkpoint_format.DAMAGE,
    tf.errors.OpError,
    RuntimeError,
    OSError,
    zipfile.BadZipFile,
    zlib.error,
    struct.error,
    EOFError,
    AttributeError,
)
_MAX_EXPANSION = 1000


@contextlib.contextmanager
def open_source(path: str) -> Iterator[Source]:
    """Opens a file, a checkpoint prefix or a folder."""
    with contextlib.ExitStack() as stack:
        try:
            source = _open(source_location.locate(path), stack)
        except (WarmStartError, StorageError):
            raise
        except (*READ_ERRORS, FormatVersionError) as error:
            raise WarmStartError(f"Cannot read {path}, which is damaged or unsafe: {log.first_line(error)}.") from error
        yield source


def read_tensor(source: Source, name: str, *, in_pieces: bool = False) -> np.ndarray:
    """Returns a tensor's value, which may be read-only. Raises `WarmStartError` if it cannot be read."""
    stored = source.tensors[name]
    try:
        return stored.read_in_pieces() if in_pieces and stored.read_in_pieces else stored.read()
    except (WarmStartError, StorageError):
        raise
    except READ_ERRORS as error:
        raise WarmStartError(f"{name} in {source.path} is damaged: {log.first_line(error)}") from error


def _open(location: Location, stack: contextlib.ExitStack) -> Source:
    path, kind = location
    if kind is SourceKind.CHECKPOINT:
        return tf_checkpoints.read_checkpoint(path, stack.enter_context(bundle_reader.open_bundle(path)))
    if kind is SourceKind.SHARD_INDEX:
        parts = [_local(shard, stack) for shard in shards_of(path)]
        kind = source_location.locate(parts[0]).kind
    else:
        parts = [_local(path, stack)]
    if kind is SourceKind.SAFETENSORS:
        return array_files.read_safetensors(path, parts)
    if kind is SourceKind.HDF5:
        return _open_hdf5(path, parts, stack)
    archive = stack.enter_context(zipfile.ZipFile(parts[0]))
    if kind is SourceKind.NPZ:
        return array_files.read_npz(path, archive)
    return _open_keras(path, archive, stack)


def _open_hdf5(path: str, parts: list[str], stack: contextlib.ExitStack) -> Source:
    contents = hdf5.contents_of([stack.enter_context(h5py.File(part, "r")) for part in parts])
    if keras_files.is_its_format(contents):
        return keras_files.read(path, contents)
    source = h5_files.read(path, contents)
    with contextlib.suppress(*READ_ERRORS):
        config = json.loads(contents.groups[""].attrs.get("model_config", "{}"))
        source.vocabularies = {name: listed.copy for name, listed in saved_tokens.in_config(config)}
    return source


def _open_keras(path: str, archive: zipfile.ZipFile, stack: contextlib.ExitStack) -> Source:
    source = _open_hdf5(path, [_extracted_weights(archive, stack)], stack)
    # The weights can be used without a config.
    with contextlib.suppress(*READ_ERRORS), archive.open("config.json") as file:
        config = json.loads(file.read(MAX_JSON_BYTES))
        keras_files.add_config(source, config)
        source.vocabularies = {name: listed.copy for name, listed in saved_tokens.in_config(config)}
    layers = {key: name for name, key in source.layer_keys.items()}
    for member in archive.infolist():
        if member.filename.endswith("/vocabulary.txt"):
            key = os.path.dirname(member.filename).removeprefix("assets/")
            # A `TextVectorization` and the lookup inside it may each have written the file.
            key = key.removesuffix("/_lookup_layer")
            source.vocabularies[layers.get(key, key)] = functools.partial(_tokens_in, archive, member)
    for name, key in source.keys.items():
        if key.endswith("/vars/idf_weights"):
            key = key.removesuffix("/vars/idf_weights").removesuffix("/_lookup_layer")
            source.idf_weights[layers.get(key, key)] = source.tensors[name].read
    return source


def _tokens_in(archive: zipfile.ZipFile, member: zipfile.ZipInfo) -> list[str]:
    with io.TextIOWrapper(archive.open(member), "utf-8", errors="surrogateescape") as file:
        return file.read(_MAX_EXPANSION * max(member.compress_size, 2**16)).split("\n")


def _local(path: str, stack: contextlib.ExitStack) -> str:
    if not files.exists(path):
        raise FileNotFoundError(f"{path} is missing")
    return stack.enter_context(files.local_copy(path))


def _extracted_weights(archive: zipfile.ZipFile, stack: contextlib.ExitStack) -> str:
    """Copies the weights out of a `.keras` file, since HDF5 seeks and a zip member does that slowly."""
    member = archive.getinfo(source_location.KERAS_WEIGHTS)
    if member.file_size > _MAX_EXPANSION * max(member.compress_size, 2**16):
        raise ValueError(f"its weights unpack to over {_MAX_EXPANSION} times their size")
    copy = os.path.join(stack.enter_context(scratch.folder()), "weights")
    with archive.open(member) as packed, open(copy, "wb") as unpacked:
        shutil.copyfileobj(packed, unpacked)
    return copy
