"""Layers whose saved weights need more than a name: CuDNN's, Keras 1's, LoRA and quantized ones."""

import json
import zipfile

import h5py
import keras
import numpy as np
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.warm_starting.parts import predictions, randomized, stack
from tf_hooks import WarmStartError, warm_start

layers = keras.layers


def write_h5(path, saved_layers, **attributes):
    """Writes `{layer: {weight: array}}` as Keras 1 and Keras 2 do."""
    with h5py.File(path, "w") as file:
        file.attrs.update(layer_names=[name.encode() for name in saved_layers], **attributes)
        for name, weights in saved_layers.items():
            group = file.create_group(name)
            group.attrs["weight_names"] = [key.encode() for key in weights]
            group.update(weights)
    return path


def as_cudnn(layer, scope):
    """Returns a layer's weights as CuDNN has them: each gate's (units, inputs) matrix, row after row."""
    kernel, recurrent, bias = layer.get_weights()
    gates = kernel.shape[1] // layer.units
    kernel, recurrent = (
        np.hstack([gate.T.reshape(gate.shape) for gate in np.hsplit(matrix, gates)]) for matrix in (kernel, recurrent)
    )
    bias = bias.ravel() if bias.ndim == 2 else np.concatenate([bias - 1, np.ones_like(bias)])
    return {f"{scope}/kernel:0": kernel, f"{scope}/recurrent_kernel:0": recurrent, f"{scope}/bias:0": bias}


