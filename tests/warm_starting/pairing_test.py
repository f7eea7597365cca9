"""A warm start or a resume pairs each weight rightly, or refuses."""

import json

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit


def two_layers(*, swapped):
    first, second = [keras.layers.Dense(4) for _ in range(2)][:: -1 if swapped else 1]
    inputs = keras.Input((4,))
    model = keras.Model(inputs, second(first(inputs)))
    model.compile("sgd", "mse")
    return model


def two_towers(suffix, *, swapped=False):
    inputs = {name: keras.Input((4,), name=name) for name in ("user", "item")}
    towers = [keras.layers.Dense(3, name=f"{name}_{suffix}")(tensor) for name, tensor in inputs.items()]
    score = keras.layers.Dot(-1)(towers[:: -1 if swapped else 1])
    return keras.Model(inputs, keras.layers.Dense(1, name=f"head_{suffix}")(score))


class OrderTest(helpers.TestCase):
    @parameterized.parameters("old.h5", "old.keras")
    def test_renamed_branches_of_the_same_shapes_are_refused(self, name):
        (old := two_towers("old")).save(self.dir / name)
        new = two_towers("new", swapped=True)
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "_new/kernel is ambiguous") as caught:
            tf_hooks.warm_start(new, self.dir / name)
        self.assertNotIn("head_new", str(caught.exception))
        tf_hooks.warm_start(new, self.dir / name, var_name_to_prev_var_name=lambda name: name.replace("_new", "_old"))
        rows = {"user": np.ones((1, 4)), "item": np.arange(4.0)[None]}
        np.testing.assert_array_equal(new(rows), old(rows))

    def test_unnamed_layers_that_are_made_in_another_order_are_refused(self):
        saver = tf_hooks.CheckpointSaverHook(self.dir / "run", 600)
        fit(old := two_layers(swapped=False), [saver, helpers.Pause(2)])
        old.save(self.dir / "old.h5")
        for source in ("run", "old.h5"):
            with self.assertRaisesRegex(tf_hooks.WarmStartError, "is ambiguous.*var_name_to_prev_var_name"):
                tf_hooks.warm_start(two_layers(swapped=True), self.dir / source)
            tf_hooks.warm_start(same := two_layers(swapped=False), self.dir / source)
            self.assert_same_weights(same, old)
        self.assertRaisesRegex(ValueError, "make the layers in the old order", fit, two_layers(swapped=True), [saver])

    def test_a_takeover_gets_the_count_of_the_optimizer_that_trained_its_weights(self):
        parts, tf_keras = {}, helpers.tf_keras()
        for name, updates in (("critic", 10), ("generator", 2)):
            part = parts[name] = tf_keras.Sequential([tf_keras.Input((4,)), tf_keras.layers.Dense(updates)])
            optimizer = parts[f"{name}_optimizer"] = tf_keras.optimizers.legacy.Adam()
            for _ in range(updates):
                optimizer.apply_gradients([(tf.ones_like(weight), weight) for weight in part.weights])
        tf.train.Checkpoint(**parts).save(str(self.dir / "ckpt"))
        for name, updates in (("critic", 10), ("generator", 2)):
            model = helpers.make_model(layers=lambda units=updates: [keras.layers.Dense(units)])
            tf_hooks.warm_start(model, self.dir, prefix=f"{name}/", training_state=True)
            self.assertEqual(tf_hooks.global_step(model), updates)
            momentum = parts[f"{name}_optimizer"].get_slot(parts[name].weights[0], "m")
            np.testing.assert_array_equal(model.optimizer._momentums[0], momentum)


class VocabularyTest(helpers.TestCase):
    @parameterized.parameters(
        (json.dumps(json.dumps({"config": {"word_index": "{}"}})), 1, "JSON inside a JSON string"),
        ("red 17\nblue 4\n", 2, "ends in a number, as 'red 17' does"),
        ("red\nblue\n", 3, "has 2 tokens, and the old table has 3.*old_vocab_size=2"),
        ("rot\nblau\n", 2, "share no token"),
    )
    def test_a_file_that_would_mispair_the_table_is_refused(self, text, rows, message):
        (self.dir / "tokens").write_text(text)
        np.savez(self.dir / "old.npz", table=np.zeros((rows, 1), "float32"))
        table, info = tf.Variable(tf.ones((2, 1))), tf_hooks.VocabInfo(["blue", "red"], 2, 0, self.dir / "tokens")
        with self.assertRaisesRegex(tf_hooks.WarmStartError, message):
            tf_hooks.warm_start({"table": table}, self.dir / "old.npz", var_name_to_vocab_info={"table": info})
        self.assertEqual(table.numpy().tolist(), [[1], [1]])

    @helpers.long
    def test_tf_keras_gets_the_idf_weights_of_the_source(self):
        tf_keras, texts = helpers.tf_keras(), tf.constant([["a b c"], ["c c"]])

        def build(sample):
            vectors = tf_keras.layers.TextVectorization(output_mode="tf_idf")
            vectors.adapt(sample)
            model = tf_keras.Sequential([tf_keras.Input((1,), dtype="string"), vectors, tf_keras.layers.Dense(1)])
            model.compile("sgd", "mse")
            return model

        old = build(["a a b", "a c", "a b", "a"])
        old.fit(texts, tf.ones((2, 1)), verbose=0, callbacks=[tf_hooks.CheckpointSaverHook(self.dir / "run", 600)])
        old.save(self.dir / "old.keras")
        for source, sample in (("run", ["a a a a a b b b c c", "c"]), ("old.keras", ["c c c b b a", "c", "b"])):
            tf_hooks.warm_start(new := build(sample), self.dir / source)
            np.testing.assert_allclose(new(texts), old(texts), atol=1e-6)


if __name__ == "__main__":
    absltest.main()
