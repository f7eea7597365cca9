"""`warm_start`."""

from __future__ import annotations

import concurrent.futures
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.core.api.values import copies, stored
from tf_hooks.core.runtime import coordination
from tf_hooks.frontends.any_keras import derived, models, optimizers
from tf_hooks.warm_starting import remapping
from tf_hooks.warm_starting.planning import Plan, Value
from tf_hooks.warm_starting.report import Remapped, WarmStartError, WarmStartReport
from tf_hooks.warm_starting.settings import WarmStartSettings
from tf_hooks.warm_starting.sources.opening import open_source
from tf_hooks.warm_starting.targets import Target
from tf_hooks.warm_starting.vocabularies import VocabInfo

_LARGE_TABLE_BYTES = 64 * 2**20


def warm_start(
    target: Any,
    ckpt_to_initialize_from: Any,
    vars_to_warm_start: Any = ".*",
    var_name_to_vocab_info: Mapping[Any, VocabInfo] | None = None,
    var_name_to_prev_var_name: Mapping[Any, str] | Callable[[str], str | None] | None = None,
    *,
    transform: Callable[[Any, Any], Any] | None = None,
    on_missing: str = "raise",
    on_mismatch: str = "raise",
    training_state: bool = False,
    dry_run: bool = False,
) -> WarmStartReport:
    """Loads weights by name from almost any checkpoint, all or nothing, and reports what it did.

    ```python
    build_model().save("old.keras")
    print(tf_hooks.warm_start(model, "old.keras", vars_to_warm_start="hidden/"))
    ```

    Args:
        target: A Keras model or layer, a `tf.Module`, a list or name-to-variable mapping, or `Session.state`.
        ckpt_to_initialize_from: A file, checkpoint prefix or folder; or a list of those or of
            `WarmStartSettings`, of which the later win.
        vars_to_warm_start: A regular expression, a list of those or of variables, or None for only the
            variables that have a vocabulary.
        var_name_to_vocab_info: The `VocabInfo` of each variable whose vocabulary has changed.
        var_name_to_prev_var_name: Names in the source, as a mapping or a function.
        transform: `transform(variable, array)` returns the array to load.
        on_missing: "raise" or "skip", for a name that the source lacks.
        on_mismatch: "raise" or "skip", for a shape that differs.
        training_state: Also take the global step and the optimizer's slots.
        dry_run: Only report.
    """
    several = isinstance(ckpt_to_initialize_from, (list, tuple)) and ckpt_to_initialize_from
    settings = [
        source
        if isinstance(source, WarmStartSettings)
        else WarmStartSettings(
            source,
            vars_to_warm_start,
            var_name_to_vocab_info,
            var_name_to_prev_var_name,
            transform=transform,
            on_missing=on_missing,
            on_mismatch=on_mismatch,
            training_state=training_state,
        )
        for source in (several or [ckpt_to_initialize_from])
    ]
    return _load(Target(target), settings, dry_run=dry_run or any(one.dry_run for one in settings))


def _load(target: Target, settings: Sequence[WarmStartSettings], *, dry_run: bool) -> WarmStartReport:
    optimizer = _built_optimizer(target) if any(one.training_state for one in settings) else None
    strategy = getattr(stored(next(iter(target.variables.values()))), "distribute_strategy", None)
    seed = 1 if coordination.rank_and_size(strategy)[1] > 1 else None
    report, values, problems, missing = WarmStartReport(), {}, [], {}
    for one in settings:
        try:
            with open_source(checks.path("ckpt_to_initialize_from", one.ckpt_to_initialize_from)) as source:
                plan = Plan(target, source, one, seed)
                if one.training_state:
                    plan.add_training_state(optimizer)
                    report.step = plan.step
        except WarmStartError as error:
            problems += error.problems
            continue
        values.update(plan.values)
        missing.update(plan.missing)
        problems += plan.problems
        report.skipped.update(plan.skipped)
        report.sources.update(dict.fromkeys(plan.values, plan.path))
        report.unused += plan.unused
    if problems := problems + [problem for name, problem in missing.items() if name not in values]:
        raise WarmStartError(*problems)
    reasons = {**dict.fromkeys(target.variables, "not selected"), **report.skipped}
    report.skipped = {name: why for name, why in reasons.items() if name not in values}
    for name, value in values.items():
        report.loaded[name] = value.origin
        if value.positions is not None:
            report.remapped[name] = Remapped(int(np.sum(value.positions >= 0)), int(np.sum(value.positions < 0)))
    if dry_run:
        return report
    tables = {name: _small_table(value) for name, value in values.items()}

    def commit() -> None:
        for name, value in values.items():
            _assign(value, tables.pop(name))
        if report.step is not None:
            optimizers.set_calls(optimizer, report.step * optimizers.calls_per_update(optimizer))
        derived.refresh(target.layers_around(value.variable for value in values.values()))

    _uninterrupted(commit)
    return report


def _uninterrupted(work: Callable[[], None]) -> None:
    """Lets Ctrl-C take effect only after `work`. Python raises it in the main thread alone."""
    with concurrent.futures.ThreadPoolExecutor(1, "tf_hooks-warm-start") as thread:
        # Leaving the block waits only for a thread that has finished starting.
        thread.submit(lambda: None).result()
        thread.submit(work).result()


def _small_table(value: Value) -> tf.Tensor | None:
    """Remaps a vocabulary before any variable has changed, unless the table is too large to hold once more."""
    if value.positions is None or value.array.nbytes > _LARGE_TABLE_BYTES:
        return None
    return remapping.rearranged(value.array, value.positions, value.axis, value.backup)


def _built_optimizer(target: Target) -> keras.Optimizer:
    optimizer, model = target.optimizer, target.root
    if not isinstance(optimizer, keras.optimizers.Optimizer):
        raise WarmStartError("training_state=True needs a model with an optimizer. Call compile first.")
    if not optimizer.built and not isinstance(model, keras.Model):
        raise WarmStartError("training_state=True needs the optimizer's slots. Call optimizer.build(variables) first.")
    if not optimizer.built:
        with models.scope(model):
            optimizer.build(model.trainable_variables)
    return optimizer


def _assign(value: Value, table: tf.Tensor | None) -> None:
    array, replicas = value.array, copies(value.variable)
    value.array = np.empty(0)
    if table is not None:
        tensor = table
    elif value.positions is None:
        tensor = tf.constant(array)
    else:
        # Everything has been read and checked, so the variable's own memory can go to the new table.
        remapping.swap_in(replicas, tf.zeros(0, replicas[0].dtype))
        tensor = remapping.rearranged(array, value.positions, value.axis, value.backup)
        remapping.swap_in(replicas, tensor)
    if (
        isinstance(value.variable, keras.Variable)
        or value.variable.synchronization != tf.VariableSynchronization.ON_READ
    ):
        # Through the variable itself, so that a run on several workers hears of it.
        value.variable.assign(tensor)
    else:
        # Assigning to a variable that is summed on reading would divide the value among its copies.
        for copy in replicas:
            copy.assign(tensor)
