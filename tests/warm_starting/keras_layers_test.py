"""Every layer with weights that both Keras have, through every format of the one into the other."""

import contextlib
import inspect
import io
import re
import unittest
import warnings
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers

try:
    import tf_keras
except ImportError:
    tf_keras = None

ROWS, SEQUENCE, IMAGE, VOLUME, FILM = (3,), (3, 3), (3, 3, 3), (3, 3, 3, 3), (2, 3, 3, 3, 3)
BY_RANK = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}


def simple(name, shape, *arguments, **options):
    return {name: (shape, lambda layers, x: getattr(layers, name)(*arguments, **options)(x))}


def cell(name):
    return {name: (SEQUENCE, lambda layers, x: layers.RNN(getattr(layers, name)(3))(x))}


def tokens(layers, x):
    return layers.Lambda(lambda x: tf.cast(x > 0, "int32"), output_shape=ROWS)(x)


#: By class: the shape of an input, and a function that applies one such layer. All sizes are 3, so no shape helps.
CASES = {
    **simple("Dense", ROWS, 3),
    **simple("EinsumDense", ROWS, "ab,bc->ac", 3, bias_axes="c"),
    **simple("PReLU", ROWS),
    **simple("Normalization", ROWS),
    **simple("BatchNormalization", ROWS),
    **simple("LayerNormalization", ROWS),
    **simple("GroupNormalization", SEQUENCE, 3),
    **simple("SimpleRNN", SEQUENCE, 3),
    **simple("GRU", SEQUENCE, 3),
    **simple("LSTM", SEQUENCE, 3),
    **simple("ConvLSTM1D", IMAGE, 3, 2, recurrent_activation="sigmoid"),
    **simple("ConvLSTM2D", VOLUME, 3, 2, recurrent_activation="sigmoid"),
    **simple("ConvLSTM3D", FILM, 3, 2, recurrent_activation="sigmoid"),
    **cell("SimpleRNNCell"),
    **cell("GRUCell"),
    **cell("LSTMCell"),
    "RNN": (SEQUENCE, lambda layers, x: layers.RNN([layers.GRUCell(3), layers.LSTMCell(3)])(x)),
    "StackedRNNCells": (
        SEQUENCE,
        lambda layers, x: layers.RNN(layers.StackedRNNCells([layers.GRUCell(3), layers.GRUCell(3)]))(x),
    ),
    "Embedding": (ROWS, lambda layers, x: layers.Embedding(3, 3)(tokens(layers, x))),
    "Bidirectional": (SEQUENCE, lambda layers, x: layers.Bidirectional(layers.LSTM(3))(x)),
    "TimeDistributed": (SEQUENCE, lambda layers, x: layers.TimeDistributed(layers.Dense(3))(x)),
    "SpectralNormalization": (ROWS, lambda layers, x: layers.SpectralNormalization(layers.Dense(3))(x)),
    "Attention": (SEQUENCE, lambda layers, x: layers.Attention(use_scale=True, score_mode="concat")([x, x])),
    "AdditiveAttention": (SEQUENCE, lambda layers, x: layers.AdditiveAttention()([x, x])),
    "MultiHeadAttention": (SEQUENCE, lambda layers, x: layers.MultiHeadAttention(3, 3)(x, x)),
}
for rank, shape in BY_RANK.items():
    CASES.update({**simple(f"Conv{rank}", shape, 3, 2), **simple(f"Conv{rank}Transpose", shape, 3, 2)})
    if rank != "3D":
        CASES.update({**simple(f"DepthwiseConv{rank}", shape, 2), **simple(f"SeparableConv{rank}", shape, 3, 2)})

EXCUSED = {
    "Layer": "a base class",
    "Wrapper": "a base class",
    "Discretization": "only adapt uses its weight",
    "StringLookup": "it has a vocabulary, which vocabularies_test covers",
    "IntegerLookup": "the same",
}


def nested(package, x):
    layers = package.layers
    inner = package.Sequential([layers.Dense(3), layers.BatchNormalization(), layers.Dense(3)])
    inner.layers[0].trainable = False
    return package.Sequential([layers.Dense(3), inner])(x)


def functional(package, x):
    inputs = package.Input(ROWS)
    return package.Model(inputs, package.layers.Dense(3)(package.layers.Dense(3)(inputs)))(x)


def side_by_side(package, x):
    return package.layers.SeparableConv2D(3, 2)(package.layers.DepthwiseConv2D(2)(x))


ARRANGEMENTS = {"nested": (ROWS, nested), "functional": (ROWS, functional), "side_by_side": (IMAGE, side_by_side)}


def build(package, name):
    """Returns a model with two of the layer, and a head that any name finds."""
    shape, apply = CASES.get(name) or ARRANGEMENTS[name]
    owner = package.layers if name in CASES else package
    inputs = package.Input(shape)
    # tf_keras' SpectralNormalization takes this class from tf.keras, which is Keras 3 here.
    with mock.patch.object(tf.keras.layers, "InputSpec", package.layers.InputSpec):
        both = package.layers.Concatenate()([apply(owner, inputs), apply(owner, inputs)])
    return package.Model(inputs, package.layers.Dense(2, name="head")(both))


