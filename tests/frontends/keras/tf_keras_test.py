"""Models of tf_keras, outside what `tests/parity` holds against a bare fit."""

import os
import pathlib

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import Fetch, fit
from tf_hooks import testing
from tf_hooks.cluster import launcher

tf_keras = helpers.tf_keras()
Stop, Saver = tf_hooks.StopAtStepHook, tf_hooks.CheckpointSaverHook
HELD_OUT = helpers.data(2, seed=4)


def make_model(package=tf_keras, optimizer=None, *, strategy="default", middle=lambda layers: [], **options):
    package.utils.set_random_seed(0)
    layers = package.layers
    with (testing.get_strategy(strategy) if isinstance(strategy, str) else strategy).scope():
        stack = [layers.Dense(5, "tanh", name="hidden"), *middle(layers), layers.Dense(1, name="out")]
        model = package.Sequential([package.Input((4,)), *stack])
        model.compile(optimizer() if optimizer else package.optimizers.Adam(0.01), "mse", metrics=["mae"], **options)
    return model


def noisy(layers):
    return [layers.BatchNormalization(), layers.Dropout(0.3), layers.Dropout(0.1, seed=1)]


class Normalize(tf_keras.layers.Layer):
    def call(self, inputs):
        return inputs / tf.reduce_sum(inputs, axis=1, keepdims=True)


