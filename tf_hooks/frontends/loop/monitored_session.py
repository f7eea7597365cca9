"""`MonitoredSession`: hooks around the steps of a loop that the user writes."""

from __future__ import annotations

import contextlib
from collections.abc import Iterable, Iterator, Mapping
from types import TracebackType

import keras
import tensorflow as tf

from tf_hooks.cluster import run_config, strategies
from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.common import checks, log
from tf_hooks.core.api.hook_base import HookBase, StopReason, listed
from tf_hooks.core.api.session import BatchFunction, Data, Session, made
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data.cursor import DataCursor
from tf_hooks.core.execution.step_program import StepProgram
from tf_hooks.core.run.run_builder import RunSetup, open_run
from tf_hooks.core.step.step_adapter import Settings
from tf_hooks.core.tf_internals import graphs, iterators, server_strategy
from tf_hooks.frontends import keras_kinds
from tf_hooks.frontends.keras import callback_frames, model_evaluator, state_discovery, step_recording
from tf_hooks.frontends.keras.flavors.shared import support_checks
from tf_hooks.frontends.loop.loop_driver import Loop
from tf_hooks.frontends.loop.loop_subject import LoopSubject
from tf_hooks.frontends.plain import function_inputs, function_steps

# A bare `tf.function` traces each shape of batch by itself. This many get the same, and the rest share one trace.
_STATIC_TRACES = 4