class OldLayoutsTest(helpers.TestCase):
    def cudnn(self, kind):
        old = randomized(stack((2, 5), kind(3, name="rnn")))
        return old, write_h5(self.dir / "m.h5", {"rnn": as_cudnn(old.layers[0], "rnn")}, keras_version="2.2.4")

    @parameterized.parameters(layers.LSTM, layers.GRU)
    def test_cudnn_is_converted_whatever_is_chosen(self, kind):
        old, path = self.cudnn(kind)
        new = stack((2, 5), kind(3, name="rnn"))
        warm_start(new, path, ".*/kernel")
        np.testing.assert_array_equal(new.weights[0], old.weights[0])
        warm_start(new, path)
        self.assert_same_weights(new, old, atol=1e-6)

    def test_cudnn_is_converted_once_with_a_transform(self):
        old, path = self.cudnn(layers.LSTM)
        by_hand = {weight.name: weight.numpy() for weight in old.weights}
        for transform in (lambda _, array: array.astype("float64"), lambda variable, _: by_hand[variable.name]):
            new = stack((2, 5), layers.LSTM(3, name="rnn"))
            warm_start(new, path, transform=transform)
            self.assert_same_weights(new, old, atol=1e-6)
        with self.assertRaisesRegex(WarmStartError, "layout of CuDNN, and transform"):
            warm_start(new, path, transform=lambda _, array: array * 2)

    def test_the_bias_of_a_layer_with_twice_the_units_is_not_cudnns(self):
        stack((2, 5), layers.LSTM(6, name="rnn", return_sequences=True), layers.LSTM(3, name="b")).save(
            self.dir / "m.keras"
        )
        new = stack((2, 5), layers.LSTM(3, name="rnn", return_sequences=True), layers.LSTM(3, name="b"))
        self.assertIn("rnn/lstm_cell/bias", warm_start(new, self.dir / "m.keras", on_mismatch="skip").skipped)

    def test_the_step_of_an_optimizer_whose_variables_have_no_names(self):
        model = stack((1,), layers.Dense(1, use_bias=False, name="d"))
        model.compile("sgd", "mse")
        path = write_h5(self.dir / "m.h5", {"d": {"d/kernel:0": np.float32([[2]])}}, keras_version="2.0.2")
        with h5py.File(path, "a") as file:
            file["optimizer_weights/Variable_7:0"] = np.float32(40)
            file["optimizer_weights"].attrs["weight_names"] = [b"Variable_7:0"]
        self.assertEqual(warm_start(model, path, training_state=True).step, 40)

    def test_a_gru_of_the_other_kind_is_refused_whole(self):
        _, path = self.cudnn(layers.GRU)
        new = stack((2, 5), layers.GRU(3, reset_after=False, name="rnn"))
        self.assertRaisesRegex(WarmStartError, "Build the GRU with reset_after=True", warm_start, new, path)
        with self.assertWarnsRegex(UserWarning, "Nothing is loaded"):
            self.assertEmpty(warm_start(new, path, on_mismatch="skip").loaded)

    def test_an_unnamed_layer_of_another_class_goes_by_its_place(self):
        def make(**name):
            return stack((2, 5), layers.Bidirectional(layers.LSTM(3, return_sequences=True)), layers.GRU(3, **name))

        old, new = randomized(make()), make()
        both, gru = old.layers
        saved = {
            "bidirectional_1": {
                **as_cudnn(both.forward_layer, "bidirectional_1/forward_cu_dnnlstm_1"),
                **as_cudnn(both.backward_layer, "bidirectional_1/backward_cu_dnnlstm_1"),
            },
            "cu_dnngru_1": as_cudnn(gru, "cu_dnngru_1"),
        }
        path = write_h5(self.dir / "m.h5", saved, keras_version="2.2.4")
        warm_start(new, path)
        self.assert_same_weights(new, old, atol=1e-6)
        self.assertRaisesRegex(WarmStartError, "fresh/gru_cell/kernel is not in", warm_start, make(name="fresh"), path)

    def test_keras_1(self):
        def make():
            return stack((4, 3), layers.Conv1D(3, 2), layers.BatchNormalization(), layers.LSTM(3), layers.Dense(3))

        old, new = randomized(make()), make()
        conv, norm, lstm, dense = (layer.get_weights() for layer in old.layers)
        gates = [dict(zip("ifco", np.split(array, 4, -1), strict=True)) for array in lstm]
        saved = {
            "convolution1d_1": {"W": conv[0][:, None], "b": conv[1]},
            "batchnormalization_1": dict(zip(["gamma", "beta", "running_mean", "running_std"], norm, strict=True)),
            "lstm_1": {f"{kind}_{gate}": gates[index][gate] for gate in "icfo" for index, kind in enumerate("WUb")},
            "dense_1": {"W": dense[0], "b": dense[1]},
        }
        saved = {layer: {f"{layer}_{name}:0": array for name, array in own.items()} for layer, own in saved.items()}
        self.assertEqual(warm_start(new, write_h5(self.dir / "m.h5", saved)).unused, [])
        self.assert_same_weights(new, old)

    def test_kernels_from_theano_are_refused_unless_they_are_transformed(self):
        old, new = (
            randomized(stack((4, 3), layers.Conv1D(3, 2, name="c"))),
            stack((4, 3), layers.Conv1D(3, 2, name="c")),
        )
        kernel, bias = old.get_weights()
        saved = {"c": {"c/kernel": kernel[::-1], "c/bias": bias}}
        path = write_h5(self.dir / "m.h5", saved, keras_version="2.0.8", backend="theano")
        self.assertRaisesRegex(WarmStartError, "Theano", warm_start, new, path)
        warm_start(new, path, transform=lambda _, array: array[::-1] if array.ndim > 1 else array)
        self.assert_same_weights(new, old)

    @parameterized.parameters(("m.h5", {"center": False}, "n/beta is not in"), ("m.weights.h5", {}, "has 3 weights"))
    def test_a_saved_gamma_never_becomes_a_beta(self, file, options, message):
        old = stack((3,), layers.BatchNormalization(name="n", **options))
        (old.save_weights if "weights" in file else old.save)(self.dir / file)
        new = stack((3,), layers.BatchNormalization(name="n", scale=False))
        self.assertRaisesRegex(WarmStartError, message, warm_start, new, self.dir / file)

    def test_an_early_keras_file_from_windows_goes_by_the_names_in_its_config(self):
        def make(*more):
            return stack((2, 3), layers.LSTM(3, name="rnn"), *more, layers.Dense(3, name="out"))

        old = randomized(make())
        with h5py.File(self.dir / "weights", "w") as file:
            for key, layer in zip(("layers\\lstm\\cell", "layers\\dense"), old.layers, strict=True):
                file.update({f"{key}/vars/{index}": array for index, array in enumerate(layer.get_weights())})
        with zipfile.ZipFile(self.dir / "m.keras", "w") as archive:
            archive.write(self.dir / "weights", "model.weights.h5")
            archive.writestr("config.json", json.dumps(keras.saving.serialize_keras_object(old)))
        same, longer = make(), make(layers.Dense(3, name="extra"))
        warm_start(same, self.dir / "weights")
        self.assert_same_weights(same, old)
        report = warm_start(longer, self.dir / "m.keras", on_missing="skip")
        self.assertEqual(list(report.skipped), ["extra/kernel", "extra/bias"])
        self.assert_same_weights(longer.layers[-1], old.layers[-1])


