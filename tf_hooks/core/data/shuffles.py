"""Makes the order of a dataset something that can be saved, set, and shared between workers."""

from __future__ import annotations

import secrets

import numpy as np
import tensorflow as tf

from tf_hooks.core.data.data_identity import DataIdentity
from tf_hooks.core.data.position import CacheFilling
from tf_hooks.core.tf_internals.dataset_graphs import DatasetGraph, Shuffle
from tf_hooks.core.tf_internals.pipelines import Pipeline
from tf_hooks.core.tf_internals.seed_generators import UNSEEDED, SeedGenerator, Seeds

#: Looking into a dataset's graph copies what it holds in memory, and so does giving it other seeds.
MOST_BYTES = 2**29


class Shuffles:
    """The shuffles of one dataset. They outlast a run, as their generators do.

    Attributes:
        seeds: Those in use, for each shuffle. None where the dataset is too large to look into.
        generators: Those in use.
        cached: For each generator, whether a cache in memory keeps what comes of it.
        copy: The dataset to read in place of the user's, if other seeds or another order of rows are in use.
    """

    def __init__(self, pipeline: Pipeline) -> None:
        self.copy: tf.data.Dataset | None = None
        self.seeds: list[Seeds] | None = []
        self._shuffles: list[Shuffle] = []
        self._row_order: np.ndarray | None = None
        self._is_deterministic = pipeline.is_deterministic
        self._can_be_copied = pipeline.dataset is not None and pipeline.bytes_in_memory <= MOST_BYTES
        self.generators: list[SeedGenerator] = []
        self.cached: list[bool] = []
        #: These last from one run on the dataset to the next.
        self.filling = CacheFilling()
        self.rows_ordered_as: DataIdentity | None = None
        graph = DatasetGraph.of(pipeline.dataset) if self._can_be_copied and pipeline.may_shuffle else None
        if graph is not None:
            self._take_in_graph(graph)
        elif pipeline.may_shuffle:
            self._take_in_stages(pipeline)
        self._own_seeds = self.seeds

    @classmethod
    def of(cls, pipeline: Pipeline) -> Shuffles:
        if pipeline.dataset is None:
            return cls(pipeline)
        notes = vars(pipeline.dataset)
        if "_tf_hooks_shuffles" not in notes:
            notes["_tf_hooks_shuffles"] = cls(pipeline)
        shuffles: Shuffles = notes["_tf_hooks_shuffles"]
        return shuffles

    def _take_in_graph(self, graph: DatasetGraph) -> None:
        if graph.hides_generators:
            self.copy, self.generators = graph.copy([shuffle.seeds for shuffle in graph.shuffles])
        else:
            self.generators = graph.generators()
        with_generators = [shuffle for shuffle in graph.shuffles if shuffle.has_generator]
        self.cached = [shuffle.is_cached for shuffle in with_generators]
        for shuffle, generator in zip(with_generators, self.generators, strict=True):
            # Such a shuffle may have split the data, so the order that it has is the one to keep.
            if shuffle.seeds == UNSEEDED and not shuffle.reshuffles:
                shuffle.seeds = generator.fixed_seeds()
        self.seeds = [shuffle.seeds for shuffle in graph.shuffles]
        # Without their nodes, which would keep the whole graph in memory.
        self._shuffles = [Shuffle(one.seeds, one.is_in_a_function) for one in graph.shuffles]

    def _take_in_stages(self, pipeline: Pipeline) -> None:
        stages, cached = pipeline.shuffle_stages, set(map(id, pipeline.cached_stages))
        self.generators = [SeedGenerator(stage) for stage, _ in stages]
        self.cached = [id(stage) in cached for stage, _ in stages]
        self.seeds, self._can_be_copied = None, False
        self._is_deterministic &= all(is_seeded for _, is_seeded in stages)

    @property
    def is_repeatable(self) -> bool:
        """Whether the same `seeds` and counts give the same order in any process."""
        return self._is_deterministic and UNSEEDED not in (self.seeds or ())

    def completed(self, earlier: list[Seeds] | None = None, *, in_functions: bool = False) -> list[Seeds] | None:
        """Returns seeds for all the shuffles: the script's, else those of an earlier run, else new ones.

        Args:
            earlier: Those of a checkpoint.
            in_functions: Also for those in a function. With a seed, they give the same order in each pass.
        """
        if self._own_seeds is None or self.seeds is None:
            return None
        earlier = earlier if self.fits(earlier) else None
        seeds = []
        for shuffle, own, used in zip(self._shuffles, self._own_seeds, earlier or self.seeds, strict=True):
            # TensorFlow's own draws have 64 bits, and a script's seeds 31.
            is_the_scripts = own != UNSEEDED and max(map(abs, own)) < 2**31
            if is_the_scripts:
                used = own
            elif used == UNSEEDED and (in_functions or not shuffle.is_in_a_function):
                used = secrets.randbits(62) | 2**32, secrets.randbits(62)
            seeds.append(used)
        return seeds

    def fits(self, seeds: list[Seeds] | None) -> bool:
        return seeds is not None and self.seeds is not None and len(seeds) == len(self.seeds)

    def use(
        self,
        dataset: tf.data.Dataset | None,
        seeds: list[Seeds] | None = None,
        row_order: np.ndarray | None = None,
        *,
        deterministic: bool = False,
    ) -> bool:
        """Makes a copy of the user's `dataset` if one is needed, and keeps the counts. Returns whether it could."""
        seeds = seeds if self.fits(seeds) else self.seeds
        if seeds == self.seeds and row_order is None and (self._is_deterministic or not deterministic):
            return True
        graph = DatasetGraph.of(dataset) if self._can_be_copied else None
        row_order = self._row_order if row_order is None else row_order
        if graph is None or seeds is None or (row_order is not None and not graph.reorder_rows(row_order)):
            return False
        self._is_deterministic |= deterministic
        if self._is_deterministic:
            graph.make_deterministic()
        counts = self.read_counts()
        self.copy, self.generators = graph.copy(seeds)
        self.seeds, self._row_order = seeds, row_order
        self.write_counts(counts)
        return True

    def graph(self, dataset: tf.data.Dataset) -> DatasetGraph | None:
        """Returns that of the dataset in use."""
        return DatasetGraph.of(dataset if self.copy is None else self.copy) if self._can_be_copied else None

    def read_counts(self) -> list[int]:
        return [generator.read() for generator in self.generators]

    def write_counts(self, counts: list[int]) -> None:
        write_counts(self.generators, counts)


def write_counts(generators: list[SeedGenerator], counts: list[int]) -> None:
    """Counts that are of another pipeline are passed over."""
    if len(counts) == len(generators):
        for generator, count in zip(generators, counts, strict=True):
            generator.write(count)