class HooksTest(helpers.TestCase):
    @parameterized.parameters(helpers.sample(["default", "one_device", "mirrored"], "mirrored"))
    def test_fetches_are_those_of_a_step_by_hand(self, strategy):
        model, by_hand = make_model(strategy=strategy), make_model()
        fetch = Fetch(["loss", "hidden", "predictions", "gradients/out/kernel", "learning_rate"])
        fit(model, [fetch, Stop(1)])
        x, y = (part[: helpers.BATCH] for part in helpers.data())
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((by_hand(x) - y) ** 2)
        gradient = tape.gradient(loss, by_hand.get_layer("out").kernel)
        expected = [loss, by_hand.get_layer("hidden")(x), by_hand(x), gradient, 0.01]
        for found, value in zip(fetch.seen[1], expected, strict=True):
            np.testing.assert_allclose(found, value, atol=1e-5)

    @parameterized.parameters(helpers.sample([1, 3], 3))
    def test_evaluate_and_predict_give_what_they_give_without_hooks(self, steps_per_execution):
        model, (x, y) = make_model(steps_per_execution=steps_per_execution), helpers.data()
        options = {"batch_size": 7, "verbose": 0}
        for call in (lambda **more: model.evaluate(x, y, **more), lambda **more: model.predict(x, **more)):
            fetch = Fetch("hidden", every_n_steps=2)
            np.testing.assert_array_equal(call(callbacks=[fetch], **options), call(**options))
            self.assertEqual(list(fetch.seen), [2, 4, 6])
        stop = helpers.At(2, lambda context: context.request_stop())
        self.assertLen(model.predict(x, callbacks=[stop], **options), 14)
        self.assertLen(model.predict(x, **options), len(x))

    @helpers.long
    def test_dropout_follows_tf_keras_through_a_second_fit_and_a_second_compile(self):
        def train(make_hooks):
            model = make_model(middle=noisy)
            fit(model, make_hooks())
            fit(model, make_hooks())
            model.compile("sgd", "mse")
            fit(model, make_hooks())
            return model

        self.assert_same_weights(train(lambda: [Fetch("hidden", every_n_steps=3)]), train(list))

    @helpers.long
    def test_dropout_in_a_tf_function_resumes_with_the_masks_of_a_bare_fit(self):
        class Compiled(tf_keras.layers.Dropout):
            @tf.function
            def call(self, inputs, training=None):
                return super().call(inputs, training)

        fit(bare := make_model(middle=lambda layers: [Compiled(0.3)]))
        for steps in (3, 99):
            fit(saved := make_model(middle=lambda layers: [Compiled(0.3)]), [Saver(self.dir, 600), Stop(steps)])
        self.assert_same_weights(saved, bare)

    def test_with_generators_an_eager_model_of_no_known_shape_resumes_exactly(self):
        def train(folder, last_step):
            tf_keras.utils.set_random_seed(0)
            model = tf_keras.Sequential([tf_keras.layers.Dropout(0.3), tf_keras.layers.Dense(1)])
            model.compile("adam", "mse", run_eagerly=True)
            fit(model, [Saver(self.dir / folder, 600), Stop(last_step=last_step)])
            return model

        tf_keras.backend.experimental.enable_tf_random_generator()
        self.addCleanup(tf_keras.backend.experimental.disable_tf_random_generator)
        train("a", 2)
        self.assert_same_weights(train("a", 4), train("b", 4))

    @helpers.long
    def test_noise_in_validation_carries_on_and_a_saver_warns_of_workers_that_shuffle(self):
        def make():
            tf_keras.utils.set_random_seed(0)
            inputs = tf_keras.Input((4,))
            dropped = tf_keras.layers.Dropout(0.3)(inputs, training=True)
            model = tf_keras.Model(inputs, tf_keras.layers.Dense(1)(dropped))
            model.compile("sgd", "mse")
            return model

        x, y = helpers.data()
        expected = fit(make(), epochs=3, validation_data=HELD_OUT).history
        for pause in ([helpers.Pause(16)], []):
            found = fit(make(), [Saver(self.dir / "noise", 600), *pause], epochs=3, validation_data=HELD_OUT).history
        self.assertEqual(found, expected)

        class Rows(tf_keras.preprocessing.image.Iterator):
            def _get_batches_of_transformed_samples(self, rows):
                return x[rows], y[rows]

        with self.warnings_about("A resume") as warned:
            fit(make(), [Saver(self.dir, 600)], Rows(len(x), 6, True, seed=3), validation_data=HELD_OUT, workers=2)
        self.assertRegex(" ".join(warned), "^[^.]*workers shuffle[^A]*$")

    def test_a_fault_is_traced_to_its_layer_and_row_and_replays(self):
        model = tf_keras.Sequential([tf_keras.Input((4,)), Normalize(name="normalize"), tf_keras.layers.Dense(1)])
        model.compile("adam", "mse")
        x, y = helpers.data()
        x[14] = 0
        guard = tf_hooks.NumericsGuard("skip", report_dir=self.dir)
        fit(model, [guard], (x, y))
        (report,) = guard.reports
        self.assertEqual(
            (report.phase, report.layer, report.op_type, report.rows), ("forward", "normalize", "RealDiv", [2])
        )
        self.assertEqual(tf_hooks.global_step(model), 7)
        self.assertEqual(tf_hooks.NumericsGuard.replay(report.bundle, model).layer, "normalize")

    def test_an_overflow_of_the_scaled_loss_is_no_fault(self):
        def scaled():
            return tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.SGD(0.01), initial_scale=2.0**18)

        def middle(layers):
            return [layers.Dense(4, dtype="mixed_float16")]

        bare, guarded = (make_model(optimizer=scaled, middle=middle) for _ in range(2))
        fit(bare)
        fit(guarded, [tf_hooks.NumericsGuard()])
        self.assertLess(bare.optimizer.loss_scale, 2.0**18)
        self.assert_same_weights(guarded, bare)

    def test_a_spike_is_refused(self):
        x, y = helpers.data(16)
        y[12 * 6 + 4] = 1e4
        guard = tf_hooks.NumericsGuard("skip", spike_sigmas=6)
        fit(make_model(), [guard], (x, y))
        self.assertEqual([(report.phase, report.rows) for report in guard.reports], [("spike", [4])])

    @parameterized.parameters(helpers.sample(["default", "mirrored"], "default"))
    def test_evaluations_and_exports_are_of_the_averaged_weights(self, strategy):
        def averaging():
            return tf_keras.optimizers.SGD(0.05, use_ema=True, ema_momentum=0.5)

        model = make_model(optimizer=averaging, strategy=strategy)
        exporters = [tf_hooks.FinalExporter("served"), tf_hooks.FinalExporter("whole", format="keras")]
        evaluator = tf_hooks.InMemoryEvaluatorHook(HELD_OUT, every_n_iter=4, output_dir=self.dir, exporters=exporters)
        fit(model, [evaluator])
        expected = model.predict(HELD_OUT[0], verbose=0)
        self.assertAlmostEqual(evaluator.results[8]["loss"], np.mean((expected - HELD_OUT[1]) ** 2), places=5)
        (served,), (whole,) = self.dir.glob("export/served/[0-9]*"), self.dir.glob("export/whole/*/model.keras")
        loaded = tf.saved_model.load(str(served))
        np.testing.assert_allclose(loaded.serve(HELD_OUT[0]), expected, atol=1e-6)
        np.testing.assert_allclose(tf_keras.models.load_model(whole)(HELD_OUT[0]), expected, atol=1e-6)

    def test_an_evaluator_task_reads_the_checkpoints(self):
        config = tf_hooks.RunConfig(self.dir, save_checkpoints_steps=4)
        specs = tf_hooks.TrainSpec(helpers.dataset(), max_steps=8), tf_hooks.EvalSpec(HELD_OUT, start_delay_secs=0)
        trained, _ = tf_hooks.train_and_evaluate(make_model(middle=noisy), config, *specs)
        with testing.tf_config("evaluator"):
            again = tf_hooks.EvalSpec(HELD_OUT, name="again", start_delay_secs=0)
            found, _ = tf_hooks.train_and_evaluate(
                make_model(middle=noisy), tf_hooks.RunConfig(self.dir), specs[0], again
            )
        self.assertEqual((found, found["global_step"]), (trained, 8))

    @parameterized.parameters(helpers.sample(["default", "mirrored"], "default"))
    def test_a_loop_resumes_with_the_same_bits(self, strategy):
        def train(folder, last_step):
            model = make_model(middle=noisy, strategy=strategy)

            def step(batch):
                with tf.GradientTape() as tape:
                    loss = tf.reduce_mean((model(batch[0], training=True) - batch[1]) ** 2)
                model.optimizer.minimize(loss, model.trainable_variables, tape=tape)
                return loss

            hooks = [Saver(self.dir / folder, 600), Stop(last_step=last_step), tf_hooks.NumericsGuard()]
            state = {"model": model, "optimizer": model.optimizer}
            with tf_hooks.MonitoredSession(step, helpers.dataset(), state=state, hooks=hooks) as loop:
                while not loop.should_stop():
                    loop.run()
            return model

        train("a", 3)
        self.assert_same_weights(train("a", 7), train("b", 7))


