import gc
import pickle
import threading
import weakref
from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import Fetch, fit, make_model, shared_model
from tf_hooks import testing
from tf_hooks.core.run.stretch_length import StretchLength


class Subclassed(keras.Model):
    def __init__(self):
        super().__init__()
        self.hidden, self.out = keras.layers.Dense(5, "tanh", name="hidden"), keras.layers.Dense(1, name="out")
        self.traces = [0]

    def call(self, inputs):
        self.traces[0] += 1
        return self.out(self.hidden(inputs))


class CustomStep(Subclassed):
    def train_step(self, data):
        with tf.GradientTape() as tape:
            loss = self.compute_loss(y=data[1], y_pred=self(data[0]))
        self.optimizer.apply(tape.gradient(loss, self.trainable_variables), self.trainable_variables)
        return {"own_loss": loss}


def subclassed(kind):
    keras.utils.set_random_seed(0)
    model = kind()
    model.compile("adam", "mse")
    return model


def functional():
    keras.utils.set_random_seed(0)
    inputs = keras.Input((4,))
    model = keras.Model(inputs, keras.layers.Dense(1)(keras.layers.Dense(5, name="hidden")(inputs)))
    model.compile("rmsprop", "mse")
    return model


def mixed(strategy="default", scale=2.0**17, **optimizer):
    def layers():
        return [keras.layers.Dense(5, name="hidden", dtype="mixed_float16"), keras.layers.Dense(1)]

    def scaled():
        return keras.optimizers.LossScaleOptimizer(keras.optimizers.Adam(0.01, **optimizer), initial_scale=scale)

    return make_model(strategy, scaled, layers=layers)


class Batches(keras.utils.PyDataset):
    def __len__(self):
        return 8

    def __getitem__(self, index):
        return tuple(part[6 * index : 6 * index + 6] for part in helpers.data())


MODELS = {
    "rich": lambda: make_model(rich=True),
    "unbuilt": lambda: make_model(rich=True, built=False),
    "functional": functional,
    "subclassed": lambda: subclassed(Subclassed),
    "custom_step": lambda: subclassed(CustomStep),
    "eager": lambda: make_model(run_eagerly=True),
    "jit": lambda: make_model(rich=True, jit_compile=True),
    "stretches": lambda: make_model(rich=True, steps_per_execution=4),
    "mixed": mixed,
    "mixed_mirrored_clipped": lambda: mixed("mirrored", 64.0, clipnorm=0.1),
    "accumulation": lambda: make_model(optimizer=lambda: keras.optimizers.Adam(0.01, gradient_accumulation_steps=3)),
    "ema": lambda: make_model(optimizer=lambda: keras.optimizers.Adam(0.01, use_ema=True)),
    "mirrored": lambda: make_model("mirrored", rich=True),
    "mirrored_clipped": lambda: make_model("mirrored", lambda: keras.optimizers.SGD(0.1, global_clipnorm=0.1)),
}
SOURCES = {
    "shuffled_arrays": lambda: {"source": helpers.data(), "shuffle": True},
    "shuffled_dataset": lambda: {"source": helpers.dataset().unbatch().shuffle(48, seed=1).batch(6)},
    "known_length": lambda: {"source": helpers.dataset().shuffle(8, seed=1)},
    "endless": lambda: {"source": helpers.dataset().shuffle(8, seed=1).repeat(), "steps_per_epoch": 5},
    "generator": lambda: {"source": (Batches()[i % 8] for i in range(100)), "steps_per_epoch": 7},
    "py_dataset": lambda: {"source": Batches()},
}


