"""What an average holds beside its tensors, so that it is matched to a model as its sources would be."""

from __future__ import annotations

import dataclasses
import functools
import json

import numpy as np

from tf_hooks.common.format_versions import check_version
from tf_hooks.warm_starting.sources.source import Format, Naming, Source

#: Its key in the metadata of safetensors, and its member in an `.npz`.
KEY = "tf_hooks_average"
VERSION = 1
_AS_THEY_ARE = ("step", "order", "layers", "keys", "layer_keys", "lora_alphas", "is_from_keras1", "is_from_theano")


def names_to_keep(source: Source) -> list[str]:
    """The boundaries of a `Discretization` are no weights, and its outputs depend on them."""
    tensors = source.tensors.items()
    return [
        name for name, one in tensors if one.is_weight or (name.startswith("vocabularies/") and "float" in one.dtype)
    ]


def description_of(source: Source) -> str:
    kept = set(names_to_keep(source))
    fields = {name: getattr(source, name) for name in _AS_THEY_ARE}
    return json.dumps(
        {
            "version": VERSION,
            "format": source.format.name,
            "naming": source.naming.name,
            **fields,
            "keys": {name: key for name, key in source.keys.items() if name in kept},
            "aliases": {alias: name for alias, name in source.aliases.items() if name in kept},
            "tensors": {name: [one.is_weight, one.label] for name, one in source.tensors.items() if name in kept},
            "vocabularies": {layer: read() for layer, read in source.vocabularies.items()},
            "idf_weights": {layer: read().tolist() for layer, read in source.idf_weights.items()},
        }
    )


def described(source: Source, description: str | bytes) -> Source:
    """Undoes `description_of`."""
    fields = json.loads(description)
    check_version(fields["version"], VERSION, source.path)
    return dataclasses.replace(
        source,
        format=Format[fields["format"]],
        naming=Naming[fields["naming"]],
        aliases=fields["aliases"],
        tensors={
            name: source.tensors[name]._replace(is_weight=is_weight, label=label)
            for name, (is_weight, label) in fields["tensors"].items()
        },
        vocabularies={layer: tokens.copy for layer, tokens in fields["vocabularies"].items()},
        idf_weights={
            layer: functools.partial(np.array, its, "float32") for layer, its in fields["idf_weights"].items()
        },
        is_an_average=True,
        **{name: fields[name] for name in _AS_THEY_ARE},
    )
