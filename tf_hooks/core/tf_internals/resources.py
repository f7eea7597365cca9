"""The variables, tables and stateful ops that a function uses."""

from __future__ import annotations

import contextlib
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import tensorflow as tf
from tensorflow.python.distribute import distribute_utils
from tensorflow.python.ops import resource_variable_ops

from tf_hooks.common import live_objects
from tf_hooks.core.api.values import Foreign
from tf_hooks.core.tf_internals import graphs, variables

# These draw from a generator inside their kernel.
_RANDOM_OP = re.compile(
    r"Random(?!Dataset|IndexShuffle|GammaGrad)\w+|\w*CandidateSampler|(Parameterized)?TruncatedNormal|Multinomial"
    r"|SampleDistortedBoundingBox\w*"
)
_TABLE_WRITE = re.compile(r"LookupTable(Insert|Remove|Import)\w*")
# These change a resource that is neither a variable nor one of TensorFlow's own tables.
_OTHER_WRITE = re.compile(r"IteratorGetNext\w*|Queue(En|De)queue\w*|(?!Lookup).*Table\w*(Insert|Remove|Accum)\w*")
_PYTHON_CALLS = frozenset({"PyFunc", "EagerPyFunc"})


def is_random_op(op_type: str) -> bool:
    return bool(_RANDOM_OP.fullmatch(op_type))


class Usage(NamedTuple):
    """What a function uses."""

    #: Those of its resources, in the order of first use, which is the same in any process.
    handles: list[tf.Tensor]
    op_types: set[str]

    @property
    def random_ops(self) -> list[str]:
        return sorted(filter(is_random_op, self.op_types))

    @property
    def writes_to_other_resources(self) -> list[str]:
        return sorted(filter(_OTHER_WRITE.fullmatch, self.op_types))

    @property
    def writes_to_tables(self) -> bool:
        """TensorFlow counts even a look-up as a write, so this goes by the types of the ops."""
        return any(map(_TABLE_WRITE.fullmatch, self.op_types))

    @property
    def calls_python(self) -> bool:
        return not self.op_types.isdisjoint(_PYTHON_CALLS)


def handles_of(function: graphs.Concrete) -> list[tf.Tensor]:
    # Not `captured_inputs`: reading that draws the keys of collective ops, which all workers must draw alike.
    return [tensor for tensor in function.graph.external_captures if tensor.dtype == tf.resource]


def usage_of(function: graphs.Concrete) -> Usage:
    """Covers all that the function calls. That takes time in proportion to its size."""
    graph = function.graph.as_graph_def()
    bodies = [graph.node, *(called.node_def for called in graph.library.function)]
    return Usage(handles_of(function), {node.op for body in bodies for node in body})


def ops_in_functions(function: graphs.Concrete) -> set[str]:
    """Returns the types of the ops in the functions, loops and branches that it calls."""
    return {node.op for called in function.graph._functions.values() for node in called.cached_definition.node_def}


@contextlib.contextmanager
def watching_eager_ops() -> Iterator[Usage]:
    """Yields a usage that fills as the block runs."""
    usage, seen = Usage([], set()), set()

    def note(op_type: str, inputs: Sequence[Any], outputs: Sequence[Any]) -> None:
        usage.op_types.add(op_type)
        for tensor in inputs:
            if isinstance(tensor, tf.Tensor) and tensor.dtype == tf.resource and id(tensor) not in seen:
                seen.add(id(tensor))
                usage.handles.append(tensor)

    with graphs.listening_to_ops(note):
        yield usage


def owners_of(handles: Sequence[tf.Tensor], likely: Iterable[tf.Variable] = ()) -> list[Foreign]:
    """Returns the variables and mutable tables behind some handles; a distributed variable in place of its copies."""
    owners = _by_handle(likely)
    if any(id(handle) not in owners for handle in handles):
        kinds = resource_variable_ops.BaseResourceVariable, *variables.TABLES
        owners.update(_by_handle(live_objects.instances_of(kinds)))
    found = [distribute_utils.value_container(owners[id(handle)]) for handle in handles if id(handle) in owners]
    return list({id(owner): owner for owner in found}.values())


def _by_handle(things: Iterable[Foreign]) -> dict[int, Foreign]:
    found = {}
    for thing in things:
        if isinstance(thing, variables.TABLES):
            found[id(thing.resource_handle)] = thing
        # What `assign` returns shares its variable's handle.
        elif "_handle" in vars(thing) and not isinstance(thing, resource_variable_ops._UnreadVariable):
            found[id(thing.handle)] = thing
    return found
