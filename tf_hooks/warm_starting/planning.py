"""Reads and checks everything that one source is to give, without changing a variable."""

from __future__ import annotations

import dataclasses
import warnings
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import checks, log
from tf_hooks.core.api.values import copies
from tf_hooks.frontends.any_keras.vocabularies import Vocabulary, as_text, has_vocabulary
from tf_hooks.warm_starting import matching, remapping, slots, structure, vocabularies
from tf_hooks.warm_starting.report import WarmStartError
from tf_hooks.warm_starting.settings import WarmStartSettings
from tf_hooks.warm_starting.sources import opening
from tf_hooks.warm_starting.sources.source import Source
from tf_hooks.warm_starting.targets import Target


@dataclasses.dataclass
class Value:
    """What a variable is to get."""

    variable: Any
    origin: str
    array: np.ndarray
    #: With a vocabulary: each position's place in `array` or -1, their axis, and the values for the -1s.
    positions: np.ndarray | None = None
    axis: int = 0
    backup: Any = None


class _MismatchError(WarmStartError):
    pass


class Plan:
    def __init__(self, target: Target, source: Source, settings: WarmStartSettings, seed: int | None) -> None:
        self._target, self._source, self._settings, self._seed = target, source, settings, seed
        self.path, self.step = source.path, source.step
        self.values: dict[str, Value] = {}
        self.problems: list[str] = []
        self.skipped: dict[str, str] = {}
        #: Problems that go away if another source has the variable.
        self.missing: dict[str, str] = {}
        self._used: set[str] = set()

        infos = settings.var_name_to_vocab_info or {}
        self._infos = {
            name: infos[key] for key, name in target.resolve("var_name_to_vocab_info", infos, self.problems).items()
        }
        chosen = target.select(settings.selectors, self.problems)
        if settings.vars_to_warm_start is None:
            chosen = set(self._infos)
        if not settings.selectors and not chosen and not self.problems:
            self.problems.append(
                f"vars_to_warm_start={settings.vars_to_warm_start!r} selects nothing. Use '.*' for all."
            )
        renames = self._renames(chosen)
        for argument, names in (("var_name_to_vocab_info", self._infos), ("var_name_to_prev_var_name", renames)):
            for name in names.keys() - chosen:
                self.problems.append(
                    f"{argument} has {name!r}, which vars_to_warm_start leaves out. Add it or drop it."
                )
        automatic = matching.by_name(target, source)
        if not automatic and not renames.keys() >= chosen and source.naming != "plain":
            automatic = structure.by_structure(target, source)
        for name in target.variables:
            if name in chosen:
                self._plan(name, renames.get(name), automatic.get(name, []))
        if self.values and not self._infos:
            self._compare_vocabularies()

    def _compare_vocabularies(self) -> None:
        """Our checkpoints and `.keras` files say which tokens their embeddings belong to."""
        lookups = {path: layer for path, layer in self._target.layers.items() if has_vocabulary(layer)}
        if not lookups or not self._source.vocabularies:
            return
        saved = [read() for read in self._source.vocabularies]
        for path, layer in lookups.items():
            was_not_adapted = self._source.format != "tf_hooks" and layer.input_vocabulary is not None
            if not was_not_adapted and as_text(Vocabulary(layer).read()[0]) not in saved:
                log.warn(
                    f"{path} has another vocabulary than any in {self.path}, so its tokens will get the embeddings of "
                    "others. Give it the old vocabulary, or remap the embeddings with var_name_to_vocab_info."
                )

    @property
    def unused(self) -> list[str]:
        return [name for name in self._source.weights if name not in self._used]

    def _renames(self, chosen: set[str]) -> dict[str, str]:
        given = self._settings.var_name_to_prev_var_name or {}
        if not callable(given):
            return {
                name: given[key]
                for key, name in self._target.resolve("var_name_to_prev_var_name", given, self.problems).items()
            }
        renames = {}
        for name in chosen:
            answer = given(name)
            if answer is not None and not isinstance(answer, str):
                raise TypeError(
                    f"var_name_to_prev_var_name must return a name or None. Received: {answer!r} for {name!r}."
                )
            if answer not in (None, name):
                renames[name] = answer
        return renames

    def _plan(self, name: str, renamed: str | None, candidates: list[str]) -> None:
        source, variable = self._source, self._target.variables[name]
        if renamed is not None:
            found = source.find(renamed) or source.find(matching.spelled_for(source, self._target, name, renamed))
            candidates = [found] if found else []
        if len(candidates) > 1:
            candidates = [c for c in candidates if source.tensors[c].shape == tuple(variable.shape)] or candidates[:1]
        if not candidates and name in self._target.lora_factors:
            self._start_without_an_adapter(name, variable)
        elif not candidates and name in self._target.scratch:
            self.skipped[name] = "only adapt uses it"
        elif not candidates:
            hint = checks.nearest(renamed or name, source.weights)
            problem = f"{name}{f' (as {renamed})' if renamed else ''} is not in {source.path}. {hint}"
            self.skipped[name] = "not in the source"
            if self._settings.on_missing == "raise" and name not in self._target.listed:
                log.warn(f"{name} keeps its value, since it is not in {source.path}. Keras does not save it.")
            elif self._settings.on_missing == "raise":
                self.missing[name] = f"{problem} Map it with var_name_to_prev_var_name, or use on_missing='skip'."
        elif len(candidates) > 1:
            self.problems.append(
                f"{name} is ambiguous in {source.path}: {' or '.join(dict.fromkeys(candidates))} fits it, or fits "
                "another variable too. Say which with var_name_to_prev_var_name."
            )
        else:
            try:
                self.values[name] = self._value(name, variable, candidates[0])
                self._used.add(candidates[0])
            except WarmStartError as error:
                if isinstance(error, _MismatchError) and self._settings.on_mismatch == "skip":
                    self.skipped[name] = (
                        f"{tuple(variable.shape)} here, {source.tensors[candidates[0]].shape} in the source"
                    )
                else:
                    self.problems += error.problems

    def _start_without_an_adapter(self, name: str, variable: Any) -> None:
        """Keras merges LoRA factors into the kernel that it saves. The model's must add nothing to that."""
        if name.endswith("_b") and np.any(copies(variable)[0]):
            zeros = np.zeros(variable.shape, copies(variable)[0].dtype.as_numpy_dtype)
            self.values[name] = Value(variable, "zeros", zeros)
        else:
            self.skipped[name] = "a LoRA factor, which starts fresh"

    def _value(self, name: str, variable: Any, origin: str, like: Value | None = None) -> Value:
        """Reads one tensor. A slot is `like` its weight: transformed and remapped the same way."""
        shape, dtype = tuple(variable.shape), copies(variable)[0].dtype
        stored, transform, info = self._source.tensors[origin], self._settings.transform, self._infos.get(name)
        array = None
        if transform is not None:
            result = transform(
                like.variable if like else variable, np.require(opening.read_tensor(self._source, origin), None, "W")
            )
            if result is None:
                raise WarmStartError(f"transform returned None for {name}. Return the array, changed or not.")
            array = np.asarray(result)
        found = stored.shape if array is None else array.shape
        remapped = info is not None or (like is not None and like.positions is not None)
        # A bias has only the one axis, whichever its kernel's is.
        axis = like.axis if like else min(info.axis, len(shape) - 1) if info else 0
        if len(found) != len(shape) or any(
            a != b and not (remapped and i == axis) for i, (a, b) in enumerate(zip(found, shape, strict=True))
        ):
            raise _MismatchError(
                f"{name} is {shape} in the model and {found} in {self.path}"
                f"{'' if origin == name else f' (as {origin})'}. "
                "Leave it out with vars_to_warm_start, map it with var_name_to_prev_var_name, "
                "or use on_mismatch='skip'."
            )
        positions = like.positions if like else None
        backup: Any = None
        if info is not None:
            try:
                positions = vocabularies.old_positions(info, shape[axis], found[axis])
            except WarmStartError as error:
                raise WarmStartError(f"{name}: {error}") from None
            new = np.flatnonzero(positions < 0)
            backup = remapping.backup_values(info.backup_initializer, shape, axis, new, dtype, self._seed)
        elif positions is not None:
            backup = np.take(copies(variable)[0].numpy(), np.flatnonzero(positions < 0), axis)
        array = opening.read_tensor(self._source, origin) if array is None else array
        return Value(variable, origin, _cast(name, array, dtype), positions, axis, backup)

    def add_training_state(self, optimizer: Any) -> None:
        """Plans the optimizer's slots of every loaded weight."""
        if self.step is None:
            self.problems.append(f"training_state=True needs a global step, and {self.path} has none.")
        finder = slots.SlotFinder(self._source, optimizer)
        for weight, owned in slots.slots_by_weight(optimizer, self._target.variables).items():
            for slot, variable in owned.items() if weight in self.values else ():
                name, like = f"optimizer/{weight}/{slot}", self.values[weight]
                found = finder.find(like.origin, slot, variable)
                if found is None and slot == "average":
                    found = slots.SlotSource(like.origin)
                if found is not None:
                    try:
                        value = self.values[name] = self._value(name, variable, found.name, like)
                        value.array = value.array * value.array.dtype.type(found.factor)
                    except WarmStartError as error:
                        self.problems += error.problems
                elif self._settings.on_missing == "skip":
                    self.skipped[name] = "not in the source"
                else:
                    self.problems.append(
                        f"{self.path} has no {slot} for {like.origin}. Compile with the optimizer that the job used, "
                        "or use on_missing='skip'."
                    )


def _cast(name: str, array: np.ndarray, dtype: tf.DType) -> np.ndarray:
    if array.dtype == dtype.as_numpy_dtype:
        return array
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        try:
            cast = array.astype(dtype.as_numpy_dtype)
            if np.all((cast.astype(array.dtype) == array) | ((array != array) & (cast != cast))):
                return cast
        except (TypeError, ValueError):
            pass
    raise WarmStartError(
        f"{name} is {dtype.name} in the model and {array.dtype.name} in the source, and the cast would lose values. "
        "To accept that, cast it in transform."
    )
