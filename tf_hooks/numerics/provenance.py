"""Follows each bad value of an eager step back to the op that made it out of good ones."""

from __future__ import annotations

import dataclasses
import itertools
import linecache
import sys
import sysconfig
from collections.abc import Sequence
from types import FrameType
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.common import stacks
from tf_hooks.core.api import pieces
from tf_hooks.core.api.replayer import Replayer
from tf_hooks.core.api.values import Nest, read
from tf_hooks.frontends import keras_kinds
from tf_hooks.health import pills
from tf_hooks.numerics.input_checks import by_name, not_finite

_LIBRARIES = ("keras", "tf_keras", "tensorflow", "numpy", "optree", "tf_hooks")
_STANDARD_LIBRARY = sysconfig.get_path("stdlib")
_WRITES = (
    "AssignVariableOp",
    "AssignAddVariableOp",
    "AssignSubVariableOp",
    "ResourceScatter",
    "ResourceApply",
    "ResourceSparse",
)


class OpLocation(NamedTuple):
    """Where in the user's model an op ran."""

    phase: str
    layer: str | None
    line: tuple[str, int] | None
    op_type: str

    @property
    def source(self) -> str | None:
        return self.line and f"{self.line[0]}:{self.line[1]}: {linecache.getline(*self.line).strip()}"


@dataclasses.dataclass
class Origin:
    """The birth of a bad value."""

    order: int
    phase: str
    detail: str
    output: pills.HealthPill | None
    rows: list[int]
    layer: str | None = None
    op_type: str | None = None
    source: str | None = None
    inputs: list[pills.HealthPill] = dataclasses.field(default_factory=list)
    #: An Inf that comes from a constant, such as a mask. It is to blame only once it turns into something worse.
    deliberate: bool = False
    #: That of the feature or label, in the phase "input".
    input_name: str | None = None


class _Suspect(NamedTuple):
    """An input of an op that has made a bad value."""

    origin: Origin | None
    has_only_infs: bool


def _likeliest(suspects: list[_Suspect]) -> Origin | None:
    """A NaN comes before an Inf, an accident before a mask, and an earlier origin before a later one."""
    ranked = [
        ((suspect.has_only_infs, suspect.origin.deliberate, suspect.origin.order), suspect.origin)
        for suspect in suspects
        if suspect.origin is not None
    ]
    if not ranked:
        return None
    _, origin = min(ranked, key=lambda pair: pair[0])
    return origin


def _array(value: Any) -> np.ndarray | None:
    """Returns the numbers in an op's input or output, if it holds numbers."""
    if isinstance(value, tf.Tensor) and value.dtype in (tf.resource, tf.variant, tf.string):
        return None
    # A variable would be read to the default device, on which a table of the host's may not fit.
    array = np.asarray(read(value) if isinstance(value, tf.Variable) else value)
    return array if pills.is_real(array) else None


def _is_bad(array: np.ndarray | None) -> bool:
    return array is not None and bool(pills.bad_values(array).any())


def _has_nan(array: Any) -> bool:
    return bool((array != array).any())


