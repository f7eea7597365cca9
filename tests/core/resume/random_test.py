"""`tf.random` ops in the step draw what a bare `fit` draws, whatever is fetched, and keep their place."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.core.resume import parts


def in_a_loop():
    return tf.map_fn(lambda _: tf.random.normal(()), tf.zeros(4), parallel_iterations=1) + tf.random.uniform((4,))


def in_a_function():
    draw = tf.function(lambda: tf.random.normal((4,)))
    return lambda: draw() + 2 * draw()


#: Each returns a function that draws four numbers.
DRAWS = {
    "several": lambda: (
        lambda: (
            tf.random.normal((4,))
            + tf.random.uniform((4,), seed=7)
            + tf.random.truncated_normal((4,))
            + tf.cast(tf.random.uniform((4,), 0, 9, tf.int32), tf.float32)
            + tf.nn.dropout(tf.ones(4), 0.5)
        )
    ),
    "shuffle_and_gamma": lambda: lambda: tf.random.shuffle(tf.range(4.0)) + tf.random.gamma((4,), 2.0),
    "in_a_loop": lambda: in_a_loop,
    "in_a_function": in_a_function,
}
#: TensorFlow has no stateless op that draws the same numbers as these.
OTHER_BITS = {
    "categorical_and_poisson": lambda: (
        lambda: tf.cast(tf.random.categorical(tf.zeros((1, 9)), 4)[0], tf.float32) + tf.random.poisson((4,), 3.0)
    )
}


def noisy_model(name, package=keras, strategy="default", **options):
    draw = {**DRAWS, **OTHER_BITS}[name]()

    class Noise(package.layers.Layer):
        def call(self, rows, training=False):
            return rows + 0.1 * draw() if training else rows

    package.utils.set_random_seed(0)
    with tf_hooks.testing.get_strategy(strategy).scope():
        model = package.Sequential([package.Input((4,)), Noise(), package.layers.Dense(1)])
        model.compile(package.optimizers.SGD(0.05), "mse", jit_compile=False, **options)
    return model


class RandomOpsTest(parts.TestCase):
    def weights_after(self, model, hooks, rows=48):
        helpers.fit(model, hooks, tuple(part[:rows] for part in helpers.data()), epochs=2)
        return model.get_weights()

    def observers(self):
        return [
            helpers.Fetch(["loss", "gradient_norm"], every_n_steps=3),
            helpers.Fetch("outputs/*", every_n_steps=5),
            tf_hooks.NumericsGuard("skip"),
        ]

    @parameterized.parameters(
        *((name, "keras", "default", 48) for name in DRAWS),
        ("several", "tf_keras", "default", 45),
        *helpers.sample([("several", "keras", "mirrored", 48), ("several", "keras", "default", 45)]),
        *helpers.sample([(name, "tf_keras", "default", 48) for name in DRAWS]),
    )
    @helpers.one_case_if_quick
    def test_a_bare_fits_draws_through_fetches_and_a_resume(self, name, package, strategy, rows):
        package = keras if package == "keras" else helpers.tf_keras()
        expected = self.weights_after(noisy_model(name, package, strategy), [], rows)
        with self.warnings_about("tf.random") as said:
            for pause in ([parts.Pause(11)], []):
                hooks = [*self.observers(), parts.Saver(self.folder, 600), *pause]
                found = self.weights_after(noisy_model(name, package, strategy), hooks, rows)
        self.assert_same_weights(found, expected)
        self.assertEqual(said, [])

    def test_the_ops_with_other_bits_resume_exactly(self):
        (name,) = OTHER_BITS
        expected = self.weights_after(noisy_model(name), [tf_hooks.Hook(every_n_steps=99)])
        for pause in ([parts.Pause(11)], []):
            found = self.weights_after(noisy_model(name), [parts.Saver(self.folder, 600), *pause])
        self.assert_same_weights(found, expected)

    @parameterized.parameters("on_epoch_begin", "on_epoch_end")
    @helpers.one_case_if_quick
    def test_setting_the_seed_starts_the_draws_again_as_it_does_without_hooks(self, method):
        reseeding = keras.callbacks.LambdaCallback(**{method: lambda *_: tf.random.set_seed(5)})
        # A bare fit traces its step after the first on_epoch_begin, and so with that seed.
        others = [parts.Saver(self.dir / "calm", 600)] if method == "on_epoch_begin" else []
        expected = self.weights_after(noisy_model("several"), [reseeding, *others])
        for pause in ([parts.Pause(8)], [parts.Pause(11)], []):
            found = self.weights_after(noisy_model("several"), [reseeding, parts.Saver(self.folder, 600), *pause])
        self.assert_same_weights(found, expected)

    def test_a_loop_draws_what_its_step_does_as_a_tf_function(self):
        def make():
            tf.random.set_seed(0)
            total = tf.Variable(tf.zeros(2))

            def step(batch):
                return tf.reduce_sum(total.assign(total / 2 + batch * tf.random.normal((2,))))

            return total, step

        batches = tf.data.Dataset.range(1, 9, output_type=tf.float32)
        expected, step = make()
        for _ in map(tf.function(step), batches):
            pass
        for pause in ([parts.Pause(5)], []):
            total, step = make()
            hooks = [parts.Saver(self.folder, 600), helpers.Fetch("loss", every_n_steps=2), *pause]
            with tf_hooks.MonitoredSession(step, batches, state={"total": total}, hooks=hooks) as loop:
                while not loop.should_stop():
                    loop.run()
        np.testing.assert_array_equal(total, expected)


if __name__ == "__main__":
    absltest.main()
