"""What the guard adds to a step that XLA compiles, or that spans devices."""

import re
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.numerics import parts
from tf_hooks.core.guard import finite_checks, step_halves
from tf_hooks.core.step import gradients, tracing

optimizers = keras.optimizers
GATED = {
    "loss scale": (parts.half, lambda: optimizers.LossScaleOptimizer(optimizers.Adam(), 2.0**17)),
    "sparse": (parts.embedded, optimizers.Adagrad),
    "accumulation": (None, lambda: optimizers.AdamW(gradient_accumulation_steps=2, global_clipnorm=1.0)),
    "averages": (None, lambda: optimizers.RMSprop(use_ema=True)),
}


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

    @helpers.long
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


class GatedWritesTest(helpers.TestCase):
    """The checks of a large model under XLA, on small ones that are made to count as large."""

    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(step_halves, "LEAST_BYTES", 1))
        self.copying = self.enter_context(
            mock.patch.object(finite_checks, "check_afterwards", side_effect=finite_checks.check_afterwards)
        )

    @parameterized.parameters(helpers.sample(GATED, "loss scale", "sparse", "accumulation"))
    def test_a_skip_leaves_the_bits_of_a_bare_fit_that_never_saw_the_batch(self, name):
        layers, optimizer = GATED[name]
        bare, guarded = (helpers.make_model(layers=layers, optimizer=optimizer, jit_compile=True) for _ in range(2))
        (dirty, clean), guard = parts.spoiled(2, 5), tf_hooks.NumericsGuard("skip")
        self.assertEqual(helpers.fit(guarded, [guard], dirty).history, helpers.fit(bare, [], clean).history)
        self.assert_same_weights(*(helpers.all_values(model) for model in (guarded, bare)))
        self.assertEqual([report.phase for report in guard.reports], ["input"] * 2)
        self.copying.assert_not_called()

    @parameterized.parameters(helpers.sample([1, 4], 4))
    @helpers.long
    def test_a_doubtful_step_runs_again_with_a_copy(self, steps_per_execution):
        def make():
            options = {"jit_compile": True, "steps_per_execution": steps_per_execution, "loss": "mae"}
            return helpers.make_model(layers=lambda: [keras.layers.Dropout(0.1), keras.layers.Dense(1)], **options)

        # The second batch overflows a slot of Adam. The fourth is merely huge.
        x, y = helpers.data()
        x[6:12], x[18:24] = 1e21, 1e10
        guard, guarded, expected = tf_hooks.NumericsGuard("skip"), make(), make()
        with self.logs_about("keeps a copy of the weights") as lines:
            helpers.fit(guarded, [guard], (x, y))
        helpers.fit(expected, [tf_hooks.Hook()], tuple(np.delete(part, range(6, 12), 0) for part in (x, y)))
        self.assertEqual([(report.step, report.phase) for report in guard.reports], [(2, "update")])
        self.assert_same_weights(*(helpers.all_values(model) for model in (guarded, expected)))
        self.assertLen(lines, 1)

    @helpers.long
    def test_the_compiled_step_updates_in_place_with_no_loop_and_no_sort(self):
        stack = [keras.Input((3,), dtype="int32"), keras.layers.Embedding(999, 7), keras.layers.Flatten()]
        model = keras.Sequential([*stack, keras.layers.Dense(333), keras.layers.Dense(1)])
        model.compile(keras.optimizers.SGD(momentum=0.9), "mse", jit_compile=True)
        with mock.patch.object(tracing.Traced, "__call__", autospec=True, side_effect=tracing.Traced.__call__) as call:
            helpers.fit(model, [tf_hooks.NumericsGuard()], (np.ones((6, 3), "int32"), np.ones((6, 1))))
        step, flat = next(one.args for one in call.call_args_list if not tf.is_symbolic_tensor(one.args[1][0]))
        compiled = tf.function(lambda *flat: step.concrete(*flat), jit_compile=True, autograph=False)
        hlo = compiled.experimental_get_compiler_ir(*flat)
        self.assertEqual(re.findall(r" (while|sort)\(", hlo("hlo")), [])
        self.assertEqual(re.findall(r"f32\[999,7\]\S* copy\(", hlo("optimized_hlo").rpartition("ENTRY")[2]), [])
        self.copying.assert_not_called()


class PlacementTest(helpers.TestCase):
    @mock.patch.object(step_halves, "LEAST_BYTES", 1)
    def test_a_good_step_branches_on_one_value_and_has_no_op_on_the_host(self):
        with mock.patch.object(tracing.Traced, "__init__", autospec=True, side_effect=tracing.Traced.__init__) as made:
            helpers.fit(helpers.make_model(tf.distribute.OneDeviceStrategy("CPU:1")), [tf_hooks.NumericsGuard()])
        (checked,) = (one.args[0] for one in made.call_args_list if one.args[1].__name__ == "checked")
        ops = checked.concrete.graph.get_operations()
        branches = [op for op in ops if op.type in ("If", "StatelessIf")]
        self.assertLen(
            {
                op.inputs[0].op.inputs[0].name if op.inputs[0].op.type == "Squeeze" else op.inputs[0].name
                for op in branches
            },
            1,
        )
        self.assertFalse(any("_lower_using_switch_merge" in op.node_def.attr for op in branches))
        self.assertEqual([op.name for op in ops if op.device.endswith("CPU:0")], [])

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
