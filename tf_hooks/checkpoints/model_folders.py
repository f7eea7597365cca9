"""What a folder of any program means: the checkpoint that TensorFlow would take from it, or its newest export."""

from __future__ import annotations

import json
import os
import re

from tf_hooks.checkpoints import bundle_reader, listing
from tf_hooks.checkpoints.listing import Checkpoint, Pointer
from tf_hooks.common import checks
from tf_hooks.storage import files, urls

SAVED_MODEL_FILES = frozenset({"saved_model.pb", "saved_model.pbtxt"})
#: The files in which our exporters and Hugging Face's Trainer note a step, each with its key.
_STEP_RECORDS = {"tf_hooks_export.json": "step", "trainer_state.json": "global_step"}
_MAX_RECORD_BYTES = 100 * 2**20
_NUMBERED_FOLDER = re.compile(r"(?:checkpoint-)?([0-9]+)")
# `model.ckpt` or `model-200`, perhaps as the pattern for its shards.
_FIRST_FORMAT_NAME = re.compile(r".*(\.ckpt|-[0-9]+)")


def checkpoints_in(directory: str, entries: list[str]) -> list[Checkpoint]:
    """Returns a folder's checkpoints of either format. The one that the folder stands for is last."""
    found = listing.among(directory, entries)
    if not found:
        found = _of_first_format(directory, entries)
    pointer = None
    if listing.STATE_FILE in entries:
        pointer = listing.pointer_in(directory)
    if pointer is None or pointer.is_ours:
        return found
    named = _named_by(pointer, directory, found)
    if named is None:
        return found
    # Our saver leaves another program's `checkpoint` file alone, so that file knows nothing of ours.
    if not named.ours and any(checkpoint.ours for checkpoint in found):
        return found
    return [*(checkpoint for checkpoint in found if checkpoint is not named), named]


def _of_first_format(directory: str, entries: list[str]) -> list[Checkpoint]:
    """Returns the checkpoints that have no index, in the order of their steps."""
    names = set()
    for entry in entries:
        path = files.join(directory, entry)
        if not _FIRST_FORMAT_NAME.fullmatch(entry) or ".data-" in entry:
            continue
        if files.size(path) and not files.is_folder(path) and bundle_reader.ends_like_a_table(path):
            names.add(bundle_reader.as_pattern(entry))
    examined = [listing.examine(directory, name) for name in sorted(names)]
    return sorted(filter(None, examined), key=lambda checkpoint: checkpoint.step or 0)


def _named_by(pointer: Pointer, directory: str, found: list[Checkpoint]) -> Checkpoint | None:
    """A folder that has been copied still names the original's files, so its own come first."""
    for checkpoint in found:
        if checkpoint.name == pointer.name:
            return checkpoint
    places = [files.join(directory, pointer.name)]
    # A file never sends us to a server that the user has not named.
    if files.is_local(pointer.path) and not os.path.isabs(pointer.path):
        places.append(files.join(directory, pointer.path))
    elif files.is_local(pointer.path) and files.is_local(directory):
        places.append(pointer.path)
    for place in places:
        if not files.is_folder(place):
            named = listing.examine(*os.path.split(place))
            if named is not None:
                return named
    return None


def newest_numbered(directory: str, entries: list[str]) -> str | None:
    """Returns the whole export, or the Trainer's `checkpoint-<step>`, with the highest number."""
    numbers = {}
    for entry in entries:
        match = _NUMBERED_FOLDER.fullmatch(entry)
        if match:
            numbers[entry] = int(match[1])
    for entry in sorted(numbers, key=numbers.__getitem__, reverse=True):
        folder = files.join(directory, entry)
        # Each writer puts one of these in place after the weights.
        if files.is_folder(folder) and {*SAVED_MODEL_FILES, *_STEP_RECORDS}.intersection(files.names_in(folder)):
            return folder
    return None


def recorded_step(directory: str, entries: list[str]) -> int | None:
    """Returns the step that an exporter or a Trainer has noted beside its weights."""
    for name, key in _STEP_RECORDS.items():
        if name not in entries:
            continue
        content = files.read_if_there(files.join(directory, name), _MAX_RECORD_BYTES)
        try:
            return int(json.loads(content or b"")[key])
        except (ValueError, LookupError, TypeError):
            continue
    return None


def latest_step(model_dir: checks.PathLike) -> int | None:
    """Returns the step of the checkpoint that a folder stands for, the one that `warm_start` would read.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.CheckpointSaverHook("runs/a", save_steps=100)])
    assert tf_hooks.latest_step("runs/a") == tf_hooks.global_step(model)
    ```

    Args:
        model_dir: A folder of checkpoints (ours, Estimator's or a TF1 `Saver`'s), a SavedModel, a folder of
            numbered SavedModels, or a Hugging Face Trainer's folder.

    Returns:
        The step, or None if the folder holds no complete checkpoint or does not record a step.

    Raises:
        ValueError: If `model_dir` is not a path.
        OSError: If the folder cannot be read.
    """
    directory = urls.checked("model_dir", model_dir)
    entries = files.names_in(directory)
    for checkpoint in reversed(checkpoints_in(directory, entries)):
        if checkpoint.damage is None:
            return checkpoint.step
    step = recorded_step(directory, entries)
    if step is not None:
        return step
    if SAVED_MODEL_FILES.intersection(entries):
        variables = listing.examine(files.join(directory, "variables"), "variables")
        return None if variables is None else variables.step
    newest = newest_numbered(directory, entries)
    return None if newest is None else latest_step(newest)
