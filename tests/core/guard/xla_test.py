"""What the guard adds to a step that XLA compiles, or that spans devices."""

import re
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tf_hooks.core.guard import finite_checks
from tf_hooks.core.step import gradients


class SparseNormTest(helpers.TestCase):
    @parameterized.parameters(([3, 1, 3, 3, 0],), ([4, 4, 4, 4, 4],), ([0, 1, 2, 3, 4],))
    def test_it_is_that_of_the_dense_gradient_with_no_loop_and_no_sort(self, rows):
        slices = np.random.default_rng(0).normal(size=(5, 2)).astype("float32")

        @tf.function(jit_compile=True)
        def norm(slices, rows):
            return gradients.half_squared_norm_for_xla(tf.IndexedSlices(slices, rows), (5, 2))

        dense = tf.math.unsorted_segment_sum(slices, rows, 5)
        np.testing.assert_allclose(norm(slices, tf.constant(rows)), tf.nn.l2_loss(dense), rtol=1e-6)
        hlo = norm.experimental_get_compiler_ir(slices, tf.constant(rows))("hlo")
        self.assertEqual(re.findall(r" (while|sort)\(", hlo), [])

    def test_the_guard_uses_it_under_xla(self):
        layers = lambda: [keras.layers.Embedding(9, 2), keras.layers.Flatten(), keras.layers.Dense(1)]  # noqa: E731
        x, y = helpers.data(2)
        data, norms = (np.abs(x).round(), y), []
        for jit_compile in (False, True):
            note = helpers.At(2, lambda context: norms.append(context.session.recent_steps[-1].gradient_norm))
            with mock.patch.object(tf, "unique", side_effect=tf.unique) as unique:
                helpers.fit(
                    helpers.make_model(layers=layers, jit_compile=jit_compile), [tf_hooks.NumericsGuard(), note], data
                )
            self.assertEqual(unique.called, not jit_compile)
        np.testing.assert_allclose(*norms, rtol=1e-5)


class PlacementTest(helpers.TestCase):
    def test_each_check_runs_where_its_tensor_is(self):
        @tf.function
        def check():
            with tf.device("CPU:1"):
                table = tf.identity(tf.ones(3))
            return finite_checks.size_of_each([table])

        (op,) = (op for op in check.get_concrete_function().graph.get_operations() if op.type == "L2Loss")
        self.assertEndsWith(op.device, "CPU:1")


if __name__ == "__main__":
    absltest.main()
