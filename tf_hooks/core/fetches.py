"""From the fetches that hooks write to keys of the step, and from the step's tensors to NumPy values."""

from __future__ import annotations

from collections.abc import Callable, Collection, Iterator, KeysView, Mapping
from typing import Any

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common import checks
from tf_hooks.core import agreement, interceptor, naming, step
from tf_hooks.core.bridge import graphs, models, optimizers
from tf_hooks.core.state import TrainingState
from tf_hooks.core.watches import Watch

#: Keys that are read on the host, whenever asked for.
HOST_KINDS = ("global_step", "learning_rate", "variable", "metric")
#: Keys that are read from the batch.
BATCH_KEYS = ("features", "labels")
_FIXED = {
    **{name: name for name in ("global_step", "learning_rate", "loss", "gradient_norm", *BATCH_KEYS)},
    "gradients/*": "gradient:*",
    "outputs/*": "layer:*",
    "variables/*": "variable:*",
    "metrics/*": "metric:*",
}


def is_variable(value: Any) -> bool:
    return isinstance(value, (keras.Variable, tf.Variable))


def checked(argument: str, fetch: Any) -> Any:
    if not (is_variable(fetch) or isinstance(fetch, (str, keras.Layer, keras.metrics.Metric, Watch))):
        raise TypeError(
            f"{argument} must be a name, a variable, a layer or a metric. Received: {fetch!r}. "
            "To fetch a tensor, name it with tf_hooks.tap."
        )
    return fetch


def tagged(argument: str, given: Any) -> dict[str, Any]:
    """Returns a hook's argument, a fetch or a list or dict of them, as a dict by tag."""
    if isinstance(given, Mapping):
        result = {str(tag): fetch for tag, fetch in given.items()}
    else:
        result = {}
        for fetch in given if isinstance(given, (list, tuple, set, KeysView)) else [given]:
            result[naming.unique(tag_of(checked(argument, fetch)), result)] = fetch
    if not result:
        raise ValueError(f"{argument} is empty. Give it fetches, such as ['loss'].")
    for fetch in tf.nest.flatten(result):
        checked(f"Each item of {argument}", fetch)
    return result


def tag_of(fetch: Any) -> str:
    if isinstance(fetch, keras.Variable):
        return "/".join(fetch.path.split("/")[-2:])
    return fetch if isinstance(fetch, str) else naming.plain_name(fetch)


def key_of(fetch: Any, state: TrainingState) -> str:
    """Returns a fetch as text that means the same on every worker."""
    if fetch is None:
        return "variable:"
    if isinstance(fetch, Watch):
        return fetch.key
    if is_variable(fetch):
        return f"variable:{state.weights.portable.get(state.weights.find(fetch) or '', '')}"
    if isinstance(fetch, keras.metrics.Metric):
        return f"metric:{fetch.name}"
    if isinstance(fetch, keras.Layer):
        if fetch is state.model:
            return "name:predictions"
        if (path := state.layers.find(fetch)) is None:
            raise ValueError(f"Cannot fetch the layer {fetch.name!r}: it is not part of {state.model.name!r}.")
        return f"layer:{state.layers.portable[path]}"
    name: str = checked("A fetch", fetch).removesuffix(":0")
    if name in _FIXED:
        return _FIXED[name]
    if name.startswith("gradients/"):
        if (weight := state.weights.find(name.removeprefix("gradients/"))) is None:
            known = [f"gradients/{weight}" for weight in state.weights]
            raise ValueError(f"Cannot fetch {name!r}: there is no such variable. {checks.nearest(name, known)}")
        return f"gradient:{state.weights.portable[weight]}"
    if name in _metric_names(state.model.metrics):
        return f"metric:{name}"
    weight = None if name in state.layers else state.weights.find(name)
    return f"name:{name}" if weight is None else f"variable:{state.weights.portable[weight]}"


def _metric_names(metrics: list[Any]) -> Iterator[str]:
    for metric in metrics:
        yield from _metric_names(metric.metrics) if hasattr(metric, "metrics") else [metric.name]


def needs_step(key: str) -> bool:
    return key.partition(":")[0] not in HOST_KINDS


def from_program(keys: Collection[str]) -> list[str]:
    """Returns what the step program must output for these keys."""
    return ["gradient:*" if key == "gradient_norm" else key for key in keys if key not in BATCH_KEYS]


def to_numpy(value: Any) -> Any:
    """Converts a tensor. Ragged and sparse ones keep their class, and `IndexedSlices` gets NumPy parts."""
    if isinstance(value, tf.IndexedSlices):
        return tf.IndexedSlices(*(to_numpy(part) for part in (value.values, value.indices, value.dense_shape)))
    if isinstance(value, tf.Tensor):
        return value.numpy()
    return models.read(models.copies(value)[0]).numpy() if is_variable(value) else value