CROSSINGS = {
    "Adadelta": {},
    "Adafactor": {},
    "Adagrad": {},
    "Adam": {"amsgrad": True},
    "AdamW": {"use_ema": True},
    "Adamax": {},
    "Ftrl": {},
    "Lion": {},
    "Nadam": {},
    "RMSprop": {"momentum": 0.5, "centered": True},
    "SGD": {"momentum": 0.5},
}
ALL_CROSSINGS = [
    (family, name)
    for family, module in (("current", tf_keras.optimizers), ("legacy", tf_keras.optimizers.legacy))
    for name in CROSSINGS
    # The legacy Nadam has other arithmetic than Keras 3's.
    if hasattr(module, name) and (family, name) != ("legacy", "Nadam")
]


class CrossingTest(helpers.TestCase):
    """A job of tf_keras goes on in Keras 3."""

    def cross(self, old_optimizer, new_optimizer, middle):
        def old():
            return make_model(optimizer=old_optimizer, middle=middle)

        fit(old(), [Saver(self.dir, 600), Stop(11)], epochs=2)
        crossed, stayed = make_model(keras, new_optimizer, middle=middle), old()
        with self.logs_about("checkpoint") as warned:
            history = fit(crossed, [Saver(self.dir, 600)], epochs=2).history
        expected = fit(stayed, epochs=2).history
        self.assertEqual((tf_hooks.global_step(crossed), warned), (16, []))
        return crossed, stayed, history, expected

    @parameterized.parameters(helpers.sample(ALL_CROSSINGS, ("legacy", "Adam")))
    def test_with_its_step_and_slots(self, family, name):
        module = tf_keras.optimizers.legacy if family == "legacy" else tf_keras.optimizers
        crossed, stayed, history, expected = self.cross(
            lambda: getattr(module, name)(0.02, **CROSSINGS[name]),
            lambda: getattr(keras.optimizers, name)(0.02, **CROSSINGS[name]),
            lambda layers: [layers.LayerNormalization(), layers.Dense(3)],
        )
        self.assert_same_weights(crossed, stayed, atol=2e-5)
        np.testing.assert_allclose(history["loss"], expected["loss"], rtol=1e-4)

    @helpers.long
    def test_with_nested_layers_and_a_loss_scale(self):
        def middle(layers):
            class Scale(layers.Layer):
                def build(self, shape):
                    self.factor = self.add_weight(shape=(), initializer="ones")

                def call(self, inputs):
                    return self.factor * inputs

            rows = [layers.Reshape((5, 1)), layers.DepthwiseConv1D(2), layers.Bidirectional(layers.GRU(2))]
            return [*rows, layers.BatchNormalization(), Scale()]

        crossed, stayed, _, _ = self.cross(
            lambda: tf_keras.mixed_precision.LossScaleOptimizer(tf_keras.optimizers.Adam(0.01), True, 8.0, 5),
            lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01), 8.0, 5),
            middle,
        )
        self.assert_same_weights(crossed, stayed, atol=2e-4)
        self.assertEqual(crossed.optimizer.dynamic_scale.numpy(), stayed.optimizer.loss_scale.numpy())

    def test_with_dropout_whose_masks_start_anew(self):
        fit(make_model(middle=noisy), [Saver(self.dir, 600), Stop(5)])
        crossed = make_model(keras, middle=noisy)
        fit(crossed, [Saver(self.dir, 600)])
        self.assertEqual(tf_hooks.global_step(crossed), 8)


