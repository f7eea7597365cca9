"""Each row reaches one worker once, also when their number changes."""

import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.core.resume import parts
from tests.core.resume.counting import BATCH, DATA, FILES, ROWS, SHARED, count_rows
from tf_hooks import testing


def start(folder, kinds, pause):
    strategy, results = tf_hooks.make_strategy(), {}
    tf.random.set_seed(None)
    for kind in kinds:
        try:
            results[kind] = count_rows(strategy, folder, kind, *[parts.Pause(pause)] * bool(pause), epochs=2)
        except ValueError as error:
            results[kind] = str(error)
    return results


class WorkersTest(parts.TestCase):
    def setUp(self):
        super().setUp()
        parts.write_shards(self.dir, shards=FILES, rows=ROWS // FILES)

    def on(self, workers, kinds, pause=None):
        if workers == 1:
            return start(str(self.dir), kinds, pause)
        tasks = testing.run_cluster(start, [str(self.dir), kinds, pause], workers=workers, timeout_secs=400)
        return tasks["chief-0"].value

    def assert_each_row_twice(self, results):
        for kind, (counts, in_the_table) in results.items():
            with self.subTest(kind):
                self.assertEqual((list(map(tuple, counts)), in_the_table), ([(2.0, ROWS)], ROWS))

    @helpers.long
    def test_two_workers_with_no_seed_and_then_one(self):
        first = self.on(2, list(DATA), pause=ROWS // BATCH + 7)
        for kind in ("x[rank::2]", "files[rank::2]", "shard(2, rank)"):
            self.assertRegex(first[kind], "^Training would not use each row once.*distribute_datasets_from_function")
        self.assertRegex(first["shuffled and then sharded"], "another order when it calls shard")
        second = self.on(1, [*SHARED, "by function"])
        self.assertRegex(second.pop("by function"), 'Your own code divides the data.*data_position="restart"')
        self.assert_each_row_twice(second)

    @helpers.long
    def test_one_worker_then_three_then_two(self):
        self.on(1, SHARED, pause=5)
        self.on(3, SHARED, pause=11)
        self.on(2, SHARED, pause=ROWS // BATCH + 7)
        self.assert_each_row_twice(self.on(1, SHARED))


if __name__ == "__main__":
    absltest.main()
