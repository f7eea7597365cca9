"""`average_checkpoints`."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import os
import uuid
from collections.abc import Iterable, Iterator

import numpy as np

from tf_hooks.common import checks, codec
from tf_hooks.core.state import stable_names
from tf_hooks.storage import files, scratch, urls
from tf_hooks.warm_starting import source_paths
from tf_hooks.warm_starting.sources import array_files, averages, readers
from tf_hooks.warm_starting.sources.source import Naming, Source, SourceTensor
from tf_hooks.warm_starting.warm_start_report import WarmStartError

_SHOWN = 5


def average_checkpoints(sources: Iterable[checks.PathLike], output: checks.PathLike) -> str:
    """Writes the mean of the float weights of several sources to one file, which `warm_start` reads.

    It reads one tensor at a time. Other weights are the last source's, and an optimizer's state is left out.

    ```python
    model.fit(x, y, callbacks=[tf_hooks.CheckpointSaverHook("runs/a", save_steps=1)])
    tf_hooks.average_checkpoints(tf_hooks.list_checkpoints("runs/a")[-3:], "mean.safetensors")
    tf_hooks.warm_start(model, "mean.safetensors")
    ```

    Args:
        sources: Checkpoints, or other files of one format that `warm_start` reads. A folder stands for its latest.
        output: The file. It is an `.npz` if its name ends so, and else in the safetensors format.

    Returns:
        Its path.

    Raises:
        WarmStartError: If the sources differ in their weights' names, shapes or types, or in their vocabularies.
        ValueError: If there is no source, or `output` exists and is no average.
    """
    if isinstance(sources, (str, bytes, os.PathLike)) or not isinstance(sources, Iterable):
        raise TypeError(f"sources must be a list of checkpoints. Received: {sources=}.")
    paths, target = [source_paths.checked("Each of sources", one) for one in sources], urls.checked("output", output)
    if not paths:
        raise ValueError("sources is empty. Give the checkpoints to average.")
    _require_room(target)
    with contextlib.ExitStack() as stack:
        *others, last = [stack.enter_context(readers.open_source(path)) for path in paths]
        if last.naming is Naming.NONE and last.graph is not None:
            raise WarmStartError(f"{last.path} has no names for its weights. Load it, and save it with save_weights.")
        others = [_named_as_in(last, other) for other in others]
        for other in others:
            _require_alike(other, last)
        tensors = {name: _mean_of([*others, last], name) for name in averages.names_to_keep(last)}
        write = array_files.write_npz if target.endswith(".npz") else array_files.write_safetensors
        with _putting_in_place(target) as local:
            write(local, tensors, averages.description_of(last))
    return target


def _require_room(target: str) -> None:
    if not files.exists(target):
        return
    with contextlib.suppress(WarmStartError), contextlib.ExitStack() as stack:
        if not files.is_folder(target) and stack.enter_context(readers.open_source(target)).is_an_average:
            return
    raise ValueError(f"output={target!r} exists, and is no average. Give the name of a new file.")


def _named_as_in(model: Source, source: Source) -> Source:
    """Gives a source the other's automatic names, which differ where one process has built the model twice.

    It does so only if the numbers and the order of the weights pair them in the same way.
    """
    ours, theirs = (
        {part for name in (*one.weights, *one.vocabularies) for part in name.split("/")} for one in (source, model)
    )
    stems = {stable_names.split_number(part)[0] for part in ours ^ theirs}
    weights = stable_names.paired(source.weights, model.weights, stems)
    in_order = [weights.get(name) for name in source.order or source.weights]
    if not stems or in_order != (model.order or model.weights):
        return source
    layers = stable_names.paired(source.vocabularies, model.vocabularies, stems)
    return dataclasses.replace(
        source,
        tensors={theirs: source.tensors[name] for name, theirs in weights.items()},
        vocabularies={theirs: source.vocabularies[layer] for layer, theirs in layers.items()},
    )


def _require_alike(one: Source, other: Source) -> None:
    def described(source: Source, name: str) -> str:
        tensor = source.tensors[name] if name in source.weights else None
        return (
            f"missing from {source.path}" if tensor is None else f"{tensor.dtype}{list(tensor.shape)} in {source.path}"
        )

    def kinds(source: Source) -> dict[str, object]:
        return {name: source.tensors[name][:2] for name in source.weights}

    first, second = kinds(one), kinds(other)
    differing = [name for name in {**first, **second} if first.get(name) != second.get(name)]
    if differing:
        shown = "; ".join(
            f"{name} is {described(one, name)}, and {described(other, name)}" for name in differing[:_SHOWN]
        )
        more = f"; and {len(differing) - _SHOWN} more" if len(differing) > _SHOWN else ""
        raise WarmStartError(f"The sources are of different models: {shown}{more}.")
    for layer, tokens in other.vocabularies.items():
        if layer in one.vocabularies and one.vocabularies[layer]() != tokens():
            raise WarmStartError(
                f"{layer} has other tokens in {one.path} than in {other.path}, so their rows do not match."
            )


def _mean_of(sources: list[Source], name: str) -> SourceTensor:
    last = sources[-1].tensors[name]
    if not last.is_weight or "float" not in last.dtype:
        return last._replace(read=functools.partial(readers.read_tensor, sources[-1], name))

    def read() -> np.ndarray:
        total = np.zeros(last.shape, np.float64)
        for source in sources:
            np.add(total, readers.read_tensor(source, name), out=total, casting="unsafe")
        total /= len(sources)
        return total.astype(codec.dtype_named(last.dtype), copy=False)

    return last._replace(read=read)


@contextlib.contextmanager
def _putting_in_place(target: str) -> Iterator[str]:
    """Yields a local path to write to, so that `target` is never half written."""
    folder = os.path.dirname(target) or "."
    if not files.abilities(folder).rename:
        with scratch.folder() as staging:
            yield os.path.join(staging, "average")
            files.upload(os.path.join(staging, "average"), target)
        return
    temporary = f"{target}.tmp-{uuid.uuid4().hex[:8]}"
    try:
        yield temporary
        files.rename(temporary, target)
    finally:
        files.discard(temporary)
