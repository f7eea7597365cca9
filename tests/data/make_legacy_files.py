"""Writes tests/data/legacy with the real old writers. Run it under tensorflow-cpu==2.15.1.

Each model's predictions on `X` go into expected.json. Each Estimator job is stopped after 5 steps, and its
weights after 10 are recorded, for a test to take the job over half way.
"""

import json
import pathlib
import shutil
import tempfile

import numpy as np
import tensorflow as tf

OUT = pathlib.Path(__file__).parent / "legacy"
X = np.random.RandomState(0).normal(size=(6, 4)).astype("float32")
Y = X[:, :1] - X[:, 1:2]
layers, v1 = tf.keras.layers, tf.compat.v1


class Subclassed(tf.keras.Model):
    def __init__(self):
        super().__init__()
        self.second, self.first = layers.Dense(4), layers.Dense(4)

    def call(self, inputs):
        return self.second(tf.tanh(self.first(inputs)))


def keras_models():
    inner = tf.keras.Sequential([layers.Dense(4, "tanh"), layers.BatchNormalization()], name="inner")
    sequence = [layers.Reshape((2, 2)), layers.Bidirectional(layers.LSTM(2))]
    yield "nested", tf.keras.Sequential([tf.keras.Input((4,)), layers.Dense(4), inner, *sequence, layers.Dense(1)])
    yield "subclassed", Subclassed()


def write_keras(expected):
    for name, model in keras_models():
        model.compile("adam", "mse", metrics=["mae"])
        model.fit(X, Y, epochs=3, verbose=0)
        expected[name] = model.predict(X, verbose=0).tolist()
        model.save_weights(OUT / name / "tf" / "weights")
        model.save_weights(OUT / name / "weights.h5")
        tf.train.Checkpoint(model=model, optimizer=model.optimizer).write(str(OUT / name / "object" / "ckpt"))
        model.save(OUT / name / "saved_model", save_traces=False)
        # Only the variables are read, and the graph is large.
        (OUT / name / "saved_model" / "saved_model.pb").write_bytes(b"")
        for extra in ("keras_metadata.pb", "fingerprint.pb"):
            (OUT / name / "saved_model" / extra).unlink()
        if name == "nested":
            model.save(OUT / name / "model.h5")
            model.save(OUT / name / "model.keras")


def write_estimators(expected):
    optimizers = {
        "adam": lambda: v1.train.AdamOptimizer(0.05, epsilon=1e-7),
        "adagrad": lambda: v1.train.AdagradOptimizer(0.05),
        "rmsprop": lambda: v1.train.RMSPropOptimizer(0.05, momentum=0.5, epsilon=1e-7, centered=True),
        "momentum": lambda: v1.train.MomentumOptimizer(0.05, 0.9),
    }
    for name, optimizer in optimizers.items():

        def model_fn(features, labels, mode, params):
            with v1.variable_scope("out"):
                kernel = v1.get_variable("kernel", (4, 1), partitioner=v1.fixed_size_partitioner(2))
                loss = tf.reduce_mean((features @ kernel + v1.get_variable("bias", (1,)) - labels) ** 2)
            return tf.estimator.EstimatorSpec(
                mode, loss=loss, train_op=params["optimizer"]().minimize(loss, v1.train.get_global_step())
            )

        with tempfile.TemporaryDirectory() as folder:
            estimator = tf.estimator.Estimator(model_fn, folder, params={"optimizer": optimizer})
            for _ in range(2):
                estimator.train(lambda: tf.data.Dataset.from_tensors((X, Y)).repeat(), steps=5)
            expected[name] = [estimator.get_variable_value(f"out/{weight}").tolist() for weight in ("kernel", "bias")]
            (OUT / name).mkdir()
            for suffix in (".index", ".data-00000-of-00001"):
                shutil.copy(f"{folder}/model.ckpt-5{suffix}", OUT / name)


if __name__ == "__main__":
    shutil.rmtree(OUT, ignore_errors=True)
    tf.keras.utils.set_random_seed(0)
    results = {"x": X.tolist(), "y": Y.tolist()}
    write_keras(results)
    write_estimators(results)
    (OUT / "expected.json").write_text(json.dumps(results))
