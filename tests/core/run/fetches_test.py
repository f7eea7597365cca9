import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import Fetch, fit, make_model, shared_model
from tf_hooks import testing


class Tapped(keras.layers.Layer):
    def call(self, inputs):
        tf_hooks.tap("total", tf.reduce_sum(inputs), reduce="sum")
        tf_hooks.tap("average", tf.reduce_mean(inputs))
        tf.cond(tf.reduce_sum(inputs) > 1e9, lambda: tf_hooks.tap("enclosed", inputs + 1), lambda: inputs)
        return tf_hooks.tap("rows", inputs)


def by_hand(model, x, y):
    with tf.GradientTape() as tape:
        weights = [tf.constant(weight) for weight in model.get_weights()]
        tape.watch(weights)
        hidden = tf.tanh(x @ weights[0] + weights[1])
        predictions = hidden @ weights[2] + weights[3]
        loss = tf.reduce_mean((predictions - y) ** 2)
    return hidden, predictions, loss, tape.gradient(loss, weights)


class FetchesTest(helpers.TestCase):
    @parameterized.named_parameters(testing.combinations(steps_per_execution=[1, 4]))
    def test_every_kind(self, strategy, steps_per_execution):
        model, (x, y) = shared_model(strategy, steps_per_execution), helpers.data(1)
        hidden, predictions, loss, gradients = by_hand(model, x, y)
        expected = {
            "global_step": 1,
            "loss:0": loss,
            "learning_rate": 0.01,
            "gradient_norm": tf.linalg.global_norm(gradients),
            "mae": np.abs(predictions - y).mean(),
            "features": x,
            "labels": y,
            "predictions": predictions,
            "hidden": hidden,
            "gradients/hidden/kernel": gradients[0],
        }
        hook = Fetch(
            {"named": {name: name for name in expected}, "objects": (model.layers[0], model.weights[0], "out/bias")}
        )
        fit(model, [hook], (x, y))
        for name, value in expected.items():
            self.assertIsInstance(hook.seen[1]["named"][name], (np.ndarray, np.generic))
            np.testing.assert_allclose(hook.seen[1]["named"][name], value, atol=1e-5, err_msg=name)
        for found, value in zip(hook.seen[1]["objects"], (hidden, model.weights[0], model.weights[3]), strict=True):
            np.testing.assert_allclose(found, value, atol=1e-6)

    def test_the_loss_of_uneven_shares_is_the_whole_batchs(self):
        model, (x, y) = shared_model("mirrored"), helpers.data(2)
        before = Fetch(["loss", "predictions"])
        fit(model, [before], (x[:10], y[:10]))
        self.assertAlmostEqual(before.seen[2][0], np.mean((before.seen[2][1] - y[6:10]) ** 2), places=5)

    def test_accumulation_gives_the_mean_of_the_micro_batches_unscaled(self):
        def optimizer():
            return keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD(gradient_accumulation_steps=2))

        model, (x, y) = make_model(optimizer=optimizer), helpers.data(2)
        hidden, _, loss, gradients = by_hand(model, x, y)
        hook = Fetch(["loss", "gradients/out/kernel", "hidden"])
        fit(model, [hook], (x, y))
        for found, value in zip(hook.seen[1], (loss, gradients[2], hidden), strict=True):
            np.testing.assert_allclose(found, value, atol=1e-5)

    @parameterized.parameters("default", "mirrored")
    def test_taps(self, strategy):
        model, (x, y) = make_model(strategy, layers=lambda: [Tapped(), keras.layers.Dense(1)]), helpers.data(1)
        hook = Fetch(["total", "average", "rows", "dense/bias"])
        fit(model, [hook], (x, y))
        for found, value in zip(hook.seen[1], (x.sum(), x.mean(), x, model.weights[1]), strict=True):
            np.testing.assert_allclose(found, value, atol=1e-5)
        with self.assertRaisesRegex(ValueError, "inside a loop or a branch"):
            fit(model, [Fetch("enclosed")])

    def test_a_tap_that_nobody_asks_for_is_not_computed(self):
        class Explosive(keras.layers.Layer):
            def call(self, inputs):
                tf_hooks.tap("bomb", tf.gather(inputs, 99 + tf.cast(inputs[0, 0], tf.int32)))
                return inputs

        for steps in (1, 4):
            model = make_model(layers=lambda: [Explosive(), keras.layers.Dense(1)], steps_per_execution=steps)
            fit(model, [Fetch("dense", every_n_steps=5), tf_hooks.NanTensorHook()])
            with self.assertRaises(tf.errors.InvalidArgumentError):
                fit(model, [Fetch("bomb")])

    @parameterized.parameters("default", "mirrored")
    def test_sparse_gradients_stay_sparse(self, strategy):
        def layers():
            return [keras.layers.Embedding(50, 1, name="table"), keras.layers.GlobalAveragePooling1D()]

        x, hook = np.arange(24, dtype="float32").reshape(6, 4), Fetch("gradients/table/embeddings")
        fit(make_model(strategy, layers=layers), [hook], (x, np.ones((6, 1), "float32")))
        self.assertEqual(sorted(hook.seen[1].indices), list(range(24)))
        self.assertEqual(hook.seen[1].values.shape, (24, 1))

    @parameterized.parameters(False, True)
    def test_an_unknown_name_costs_no_step_and_offers_the_nearest(self, eager):
        model = make_model(run_eagerly=eager)
        before = model.get_weights()
        with self.assertRaisesRegex(ValueError, "'hiden'.*Did you mean 'hidden'"):
            fit(model, [Fetch("hiden")])
        self.assertEqual(tf_hooks.global_step(model), 0)
        self.assert_same_weights(model, before)

    def test_a_gans_tapped_loss(self):
        hook = Fetch(["loss", "forger_loss"], every_n_steps=2)
        fit(helpers.gan(), [hook])
        self.assertEqual([loss for loss, _ in hook.seen.values()], [loss for _, loss in hook.seen.values()])
        self.assertLen(hook.seen, 4)

    def test_running_again_changes_nothing(self):
        bare, model, found = make_model(rich=True), make_model(rich=True), []
        fit(bare)
        fit(model, [helpers.At(3, lambda context: found.append(context.session.run("norm")))])
        self.assertEqual(found[0].shape, (6, 5))
        self.assert_same_weights(model, bare)

    def test_dict_ragged_and_missing_inputs(self):
        class Mixed(keras.Model):
            def __init__(self):
                super().__init__()
                self.out = keras.layers.Dense(1)

            def call(self, inputs):
                return self.out(tf.reduce_sum(inputs["ragged"], axis=1)[:, None] + inputs["dense"])

        x, y = helpers.data()
        ragged = tf.RaggedTensor.from_tensor(x, lengths=np.arange(48) % 4 + 1)
        features = {"dense": x, "ragged": ragged, **({} if helpers.OLD_KERAS else {"none": None})}
        source = tf.data.Dataset.from_tensor_slices((features, y)).batch(6)
        model, hook = Mixed(), Fetch("features", every_n_steps=7)
        model.compile("sgd", "mse", steps_per_execution=4)
        fit(model, [hook], source)
        self.assertEqual(hook.seen[7]["ragged"].to_list(), ragged[36:42].to_list())
        self.assertEqual(tf_hooks.global_step(model), 8)


if __name__ == "__main__":
    absltest.main()
