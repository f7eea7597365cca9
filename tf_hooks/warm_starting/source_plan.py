"""Reads and checks everything that one source is to give, without changing a variable."""

from __future__ import annotations

import functools
from collections.abc import Sequence

import numpy as np

from tf_hooks.common import log
from tf_hooks.core.api.values import copies
from tf_hooks.core.state.stable_names import split_number
from tf_hooks.warm_starting import (
    foreign_layouts,
    incompatible_layers,
    lookup_layers,
    lora,
    missing_variables,
    planned_values,
    problems,
)
from tf_hooks.warm_starting.matching import by_path, matcher
from tf_hooks.warm_starting.matching.source_prefix import Candidates, Portion
from tf_hooks.warm_starting.planned_values import Value
from tf_hooks.warm_starting.problems import LayerError, Problem, ProblemError, ShapeError
from tf_hooks.warm_starting.selection import Selection
from tf_hooks.warm_starting.sources.readers import read_tensor
from tf_hooks.warm_starting.sources.source import Format, Source
from tf_hooks.warm_starting.targets import Target
from tf_hooks.warm_starting.warm_start_settings import WarmStartSettings


class SourcePlan:
    """What one source gives to the variables.

    Args:
        target: The variables.
        source: The open source.
        settings: The user's arguments for it.
        seed: For initializers that have none, where all workers must draw the same values.

    Attributes:
        values: What each variable is to get.
        fallbacks: What a variable is to get if no source has a value for it.
        idf_weights: What each lookup layer of tf_keras is to get.
        tokens: What each lookup layer that has no vocabulary is to get.
        skipped: Why each other chosen variable keeps its value.
        missing: The variables that the source lacks. Another source may have them.
        problems: All else that is wrong.
    """

    def __init__(self, target: Target, source: Source, settings: WarmStartSettings, seed: int | None) -> None:
        self.source, self.settings = source, settings
        self._target, self._seed = target, seed
        self._portion = Portion(source, settings.prefix)
        self._choice = Selection(target, settings)
        self.values: dict[str, Value] = {}
        self.fallbacks: dict[str, Value] = {}
        self.skipped: dict[str, str] = {}
        self.missing: list[str] = []
        self.problems = list(self._choice.problems)
        #: The saved factors that have been merged into each variable's value.
        self._merged: dict[str, lora.LoraFactors] = {}

        changed = lookup_layers.ChangedVocabularies(target, self._portion, self._saved_shape)
        self._positions = changed.positions
        self._remapped = {*self._positions, *self._choice.vocabularies}
        self.idf_weights = {path: one for path, one in changed.idf_weights.items() if path in self._with_idf_weights()}
        self.tokens = {} if self._choice.vocabularies else changed.tokens
        if not self._choice.vocabularies:
            self.problems += changed.refusals
            self.problems += changed.doubts.values()

        by_layer: dict[str, list[str]] = {}
        for name in self._choice.names:
            by_layer.setdefault(name.rpartition("/")[0], []).append(name)
        for names in by_layer.values():
            self._plan_layer(names)
        self._refuse_what_the_source_does_not_record()
        if not callable(settings.var_name_to_prev_var_name):
            self._refuse_a_doubtful_order()
        if len(self._choice.names) == len(target.variables) and settings.on_missing == "raise" and not self.problems:
            self.problems += lora.dropped_factors(source, self._used())

    @property
    def unused(self) -> list[str]:
        """The source's weights that nothing took."""
        used = self._used()
        return [name for name in self.source.weights if name not in used]

    def _used(self) -> set[str]:
        factors = [factor for name, adapter in self._merged.items() if name in self.values for factor in adapter]
        return {*factors, *(value.origin for value in self.values.values())}

    def problems_of_absence(self, given: set[str]) -> list[str]:
        """Returns a message about the variables that must be in a source, and are not among the `given` ones."""
        names = [name for name in self.missing if name not in given and name in self._target.listed]
        has_a_wrong_prefix = self.settings.prefix and not self._portion.paths
        if names and (self.settings.on_missing == "raise" or has_a_wrong_prefix):
            return [self._explained(names)]
        return []

    def _explained(self, names: Sequence[str]) -> str:
        return missing_variables.explained(self._target, self._portion, names, self._choice.renames)

    def warn(self, given: set[str]) -> None:
        """Warns of what is allowed and may not be meant. `given` has the variables that any source fills."""
        if not self.values:
            skipped = [f"{name}: {why}." for name, why in self.skipped.items()]
            reason = self._explained(self.missing) if self.missing else " ".join(skipped[:1])
            log.warn(f"Nothing is loaded from {self.source.path}. {reason}")
            return
        unsaved = [name for name in self.missing if name not in given and name not in self._target.listed]
        if unsaved and self.settings.on_missing == "raise":
            log.warn(
                f"{unsaved[0]} keeps its value, since it is not in {self.source.path}. Keras does not save it."
                + problems.likewise(unsaved[1:])
            )
        lookup_layers.warn_of_lookups_in_the_input(self._target, self.source, self.values.keys() - self._remapped)

    def _refuse_what_the_source_does_not_record(self) -> None:
        merged = [self.values[name] for name in self._merged if name in self.values]
        unknown = [value.name for value in merged if lora.alpha_of(self._target, self.source, value.origin) is None]
        if unknown:
            self.problems.append(lora.unknown_alpha(self.source, unknown))
        if self.values and self.settings.on_missing == "raise":
            for path in sorted(self._with_idf_weights() - self.idf_weights.keys() - self.tokens.keys()):
                fact = f"{path} needs the old idf weights, and {self.source.path} has none that we can read."
                remedy = "Call set_vocabulary with the old tokens and idf weights, and pass on_missing='skip'."
                self.problems.append(Problem(path, fact, remedy))

    def _refuse_a_doubtful_order(self) -> None:
        """Automatic names go by their order. If a like layer of the source is left over, it may be any that is gone."""
        by_order = [name for name in self.values if self._target.has_an_automatic_layer(name)]
        by_order = [name for name in by_order if name not in self._choice.renames]
        if not by_order:
            return
        taken = {*self._used(), *(tensor for tensors in self._found.values() for tensor in tensors)}
        left_over = {self._kind_of(tensor): tensor for tensor in self._portion.paths if tensor not in taken}
        for name in by_order:
            origin = self.values[name].origin
            other = left_over.get(self._kind_of(origin))
            if other is not None and not self._is_a_second_copy(other, taken):
                fact = f"{name} would get {origin} by the order of automatic names, and {other} fits too."
                remedy = (
                    "Say which layers you mean with prefix or var_name_to_prev_var_name. If you have only removed the "
                    "last layers, pass var_name_to_prev_var_name=lambda name: None."
                )
                self.problems.append(Problem(name, fact, remedy))
                return

    def _is_a_second_copy(self, tensor: str, taken: set[str]) -> bool:
        """Keras saves a variable once for each layer that holds it, as a wrapper does its layer's kernel."""
        value = read_tensor(self.source, tensor)
        alike = (name for name in taken if self.source.tensors[name].shape == value.shape)
        return any(np.array_equal(value, read_tensor(self.source, name)) for name in alike)

    def _kind_of(self, tensor: str) -> tuple[str, str, tuple[int, ...]]:
        """Returns its layer's name without any number, its own name and its shape."""
        *_, layer, weight = f"/{tensor}".split("/")
        return split_number(layer)[0], weight, self.source.tensors[tensor].shape

    @functools.cached_property
    def _found(self) -> Candidates:
        return matcher.find(self._target, self._portion, fill_gaps=self.settings.on_missing == "raise")

    def _candidates(self, name: str) -> list[str]:
        renamed = self._choice.renames.get(name)
        if renamed is not None:
            tensor = self._portion.find(renamed)
            if tensor is None and self.source.format is Format.KERAS_3:
                tensor = self._portion.find(by_path.numbered(self._target, name, renamed))
            return [] if tensor is None else [tensor]
        candidates = self._found.get(name, [])
        shape = self._target.shape_of(name)
        fitting = [tensor for tensor in candidates if self.source.tensors[tensor].shape == shape]
        return fitting or candidates[:1]

    def _with_idf_weights(self) -> set[str]:
        """Returns the chosen layers that have any. One that was given its tokens has no variable to be chosen by."""
        paths = [path for path, layer in self._target.lookups.items() if lookup_layers.has_idf_weights(layer)]
        chosen = {name.rpartition("/")[0] for name in self._choice.names}
        return {path for path in paths if path in chosen or self._target.lookups[path].input_vocabulary is not None}

    def _saved_shape(self, name: str) -> tuple[int, ...] | None:
        candidates = self._candidates(name) if name in self._choice.names else []
        return self.source.tensors[candidates[0]].shape if candidates else None

    def _plan_layer(self, names: list[str]) -> None:
        """Plans the chosen variables of one layer, its LoRA factors last."""
        factors = [name for name in names if name in self._target.lora_factors]
        try:
            for name in names:
                if name not in factors:
                    self._plan_variable(name)
            self._check_layer([name for name in names if name in self.values])
        except LayerError as error:
            self._refuse_layer(names, error.problem)
            return
        for name in factors:
            self._plan_factor(name)

    def _check_layer(self, loaded: list[str]) -> None:
        if not loaded:
            return
        incompatible_layers.check_scales(self._target, loaded[0], loaded, self._remapped)
        for name in loaded:
            is_given_by_number = self._choice.renames.get(name, name).rpartition("/")[2].isdecimal()
            if not is_given_by_number:
                incompatible_layers.check_numbers(self._target, name, self.source, self.values[name].origin)

    def _refuse_layer(self, names: list[str], problem: Problem) -> None:
        for name in names:
            self.values.pop(name, None)
            self.skipped[name] = problem.fact.removesuffix(".")
        self.missing = [name for name in self.missing if name not in names]
        self.problems = [other for other in self.problems if other.subject not in names]
        if self.settings.on_mismatch == "raise":
            self.problems.append(problem)

    def _plan_factor(self, name: str) -> None:
        base, variable = lora.base_of(name), self._target.variables[name]
        if base not in self._merged and (name in self._choice.renames or self._candidates(name)):
            self._plan_variable(name)
            return
        self.skipped[name] = "a LoRA factor, which starts fresh"
        present = copies(variable)[0].numpy()
        # The loaded kernel has any fine-tuning in it, so the model's own factors must add nothing.
        if base in self.values and name.endswith("_b") and present.any():
            self.fallbacks[name] = Value(name, variable, "zeros", np.zeros_like(present))

    def _plan_variable(self, name: str) -> None:
        candidates = self._candidates(name)
        if not candidates and name in self._target.scratch:
            self.skipped[name] = "only adapt uses it"
        elif not candidates:
            self.skipped[name] = "not in the source"
            self.missing.append(name)
        elif len(candidates) > 1:
            choices = " or ".join(list(dict.fromkeys(candidates))[:3])
            fact = f"{name} is ambiguous in {self.source.path}: {choices} fits it, or fits another variable too."
            self.problems.append(Problem(name, fact, "Say which with var_name_to_prev_var_name."))
        else:
            self._plan_value(name, candidates[0])

    def _plan_value(self, name: str, tensor: str) -> None:
        try:
            self.values[name] = self._value(name, tensor)
        except LayerError:
            raise
        except ProblemError as error:
            if isinstance(error, ShapeError) and self.settings.on_mismatch == "skip":
                self.skipped[name] = error.shapes
            else:
                self.problems.append(error.problem)

    def _value(self, name: str, tensor: str) -> Value:
        value = Value(name, self._target.variables[name], tensor)
        info = self._choice.vocabularies.get(name)
        if info is not None:
            # A bias has only the one axis, whichever its kernel's is.
            value.axis = min(info.axis, len(value.shape) - 1)
        layout = foreign_layouts.layout_of(
            self._target, name, self.source, tensor, functools.partial(self._saved_beside, value)
        )
        if layout is None and self.settings.transform is None:
            # A tensor that cannot fit is not read.
            stored = self.source.tensors[tensor]
            self._check_fit(value, stored.shape, stored.dtype)
        value.array = self._with_its_adapter(name, tensor)
        self._rearrange(value, layout)
        self._check_fit(value, value.array.shape, value.array.dtype.name)
        if info is not None:
            planned_values.add_vocabulary(value, info, self._seed)
        elif name in self._positions:
            self._follow_the_tokens(value)
        planned_values.cast(value)
        return value

    def _follow_the_tokens(self, value: Value) -> None:
        """A new token keeps the values that it was initialised with."""
        is_transformed = self.settings.transform is not None
        if is_transformed and not np.array_equal(value.array, self._with_its_adapter(value.name, value.origin)):
            raise ProblemError(*lookup_layers.doubt_of(value.name, "transform changes a table whose vocabulary is new"))
        value.positions = self._positions[value.name]
        value.backup = value.present_values_of_new_tokens()

    def _check_fit(self, value: Value, shape: tuple[int, ...], dtype: str) -> None:
        incompatible_layers.check_quantization(self._target, value.name, self.source, dtype)
        planned_values.check_shape(value, shape, self.source.path, is_remapped=value.name in self._remapped)

    def _with_its_adapter(self, name: str, tensor: str) -> np.ndarray:
        """Reads a tensor, and merges its LoRA factors into it unless the variable's own can take them."""
        adapter = lora.adapter_of(self.source, tensor)
        as_it_is = adapter is None and self.settings.transform is None
        array = planned_values.read(
            name, self.source, tensor, for_variable=self._target.variables[name] if as_it_is else None
        )
        if adapter is None or self._target.layer_of(name) is None:
            return array
        if lora.fits(self._target, name, self.source, adapter) and name not in self._remapped:
            return array
        self._merged[name] = adapter
        return lora.merged(name, array, self.source, adapter, lora.alpha_of(self._target, self.source, tensor))

    def _rearrange(self, value: Value, layout: foreign_layouts.Layout | None) -> None:
        """Applies the user's `transform`, and converts another implementation's layout."""
        saved, transformed = value.array, None
        if self.settings.transform is not None:
            given = saved if layout is None else saved.copy()
            transformed = value.array = planned_values.transformed(
                value.name, self.settings.transform, value.variable, given
            )
        if layout is not None:
            value.array = foreign_layouts.converted(value.name, layout, saved, transformed)
            value.is_converted = True

    def _saved_beside(self, value: Value, label: str) -> str | None:
        """Returns another tensor of the saved layer that a value comes from, whether or not it has been chosen."""
        other, renames = f"{value.name.rpartition('/')[0]}/{label}", self._choice.renames
        if other in self._target.variables and (other in renames or value.name not in renames):
            candidates = self._candidates(other)
            if len(candidates) == 1:
                return candidates[0]
        return self.source.beside(value.origin, label)
