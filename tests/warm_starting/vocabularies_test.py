import signal
import threading
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tf_hooks import testing
from tf_hooks.warm_starting import assignment

SAVER = helpers.DATA / "checkpoints/tf1_saver"
TOKENS = ["new york", "a\u2028b", "c\x0c", " ", "東京"]


class VocabulariesTest(helpers.TestCase):
    def remap(self, info, old_rows, new_rows, width=1):
        np.savez(self.dir / "m.npz", table=np.arange(1, old_rows + 1, dtype="float32")[:, None].repeat(width, 1))
        table = tf.Variable(tf.fill((new_rows, width), 9.0))
        tf_hooks.warm_start({"table": table}, self.dir / "m.npz", None, {"table": info})
        return table.numpy().squeeze().tolist()

    @parameterized.product(
        row=helpers.reference("checkpoints/tf1_saver/expected.json"), strategy=["default", "mirrored"]
    )
    def test_matches_estimator(self, row, strategy):
        infos = {}
        if "vocab_info" in row:
            paths = {name: SAVER / row["vocab_info"][name] for name in ("new_vocab", "old_vocab")}
            backup = keras.initializers.Constant(row["backup_constant"])
            infos[row["variable"]] = tf_hooks.VocabInfo(**{**row["vocab_info"], **paths}, backup_initializer=backup)
        with testing.get_strategy(strategy).scope():
            variable = tf.Variable(tf.zeros(np.shape(row["expected"])), name=row["variable"])
        tf_hooks.warm_start([variable], SAVER, var_name_to_vocab_info=infos)
        for copy in testing.get_strategy(strategy).experimental_local_results(variable):
            np.testing.assert_array_equal(copy, np.float32(row["expected"]))

    @parameterized.product(encoding=["utf-8", "utf-8-sig", "utf-16", "utf-16-le"], end=["\n", "\r\n"], last=[0, 1, 3])
    def test_files_as_people_save_them(self, encoding, end, last):
        (self.dir / "old.txt").write_bytes((end.join(TOKENS) + end * last).encode(encoding))
        self.assertEqual(
            self.remap(tf_hooks.VocabInfo(TOKENS[::-1], 5, 1, self.dir / "old.txt"), 5, 6), [5, 4, 3, 2, 1, 0]
        )

    @parameterized.parameters((2**30, [[9], [9]]), (0, [[2], [1]]))
    def test_ctrl_c_in_a_remap_leaves_all_or_nothing(self, large_bytes, expected):
        np.savez(self.dir / "m.npz", first=np.float32([[1], [2]]), second=np.float32([[1], [2]]))
        tables = {name: tf.Variable([[9.0], [9.0]]) for name in ("first", "second")}
        infos = dict.fromkeys(tables, tf_hooks.VocabInfo(["b", "a"], 2, 0, ["a", "b"]))
        take, interrupts = np.take, [signal.SIGINT]

        def interrupted(*arguments, **options):
            if interrupts:
                signal.pthread_kill(threading.main_thread().ident, interrupts.pop())
            return take(*arguments, **options)

        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        with (
            mock.patch.object(np, "take", interrupted),
            mock.patch.object(assignment, "_LARGE_TABLE_BYTES", large_bytes),
        ):
            self.assertRaises(KeyboardInterrupt, tf_hooks.warm_start, tables, self.dir / "m.npz", None, infos)
        self.assertEqual([table.numpy().tolist() for table in tables.values()], [expected] * 2)

    @parameterized.parameters(
        ('["a", "b", "c"]', [3, 1]), ('{"c": 1, "b": 2, "a": 0}', [2, 1]), ('{\n "a": 1,\n "c": 2\n}\n', [3, 2])
    )
    def test_json(self, text, expected):
        (self.dir / "vocab.json").write_text(text, encoding="utf-8-sig")
        self.assertEqual(self.remap(tf_hooks.VocabInfo(["c", "a"], 2, 0, self.dir / "vocab.json"), 3, 2), expected)

    @parameterized.parameters(
        ("v.txt", "", "is empty"),
        ("v.txt", "\ufeff\r\n\r\n", "is empty"),
        ("v.json", "{}", "is empty"),
        ("v.json", '{"a": 0, "b"', "not valid JSON"),
        ("v.json", '{"a": 0, "b": 0}', "index 0 to 'a' and to 'b'"),
        ("v.json", '{"a": 0, "a": 1}', "Each token may stand once"),
        ("v.json", '{"a": 99999999999}', "no index"),
        ("v.json", '{"version": "1.0", "model": {}}', "maps 'version' to '1.0'"),
        ("v.json", '[["a", 0.5]]', "no token"),
    )
    def test_a_file_with_no_usable_tokens(self, name, text, message):
        (self.dir / name).write_text(text, encoding="utf-8")
        with self.assertRaisesRegex(tf_hooks.WarmStartError, message):
            self.remap(tf_hooks.VocabInfo(["a", "b"], 2, 0, self.dir / name), 2, 2)

    def test_the_error_is_short_and_a_shared_oov_slot_does_not_count(self):
        new, old = (keras.layers.StringLookup(vocabulary=[letter * 9999]) for letter in "ab")
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "^.{,99}share no token.{,200}$"):
            self.remap(tf_hooks.VocabInfo(new, 2, 0, old), 2, 2)

    @parameterized.parameters(
        (["a", "b", "a"], 3, ["a", "b"], "'a' on line 1 and again on line 3"),
        (["a", "b"], 3, ["a", "b"], "ends at line 2"),
        (["a", "b"], 2, ["a", "b"], "the variable has 3"),
        (["a", "b", "c"], 3, ["a", "b", "c"], "line 3 has no values"),
    )
    def test_errors_give_the_line(self, new, size, old, message):
        with self.assertRaisesRegex(tf_hooks.WarmStartError, message):
            self.remap(tf_hooks.VocabInfo(new, size, 0, old), 2, 3)

    @parameterized.parameters(
        ("TextVectorization", ["b a", "c b"], {"output_sequence_length": 2}),
        ("TextVectorization", ["b a", "c b"], {"output_mode": "tf_idf", "pad_to_max_tokens": True}),
        ("IntegerLookup", [[7, 3], [9, 7]], {}),
    )
    def test_a_layer_that_has_no_tokens_gets_those_of_the_source(self, kind, rows, options):
        data = tf.constant(rows)

        def build(max_tokens=6):
            keras.utils.set_random_seed(0)
            lookup = getattr(keras.layers, kind)(max_tokens=max_tokens, **options)
            table = keras.layers.Dense(2) if "output_mode" in options else keras.layers.Embedding(6, 2)
            model = keras.Sequential([keras.Input(data.shape[1:], dtype=data.dtype.name), lookup, table])
            model.compile("sgd", lambda _, outputs: keras.ops.sum(outputs**2))
            return model

        trained, served = build(), build()
        trained.layers[0].adapt(data)
        source = tf.data.Dataset.from_tensors((data, [0.0, 0.0]))
        trained.fit(source, verbose=0, callbacks=[tf_hooks.CheckpointSaverHook(self.dir, 600)])
        tf_hooks.warm_start(served, self.dir)
        (resumed := build()).layers[0].adapt(data[::-1][:1])
        saver = tf_hooks.CheckpointSaverHook(self.dir / "branch", 600, start_from=self.dir / "model.ckpt-1")
        resumed.fit(source, verbose=0, epochs=2, callbacks=[saver, tf_hooks.StopAtStepHook(num_steps=0)])
        for model in (served, resumed):
            np.testing.assert_array_equal(model.predict(data, verbose=0), trained.predict(data, verbose=0))
        if "output_mode" not in options:
            before = (small := build(max_tokens=3)).get_weights()
            self.assertRaisesRegex(tf_hooks.WarmStartError, "cannot take those", tf_hooks.warm_start, small, self.dir)
            np.testing.assert_equal(small.get_weights(), before)

    def test_layers_keep_their_mask_and_oov_slots(self):
        strings, integers = keras.layers.StringLookup, keras.layers.IntegerLookup
        cases = [
            (
                keras.layers.TextVectorization(vocabulary=["b", "c"]),
                strings(vocabulary=["a", "b"], oov_token="?"),
                [0, 1, 3, 0],
            ),
            (
                strings(vocabulary=["b"], num_oov_indices=2),
                strings(vocabulary=["b"], num_oov_indices=2, mask_token=""),
                [2, 3, 4],
            ),
            (strings(vocabulary=["b"], num_oov_indices=2), strings(vocabulary=["b"], num_oov_indices=3), [0, 0, 4]),
            (integers(vocabulary=[7, 5], mask_token=0), integers(vocabulary=[5, 7], mask_token=0), [1, 2, 4, 3]),
        ]
        for new, old, expected in cases:
            info = tf_hooks.VocabInfo(new, new.vocabulary_size(), 0, old)
            self.assertEqual(self.remap(info, old.vocabulary_size(), len(expected)), expected)

    @parameterized.parameters(keras.initializers.HeNormal(0), tf.compat.v1.variance_scaling_initializer(2.0, seed=0))
    def test_new_rows_get_the_scale_of_the_whole_table(self, initializer):
        tokens = list(range(1000))
        table = self.remap(
            tf_hooks.VocabInfo(tokens, 1000, 0, tokens[:900], backup_initializer=initializer), 900, 1000, 64
        )
        self.assertAlmostEqual(np.std(table[900:]) / np.sqrt(2 / 1000), 1, delta=0.05)

    def test_an_output_layer_with_its_bias_and_slots(self):
        old = helpers.make_model(layers=lambda: [keras.layers.Dense(2, name="out")])
        helpers.fit(old, [tf_hooks.CheckpointSaverHook(self.dir, save_steps=99)])
        new = helpers.make_model(layers=lambda: [keras.layers.Dense(3, name="out")])
        info = tf_hooks.VocabInfo(["b", "c", "a"], 3, 0, ["a", "b"], axis=1)
        report = tf_hooks.warm_start(new, self.dir, None, {"out/kernel": info, "out/bias": info}, training_state=True)
        self.assertEqual(report.remapped["out/bias"], (2, 1))
        for found, was in zip(
            [*new.weights, *new.optimizer.variables[2:]], [*old.weights, *old.optimizer.variables[2:]], strict=True
        ):
            np.testing.assert_array_equal(found.numpy()[..., [2, 0]], was)
            self.assertFalse(found.numpy()[..., 1].any())


if __name__ == "__main__":
    absltest.main()
