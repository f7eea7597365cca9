"""LoRA factors: merged into a layer that has no place for them, and made harmless where the source has none."""

from __future__ import annotations

import re
from collections.abc import Collection
from typing import NamedTuple

import numpy as np

from tf_hooks.common.unique_names import few_of
from tf_hooks.core.state import stable_names
from tf_hooks.warm_starting.problems import LayerError, Problem
from tf_hooks.warm_starting.sources import readers
from tf_hooks.warm_starting.sources.source import Source
from tf_hooks.warm_starting.targets import Target

_FACTOR = re.compile(r"(.*/)?lora_(kernel|embeddings)_[ab]")


class LoraFactors(NamedTuple):
    """The saved factors of one kernel or table."""

    a: str
    b: str


def factors_of(name: str) -> tuple[str, str]:
    """Returns the names that the two factors of a kernel or table have."""
    scope, slash, label = name.rpartition("/")
    return f"{scope}{slash}lora_{label}_a", f"{scope}{slash}lora_{label}_b"


def base_of(factor: str) -> str:
    """Returns the name of the kernel or table that a factor is added to."""
    return _FACTOR.sub(r"\1\2", factor)


def adapter_of(source: Source, tensor: str) -> LoraFactors | None:
    """Returns the factors that the source keeps beside a tensor."""
    a, b = (source.beside(tensor, label) for label in factors_of(source.label_of(tensor).lstrip("_")))
    return LoraFactors(a, b) if a and b else None


def fits(target: Target, name: str, source: Source, adapter: LoraFactors) -> bool:
    """Whether the variable `name` has factors of its own that can take the saved ones."""
    return all(
        factor in target.variables and target.shape_of(factor) == source.tensors[tensor].shape
        for factor, tensor in zip(factors_of(name), adapter, strict=True)
    )


def alpha_of(target: Target, source: Source, tensor: str) -> float | None:
    """Returns the `lora_alpha` of a tensor's layer, if the source records it."""
    if not source.lora_alphas:
        return None
    portable = stable_names.renumbered(source.weights, target.stems)[tensor]
    return source.lora_alphas.get(portable.rpartition("/")[0])


def merged(name: str, base: np.ndarray, source: Source, adapter: LoraFactors, alpha: float | None) -> np.ndarray:
    """Returns the kernel or table that the saved layer computed with.

    Args:
        name: The variable.
        base: The saved kernel or table.
        source: What has the factors.
        adapter: The factors.
        alpha: The layer's `lora_alpha`, or None for Keras' default, which is the rank.

    Raises:
        LayerError: If `base` is quantized.
    """
    if base.dtype.kind in "iu":
        raise LayerError(
            name,
            f"{name} is quantized in {source.path} and has LoRA factors, which cannot be merged into it.",
            "Call quantize and then enable_lora on the model first, as for the source.",
        )
    a, b = (readers.read_tensor(source, factor) for factor in adapter)
    scale = 1.0 if alpha is None else alpha / len(b)
    return (base + scale * np.matmul(a, b)).astype(base.dtype)


def unknown_alpha(source: Source, names: list[str]) -> Problem:
    fact = f"The LoRA factors of {few_of(names)} cannot be merged, since {source.path} does not record lora_alpha."
    return Problem(names[0], fact, "Call enable_lora on the model first, with the rank and lora_alpha of the old run.")


def dropped_factors(source: Source, used: Collection[str]) -> list[Problem]:
    """Returns a problem if the source has factors, and none has been loaded or merged."""
    factors = [name for name in source.weights if re.search(r"(^|[./])lora_", source.label_of(name))]
    if not factors or any(name in used for name in factors):
        return []
    fact = f"{source.path} has LoRA factors that nothing took, so its fine-tuning would be lost: {few_of(factors)}."
    remedy = "Call enable_lora on the model first, and map their names if they differ. Or use on_missing='skip'."
    return [Problem(factors[0], fact, remedy)]
