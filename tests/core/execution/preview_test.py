"""Looking inside a step changes no bit of it, and shows what it computed."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import Fetch, fit, make_model
from tf_hooks import testing


def fusable():
    """TensorFlow folds the two scales into one, unless the tensor between them is needed."""
    scales = [keras.layers.Rescaling(1 / 3), keras.layers.Rescaling(1 / 7)]
    return [*scales, keras.layers.Dense(16), keras.layers.Activation("gelu"), keras.layers.Dense(1)]


def writing():
    """Layers that write variables on the way to their outputs, and a loop."""
    return [
        keras.layers.SpectralNormalization(keras.layers.Dense(6)),
        keras.layers.Dropout(0.3),
        keras.layers.Reshape((2, 3)),
        keras.layers.SimpleRNN(3, dropout=0.3),
        keras.layers.Dense(1),
    ]


class PreviewTest(helpers.TestCase):
    @parameterized.named_parameters(
        *({**case, "layers": fusable} for case in testing.combinations()),
        {"testcase_name": "xla", "layers": fusable, "jit_compile": True},
        {"testcase_name": "writing", "layers": writing},
    )
    @helpers.one_case_if_quick
    def test_pills_and_dumps_of_everything_change_no_bit(self, **arguments):
        bare = make_model(**arguments)
        fit(bare)
        hooks = [Fetch("outputs/*"), tf_hooks.DumpingDebugHook(self.dir, every_n_steps=3)]
        if not bare.jit_compile:
            hooks.append(tf_hooks.HealthPillHook(self.dir / "pills", every_n_steps=2))
        hooked = make_model(**arguments)
        fit(hooked, hooks)
        self.assert_same_weights(hooked, bare)
        self.assertEqual((len(hooks[0].seen), list(tf_hooks.DebugDumpDir(self.dir).steps)), (8, [3, 6]))

    @parameterized.named_parameters(
        ("seed_state", lambda: keras.layers.Dropout(0.5)),
        ("stateful_op", lambda: keras.layers.Lambda(lambda x: tf.nn.dropout(x, 0.5), output_shape=(4,))),
    )
    def test_an_output_has_the_random_draws_of_its_step(self, noise):
        model = make_model(layers=lambda: [noise(), keras.layers.Dense(1, name="out")])
        hook = Fetch(["out", "labels", "loss"], every_n_steps=2)
        fit(model, [hook])
        self.assertLen(hook.seen, 4)
        for output, labels, loss in hook.seen.values():
            self.assertAlmostEqual(np.mean((output - labels) ** 2), loss, places=5)

    def test_a_side_effect_happens_once_a_step_even_inside_a_function(self):
        calls = []

        @tf.function(autograph=False)
        def counted(x):
            return tf.ensure_shape(tf.numpy_function(lambda v: calls.append(1) or v, [x], x.dtype), x.shape)

        model = make_model(layers=lambda: [keras.layers.Lambda(counted, (4,)), keras.layers.Dense(1, name="out")])
        fit(model, [Fetch("out")])
        self.assertLen(calls, 8)

    def test_an_output_after_an_update_does_not_apply_it_twice(self):
        bare, hooked, hook = helpers.gan(), helpers.gan(), Fetch(["forger", "loss"])
        fit(bare)
        # Only the dump reaches what follows an update: a layer's output is that of its first call.
        fit(hooked, [hook, tf_hooks.DumpingDebugHook(self.dir, every_n_steps=4)])
        self.assertLen(hook.seen, 8)
        self.assert_same_weights(hooked, bare)

    def test_taps_that_are_ragged_sparse_or_constant(self):
        constant = tf.ragged.constant([[1], [2, 3]])

        def taps(x):
            ragged, sparse = tf.RaggedTensor.from_tensor(x), tf.sparse.from_dense(x)
            tf_hooks.tap("all", {"ragged": ragged, "sparse": sparse, "constant": constant, "number": 7})
            return x

        hook = Fetch("all", every_n_steps=8)
        fit(make_model(layers=lambda: [keras.layers.Lambda(taps, (4,)), keras.layers.Dense(1)]), [hook])
        found, rows = hook.seen[8], helpers.data()[0][-6:]
        np.testing.assert_array_equal([found["ragged"].to_tensor(), tf.sparse.to_dense(found["sparse"])], [rows] * 2)
        self.assertEqual((found["constant"].to_list(), found["number"]), ([[1], [2, 3]], 7))

    def test_a_layer_that_returns_its_input(self):
        layer = keras.layers.Lambda(lambda x: x)
        hook = Fetch(layer)
        fit(make_model(layers=lambda: [layer, keras.layers.Dense(1)]), [hook])
        np.testing.assert_array_equal(np.concatenate(list(hook.seen.values())), helpers.data()[0])


if __name__ == "__main__":
    absltest.main()
