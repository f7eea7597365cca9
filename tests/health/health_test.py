import json

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import given, settings, strategies as st
from hypothesis.extra import numpy as arrays

import tf_hooks
from tests import helpers
from tf_hooks.health import pills
from tf_hooks.health.pill_hook import read_pills


class Writer(list):
    write_event = list.append


def pill_event(numbers, **value):
    event = tf.compat.v1.Event(wall_time=42)
    event.summary.value.add(
        node_name="Add:0:DebugNumericSummary", tensor=tf.make_tensor_proto(numbers, tf.float64), **value
    )
    return event


class PillTest(helpers.TestCase):
    def assert_agrees(self, value):
        expected = tf.raw_ops.DebugNumericSummary(input=value, tensor_name="x:0").numpy()
        np.testing.assert_allclose(tf_hooks.health_pill(value).to_array(), expected, rtol=1e-9, atol=1e-9)

    @settings(derandomize=True, database=None, deadline=None, max_examples=60)
    @given(arrays.arrays("float32", arrays.array_shapes(min_dims=0, min_side=0), elements=st.floats(width=16)))
    def test_agrees_with_tensorflows_op(self, value):
        self.assert_agrees(value)

    @parameterized.parameters(
        (np.full(3, np.nan, "float32"),),
        (np.int32([-1, 0, 2**30]),),
        (np.array([True, False]),),
        (np.float16([6e4, 6e4, -np.inf]),),
        (np.random.default_rng(0).normal(1e3, size=200_000),),
    )
    def test_special_tensors(self, value):
        if value.dtype == np.float16:  # The op has no kernel for it.
            np.testing.assert_array_equal(
                tf_hooks.health_pill(value).to_array()[:12], tf_hooks.health_pill(np.float32(value)).to_array()[:12]
            )
        else:
            self.assert_agrees(value)

    @parameterized.parameters((0, 1), (1e3, 1), (2, 1), (0, 1e25), (0, 1e-25))
    def test_the_hooks_quicker_sums_keep_four_digits(self, mean, scale):
        value = np.random.default_rng(0).normal(mean, scale, 2**20).astype("float32")
        quick, exact = (pills.summarize(value, exact=flag) for flag in (False, True))
        np.testing.assert_allclose(quick.variance, exact.variance, rtol=5e-4)
        np.testing.assert_allclose(quick.mean, exact.mean, atol=5e-4 * scale)

    def test_bfloat16_and_strings(self):
        self.assertEqual(str(tf_hooks.health_pill(tf.constant([1, np.nan], tf.bfloat16))), "bfloat16[2]: 1 to 1, 1 NaN")
        self.assertRaisesRegex(TypeError, "real numbers", tf_hooks.health_pill, tf.constant(["a"]))


class StreamTest(helpers.TestCase):
    @parameterized.parameters(
        (json.dumps({"session_run_index": 0}), 0), ("{}", None), ("not json", None), ("", None), ("[1]", None)
    )
    def test_steps(self, message, step):
        handler = tf_hooks.DebuggerDataStreamHandler(written := Writer())
        for text in ('{"session_run_index": 7}', message):
            handler.on_core_metadata_event(tf.compat.v1.Event(log_message={"message": text}))
        handler.on_value_event(pill_event([0] * 14))
        self.assertGreater(written[0].step, 7) if step is None else self.assertEqual(written[0].step, step)

    def test_alerts(self):
        alerts = []
        handler = tf_hooks.DebuggerDataStreamHandler(written := Writer(), alerts.append)
        for event in (pill_event([0] * 14), pill_event(list(range(14))), tf.compat.v1.Event(), pill_event([1.0])):
            handler.on_value_event(event)
        handler.on_value_event(
            pill_event(list(range(14)), metadata={"plugin_data": {"content": b'{"device": "/gpu:1"}'}})
        )
        self.assertLen(written, 3)
        self.assertEqual(
            alerts, [(device, "Add:0", 42, 2, 3, 7) for device in ("/job:localhost/replica:0/task:0/cpu:0", "/gpu:1")]
        )

    def test_registry(self):
        registry = tf_hooks.NumericsAlertRegistry(capacity=2)
        for name, time, nans in (("b", 5, 3), ("a", 4, 0), ("b", 6, 9), ("c", 1, 1)):
            registry.register(tf_hooks.NumericsAlert("cpu", name, time, nans, 0, 1))
        self.assertEqual(registry.report(), [("cpu", "a", 4, 0, 0, 1), ("cpu", "b", 5, 2, 0, 2)])
        self.assertLen(registry.report(tensor_name_filter="b"), 1)


class HookTest(helpers.TestCase):
    @parameterized.parameters("default", "mirrored")
    def test_writes_every_tensor_and_alerts(self, strategy):
        (x, y), alerts = helpers.data(), []
        x[42, 0] = np.nan
        helpers.fit(
            helpers.shared_model(strategy, 4),
            [tf_hooks.HealthPillHook(self.dir, every_n_steps=4, on_alert=alerts.append)],
            (x, y),
        )
        found = {(step, name): pill for step, name, pill in read_pills(str(self.dir))}
        self.assertLen(found, 2 * (2 + 4 + 4))
        self.assertEqual((found[4, "hidden:0"].shape, found[4, "gradients/out/bias:0"].is_finite), ((6, 5), True))
        self.assertEqual((alerts[0].tensor_name, alerts[0].nan_count), ("hidden:0", 5))


if __name__ == "__main__":
    absltest.main()
