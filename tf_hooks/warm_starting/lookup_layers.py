"""Has each token of a lookup layer keep its values, where the source holds the tokens that they were trained with."""

from __future__ import annotations

from collections.abc import Callable, Iterable

import keras
import numpy as np

from tf_hooks.common import log
from tf_hooks.core.api.values import Variable
from tf_hooks.core.state import stable_names
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import derived_values, lookup_vocabularies, vocabulary_tables
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.warm_starting.matching.source_prefix import Portion
from tf_hooks.warm_starting.problems import Problem
from tf_hooks.warm_starting.sources import saved_tokens
from tf_hooks.warm_starting.sources.source import Source
from tf_hooks.warm_starting.targets import Target


class ChangedVocabularies:
    """
    Args:
        target: The variables and their layers.
        portion: The source.
        saved_shape: Returns a variable's shape in the source; None for one that is not to be loaded from it.

    Attributes:
        positions: For each table that follows its tokens, each row's old one, or -1.
        idf_weights: By the path of a layer of tf_keras, those that it is to get. They are in no ordinary variable.
        tokens: By the path of a layer that has no vocabulary, the source's, with any idf weights.
        refusals: Why such a layer cannot take them.
        doubts: By variable, why its rows may belong to other tokens.
    """

    def __init__(self, target: Target, portion: Portion, saved_shape: Callable[[str], tuple[int, ...] | None]) -> None:
        self._target, self._path, self._saved_shape = target, portion.source.path, saved_shape
        self.positions: dict[str, np.ndarray] = {}
        self.doubts: dict[str, Problem] = {}
        self.idf_weights: dict[str, np.ndarray] = {}
        self.tokens: dict[str, list[np.ndarray]] = {}
        self.refusals: list[Problem] = []
        idf_weights = {portion.rest_of(name): read for name, read in portion.source.idf_weights.items()}
        reading = portion.source.vocabularies if target.lookups else {}
        saved = {portion.rest_of(name): read() for name, read in reading.items()}
        own = {
            path: saved_tokens.as_texts(lookup_vocabularies.Vocabulary(one).read()[0])
            for path, one in target.lookups.items()
        }
        pairs = _paired(own, saved, target)
        spare = [old for name, old in saved.items() if old and name not in pairs.values()]
        for path, new in own.items():
            old = saved.get(pairs.get(path, ""))
            if new and old and pairs[path] in idf_weights and has_idf_weights(target.lookups[path]):
                self.idf_weights[path] = _by_token(idf_weights[pairs[path]](), old, new, target.lookups[path])
            if new and old and new != old:
                self._follow(path, old, new)
            elif old and not new:
                self._take_the_tokens(path, old, idf_weights.get(pairs[path]))
            elif new and old is None and spare and new not in spare:
                self._doubt(path, min(map(len, spare)))

    def _shape_of(self, variable: Variable) -> tuple[int, ...] | None:
        return self._saved_shape(self._target.variables.find(variable) or "")

    def _take_the_tokens(self, path: str, old: list[str], idf_weights: Callable[[], np.ndarray] | None) -> None:
        layer = self._target.lookups[path]
        tables = vocabulary_tables.suspects(layer, self._target.layers)
        if tables and not any(map(self._shape_of, tables)):
            return
        try:
            contents = [np.array(old, object if keras_kinds.is_a(layer, "layers.StringLookup") else np.int64)]
            contents += [idf_weights()[: len(old)]] if idf_weights and layer.output_mode == "tf_idf" else []
            # A copy shows what the layer would refuse, before anything has changed.
            type(layer).from_config(layer.get_config()).set_vocabulary(contents[0].tolist(), *contents[1:])
        except ValueError as error:
            fact = f"{path} has no tokens, and cannot take those of {self._path}: {log.first_line(error)}."
            self.refusals.append(Problem(path, fact, "Build it as it was trained, or give it a vocabulary first."))
        else:
            self.tokens[path] = contents

    def _follow(self, path: str, old: list[str], new: list[str]) -> None:
        target = self._target
        remaps = vocabulary_tables.remaps(target.lookups[path], old, new, target.layers, self._shape_of)
        if remaps is None:
            self._doubt(path, len(old))
        for remap in remaps or ():
            self.positions[str(target.variables.find(remap.variable))] = remap.positions

    def _doubt(self, path: str, rows: int) -> None:
        for variable in vocabulary_tables.suspects(self._target.lookups[path], self._target.layers):
            name, shape = str(self._target.variables.find(variable)), self._shape_of(variable)
            if shape and shape[0] >= rows:
                self.doubts[name] = doubt_of(name, f"{path} has another vocabulary than in {self._path}")


def has_idf_weights(layer: keras.Layer) -> bool:
    return bool(not flavor_of(layer).lists_idf_weights and layer.output_mode == "tf_idf")


def _by_token(saved: np.ndarray, old: list[str], new: list[str], layer: keras.Layer) -> np.ndarray:
    own = np.asarray(layer.idf_weights_const)
    positions = vocabulary_tables.positions(old, new, len(own))
    return np.where(positions >= 0, saved[positions], own).astype(own.dtype)


def assign_idf_weights(layer: keras.Layer, idf_weights: np.ndarray) -> None:
    layer.idf_weights.assign(idf_weights)
    layer.idf_weights_const = layer.idf_weights.value()
    derived_values.note_change([layer])


def doubt_of(name: str, fact: str) -> Problem:
    return Problem(
        name,
        f"{fact}, and it is not evident where the values of {name} belong.",
        "Give the layer its old vocabulary, or say where with a VocabInfo in var_name_to_vocab_info.",
    )


def warn_of_lookups_in_the_input(target: Target, source: Source, loaded: Iterable[str]) -> None:
    """A model by itself does not lead to the layers in its data."""
    is_in_the_input = any(name.startswith("input_lookup_") for name in source.vocabularies)
    tables = [name for name in loaded if keras_kinds.is_a(target.layer_of(name), "layers.Embedding")]
    if is_in_the_input and tables and not target.lookups:
        log.warn(
            f"{min(tables)} is loaded by position, and was trained with a lookup layer in the input. If its tokens "
            "have changed, pass a WarmStartHook to fit, which sees that layer. To predict, give the layer the old "
            'tokens: tf.train.load_variable(path, "vocabularies/input_lookup_0").'
        )


def _paired(own: dict[str, list[str]], saved: dict[str, list[str]], target: Target) -> dict[str, str]:
    """Goes by name. Keras' files know the lookup inside a `TextVectorization` by that layer's."""
    outer = {path.rpartition("/")[0] if _is_inside(path, target) else path: path for path in own}
    pairs = {outer[path]: name for path, name in stable_names.paired(outer, saved, target.stems).items()}
    pairs.update(stable_names.paired(own, saved, target.stems))
    left = [path for path in own if path not in pairs], [name for name in saved if name not in pairs.values()]
    if len(left[0]) == len(left[1]) == 1:
        pairs[left[0][0]] = left[1][0]
    return pairs


def _is_inside(path: str, target: Target) -> bool:
    outer: keras.Layer | None = target.layers.get(path.rpartition("/")[0])
    return vocabulary_tables.is_text_vectorization(outer)
