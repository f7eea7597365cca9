"""What was loaded is what runs."""

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, fit, make_model

X, Y = helpers.data()
X = 40 * X + 500
Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook


class Centre(keras.Layer):
    """Derives a constant in the method that Keras' loading calls."""

    def build(self, shape):
        self.total, self.mean = self.add_weight((4,), "zeros", trainable=False), np.zeros(4, "float32")

    def adapt(self, x):
        self.load_own_variables({"0": x.sum(axis=0)})

    def load_own_variables(self, store):
        super().load_own_variables(store)
        self.mean[:] = store["0"][...] / 48

    def call(self, x):
        return (x - tf.constant(self.mean)) / 500


def make(adapt_on=None, kind=keras.layers.Normalization, strategy="default", **options):
    model = make_model(strategy, layers=lambda: [kind(name="scale"), keras.layers.Dense(1, name="out")], **options)
    if adapt_on is not None:
        model.layers[0].adapt(adapt_on)
    return model


class RefreshTest(helpers.TestCase):
    @parameterized.parameters(keras.layers.Normalization, Centre)
    @helpers.one_case_if_quick
    def test_a_warm_start_also_replaces_what_was_traced_before(self, kind):
        old, new = make(X, kind), make(None, kind)
        old.save_weights(self.dir / "old.weights.h5")
        fit(new, [Stop(1)], (X, Y))
        new.predict(X, verbose=0), new.evaluate(X, Y, verbose=0)
        tf_hooks.warm_start(new, self.dir / "old.weights.h5")
        np.testing.assert_array_equal(new.predict(X, verbose=0), old.predict(X, verbose=0))
        self.assertEqual(new.evaluate(X, Y, verbose=0), old.evaluate(X, Y, verbose=0))
        self.assertEqual(*(fit(model, [Stop(1)], (X, Y)).history for model in (new, old)))

    def test_warm_starting_one_layer_reaches_the_model_around_it(self):
        old, new = make(X), make()
        fit(old, [Saver(self.dir, 600), Stop(0)], (X, Y))
        new.predict(X, verbose=0)
        tf_hooks.warm_start(new.layers[0], self.dir)
        np.testing.assert_array_equal(new.predict(X, verbose=0), old.predict(X, verbose=0))

    def test_the_hook_refreshes_before_the_first_step(self):
        make(X).save(self.dir / "old.keras")
        expected = fit(make(X), source=(X, Y)).history
        hooks = [tf_hooks.WarmStartHook(self.dir / "old.keras"), tf_hooks.NanTensorHook()]
        self.assertEqual(fit(make(), hooks, (X, Y)).history, expected)

    @parameterized.parameters(("default", 1, None), ("mirrored", 4, X[:16]))
    @helpers.one_case_if_quick
    def test_a_resume_takes_the_checkpoints_statistics(self, strategy, steps_per_execution, sample):
        def train(folder, last_step, adapt_on):
            model = make(adapt_on, strategy=strategy, steps_per_execution=steps_per_execution)
            fit(model, [Saver(self.dir / folder, 600), Stop(last_step=last_step)], (X, Y))
            return model

        train("cut", 3, X)
        self.assert_same_weights(train("cut", 6, sample), train("whole", 6, X))

    def test_a_rollback_takes_back_statistics_too(self):
        model, source = make(X), helpers.overflowing((X, Y), 45)
        expected = model.layers[0](X)
        fit(model, [At(2, lambda _: model.layers[0].adapt(X[:6])), tf_hooks.NumericsGuard("rollback")], source)
        np.testing.assert_array_equal(model.layers[0](X), expected)

    def test_the_evaluator_task_and_a_replay_use_the_loaded_statistics(self):
        x, trained = X.copy(), make(X)
        x[20] = np.nan
        fit(trained, [Saver(self.dir, 600)], (X, Y))
        with helpers.testing.tf_config("evaluator"):
            specs = tf_hooks.TrainSpec((X, Y), 8), tf_hooks.EvalSpec((X, Y))
            metrics, _ = tf_hooks.train_and_evaluate(make(), tf_hooks.RunConfig(self.dir), *specs)
        self.assertEqual(metrics["loss"], trained.evaluate(X, Y, verbose=0)[0])
        fit(trained, [guard := tf_hooks.NumericsGuard("stop", report_dir=self.dir)], (x, Y))
        tf_hooks.NumericsGuard.replay(guard.reports[0].bundle, replayed := make())
        np.testing.assert_array_equal(replayed(X), trained(X))

    def test_a_layer_that_cannot_be_refreshed_is_named(self):
        class Fussy(Centre):
            def load_own_variables(self, store):
                return store.attrs

        fit(make(X, Centre), [Saver(self.dir, 600), Stop(0)], (X, Y))
        with self.assertRaisesRegex(ValueError, "'scale' could not be refreshed"):
            tf_hooks.warm_start(make(None, Fussy), self.dir / "model.ckpt-0")


class Pipeline(keras.Model):
    """Takes text, and turns it into numbers in `fit` and `evaluate`, as the tasks of keras-hub do."""

    def __init__(self):
        super().__init__()
        self.out = keras.layers.Dense(1, name="out")

    def call(self, x):
        return self.out(x)

    def _parsed(self, data):
        return data.map(lambda text, y: (tf.strings.to_number(text), y))

    def fit(self, x, **options):
        return super().fit(self._parsed(x), **options)

    def evaluate(self, x, **options):
        results = super().evaluate(self._parsed(x), **options)
        return {**results, "twice": 2 * results["loss"]}


class OwnEvaluateTest(helpers.TestCase):
    def make(self, strategy="default"):
        keras.utils.set_random_seed(0)
        with helpers.testing.get_strategy(strategy).scope():
            model = Pipeline()
            model.compile("adam", "mse", metrics=["mae"])
        return model

    def text(self):
        return helpers.dataset().map(lambda x, y: (tf.strings.as_string(x), y))

    @parameterized.parameters("default", "mirrored")
    @helpers.one_case_if_quick
    def test_in_memory(self, strategy):
        bare, model, fetch = self.make(strategy), self.make(strategy), helpers.Fetch("predictions")
        hook = tf_hooks.InMemoryEvaluatorHook(self.text, 100, every_n_iter=5, hooks=[fetch])
        keras.utils.set_random_seed(0)
        expected = fit(bare, [tf_hooks.Hook()], self.text(), shuffle=False).history
        keras.utils.set_random_seed(0)
        with self.warnings_about("ran out") as found:
            self.assertEqual(fit(model, [hook], self.text(), shuffle=False).history, expected)
        self.assertEqual((list(hook.results), list(fetch.seen), found), ([0, 5, 8], list(range(1, 9)), []))
        self.assertDictAlmostEqual(hook.results[8], model.evaluate(self.text(), verbose=0, return_dict=True), 5)

    def test_alone_and_as_a_task(self):
        specs, model = (tf_hooks.TrainSpec(self.text, 5), tf_hooks.EvalSpec(self.text, steps=3)), self.make()
        alone, _ = tf_hooks.train_and_evaluate(model, tf_hooks.RunConfig(self.dir), *specs)
        with helpers.testing.tf_config("evaluator"):
            task, _ = tf_hooks.train_and_evaluate(self.make(), tf_hooks.RunConfig(self.dir), *specs)
        expected = {**model.evaluate(self.text(), steps=3, verbose=0, return_dict=True), "global_step": 5}
        self.assertEqual((alone, task), (expected, expected))


if __name__ == "__main__":
    absltest.main()