class SameAsKerasTest(helpers.TestCase):
    @parameterized.named_parameters(
        (name, MODELS[name])
        for name in helpers.sample(MODELS, "unbuilt", "custom_step", "jit", "mixed", "accumulation")
    )
    def test_models(self, make):
        x, y = helpers.data()
        arguments = {"source": (x[:-2], y[:-2]), "epochs": 2}
        bare = make()
        if helpers.OLD_KERAS and make is MODELS["mixed_mirrored_clipped"]:
            self.skipTest("this Keras cannot scale the loss on two replicas by itself")
        expected = fit(bare, **arguments).history
        hooked, hook = make(), Fetch(["loss", "hidden", "gradient_norm"], every_n_steps=3)
        found = fit(hooked, [hook, tf_hooks.NanTensorHook()], **arguments).history
        # XLA fuses a program with more outputs differently.
        self.assert_same_weights(hooked, bare, atol=1e-7 if bare.jit_compile else 0)
        np.testing.assert_allclose([found[key] for key in expected], list(expected.values()), 1e-6 * bare.jit_compile)
        steps = int(np.asarray(getattr(bare.optimizer, "inner_optimizer", bare.optimizer).iterations))
        self.assertEqual(tf_hooks.global_step(hooked), steps)
        self.assertEqual(list(hook.seen), list(range(3, steps + 1, 3)))

    @parameterized.named_parameters(SOURCES.items())
    def test_data(self, source):
        if helpers.OLD_KERAS and source is SOURCES["shuffled_dataset"]:
            self.skipTest("this Keras counts an update when data of unknown length ends")
        results = []
        for callbacks in ([], [Fetch("loss", every_n_steps=4)]):
            model = shared_model()
            keras.utils.set_random_seed(1)
            history = fit(model, callbacks, epochs=3, validation_data=helpers.data(2, seed=5), **source())
            results.append((history.history, history.model.get_weights()))
        self.assertEqual(results[0][0], results[1][0])
        self.assert_same_weights(results[0][1], results[1][1])

    @helpers.long
    def test_accumulation_on_two_replicas_equals_one(self):
        def optimizer():
            return keras.optimizers.AdamW(0.01, gradient_accumulation_steps=2, clipnorm=0.5, use_ema=True)

        one, two = make_model("default", optimizer), make_model("mirrored", optimizer, steps_per_execution=4)
        fit(one)
        fit(two, [tf_hooks.Hook()])
        self.assertEqual(tf_hooks.global_step(two), 4)
        self.assert_same_weights(two, one, atol=1e-5)