class Provenance:
    """An op listener. Blame is passed forward as ops run, so a long recurrence needs no recursion."""

    def __init__(self, replayer: Replayer, share: Nest, rows: int) -> None:
        self._replayer, self._id = replayer, replayer.identify
        self._rows = rows
        self._order = itertools.count()
        # Holding the caller's frame, which holds this, would keep the whole run alive until a garbage collection.
        self._top_id = id(sys._getframe(1))
        self._origins: dict[int | None, Origin] = {}
        self._places: dict[int | None, OpLocation] = {}
        self._from_batch: set[int | None] = set()
        self._variables = {
            self._id(part): (name, part)
            for name, entry in replayer.state.entries.items()
            for copy in entry.copies[:1]
            for part in (copy.parts if pieces.is_split(copy) else [copy])
        }
        bad_rows = not_finite([share])
        for name, leaf in by_name(share).items():
            self._note_input(name, leaf, bad_rows.get(name, []))

    def _note_input(self, name: str, leaf: Any, bad_rows: list[int]) -> None:
        values = leaf.flat_values if isinstance(leaf, tf.RaggedTensor) else getattr(leaf, "values", leaf)
        array = _array(values)
        if array is None:
            return
        self._from_batch.add(self._id(values))
        if _is_bad(array):
            detail = f"the batch's {name} came with a NaN or an Inf"
            origin = Origin(next(self._order), "input", detail, pills.health_pill(array), bad_rows, input_name=name)
            self._origins[self._id(values)] = origin

    def origin_of(self, values: Sequence[Any]) -> Origin | None:
        """Returns the earliest origin behind some tensors or variables."""
        found = (self._origins.get(self._id(value)) for value in values)
        return min(filter(None, found), key=lambda origin: (origin.deliberate, origin.order), default=None)

    def __call__(self, op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        ids = [self._id(value) for value in inputs]
        results = [(self._id(output), _array(output)) for output in outputs]
        written = self._variables.get(ids[0]) if op_type.startswith(_WRITES) else None
        if written is not None:
            results = [(ids[0], _array(written[1]))]
        if not self._from_batch.isdisjoint(ids):
            self._from_batch.update(key for key, _ in results)
        if all(array is None or array.dtype.kind in "biu" for _, array in results):
            return
        place = self._place(op_type)
        for key, array in results:
            self._places[key] = place
            if _is_bad(array):
                assert array is not None
                self._origins[key] = self._blame(place, inputs, key, array)
            else:
                self._origins.pop(key, None)
        origin = None if written is None else self._origins.get(ids[0])
        if written is not None and origin is not None and origin.phase == "update" and not origin.layer:
            origin.detail += f", on the way into {written[0]}"
            origin.layer = _layer_in(written[0])

    def _suspects(self, op_type: str, inputs: Sequence[Any], output: np.ndarray) -> list[_Suspect]:
        """Returns the inputs that may have passed a bad value on to an op's output."""
        arrays = [_array(value) for value in inputs]
        if op_type in ("Select", "SelectV2") and np.ndim(inputs[0]) in (0, output.ndim):
            # A NaN in the branch that was not taken is masked away on purpose.
            condition, if_true, if_false = map(np.asarray, inputs)
            arrays = [None, np.where(condition, if_true, 0), np.where(condition, 0, if_false)]
        suspects = []
        for value, array in zip(inputs, arrays, strict=True):
            origin = self._origins.get(self._id(value))
            if _is_bad(array) or (array is None and origin is not None):
                suspects.append(_Suspect(origin, has_only_infs=array is not None and not _has_nan(array)))
        return suspects

    def _blame(self, place: OpLocation, inputs: Sequence[Any], key: int | None, output: np.ndarray) -> Origin:
        suspects = self._suspects(place.op_type, inputs, output)
        inherited = _likeliest(suspects)
        if inherited is not None and not (inherited.deliberate and _has_nan(output)):
            return inherited
        pill, order = pills.health_pill(output), next(self._order)
        stored = self._variables.get(self._id(inputs[0])) if inputs else None
        if stored is not None and not place.op_type.startswith(_WRITES):
            detail = f"{stored[0]} held a NaN or an Inf before this step"
            return Origin(order, "state", detail, pill, [], _layer_in(stored[0]), deliberate=not pill.nan_count)
        made = "a NaN" if pill.nan_count else "an Inf"
        detail = f"{place.op_type} made {made} out of {'an infinite constant or mask' if suspects else 'finite values'}"
        forward = self._forward_place() if place.phase == "gradient" else None
        return Origin(
            order,
            place.phase,
            detail + (f", in the gradient of {forward.op_type}" if forward else ""),
            pill,
            self._bad_rows(output) if key in self._from_batch else [],
            (forward or place).layer,
            place.op_type,
            (forward or place).source,
            [pills.health_pill(array) for array in map(_array, inputs) if array is not None],
            deliberate=(bool(suspects) or place.op_type in ("Const", "_EagerConst")) and not pill.nan_count,
        )

    def _bad_rows(self, array: np.ndarray) -> list[int]:
        if array.ndim == 0 or len(array) != self._rows:
            return []
        return np.flatnonzero(pills.bad_values(array).any(axis=tuple(range(1, array.ndim)))).tolist()

    def _stack(self) -> list[FrameType]:
        """Returns the frames inside the replay, the outermost first."""
        frames, frame = [], sys._getframe(1)
        while id(frame) != self._top_id and frame.f_back is not None:
            frames.append(frame)
            frame = frame.f_back
        return frames[::-1]

    def _place(self, op_type: str) -> OpLocation:
        phase, layer, line, sealed = "loss", None, None, False
        for frame in self._stack():
            code = frame.f_code
            if stacks.module_of(frame).partition(".")[0] not in _LIBRARIES and not _is_standard(code.co_filename):
                line = code.co_filename, frame.f_lineno
            owner = None
            if code.co_name in ("__call__", "apply", "apply_gradients", "gradient"):
                owner = frame.f_locals.get("self")
            if isinstance(owner, tf.GradientTape):
                phase, sealed = "gradient", True
            elif hasattr(owner, "apply_gradients"):
                phase, sealed = "update", True
            elif code.co_name == "compute_loss" or keras_kinds.is_a(owner, "losses.Loss"):
                phase, layer, sealed = "loss", None, False
            elif (
                keras_kinds.is_a(owner, "Operation", "layers.Layer")
                and not sealed
                and (layer is None or _is_named_by_user(owner, frame))
            ):
                # The insides of one of Keras' own layers are nothing that the user wrote or named.
                phase, layer = "forward", owner.name
                sealed = type(owner).__module__.startswith(keras_kinds.MODULES) and not keras_kinds.is_model(owner)
            elif isinstance(owner, tf.Module) and not sealed:
                phase, layer = "forward", owner.name
        return OpLocation(phase, layer, line, op_type)

    def _forward_place(self) -> OpLocation | None:
        """Returns the place of the op whose gradient is being computed."""
        for frame in reversed(self._stack()):
            differentiated = self._replayer.differentiated_op(frame)
            if differentiated is not None:
                op_type, inputs, outputs = differentiated
                place = next(filter(None, (self._places.get(self._id(t)) for t in (*outputs, *inputs))), None)
                return place and place._replace(op_type=op_type)
        return None


def _is_standard(filename: str) -> bool:
    return filename.startswith(_STANDARD_LIBRARY) and "-packages" not in filename


def _is_named_by_user(operation: Any, frame: FrameType) -> bool:
    """Whether an operation is a layer, or stands in a functional model in place of one."""
    return keras_kinds.is_layer(operation) or bool(
        frame.f_back and frame.f_back.f_code.co_filename.endswith("functional.py")
    )


def _layer_in(variable: str) -> str | None:
    """Returns `dense` for `block/dense/kernel`, and for a slot such as `optimizer/dense/kernel/velocity`."""
    parts = variable.split("/")
    parts = parts[1:-1] if "optimizer" in parts[0] else parts
    return parts[-2] if len(parts) > 1 else None
