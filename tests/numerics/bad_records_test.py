"""A record that makes the input or the step raise is a fault like any other."""

import json
import pathlib
import re
import sys
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import BATCH, fit, make_model
from tf_hooks import testing
from tf_hooks.core.guard import step_halves

Guard, Saver = tf_hooks.NumericsGuard, tf_hooks.CheckpointSaverHook


def texts(*bad_batches):
    """Returns a dataset that parses its labels, and the arrays without the batches in which one does not parse."""
    x, y = helpers.data()
    labels = np.array([[repr(float(label))] for label in y[:, 0]], object)
    labels[[BATCH * batch + 2 for batch in bad_batches]] = "n/a"
    keep = ~np.isin(np.arange(len(x)) // BATCH, bad_batches)
    return tf.data.Dataset.from_tensor_slices((x, labels)).batch(BATCH).map(parse), (x[keep], y[keep])


def parse(x, labels):
    return x, tf.strings.to_number(labels)


def shards(folder, compression=""):
    paths = [str(folder / f"part{index}") for index in range(3)]
    for path, rows in zip(paths, np.split(np.hstack(helpers.data(9)), 3), strict=True):
        with tf.io.TFRecordWriter(path, compression) as writer:
            for row in rows:
                writer.write(row.tobytes())
    rows = tf.data.TFRecordDataset(paths, compression).map(
        lambda raw: tf.reshape(tf.io.decode_raw(raw, tf.float32), [5])
    )
    return rows.batch(BATCH).map(lambda rows: (rows[:, :4], rows[:, 4:])), list(map(pathlib.Path, paths))


class Indexed(keras.utils.PyDataset):
    def __init__(self, error, bad=(4,), **options):
        super().__init__(**options)
        self.arrays, self.error, self.bad = helpers.data(), error, bad

    def __len__(self):
        return 8

    def __getitem__(self, index):
        if index in self.bad:
            raise self.error
        return tuple(part[BATCH * index : BATCH * (index + 1)] for part in self.arrays)


class InputTest(helpers.TestCase):
    @parameterized.parameters(
        helpers.sample([("default", 4), ("default", 1), ("mirrored", 4)], ("default", 4), ("mirrored", 4))
    )
    def test_a_skip_leaves_no_trace_and_is_named(self, strategy, steps_per_execution):
        dirty, clean = texts(2, 3, 7)
        guarded, expected = (make_model(strategy, steps_per_execution=steps_per_execution) for _ in range(2))
        guard = Guard("skip", report_dir=self.dir)
        fit(guarded, [guard, tf_hooks.StatusHook(self.dir), Saver(self.dir, 600)], dirty, epochs=2)
        fit(expected, [tf_hooks.Hook()], clean, epochs=2)
        self.assert_same_weights(guarded, expected)
        places = [(report.step, report.epoch, report.batch) for report in guard.reports]
        self.assertEqual(places, [(3, 0, 2), (3, 0, 2), (6, 0, 5), (8, 1, 2), (8, 1, 2), (11, 1, 5)])
        self.assertRegex(
            str(guard.reports[0]), r"(?s)could not correctly convert string: n/a.*batch 3 of epoch 1.*to_number"
        )
        self.assertEqual(tf_hooks.read_status(self.dir)["faults"], 6)

    @parameterized.parameters(helpers.sample(["replay", "auto"], "replay", "auto"))
    def test_a_resume_gets_past_the_records_that_were_skipped(self, data_position):
        expected = make_model()
        fit(expected, [], texts(1)[1])
        for more in ([helpers.Pause(4)], []):
            hooks = [guard := Guard("skip"), Saver(self.dir, 600, data_position=data_position), *more]
            fit(model := make_model(), hooks, texts(1)[0])
        self.assert_same_weights(model, expected)
        self.assertEmpty(guard.reports)

    def test_max_skips_bounds_a_row_of_them_and_a_restart_skips_none_unasked(self):
        model = helpers.shared_model(steps_per_execution=4)
        fit(model, [Guard("skip", max_skips=1)], texts(1, 3, 5)[0])
        with self.assertRaisesRegex(tf_hooks.NumericsError, "max_skips=1"):
            fit(model, [Guard("skip", max_skips=1)], texts(3, 4)[0])
        for _ in range(2):
            with self.assertRaisesRegex(tf_hooks.NumericsError, "Bad record in the input, before step 4"):
                fit(helpers.shared_model(steps_per_execution=4), [Guard(), Saver(self.dir, 600)], texts(3)[0])

    @parameterized.named_parameters(
        ("payload", "", 7 * 36 + 20), ("header", "", 7 * 36), ("cut", "", None), ("gzip", "GZIP", None)
    )
    def test_a_corrupt_file_is_named_with_the_offset_and_the_loss(self, compression, place):
        data, paths = shards(self.dir, compression)
        content = paths[1].read_bytes()
        paths[1].write_bytes(
            content[: 7 * 36 + 20] if place is None else content[:place] + b"junk" + content[place + 4 :]
        )
        fit(model := helpers.shared_model(), [guard := Guard("skip")], data)
        (record,) = (report.record for report in guard.reports)
        self.assertEqual(record.file, str(paths[1]))
        self.assertRegex(str(guard.reports[0]), "The rest of this file.* is lost")
        if not compression:
            self.assertEqual((record.offset, record.bytes_lost), (7 * 36, paths[1].stat().st_size - 7 * 36))
            self.assertEqual(tf_hooks.global_step(model), 7)

    def test_a_missing_file_and_a_failing_store_are_never_skipped(self):
        data, paths = shards(self.dir)
        paths[1].unlink()
        self.assertRaises(tf.errors.NotFoundError, fit, helpers.shared_model(), [Guard("skip")], data)
        for error in (ConnectionError("reset"), MemoryError()):
            self.assertRaises(
                tf.errors.OpError, fit, helpers.shared_model(), [Guard("skip")], Indexed(error), shuffle=False
            )

    @helpers.long
    def test_a_py_dataset_goes_on_after_its_bad_batch_also_through_a_resume(self):
        expected = make_model()
        fit(expected, [], texts(4)[1], epochs=2)
        for more in ([helpers.Pause(6)], []):
            hooks = [guard := Guard("skip"), Saver(self.dir, 600), *more]
            fit(model := make_model(), hooks, Indexed(ValueError("no image")), epochs=2, shuffle=False)
        self.assert_same_weights(model, expected)
        self.assertRegex(str(guard.reports[0]), "(?s)ValueError: no image.*raise self.error")

    @helpers.long
    def test_the_workers_of_a_py_dataset_go_on_too(self):
        fit(expected := make_model(), [], texts(3, 4, 7)[1], epochs=2)
        data = Indexed(ValueError("no image"), bad=(3, 4, 7), workers=2, max_queue_size=2)
        fit(model := make_model(), [guard := Guard("skip")], data, epochs=2, shuffle=False)
        self.assert_same_weights(model, expected)
        fit(model, [guard], data, shuffle=True)
        self.assertCountEqual([report.detail[-6:] for report in guard.reports[-3:]], ["item 3", "item 4", "item 7"])

    def test_files_that_give_no_batch_are_each_named_and_end_the_run(self):
        _, paths = shards(self.dir, "GZIP")
        data = tf.data.TFRecordDataset(list(map(str, paths))).map(lambda _: (tf.zeros(4), tf.zeros(1))).batch(1)
        with self.assertRaisesRegex(tf_hooks.NumericsError, "(?s)without a batch.*compression_type"):
            fit(helpers.shared_model(), [guard := Guard("skip")], data, epochs=2)
        self.assertEqual([report.record.file for report in guard.reports], list(map(str, paths)))

    def test_a_generator_cannot_go_on_and_says_so(self):
        batches = (Indexed(ValueError("no image"))[index] for index in range(8))
        with self.assertRaisesRegex(tf_hooks.NumericsError, "A generator ends when it raises"):
            fit(helpers.shared_model(), [Guard("skip")], batches)

    def test_a_loop_skips_it_too(self):
        total = tf.Variable(0.0)
        data = texts(0, 5)[0].filter(lambda *_: True)
        hooks = [guard := Guard("skip")]
        with tf_hooks.MonitoredSession(
            lambda batch: total.assign_add(1), data, state={"total": total}, hooks=hooks
        ) as loop:
            while not loop.should_stop():
                loop.run()
        self.assertEqual((float(total), len(guard.reports)), (6, 2))


def classifier(strategy="default", **options):
    keras.utils.set_random_seed(0)
    with testing.get_strategy(strategy).scope():
        stack = [
            keras.layers.Embedding(9, 3),
            keras.layers.Flatten(),
            keras.layers.Dropout(0.2),
            keras.layers.BatchNormalization(),
        ]
        model = keras.Sequential([keras.Input((2,), dtype="int32"), *stack, keras.layers.Dense(3, "softmax")])
        model.compile("adam", "sparse_categorical_crossentropy", **options)
    return model


def tokens():
    random = np.random.default_rng(0)
    return random.integers(0, 9, (48, 2)), random.integers(0, 3, 48)


STEPS = {
    "in stretches": {"steps_per_execution": 4},
    "large": {"steps_per_execution": 4},
    "two replicas": {"strategy": "mirrored"},
    "XLA": {"jit_compile": True},
    "eager": {"run_eagerly": True},
}


class StepTest(helpers.TestCase):
    @parameterized.parameters(helpers.sample(STEPS, "in stretches", "large", "two replicas", "XLA", "eager"))
    def test_a_label_or_an_id_out_of_range_is_skipped_and_named(self, name):
        self.enter_context(mock.patch.object(step_halves, "LEAST_BYTES", 1 if name == "large" else 2**30))
        x, y = tokens()
        expected, guarded = classifier(**STEPS[name]), classifier(**STEPS[name])
        fit(expected, [tf_hooks.Hook()], tuple(np.delete(part, [*range(12, 18), *range(30, 36)], 0) for part in (x, y)))
        y[16], x[31, 1] = 77, 9
        fit(guarded, [guard := Guard("skip")], (x, y))
        self.assert_same_weights(*(helpers.all_values(model) for model in (guarded, expected)))
        found = [(report.detail, report.rows, report.source_rows) for report in guard.reports]
        label, token = "the label 77 is outside the classes 0 to 2", "the id 9 is outside the table's rows 0 to 8"
        self.assertEqual(found, [(label, [4], [16]), (token, [1], [31])])

    def test_an_assertion_leads_to_its_line(self):
        def checked(features):
            tf.debugging.assert_less(features, 100.0, "far too large")
            return features

        x, y = helpers.data()
        x[20, 1] = 200
        model = make_model(layers=lambda: [keras.layers.Lambda(checked, output_shape=(4,)), keras.layers.Dense(1)])
        fit(model, [guard := Guard("skip")], (x, y))
        self.assertEqual(tf_hooks.global_step(model), 7)
        self.assertRegex(str(guard.reports[0]), "(?s)far too large.*batch 4 of epoch 1.*assert_less")

    def test_rows_are_found_in_the_arrays_through_a_shuffle(self):
        x, y = helpers.data()
        x = x.astype("float64")
        x[[7, 40], 2] = np.nan
        fit(helpers.shared_model(), [guard := Guard("skip")], (x, y), shuffle=True, validation_split=0.125)
        self.assertEqual(sorted(row for report in guard.reports for row in report.source_rows), [7, 40])
        self.assertRegex(str(guard.reports[0]), r"at ind(ex|ices) .* in the batch, which is ind.* in your data")

    def test_bundles_hold_frozen_weights_once_and_can_be_moved(self):
        def make():
            return make_model(
                layers=lambda: [
                    keras.layers.Dense(2**15, trainable=False, activation="tanh"),
                    keras.layers.Lambda(lambda x: x[:, :2]),
                    keras.layers.Dense(1),
                ]
            )

        x, y = helpers.data()
        x[[3, 20, 40], 0] = np.nan
        fit(make(), [guard := Guard("skip", report_dir=self.dir / "run")], (x, y))
        sizes = {path.stat().st_ino: path.stat().st_size for path in self.dir.rglob("*")}
        self.assertBetween(sum(sizes.values()), 5 * 2**17, 6 * 2**17)
        moved = pathlib.Path(guard.reports[2].bundle).rename(self.dir / "moved")
        self.assertEqual(Guard.replay(moved, make()).source_rows, [40])

    def test_a_rare_class_is_learnt_and_a_wrong_feature_still_refused(self):
        random = np.random.default_rng(0)
        x, y = random.normal(size=(3200, 4)).astype("float32"), np.zeros(3200, "float32")
        y[1000::500], x[1000::500, 0], x[2222, 0] = 1, 6, 10**4
        bias = keras.initializers.Constant(-7)
        model = make_model(
            layers=lambda: [keras.layers.Dense(1, "sigmoid", kernel_initializer="zeros", bias_initializer=bias)],
            loss="binary_crossentropy",
            steps_per_execution=50,
        )
        fit(model, [guard := Guard("skip", spike_sigmas=6)], (x, y), batch_size=32)
        self.assertEqual([report.source_rows for report in guard.reports], [[2222]])


class RestartTest(helpers.TestCase):
    @parameterized.parameters("NaN", "label")
    @helpers.one_case_if_quick
    def test_a_restart_saves_just_before_the_failure_and_then_gives_up(self, kind):
        x, y = tokens()
        y, weights = np.where(np.arange(48) == 40, 77, y) if kind == "label" else y, np.ones(48)
        weights[40] = np.nan if kind == "NaN" else 1
        config, found = tf_hooks.RunConfig(self.dir), []
        for _ in range(2):
            with self.assertRaises((tf.errors.InvalidArgumentError, tf_hooks.NanLossDuringTrainingError)) as raised:
                fit(classifier(steps_per_execution=4), tf_hooks.standard_hooks(config), (x, y), sample_weight=weights)
            texts = str(raised.exception), tf_hooks.read_status(self.dir)["reason"]
            found.append((tf_hooks.latest_step(self.dir), *("restarting will not help" in text for text in texts)))
        self.assertEqual(found, [(0, False, False), (6, True, True)])

    def test_trouble_that_may_pass_is_no_reason_to_give_up(self):
        def fail(context):
            raise ConnectionError("reset")

        for _ in range(2):
            with self.assertRaises(ConnectionError) as raised:
                fit(helpers.shared_model(), [Saver(self.dir / "a", 600, resume=False), helpers.At(3, fail)])
        self.assertEqual(str(raised.exception), "reset")


SCRIPT = """
import json, sys
import tensorflow as tf, tf_hooks
from tests import helpers
from tests.numerics import bad_records_test as parts

strategy, config = tf_hooks.make_strategy(), tf_hooks.RunConfig(sys.argv[1])
x, y = parts.tokens()
y[20] = 77
labels = y.astype(str).astype(object)
labels[33] = "n/a"
def data(context):
    own = tf.data.Dataset.from_tensor_slices((x, labels)).batch(3).shard(2, context.input_pipeline_id)
    return own.map(lambda x, labels: (x, tf.strings.to_number(labels, tf.int64))).repeat()
tf_hooks.testing.get_strategy = lambda name: strategy
model = parts.classifier(steps_per_execution=4)
tf_hooks.prepare_multi_worker(model)
guards = [tf_hooks.NumericsGuard("skip")] * (sys.argv[2] == "guard")
hooks = [*tf_hooks.standard_hooks(config), *guards]
model.fit(strategy.distribute_datasets_from_function(data), steps_per_epoch=8, verbose=0, callbacks=hooks)
details = [report.detail[:36] for report in guards[0].reports]
print("RESULT", json.dumps([tf_hooks.global_step(model), details, model.weights[0].numpy().tolist()]))
"""


class ClusterTest(helpers.TestCase):
    def launch(self, *arguments):
        (self.dir / "job.py").write_text(SCRIPT)
        command = [
            "-m",
            "tf_hooks",
            "launch",
            "--workers",
            2,
            "--restarts",
            3,
            "--",
            sys.executable,
            self.dir / "job.py",
        ]
        return helpers.python(*command, self.dir / "run", *arguments, check=False, timeout=400)

    @helpers.long
    def test_one_workers_bad_records_are_skipped_by_all(self):
        done = self.launch("guard")
        self.assertEqual(done.returncode, 0, done.stdout[-4000:])
        first, second = (json.loads(text) for text in re.findall(r"RESULT (.*)", done.stdout))
        self.assertEqual(first, second)
        self.assertEqual(first[1][:2], ["the label 77 is outside the classes ", "the input raised InvalidArgumentErro"])

    @helpers.long
    def test_launch_stops_restarting(self):
        done = self.launch("no guard")
        self.assertEqual(done.stderr.count("launch: restart "), 1, done.stdout[-4000:])
        self.assertIn("has failed twice at one step", done.stderr)
        self.assertEqual(tf_hooks.latest_step(self.dir / "run"), 3)


if __name__ == "__main__":
    absltest.main()
