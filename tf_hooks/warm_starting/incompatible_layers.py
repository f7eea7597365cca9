"""Saved layers whose tensors would fit the variables, and mean something else there."""

from __future__ import annotations

from collections.abc import Collection

from tf_hooks.core.api.values import copies
from tf_hooks.warm_starting.problems import LayerError
from tf_hooks.warm_starting.sources.source import Source
from tf_hooks.warm_starting.targets import Target

_QUANTIZED = ("kernel", "embeddings")


def check_quantization(target: Target, name: str, source: Source, dtype: str) -> None:
    """Raises `LayerError` if only one of a kernel and its tensor holds codes, which mean nothing without a scale."""
    layer = target.layer_of(name)
    if layer is None or target.label_of(name) not in _QUANTIZED:
        return
    mode = getattr(layer, "quantization_mode", None)
    takes_codes = copies(target.variables[name])[0].dtype.is_integer
    if dtype in ("int8", "uint8") and not takes_codes:
        raise LayerError(
            name,
            f"{name} is quantized in {source.path}, and not in the model.",
            "Call quantize on the model first, with the mode of the source.",
        )
    if mode is not None and takes_codes and "float" in dtype:
        raise LayerError(
            name,
            f"{name} is quantized ({mode}) in the model, and not in {source.path}.",
            "Warm-start the model first, and call quantize after that.",
        )


def check_scales(target: Target, name: str, loaded: Collection[str], remapped: Collection[str]) -> None:
    """Raises `LayerError` unless a quantized kernel and its scales are all loaded, and all in the same way.

    Args:
        target: What has the variables.
        name: Any variable that is loaded.
        loaded: The variables of its layer that are loaded.
        remapped: The variables that have a vocabulary.
    """
    if getattr(target.layer_of(name), "quantization_mode", None) in (None, "float8"):
        return
    scope = name.rpartition("/")[0]
    for label in _QUANTIZED:
        codes, scale = f"{scope}/{label}", f"{scope}/{label}_scale"
        if (codes in loaded) != (scale in loaded) or (codes in remapped) != (scale in remapped):
            raise LayerError(
                name,
                f"{codes} is quantized, and would not be loaded or remapped together with {scale}.",
                "Give the layer the size and quantization mode of the source, and treat the two alike.",
            )


def check_numbers(target: Target, name: str, source: Source, tensor: str) -> None:
    """Raises `LayerError` where a weight more or less in a layer leaves open which one a number stands for."""
    layer = target.layer_of(name)
    if layer is None or tensor not in source.keys:
        return
    ours = list(map(target.shape_of, target.keys_of(layer)))
    theirs: list[tuple[int, ...]] = []
    while True:
        saved = source.beside(tensor, str(len(theirs)))
        if saved is None:
            break
        theirs.append(source.tensors[saved].shape)
    shorter, longer = sorted((ours, theirs), key=len)
    if any(shape in longer[: len(shorter)] for shape in longer[len(shorter) :]):
        raise LayerError(
            name,
            f"The layer of {name} has {len(ours)} weights in the model, and {len(theirs)} in {source.path}, "
            "which has numbers and no names for them.",
            "Build the layer as it was saved, or give each weight's number in var_name_to_prev_var_name.",
        )
