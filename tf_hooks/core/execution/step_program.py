"""The step program: traces a step as seldom as possible, and runs it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Collection
from typing import Any, NamedTuple

import tensorflow as tf

from tf_hooks.core.api import fetches, values
from tf_hooks.core.api.fetches import Key, Kind
from tf_hooks.core.api.state import Snapshot
from tf_hooks.core.api.values import Foreign, Nest
from tf_hooks.core.data import python_random
from tf_hooks.core.execution import preview
from tf_hooks.core.execution.batch_loop import BatchLoop
from tf_hooks.core.execution.graph_loop import GraphLoop
from tf_hooks.core.execution.host_loop import HostLoop
from tf_hooks.core.execution.worker_step import WorkerStep
from tf_hooks.core.guard import copying_check, finite_checks, pre_update_checks, undo
from tf_hooks.core.guard.spike_detection import SpikeMemory
from tf_hooks.core.guard.step_checks import NO_CHECKS, Checks, row_of_an_error, status_row
from tf_hooks.core.state import snapshot_matching, weight_initialized_slots
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.step import batches, replica_step
from tf_hooks.core.step.batches import BatchLayout, Flat, Shapes
from tf_hooks.core.step.fetch_catalog import FetchCatalog
from tf_hooks.core.step.random_streams import RandomStreams
from tf_hooks.core.step.replica_step import Outputs
from tf_hooks.core.step.step_adapter import StepAdapter
from tf_hooks.core.step.tracing import Traced
from tf_hooks.core.tf_internals import coordination, graphs, random_ops, resources, server_strategy

_ALWAYS = (replica_step.RETURNED, fetches.LOSS, replica_step.STATUS)
Keys = frozenset[Key]


class _Variant(NamedTuple):
    """What sets one trace of the whole step apart from another."""

    #: The shapes of the batch; None for any.
    shapes: Shapes | None = None
    watched: Keys = frozenset()
    checks: Checks = NO_CHECKS


@dataclasses.dataclass
class _Trace:
    """The whole step with every output, and the functions cut from it."""

    whole: Traced
    catalog: FetchCatalog
    pre_update_check: pre_update_checks.PreUpdateCheck | None = None
    usage: resources.Usage | None = None
    cuts: dict[Keys, Traced] = dataclasses.field(default_factory=dict)
    previews: dict[Keys, preview.Preview | None] = dataclasses.field(default_factory=dict)
    #: By whether ops are deterministic.
    loops: dict[bool, BatchLoop] = dataclasses.field(default_factory=dict)
    worker_steps: dict[Checks, WorkerStep] = dataclasses.field(default_factory=dict)


class StepProgram:
    """Runs one step on batches of one spec.

    The user's Python is traced once, with everything fetchable as an output. A set of fetches gets a thin
    function that calls that trace and keeps only what was asked for; TensorFlow prunes the rest. In training,
    tensors from inside the step come from a preview instead, where there can be one.

    Args:
        adapter: The step.
        element_spec: That of the batches; None if it will be known only from the first of them.
    """

    def __init__(self, adapter: StepAdapter, element_spec: Nest | None) -> None:
        self.adapter = adapter
        self.state = TrainingState(adapter.subject)
        self._alone = coordination.rank_and_size(adapter.subject.strategy)[1] == 1
        self._layout: BatchLayout | None = None
        self._traces: dict[_Variant, _Trace] = {}
        self._eager_catalog: FetchCatalog | None = None
        self._eager_usage: resources.Usage | None = None
        self._built = False
        #: Counts the times that the traces were dropped.
        self.generation = 0
        #: The batches that it has run by themselves, over all its runs.
        self.single_batches = 0
        #: Whether the step has changed in the middle of a run.
        self.was_rebuilt = False
        self.weight_initialized: weight_initialized_slots.WeightInitializedSlots = {}
        self.spike_memory = SpikeMemory()
        self.streams = RandomStreams(self.state)
        #: The subject's revision that the traces are of; None once the spec has changed under them.
        self._revision: int | None = adapter.subject.revision()
        if element_spec is not None:
            self._layout = BatchLayout(element_spec, adapter.subject.strategy)

    @property
    def layout(self) -> BatchLayout:
        assert self._layout is not None
        return self._layout

    @property
    def knows_its_batches(self) -> bool:
        return self._layout is not None

    @property
    def is_built(self) -> bool:
        return self._built

    @property
    def has_traced(self) -> bool:
        return bool(self._traces)

    def use_spec(self, element_spec: Nest) -> None:
        """Prepares for batches of another spec. That makes the program stale."""
        self._layout = BatchLayout(element_spec, self.adapter.subject.strategy)
        self._revision = None

    @property
    def is_stale(self) -> bool:
        """Whether the traces are for other batches, or hold values that a layer has since worked out anew."""
        return self._revision != self.adapter.subject.revision()

    def trace_again(self) -> None:
        """Drops the traces. All workers call this together."""
        self._revision = self.adapter.subject.revision()
        self._traces.clear()
        self.generation += 1
        if self._built and not self._alone and not self.adapter.settings.eager:
            self._trace(_Variant())

    def build(self) -> None:
        """Creates the variables of the step without using any data, once the spec of its batches is known."""
        self.streams.follow_the_global_seed()
        if not self._built and self._layout is not None:
            complete = self.adapter.build(self.state, self.layout.spec)
            self.state.rediscover()
            # Workers number their collective ops as they trace, so none may be left to trace by itself later.
            if not self.adapter.settings.eager and not (complete and self._alone):
                self._trace(_Variant())
            self._built = True
        self.state.rediscover()
        if self.adapter.mode == "train":
            self.weight_initialized = weight_initialized_slots.find(self.state)

    def build_again(self) -> None:
        """Follows a change of the adapter's step. All workers call this together."""
        self.adapter.accept_change()
        self._traces.clear()
        self.generation += 1
        self._eager_catalog = self._eager_usage = None
        self._built, self.was_rebuilt, self.streams.takes_seeds = False, True, True
        self.state.forget_the_step()
        self.build()
        self.find_state()

    def align_optimizers(self) -> None:
        """Has an optimizer that has taken no step start from the weights as they are now."""
        weight_initialized_slots.catch_up(self.state, self.weight_initialized)

    def prepare_for(self, checks: Checks) -> None:
        """Comes before a run's first step. XLA needs all the variables of a step on one device."""
        devices = (entry.copies[0].device for entry in self.state.entries.values() if entry.copies)
        self.spike_memory.start(checks.spikes, next(devices, None))

    def check_the_slots_again(self) -> None:
        """Follows a change of the variables from outside the step."""
        for trace in self._traces.values():
            if trace.pre_update_check is not None:
                trace.pre_update_check.check_the_slots_again()

    def restore(self, snapshot: Snapshot) -> dict[str, str]:
        self.build_for(snapshot)
        pairs = snapshot_matching.restore(self.state, snapshot)
        self.streams.take_up_format_2(snapshot)
        return pairs

    def restore_weights_that_fit(self, snapshot: Snapshot) -> None:
        snapshot_matching.assign(self.state, snapshot, snapshot_matching.match(self.state, snapshot, ["weight"]).pairs)

    def find_state(self) -> None:
        """Makes sure that the state has what only a trace of the step shows."""
        if self._built and not self._traces and not self.adapter.settings.eager:
            self._trace(_Variant())

    def build_for(self, snapshot: Snapshot) -> None:
        """Makes or finds any variables of the snapshot's that only the step itself shows."""
        if not self._built or len(snapshot_matching.match(self.state, snapshot).pairs) == len(snapshot.values):
            return
        self.find_state()
        if self.adapter.settings.eager and self._eager_catalog is None:
            self._build_by_running()

    def _build_by_running(self) -> None:
        created: list[tuple[tf.Variable, tf.Tensor]] = []

        def note(create: Callable[..., tf.Variable], **arguments: Any) -> tf.Variable:
            variable = create(**arguments)
            created.extend((copy, copy.read_value()) for copy in values.copies(variable))
            return variable

        random_state = python_random.get_state(self.state.generators)
        # If a made-up batch will not do, the match with the snapshot says what is missing.
        with self.state.preserved(), tf.variable_creator_scope(note), contextlib.suppress(Exception):
            self.run([batches.empty(spec, unknown=1) for spec in self.layout.specs], (), NO_CHECKS)
        for copy, initial in created:
            copy.assign(initial)
        python_random.set_state(random_state, self.state.generators)

    def catalog(self) -> FetchCatalog | None:
        """Returns what the step computes; None if only a batch that has yet to come can show that."""
        if self.adapter.settings.eager:
            return self._eager_catalog
        if self._layout is None:
            return None
        for trace in self._traces.values():
            return trace.catalog
        return self._trace(_Variant()).catalog

    def applied_optimizers(self) -> list[Foreign] | None:
        """Returns the optimizer of each update in a step, if that is known."""
        catalog = self.catalog()
        return None if catalog is None else catalog.applied

    def usage(self) -> resources.Usage | None:
        """Returns what the step uses; None until it has been traced, or run eagerly."""
        for trace in self._traces.values():
            trace.usage = trace.usage or resources.usage_of(trace.whole.concrete)
            return trace.usage
        return self._eager_usage

    def run(
        self, flat: Flat, wanted: Collection[Key], checks: Checks, *, static: bool = False
    ) -> tuple[Outputs, FetchCatalog | None]:
        """Runs one batch, and returns at least the outputs behind the `wanted` keys, unless it has been undone.

        Args:
            flat: The batch.
            wanted: Keys that need a step.
            checks: What to check the step for.
            static: Whether to use a trace for this very shape of batch.
        """
        self.single_batches += 1
        watched = frozenset(key for key in wanted if key.kind is Kind.OPS)
        if self.adapter.settings.eager:
            return self._run_eagerly(flat, wanted, watched, checks)
        shapes = batches.shapes_of(flat) if static else None
        source = self._trace(_Variant(shapes, watched))
        keys = frozenset(key for fetch in wanted for key in source.catalog.expand(fetch) if key not in _ALWAYS)
        interior = frozenset(filter(preview.is_interior, keys))
        ahead = None
        if interior and self.adapter.mode == "train":
            ahead = self._preview(source, interior)
        if ahead is None:
            return self._cut(self._trace(_Variant(shapes, watched, checks)), keys)(flat), source.catalog
        seen = ahead(flat)
        the_rest = self._cut(self._trace(_Variant(shapes, checks=checks)), keys - interior)(flat)
        return {**seen, **the_rest}, source.catalog

    @property
    def has_a_loop(self) -> bool:
        return any(trace.loops for trace in self._traces.values())

    def loop(self, checks: Checks, shapes: Shapes | None) -> BatchLoop:
        """Returns the loop that runs the step on several batches in one call: those of these `shapes`, or any."""
        trace = self._trace(_Variant(shapes, checks=checks))
        deterministic = graphs.ops_are_deterministic()
        if deterministic not in trace.loops:
            plain = self._cut(trace, frozenset())
            spans_devices = self.state.is_on_an_accelerator or server_strategy.has_servers(
                self.adapter.subject.strategy
            )
            if spans_devices if self._alone else checks.numerics:
                trace.loops[deterministic] = HostLoop(plain, self.layout)
            else:
                trace.loops[deterministic] = GraphLoop(plain, self.layout, checks.status_width)
        return trace.loops[deterministic]

    def worker_step(self, checks: Checks) -> WorkerStep:
        """Returns the step for the workers of parameter servers."""
        trace = self._trace(_Variant())
        if checks not in trace.worker_steps:
            trace.worker_steps[checks] = WorkerStep(trace.whole, trace.catalog, checks, self._judge(checks))
        return trace.worker_steps[checks]

    def _run_eagerly(
        self, flat: Flat, wanted: Collection[Key], watched: Keys, checks: Checks
    ) -> tuple[Outputs, FetchCatalog | None]:
        is_first = self._eager_catalog is None
        start = self.state.snapshot() if is_first and wanted else {}
        before = undo.Undo(undo.possible_writes(self.state)) if checks.numerics else None
        with resources.watching_eager_ops() if is_first else contextlib.nullcontext() as usage:
            try:
                outputs, catalog = replica_step.run(self.adapter, self.state, self.layout.shares(flat), watched)
            except tf.errors.InvalidArgumentError:
                if before is None or not self._alone or is_first:
                    raise
                before.put_back()
                return {replica_step.RETURNED: {}, replica_step.STATUS: row_of_an_error(checks)}, None
        try:
            for key in wanted:
                catalog.expand(key)
        except ValueError:
            # Only running shows which names there are, and a wrong one should cost no step.
            self.state.restore(start)
            raise
        if checks:
            verdict = (
                None
                if before is None
                else finite_checks.check_afterwards(outputs, catalog, before, self._judge(checks))
            )
            outputs[replica_step.STATUS] = status_row(outputs, catalog, checks, verdict)
        self._eager_catalog = catalog
        if usage is not None:
            self._eager_usage = usage
            self.state.rediscover()
            self.state.note_use(usage.handles)
        return outputs, catalog

    def _trace(self, variant: _Variant) -> _Trace:
        if variant not in self._traces:
            self._traces[variant] = self._new_trace(variant)
        return self._traces[variant]

    def _new_trace(self, variant: _Variant) -> _Trace:
        if variant.checks:
            return self._add_checks(self._trace(variant._replace(checks=NO_CHECKS)), variant.checks)
        if variant.shapes is None:
            return self._trace_step(self.layout.specs, variant)
        pairs = zip(variant.shapes, self.layout.specs, strict=True)
        specs = [tf.TensorSpec(shape, spec.dtype) for shape, spec in pairs]
        if specs == self.layout.specs:
            return self._trace(variant._replace(shapes=None))
        return self._trace_step(specs, variant)

    def _trace_step(self, specs: list[tf.TensorSpec], variant: _Variant) -> _Trace:
        around = functools.partial(self.streams.tracing, variant.shapes, for_xla=self.adapter.settings.jit_compile)
        catalogs: list[FetchCatalog] = []
        known: list[str] = []

        def trained_names() -> list[str]:
            return [name for name, entry in self.state.entries.items() if entry.kind in ("weight", "optimizer")]

        def whole(flat: Flat) -> Outputs:
            if catalogs:
                # TensorFlow traces a function a second time if it has made variables.
                self.state.rediscover()
            known[:] = trained_names()
            outputs, catalog = replica_step.run(
                self.adapter, self.state, self.layout.shares(flat), variant.watched, around
            )
            catalogs.append(catalog)
            return outputs

        traced = Traced(whole, specs)
        self.state.rediscover()
        if trained_names() != known:
            # A trace that builds the model cannot see its new layers, and holds the loss scale as a constant.
            traced = Traced(whole, specs)
        if not self.streams.enters_functions and resources.ops_in_functions(traced.concrete) & random_ops.REPLACEABLE:
            self.streams.enters_functions = True
            traced = Traced(whole, specs)
        self.streams.takes_seeds = False
        self.state.rediscover()
        self.state.note_trace(traced.concrete, trains=self.adapter.mode == "train")
        return _Trace(traced, catalogs[-1])

    def _add_checks(self, trace: _Trace, checks: Checks) -> _Trace:
        writes = undo.writes_of(trace.whole.concrete, self.state)
        pre_update_check = None
        for_xla = self.adapter.settings.jit_compile
        if checks.numerics and not checks.copies:
            pre_update_check = pre_update_checks.of(trace.whole, trace.catalog, writes, for_xla=for_xla)

        def checked(flat: Flat) -> Outputs:
            verdict = None
            if pre_update_check is not None:
                outputs, verdict = pre_update_check.trace(flat, self._judge(checks))
            elif checks.numerics:
                judge = self._judge(checks)
                outputs, verdict = copying_check.trace(trace.whole, trace.catalog, writes, flat, judge, for_xla=for_xla)
            else:
                outputs = trace.whole(flat)
            return {**outputs, replica_step.STATUS: status_row(outputs, trace.catalog, checks, verdict)}

        return _Trace(Traced(checked, trace.whole.specs), trace.catalog, pre_update_check)

    def _judge(self, checks: Checks) -> finite_checks.Judge | None:
        if checks.spikes is None:
            return None
        return functools.partial(self.spike_memory.judge, checks.spikes)

    def _preview(self, trace: _Trace, keys: Keys) -> preview.Preview | None:
        if keys not in trace.previews:
            supersets = [one for held, one in trace.previews.items() if one is not None and keys <= held]
            if supersets:
                trace.previews[keys] = supersets[0]
            else:
                jit = self.adapter.settings.jit_compile
                trace.previews[keys] = preview.Preview.of(trace.whole, keys, self.state, jit=jit)
        return trace.previews[keys]

    def _cut(self, trace: _Trace, keys: Keys) -> Traced:
        """Returns the step with only these outputs. One with a few more will do, unless none are asked for."""
        if keys in trace.cuts:
            return trace.cuts[keys]

        def cut(flat: Flat) -> Outputs:
            return {key: value for key, value in trace.whole(flat).items() if key in keys or key in _ALWAYS}

        supersets = [one for held, one in trace.cuts.items() if keys and keys <= held]
        if supersets:
            trace.cuts[keys] = supersets[0]
        else:
            trace.cuts[keys] = Traced(cut, trace.whole.specs, jit=self.adapter.settings.jit_compile)
        return trace.cuts[keys]
