"""Matches the weights of one layer by the order in which the file has them."""

from __future__ import annotations

import collections
from collections.abc import Sequence

from tf_hooks.warm_starting.matching.source_prefix import Pairs
from tf_hooks.warm_starting.sources.source import Format, Source
from tf_hooks.warm_starting.targets import Target


def in_order(target: Target, variables: Sequence[str], source: Source, tensors: Sequence[str]) -> Pairs:
    """Returns a tensor for each variable, or nothing where the order leaves a doubt.

    Args:
        target: What has the variables.
        variables: Those of one layer and of the layers inside it, in the order in which they were made.
        source: What has the tensors.
        tensors: Those of the same layer, in the file's order.
    """
    tensors = [tensor for tensor in tensors if not source.label_of(tensor).startswith("lora_")]
    if len(variables) != len(tensors):
        variables, tensors = _without_a_bias(target, variables, source, tensors)
    if len(variables) != len(tensors):
        return {}
    orders = [variables]
    if source.format is Format.KERAS_2:
        # There the frozen weights come last, and the file does not say which those were.
        orders.append(sorted(variables, key=lambda name: not target.variables[name].trainable))
    answers = []
    for ordered in orders:
        pairs = _paired(target, ordered, source, tensors)
        if pairs and pairs not in answers:
            answers.append(pairs)
    if len(answers) > 1:
        answers = [pairs for pairs in answers if shapes_agree(target, source, pairs)]
    return answers[0] if len(answers) == 1 else {}


def _without_a_bias(
    target: Target, variables: Sequence[str], source: Source, tensors: Sequence[str]
) -> tuple[Sequence[str], Sequence[str]]:
    """A single layer may have `use_bias` on one side only."""
    if len({name.rpartition("/")[0] for name in variables}) != 1:
        return variables, tensors
    return (
        [name for name in variables if target.label_of(name) != "bias"],
        [tensor for tensor in tensors if source.label_of(tensor) != "bias"],
    )


def _paired(target: Target, variables: Sequence[str], source: Source, tensors: Sequence[str]) -> Pairs:
    """The first `kernel` goes with the first `kernel`, and so on. What is left goes by the order alone."""
    ours, theirs = collections.defaultdict(list), collections.defaultdict(list)
    for name in variables:
        ours[target.label_of(name)].append(name)
    for tensor in tensors:
        theirs[source.label_of(tensor)].append(tensor)
    pairs: Pairs = {}
    for label, names in ours.items():
        if len(names) == len(theirs[label]):
            pairs.update(zip(names, theirs[label], strict=True))
    taken = set(pairs.values())
    other_variables = [name for name in variables if name not in pairs]
    other_tensors = [tensor for tensor in tensors if tensor not in taken]
    rest = dict(zip(other_variables, other_tensors, strict=True))
    if any(_is_another_weight(target, name, source, tensor) for name, tensor in rest.items()):
        return {}
    pairs.update(rest)
    return {} if is_shuffled(target, source, pairs) else pairs


def _is_another_weight(target: Target, variable: str, source: Source, tensor: str) -> bool:
    ranks = len(target.shape_of(variable)), len(source.tensors[tensor].shape)
    is_a_conv1d_of_keras1 = source.is_from_keras1 and ranks == (3, 4)
    if ranks[0] != ranks[1] and not is_a_conv1d_of_keras1:
        return True
    # A layer with `scale=False` still has the attribute `gamma`, so a saved `gamma` cannot be its `beta`.
    attributes = vars(target.layer_of(variable))
    label = source.label_of(tensor)
    return label in attributes and attributes[label] is not target.variables[variable]


def shapes_agree(target: Target, source: Source, pairs: Pairs) -> bool:
    return all(target.shape_of(name) == source.tensors[tensor].shape for name, tensor in pairs.items())


def is_shuffled(target: Target, source: Source, pairs: Pairs) -> bool:
    """Whether the shapes would all fit in another order. Then those that fit in this one do so by chance."""
    ours = [target.shape_of(name) for name in pairs]
    theirs = [source.tensors[tensor].shape for tensor in pairs.values()]
    return ours != theirs and sorted(ours) == sorted(theirs)
