import itertools

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model, shared_model
from tf_hooks import testing

Dense = keras.layers.Dense


class WarmStartTest(helpers.TestCase):
    def saved(self, model, name="old", steps=0):
        fit(model, [tf_hooks.CheckpointSaverHook(self.dir / name, save_steps=99), tf_hooks.StopAtStepHook(steps)])
        return self.dir / name

    @parameterized.named_parameters(testing.combinations(saved_under=["default", "mirrored"]))
    def test_every_replica_gets_the_value_and_training_starts_afresh(self, strategy, saved_under):
        old = shared_model(saved_under)
        path, expected = self.saved(old, steps=3), old.get_weights()
        for in_scope in (False, True):
            model = make_model(strategy, seed=1)
            with (model.distribute_strategy if in_scope else tf.distribute.get_strategy()).scope():
                tf_hooks.warm_start(model, path)
            for weight, value in zip(model.weights, expected, strict=True):
                for copy in model.distribute_strategy.experimental_local_results(weight.value):
                    np.testing.assert_array_equal(copy, value)
            self.assertEqual((tf_hooks.global_step(model), model.optimizer.built), (0, False))

    def test_a_checkpoint_wins_in_any_order_and_a_second_fit_goes_on(self):
        old = make_model(rich=True)
        path = self.saved(old, steps=3)
        model, warm = make_model(rich=True, built=False, seed=1), tf_hooks.WarmStartHook(path)
        fit(model, [warm, tf_hooks.StopAtStepHook(0)])
        self.assert_same_weights(model, old)
        self.saved(model, "new", steps=2)
        trained = model.get_weights()
        fit(model, [warm, tf_hooks.StopAtStepHook(0)])
        self.assert_same_weights(model, trained)
        for order in itertools.permutations(
            [tf_hooks.WarmStartHook(path), tf_hooks.CheckpointSaverHook(self.dir / "new", 60)]
        ):
            restarted = make_model(rich=True, seed=2)
            fit(restarted, [*order, tf_hooks.StopAtStepHook(0)])
            self.assert_same_weights(restarted, trained)

    def test_automatic_names_match_by_order_even_where_they_overlap(self):
        def numbered(first, seed):
            return make_model(layers=lambda: [Dense(4, name=f"dense_{first + i}") for i in range(3)], seed=seed)

        old, new = numbered(8, 0), numbered(9, 1)
        report = tf_hooks.warm_start(new, self.saved(old))
        self.assert_same_weights(new, old)
        self.assertEqual(report.loaded["dense_9/kernel"], "dense_8/kernel")
        part = make_model(layers=lambda: [Dense(4, name="dense_9")])
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "ambiguous"):
            tf_hooks.warm_start(part, self.dir / "old")

    def test_every_problem_is_listed_and_nothing_changes(self):
        np.savez(
            self.dir / "m.npz",
            **{
                "hidden/kernel": np.ones((4, 5)),
                "hidden/bias": np.full(5, 0.1),
                "out/kernel": np.ones((5, 9)),
                "out/bais": np.ones(1),
            },
        )
        model = make_model()
        with self.assertRaises(tf_hooks.WarmStartError) as raised:
            tf_hooks.warm_start(model, self.dir / "m.npz", [".*", "nothing"], None, {"hiden/bias": "x"})
        for text in (
            "'nothing', which matches no",
            "Did you mean 'hidden/bias'",
            "would lose",
            "(5, 1) in the model and (5, 9)",
            "Did you mean 'out/bais'",
        ):
            self.assertIn(text, str(raised.exception))
        self.assertLen(raised.exception.problems, 5)
        self.assert_same_weights(model, make_model())

    def test_a_smaller_head_is_skipped_on_request_and_reported(self):
        old = make_model(layers=lambda: [Dense(5, name="hidden"), Dense(10, name="out")], seed=1)
        old.save(self.dir / "m.keras")
        model = make_model()
        with self.assertRaises(tf_hooks.WarmStartError):
            tf_hooks.warm_start(model, self.dir / "m.keras")
        dry = tf_hooks.warm_start(model, self.dir / "m.keras", on_mismatch="skip", dry_run=True)
        self.assert_same_weights(model, make_model())
        report = tf_hooks.warm_start(model, self.dir / "m.keras", on_mismatch="skip")
        self.assertEqual(report, dry)
        self.assertEqual(
            (list(report.loaded), list(report.skipped)), (["hidden/kernel", "hidden/bias"], ["out/kernel", "out/bias"])
        )
        self.assertRegex(str(report), r"out/kernel +left as initialised +\(5, 1\) here, \(5, 10\) in the source")
        self.assert_same_weights(model.layers[0], old.layers[0])

    def test_several_sources_in_order(self):
        np.savez(self.dir / "a.npz", u=np.float32(1), v=np.float32(1))
        np.savez(self.dir / "b.npz", v=np.float32(2), w=np.float32(2))
        module = tf.Module()
        module.all = [tf.Variable(0.0, name=name) for name in "uvw"]
        tf_hooks.warm_start(module, [self.dir / "a.npz", self.dir / "b.npz"])
        self.assertEqual([float(variable) for variable in module.all], [1, 2, 2])

    def test_selection(self):
        path, model = self.saved(make_model(seed=1)), make_model()
        cases = [
            ("out", ["out/kernel", "out/bias"]),
            ([".*/bias:0", model.weights[0]], ["hidden/kernel", "hidden/bias", "out/bias"]),
        ]
        for selectors, expected in cases:
            self.assertEqual(list(tf_hooks.warm_start(model, path, selectors).loaded), expected)
        self.assertEqual(list(tf_hooks.warm_start(model.layers[1], path).loaded), ["out/kernel", "out/bias"])

    def test_bad_arguments(self):
        for arguments, message in [
            ({"on_missing": "ignore"}, "on_missing"),
            ({"vars_to_warm_start": "("}, "vars_to_warm_start"),
        ]:
            with self.assertRaisesRegex(ValueError, message):
                tf_hooks.WarmStartSettings("somewhere", **arguments)
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "Build it first"):
            tf_hooks.warm_start(make_model(built=False), "somewhere")
        with self.assertRaisesRegex(tf_hooks.WarmStartError, "no file, folder or checkpoint"):
            tf_hooks.warm_start(make_model(), self.dir / "absent")


if __name__ == "__main__":
    absltest.main()