def _to_view(value: Any) -> Any:
    """Like `to_numpy`, but a dense value is read-only and no copy, for fetches of everything."""
    return graphs.view(value) if isinstance(value, tf.Tensor) else to_numpy(value)


def read_variable(fetch: Any, key: str, state: TrainingState) -> Any:
    if fetch is None:
        return None
    if key == "variable:*":
        return {name: graphs.view(models.read(models.copies(variable)[0])) for name, variable in state.weights.items()}
    variable = fetch if is_variable(fetch) else state.weights[state.weights.by_portable[key.removeprefix("variable:")]]
    return to_numpy(variable)


def learning_rate(optimizer: Any) -> Any:
    rate = optimizers.inner(optimizer).learning_rate
    return np.asarray(models.copies(rate)[0] if is_variable(rate) else rate)[()]


class StepValues:
    """What the batches of one step gave: one batch, or several under gradient accumulation."""

    def __init__(self) -> None:
        self._parts: dict[str, list[Any]] = {}
        self._losses: list[Any] = []
        self._catalog: step.Catalog | None = None
        self.keys: set[str] = set()

    def add(
        self,
        keys: Collection[str],
        tensors: step.Tensors,
        catalog: step.Catalog,
        shares: list[Any],
        peers: agreement.Agreement,
    ) -> None:
        """Takes in one batch. All workers call this with the same keys."""
        self._catalog = catalog
        self.keys.update(keys)
        spread = {}
        for key in {found for fetch in from_program(keys) for found in catalog.expand(fetch)} - {"loss"}:
            if catalog.reductions[key] == "gradient":
                self._parts.setdefault(key, []).append(interceptor.add_up(tensors[key]))
            elif catalog.reductions[key] == "local":
                self._parts[key] = tensors[key]
            else:
                spread[key] = tensors[key]
        for index, key in enumerate(BATCH_KEYS):
            if key in keys:
                spread[key] = [keras.utils.unpack_x_y_sample_weight(share)[index] for share in shares]
        by_worker = peers.exchange(spread) if spread else []
        for key in spread:
            self._parts.setdefault(key, []).extend(agreement.in_batch_order([worker[key] for worker in by_worker]))

    def add_loss(self, tensors: step.Tensors) -> None:
        if "loss" in tensors:
            self._losses.append(tensors["loss"])

    def has(self, key: str) -> bool:
        return bool(self._losses) if key == "loss" else key in self.keys

    def read(self, key: str) -> Any:
        if key == "loss":
            return self._losses[0].numpy() if len(self._losses) == 1 else np.mean([x.numpy() for x in self._losses])
        if key in BATCH_KEYS:
            return _join(self._parts[key], "concat")
        assert self._catalog is not None
        if key == "gradient_norm":
            gradients = [interceptor.mean(self._parts[found]) for found in self._catalog.expand("gradient:*")]
            return np.sqrt(2 * np.sum([interceptor.half_squared_norm(g).numpy() for g in gradients], dtype=np.float32))
        keys = self._catalog.expand(key)
        if key not in ("gradient:*", "layer:*"):
            return _join(self._parts[keys[0]], self._catalog.reductions[keys[0]])
        names = (self._catalog.state.layers if key == "layer:*" else self._catalog.state.weights).by_portable
        return {
            names[found.partition(":")[2]]: _join(self._parts[found], self._catalog.reductions[found], _to_view)
            for found in keys
        }


def _join(parts: list[Any], reduce: str, convert: Callable[[Any], Any] = to_numpy) -> Any:
    if reduce == "gradient":
        return convert(interceptor.mean(parts))
    if len(parts) == 1:
        return convert(parts[0]) if isinstance(parts[0], tf.Tensor) else tf.nest.map_structure(convert, parts[0])
    return tf.nest.map_structure(lambda *leaves: convert(join_tensors(leaves, reduce)), *parts, check_types=False)


def join_tensors(leaves: Collection[Any], reduce: str) -> Any:
    parts = [leaf if tf.is_tensor(leaf) or leaf is None else tf.convert_to_tensor(leaf) for leaf in leaves]
    if parts[0] is None:
        return None
    scalar = parts[0].shape.rank == 0
    if reduce == "sum":
        return tf.add_n(parts)
    if reduce == "mean" or (reduce == "auto" and scalar and parts[0].dtype != tf.string):
        return tf.reduce_mean([part if part.dtype.is_floating else tf.cast(part, tf.float64) for part in parts], 0)
    if isinstance(parts[0], tf.SparseTensor):
        return tf.sparse.concat(0, parts, expand_nonconcat_dims=True)
    if scalar:
        return tf.stack(parts)
    parts = [part for part in parts if part.shape[0] != 0] or parts[:1]
    # Micro-batches can be padded to different lengths; then the last ones of one shape stand for the step.
    return tf.concat([part for part in parts if part.shape[1:].is_compatible_with(parts[-1].shape[1:])], 0)
