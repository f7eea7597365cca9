import os
import signal

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, dataset, fit, make_model, shared_model

Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook


class Shuffling(keras.utils.PyDataset):
    def __init__(self):
        super().__init__()
        self.random, self.order = np.random.default_rng(0), np.arange(48)

    def __len__(self):
        return 8

    def __getitem__(self, index):
        return tuple(part[self.order[6 * index : 6 * index + 6]] for part in helpers.data())

    def on_epoch_end(self):
        self.order = self.random.permutation(48)


def noisy(x, y):
    return x + tf.random.normal(tf.shape(x), seed=1), y


def uneven():
    return tuple(part[:-2] for part in helpers.data())


SOURCES = {
    "arrays": lambda: {"source": uneven(), "shuffle": True},
    "shuffled": lambda: {"source": dataset().shuffle(8, seed=1)},
    "unknown_length": lambda: {"source": dataset().shuffle(8, seed=1).filter(lambda *_: True)},
    "endless": lambda: {"source": dataset(5).shuffle(5, seed=1).repeat(), "steps_per_epoch": 8},
    "random_map": lambda: {"source": dataset(5).repeat().map(noisy), "steps_per_epoch": 8},
    "py_dataset": lambda: {"source": Shuffling(), "shuffle": True},
    "generator": lambda: {"source": (Shuffling()[i % 7] for i in range(99)), "steps_per_epoch": 8},
}


def everything():
    inner = keras.optimizers.Adam(0.01, use_ema=True, gradient_accumulation_steps=3)
    return keras.optimizers.LossScaleOptimizer(inner, dynamic_growth_steps=5)


def far_from_its_averages():
    """Returns a model whose weights a swap with their averages rounds."""
    return make_model(optimizer=lambda: keras.optimizers.Adam(0.2, use_ema=True, ema_momentum=0.95))


def crash(_):
    raise ZeroDivisionError


