"""What follows new data: vocabularies, best exports and patience."""

import json

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.core.resume import parts

MONDAY, TUESDAY = ["red", "green", "blue"], ["cyan", "blue", "red", "green"]


def words(tokens, package=keras, *, adapted=False, in_the_model=True, head=lambda layers, size: [layers.Flatten()]):
    """Returns a model with a row for each token, its lookup layer and its data."""
    package.utils.set_random_seed(0)
    layers = package.layers
    lookup = layers.StringLookup(vocabulary=None if adapted else tokens, name="words")
    if adapted:
        lookup.adapt(np.repeat(tokens, np.arange(len(tokens), 0, -1)))
    data = tf.data.Dataset.from_tensor_slices((np.array(tokens, object)[:, None], np.float32([*map(len, tokens)])))
    front = [package.Input((1,), dtype="string"), lookup] if in_the_model else [package.Input((1,), dtype="int64")]
    size = lookup.vocabulary_size()
    model = package.Sequential([*front, layers.Embedding(size, 1, name="table"), *head(layers, size)])
    model.compile(package.optimizers.Adam(0.1), "mse", jit_compile=False)
    data = data.batch(2)
    return model, lookup, data if in_the_model else data.map(lambda text, y: (lookup(text), y))


def by_token(lookup, values):
    return dict(zip(map(str, lookup.get_vocabulary()), np.ravel(values).tolist(), strict=True))


class AtTheStart(tf_hooks.Hook):
    def after_create_session(self, session, coord):
        self.values = {name: np.array(parts[0]) for name, parts in session.state.snapshot().items()}

    def end(self, session):
        self.at_the_end = {name: np.array(parts[0]) for name, parts in session.state.snapshot().items()}


class VocabularyTest(parts.TestCase):
    @parameterized.parameters(("keras", True), ("keras", False), ("tf_keras", True))
    @helpers.one_case_if_quick
    def test_each_token_keeps_its_row_and_its_slots(self, package, in_the_model):
        package, days = keras if package == "keras" else helpers.tf_keras(), []
        for tokens in (MONDAY, TUESDAY):
            model, lookup, data = words(tokens, package, in_the_model=in_the_model)
            fresh = by_token(lookup, model.get_layer("table").get_weights()[0])
            hooks = [seen := AtTheStart(every_n_steps=99), parts.Saver(self.folder, 600, on_new_data="continue")]
            helpers.fit(model, hooks, data)
            days.append((lookup, seen))
        (old, monday), (new, tuesday) = days
        tables = [name for name, value in monday.at_the_end.items() if "table/" in name]
        self.assertLen(tables, 3)
        for name in tables:
            expected = {**by_token(old, monday.at_the_end[name]), "cyan": 0 if "optimizer" in name else fresh["cyan"]}
            self.assertEqual(by_token(new, tuesday.values[name]), expected, name)
        self.assertEqual((new.get_vocabulary()[1:], tf_hooks.latest_step(self.folder)), (TUESDAY, 4))

    def test_a_table_that_is_not_evident_is_refused(self):
        def language_model(layers, size):
            return [layers.Dense(size)]

        def start(tokens):
            model, _, data = words(tokens, head=language_model)
            helpers.fit(model, [parts.Saver(self.folder, 600, on_new_data="continue")], data.unbatch().batch(1))

        start(MONDAY)
        self.assertRaisesRegex(ValueError, "vocabulary of words has changed.*VocabInfo", start, TUESDAY)
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "words has another vocabulary.*VocabInfo"):
            tf_hooks.warm_start(words(["blue", "red", "green"], head=language_model)[0], self.folder)

    @parameterized.parameters(("run", False), ("old.keras", False), ("old.keras", True), ("old.h5", False))
    def test_a_warm_start_remaps_by_itself(self, source, adapted):
        old, old_lookup, data = words(MONDAY, adapted=adapted)
        helpers.fit(old, [parts.Saver(self.folder, 600)], data)
        if source != "run":
            old.save(self.dir / source)
        for tokens in (MONDAY, MONDAY[::-1], TUESDAY):
            new, lookup, _ = words(tokens, adapted=adapted)
            expected = {**by_token(lookup, new.get_weights()[0]), **by_token(old_lookup, old.get_weights()[0])}
            report = tf_hooks.warm_start(new, self.dir / source)
            self.assertEqual(by_token(lookup, new.get_weights()[0]), expected)
        self.assertEqual(report.remapped, {"table/embeddings": (4, 1)})

    def test_a_warm_start_follows_a_text_vectorization_and_a_lookup_in_the_input(self):
        def texts(sample):
            vectorize = keras.layers.TextVectorization(6, output_sequence_length=1)
            vectorize.adapt([sample])
            table = keras.layers.Embedding(6, 1, name="table")
            return keras.Sequential([keras.Input((), dtype="string"), vectorize, table])

        old, new, colours = (
            texts("red red red green green blue"),
            texts("blue blue cyan red"),
            tf.constant(["red", "blue"]),
        )
        old.save(self.dir / "old.keras")
        tf_hooks.warm_start(new, self.dir / "old.keras")
        np.testing.assert_array_equal(new(colours), old(colours))

        old, old_lookup, data = words(MONDAY, in_the_model=False)
        helpers.fit(old, [parts.Saver(self.folder, 600)], data)
        new, lookup, data = words(TUESDAY, in_the_model=False)
        with self.assertWarnsRegex(UserWarning, "table/embeddings is loaded by position"):
            tf_hooks.warm_start(old, self.folder)
        helpers.fit(new, [tf_hooks.WarmStartHook(self.folder), parts.Stop(0)], data)
        np.testing.assert_array_equal(new(lookup(colours[:, None])), old(old_lookup(colours[:, None])))