class MonitoredSession:
    """Runs hooks around a training step of your own. It is a context manager.

    Hooks see the outputs of Keras layers, the gradients that a Keras optimizer in `state` is given, and taps. A second
    session on the same objects counts on from the first. With no `data` the step is traced on its first batch, and only
    then can a wrong fetch or another model's checkpoint be refused.

    ```python
    optimizer = keras.optimizers.Adam()


    def step(batch):
        with tf.GradientTape() as tape:
            loss = keras.losses.SparseCategoricalCrossentropy()(batch[1], model(batch[0], training=True))
        optimizer.apply(tape.gradient(loss, model.trainable_weights), model.trainable_weights)
        return {"loss": loss}


    data = tf.data.Dataset.from_tensor_slices((x, y)).batch(32).repeat()
    hooks = [tf_hooks.CheckpointSaverHook("runs/a", save_steps=5), tf_hooks.StopAtStepHook(last_step=7)]
    with tf_hooks.MonitoredSession(step, data, state={"model": model, "optimizer": optimizer}, hooks=hooks) as loop:
        while not loop.should_stop():
            print(loop.run()["loss"])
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
        hooks: Iterable[HookBase] = (),
        chief_only_hooks: Iterable[HookBase] = (),
        config: RunConfig | None = None,
        strategy: tf.distribute.Strategy | None = None,
        steps_per_execution: int = 1,
        jit_compile: bool = False,
        run_eagerly: bool = False,
    ) -> None:
        support_checks.check_backend()
        self._step_fn = checks.function("step_fn", step_fn)
        self._data = data
        self._subject = LoopSubject(state_discovery.checked_state(state), strategy)
        support_checks.check_strategy(self._subject.strategy)
        self._config = None if config is None else run_config.resolve(config)
        self._hooks = self._select(_checked_hooks("hooks", hooks), _checked_hooks("chief_only_hooks", chief_only_hooks))
        jit_compile = jit_compile or graphs.asks_for_xla(step_fn)
        self._settings = self._settings_from(steps_per_execution, jit_compile, run_eagerly)
        self._context: contextlib.AbstractContextManager[None] | None = None
        self._loop: Loop | None = None

    def _select(self, everywhere: list[HookBase], on_chief: list[HookBase]) -> list[HookBase]:
        if not on_chief:
            return everywhere
        given = [hook.given_config() for hook in everywhere + on_chief]
        configs = [config for config in (self._config, *given) if isinstance(config, RunConfig)]
        config = configs[0] if configs else strategies.config_of(self._subject.strategy)
        if config.is_chief:
            return everywhere + on_chief
        return everywhere

    def _settings_from(self, steps_per_execution: int, jit_compile: bool, run_eagerly: bool) -> Settings:
        if run_eagerly and jit_compile:
            raise ValueError("Received run_eagerly=True and jit_compile=True, but XLA needs a graph. Leave one out.")
        steps_per_execution = checks.integer("steps_per_execution", steps_per_execution)
        strategy = self._subject.strategy
        if jit_compile and (strategy.num_replicas_in_sync > 1 or server_strategy.has_servers(strategy)):
            log.warn("jit_compile=True has no effect on several replicas, as in Keras, or on servers. Leave it out.")
            jit_compile = False
        return Settings(
            eager=bool(run_eagerly or tf.config.functions_run_eagerly()),
            jit_compile=bool(jit_compile),
            steps_per_execution=1 if self._data is None else steps_per_execution,
            static_traces=_STATIC_TRACES if steps_per_execution == 1 else 0,
            joins_results=True,
        )

    def __enter__(self) -> MonitoredSession:
        if self._context is not None:
            raise RuntimeError("A MonitoredSession runs once. Make a new one for the next loop.")
        self._context = self._running()
        self._context.__enter__()
        return self

    def __exit__(
        self, kind: type[BaseException] | None, error: BaseException | None, traceback: TracebackType | None
    ) -> None:
        assert self._context is not None
        self._context.__exit__(kind, error, traceback)

    @contextlib.contextmanager
    def _running(self) -> Iterator[None]:
        stream = function_inputs.Stream(() if self._data is None else made(self._data), self._subject.strategy)
        program = self._program_for(stream)
        cursor = DataCursor(stream, program.state, epoch=0, epochs=1)
        setup = RunSetup(
            program,
            self._hooks,
            model_evaluator.ModelEvaluator(),
            cursor,
            config=self._config,
            read_stack=callback_frames.read_stack,
        )
        with self._subject.counting_on(), open_run(setup) as run:
            run.cleanup.enter_context(iterators.safe_to_drop(stream.dataset))
            self._loop = Loop(run, program, stream, cursor, self, has_data=self._data is not None)
            run.cleanup.callback(self._loop.close)
            self._loop.start()
            yield
            self._loop.finish()
        if run.stopping.interrupted:
            run.stopping.signals.deliver()

    def new_program(self, spec: Nest | None) -> StepProgram:
        return StepProgram(
            function_steps.FunctionAdapter(
                self._step_fn, self._subject, "train", self._settings, step_recording.layers_and_optimizers
            ),
            spec,
        )

    def _program_for(self, stream: function_inputs.Stream) -> StepProgram:
        """A `tf.function` keeps its traces from one session to the next, as it does from one call to the next."""
        if graphs.as_plain_function(self._step_fn) is self._step_fn or stream.kind != "dataset":
            return self.new_program(stream.spec)
        programs: dict[object, StepProgram] = vars(self._step_fn).setdefault("_tf_hooks_programs", {})
        key = self._subject.identity, self._settings, repr(stream.spec), id(self._subject.strategy)
        if key not in programs:
            programs[key] = self.new_program(stream.spec)
        return programs[key]

    def _entered(self) -> Loop:
        if self._loop is None:
            raise RuntimeError("Enter the session first: `with tf_hooks.MonitoredSession(...) as loop:`.")
        return self._loop

    def run(self, batch: Nest = None) -> Nest:
        """Runs one stretch of steps with the hooks around it.

        Args:
            batch: The batch for one step, if the session has no `data`.

        Returns:
            The last good step's results as NumPy values; None before any step has been taken.

        Raises:
            RuntimeError: If the session has not been entered, or has stopped.
        """
        return self._entered().run_stretch(batch)

    def should_stop(self) -> bool:
        """Returns whether a hook has asked for a stop, or the data has ended."""
        return self._entered().should_stop()

    @property
    def session(self) -> Session:
        """The hooks' `Session`. Using it calls no hook."""
        return self._entered().run.session

    @property
    def stop_reason(self) -> StopReason | None:
        """What stopped the loop; None while it runs, and if it ran to the end of its data."""
        return self._entered().run.stopping.reason


def _checked_hooks(argument: str, given: object) -> list[HookBase]:
    hooks = []
    for callback in listed(argument, given, keras_kinds.callbacks()):
        # `chief_only` gives the other tasks a callback that does nothing.
        if type(callback) in (keras.callbacks.Callback, keras_kinds.Callback):
            continue
        name = callback.__class__.__name__
        if not isinstance(callback, HookBase):
            raise TypeError(
                f"{argument} holds a {name}, which is a Keras callback and needs fit. "
                "Use the hook that does the same, or write a tf_hooks.Hook."
            )
        unused = _keras_methods_of(type(callback))
        if unused:
            log.warn(f"A MonitoredSession never calls {name}.{unused[0]}, which is Keras'. Use the phases of a hook.")
        hooks.append(callback)
    return hooks


def _keras_methods_of(kind: type) -> list[str]:
    """Returns the methods of a Keras callback that the user has written for a hook."""
    users = [base for base in kind.__mro__ if not base.__module__.startswith(("keras.", "tf_hooks."))]
    methods = [name for name in dir(keras.callbacks.Callback) if name.startswith("on_")]
    return [name for name in methods if any(name in vars(base) for base in users)]