class ResumeTest(helpers.TestCase):
    def run_in_parts(self, make, stops, arguments=dict, callbacks=list, **saver):
        """Returns the weights and last logs of a straight run, and of one that restarts at each of `stops`."""
        results = []
        for name, ends in (("straight", []), ("parts", stops)):
            for end in [*ends, None]:
                model = make()
                keras.utils.set_random_seed(3)
                hooks = [
                    Saver(self.dir / name, **{"save_steps": 100, **saver}),
                    *callbacks(),
                    *([Stop(last_step=end)] if end else []),
                ]
                history = fit(model, hooks, **{"epochs": 3, **arguments()}).history
            results.append(
                (model.get_weights(), {key: values[-1] for key, values in history.items()}, tf_hooks.global_step(model))
            )
        self.assert_same_weights(results[0][0], results[1][0])
        self.assertEqual(results[0][1:], results[1][1:])
        return results[0]

    @parameterized.parameters(
        *((source, ("default", 1)) for source in SOURCES),
        *((source, ("mirrored", 4)) for source in helpers.sample(SOURCES, "shuffled", "endless")),
    )
    @helpers.one_case_if_quick
    def test_data(self, source, model):
        if source == "generator" and model[0] == "mirrored":
            self.skipTest("under a strategy, Keras drops an unknown number of a generator's batches before it trains")
        with self.warnings_about("The data") as found:
            self.run_in_parts(lambda: shared_model(*model), [7, 8, 19], SOURCES[source])
        self.assertEqual(found, [])

    @parameterized.named_parameters(
        ("unbuilt", lambda: make_model(rich=True, built=False), 13),
        *helpers.sample([("mirrored", lambda: make_model("mirrored", rich=True), 19)]),
        *helpers.sample([("scaled_accumulated_averaged", lambda: make_model(optimizer=everything, rich=True), 6)]),
        ("gan", helpers.gan, 11),
        ("eager_gan", lambda: helpers.gan(run_eagerly=True), 11),
    )
    @helpers.one_case_if_quick
    def test_models(self, make, stop):
        self.run_in_parts(make, [stop], SOURCES["shuffled"])

    def test_a_crash_in_batch_13(self):
        straight = shared_model()
        fit(straight, epochs=3)
        expected = straight.get_weights()
        with self.assertRaises(ZeroDivisionError):
            fit(shared_model(), [Saver(self.dir, save_steps=4), At(13, crash)], epochs=3)
        for _ in range(2):
            fit(model := make_model(seed=1), [Saver(self.dir, save_steps=4)], epochs=3)
            self.assertEqual(tf_hooks.global_step(model), 24)
            self.assert_same_weights(model, expected)

    @helpers.long
    def test_keras_callbacks_spend_no_patience_twice(self):
        def callbacks():
            return [
                keras.callbacks.EarlyStopping("val_loss", min_delta=9.0, patience=4, restore_best_weights=False),
                keras.callbacks.ReduceLROnPlateau("val_loss", 0.5, patience=2, min_delta=9.0),
                keras.callbacks.LearningRateScheduler(lambda epoch, rate: rate * 0.9),
            ]

        def arguments():
            return {"epochs": 9, "validation_data": helpers.data(1)}

        self.assertEqual(self.run_in_parts(shared_model, [11, 16, 27], arguments, callbacks)[2], 40)

    @parameterized.parameters(helpers.sample(["crashed", "finished", "out_of_patience"], "crashed", "out_of_patience"))
    @helpers.long
    def test_between_two_epochs_with_the_averages_swapped_in(self, ending):
        # One object for all starts, as in a notebook, so that it remembers a swap that the restore has undone.
        swap = keras.callbacks.SwapEMAWeights(swap_on_epoch=True)

        def start(*more, swap=swap):
            model = far_from_its_averages()
            patience = 1 if ending == "out_of_patience" else 9
            fit(model, [*more, swap, keras.callbacks.EarlyStopping("loss", 9.0, patience)], epochs=3)
            return model

        expected = start(swap=keras.callbacks.SwapEMAWeights(swap_on_epoch=True))
        if ending == "crashed":
            in_the_second = keras.callbacks.LambdaCallback(on_epoch_begin=lambda epoch, _: epoch == 1 and crash(_))
            with self.assertRaises(ZeroDivisionError):
                start(Saver(self.dir, save_steps=99), in_the_second)
        else:
            start(Saver(self.dir, save_steps=99))
        self.assert_same_weights(start(Saver(self.dir, save_steps=99)), expected)

    def test_the_best_model_is_kept_after_a_restart(self):
        def best():
            return keras.callbacks.ModelCheckpoint(
                self.dir / "best.weights.h5", "val_loss", save_best_only=True, save_weights_only=True
            )

        x, y = helpers.data()
        fit(shared_model(), [Saver(self.dir, save_steps=99), best()], validation_data=(x, y))
        spoil = At(15, lambda context: context.session.model.layers[-1].bias.assign([99.0]))
        before = (self.dir / "best.weights.h5").read_bytes()
        fit(make_model(), [Saver(self.dir, save_steps=99), best(), spoil], epochs=2, validation_data=(x, y))
        self.assertEqual((self.dir / "best.weights.h5").read_bytes(), before)

    def test_a_users_hook_keeps_state(self):
        class Sum(helpers.Fetch):
            total = np.zeros(2)

            def after_run(self, run_context, run_values):
                self.total = self.total + run_context.step

            def get_state(self):
                return {"total": self.total}

            def set_state(self, state):
                self.total = state["total"]

        for last_step in (3, 6):
            fit(shared_model(), [Saver(self.dir, save_steps=2), hook := Sum(), Stop(last_step=last_step)])
        self.assertEqual(hook.total.tolist(), [21, 21])

    def test_under_another_strategy_and_other_automatic_names(self):
        def make(strategy):
            return make_model(
                strategy, layers=lambda: [keras.layers.Dense(4, "tanh"), keras.layers.Dense(4), keras.layers.Dense(1)]
            )

        expected = fit(straight := make("default")).history
        for strategy, last_step in (("mirrored", 3), ("default", 5), ("mirrored", 8)):
            history = fit(
                model := make(strategy), [Saver(self.dir, save_steps=99), Stop(last_step=last_step)], dataset()
            ).history
        self.assert_same_weights(model, straight, atol=1e-5)
        self.assertAlmostEqual(history["mae"][0], expected["mae"][0], places=5)

    def test_another_seed_finishes_the_epoch_with_each_of_its_rows(self):
        seen = []
        for seed, steps in ((1, 3), (2, 99)):
            hooks = [
                Saver(self.dir, save_steps=99, data_position="replay"),
                fetch := helpers.Fetch("labels"),
                Stop(steps),
            ]
            with self.warnings_about("does not come in the order") as found:
                fit(shared_model(), hooks, dataset(12).shuffle(12, seed=seed))
            seen += fetch.seen.values()
        self.assertEqual(found, [])
        self.assertCountEqual(np.concatenate(seen).ravel(), helpers.data(12)[1].ravel())

    def test_restart_begins_the_epoch_again(self):
        fit(shared_model(), [Saver(self.dir, save_steps=99), Stop(11)], epochs=2)
        fit(model := shared_model(), [Saver(self.dir, save_steps=99, data_position="restart")], epochs=2)
        self.assertEqual(tf_hooks.global_step(model), 19)

    def test_sigterm_cuts_a_validation_short_and_resumes_exactly(self):
        batches, arguments = [], {"epochs": 2, "validation_data": helpers.data(50)}

        class Terminate(keras.callbacks.Callback):
            def on_test_batch_end(self, batch, logs=None):
                batches.append(batch)
                os.kill(os.getpid(), signal.SIGTERM)

        expected = fit(shared_model(), **arguments).history
        with self.assertRaises(SystemExit):
            fit(shared_model(), [Saver(self.dir, save_steps=99), Terminate()], **arguments)
        self.assertLess(len(batches), 3)
        self.assertEqual(tf_hooks.latest_step(self.dir), 8)
        self.assertEqual(fit(shared_model(), [Saver(self.dir, save_steps=99)], **arguments).history, expected)

    @helpers.long
    def test_sigterm_in_a_validation_with_the_averages_swapped_in(self):
        def start(*more):
            model = far_from_its_averages()
            fit(model, [*more, keras.callbacks.SwapEMAWeights()], epochs=3, validation_data=helpers.data(9))
            return model

        class Terminate(keras.callbacks.Callback):
            def on_test_batch_end(self, batch, logs=None):
                signal.raise_signal(signal.SIGTERM)

        with self.assertRaises(SystemExit):
            start(Saver(self.dir, save_steps=99), Terminate())
        self.assert_same_weights(start(Saver(self.dir, save_steps=99)), start())


if __name__ == "__main__":
    absltest.main()
