"""The insides of tf_keras' two families of optimizers: today's, and those under `optimizers.legacy`."""

from __future__ import annotations

import collections
import contextlib
from collections.abc import Iterator, Mapping

import keras
import numpy as np
import tensorflow as tf

from tf_hooks.common.unique_names import unique
from tf_hooks.core.api import pieces, values
from tf_hooks.core.api.values import Variable
from tf_hooks.core.tf_internals import patches, split_variables
from tf_hooks.frontends import keras_kinds

# What Keras 3 calls the slots, so that a checkpoint passes from the one to the other.
_SLOT_NAMES = {
    "m": "momentum",
    "v": "velocity",
    "vhat": "velocity_hat",
    "u": "norm",
    "rms": "velocity",
    "mg": "average_gradient",
    "accum_grad": "accumulated_grad",
    "accum_var": "accumulated_delta_var",
}


def is_group(optimizer: keras.Optimizer) -> bool:
    """A wrapper of several optimizers counts as one."""
    return False


def workers_of(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    return [one for one in (optimizer, *held_by(optimizer)) if not held_by(one)]


def held_by(optimizer: keras.Optimizer) -> list[keras.Optimizer]:
    """Returns the optimizers inside a wrapper, such as one that scales the loss or averages the weights."""
    held = [value for name, value in vars(optimizer).items() if not name.startswith("_self_")]
    direct = [one for value in held for one in _optimizers_in(value)]
    return list({id(one): one for inner in direct for one in (inner, *held_by(inner))}.values())


def _optimizers_in(value: object) -> list[keras.Optimizer]:
    if isinstance(value, (list, tuple)):
        return [one for item in value for one in _optimizers_in(item)]
    return [value] if keras_kinds.is_optimizer(value) else []


def _is_legacy(optimizer: keras.Optimizer) -> bool:
    return "_hyper" in vars(optimizer)


def scales_loss(optimizer: keras.Optimizer) -> bool:
    return hasattr(type(optimizer), "get_scaled_loss")


def may_refuse(optimizer: keras.Optimizer) -> bool:
    """Its loss scaling counts a batch that overflows as a step."""
    return False


def is_built(optimizer: keras.Optimizer) -> bool:
    return all(vars(one).get("_built") or vars(one).get("_slots") for one in workers_of(optimizer))


def build(optimizer: keras.Optimizer, weights: list[Variable]) -> None:
    if hasattr(optimizer, "build"):
        # It makes the first value of each slot in this process.
        with split_variables.as_one_row(weights):
            optimizer.build(weights)
    else:
        optimizer._create_all_weights(weights)


@contextlib.contextmanager
def updating_split_tables(optimizer: keras.Optimizer, weights: list[Variable]) -> Iterator[None]:
    """Surrounds `apply_gradients`."""
    tables = list(filter(pieces.is_split, weights))
    with contextlib.ExitStack() as stack:
        for worker in workers_of(optimizer) if tables else ():
            if _is_legacy(worker):
                for table in tables:
                    stack.enter_context(patches.patched(table.layout, "has_sparse_kernels", True))
            elif not is_built(worker):
                with tf.init_scope(), tf.name_scope(worker.name):
                    build(worker, weights)
        yield


def calls_variable(optimizer: keras.Optimizer) -> tf.Variable:
    return values.copies(optimizer.iterations)[0]


def set_calls(optimizer: keras.Optimizer, calls: int) -> None:
    for part in (optimizer, *workers_of(optimizer)):
        for copy in values.copies(part.iterations):
            copy.assign(calls)


def calls_per_update(optimizer: keras.Optimizer) -> int:
    return 1


def schedule_of(optimizer: keras.Optimizer) -> object | None:
    core = workers_of(optimizer)[0]
    given = core._hyper.get("learning_rate") if _is_legacy(core) else core._learning_rate
    return given if callable(given) else None


def rate_of(optimizer: keras.Optimizer) -> tf.Tensor:
    """Returns that of the next step, traced or eager."""
    core = workers_of(optimizer)[0]
    if _is_legacy(core):
        return core._decayed_lr(tf.float32)
    if callable(core._learning_rate):
        return tf.convert_to_tensor(core._learning_rate(core.iterations))
    return values.read(values.copies(core._learning_rate)[0])


def learning_rate(optimizer: keras.Optimizer) -> np.floating:
    return np.asarray(values.to_numpy(rate_of(optimizer))).flat[0]


@contextlib.contextmanager
def without_strategy(optimizer: keras.Optimizer) -> Iterator[None]:
    with contextlib.ExitStack() as stack:
        # A LossScaleOptimizer has no strategy of its own.
        for part in (one for one in (optimizer, *held_by(optimizer)) if hasattr(one, "_distribution_strategy")):
            default = None if _is_legacy(part) else tf.distribute.get_strategy()
            stack.enter_context(patches.patched(part, "_distribution_strategy", default))
        yield


def belongs_to(optimizer: keras.Optimizer | None, strategy: tf.distribute.Strategy) -> bool:
    own = [vars(part).get("_distribution_strategy") for part in workers_of(optimizer)]
    return all(one is None or one is strategy for one in own)


def slots_of(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> dict[str, Variable]:
    """Returns an optimizer's variables under the names that they have in Keras 3."""
    found: dict[str, Variable] = {}
    # A legacy optimizer makes its count and its settings when they are first asked for.
    with tf.init_scope():
        named = [("iteration", optimizer.iterations)]
        for part in (optimizer, *held_by(optimizer)):
            named += _variables_of(part, weights)
    seen = set()
    for name, variable in named:
        if isinstance(variable, tf.Variable) and id(variable) not in seen:
            seen.add(id(variable))
            found[unique(name, found)] = variable
    return found


def _variables_of(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> list[tuple[str, Variable | None]]:
    own = vars(optimizer)
    if scales_loss(optimizer):
        scale = getattr(optimizer._loss_scale, "current_loss_scale", None)
        return [("loss_scale/dynamic_scale", scale), ("loss_scale/step_counter", optimizer.dynamic_counter)]
    # Nadam has a running product, which Keras 3 gives no name of its own.
    named = [("iteration", optimizer.iterations), ("variable", own.get("_u_product", own.get("_m_cache")))]
    if _is_legacy(optimizer):
        optimizer._create_hypers()
        return [*named, *optimizer._hyper.items(), *_legacy_slots(optimizer, weights)]
    rates = [(name.lstrip("_"), own.get(name)) for name in ("_learning_rate", "_current_learning_rate")]
    return [*named, *rates, *_factors(optimizer, weights), *_slots(optimizer, weights)]


def _factors(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> Iterator[tuple[str, Variable]]:
    """Keras 3 names Adafactor's rows and columns after their weight alone: `kernel`, `kernel_1` and so on."""
    if not keras_kinds.is_a(optimizer, "optimizers.Adafactor"):
        return
    for name, weight in _in_order(optimizer, weights):
        place = optimizer._index_dict[optimizer._var_key(weight)]
        for factors in (optimizer._r, optimizer._c):
            yield name.rpartition("/")[2], factors[place]


def _legacy_slots(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> Iterator[tuple[str, Variable]]:
    names = {**_SLOT_NAMES, "v": "norm"} if type(optimizer).__name__ == "Adamax" else _SLOT_NAMES
    for name, weight in weights.items():
        for slot, variable in optimizer._slots.get(getattr(weight, "_unique_id", None), {}).items():
            yield f"{name}/{names.get(slot, slot)}", variable


def _slots(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> Iterator[tuple[str, Variable]]:
    """A slot is named `m/dense/kernel`. Where weights share such a name, their slots come in the same order."""
    owners = collections.defaultdict(list)
    for name, weight in _in_order(optimizer, weights):
        owners[weight._shared_name].append(name)  # type: ignore[attr-defined]
    uses: collections.Counter[str] = collections.Counter()
    for variable in optimizer._variables:
        whole = values.plain_name(variable)
        parts = whole.split("/")
        for start in range(1, len(parts)):
            candidates = owners.get("/".join(parts[start:]), [])
            if uses[whole] < len(candidates):
                yield f"{candidates[uses[whole]]}/{_SLOT_NAMES.get(parts[start - 1], parts[start - 1])}", variable
                uses[whole] += 1
                break


def _in_order(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> list[tuple[str, Variable]]:
    """Returns those that the optimizer has been built for."""
    places = vars(optimizer).get("_index_dict", {})
    by_key = {getattr(weight, "_unique_id", None): (name, weight) for name, weight in weights.items()}
    return [by_key[key] for key in sorted(places, key=places.get) if key in by_key]


def averages(optimizer: keras.Optimizer, weights: Mapping[str, Variable]) -> list[tuple[Variable, Variable]]:
    if calls_variable(optimizer).numpy() == 0:
        return []
    slots = slots_of(optimizer, weights)
    return [(weight, slots[f"{name}/average"]) for name, weight in weights.items() if f"{name}/average" in slots]
