"""`standard_hooks`, and a loop that has them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping

import keras
import tensorflow as tf

from tf_hooks.checkpoints.saver import CheckpointSaverHook, CheckpointSaverListener
from tf_hooks.cluster import run_config, strategies
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.core.api.hook_base import listed
from tf_hooks.core.api.session import BatchFunction, Data
from tf_hooks.core.api.values import Foreign
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.hook import Hook
from tf_hooks.frontends.loop.monitored_session import MonitoredSession
from tf_hooks.frontends.roles import select_hooks
from tf_hooks.monitoring.epoch_summaries import EpochSummaryHook
from tf_hooks.monitoring.logging_tensor import LoggingTensorHook
from tf_hooks.monitoring.step_counter import StepCounterHook
from tf_hooks.monitoring.summary_saver import SummarySaverHook
from tf_hooks.numerics.finite_weights import FiniteWeightsHook
from tf_hooks.numerics.nan_hook import NanTensorHook
from tf_hooks.status.status_hook import StatusHook

_SAVE_SECS = 600


def standard_hooks(
    config: RunConfig, *, saving_listeners: Iterable[CheckpointSaverListener] = ()
) -> list[keras.callbacks.Callback]:
    """Returns the hooks that every long job wants, as Estimator added them by itself.

    They are NaN checks of the loss and the weights, and log lines with the loss and the step rate. With
    `config.model_dir` there are also summaries, checkpoints and a status. It applies `config.tf_random_seed` too. A
    `CheckpointSaverHook` of yours for the same folder takes the place of the one here.

    ```python
    model.fit(x, y, callbacks=tf_hooks.standard_hooks(tf_hooks.RunConfig("runs/a")))
    ```

    Args:
        config: The role, the folder and the cadences.
        saving_listeners: Are told of each checkpoint.

    Raises:
        TypeError: If `config` is no `RunConfig`.
    """
    config = run_config.resolve(config)
    strategies.apply_seed(config)
    everywhere: list[Hook] = [NanTensorHook("losses/*"), FiniteWeightsHook(config.log_step_count_steps)]
    on_chief: list[Hook] = []
    if config.log_step_count_steps:
        everywhere.append(LoggingTensorHook(["losses/*"], every_n_iter=config.log_step_count_steps))
        on_chief.append(StepCounterHook(config.log_step_count_steps))
    if config.model_dir and config.save_summary_steps:
        on_chief.append(SummarySaverHook(config.save_summary_steps))
    if config.save_summary_steps:
        on_chief.append(EpochSummaryHook())
    if config.model_dir:
        everywhere.append(StatusHook())
        steps, secs = config.save_checkpoints_steps, config.save_checkpoints_secs
        saver = CheckpointSaverHook(
            config.model_dir,
            _SAVE_SECS if steps is None and secs is None else secs,
            steps,
            listeners=saving_listeners,
            keep_max=config.keep_checkpoint_max,
            keep_every_n_hours=config.keep_checkpoint_every_n_hours,
        )
        saver.gives_way = True
        # On every task, since each resumes. Only the chief writes.
        everywhere.append(saver)
    return select_hooks(everywhere, on_chief, config)


class MonitoredTrainingSession(MonitoredSession):
    """A `MonitoredSession` with `standard_hooks(config)` beside its `hooks`.

    ```python
    weight = tf.Variable(0.0)


    def step(batch):
        return weight.assign_add(0.1 * (tf.reduce_mean(batch) - weight))


    config = tf_hooks.RunConfig("runs/a")
    with tf_hooks.MonitoredTrainingSession(step, [x] * 5, state={"weight": weight}, config=config) as loop:
        while not loop.should_stop():
            loop.run()
    assert tf_hooks.latest_step("runs/a") == 5
    ```

    Args:
        step_fn: Takes one replica's share of a batch, and returns a dict of tensors, or one tensor, which is "loss".
        data: A `tf.data.Dataset`, a distributed one or any iterable of batches. With None, `run` takes each batch.
        state: By name, each model, layer, `tf.Module`, optimizer, metric, variable, table and random generator that the
            step uses.
        hooks: The hooks for every task.
        chief_only_hooks: More hooks for the chief.
        config: By default that of the hooks, the strategy or the environment.
        strategy: By default the one under which the variables were made.
        steps_per_execution: The most steps in one call of `run`.
        jit_compile: Whether to compile the step with XLA, on one replica.
        run_eagerly: Whether to call the step as plain Python each time, as one that steps an environment needs.

    Raises:
        TypeError: If `state` holds something that has no variables to save, or a hook is one of Keras' own callbacks.
        ValueError: If a variable was not made under the session's strategy.
    """

    def __init__(
        self,
        step_fn: BatchFunction,
        data: Data = None,
        *,
        state: Mapping[str, Foreign],
        hooks: Iterable[Hook] = (),
        chief_only_hooks: Iterable[Hook] = (),
        config: RunConfig | None = None,
        strategy: tf.distribute.Strategy | None = None,
        steps_per_execution: int = 1,
        jit_compile: bool = False,
        run_eagerly: bool = False,
    ) -> None:
        config = config or strategies.config_of(strategy)
        super().__init__(
            step_fn,
            data,
            state=state,
            hooks=[*standard_hooks(config), *listed("hooks", hooks, keras_kinds.callbacks())],
            chief_only_hooks=chief_only_hooks,
            config=config,
            strategy=strategy,
            steps_per_execution=steps_per_execution,
            jit_compile=jit_compile,
            run_eagerly=run_eagerly,
        )
