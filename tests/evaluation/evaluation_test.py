import json
import random

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model, shared_model

HELD_OUT = helpers.data(3, seed=9)


class AlwaysNoisy(keras.layers.Dropout):
    def call(self, inputs, training=None):
        return super().call(inputs, training=True)


def averaged():
    return keras.optimizers.Adam(0.05, use_ema=True, ema_momentum=0.8)


class InMemoryTest(helpers.TestCase):
    def test_a_metric_whose_result_is_its_variable_gives_that_of_the_evaluation(self):
        class Rows(keras.metrics.Sum):
            def update_state(self, y_true, y_pred, sample_weight=None):
                super().update_state(tf.shape(y_true)[0])

            def result(self):
                return self.total

        hook = tf_hooks.InMemoryEvaluatorHook(HELD_OUT, every_n_iter=4, output_dir=self.dir)
        fit(make_model(metrics=[Rows("rows")]), [hook])
        results = tf_hooks.read_eval_metrics(self.dir)
        self.assertEqual({step: one["rows"] for step, one in results.items()}, {0: 18, 4: 18, 8: 18})

    @parameterized.parameters("default", "mirrored")
    @helpers.one_case_if_quick
    def test_training_is_untouched(self, strategy):
        def run(hooks):
            model = make_model(
                strategy,
                layers=lambda: [
                    keras.layers.Dense(5),
                    keras.layers.BatchNormalization(),
                    AlwaysNoisy(0.5),
                    keras.layers.Dense(1),
                ],
            )
            return fit(model, hooks, epochs=2).history, model.get_weights(), random.random(), np.random.rand()

        def shuffling_input():
            return tuple(np.random.permutation(part) for part in HELD_OUT)

        bare, hooked = (
            run([]),
            run([hook := tf_hooks.InMemoryEvaluatorHook(shuffling_input, every_n_iter=5, output_dir=self.dir)]),
        )
        self.assertEqual((hooked[0], *hooked[2:]), (bare[0], *bare[2:]))
        self.assert_same_weights(hooked[1], bare[1])
        self.assertEqual(list(hook.results), [0, 5, 10, 15, 16])
        self.assertEqual(tf_hooks.read_eval_metrics(self.dir), hook.results)

    def test_it_uses_the_averaged_weights_and_runs_its_own_hooks(self):
        model, fetch = (
            make_model("mirrored", averaged, steps_per_execution=4),
            helpers.Fetch(["predictions", "global_step"]),
        )
        start = np.mean((model(HELD_OUT[0]) - HELD_OUT[1]) ** 2)
        hook = tf_hooks.InMemoryEvaluatorHook(
            tf.data.Dataset.from_tensor_slices(HELD_OUT).batch(6).repeat(), 3, hooks=[fetch]
        )
        with self.warnings_about(""):
            fit(model, [hook])
        self.assertAlmostEqual(hook.results[0]["loss"], start, places=5)
        self.assertAlmostEqual(hook.results[8]["loss"], np.mean((model(HELD_OUT[0]) - HELD_OUT[1]) ** 2), places=5)
        np.testing.assert_allclose(fetch.seen[3][0], model(HELD_OUT[0][12:]), atol=1e-5)
        self.assertEqual(fetch.seen[3][1], 8)

    def test_results_of_a_lost_run_are_dropped(self):
        def hooks(every):
            return [
                tf_hooks.InMemoryEvaluatorHook(HELD_OUT, every_n_iter=every, output_dir=self.dir / "eval"),
                tf_hooks.CheckpointSaverHook(self.dir, save_steps=4),
            ]

        fit(shared_model(), [*hooks(3), tf_hooks.StopAtStepHook(6)])
        for path in self.dir.glob("model.ckpt-6.*"):  # As if a kill had come before that save.
            path.unlink()
        self.assertEqual(list(tf_hooks.read_eval_metrics(self.dir / "eval")), [0, 3, 6])
        fit(shared_model(), [*(resumed := hooks(3)), tf_hooks.StopAtStepHook(last_step=5)])
        self.assertEqual(
            [list(tf_hooks.read_eval_metrics(self.dir / "eval")), list(resumed[0].results)], [[0, 3, 5]] * 2
        )