def on_a_worker(folder):
    folder, strategy, results = pathlib.Path(folder), tf_hooks.make_strategy(), {}

    def train(name, *hooks, source=None):
        model = make_model(strategy=strategy, middle=noisy)
        history = fit(model, hooks, source or helpers.data(), epochs=2, validation_data=HELD_OUT).history
        results[name] = model.get_weights(), history
        return model

    train("bare")
    config = tf_hooks.RunConfig(folder, save_checkpoints_steps=4)
    train("stopped", *tf_hooks.standard_hooks(config), tf_hooks.NumericsGuard(), Stop(11))
    model = train("resumed", *tf_hooks.standard_hooks(config), Fetch("gradient_norm", every_n_steps=2))
    x, y = helpers.data()
    x[16] = np.nan
    guard = tf_hooks.NumericsGuard("skip")
    fit(model, [guard], (x, y))
    results["rows"] = [report.rows for report in guard.reports]
    results["evaluated"] = [model.evaluate(*HELD_OUT, 6, verbose=0, callbacks=hooks) for hooks in ([], [Fetch("loss")])]
    results["predicted"] = [model.predict(HELD_OUT[0], 6, verbose=0, callbacks=hooks) for hooks in ([], [Fetch()])]
    return results


def beside_a_parameter_server():
    """Returns what each front end raises under a real `ParameterServerStrategy`, whose tasks are in this process."""
    free = launcher.task_configs(2)["chief-0"]["cluster"]
    cluster = tf.train.ClusterSpec({"worker": free["chief"], "ps": free["worker"]})
    servers = [tf.distribute.Server(cluster, job, protocol="grpc") for job in cluster.jobs]
    resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(cluster, rpc_layer="grpc")
    strategy = tf.distribute.ParameterServerStrategy(resolver)
    with strategy.scope():
        weight = tf.Variable(0.0)

    data = helpers.dataset().repeat()
    attempts = [
        lambda: fit(make_model(strategy=strategy), [Stop(2)], data, steps_per_epoch=4),
        lambda: tf_hooks.prepare_multi_worker(make_model(keras, strategy=strategy)),
        lambda: tf_hooks.MonitoredSession(abs, state={"weight": weight}, strategy=strategy),
    ]
    for attempt in attempts:
        try:
            attempt()
        except RuntimeError as error:
            print(error, flush=True)
    assert servers
    os._exit(0)  # A server cannot be stopped.


class ProcessTest(helpers.TestCase):
    @helpers.long
    def test_tensorflows_own_strategy_for_parameter_servers_is_one_clear_error(self):
        script = "from tests.frontends.keras import tf_keras_test; tf_keras_test.beside_a_parameter_server()"
        lines = helpers.python("-c", script).stdout.splitlines()
        self.assertLen(lines, 3)
        for line in lines:
            self.assertRegex(line, "ParameterServerStrategy that the script has made itself.*make_strategy")

    @helpers.long
    def test_two_workers_equal_a_bare_fit_across_a_restart(self):
        for task in testing.run_cluster(on_a_worker, [str(self.dir)], timeout_secs=300).values():
            results = task.value
            self.assert_same_weights(results["resumed"][0], results["bare"][0])
            self.assertEqual(results["resumed"][1], results["bare"][1])
            self.assertEqual(results["rows"], [[4]])
            np.testing.assert_array_equal(*results["evaluated"])
            np.testing.assert_array_equal(*results["predicted"])

    @helpers.long
    def test_users_of_keras_3_never_import_it(self):
        script = (
            "import sys, tf_hooks; from tests import helpers\n"
            "[getattr(tf_hooks, name) for name in tf_hooks.__all__]\n"
            "hooks = tf_hooks.standard_hooks(tf_hooks.RunConfig(sys.argv[1]))\n"
            "helpers.fit(helpers.make_model(), [*hooks, tf_hooks.NumericsGuard()])\n"
            "tf_hooks.warm_start(helpers.make_model(), sys.argv[1])\n"
            "print('tf_keras' in sys.modules)"
        )
        self.assertEqual(helpers.python("-c", script, self.dir).stdout.strip(), "False")


if __name__ == "__main__":
    absltest.main()
