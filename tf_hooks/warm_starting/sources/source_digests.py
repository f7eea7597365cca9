"""What a source is, by its content: a copy under another path, or the same weights saved again, are the same source."""

from __future__ import annotations

import zipfile

from tf_hooks.checkpoints import bundle_reader
from tf_hooks.core.data import digests
from tf_hooks.storage import files
from tf_hooks.storage.backend import StorageError
from tf_hooks.warm_starting import source_paths
from tf_hooks.warm_starting.sources import readers, source_location
from tf_hooks.warm_starting.sources.source import shards_of
from tf_hooks.warm_starting.sources.source_location import SourceKind
from tf_hooks.warm_starting.warm_start_report import WarmStartError
from tf_hooks.warm_starting.warm_start_settings import WarmStartSettings


def digest_of(settings: WarmStartSettings) -> str | None:
    """Returns None for a source that is not there or cannot be read. A job that has a checkpoint does not need it."""
    try:
        return _of(
            *source_location.locate(source_paths.checked("ckpt_to_initialize_from", settings.ckpt_to_initialize_from))
        )
    except StorageError:
        raise
    except (WarmStartError, *readers.READ_ERRORS):
        return None


def _of(path: str, kind: SourceKind) -> str:
    if kind in (SourceKind.KERAS, SourceKind.NPZ):
        with files.opened(path) as file:
            members = zipfile.ZipFile(file).infolist()
        # A config holds the ids of Python objects, and the metadata a date.
        return digests.of_text([member.CRC for member in members if not member.filename.endswith(".json")])
    paths = shards_of(path) if kind is SourceKind.SHARD_INDEX else [path]
    if kind is SourceKind.CHECKPOINT:
        # An index has a checksum of each tensor.
        paths = (
            [path + bundle_reader.INDEX]
            if files.exists(path + bundle_reader.INDEX)
            else bundle_reader.files_of_first_format(path)
        )
    return digests.of_hashes(digests.of_named_files(paths))
