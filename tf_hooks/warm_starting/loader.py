"""`warm_start`."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from tf_hooks.common import checks
from tf_hooks.core.api.values import note_origin, stored
from tf_hooks.core.tf_internals import coordination
from tf_hooks.frontends.keras import derived_values, lookup_vocabularies
from tf_hooks.frontends.keras.flavors.choice import flavor_of
from tf_hooks.warm_starting import assignment, lookup_layers, problems, source_paths
from tf_hooks.warm_starting.planned_values import Value
from tf_hooks.warm_starting.slot_plan import add_slots, built_optimizer
from tf_hooks.warm_starting.source_plan import SourcePlan
from tf_hooks.warm_starting.sources.readers import open_source
from tf_hooks.warm_starting.sources.source_digests import digest_of
from tf_hooks.warm_starting.targets import Fillable, Target
from tf_hooks.warm_starting.vocab_info import VocabInfo
from tf_hooks.warm_starting.warm_start_report import Remapped, WarmStartError, WarmStartReport
from tf_hooks.warm_starting.warm_start_settings import Renames, Selection, Transform, WarmStartSettings


def warm_start(
    target: Fillable,
    ckpt_to_initialize_from: checks.PathLike | WarmStartSettings | Sequence[checks.PathLike | WarmStartSettings],
    vars_to_warm_start: Selection = ".*",
    var_name_to_vocab_info: Mapping[str, VocabInfo] | None = None,
    var_name_to_prev_var_name: Renames | None = None,
    *,
    transform: Transform | None = None,
    on_missing: str = "raise",
    on_mismatch: str = "raise",
    training_state: bool = False,
    dry_run: bool = False,
    prefix: str | None = None,
) -> WarmStartReport:
    """Loads weights by name from almost any checkpoint, all or nothing, and reports what it did.

    ```python
    build_model().save("old.keras")
    print(tf_hooks.warm_start(model, "old.keras", vars_to_warm_start="hidden/"))
    ```

    Args:
        target: A model or layer of Keras 3 or tf_keras, a `tf.Module`, a list or name-to-variable mapping,
            or `Session.state`.
        ckpt_to_initialize_from: A file, checkpoint prefix or folder; or a list of those or of
            `WarmStartSettings`, of which the later win.
        vars_to_warm_start: A regular expression, a list of those or of variables, or None for only the
            variables that have a vocabulary.
        var_name_to_vocab_info: The `VocabInfo` of each variable whose vocabulary has changed.
        var_name_to_prev_var_name: Names in the source, as a mapping or a function.
        transform: `transform(variable, array)` returns the array to load.
        on_missing: "raise" or "skip", for a name that the source lacks.
        on_mismatch: "raise" or "skip", for a shape that differs or a layer that is refused.
        training_state: Also take the global step and the optimizer's slots.
        dry_run: Only report.
        prefix: What the source's names start with, such as "backbone/". Only those names are looked at.

    Returns:
        What was loaded from where, and what was not.

    Raises:
        WarmStartError: If any chosen variable cannot be loaded. Then none has changed.
        ValueError: If an argument has a value that it cannot take.
        TypeError: If a function, a mapping or `prefix` is of the wrong type.
        OSError: If the disk or the store fails.
    """
    sources: list[Any] = [ckpt_to_initialize_from]
    if isinstance(ckpt_to_initialize_from, (list, tuple)) and ckpt_to_initialize_from:
        sources = list(ckpt_to_initialize_from)
    options: dict[str, Any] = {
        "vars_to_warm_start": vars_to_warm_start,
        "var_name_to_vocab_info": var_name_to_vocab_info,
        "var_name_to_prev_var_name": var_name_to_prev_var_name,
        "transform": transform,
        "on_missing": on_missing,
        "on_mismatch": on_mismatch,
        "training_state": training_state,
        "prefix": prefix,
    }
    if all(isinstance(source, WarmStartSettings) for source in sources):
        _require_defaults(options)
    settings = [one if isinstance(one, WarmStartSettings) else WarmStartSettings(one, **options) for one in sources]
    return load(target, settings, dry_run=dry_run, is_before_a_run=True)


def _require_defaults(options: Mapping[str, Any]) -> None:
    for name, value in options.items():
        default = getattr(WarmStartSettings, name)
        if type(value) is not type(default) or value != default:
            raise ValueError(f"Received {name}={value!r} beside WarmStartSettings, which has its own. Pass it there.")


def load(
    given: Fillable, settings: Sequence[WarmStartSettings], *, dry_run: bool = False, is_before_a_run: bool = False
) -> WarmStartReport:
    """With `is_before_a_run`, the variables note their source, which no hook will tell the run of."""
    target = Target(given)
    plans = _checked_plans(target, settings)
    values: dict[str, Value] = {}
    report = WarmStartReport()
    # Any source's own value wins over a fallback, and a later source over an earlier one.
    for plan, planned in [*((plan, plan.fallbacks) for plan in plans), *((plan, plan.values) for plan in plans)]:
        values.update(planned)
        report.sources.update(dict.fromkeys(planned, plan.source.path))
    _fill_in(report, target, plans, values)
    if dry_run or any(one.dry_run for one in settings):
        return report
    digests = {plan.source.path: digest_of(plan.settings) for plan in plans if is_before_a_run}

    def finish() -> None:
        if report.step is not None:
            flavor_of(target.optimizer).optimizers.set_calls(
                target.optimizer,
                report.step * flavor_of(target.optimizer).optimizers.calls_per_update(target.optimizer),
            )
        for name, value in values.items() if digests else ():
            note_origin(value.variable, digests[report.sources[name]])
        for path, contents in (item for plan in plans for item in plan.tokens.items()):
            lookup_vocabularies.Vocabulary(target.lookups[path], path).assign(contents)
        for path, idf_weights in (item for plan in plans for item in plan.idf_weights.items()):
            lookup_layers.assign_idf_weights(target.lookups[path], idf_weights)
        derived_values.refresh(target.layers_around(value.variable for value in values.values()))

    assignment.assign_all(values.values(), finish)
    return report


def _checked_plans(target: Target, settings: Sequence[WarmStartSettings]) -> list[SourcePlan]:
    """Reads every source. Raises one error for all that is wrong, or else gives the warnings."""
    strategy = getattr(stored(next(iter(target.variables.values()))), "distribute_strategy", None)
    has_several_workers = coordination.rank_and_size(strategy)[1] > 1
    seed = 1 if has_several_workers else None
    if any(one.training_state for one in settings):
        built_optimizer(target)
    plans, messages = [], []
    with contextlib.ExitStack() as stack:
        for one in settings:
            path = source_paths.checked("ckpt_to_initialize_from", one.ckpt_to_initialize_from)
            try:
                plan = SourcePlan(target, stack.enter_context(open_source(path)), one, seed)
            except WarmStartError as error:
                messages += error.problems
                continue
            if one.training_state:
                add_slots(plan, target, target.optimizer)
            plans.append(plan)
        given = {name for plan in plans for name in plan.values}
        for plan in plans:
            messages += problems.told(plan.problems) + plan.problems_of_absence(given)
        if messages:
            raise WarmStartError(*messages)
        for plan in plans:
            plan.warn(given)
    return plans


def _fill_in(report: WarmStartReport, target: Target, plans: Sequence[SourcePlan], values: Mapping[str, Value]) -> None:
    reasons = dict.fromkeys(target.variables, "not selected")
    for plan in plans:
        reasons.update(plan.skipped)
        report.unused += plan.unused
        if plan.settings.training_state:
            report.step = plan.source.step
    report.skipped = {name: why for name, why in reasons.items() if name not in values}
    for name, value in values.items():
        report.loaded[name] = value.origin
        if value.positions is not None:
            report.remapped[name] = Remapped(int(np.sum(value.positions >= 0)), int(np.sum(value.positions < 0)))