def adapted(rank=None, mode=None, units=4, **options):
    model = stack((4,), layers.Dense(units, name="proj"), layers.Dense(1, name="out"))
    if mode:
        randomized(model).layers[0].quantize(mode)
    if rank:
        model.layers[0].enable_lora(rank, b_initializer="ones", **options)
    return model


class LoraAndQuantizationTest(helpers.TestCase):
    def ours(self, model):
        model.compile("sgd", "mse")
        helpers.fit(model, [tf_hooks.CheckpointSaverHook(self.dir / "run", 600), tf_hooks.StopAtStepHook(0)])
        return self.dir / "run"

    def test_factors_are_merged_unless_the_model_has_a_place_for_them(self):
        old = randomized(adapted(2))
        path = self.ours(old)
        for rank in (None, 2, 3):
            new = adapted(rank)
            self.assertEqual(warm_start(new, path).unused, [])
            np.testing.assert_allclose(predictions(new), predictions(old), atol=1e-5)

    def test_a_recorded_alpha_is_used(self):
        if helpers.OLD_KERAS:
            self.skipTest("this Keras has no lora_alpha")
        old, new = randomized(adapted(2, lora_alpha=6)), adapted()
        warm_start(new, self.ours(old))
        np.testing.assert_allclose(predictions(new), predictions(old), atol=1e-5)

    def test_factors_are_not_merged_with_an_unknown_alpha(self):
        old = randomized(adapted(2))
        np.savez(self.dir / "all.npz", **{weight.path.partition("/")[2]: weight.numpy() for weight in old.weights})
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "does not record lora_alpha"):
            warm_start(adapted(), self.dir / "all.npz")

    def test_factors_in_a_source_of_their_own(self):
        old = randomized(adapted(2))
        arrays = {weight.path.partition("/")[2]: weight.numpy() for weight in old.weights}
        np.savez(self.dir / "lora.npz", **{name: array for name, array in arrays.items() if "lora" in name})
        np.savez(self.dir / "base.npz", **{name: array for name, array in arrays.items() if "lora" not in name})
        new = adapted(2)
        warm_start(new, [self.dir / "lora.npz", self.dir / "base.npz"])
        self.assert_same_weights(new, old)

    def test_factors_that_nothing_takes_get_a_warning(self):
        arrays = {weight.path.partition("/")[2]: weight.numpy() for weight in adapted().weights}
        np.savez(self.dir / "m.npz", **arrays, **{"proj.lora_A.weight": np.ones((2, 4))})
        self.assertRaisesRegex(
            tf_hooks.WarmStartError, "fine-tuning would be lost", warm_start, adapted(), self.dir / "m.npz"
        )

    @parameterized.parameters("ours", "keras")
    @helpers.one_case_if_quick
    def test_a_quantized_layer_loads_whole_into_its_like_or_not_at_all(self, writer):
        old, new = adapted(mode="int8"), adapted(mode="int8")
        old.save_weights(self.dir / "m.weights.h5")
        path = self.ours(old) if writer == "ours" else self.dir / "m.weights.h5"
        new.set_weights([np.zeros_like(array) for array in new.get_weights()])
        warm_start(new, path)
        self.assert_same_weights(new, old)
        self.assertRaisesRegex(WarmStartError, "Call quantize on the model first", warm_start, adapted(), path)
        self.assertEqual(list(warm_start(adapted(), path, on_mismatch="skip").loaded), ["out/kernel", "out/bias"])
        self.assertRaisesRegex(WarmStartError, "together with proj/kernel_scale", warm_start, new, path, ".*kernel$")

    def test_floats_do_not_go_into_a_quantized_layer(self):
        adapted().save(self.dir / "m.keras")
        with self.assertRaisesRegex(WarmStartError, "call quantize after that") as raised:
            warm_start(adapted(mode="int8"), self.dir / "m.keras")
        self.assertLen(raised.exception.problems, 1)


if __name__ == "__main__":
    absltest.main()
