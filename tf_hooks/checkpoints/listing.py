"""Which checkpoints a folder holds, whose they are, and which is the latest."""

from __future__ import annotations

import dataclasses
import functools
import re
from typing import Any, NamedTuple

from google.protobuf import text_encoding, text_format
from tensorflow.python.training.checkpoint_state_pb2 import CheckpointState

from tf_hooks.checkpoints import checkpoint_format
from tf_hooks.checkpoints.bundle_reader import ANY_SHARD, INDEX, open_bundle
from tf_hooks.common import log
from tf_hooks.common.text import decode
from tf_hooks.storage import files
from tf_hooks.storage.backend import StorageError

STATE_FILE = "checkpoint"
_MAX_STATE_BYTES = 16 * 2**20
# So that a save costs the same, and the file stays small, however many checkpoints are kept.
_MOST_NAMED = 100
_NEWS = "# tf_hooks: "


@dataclasses.dataclass(frozen=True, eq=False)
class Checkpoint:
    prefix: str
    name: str
    step: int | None
    ours: bool = False
    #: Why it cannot be read.
    damage: str | None = None
    #: For ours: `serial` orders them, since a step can recur; `time`, `milestone` and `last_milestone`.
    stamp: dict[str, Any] = dataclasses.field(default_factory=dict)
    #: For ours: the saved iterators that it names, and whether the job has finished with it.
    iterators: tuple[str, ...] = ()
    is_final: bool = False


def examine(directory: str, name: str) -> Checkpoint | None:
    """Returns None for a checkpoint that has been pruned since it was listed."""
    prefix = files.join(directory, name)
    number = re.search(r"-([0-9]+)$", ANY_SHARD.sub("", name))
    step, ours = int(number.group(1)) if number else None, False
    try:
        with open_bundle(prefix) as reader:
            ours = checkpoint_format.META_KEY in reader.shapes
            if ours:
                meta = checkpoint_format.read_meta(reader, prefix)
                stamp = {key: meta[key] for key in ("serial", "time", "milestone", "last_milestone")}
                return Checkpoint(
                    prefix,
                    name,
                    meta["step"],
                    ours,
                    None,
                    stamp,
                    tuple(meta.get("iterators", ())),
                    meta.get("ending") == "finished",
                )
            if checkpoint_format.STEP_KEY in reader.shapes:
                step = int(reader.read_all([checkpoint_format.STEP_KEY])[0])
            return Checkpoint(prefix, name, step)
    except FileNotFoundError as error:
        if name + INDEX in files.names_in(directory):
            raise StorageError(f"{directory} lists {name}, and then cannot find it. Try again.") from error
        return None
    except checkpoint_format.DAMAGE as error:
        return Checkpoint(prefix, name, step, ours, log.first_line(error))


class Pointer(NamedTuple):
    """What TensorFlow's `checkpoint` file calls the latest."""

    path: str
    #: Whether the file is as our saver wrote it. Then the checkpoints' own serial numbers are more recent news.
    is_ours: bool
    #: Whether it shows that someone has changed that line.
    is_edited: bool = False

    @property
    def name(self) -> str:
        return re.split(r"[/\\]", self.path)[-1]


def pointer_in(directory: str) -> Pointer | None:
    """Reads a folder's `checkpoint` file. Returns None if there is none that names a checkpoint."""
    path = files.join(directory, STATE_FILE)
    if files.is_folder(path):
        return None
    content = files.read_if_there(path, _MAX_STATE_BYTES) or b""
    try:
        state = text_format.Parse(decode(content), CheckpointState())
    except (text_format.ParseError, UnicodeError):
        # Our comment comes last, so this file is not cut short. It has been edited, with a slip.
        first_line = content.partition(b"\n")[0].decode(errors="replace").strip()
        return Pointer(first_line, is_ours=False, is_edited=True) if _NEWS.encode() in content else None
    if not state.model_checkpoint_path:
        return None
    names_the_last = state.all_model_checkpoint_paths[-1:] == [state.model_checkpoint_path]
    has_our_comment = _NEWS.encode() in content
    is_ours = names_the_last and f"{_NEWS}wrote {_quoted(state.model_checkpoint_path)}".encode() in content
    return Pointer(
        state.model_checkpoint_path, is_ours, is_edited=not is_ours and (has_our_comment or not names_the_last)
    )


def point_at(directory: str, names: list[str], serial: int) -> None:
    """Writes the file that `tf.train.latest_checkpoint` reads, with paths that survive a move.

    Its last line is a comment that differs after each save, so a follower has only this file to watch.
    """
    lines = [f"model_checkpoint_path: {_quoted(names[-1])}"]
    lines += [f"all_model_checkpoint_paths: {_quoted(name)}" for name in names[-_MOST_NAMED:]]
    lines += [f"{_NEWS}wrote {_quoted(names[-1])}", f"{_NEWS}save {serial}\n"]
    files.write_atomically(files.join(directory, STATE_FILE), "\n".join(lines).encode())


@functools.lru_cache(_MOST_NAMED)
def _quoted(name: str) -> str:
    return f'"{text_encoding.CEscape(name.encode(), False)}"'


def news_in(directory: str) -> bytes | None:
    """Reads one small file, whose content changes with each save. Returns None where we have not written it."""
    content = files.read_if_there(files.join(directory, STATE_FILE), _MAX_STATE_BYTES)
    return content if content is not None and _NEWS.encode() in content else None


def tell_followers(directory: str, news: str) -> None:
    """Changes what `news_in` returns."""
    content = news_in(directory)
    if content is not None:
        before = content[: content.rindex(_NEWS.encode())]
        files.write_atomically(files.join(directory, STATE_FILE), before + f"{_NEWS}{news}\n".encode())


def scan(directory: str) -> list[Checkpoint]:
    """Returns a folder's checkpoints, the latest last; ours count as later than other programs'."""
    return among(directory, files.names_in(directory))


def among(directory: str, entries: list[str]) -> list[Checkpoint]:
    """Like `scan`, given the folder's entries."""
    examined = [examine(directory, entry.removesuffix(INDEX)) for entry in entries if entry.endswith(INDEX)]
    found = [checkpoint for checkpoint in examined if checkpoint is not None]
    pointed = None
    if not all(checkpoint.ours for checkpoint in found):
        pointer = pointer_in(directory)
        pointed = pointer and pointer.name

    def recency(one: Checkpoint) -> tuple[bool, int, bool, int]:
        return one.ours, one.stamp.get("serial", -1), one.name == pointed, one.step or 0

    return sorted(found, key=recency)


def latest(directory: str) -> Checkpoint | None:
    return next((checkpoint for checkpoint in reversed(scan(directory)) if checkpoint.damage is None), None)
