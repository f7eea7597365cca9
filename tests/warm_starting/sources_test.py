import json
import zipfile

import h5py
import keras
import numpy as np
import safetensors.numpy
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import DATA, fit, make_model
from tests.warm_starting.parts import randomized

layers = keras.layers
LEGACY = helpers.reference("legacy/expected.json")
X = np.float32(LEGACY["x"])


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.second, self.first = layers.Dense(4), layers.Dense(4)

    def call(self, inputs):
        return self.second(tf.tanh(self.first(inputs)))


def build(kind):
    if kind == "subclassed":
        model = Subclassed()
    else:
        inner = keras.Sequential([layers.Dense(4, "tanh"), layers.BatchNormalization()], name="inner")
        sequence = [layers.Reshape((2, 2)), layers.Bidirectional(layers.LSTM(2))]
        model = keras.Sequential([keras.Input((4,)), layers.Dense(4), inner, *sequence, layers.Dense(1)])
    model(X)
    return model


def sharded(model, folder):
    if "max_shard_size" not in keras.Model.save_weights.__doc__:
        raise absltest.SkipTest("this Keras writes no shards")
    model.save_weights(folder / "m.weights.json", max_shard_size=100 / 2**30)
    assert len(list(folder.glob("*.h5"))) > 1
    return folder


def saved(method, name):
    def write(model, folder):
        method(model, str(folder / name))
        return folder / name

    return write


WRITERS = {
    "keras": saved(keras.Model.save, "m.keras"),
    "weights_h5": saved(keras.Model.save_weights, "m.weights.h5"),
    "sharded": sharded,
    "saved_model": saved(lambda model, path: model.export(path, verbose=False), "export"),
    "checkpoint": saved(lambda model, path: tf.train.Checkpoint(model=model).write(path), "ckpt"),
    "npz": saved(lambda model, path: np.savez(path, *model.get_weights()), "m.npz"),
}