class ComparisonsTest(parts.TestCase):
    def day(self, number, held_out, *hooks, epochs=1):
        config, exporter = tf_hooks.RunConfig(self.folder), tf_hooks.BestExporter(format="keras", exports_to_keep=None)
        evaluator = tf_hooks.InMemoryEvaluatorHook(held_out, every_n_iter=4, exporters=[exporter])
        hooks = [*tf_hooks.standard_hooks(config), evaluator, *hooks]
        saver = {"on_new_data": "continue"}
        return self.start(lambda: helpers.data(seed=number), hooks=hooks, saver=saver, epochs=epochs)

    def exported(self):
        records = sorted(self.folder.glob("export/best_exporter/*/tf_hooks_export.json"))
        return [json.loads(path.read_text())["step"] for path in records]

    @parameterized.parameters(9, 0)
    @helpers.one_case_if_quick
    def test_a_best_export_is_compared_only_on_the_same_data(self, shift):
        x, y = helpers.data(2)
        self.day(0, (x, y))
        before = self.exported()
        self.day(1, lambda: (x, y + shift))
        self.assertEqual(before, [0, 4, 8])
        # The first evaluation of a day is of the weights that the last has ended with.
        self.assertEqual(self.exported().count(8), 2 if shift else 1)

    def test_patience_starts_again_on_other_data(self):
        def patience():
            config = tf_hooks.RunConfig(self.folder)
            return tf_hooks.stop_if_no_decrease_hook(config, "loss", 8, min_delta=1e3, run_every_steps=1)

        x, y = helpers.data(2)
        self.assertEqual(self.day(0, (x, y), patience(), epochs=9).step, 8)
        self.assertEqual(self.day(1, (x, y + 9), patience(), epochs=9).step, 20)

    def test_patience_starts_again_when_only_the_evaluation_data_changes(self):
        config, (x, y) = tf_hooks.RunConfig(self.folder), helpers.data(2)
        for shift, pause in ((0, [parts.Pause(6)]), (9, [])):
            patience = tf_hooks.stop_if_no_decrease_hook(config, "loss", 8, min_delta=1e3, run_every_steps=1)
            last = self.day(0, (x, y + shift), patience, *pause, epochs=9)
        self.assertEqual(last.step, 16)

    def test_keras_callbacks_forget_their_best_on_other_validation_data(self):
        x, y = helpers.data(1)
        for shift, epochs in ((0, 2), (9, 9)):
            patience = keras.callbacks.EarlyStopping(min_delta=1e3, patience=2)
            with self.warnings_about(""):
                last = self.start(helpers.data, hooks=[patience], epochs=epochs, validation_data=(x, y + shift))
        self.assertEqual(last.step, 8 * 5)


if __name__ == "__main__":
    absltest.main()
