"""The generator from which a shuffle draws a new seed each time that it is gone through.

It belongs to the dataset and not to an iterator, so no saved iterator is sure to hold it. Its whole state is how many
numbers it has given. An idle iterator over any shuffle that shares the generator shows that count when it is saved,
and sets it when it is restored.
"""

from __future__ import annotations

import tensorflow as tf
from tensorflow.core.framework import tensor_pb2

from tf_hooks.core.tf_internals import iterators
from tf_hooks.core.tf_internals.iterator_states import IteratorState

Seeds = tuple[int, int]
#: For these, TensorFlow draws seeds that nobody can repeat.
UNSEEDED: Seeds = (0, 0)
_COUNT = "epoch_num_random_samples"
_DRAWN_BY_AN_ITERATOR = 2


class SeedGenerator:
    """Make it while nothing reads the dataset.

    Args:
        stage: A dataset whose last stage draws from the generator. A read costs in proportion to its buffer.
    """

    def __init__(self, stage: tf.data.Dataset) -> None:
        options = tf.data.Options()
        options.autotune.enabled = options.experimental_optimization.apply_default_optimizations = False
        options.experimental_symbolic_checkpoint = options.experimental_warm_start = False
        self._stage = stage
        with tf.device("CPU:0"):
            self._idle = iter(stage.with_options(options))
        self.write(self.read() - _DRAWN_BY_AN_ITERATOR)

    @classmethod
    def behind(cls, handle: tensor_pb2.TensorProto) -> SeedGenerator:
        """Returns the generator that a constant of a dataset's graph names."""
        return cls(_smallest_shuffle(UNSEEDED, True, tf.io.parse_tensor(handle.SerializeToString(), tf.resource)))

    @classmethod
    def new(cls, seeds: Seeds, *, reshuffles: bool) -> SeedGenerator:
        """Returns one that lives as long as the result does."""
        return cls(_smallest_shuffle(seeds, reshuffles, tf.raw_ops.DummySeedGenerator()))

    @property
    def stage(self) -> tf.data.Dataset:
        return self._stage

    def _state(self) -> IteratorState:
        serialized = iterators.serialize(self._idle)
        assert serialized is not None
        return IteratorState(serialized)

    def read(self) -> int:
        return self._state().number(_COUNT)

    def write(self, count: int) -> None:
        iterators.deserialize(self._idle, self._state().with_number(_COUNT, max(0, count)))

    def fixed_seeds(self) -> Seeds:
        """Returns those of a generator that does not reshuffle, also if TensorFlow has drawn them."""
        state = self._state()
        return state.number("seed"), state.number("seed2")


def _smallest_shuffle(seeds: Seeds, reshuffles: bool, generator: tf.Tensor) -> tf.data.Dataset:
    with tf.device("CPU:0"):
        one = tf.data.Dataset.range(1)
        shuffled = tf.raw_ops.ShuffleDatasetV3(
            input_dataset=tf.data.experimental.to_variant(one),
            buffer_size=1,
            seed=seeds[0],
            seed2=seeds[1],
            seed_generator=generator,
            reshuffle_each_iteration=reshuffles,
            output_types=[tf.int64],
            output_shapes=[()],
        )
    return tf.data.experimental.from_variant(shuffled, one.element_spec)
