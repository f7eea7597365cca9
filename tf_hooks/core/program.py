"""The step program: traces a model's step as seldom as possible, and runs it."""

from __future__ import annotations

import contextlib
import dataclasses
from collections.abc import Collection
from typing import Any

import keras
import tensorflow as tf

from tf_hooks.common import log
from tf_hooks.core import batches, derived, faults, preview, step, tracing
from tf_hooks.core.bridge import coordination, data, graphs, models, privates
from tf_hooks.core.state import TrainingState

_ALWAYS = ("logs", "loss", "status")


@dataclasses.dataclass
class _Trace:
    """The whole step with every output, and the functions cut from it."""

    whole: tracing.Traced
    catalog: step.Catalog
    cuts: dict[frozenset[str], tracing.Traced] = dataclasses.field(default_factory=dict)
    previews: dict[frozenset[str], preview.Preview | None] = dataclasses.field(default_factory=dict)
    loops: dict[bool, tracing.Loop] = dataclasses.field(default_factory=dict)


class StepProgram:
    """Runs one model's train, test or predict step on batches of one spec.

    The user's Python is traced once, with everything fetchable as an output. A set of fetches gets a thin
    function that calls that trace and keeps only what was asked for; TensorFlow prunes the rest. In training,
    tensors from inside the step come from a preview instead, where there can be one.
    """

    def __init__(self, model: keras.Model, mode: str, element_spec: Any) -> None:
        self._model = model
        self._mode = mode
        self.layout = batches.BatchLayout(element_spec, model.distribute_strategy)
        self.state = TrainingState(model)
        self._traces: dict[Any, _Trace] = {}
        self._eager_catalog: step.Catalog | None = None
        self._alone = coordination.rank_and_size(model.distribute_strategy)[1] == 1
        self._built = False
        self._derived_changes = derived.changes()

    @classmethod
    def of(cls, model: keras.Model, mode: str, element_spec: Any, variant: str = "") -> StepProgram:
        """Returns the program that an earlier run left on the model, or a new one."""
        # Keras drops its own function when the model changes in a way that needs a new trace.
        owner = None if mode == "train" or variant else id(getattr(model, f"{mode}_function"))
        key = mode, repr(element_spec), variant, owner, model.jit_compile, getattr(model, f"{mode}_step")
        programs = privates.memo(model).setdefault("programs", {})
        if key not in programs:
            programs[key] = cls(model, mode, element_spec)
        program: StepProgram = programs[key]
        return program

    @property
    def eager(self) -> bool:
        return bool(self._model.run_eagerly or tf.config.functions_run_eagerly())

    @property
    def has_stock_step(self) -> bool:
        return models.has_stock_step(self._model)

    @property
    def prefers_static_shapes(self) -> bool:
        return self._alone and self._model.steps_per_execution == 1 and data.keras_traces_static_shapes()

    def build(self) -> None:
        """Creates the variables of the model, its metrics and its optimizers, without using any data."""
        if not self._built:
            model = self._model
            layers_built = all(layer.built for layer in (model, *self.state.layers.values()))
            done = self._mode != "train" and layers_built
            if not done and (self.eager or (layers_built and self.has_stock_step)):
                # Much cheaper than a trace. If it fails, the step itself will say why.
                with contextlib.suppress(Exception):
                    models.build_symbolically(model, self.layout.spec)
                    done = True
            self.state = TrainingState(model)
            # Workers number their collective ops as they trace, so none may be left to trace by itself later.
            if not self.eager and not (done and self._alone):
                self._trace(None, frozenset(), faults.Checks())
            if models.miscounts_metrics(model):
                log.warn(
                    f"Keras {keras.__version__} gets metrics wrong on several replicas; weights and the fetch "
                    '"loss" are right. Upgrade to Keras 3.10 or later.'
                )
            self._built = True
        self.state = TrainingState(self._model)

    @property
    def is_stale(self) -> bool:
        """Whether the traces may hold values that a layer has since worked out anew."""
        return self._derived_changes != derived.changes()

    def trace_again(self) -> None:
        """Drops the traces. All workers call this together."""
        self._derived_changes = derived.changes()
        self._traces.clear()
        if not (self.eager or self._alone):
            self._trace(None, frozenset(), faults.Checks())

    def build_fully(self) -> None:
        """Also creates the variables that only running the step does."""
        if not self.eager:
            self._trace(None, frozenset(), faults.Checks())
            return
        created: list[tuple[tf.Variable, Any]] = []

        def note(create: Any, **arguments: Any) -> tf.Variable:
            variable = create(**arguments)
            created.extend((copy, copy.read_value()) for copy in models.copies(variable))
            return variable

        with self.state.preserved(), tf.variable_creator_scope(note):
            self.run([batches.empty(spec, unknown=1) for spec in self.layout.specs], (), faults.Checks())
        for copy, initial in created:
            copy.assign(initial)

    def catalog(self) -> step.Catalog | None:
        """Returns what the step computes; None if it runs eagerly and has not yet."""
        if self.eager:
            return self._eager_catalog
        return (next(iter(self._traces.values()), None) or self._trace(None, frozenset(), faults.Checks())).catalog

    def run(
        self, flat: list[tf.Tensor], wanted: Collection[str], checks: faults.Checks, static: bool = False
    ) -> tuple[step.Tensors, step.Catalog]:
        """Runs one batch, and returns at least the tensors behind the `wanted` fetches."""
        watched = frozenset(key for key in wanted if key.startswith("ops:"))
        if self.eager:
            return self._run_eagerly(flat, wanted, watched, checks)
        shapes = batches.shapes_of(flat) if static else None
        source = self._trace(shapes, watched, faults.Checks())
        keys = frozenset(key for fetch in wanted for key in source.catalog.expand(fetch) if key not in _ALWAYS)
        interior = frozenset(filter(preview.is_interior, keys))
        ahead = self._preview(source, interior) if interior and self._mode == "train" else None
        if ahead is None:
            return self._cut(self._trace(shapes, watched, checks), keys)(flat), source.catalog
        seen = ahead(flat)
        return {**seen, **self._cut(self._trace(shapes, frozenset(), checks), keys - interior)(flat)}, source.catalog

    def run_stretch(
        self, iterator: Any, count: int, checks: faults.Checks, totals: tf.Tensor
    ) -> tuple[tracing.LoopResult, step.Tensors]:
        """Runs up to `count` batches in the graph."""
        trace = self._trace(None, frozenset(), checks)
        plain = self._cut(trace, frozenset())
        deterministic = graphs.ops_are_deterministic()
        if deterministic not in trace.loops:
            status_width = faults.Column.NANS + len(checks.nan_keys) if checks else 0
            trace.loops[deterministic] = tracing.Loop(plain, self.layout, status_width, deterministic)
        result = trace.loops[deterministic](iterator, count, totals)
        return result, plain.pack(result.outputs)

    def _run_eagerly(
        self, flat: list[tf.Tensor], wanted: Collection[str], watched: frozenset[str], checks: faults.Checks
    ) -> tuple[step.Tensors, step.Catalog]:
        first = self._eager_catalog is None
        before = self.state.snapshot() if first and wanted else {}
        catalog = step.Catalog(self.state)
        undo = faults.Undo(step.written_variables(self.state)) if checks.numerics else None
        tensors = step.run(self._mode, self.layout, flat, watched, catalog)
        try:
            for fetch in wanted:
                catalog.expand(fetch)
        except ValueError:
            # Only running shows which names there are, and a wrong one should cost no step.
            self.state.restore(before)
            raise
        if checks:
            tensors["status"] = step.status(tensors, catalog, checks, undo)
        self._eager_catalog = catalog
        if first:
            self.state = TrainingState(self._model)
        return tensors, catalog

    def _trace(self, shapes: batches.Shapes | None, watched: frozenset[str], checks: faults.Checks) -> _Trace:
        key = shapes, watched, checks
        if key not in self._traces:
            specs = self.layout.specs
            if shapes is not None:
                specs = [tf.TensorSpec(shape, spec.dtype) for shape, spec in zip(shapes, specs, strict=True)]
            if checks:
                self._traces[key] = self._add_checks(self._trace(shapes, watched, faults.Checks()), specs, checks)
            elif shapes is not None and specs == self.layout.specs:
                self._traces[key] = self._trace(None, watched, checks)
            else:
                self._traces[key] = self._trace_model(specs, watched)
        return self._traces[key]

    def _trace_model(self, specs: list[tf.TensorSpec], watched: frozenset[str]) -> _Trace:
        catalogs = []

        def whole(flat: list[tf.Tensor]) -> step.Tensors:
            catalogs.append(step.Catalog(self.state))
            return step.run(self._mode, self.layout, flat, watched, catalogs[-1])

        def shape_of_state() -> list[str]:
            return [name for name, entry in self.state.entries.items() if entry.kind in ("weight", "optimizer")]

        before = shape_of_state()
        traced = tracing.Traced(whole, specs)
        self.state = TrainingState(self._model)
        if shape_of_state() != before:
            # A trace that builds the model cannot see its new layers, and holds the loss scale as a constant.
            traced = tracing.Traced(whole, specs)
        catalogs[-1].state = self.state
        if self._mode == "train":
            self.state.written = privates.memo(self._model)["written"] = graphs.written_handles(traced.concrete)
        return _Trace(traced, catalogs[-1])

    def _add_checks(self, trace: _Trace, specs: list[tf.TensorSpec], checks: faults.Checks) -> _Trace:
        written = step.written_by(trace.whole.concrete, self.state, trace.whole.concrete.variables)

        def checked(flat: list[tf.Tensor]) -> step.Tensors:
            undo = faults.Undo(written) if checks.numerics else None
            tensors = trace.whole(flat)
            return {**tensors, "status": step.status(tensors, trace.catalog, checks, undo)}

        return _Trace(tracing.Traced(checked, specs), trace.catalog)

    def _preview(self, trace: _Trace, keys: frozenset[str]) -> preview.Preview | None:
        if keys not in trace.previews:
            superset = next((one for held, one in trace.previews.items() if one and keys <= held), None)
            trace.previews[keys] = superset or preview.Preview.of(
                trace.whole, keys, self.state, jit=self._model.jit_compile
            )
        return trace.previews[keys]

    def _cut(self, trace: _Trace, keys: frozenset[str]) -> tracing.Traced:
        if keys not in trace.cuts:
            superset = next((cut for held, cut in trace.cuts.items() if keys and keys <= held), None)

            def cut(flat: list[tf.Tensor]) -> step.Tensors:
                return {key: value for key, value in trace.whole(flat).items() if key in keys or key in _ALWAYS}

            trace.cuts[keys] = superset or tracing.Traced(cut, trace.whole.specs, jit=self._model.jit_compile)
        return trace.cuts[keys]
