"""The pipeline that either Keras makes of arrays: batches of indices, zipped with the arrays, and gathered."""

from __future__ import annotations

import tensorflow as tf


class ArrayPipeline:
    """Skipping a batch of indices costs next to nothing, and skipping a gathered batch costs its copy."""

    def __init__(self, zipped: tf.data.Dataset, later: list[tf.data.Dataset]) -> None:
        self.indices, self._arrays = zipped._inputs()
        self._later = later

    @classmethod
    def of(cls, dataset: tf.data.Dataset) -> ArrayPipeline | None:
        """Returns None for a pipeline of any other form."""
        later: list[tf.data.Dataset] = []
        while type(dataset).__name__ in ("_PrefetchDataset", "_OptionsDataset", "_MapDataset", "_ParallelMapDataset"):
            later.insert(0, dataset)
            dataset = dataset._input_dataset
        if type(dataset).__name__ != "_ZipDataset" or len(dataset._inputs()) != 2:
            return None
        return cls(dataset, later)

    def with_indices(self, indices: tf.data.Dataset) -> tf.data.Dataset:
        dataset = tf.data.Dataset.zip((indices, self._arrays))
        for stage in self._later:
            if "_map_func" in vars(stage):
                dataset = dataset.map(stage._map_func._func, vars(stage).get("_num_parallel_calls"))
            elif "_buffer_size" in vars(stage):
                dataset = dataset.prefetch(int(stage._buffer_size))
            else:
                dataset = dataset.with_options(stage.options())
        return dataset
