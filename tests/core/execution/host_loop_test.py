"""Stretches that Python drives, as it does for a step on an accelerator."""

from unittest import mock

import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model
from tests.numerics.parts import spoiled
from tf_hooks.core.execution.host_loop import HostLoop
from tf_hooks.core.state.training_state import TrainingState


class HostLoopTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(TrainingState, "is_on_an_accelerator", True))
        # A mock would keep each iterator until some later collection, which tf.data can then hold up for a minute.
        self.counts, call = [], HostLoop.__call__

        def counting(loop, iterator, count, **options):
            self.counts.append(count)
            return call(loop, iterator, count, **options)

        self.enter_context(mock.patch.object(HostLoop, "__call__", counting))

    def tearDown(self):
        self.assertNotEmpty(self.counts)
        super().tearDown()

    @parameterized.parameters(helpers.sample(["default", "one_device", "mirrored"], "mirrored"))
    def test_it_skips_and_stops_where_single_steps_do(self, strategy):
        dirty, clean = spoiled(2)
        looped, single = make_model(strategy, steps_per_execution=4), make_model(strategy)
        fit(looped, [tf_hooks.NumericsGuard("skip"), tf_hooks.StopAtStepHook(last_step=10)], dirty, epochs=2)
        fit(single, [tf_hooks.StopAtStepHook(last_step=10)], clean, epochs=2)
        self.assert_same_weights(looped, single)

    def test_it_ends_at_a_short_last_batch_of_data_of_unknown_length(self):
        data = helpers.dataset().unbatch().take(45).batch(helpers.BATCH).filter(lambda *_: True)
        bare, hooked = make_model(), make_model()
        with helpers.early_stretches():
            self.assertEqual(
                fit(hooked, [tf_hooks.Hook()], data, epochs=2).history, fit(bare, [], data, epochs=2).history
            )
        self.assert_same_weights(hooked, bare)

    def test_an_error_of_the_input_saves_the_whole_steps(self):
        def fail():
            raise OSError("planted")

        data, saver = helpers.calling_at(6, fail, helpers.dataset()), tf_hooks.CheckpointSaverHook(self.dir, 600)
        self.assertRaises(tf.errors.OpError, fit, make_model(steps_per_execution=4), [saver], data)
        self.assertEqual(tf_hooks.latest_step(self.dir), 6)

    def test_it_reads_nothing_back_from_a_step(self):
        model, kind = make_model(steps_per_execution=4), type(tf.constant(0))
        counts = []
        for batches in (4, 4, 40):
            with mock.patch.object(kind, "_numpy", autospec=True, side_effect=kind._numpy) as reads:
                fit(model, [tf_hooks.Hook()], helpers.dataset(1).repeat(batches))
            counts.append(reads.call_count)
        self.assertEqual(counts[2], counts[1])


if __name__ == "__main__":
    absltest.main()
