"""Adds the optimizer's slots to a plan, for `training_state=True`."""

from __future__ import annotations

import keras
import numpy as np

from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.warm_starting import planned_values, slots
from tf_hooks.warm_starting.planned_values import Value
from tf_hooks.warm_starting.problems import Problem, ProblemError
from tf_hooks.warm_starting.slots import SavedSlot, Slot
from tf_hooks.warm_starting.source_plan import SourcePlan
from tf_hooks.warm_starting.targets import Target
from tf_hooks.warm_starting.warm_start_report import WarmStartError


def built_optimizer(target: Target) -> keras.Optimizer:
    """Returns the target's optimizer, with its slots made. Raises `WarmStartError` if there is none."""
    optimizer, model = target.optimizer, target.root
    if not keras_kinds.is_optimizer(optimizer):
        raise WarmStartError("training_state=True needs a model with an optimizer. Call compile first.")
    if flavor_of(optimizer).optimizers.is_built(optimizer):
        return optimizer
    if not keras_kinds.is_model(model):
        raise WarmStartError("training_state=True needs the optimizer's slots. Call optimizer.build(variables) first.")
    with flavor_of(model).models.scope(model):
        flavor_of(optimizer).optimizers.build(optimizer, model.trainable_variables)
    return optimizer


def add_slots(plan: SourcePlan, target: Target, optimizer: keras.Optimizer) -> None:
    """Plans the slots of every weight that `plan` loads."""
    source = plan.source
    steps = {source.steps[value.origin] for value in plan.values.values() if value.origin in source.steps}
    if len(steps) > 1:
        fact = f"In {source.path} these weights have several optimizers, at the steps {sorted(steps)}."
        plan.problems.append(Problem("training_state", fact, "Take over one part with prefix, or the weights alone."))
        return
    source.step = steps.pop() if steps else source.step
    if source.step is None:
        fact = f"training_state=True needs a global step, and {source.path} has none for these weights."
        plan.problems.append(Problem("training_state", fact, "Use training_state=False for the weights alone."))
        return
    finder = slots.SlotFinder(target, source, optimizer)
    for slot in slots.slots_of(optimizer, target.variables):
        weight = plan.values.get(slot.weight)
        if weight is None or slot.kind == "gradient_accumulator":
            continue
        name = f"optimizer/{slot.weight}/{slot.kind}"
        saved = finder.find(slot, weight.origin)
        try:
            if saved is None and slot.kind == "average":
                plan.values[name] = _like_its_weight(name, slot, weight, weight.origin, weight.array)
            elif saved is not None and not weight.is_converted:
                plan.values[name] = _value(name, slot, weight, saved, plan)
            elif plan.settings.on_missing == "skip":
                plan.skipped[name] = "not in the source"
            else:
                plan.problems.append(_absence(name, slot, weight, source.path))
        except ProblemError as error:
            plan.problems.append(error.problem)


def _absence(name: str, slot: Slot, weight: Value, path: str) -> Problem:
    if weight.is_converted:
        fact = f"{slot.weight} is converted from another layout, and its {slot.kind} cannot be."
        return Problem(name, fact, "Use on_missing='skip' to start such slots afresh.")
    fact = f"{path} has no {slot.kind} for {weight.origin}."
    return Problem(name, fact, "Compile with the optimizer that the job used, or use on_missing='skip'.")


def _value(name: str, slot: Slot, weight: Value, saved: SavedSlot, plan: SourcePlan) -> Value:
    as_it_is = plan.settings.transform is None and saved.factor == 1
    array = planned_values.read(name, plan.source, saved.tensor, for_variable=slot.variable if as_it_is else None)
    if plan.settings.transform is not None:
        array = planned_values.transformed(name, plan.settings.transform, weight.variable, array)
    value = _like_its_weight(name, slot, weight, saved.tensor, array)
    planned_values.check_shape(value, array.shape, plan.source.path, is_remapped=value.positions is not None)
    planned_values.cast(value)
    if saved.factor != 1:
        value.array = value.array * value.array.dtype.type(saved.factor)
    return value


def _like_its_weight(name: str, slot: Slot, weight: Value, origin: str, array: np.ndarray) -> Value:
    """A slot follows its weight's vocabulary, and keeps its own values for the new tokens."""
    value = Value(name, slot.variable, origin, array, weight.positions, weight.axis)
    if weight.positions is not None:
        value.backup = value.present_values_of_new_tokens()
    return value
