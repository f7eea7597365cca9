"""The vocabularies of lookup layers, which go with the embeddings that were trained on them."""

from __future__ import annotations

import weakref
from collections.abc import Mapping, Sequence

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common import live_objects, log
from tf_hooks.core.api.state import Value
from tf_hooks.core.state.subject import NonVariableState, Remap, SavedShape
from tf_hooks.core.tf_internals import variables
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import derived_values, vocabulary_tables
from tf_hooks.frontends.keras.vocabulary_tables import as_list, has_vocabulary

_read: weakref.WeakKeyDictionary[object, Value] = weakref.WeakKeyDictionary()
#: By layer, the tables that it had before. One that Python lets go of is destroyed, though a dataset still uses it.
_replaced: weakref.WeakKeyDictionary[object, list[object]] = weakref.WeakKeyDictionary()


def behind(handles: Sequence[tf.Tensor]) -> list[keras.Layer]:
    """Returns the lookup layers whose tables these are."""
    if not handles:
        return []
    of_lookups = keras_kinds.classes("layers.StringLookup", "layers.IntegerLookup")
    layers = [layer for layer in live_objects.instances_of(of_lookups) if "lookup_table" in vars(layer)]
    by_handle = {id(getattr(layer.lookup_table, "resource_handle", None)): layer for layer in layers}
    return list({id(handle): by_handle[id(handle)] for handle in handles if id(handle) in by_handle}.values())


class Vocabulary:
    """A layer's tokens in the order of their indices, and its idf weights if it has any."""

    def __init__(self, layer: keras.Layer, path: str = "") -> None:
        self.layer, self._path = layer, path

    def read(self) -> list[Value]:
        # A layer replaces its table and never changes it, so each is read once.
        layer = self.layer
        if layer.lookup_table not in _read:
            tokens = layer.get_vocabulary() if layer.lookup_table.size() else []
            _read[layer.lookup_table] = tf.constant(tokens, tf.as_dtype(layer.vocabulary_dtype))
        contents = [_read[layer.lookup_table]]
        if len(contents[0]) and layer.output_mode == "tf_idf":
            contents.append(tf.convert_to_tensor(layer.idf_weights_const))
        return contents

    def assign(self, contents: Sequence[Value]) -> None:
        layer = self.layer
        if not len(contents[0]) or _is_same(self.read(), contents):
            return
        log.event(f"{self._path} gets the checkpoint's vocabulary in place of the script's.")
        tokens = [token.decode() if isinstance(token, bytes) else token for token in np.asarray(contents[0]).tolist()]
        # With `pad_to_max_tokens` the layer has added weights, which it would refuse to take back.
        idf_weights = np.asarray(contents[1])[: len(tokens)] if len(contents) > 1 else None
        replaced = layer.lookup_table
        layer.set_vocabulary(tokens, idf_weights=idf_weights)
        if replaced.size():
            # A dataset that maps the layer holds on to the old table.
            variables.refill_static_table(replaced, like=layer.lookup_table)
            _replaced.setdefault(layer, []).append(replaced)
        derived_values.note_change([layer])

    def has_other_tokens_than(self, contents: Sequence[Value]) -> bool:
        ours = self.read()[0]
        return bool(len(ours) and len(contents[0])) and set(as_list(ours)) != set(as_list(contents[0]))

    def remaps(
        self, saved: Sequence[Value], layers: Mapping[str, keras.Layer], saved_shape: SavedShape
    ) -> list[Remap] | None:
        """The saved vocabulary stays where it has the same tokens in another order."""
        if not self.has_other_tokens_than(saved):
            return None
        found = vocabulary_tables.remaps(self.layer, as_list(saved[0]), as_list(self.read()[0]), layers, saved_shape)
        if found is None:
            raise ValueError(
                f"The vocabulary of {self.layer.name} has changed since the checkpoint, and it is not evident which "
                "weights its tokens index. Give it the old vocabulary; or train in a new folder, and warm start from "
                "this one with a VocabInfo for each of those weights."
            )
        return found


class Boundaries:
    """Those of a `Discretization`, which are to its numbers what a vocabulary is to tokens."""

    def __init__(self, layer: keras.Layer, path: str) -> None:
        self.layer, self._path = layer, path

    def read(self) -> list[Value]:
        boundaries = self.layer.bin_boundaries
        return [np.array([] if boundaries is None else boundaries, np.float64)]

    def assign(self, contents: Sequence[Value]) -> None:
        if len(contents[0]) and not _is_same(self.read(), contents):
            log.event(
                f"{self._path} gets the checkpoint's boundaries in place of the script's. A dataset that maps it "
                "keeps the script's."
            )
            self.layer.bin_boundaries = np.asarray(contents[0]).tolist()
            derived_values.note_change([self.layer])

    def has_other_tokens_than(self, contents: Sequence[Value]) -> bool:
        """A bucket with other boundaries has no old row, so the saved ones always stay."""
        return False


def among(layers: Mapping[str, keras.Layer]) -> dict[str, NonVariableState]:
    found: dict[str, NonVariableState] = {}
    for path, layer in layers.items():
        if has_vocabulary(layer):
            found[path] = Vocabulary(layer, path)
        elif keras_kinds.is_a(layer, "layers.Discretization"):
            found[path] = Boundaries(layer, path)
    return found


def _is_same(ours: Sequence[Value], theirs: Sequence[Value]) -> bool:
    return all(one is other or np.array_equal(one, other) for one, other in zip(ours, theirs, strict=False))
