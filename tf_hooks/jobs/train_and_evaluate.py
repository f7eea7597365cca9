"""`train_and_evaluate`."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from typing import Any

import keras

from tf_hooks.checkpoints.model_folders import latest_step
from tf_hooks.cluster import run_config
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import log
from tf_hooks.core.api.hook_base import ExpectedEvaluation, RunDescription
from tf_hooks.core.api.session import Session, made
from tf_hooks.core.tf_internals import coordination
from tf_hooks.evaluation.eval_results import eval_dir_in, folder_of
from tf_hooks.evaluation.evaluation_cycle import EvaluationCycle
from tf_hooks.evaluation.exporter_set import checked_exporters
from tf_hooks.frontends.hook import Hook
from tf_hooks.frontends.keras import driver_callback
from tf_hooks.frontends.keras.flavors.choice import check_stack
from tf_hooks.jobs import evaluator_task
from tf_hooks.jobs.evaluate_on_save import EvaluateOnSave
from tf_hooks.jobs.specs import EvalSpec, TrainSpec
from tf_hooks.jobs.standard import standard_hooks
from tf_hooks.stopping.limits import StopAtStepHook

_ENDLESS_EPOCHS = 10**9


class _StopWhenDataIsSpent(Hook):
    """Keeps endless epochs from spinning on data that gives nothing."""

    def after_create_session(self, session: Session, coord: Session) -> None:
        self._session = session
        self._examples_before: int | None = None

    def on_epoch_end(self, epoch: int, logs: Any = None) -> None:
        examples, _ = self._session.input_totals()
        if examples == self._examples_before:
            self._session.request_stop("the data gives no more batches", by=self)
        self._examples_before = examples


class _Evaluations(Hook):
    """Tells the saver of the evaluations, and makes the final exports of those in this process."""

    def __init__(self, specs: list[EvalSpec], listeners: list[EvaluateOnSave]) -> None:
        super().__init__()
        self._specs, self._listeners = specs, listeners

    def describe_run(self, description: RunDescription) -> None:
        for spec in self._specs:
            needs_every_checkpoint = spec.every_checkpoint and not self._listeners
            description.evaluations.append(ExpectedEvaluation(folder_of(spec.name), None, needs_every_checkpoint))

    def with_final_weights(self, session: Session) -> None:
        for listener in self._listeners:
            listener.with_final_weights(session)


def train_and_evaluate(
    model: keras.Model, config: RunConfig, train_spec: TrainSpec, eval_spec: EvalSpec | Sequence[EvalSpec]
) -> tuple[dict[str, Any] | None, list[str | None]]:
    """Does this task's part of a job that trains, evaluates and exports.

    Alone, or as a `master` with no evaluator, it trains with `standard_hooks` and evaluates each checkpoint. A chief or
    worker only trains. The `evaluator` task follows `config.model_dir` until the final checkpoint.

    ```python
    config = tf_hooks.RunConfig("runs/a", save_checkpoints_steps=5)
    metrics, _ = tf_hooks.train_and_evaluate(model, config, tf_hooks.TrainSpec((x, y), 10), tf_hooks.EvalSpec((x, y)))
    assert metrics["global_step"] == 10
    ```

    Args:
        model: The compiled model.
        config: The role and the settings. It needs a `model_dir`.
        train_spec: What to train on.
        eval_spec: What to evaluate on; or a list of several, with different names.

    Returns:
        The last evaluation's results with their `global_step`, or None if this task made none; and a list with each
        exporter's last export. For a list of specs, the first is a dict of such results by the spec's name.

    Raises:
        ValueError: If there is no `model_dir`, this task is a parameter server, or two specs or exporters share a name.
        TypeError: If a spec is of another class.
    """
    check_stack(model)
    config = run_config.resolve(config)
    if not isinstance(train_spec, TrainSpec):
        raise TypeError(f"train_spec must be a tf_hooks.TrainSpec. Received: {train_spec=}.")
    specs = _checked_specs(eval_spec)
    if config.task_type not in ("chief", "master", "worker", "evaluator"):
        raise ValueError(
            f"train_and_evaluate has no work for a {config.task_type!r} task. Call tf_hooks.make_strategy() first, "
            "which has a parameter server serve."
        )
    model_dir = run_config.model_dir_of(config, "train_and_evaluate")
    cycles = [EvaluationCycle(one.name, eval_dir_in(model_dir, one.name), model_dir, one.exporters) for one in specs]
    with log.context(run_config.task_name(config)):
        if config.task_type == "evaluator":
            evaluator_task.follow(model, config, list(zip(specs, cycles, strict=True)), train_spec.max_steps)
        else:
            _train(model, config, train_spec, specs, cycles)
    results = [cycle.metrics and {**cycle.metrics, "global_step": cycle.step} for cycle in cycles]
    exports = [export for cycle in cycles for export in cycle.exports]
    if isinstance(eval_spec, EvalSpec):
        return results[0], exports
    by_name = {spec.name or "": its for spec, its in zip(specs, results, strict=True) if its is not None}
    return by_name or None, exports


def _checked_specs(given: Any) -> list[EvalSpec]:
    specs = list(given) if isinstance(given, (list, tuple)) else [given]
    if not specs or not all(isinstance(spec, EvalSpec) for spec in specs):
        raise TypeError(f"eval_spec must be a tf_hooks.EvalSpec, or a list of them. Received: eval_spec={given!r}.")
    names = [spec.name for spec in specs]
    if len(set(names)) < len(names):
        raise ValueError(
            f"The specs in eval_spec must have different names, since each gets a folder. Received: {names}."
        )
    checked_exporters([exporter for spec in specs for exporter in spec.exporters])
    return specs


def _train(
    model: keras.Model, config: RunConfig, spec: TrainSpec, eval_specs: list[EvalSpec], cycles: list[EvaluationCycle]
) -> None:
    evaluates = not config.cluster_spec or (config.task_type == "master" and "evaluator" not in config.cluster_spec)
    listeners = list(map(EvaluateOnSave, eval_specs, cycles)) if evaluates else []
    hooks = [*standard_hooks(config, saving_listeners=listeners), *spec.hooks, _Evaluations(eval_specs, listeners)]
    arguments: dict[str, Any] = {"verbose": 0, **spec.fit_kwargs}
    source = made(spec.data)
    if spec.max_steps is not None:
        hooks += [StopAtStepHook(last_step=spec.max_steps), _StopWhenDataIsSpent()]
        # In each later epoch, Keras would train on the first two batches of a generator that has ended.
        once = isinstance(source, Iterator) and "steps_per_epoch" not in arguments
        arguments.setdefault("epochs", 1 if once else _ENDLESS_EPOCHS)
    if coordination.rank_and_size(model.distribute_strategy)[1] > 1 or config.num_ps_replicas:
        driver_callback.prepare_multi_worker(model)
    parts = source if isinstance(source, tuple) else (source,)
    model_dir = str(config.model_dir)
    if config.is_chief:
        evaluator_task.mark_finished(model_dir, None)
    model.fit(**dict(zip(("x", "y", "sample_weight"), parts, strict=False)), callbacks=hooks, **arguments)
    if config.is_chief:
        evaluator_task.mark_finished(model_dir, latest_step(model_dir))