class ExportersTest(helpers.TestCase):
    @helpers.long
    def test_exports_load_in_a_fresh_process_without_tf_hooks(self):
        model = make_model("mirrored", averaged, rich=True)

        @tf.function(input_signature=[tf.TensorSpec([None], tf.string, "examples")])
        def from_examples(examples):
            return {"y": model(tf.io.parse_example(examples, {"x": tf.io.FixedLenFeature([4], tf.float32)})["x"])}

        feature = tf.train.Feature(float_list=tf.train.FloatList(value=HELD_OUT[0][0]))
        example = tf.train.Example(features=tf.train.Features(feature={"x": feature})).SerializeToString()
        from_examples([example])
        (self.dir / "labels.txt").write_text("a")
        exporters = [
            tf_hooks.LatestExporter("plain", exports_to_keep=1, as_text=True),
            tf_hooks.FinalExporter(
                "examples", signatures=from_examples, assets_extra={"sub/labels.txt": self.dir / "labels.txt"}
            ),
            tf_hooks.FinalExporter("file", format="keras"),
        ]
        fit(model, [tf_hooks.InMemoryEvaluatorHook(HELD_OUT, output_dir=self.dir, exporters=exporters)])
        (plain,), (examples,), (file,) = (
            list((self.dir / "export" / name).iterdir()) for name in ("plain", "examples", "file")
        )
        code = f"""
import json, sys; sys.modules["tf_hooks"] = None
import keras, tensorflow as tf
x = tf.constant({HELD_OUT[0][:1].tolist()})
plain, examples = map(tf.saved_model.load, {[str(plain), str(examples)]!r})
served = examples.signatures["serving_default"](examples=tf.constant([{example!r}]))["y"]
found = plain.serve(x), served, keras.saving.load_model({str(file / "model.keras")!r})(x)
print(json.dumps([float(y[0, 0]) for y in found]))"""
        np.testing.assert_allclose(
            json.loads(helpers.python("-c", code).stdout), [model(HELD_OUT[0][:1])[0, 0]] * 3, atol=1e-6
        )
        self.assertEqual((examples / "assets.extra/sub/labels.txt").read_text(), "a")

    @parameterized.parameters("", "ram:/")
    def test_the_best_outlives_a_restart_and_is_never_nan(self, scheme):
        state, root = helpers.state_of(shared_model()), scheme + str(self.dir)
        tf.io.gfile.makedirs(f"{root}/best_exporter/7")
        tf.io.gfile.GFile(f"{root}/best_exporter/7/mine", "w").write("mine")
        losses = [np.nan, 3.0, 4.0, 2.0, np.nan, 2.5, 1.0]
        made = [
            tf_hooks.BestExporter(exports_to_keep=2, format="keras").export(
                state, root, step, {"loss": loss}, final=False
            )
            for step, loss in enumerate(losses)
        ]
        self.assertEqual([loss for loss, path in zip(losses, made, strict=True) if path], [3, 2, 1])
        self.assertEqual([tf.io.gfile.exists(f"{path}/model.keras") for path in made if path], [False, True, True])
        self.assertTrue(tf.io.gfile.exists(f"{root}/best_exporter/7/mine"))

    def test_a_failed_export_leaves_nothing(self):
        broken = tf.function(lambda x: 1 / 0, input_signature=[tf.TensorSpec([])])
        with self.assertRaises(ZeroDivisionError):
            tf_hooks.LatestExporter("a", signatures=broken).export(
                helpers.state_of(shared_model()), str(self.dir), 1, {}, final=False
            )
        self.assertEqual(list((self.dir / "a").iterdir()), [])

    def test_the_export_of_a_later_release_is_refused_and_stays(self):
        record = self.dir / "a/7/tf_hooks_export.json"
        record.parent.mkdir(parents=True)
        record.write_text(json.dumps({"version": 2, "step": 1, "metrics": {}}))
        exporter = tf_hooks.LatestExporter("a", format="keras", exports_to_keep=1)
        with self.assertRaisesRegex(tf_hooks.FormatVersionError, "Upgrade"):
            exporter.export(helpers.state_of(shared_model()), str(self.dir), 2, {}, final=False)
        self.assertEqual(list((self.dir / "a").iterdir()), [record.parent])

    def test_mistakes(self):
        self.assertRaisesRegex(ValueError, "no slash", tf_hooks.LatestExporter, "../up")
        self.assertRaisesRegex(
            TypeError, "input_signature", tf_hooks.LatestExporter, "a", signatures=tf.function(lambda x: x)
        )
        self.assertRaisesRegex(
            ValueError, "different names", tf_hooks.EvalSpec, HELD_OUT, exporters=[tf_hooks.BestExporter()] * 2
        )
        with self.assertRaisesRegex(ValueError, "'acc'.*gave 'loss'"):
            tf_hooks.BestExporter(compare_fn=lambda a, b: b["acc"] > a["acc"]).export(
                None, str(self.dir), 1, {"loss": 1.0}, final=False
            )


class SlipsTest(helpers.TestCase):
    def test_a_list_in_place_of_the_tuple(self):
        evaluator = tf_hooks.InMemoryEvaluatorHook(list(helpers.data(1)))
        self.assertRaisesRegex(ValueError, r"Pass the tuple \(x, y\)", helpers.fit, helpers.shared_model(), [evaluator])

    def test_a_stop_that_reads_another_folder_than_a_named_evaluator_writes(self):
        stop = tf_hooks.stop_if_lower_hook(tf_hooks.RunConfig(self.dir), "loss", 99, run_every_steps=1)
        with self.warnings_about("eval_held_out") as warned:
            helpers.fit(
                helpers.shared_model(), [tf_hooks.InMemoryEvaluatorHook(helpers.data(1), name="held_out"), stop]
            )
        self.assertLen(warned, 1)


if __name__ == "__main__":
    absltest.main()
