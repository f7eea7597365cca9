"""Stretches of the run's own choosing."""

import keras
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import Fetch, fit, make_model


def ending_on_a_short_batch():
    return tuple(part[:-2] for part in helpers.data(12))


class PacingTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.lengths = self.enter_context(helpers.early_stretches())

    @parameterized.parameters(helpers.sample(["default", "mirrored", "xla"], "default"))
    def test_they_change_no_bit_and_miss_no_deadline(self, how):
        def run(*hooks):
            model = make_model(how.replace("xla", "default"), rich=True, jit_compile=how == "xla")
            return model, fit(model, hooks, ending_on_a_short_batch(), epochs=3).history

        (bare, history), fetch = run(), Fetch("loss", every_n_steps=10)
        model, found = run(fetch, tf_hooks.NumericsGuard(), tf_hooks.CheckpointSaverHook(self.dir, save_steps=17))
        self.assert_same_weights(model, bare)
        self.assertEqual((found, list(fetch.seen), helpers.kept(self.dir)), (history, [10, 20, 30], [0, 17, 34, 36]))
        self.assertGreater(max(self.lengths), 3)

    def test_whoever_needs_each_batch_gets_it(self):
        class Counting(tf_hooks.Hook):
            def next_step(self, step):
                seen.append(step)

        seen = []
        fit(helpers.shared_model(), [Counting()])
        self.assertContainsSubset(range(8), seen)
        seen = []
        callback = keras.callbacks.LambdaCallback(on_train_batch_end=lambda batch, logs: seen.append(batch))
        fit(helpers.shared_model(), [tf_hooks.Hook(), callback])
        self.assertEqual((seen, self.lengths), (list(range(8)), []))

    def test_a_step_with_a_random_op_whose_place_cannot_be_kept_keeps_to_one_function(self):
        def layers():
            def noisy(x):
                return x + tf.cast(tf.random.uniform_candidate_sampler([[0]], 1, 4, False, 9)[0], x.dtype)

            return [keras.layers.Lambda(noisy), keras.layers.Dense(1)]

        fit(make_model(layers=layers), [tf_hooks.Hook()])
        self.assertEmpty(self.lengths)


if __name__ == "__main__":
    absltest.main()
