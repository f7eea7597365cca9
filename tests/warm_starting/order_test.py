"""Layers and weights that have only automatic names are never loaded into one another in silence."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers

X = np.ones((1, 4), "float32")


def numbered(weights):
    for number, weight in enumerate(weights):
        weight.assign(np.full(weight.shape, number, "float32"))


def numbers_in(weights):
    return [int(weight.numpy().flat[0]) for weight in weights]


def stack(count):
    return keras.Sequential([keras.Input((4,)), *(keras.layers.Dense(4) for _ in range(count))])


class OrderTest(helpers.TestCase):
    def saved(self, model, name="old.weights.h5"):
        model.save_weights(str(self.dir / name))
        return self.dir / name

    def test_two_lines_of_an_init_that_have_changed_places(self):
        class Coder(keras.Model):
            def __init__(self, *attributes):
                super().__init__()
                for attribute in attributes:
                    setattr(self, attribute, keras.layers.Dense(4))
                self(X)

            def call(self, inputs):
                return self.decoder(self.encoder(inputs))

        old = Coder("encoder", "decoder")
        path = self.saved(old)
        self.assertRaisesRegex(
            tf_hooks.WarmStartError, "ambiguous", tf_hooks.warm_start, Coder("decoder", "encoder"), path
        )
        new = Coder("encoder", "decoder")
        tf_hooks.warm_start(new, path)
        self.assert_same_weights(new, old)

    def test_a_like_layer_that_is_left_over(self):
        path = self.saved(stack(3))
        self.assertLen(tf_hooks.warm_start(stack(3), path, "dense/").loaded, 2)
        self.assertRaisesRegex(tf_hooks.WarmStartError, "order of automatic names", tf_hooks.warm_start, stack(2), path)
        self.assertLen(tf_hooks.warm_start(stack(2), path, var_name_to_prev_var_name=lambda name: None).loaded, 4)

    def test_a_list_that_is_filled_after_another_layer_was_made(self):
        def make(package, units):
            class Blocks(package.Model):
                def __init__(self):
                    super().__init__()
                    self.blocks, self.head = [], package.layers.Dense(units)
                    self.blocks.append(package.layers.Dense(4))
                    self.blocks.append(package.layers.Dense(4))

                def call(self, inputs):
                    return self.head(self.blocks[1](self.blocks[0](inputs)))

            model = Blocks()
            model(X)
            return model

        old, new = make(helpers.tf_keras(), 2), make(keras, 2)
        tf_hooks.warm_start(new, self.saved(old))
        np.testing.assert_allclose(new(X), old(X), atol=1e-6)
        # With one shape for all, nothing says which Keras' order the file has.
        path = self.saved(make(helpers.tf_keras(), 4))
        self.assertRaises(tf_hooks.WarmStartError, tf_hooks.warm_start, make(keras, 4), path)

    def test_weights_without_names_go_by_the_order_in_which_they_were_made(self):
        def make(package):
            class Shift(package.layers.Layer):
                def build(self, shape):
                    self.mean = self.add_weight(shape=(4,), trainable=False)
                    self.scale = self.add_weight(shape=(4,))

                def call(self, inputs):
                    return (inputs - self.mean) * self.scale

            model = package.Sequential([package.Input((4,)), Shift(name="shift")])
            return model, [model.layers[0].mean, model.layers[0].scale]

        (old, old_weights), (new, new_weights) = make(keras), make(helpers.tf_keras())
        numbered(old_weights)
        tf_hooks.warm_start(new, tf.train.Checkpoint(model=old).save(self.dir / "old"))
        self.assertEqual(numbers_in(new_weights), [0, 1])

    def test_idf_weights_are_used_or_said_not_to_be(self):
        def make(package, texts):
            layer = package.layers.TextVectorization(output_mode="tf_idf", name="words")
            layer.adapt(texts)
            return package.Sequential([package.Input((1,), dtype="string"), layer, package.layers.Dense(1, name="out")])

        old_texts, new_texts, text = ["a a a a b", "a b c", "a"], ["a a a b b c"], tf.constant([["a b c"]])
        old, new = make(keras, old_texts), make(keras, new_texts)
        tf_hooks.warm_start(new, self.saved(old))
        np.testing.assert_array_equal(new(text), old(text))
        path = self.saved(make(helpers.tf_keras(), old_texts))
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "needs the old idf weights"):
            tf_hooks.warm_start(make(helpers.tf_keras(), new_texts), path)


if __name__ == "__main__":
    absltest.main()