def randomize(model, seed):
    random = np.random.default_rng(seed)
    for weight in model.weights:
        low = 0.5 if "variance" in weight.name else -0.5
        weight.assign(random.uniform(low, low + 1, tuple(weight.shape)).astype(np.asarray(weight).dtype))
    for layer in model.layers:
        if hasattr(layer, "finalize_state"):
            layer.finalize_state()
    return model


def checkpoint(model, path):
    tf.train.Checkpoint(model=model).write(path)


def save(model, path):
    model.save(path)


def save_weights(model, path):
    model.save_weights(path)


def export(model, path):
    with contextlib.redirect_stdout(io.StringIO()):
        model.export(path)


SHARED_FORMATS = {"m.h5": save, "m.keras": save, "m.weights.h5": save_weights, "object": checkpoint}
KERAS_2_FORMATS = {**SHARED_FORMATS, "weights.hdf5": save_weights, "tf": save_weights, "saved_model": save}
KERAS_3_FORMATS = {**SHARED_FORMATS, "export": export}


def may_have_weights(kind):
    makers = [base for base in kind.__mro__ if base.__name__ not in ("Layer", "Module") and "keras" in base.__module__]
    source = re.sub(r'(?s)""".*?"""', "", "".join(map(inspect.getsource, makers)))
    return any(sign in source for sign in ("add_weight(", "Dense(", "self.cell", "self.layer ="))


@unittest.skipIf(tf_keras is None, "tf_keras is not installed")
class KerasLayersTest(helpers.TestCase):
    @helpers.long
    def test_none_is_left_out(self):
        shared = {
            kind.__name__
            for name, kind in vars(tf_keras.layers).items()
            if inspect.isclass(kind) and hasattr(keras.layers, name) and may_have_weights(kind)
        }
        self.assertGreater(len(shared), 30)
        self.assertEqual(shared - CASES.keys() - EXCUSED.keys(), set(), "Give each a case, or a reason for none.")

    def check(self, name, writer, formats, readers):
        self.enter_context(warnings.catch_warnings())
        warnings.simplefilter("ignore")
        old = randomize(build(writer, name), 0)
        x = np.random.default_rng(0).normal(size=(2, *old.input_shape[1:])).astype("float32")
        expected = old(x)
        models = [build(reader, name) for reader in readers]
        failures = []
        for file in formats:
            if file in ("saved_model", "export") and not (helpers.EVERYTHING or name == "nested"):
                continue
            formats[file](old, str(self.dir / file))
            for reader, new in zip(readers, models, strict=True):
                try:
                    report = tf_hooks.warm_start(randomize(new, 1), self.dir / file)
                    np.testing.assert_allclose(new(x), expected, atol=1e-4)
                    # Keras saves this layer's kernel twice.
                    self.assertEqual([one for one in report.unused if "spectral" not in one], [])
                except (tf_hooks.WarmStartError, AssertionError) as error:
                    failures.append(f"{file} into {reader.__name__}: {str(error)[:300]}")
        self.assertEmpty(failures, "\n".join(failures))

    @parameterized.parameters(
        helpers.sample([*CASES, *ARRANGEMENTS], "TimeDistributed", "MultiHeadAttention", "nested", "side_by_side")
    )
    @helpers.one_case_if_quick
    def test_from_tf_keras(self, name):
        self.check(name, tf_keras, KERAS_2_FORMATS, helpers.sample([keras, tf_keras], keras))

    def test_subclasses_whose_weights_have_no_names(self):
        def make(package):
            class Block(package.layers.Layer):
                def __init__(self):
                    super().__init__()
                    self.norm, self.dense = package.layers.BatchNormalization(), package.layers.Dense(3)
                    if package is keras:
                        self.shift, self.gain = self.add_weight(shape=ROWS), self.add_weight(shape=ROWS)
                    else:
                        self.shift, self.gain = tf.Variable(tf.zeros(ROWS)), tf.Variable(tf.zeros(ROWS))

                def call(self, x):
                    return self.dense(self.norm(x)) * self.gain + self.shift

            class Net(package.Model):
                def __init__(self):
                    super().__init__()
                    # tf_keras saves the attributes that sort after "layers" by name, and the others by number.
                    self.top, self.base, self.end = Block(), Block(), Block()

                def call(self, x):
                    return self.end(self.top(self.base(x)))

            model = Net()
            model(x)
            return model

        x = np.float32([[1, 2, 3]])
        old, new = randomize(make(tf_keras), 0), make(keras)
        for file in ("m.weights.h5", "tf", "object"):
            KERAS_2_FORMATS[file](old, str(self.dir / file))
            tf_hooks.warm_start(randomize(new, 1), self.dir / file)
            np.testing.assert_allclose(new(x), old(x), atol=1e-5, err_msg=file)

    @parameterized.parameters(helpers.sample([*CASES, *ARRANGEMENTS], "GRU", "side_by_side"))
    def test_into_tf_keras(self, name):
        formats = dict(KERAS_3_FORMATS)
        if name in ("RNN", "StackedRNNCells"):
            # A tf.train.Checkpoint of Keras 3 does not hold the weights of stacked cells.
            del formats["object"]
        self.check(name, keras, formats, [tf_keras])


if __name__ == "__main__":
    absltest.main()
