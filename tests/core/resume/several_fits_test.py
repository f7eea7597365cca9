"""Scripts that call `fit` more than once with the same hooks."""

import contextlib
import shutil

import keras
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.core.resume import parts


class KilledError(Exception):
    pass


class SeveralFitsTest(parts.TestCase):
    def killed(self, script, step):
        """Leaves the folder as a kill after that step would."""

        def kill(_):
            shutil.copytree(self.folder, self.dir / "killed")
            raise KilledError

        with contextlib.suppress(KilledError):
            script([parts.Saver(self.folder, save_steps=3, async_save=False), helpers.At(step, kill)])
        shutil.rmtree(self.folder)
        (self.dir / "killed").rename(self.folder)

    def assert_same_results(self, found, expected):
        for (weights, history), (its_weights, its_history) in zip(found, expected, strict=True):
            self.assert_same_weights(weights, its_weights)
            self.assertEqual(history, its_history)

    @parameterized.parameters(
        helpers.sample(
            [(package, counts_on) for package in ("keras", "tf_keras") for counts_on in (False, True)],
            ("keras", False),
            ("tf_keras", True),
        )
    )
    def test_transfer_learning_survives_a_kill_in_either_phase(self, package, counts_on):
        package = keras if package == "keras" else helpers.tf_keras()

        def script(hooks):
            model, results = parts.fresh_model(package), []
            for phase, rate in enumerate((0.1, 0.001)):
                model.get_layer("hidden").trainable = bool(phase)
                model.compile(package.optimizers.Adam(rate), "mse")
                epochs = {"initial_epoch": 2 * phase, "epochs": 2 + 2 * phase} if counts_on else {"epochs": 2}
                history = helpers.fit(model, hooks, helpers.dataset().shuffle(8, seed=1), **epochs)
                results.append((model.get_weights(), (history.epoch, history.history)))
            return results

        expected = script([])
        for step in helpers.sample([7, 17, 26], 17, 26):
            self.killed(script, step)
        with self.warnings_about("fit") as said:
            for _ in range(2):
                self.assert_same_results(script([parts.Saver(self.folder, save_steps=3)]), expected)
        self.assertEqual((tf_hooks.latest_step(self.folder), said), (32, []))

    def test_one_epoch_at_a_time_keeps_a_few_checkpoints_and_each_history(self):
        def script(hooks):
            model, data = helpers.shared_model(), helpers.dataset(2)
            keras.utils.set_random_seed(0)
            data = data.shuffle(2, seed=1)
            return [helpers.fit(model, hooks, data).history for _ in range(14)], model.get_weights()

        histories, weights = script([])
        self.killed(script, 23)
        with self.warnings_about("are no longer kept") as said:
            found = script([parts.Saver(self.folder, save_steps=3)])
        self.assertEqual((found[0], len(said)), (histories, 1))
        self.assert_same_weights(found[1], weights)
        self.assertLessEqual(len(helpers.kept(self.folder)), 10)

    def test_each_fit_may_have_its_own_data(self):
        def script(hooks):
            model, results = helpers.shared_model(), []
            for seed in range(3):
                history = helpers.fit(model, hooks, helpers.data(4, seed=seed))
                results.append((model.get_weights(), history.history))
            return results

        expected = script([])
        self.killed(script, 10)
        self.assert_same_results(script([parts.Saver(self.folder, save_steps=3)]), expected)

    def test_a_script_whose_first_fit_has_other_data_now_is_refused(self):
        def script(first_seed):
            model = helpers.shared_model()
            for seed, epochs in ((first_seed, 1), (9, 2)):
                helpers.fit(model, [parts.Saver(self.folder, 600)], helpers.data(4, seed=seed), epochs=epochs)

        script(1)
        self.assertRaisesRegex(ValueError, "this is another: the training data differs", script, 2)

    def test_a_fit_that_is_passed_through_writes_nothing(self):
        def script():
            model, exporter = helpers.shared_model(), tf_hooks.LatestExporter("latest", format="keras")
            hooks = tf_hooks.standard_hooks(tf_hooks.RunConfig(self.folder))
            hooks.append(tf_hooks.InMemoryEvaluatorHook(helpers.data(1), exporters=[exporter]))
            for epochs in (1, 2):
                helpers.fit(model, hooks, epochs=epochs)
            exports = sorted(path.name for path in (self.folder / "export/latest").iterdir())
            return self.files_of_the_run(), exports, tf_hooks.read_eval_metrics(self.folder / "eval")

        self.assertEqual(script(), script())


if __name__ == "__main__":
    absltest.main()
