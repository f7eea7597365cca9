"""The position in inputs that are too long to replay. `replay_secs=0` makes a short one so."""

import itertools

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.checkpoints.parts import records, write_shards
from tests.helpers import Fetch, fit, shared_model

Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook


class PositionTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        write_shards(self.dir)
        # Making a model sets this too, and a shuffle goes by it.
        keras.utils.set_random_seed(0)

    def labels(self, last_step, data, model=("default", 1), **saver):
        """Returns those of every tenth step of one start."""
        hooks = [fetch := Fetch("labels", every_n_steps=10), helpers.Pause(last_step)]
        if saver.pop("saves", True):
            hooks.append(Saver(self.dir / "run", 600, **{"replay_secs": 0, **saver}))
        fit(shared_model(*model), hooks, data, steps_per_epoch=25, epochs=99)
        return [batch.ravel().tolist() for batch in fetch.seen.values()]

    @parameterized.parameters(
        (("default", 1), tf.ones), (("mirrored", 4), tf.ones), (("default", 1), tf.random.uniform)
    )
    @helpers.one_case_if_quick
    def test_the_right_records_come_without_a_replay(self, model, features):
        with self.warnings_about("position in the data is lost") as found:
            parts = [self.labels(last_step, records(self.dir, features), model) for last_step in (33, 50, 80)]
        self.assertEqual([*itertools.chain(*parts)], self.labels(80, records(self.dir), model, saves=False))
        self.assertEqual(found, [])

    def test_symbolic_checkpoints_do_not_keep_a_strategys_iterator_from_being_saved(self):
        options = tf.data.Options()
        options.experimental_symbolic_checkpoint = True
        with self.warnings_about("position in the data is lost") as found:
            for last_step in (33, 40):
                self.labels(last_step, records(self.dir).with_options(options), ("mirrored", 4))
        self.assertEqual(found, [])

    def test_a_pipeline_with_another_order_begins_again_and_says_so(self):
        self.labels(200, records(self.dir))
        with self.assertWarnsRegex(UserWarning, "does not come in the order that it had"):
            (found,) = self.labels(210, records(self.dir, buffer=20), replay_secs=60)
        self.assertLess(max(found), 400)

    def test_a_function_skips_ahead(self):
        asked = []

        def skip_ahead(step):
            asked.append(step)
            return records(self.dir).skip(step)

        parts = [self.labels(last_step, records(self.dir), data_position=skip_ahead) for last_step in (33, 50, 80)]
        self.assertEqual(
            ([*itertools.chain(*parts)], asked), (self.labels(80, records(self.dir), saves=False), [33, 50])
        )

    def test_a_function_gets_past_the_batches_that_the_guard_has_refused(self):
        data = tf.data.Dataset.from_tensor_slices(helpers.overflowing(helpers.data(), 7)).batch(6).repeat()

        def train(folder, last_step):
            hooks = [tf_hooks.NumericsGuard("skip", report_dir=folder), Stop(last_step=last_step)]
            saver = Saver(folder, 600, data_position=data.skip)
            fit(model := shared_model(), [*hooks, saver], data, steps_per_epoch=100)
            return model.get_weights()

        whole = train(self.dir / "whole", 7)
        np.testing.assert_equal([train(self.dir, last_step) for last_step in (3, 5, 7)][-1], whole)

    def test_a_replay_that_takes_longer_than_replay_secs_begins_the_data_again_and_says_so(self):
        self.labels(200, records(self.dir), data_position="replay")
        with self.assertWarnsRegex(UserWarning, "replay_secs=0, so the position in the data is lost"):
            (found,) = self.labels(210, records(self.dir), data_position="replay")
        self.assertLess(max(found), 400)

    def test_unseeded_arrays_finish_their_epoch_with_the_rows_that_were_left(self):
        seen = []
        for seed, last_step in ((1, 3), (2, 8)):
            model, fetch = shared_model(), Fetch("labels")
            keras.utils.set_random_seed(seed)
            with self.warnings_about(""):
                fit(model, [Saver(self.dir, 600), fetch, Stop(last_step=last_step)], shuffle=True)
            seen += fetch.seen.values()
        self.assertCountEqual(np.concatenate(seen).ravel(), helpers.data()[1].ravel())

    def test_a_stale_lock_of_a_cache_is_named(self):
        lock = self.dir / "cache_0.lockfile"
        lock.write_text("Created at: 1")
        with self.assertRaisesRegex(tf.errors.AlreadyExistsError, f"locked by {lock}.*remove the file"):
            fit(shared_model(), [Saver(self.dir / "run", 600)], helpers.dataset().cache(str(self.dir / "cache")))


if __name__ == "__main__":
    absltest.main()