class ExactnessTest(helpers.TestCase):
    @parameterized.named_parameters(testing.combinations())
    @helpers.one_case_if_quick
    def test_stretches_end_on_the_step_and_report_their_batches(self, strategy):
        begun, ended = [], []
        watcher = keras.callbacks.LambdaCallback(
            on_train_batch_begin=lambda batch, logs: begun.append(batch),
            on_train_batch_end=lambda batch, logs: ended.append((batch, sorted(logs))),
        )
        model, stop = shared_model(strategy, 4), tf_hooks.StopAtStepHook(last_step=17)
        history = fit(
            model,
            [stop, watcher],
            helpers.dataset().repeat(),
            steps_per_epoch=10,
            epochs=5,
            validation_data=helpers.dataset(3),
        )
        self.assertEqual(begun, [0, 4, 8, 0, 4])
        numbers = begun if helpers.OLD_KERAS else (3, 7, 9, 3, 6)
        self.assertEqual(ended, [(batch, ["loss", "mae"]) for batch in numbers])
        self.assertLen(history.history["val_mae"], 2)
        self.assertEqual((tf_hooks.stop_reason(model).hook, tf_hooks.stop_reason(model).step), (stop, 17))
        single = shared_model(strategy)
        fit(single, source=helpers.dataset().repeat(), steps_per_epoch=17)
        self.assert_same_weights(model, single, atol=1e-6)

    @parameterized.parameters("default", "mirrored")
    def test_data_of_unknown_length_ends_inside_a_stretch(self, strategy):
        model = shared_model(strategy, 4)
        fit(model, [tf_hooks.Hook()], helpers.dataset(7).filter(lambda *_: True), epochs=2)
        self.assertEqual(tf_hooks.global_step(model), 14)

    def test_refused_updates_do_not_count(self):
        model = mixed()
        model.steps_per_execution = 4
        hook = Fetch("loss", every_n_steps=2)
        fit(model, [hook, tf_hooks.StopAtStepHook(last_step=9)], epochs=9)
        self.assertLess(float(model.optimizer.dynamic_scale), 2.0**17)
        self.assertEqual((int(model.optimizer.inner_optimizer.iterations), list(hook.seen)), (9, [2, 4, 6, 8]))

    def test_zero_steps_leave_an_ema_model_alone(self):
        model = MODELS["ema"]()
        before = model.get_weights()
        fit(model, [tf_hooks.StopAtStepHook(last_step=0)])
        self.assert_same_weights(model, before)
        fit(model)
        self.assertEqual(tf_hooks.global_step(model), 8)

    def test_a_gan_counts_calls_across_fits(self):
        model = helpers.gan()
        for _ in range(2):
            fit(model, [tf_hooks.StopAtStepHook(num_steps=3)])
        self.assertEqual((tf_hooks.global_step(model), int(model.critic_optimizer.iterations)), (6, 12))

    def test_nothing_is_copied_to_the_host_between_due_steps(self):
        def copies(model, batches):
            eager = type(tf.constant(0))
            threads, numpy = [], eager._numpy
            # Each stretch is read once, and how many there are must not depend on the machine's pace.
            with (
                mock.patch.object(StretchLength, "length", return_value=1000),
                mock.patch.object(eager, "_numpy", lambda one: threads.append(threading.get_ident()) or numpy(one)),
            ):
                hooks = [Fetch("loss", every_n_steps=1000), tf_hooks.StopAtStepHook(last_step=1000)]
                fit(model, hooks, helpers.data(batches))
            # The supervisor reads the place of a stretch that happens to be slow.
            return threads.count(threading.get_ident())

        for model in (shared_model(), shared_model("default", 4), mixed()):
            copies(model, 8)
            self.assertEqual(copies(model, 40), copies(model, 8))
            self.assertGreater(copies(model, 8), 0)


