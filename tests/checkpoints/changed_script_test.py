"""The script or the checkpoint?"""

import shutil

import keras
import numpy as np
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, Fetch, fit, make_model, shared_model

Saver, Stop, Adam = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook, keras.optimizers.Adam


def with_rate(rate):
    model = shared_model()
    model.optimizer.learning_rate = rate
    return model


def rate_of(model):
    return round(float(model.optimizer.learning_rate), 6)


class ChangedScriptTest(helpers.TestCase):
    def start(self, model, hooks=(), **arguments):
        """Returns the lines about changes."""
        with self.logs_about("The script has changed") as lines:
            fit(model, [Saver(self.dir, 600), *hooks], **arguments)
        return lines

    def test_the_scripts_rate_wins_only_where_it_has_changed(self):
        def halve(_):
            model.optimizer.learning_rate = model.optimizer.learning_rate / 2

        found = []
        for step, rate in enumerate((0.08, 0.08, 0.01, 0.01), 1):
            model = make_model(optimizer=lambda rate=rate: Adam(rate))
            found.append((self.start(model, [At(step, halve), Stop(1)]), rate_of(model)))
        line = "The script has changed since the checkpoint, and the script's values are used: "
        change = "optimizer/learning_rate was 0.08 and is 0.01."
        self.assertEqual(found, [([], 0.04), ([], 0.02), ([line + change], 0.005), ([], 0.0025)])

    @parameterized.parameters(
        "lambda epoch, rate: rate if epoch < {} else rate / 10",
        "lambda epoch, rate: rate * max(epoch in (0, {}) for _ in 'a')",
        "lambda epoch, rate, last={}: rate * (epoch < last)",
        "lambda epoch, rate: rate * (epoch < LAST)",
    )
    def test_a_whole_number_in_a_function_is_a_setting(self, code):
        def run(number):
            schedule = eval(code.format(number), {"LAST": number, "__name__": "script"})
            self.start(shared_model(), [keras.callbacks.LearningRateScheduler(schedule)])

        run(20)
        run(20)
        self.assertRaisesRegex(ValueError, "LearningRateScheduler/numbers was .*20.* and is .*30", run, 30)

    @helpers.long
    def test_trading_batch_size_for_accumulation_keeps_the_step_and_the_row(self):
        labels, seen = helpers.data()[1], {}
        for batch_size, gathered in ((2, 3), (6, None), (3, 2)):
            model = make_model(optimizer=lambda count=gathered: Adam(0.01, gradient_accumulation_steps=count))
            lines = self.start(model, [fetch := Fetch("labels"), Stop(2)], batch_size=batch_size)
            seen.update(fetch.seen)
        self.assertRegex(lines[0], "gradient_accumulation_steps was 1 and is 2; batch_size was 6 and is 3")
        self.assertEqual((list(seen), int(model.optimizer.iterations)), ([1, 2, 3, 4, 5, 6], 6))
        np.testing.assert_array_equal([batch[-1] for batch in seen.values()], labels[5:36:6])

    def test_an_unfrozen_layer_gets_fresh_slots_and_an_average_of_its_own_weights(self):
        def make(trainable):
            stack = [keras.layers.Dense(5, name="hidden", trainable=trainable), keras.layers.Dense(1, name="out")]
            return make_model(optimizer=lambda: Adam(0.01, use_ema=True), layers=lambda: stack)

        self.start(make(False), [Stop(3)])
        model, seen = make(True), []
        model.layers[0].set_weights([9 + weight for weight in model.layers[0].get_weights()])

        class Look(tf_hooks.Hook):
            def after_create_session(self, session, coord):
                seen.append(session.state.snapshot())

        with self.logs_about("start fresh") as fresh:
            lines = self.start(model, [Look(every_n_steps=99)])
        self.assertIn("hidden/kernel/trainable was False and is True", lines[0])
        self.assertIn("optimizer/hidden/kernel/momentum", fresh[0])
        self.assertTrue(np.any(seen[0]["optimizer/out/kernel/momentum"]))
        np.testing.assert_array_equal(seen[0]["optimizer/hidden/kernel/average"], seen[0]["hidden/kernel"])
        self.assertEqual(tf_hooks.global_step(model), 8)

    def test_another_kind_of_optimizer_takes_no_slot_of_the_same_name(self):
        self.start(shared_model(), [Stop(3)])
        model = make_model(optimizer=lambda: keras.optimizers.SGD(0.0, momentum=0.9))
        self.assertIn("optimizer/class was Adam and is SGD", self.start(model, [Stop(1)])[0])
        self.assertEqual([np.any(slot) for slot in model.optimizer.momentums], [False] * 4)
        self.assertEqual(tf_hooks.global_step(model), 4)

    @parameterized.named_parameters(
        ("rate", lambda: with_rate(0.5), {}, "learning_rate was 0.01 and is 0.5"),
        ("batch_size", shared_model, {"batch_size": 4}, "batch_size was 6 and is 4"),
        ("class_weight", shared_model, {"class_weight": {0: 2.0}}, "class_weight was None"),
        ("loss", lambda: make_model(loss="mae"), {}, "loss was mse and is mae"),
        (
            "activation",
            lambda: make_model(
                layers=lambda: [keras.layers.Dense(5, "relu", name="hidden"), keras.layers.Dense(1, name="out")]
            ),
            {},
            "hidden/activation was tanh and is relu",
        ),
    )
    @helpers.one_case_if_quick
    def test_a_finished_run_with_other_settings_is_an_error(self, make, arguments, change):
        self.start(shared_model())
        before = {path: path.read_bytes() for path in self.dir.glob("model*")}
        with self.assertRaisesRegex(ValueError, f"finished run, and this is another.*{change}.*a new folder"):
            self.start(make(), **arguments)
        self.assertEqual({path: path.read_bytes() for path in self.dir.glob("model*")}, before)
        self.start(model := make(), epochs=2, **arguments)
        self.assertEqual(tf_hooks.global_step(model), 8 + 48 // arguments.get("batch_size", 6))

    @parameterized.parameters("compiled", "rate", "loaded")
    def test_a_second_fit_trains_on_from_the_model_as_it_is(self, change):
        model = make_model()
        self.start(model, [At(2, lambda _: model.save_weights(self.dir / "early.weights.h5")), Stop(3)])
        if change == "compiled":
            model.compile(Adam(), "mse")
        if change == "loaded":
            model.load_weights(self.dir / "early.weights.h5")
        model.optimizer.learning_rate = 0.0
        model.weights[0].assign(np.ones((4, 5)))
        self.start(model, [Stop(2)])
        self.assertEqual((rate_of(model), tf_hooks.latest_step(self.dir), tf_hooks.global_step(model)), (0, 5, 5))
        np.testing.assert_array_equal(model.weights[0], np.ones((4, 5)))

    def test_a_script_of_fits_that_go_on_from_one_another_resumes_in_the_right_one(self):
        def script(model, hooks):
            for epoch in range(3):
                self.start(model, hooks, initial_epoch=epoch, epochs=epoch + 1)

        fit(expected := make_model(), epochs=3)
        self.assertRaises(ZeroDivisionError, script, shared_model(), [At(19, lambda _: 1 / 0)])
        for _ in range(2):
            script(model := shared_model(), [])
            self.assert_same_weights(model, expected)

    def test_a_job_that_a_callback_has_stopped_goes_on_and_says_so(self):
        one_epoch = keras.callbacks.LambdaCallback(on_epoch_end=lambda *_: setattr(model, "stop_training", True))
        with self.logs_about("LambdaCallback had set stop_training") as lines:
            for _ in range(2):
                self.start(model := shared_model(), [one_epoch], epochs=3)
        self.assertEqual((tf_hooks.global_step(model), len(lines)), (16, 1))

    def test_the_numbers_in_a_function_are_settings(self):
        def halving(first):
            return keras.callbacks.LearningRateScheduler(lambda epoch, rate: first * 0.5**epoch)

        for _ in range(2):
            self.start(shared_model(), [halving(0.1)])
        self.assertRaisesRegex(
            ValueError, "LearningRateScheduler was.*0.1.*0.2", self.start, shared_model(), [halving(0.2)]
        )

    def test_format_1_keeps_its_rate_and_warns(self):
        shutil.copytree(helpers.DATA / "formats/checkpoint_v1", self.dir, dirs_exist_ok=True)
        with self.assertWarnsRegex(UserWarning, "0.5 in the script and 0.01 in the checkpoint"):
            self.start(model := with_rate(0.5))
        self.assertEqual(rate_of(model), 0.01)


if __name__ == "__main__":
    absltest.main()
