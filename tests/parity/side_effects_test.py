"""Ways in which users bend `fit`, and the few in which we differ from it on purpose."""

import json

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow.tsl.profiler.protobuf import xplane_pb2

import tf_hooks
from tests import helpers
from tests.helpers import Fetch, fit, make_model, shared_model
from tf_hooks import testing

Saver, Stop, callbacks = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook, keras.callbacks


class Wrapping(callbacks.Callback):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def set_model(self, model):
        super().set_model(model)
        self.inner.set_model(model)


class Clipping(keras.Sequential):
    def make_train_function(self, force=False):
        super().make_train_function(force)
        inner = self.train_function
        self.train_function = lambda iterator: (inner(iterator), self.weights[0].assign(self.weights[0] / 2))[0]


class OtherStep(keras.Sequential):
    def make_train_function(self, force=False):
        self.train_function = self._make_function(self.test_step)


class SteeringTest(helpers.TestCase):
    @parameterized.parameters(Clipping, OtherStep)
    def test_a_train_function_of_the_users_is_refused_before_the_first_step(self, kind):
        model = kind([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        with self.assertRaisesRegex(ValueError, "train_function of its own.*Move what it does into train_step"):
            fit(model, [tf_hooks.Hook()])
        self.assertEqual(tf_hooks.global_step(model), 0)

    def test_the_step_carries_on_over_a_recompile_and_one_that_a_resume_cannot_repeat_is_said(self):
        def start(last_step, recompiles):
            def recompile(epoch, logs):
                if epoch == 1 and recompiles:
                    model.compile(keras.optimizers.SGD(0.01, gradient_accumulation_steps=2), "mse")

            model, fetch = make_model(), Fetch()
            hooks = [callbacks.LambdaCallback(recompile), fetch, Saver(self.dir, 600), Stop(last_step=last_step)]
            fit(model, hooks, epochs=9)
            return list(fetch.seen), tf_hooks.global_step(model), int(model.optimizer.iterations)

        self.assertEqual(start(14, recompiles=True), (list(range(1, 15)), 14, 6))
        with self.assertRaisesRegex(ValueError, "has not done so again.*optimizer/class was SGD and is Adam"):
            start(15, recompiles=False)

    def test_a_step_that_makes_variables_is_traced_no_more_often_than_by_keras(self):
        model, traces = make_model(steps_per_execution=4), []
        stock = model.train_step
        model.train_step = lambda data: (traces.append(1), stock(data))[1]
        fit(model, [tf_hooks.Hook(every_n_steps=3)])
        self.assertLen(traces, 2)

    def test_the_optimizer_finalizes_once(self):
        model, finalized = make_model(), []
        model.optimizer.finalize_variable_values = finalized.append
        fit(model, [tf_hooks.Hook()])
        self.assertLen(finalized, 1)

    def test_a_hooks_stop_stands_when_a_callback_clears_its_own(self):
        model = shared_model()
        early = callbacks.LambdaCallback(
            on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 1),
            on_epoch_end=lambda *_: setattr(model, "stop_training", False),
        )
        history = fit(model, [early, Stop(last_step=6)], epochs=9)
        self.assertEqual((history.epoch, tf_hooks.stop_reason(model).step), ([0, 1, 2], 6))

    def test_a_resume_knows_that_a_callback_had_ended_the_epoch(self):
        def run(folder, last_step):
            model = shared_model()
            early = callbacks.LambdaCallback(
                on_train_batch_end=lambda batch, logs: setattr(model, "stop_training", batch == 2),
                on_epoch_end=lambda _, logs: (logs.update(note=None), setattr(model, "stop_training", False)),
            )
            history = fit(model, [early, Saver(self.dir / folder, 600), Stop(last_step=last_step)], epochs=3)
            return history.history, tf_hooks.global_step(model)

        run("parts", 6)
        self.assertEqual(run("parts", 99), run("whole", 99))

    def test_a_callback_that_adds_weights_is_resumed(self):
        def run(last_step):
            def add_factors(epoch, logs):
                if epoch == 1 and not model.layers[0].lora_enabled:
                    model.layers[0].enable_lora(2)
                    model.compile("sgd", "mse")

            model = make_model()
            fit(
                model,
                [callbacks.LambdaCallback(add_factors), Saver(self.dir, 600), Stop(last_step=last_step)],
                epochs=3,
            )
            return model

        self.assert_same_weights(run(19), run(19))

    def test_a_recompile_outside_the_scope_is_explained(self):
        model = make_model("one_device")
        outside = callbacks.LambdaCallback(lambda *_: model.compile("sgd", "mse"))
        self.assertRaisesRegex(
            ValueError, "not made under the model's strategy", fit, model, [outside, tf_hooks.Hook()]
        )

    @parameterized.parameters("wrapped", "in_a_list", "in_a_list_with_the_model")
    def test_a_hook_behind_another_callback_works(self, how):
        model, hooks = shared_model(), [Saver(self.dir, 600), Stop(3)]
        if how == "wrapped":
            fit(model, map(Wrapping, hooks))
        else:
            fit(model, [callbacks.CallbackList(hooks, model=model if "model" in how else None)])
        self.assertEqual((tf_hooks.global_step(model), tf_hooks.latest_step(self.dir)), (3, 3))

    @parameterized.parameters("in_memory", "train_and_evaluate")
    @helpers.one_case_if_quick
    def test_the_final_export_is_the_model_that_fit_leaves(self, how):
        model, data = make_model(optimizer=lambda: keras.optimizers.Adam(0.01, use_ema=True)), helpers.data()
        best = callbacks.EarlyStopping("loss", min_delta=9.0, patience=1, restore_best_weights=True)
        exporters = [tf_hooks.FinalExporter("final", format="keras")]
        if how == "in_memory":
            fit(model, [best, tf_hooks.InMemoryEvaluatorHook(data, output_dir=self.dir, exporters=exporters)], epochs=9)
        else:
            specs = tf_hooks.TrainSpec(data, 99, [best]), tf_hooks.EvalSpec(data, exporters=exporters)
            tf_hooks.train_and_evaluate(model, tf_hooks.RunConfig(self.dir), *specs)
        (folder,) = (self.dir / "export/final").glob("[0-9]*")
        self.assert_same_weights(keras.saving.load_model(folder / "model.keras"), model)
        recorded = json.loads((folder / "tf_hooks_export.json").read_text())["metrics"]["loss"]
        self.assertAlmostEqual(recorded, model.evaluate(*data, verbose=0)[0], places=5)

    def test_predict_drops_no_rows(self):
        model = keras.Sequential([keras.Input((None, 3)), keras.layers.Dense(1)])
        model.compile(steps_per_execution=2)
        widening = tf.data.Dataset.range(1, 5).map(lambda width: tf.ones((2, width, 3)))
        with self.assertRaisesRegex(tf.errors.InvalidArgumentError, "ConcatOp"):
            model.predict(widening, verbose=0, callbacks=[tf_hooks.Hook()])

    @parameterized.parameters("keras", "ours")
    def test_a_profile_has_the_input(self, whose):
        hooks = [tf_hooks.ProfilerHook(3, output_dir=self.dir)]
        if whose == "keras":
            hooks = [callbacks.TensorBoard(self.dir, profile_batch=3, write_graph=False), tf_hooks.NanTensorHook()]
        fit(shared_model(), hooks, helpers.dataset(4))
        space = xplane_pb2.XSpace.FromString(next(self.dir.rglob("*.xplane.pb")).read_bytes())
        self.assertIn(
            "IteratorGetNext", " ".join(e.name for plane in space.planes for e in plane.event_metadata.values())
        )

    def test_a_quantized_layers_output_can_be_fetched(self):
        model, fetch = make_model(), Fetch("outputs/*")
        model.layers[0].quantize("int8")
        model.compile("sgd", "mse")
        fit(model, [fetch, Stop(1)])
        np.testing.assert_allclose(fetch.seen[1]["hidden"], model.layers[0](helpers.data()[0][:6]), atol=0.05)

    def test_a_given_config_holds_in_validation(self):
        hooks = tf_hooks.select_hooks([tf_hooks.Hook()], [], tf_hooks.RunConfig(tf_config={}))
        with testing.tf_config({"task": {"type": "worker", "index": 1}}):
            self.assertLen(fit(shared_model(), hooks, validation_data=helpers.data(1)).history["val_loss"], 1)

    def test_a_final_feed_reaches_the_loss(self):
        hook = tf_hooks.FinalOpsHook(["loss", "predictions", "labels"], {"out/bias": [100.0]})
        fit(shared_model(), [hook])
        loss, predictions, labels = hook.final_ops_values
        self.assertGreater(loss, 9000)
        self.assertAlmostEqual(loss, np.mean((predictions - labels) ** 2), places=1)

    def test_a_step_with_two_losses_has_both_logged_and_no_figure_invented(self):
        x, y = helpers.data()
        x[20] = np.nan
        model, guard = make_model(metrics=None), tf_hooks.NumericsGuard("skip")
        model.train_step = lambda data: {"d_loss": 5 + 0 * tf.reduce_sum(data[0]), "g_loss": tf.constant(-5.0)}
        with self.logs_about("d_loss = 5") as lines:
            fit(model, [guard, *tf_hooks.standard_hooks(tf_hooks.RunConfig())], (x, y))
        self.assertIn("g_loss = -5", lines[0])
        self.assertEqual([(report.step, report.recent_losses) for report in guard.reports], [(4, [])])


class EstimatorsWaysTest(helpers.TestCase):
    def test_a_saver_in_the_spec_takes_the_place_of_the_standard_one(self):
        compared = []

        def better(current_eval_result, best_eval_result):
            compared.append((best_eval_result["global_step"], current_eval_result["global_step"]))
            return True

        train = tf_hooks.TrainSpec(input_fn=helpers.dataset, max_steps=6, hooks=[Saver(self.dir, save_steps=3)])
        evaluate = tf_hooks.EvalSpec(
            input_fn=helpers.dataset, exporters=[tf_hooks.BestExporter(compare_fn=better, format="keras")]
        )
        tf_hooks.train_and_evaluate(shared_model(), tf_hooks.RunConfig(self.dir), train, evaluate)
        self.assertEqual((helpers.kept(self.dir), compared), ([0, 3, 6], [(3, 3), (3, 6)]))
        self.assertRaisesRegex(ValueError, "two names", tf_hooks.TrainSpec, helpers.dataset, input_fn=helpers.dataset)

    def test_a_listener_cannot_stop_a_run_before_it_has_begun(self):
        class Stopping(tf_hooks.CheckpointSaverListener):
            def after_save(self, session, step):
                return True

        fit(model := shared_model(), [Saver(self.dir, save_steps=2, listeners=[Stopping()])])
        self.assertEqual(tf_hooks.global_step(model), 2)


if __name__ == "__main__":
    absltest.main()