class LifeCycleTest(helpers.TestCase):
    class Ported(tf_hooks.SessionRunHook):
        def __init__(self):
            self._model, self.calls = "mine", []

        def begin(self):
            self.calls.append("begin")

        def after_create_session(self, session, coord):
            self.calls.append("session")

        def before_run(self, run_context):
            self.calls.append(("before", run_context.step))

        def after_run(self, run_context, run_values):
            self.calls.append(("after", run_context.step))

        def end(self, session):
            self.calls.append("end")

        def on_error(self, error):
            self.calls.append(type(error))

    def test_a_ported_hook_sees_every_phase_and_gets_one_warning(self):
        hook = self.Ported()
        with self.warnings_about("steps_per_execution=4") as found:
            fit(shared_model("default", 4), [hook], helpers.data(4))
        steps = [call for step in range(4) for call in (("before", step), ("after", step + 1))]
        self.assertEqual(hook.calls, ["begin", "session", *steps, "end"])
        self.assertEqual((hook._model, len(found)), ("mine", 1))

    @parameterized.parameters("on_epoch_begin", "on_train_batch_end", "on_test_begin", "on_epoch_end")
    def test_an_error_elsewhere_reaches_on_error_and_leaves_no_trace(self, method):
        model, hook, failing = shared_model(), self.Ported(), keras.callbacks.Callback()
        fit(model, validation_data=helpers.data(1))
        before = {name: value for name, value in vars(model).items() if name != "history"}
        setattr(failing, method, lambda *_, **__: 1 / 0)
        with self.assertRaises(ZeroDivisionError):
            fit(model, [failing, hook], validation_data=helpers.data(1))
        self.assertEqual(hook.calls[-1], ZeroDivisionError)
        self.assertNotIn("end", hook.calls)
        self.assertEqual([name for name, value in before.items() if vars(model)[name] is not value], [])
        self.assert_same_weights(pickle.loads(pickle.dumps(model)), model)
        self.assertLen(fit(model, epochs=2).history["loss"], 2)

    def test_a_stop_before_a_step_takes_effect_after_it(self):
        class Early(tf_hooks.Hook):
            def before_run(self, run_context):
                run_context.request_stop("enough")

        model = MODELS["accumulation"]()
        fit(model, [Early(every_n_steps=2)])
        self.assertEqual(str(tf_hooks.stop_reason(model)), "Stopped at step 2 by Early: enough")

    def test_a_keras_callback_is_named_for_its_stop(self):
        model, stopper = shared_model(), keras.callbacks.EarlyStopping("loss", min_delta=9.0, patience=1)
        fit(model, [tf_hooks.Hook(), stopper], epochs=9)
        self.assertEqual((tf_hooks.stop_reason(model).hook, tf_hooks.global_step(model)), (stopper, 16))
        fit(model, [tf_hooks.Hook()])
        self.assertIsNone(tf_hooks.stop_reason(model))

    def test_a_timed_hook_is_polled_between_stretches(self):
        clock, hook = self.fake_clock(), Fetch(every_n_secs=2.5)
        fit(shared_model(), [hook, clock.per_batch(1)])
        self.assertEqual(list(hook.seen), [4, 7])

    def test_new_fetches_and_a_second_fit_trace_nothing(self):
        model = subclassed(Subclassed)
        fit(model, [Fetch("loss")])
        traces = model.traces[0]
        fit(model, [Fetch(["hidden", "gradients/out/bias"], every_n_steps=3)])
        self.assertEqual(model.traces[0], traces)

    def test_a_session_that_a_hook_keeps_holds_no_iterator(self):
        sessions = []
        fit(shared_model(), [helpers.At(2, lambda context: sessions.append(context.session))], steps_per_epoch=3)
        self.assertIsNone(sessions[0].progress._run.cursor.reader.iterator)

    @helpers.long
    def test_fit_inside_the_scope(self):
        model, evaluator = shared_model("mirrored"), tf_hooks.InMemoryEvaluatorHook(helpers.data(2))
        fit(model)
        expected = model.get_weights()
        with shared_model("mirrored").distribute_strategy.scope():
            fit(model, [evaluator, tf_hooks.NumericsGuard(), tf_hooks.CheckpointSaverHook(self.dir, save_steps=3)])
        self.assert_same_weights(model, expected)
        self.assertEqual((list(evaluator.results), tf_hooks.latest_step(self.dir)), ([0, 8], 8))

    def test_a_model_is_freed_after_its_fit(self):
        model = make_model()
        fit(model, [tf_hooks.StopAtStepHook(2)])
        reference = weakref.ref(model)
        del model
        gc.collect()
        self.assertIsNone(reference())


class OtherCallsTest(helpers.TestCase):
    @parameterized.named_parameters(testing.combinations(["default", "mirrored"], steps_per_execution=[1, 4]))
    @helpers.one_case_if_quick
    def test_evaluate_and_predict(self, strategy, steps_per_execution):
        model, (x, y) = shared_model(strategy, steps_per_execution), helpers.data(7)
        hook = Fetch("predictions", every_n_steps=3)
        predictions = model.predict(x, batch_size=6, verbose=0, callbacks=[hook])
        np.testing.assert_allclose(predictions, model(x), atol=1e-6)
        np.testing.assert_array_equal(hook.seen[6], predictions[30:36])
        hook = Fetch("loss", every_n_steps=5)
        loss, _ = model.evaluate(x, y, batch_size=6, steps=6, verbose=0, callbacks=[hook])
        self.assertAlmostEqual(loss, np.mean((predictions - y)[:36] ** 2), places=5)
        self.assertAlmostEqual(hook.seen[5], np.mean((predictions - y)[24:30] ** 2), places=5)

    def test_a_training_hook_says_so(self):
        with self.assertRaisesRegex(ValueError, "StopAtStepHook only works in training"):
            shared_model().predict(helpers.data()[0], verbose=0, callbacks=[tf_hooks.StopAtStepHook(1)])


if __name__ == "__main__":
    absltest.main()
