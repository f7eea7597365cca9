"""Each of Keras' layers, many to a model."""

import functools

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest
from keras import layers

from tests import helpers
from tests.parity import harness

EXCUSED = {
    "FlaxLayer": "It needs Flax.",
    "JaxLayer": "It needs JAX.",
    "TorchModuleWrapper": "It needs Keras' PyTorch backend.",
    "TFSMLayer": "It needs a file; test_a_saved_model_as_a_layer has it.",
    "MaxNumBoundingBoxes": "It only pads boxes, which no loss depends on.",
    "Layer": "It is the base of the others, and Shaped is one of its own.",
    "Wrapper": "It is the base of TimeDistributed and SpectralNormalization.",
    "InputLayer": "Every model has it.",
}
VECTOR, SEQUENCE, IMAGE, VOLUME, FILM = (6,), (6, 3), (8, 8, 3), (4, 4, 4, 2), (2, 3, 3, 3, 2)
BY_RANK = {"1D": SEQUENCE, "2D": IMAGE, "3D": VOLUME}
UNIT = {"value_range": (0, 1)}


class Shaped(keras.Layer):
    """Makes values between 0 and 1 of any shape out of the features, or whole numbers or words out of those."""

    def __init__(self, shape, kind="float"):
        super().__init__()
        self.shape, self.kind = shape, kind
        self.mixing = np.random.default_rng(0).normal(size=(4, int(np.prod(shape)))).astype("float32")

    def call(self, features):
        values = tf.reshape(tf.sigmoid(features @ tf.cast(self.mixing, features.dtype)), (-1, *self.shape))
        if self.kind == "float":
            return values
        whole = tf.cast(values * 4.99, tf.int64)
        return whole if self.kind == "int" else tf.as_string(whole)

    def compute_output_spec(self, features):
        dtype = {"float": "float32", "int": "int64", "text": "string"}[self.kind]
        return keras.KerasTensor((features.shape[0], *self.shape), dtype)


def on(shape, *arguments, kind="float", inputs=1, apart=False, **options):
    """Returns a function that applies a class of layer to the features."""

    def apply(layer_class, features):
        given = [Shaped(shape, kind)(features) for _ in range(inputs)]
        layer = layer_class(*(argument() if callable(argument) else argument for argument in arguments), **options)
        if inputs == 1:
            return layer(given[0])
        return layer(*given) if apart else layer(given)

    return apply


def in_each_rank(pattern, *arguments):
    return {pattern.format(rank): on(shape, *arguments) for rank, shape in BY_RANK.items()}


def as_a_cell(cell_class, features):
    cell = cell_class([layers.GRUCell(2), layers.LSTMCell(2)] if cell_class is layers.StackedRNNCells else 2)
    return layers.RNN(cell, unroll=True)(Shaped((2, 3))(features))


class Holding(keras.Layer):
    """Some layers give back their very input as their symbolic output, which a functional model takes for a cycle."""

    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def call(self, images):
        return self.layer(images)

    def compute_output_shape(self, shape):
        return shape


def held(**options):
    return lambda layer_class, features: Holding(layer_class(**options))(Shaped(IMAGE)(features))


def adapted(sample, shape, kind, **options):
    def apply(layer_class, features):
        layer = layer_class(**options)
        layer.adapt(np.array(sample))
        return layer(Shaped(shape, kind)(features))

    return apply


def each(names, *arguments, **options):
    return {name: on(*arguments, **options) for name in names.split()}


