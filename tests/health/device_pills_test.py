"""Pills and frozen weights of a model that is not on the host. The second CPU device stands for a GPU."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tf_hooks.checkpoints import fingerprints
from tf_hooks.core.api import values
from tf_hooks.health import device_pills, pill_hook, pills

INF = float("inf")


def off_the_host(array, dtype=None):
    with tf.device("CPU:1"):
        return tf.raw_ops.DeepCopy(x=tf.constant(array, dtype))


class DevicePillsTest(helpers.TestCase):
    @parameterized.parameters(tf.float16, tf.bfloat16, tf.float32, tf.float64)
    def test_they_equal_those_of_the_host(self, dtype):
        arrays = [
            [],
            [np.nan],
            [0.0, -0.0],
            [[1, -2, 0], [np.nan, INF, -INF]],
            [1000, 1004],
            [dtype.max, dtype.max / 2],
        ]
        tensors = [
            off_the_host(np.array(array, "float64"), dtype) for array in arrays[: 5 if dtype == tf.float64 else 6]
        ]
        for tensor, pill in zip(tensors, device_pills.summarize(tensors), strict=True):
            np.testing.assert_allclose(pill.to_array(), tf_hooks.health_pill(tensor).to_array(), rtol=1e-4)

    def test_the_hook_takes_no_tensor_from_the_device(self):
        written = []
        for device in ("CPU:0", "CPU:1"):
            model, folder = helpers.make_model(tf.distribute.OneDeviceStrategy(device)), str(self.dir / device[-1])
            with mock.patch.object(pills, "summarize", side_effect=pills.summarize) as on_the_host:
                helpers.fit(model, [tf_hooks.HealthPillHook(folder, ["variables/*"], every_n_steps=8)])
            self.assertEqual(on_the_host.called, device == "CPU:0")
            written.append({(step, name): pill.to_array() for step, name, pill in pill_hook.read_pills(folder)})
        self.assertEqual(list(written[0]), list(written[1]))
        np.testing.assert_allclose(*(np.concatenate(list(one.values())) for one in written), rtol=1e-3, atol=1e-7)


class FrozenWeightsTest(helpers.TestCase):
    @mock.patch.object(fingerprints, "_WORDS", 2)
    def test_a_fingerprint_sees_any_change(self):
        start = np.arange(1, 10, dtype="float32")
        flipped = [
            (start.view("int32") ^ (np.arange(9) == place) << bit).astype("int32").view("float32")
            for place in (0, 5, 8)
            for bit in (0, 30)
        ]
        others = [-start, np.roll(start, 2), np.concatenate([start[4:8], start[:4], start[8:]]), *flipped]
        first, again, *rest = fingerprints.of_each(list(map(off_the_host, [start, start, *others])))
        self.assertEqual(first, again)
        self.assertLen(set(map(tuple, [first, *rest])), 1 + len(others))

    def test_they_leave_the_device_once_unless_they_change(self):
        def make():
            frozen = [keras.layers.Dense(400, trainable=False, name=name) for name in "abc"]
            return helpers.make_model(
                tf.distribute.OneDeviceStrategy("CPU:1"), layers=lambda: [*frozen, keras.layers.Dense(1)]
            )

        model = make()
        change = helpers.At(6, lambda context: model.layers[0].bias.assign(np.ones(400)))
        with mock.patch.object(values, "on_the_host", side_effect=values.on_the_host) as copies:
            helpers.fit(model, [change, tf_hooks.CheckpointSaverHook(self.dir, save_steps=1, async_save=False)])
        # Two kernels, each at the start and after the change.
        self.assertLen([one for one in copies.call_args_list if one.args[0].shape == (400, 400)], 4)
        tf_hooks.warm_start(loaded := make(), self.dir)
        self.assert_same_weights(loaded, model)


if __name__ == "__main__":
    absltest.main()