class SourcesTest(helpers.TestCase):
    def test_estimator_digits_gives_its_logits(self):
        from sklearn.datasets import load_digits

        names = ["hiddenlayer_0", "hiddenlayer_1", "logits"]
        stack = [
            layers.Dense(n, a, name=name)
            for n, a, name in zip((32, 16, 10), ("relu", "relu", None), names, strict=True)
        ]
        model = keras.Sequential([keras.Input((64,)), *stack])
        report = tf_hooks.warm_start(
            model, DATA / "checkpoints/estimator_digits", var_name_to_prev_var_name="dnn/{}".format
        )
        expected, digits = helpers.reference("checkpoints/estimator_digits/expected.json"), load_digits()
        logits = model(digits.data[1500:] / 16).numpy()
        np.testing.assert_allclose(logits[:3], expected["first_logits"], atol=1e-4)
        self.assertEqual(np.sum(logits.argmax(1) == digits.target[1500:]), expected["correct_of_297"])
        self.assertEqual(report.unused, [])

    @parameterized.parameters(
        *[
            (kind, path)
            for kind in ("nested", "subclassed")
            for path in ("tf", "weights.h5", "object/ckpt", "saved_model")
        ],
        ("nested", "model.h5"),
        ("nested", "model.keras"),
        ("nested", "tf/weights.index"),
    )
    def test_keras_2_files_give_the_same_predictions(self, kind, path):
        model = build(kind)
        report = tf_hooks.warm_start(model, DATA / "legacy" / kind / path)
        np.testing.assert_allclose(model(X), LEGACY[kind], atol=1e-5)
        self.assertEqual(report.unused, [])

    @parameterized.product(kind=["nested", "subclassed"], writer=list(WRITERS))
    def test_keras_3_files(self, kind, writer):
        old, new = randomized(build(kind)), build(kind)
        tf_hooks.warm_start(new, WRITERS[writer](old, self.dir))
        self.assert_same_weights(new, old)

    def test_a_file_is_known_by_its_content_on_any_file_system(self):
        old, new = randomized(make_model()), make_model()
        old.save(self.dir / "m.keras")
        tf.io.gfile.copy(str(self.dir / "m.keras"), "ram://weights.bin", overwrite=True)
        tf_hooks.warm_start(new, "ram://weights.bin")
        self.assert_same_weights(new, old)

    def test_renamed_layers_match_by_position_only_if_all_do(self):
        old = randomized(make_model())
        old.save_weights(self.dir / "m.weights.h5")
        new = make_model(layers=lambda: [layers.Dense(5, name="a"), layers.Dense(1, name="b")])
        tf_hooks.warm_start(new, self.dir / "m.weights.h5")
        self.assert_same_weights(new, old)
        longer = make_model(
            layers=lambda: [layers.Dense(5, name="a"), layers.Dense(1, name="b"), layers.Dense(1, name="c")]
        )
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "a/kernel is not in"):
            tf_hooks.warm_start(longer, self.dir / "m.weights.h5")
        tf_hooks.warm_start(longer, self.dir / "m.weights.h5", "a/kernel", None, {"a/kernel": "hidden/kernel"})
        np.testing.assert_array_equal(longer.weights[0], old.weights[0])

    def test_nameless_arrays_must_be_unambiguous(self):
        np.savez(self.dir / "m.npz", np.ones((4, 5), "float32"), np.ones((4, 5), "float32"))
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "hidden/kernel is ambiguous.*arr_0 or arr_1"):
            tf_hooks.warm_start(make_model(), self.dir / "m.npz", on_missing="skip")

    def test_sharded_safetensors_with_pytorch_kernels(self):
        old, new, weight_map = randomized(make_model()), make_model(), {}
        for layer in old.layers:
            tensors = {f"{layer.name}.weight": layer.kernel.numpy().T.copy(), f"{layer.name}.bias": layer.bias.numpy()}
            safetensors.numpy.save_file(tensors, self.dir / f"{layer.name}.safetensors")
            weight_map.update(dict.fromkeys(tensors, f"{layer.name}.safetensors"))
        (self.dir / "model.safetensors.index.json").write_text(json.dumps({"weight_map": weight_map}))
        tf_hooks.warm_start(
            new,
            self.dir,
            var_name_to_prev_var_name=lambda name: name.replace("/", ".").replace("kernel", "weight"),
            transform=lambda variable, array: array.T,
        )
        self.assert_same_weights(new, old)

    @parameterized.parameters("keras", "weights_h5", "npz", "checkpoint")
    def test_a_file_cut_short_changes_nothing(self, writer):
        path = WRITERS[writer](randomized(make_model()), self.dir)
        largest = max(self.dir.iterdir(), key=lambda file: file.stat().st_size)
        largest.write_bytes(largest.read_bytes()[: largest.stat().st_size // 2])
        model = make_model()
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "damaged"):
            tf_hooks.warm_start(model, path)
        self.assert_same_weights(model, make_model())

    def test_no_file_leads_to_another_or_to_a_pickle(self):
        make_model().save_weights(self.dir / "real.weights.h5")
        with h5py.File(self.dir / "link.h5", "w") as file:
            file["layers"] = h5py.ExternalLink("real.weights.h5", "layers")
        with h5py.File(self.dir / "external.h5", "w") as file:
            file.create_dataset("out/out/bias", (1,), "f", external=[(str(self.dir / "real.weights.h5"), 0, 4)])
        (self.dir / "index.json").write_text(json.dumps({"weight_map": {"a": "../real.weights.h5"}}))
        np.savez(self.dir / "objects.npz", np.array([{}], object))
        with zipfile.ZipFile(self.dir / "torch.pt", "w") as archive:
            archive.writestr("archive/data.pkl", b"")
        cases = {
            "link.h5": "link",
            "external.h5": "another file",
            "index.json": "beside",
            "objects.npz": "pickle",
            "torch.pt": "pickle",
        }
        for name, message in cases.items():
            with self.assertRaisesRegex(tf_hooks.WarmStartError, message):
                tf_hooks.warm_start(make_model(), self.dir / name)


class TrainingStateTest(helpers.TestCase):
    @parameterized.parameters(
        ("adam", lambda: keras.optimizers.Adam(0.05)),
        ("adagrad", lambda: keras.optimizers.Adagrad(0.05)),
        ("rmsprop", lambda: keras.optimizers.RMSprop(0.05, momentum=0.5, centered=True)),
        ("momentum", lambda: keras.optimizers.SGD(0.05, 0.9)),
    )
    def test_takes_over_an_estimator_job_half_way(self, name, optimizer):
        model = make_model("mirrored", optimizer, layers=lambda: [layers.Dense(1, name="out")])
        hook = tf_hooks.WarmStartHook(tf_hooks.WarmStartSettings(DATA / "legacy" / name, training_state=True))
        fit(model, [hook, tf_hooks.StopAtStepHook(last_step=10)], (X, np.float32(LEGACY["y"])), epochs=99)
        self.assert_same_weights(model, LEGACY[name], atol=1e-5)

    @parameterized.parameters("tf", "model.h5", "object", "saved_model")
    def test_keras_2_optimizers(self, path):
        model = build("nested")
        model.compile("adam", "mse")
        tf_hooks.warm_start(model, DATA / "legacy/nested" / path, training_state=True)
        self.assertEqual(tf_hooks.global_step(model), 3)
        self.assertTrue(all(np.any(variable.numpy()) for variable in model.optimizer.variables))

    @parameterized.parameters("ours", "keras", "checkpoint")
    def test_keras_3_optimizers(self, writer):
        old, new = make_model(), make_model(seed=1)
        fit(old, [tf_hooks.CheckpointSaverHook(self.dir / "ours", save_steps=99)])
        tf_hooks.warm_start(
            new, self.dir / "ours" if writer == "ours" else WRITERS[writer](old, self.dir), training_state=True
        )
        self.assert_same_weights(new.optimizer.variables, old.optimizer.variables)

    def test_another_optimizer_is_refused(self):
        model = make_model(layers=lambda: [layers.Dense(1, name="out")])
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "no momentum for out/kernel"):
            tf_hooks.warm_start(model, DATA / "legacy/adagrad", training_state=True)


if __name__ == "__main__":
    absltest.main()