GROUPS = {
    "simple": {
        **each("ELU LeakyReLU PReLU ReLU Softmax Identity Flatten UnitNormalization LayerNormalization", VECTOR),
        **each("BatchNormalization RMSNormalization Masking", SEQUENCE),
        **each("AlphaDropout GaussianDropout GaussianNoise", VECTOR, 0.3),
        **each("Dense RepeatVector TernaryDense", VECTOR, 2),
        **each("Add Average Concatenate Maximum Minimum Multiply Subtract", VECTOR, inputs=2),
        "Dot": on(VECTOR, 1, inputs=2),
        "Activation": on(VECTOR, "gelu"),
        "ActivityRegularization": on(VECTOR, l2=0.1),
        "Lambda": on(VECTOR, lambda: keras.ops.square),
        "Permute": on(SEQUENCE, (2, 1)),
        "Reshape": on(VECTOR, (2, 3)),
        "GroupNormalization": on(SEQUENCE, 3),
        "EinsumDense": on(VECTOR, "ab,bc->ac", 2, bias_axes="c"),
        "SpectralNormalization": on(VECTOR, lambda: layers.Dense(2)),
    },
    "convolutions": {
        **in_each_rank("Conv{}", 2, 2),
        **in_each_rank("Conv{}Transpose", 1, 2),
        **{f"SeparableConv{rank}": on(BY_RANK[rank], 2, 2) for rank in ("1D", "2D")},
        **{f"DepthwiseConv{rank}": on(BY_RANK[rank], 2) for rank in ("1D", "2D")},
        **in_each_rank("SpatialDropout{}", 0.3),
    },
    "pooling": {
        **in_each_rank("AveragePooling{}", 2),
        **in_each_rank("MaxPooling{}", 2),
        **in_each_rank("AdaptiveAveragePooling{}", 2),
        **in_each_rank("AdaptiveMaxPooling{}", 2),
        **in_each_rank("GlobalAveragePooling{}"),
        **in_each_rank("GlobalMaxPooling{}"),
        **in_each_rank("Cropping{}", 1),
        **in_each_rank("UpSampling{}"),
        **in_each_rank("ZeroPadding{}"),
    },
    "recurrent": {
        **each("SimpleRNN GRU LSTM", (2, 3), 2, dropout=0.2, recurrent_dropout=0.2, unroll=True),
        **dict.fromkeys(["SimpleRNNCell", "GRUCell", "LSTMCell", "StackedRNNCells"], as_a_cell),
        "RNN": on((2, 3), lambda: layers.SimpleRNNCell(2)),
        "Bidirectional": on((2, 3), lambda: layers.GRU(2, unroll=True)),
        "TimeDistributed": on((2, 3), lambda: layers.Dense(2)),
    },
    "convolutional_recurrent": {
        "ConvLSTM1D": on((2, 3, 2), 1, 2),
        "ConvLSTM2D": on((2, 3, 3, 2), 1, 2),
        "ConvLSTM3D": on(FILM, 1, 2),
    },
    "attention": {
        **each("Attention AdditiveAttention", SEQUENCE, inputs=2, use_scale=True, dropout=0.2),
        "MultiHeadAttention": on(SEQUENCE, 2, 2, inputs=2, apart=True, dropout=0.2),
        "GroupedQueryAttention": on(SEQUENCE, 2, 2, 1, inputs=2, apart=True, dropout=0.2),
    },
    "embeddings": {**each("Embedding ReversibleEmbedding", (3,), 5, 2, kind="int"), "Dropout": on(VECTOR, 0.3)},
    "features": {
        "CategoryEncoding": on((3,), 5, kind="int"),
        "Hashing": on((3,), 3, kind="int"),
        "HashedCrossing": on((1,), 3, kind="int", inputs=2),
        "Discretization": on(VECTOR, [0.3, 0.6]),
        "IntegerLookup": adapted([3, 3, 1, 2], (3,), "int"),
        "StringLookup": adapted(["3", "3", "1"], (3,), "text", output_mode="count"),
        "TextVectorization": adapted(["3 1", "3 2"], (1,), "text", output_mode="tf_idf"),
        "Normalization": adapted([[0.0], [0.5]], (1,), "float"),
        "MelSpectrogram": on((32,), 16, 8, num_mel_bins=2, power_to_db=False),
        "STFTSpectrogram": on((32, 1), "magnitude", 16),
        "Rescaling": on(IMAGE, 2.0),
        "Pipeline": on(IMAGE, lambda: [layers.RandomFlip(), layers.Rescaling(2.0)]),
    },
    "colors": {
        **each("RandomBrightness RandomContrast RandomHue RandomSaturation RandomSharpness", IMAGE, 0.3, **UNIT),
        "RandomColorDegeneration": on(IMAGE, 0.3, **UNIT),
        "RandomColorJitter": on(IMAGE, brightness_factor=0.2, **UNIT),
        "RandomGrayscale": held(),
        "RandomPosterization": on(IMAGE, 4, **UNIT),
        "Solarization": on(IMAGE, 0.2, 0.2, **UNIT),
    },
    "histograms": {
        "ContrastLimitedAdaptiveHistogramEqualization": on(IMAGE, tile_grid_size=(2, 2), **UNIT),
        **each("AutoContrast RandomInvert", IMAGE, **UNIT),
        "Equalization": held(**UNIT),
    },
    "geometry": {
        **each("CenterCrop Resizing", IMAGE, 4, 4),
        # Outside training it does not crop, so what follows it must take either size.
        "RandomCrop": lambda crop, features: layers.GlobalAveragePooling2D()(on(IMAGE, 4, 4)(crop, features)),
        **each("RandomFlip CutMix MixUp Mosaic RandomGaussianBlur RandomPerspective", IMAGE),
        **each("RandomElasticTransform RandomErasing", IMAGE, **UNIT),
        **each("RandomRotation RandomZoom RandomShear", IMAGE, 0.2),
        "RandomTranslation": on(IMAGE, 0.2, 0.2),
    },
    "mixtures": {
        "AugMix": on(IMAGE, num_chains=1, chain_depth=1, all_ops=False, **UNIT),
        "RandAugment": on(IMAGE, **UNIT),
    },
}
INSTALLED = {kind.__name__: kind for kind in vars(layers).values() if isinstance(kind, type)}


def model_of(group, **options):
    features = keras.Input((4,))
    outputs = [apply(INSTALLED[name], features) for name, apply in group.items() if name in INSTALLED]
    flat = [layers.Flatten()(keras.ops.cast(output, "float32")) for output in outputs]
    model = keras.Model(features, layers.Dense(1, name="out")(layers.Concatenate()(flat)))
    return harness.compiled(model, keras.optimizers.SGD(1e-4), **options)


CASES = {name: harness.Case(functools.partial(model_of, group)) for name, group in GROUPS.items()}
# Tracing these takes minutes.
for name in ("mixtures", "convolutional_recurrent"):
    CASES[name] = harness.Case(functools.partial(model_of, GROUPS[name], run_eagerly=True))
if helpers.OLD_KERAS:
    del CASES["mixtures"]  # There RandAugment shuffles a list that all its instances share, so no two fits agree.


class LayersTest(harness.ParityTest):
    def test_none_is_left_out(self):
        covered = [name for group in GROUPS.values() for name in group]
        self.assert_all_are_known(harness.public(layers, keras.Layer), covered, EXCUSED)

    @harness.each_of(CASES, "embeddings")
    @helpers.long
    def test(self, case):
        self.check(case)

    @helpers.long
    @absltest.skipIf(helpers.OLD_KERAS, "this Keras cannot train around one")
    def test_a_saved_model_as_a_layer(self):
        harness.network().export(self.dir / "exported", verbose=False)

        def model():
            inner = layers.TFSMLayer(str(self.dir / "exported"))
            features = keras.Input((4,))
            return harness.compiled(keras.Model(features, layers.Dense(1)(inner(features))))

        self.check(harness.Case(model))


if __name__ == "__main__":
    absltest.main()
