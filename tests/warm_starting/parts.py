"""Small models for the tests of warm starts."""

import keras
import numpy as np


def stack(shape, *layers, package=keras, **options):
    return package.Sequential([package.Input(shape), *layers], **options)


def randomized(model):
    model.set_weights([np.random.default_rng(i).uniform(0.1, 1, w.shape) for i, w in enumerate(model.weights)])
    return model


def predictions(model):
    return np.asarray(model(np.random.default_rng(0).normal(size=(2, *model.input_shape[1:])).astype("float32")))
