"""Every exported hook, through the conformance suite."""

import importlib.util
import inspect
import os

import numpy as np
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tf_hooks import testing


class Spoiling(tf_hooks.Hook):
    """Moves a new run's weights into a file, so that only a warm start from there gives the usual result."""

    def __init__(self, path):
        self.path = path

    def initialize_state(self, session):
        weights = dict(session.state.weights.items())
        np.savez(self.path, **{name: weight.numpy() for name, weight in weights.items()})
        if session.global_step == 0:
            for weight in weights.values():
                weight.assign(np.ones(weight.shape, "float32"))


def warm_start(folder):
    return [Spoiling(f"{folder}/start.npz"), tf_hooks.WarmStartHook(f"{folder}/start.npz")]


class Results(tf_hooks.Hook):
    """Stands for an evaluator that finds a loss of 1 on steps 6 and 9."""

    def __init__(self, folder):
        super().__init__(every_n_steps=3)
        self.folder = folder

    def after_run(self, run_context, run_values):
        if run_context.step >= 6:
            run_context.session.write_summary("loss", 1.0, directory=f"{self.folder}/eval")
            run_context.session.flush_summaries()


def early(make, *arguments, **options):
    """These look on steps 1, 5 and 9."""
    return lambda folder: [Results(folder), make(tf_hooks.RunConfig(folder), *arguments, run_every_steps=4, **options)]


def by_a_function(folder):
    def should_stop():
        return 9 in tf_hooks.read_eval_metrics(f"{folder}/eval")

    return early(tf_hooks.make_early_stopping_hook, should_stop)(folder)


#: Each of these stops on step 9. `StopAtSecsHook` cannot; its own tests give it a clock.
STOPS = {
    "StopAtStepHook": lambda folder: tf_hooks.StopAtStepHook(last_step=9),
    "StopAtCheckpointStepHook": lambda folder: tf_hooks.StopAtCheckpointStepHook(
        helpers.DATA / "checkpoints/estimator_digits", 9
    ),
    "make_stop_at_checkpoint_step_hook": lambda folder: tf_hooks.make_stop_at_checkpoint_step_hook(
        tf_hooks.RunConfig(folder), 9
    ),
    "make_early_stopping_hook": by_a_function,
    "stop_if_higher_hook": early(tf_hooks.stop_if_higher_hook, "loss", 0.5, min_steps=9),
    "stop_if_lower_hook": early(tf_hooks.stop_if_lower_hook, "loss", 2, min_steps=9),
    "stop_if_no_increase_hook": early(tf_hooks.stop_if_no_increase_hook, "loss", 3),
    "stop_if_no_decrease_hook": early(tf_hooks.stop_if_no_decrease_hook, "loss", 3),
}
FRONT_ENDS = ["fit", "loop", *(["tf_keras"] if importlib.util.find_spec("tf_keras") else [])]
HELD_OUT = testing.HookConformance().make_data()
HOOKS = {
    "Hook": lambda folder: tf_hooks.Hook(every_n_steps=2),
    "SessionRunHook": lambda folder: tf_hooks.SessionRunHook(),
    **STOPS,
    "StopAtSecsHook": lambda folder: tf_hooks.StopAtSecsHook(3600),
    "GlobalStepWaiterHook": lambda folder: tf_hooks.GlobalStepWaiterHook(
        1000, model_dir=helpers.DATA / "checkpoints/estimator_digits"
    ),
    "LoggingTensorHook": lambda folder: tf_hooks.LoggingTensorHook(["loss", "hidden"], 4, at_end=True),
    "StepCounterHook": lambda folder: tf_hooks.StepCounterHook(3, output_dir=folder),
    "SummarySaverHook": lambda folder: tf_hooks.SummarySaverHook(5, output_dir=folder),
    "ProfilerHook": lambda folder: tf_hooks.ProfilerHook(7, output_dir=folder),
    "FinalOpsHook": lambda folder: tf_hooks.FinalOpsHook(["accuracy", "logits/bias"]),
    "FeedFnHook": lambda folder: tf_hooks.FeedFnHook(lambda: {"learning_rate": 0.001}),
    "CheckpointSaverHook": lambda folder: tf_hooks.CheckpointSaverHook(folder, save_steps=5, resume=False),
    "WarmStartHook": warm_start,
    "NanTensorHook": lambda folder: tf_hooks.NanTensorHook(),
    "NumericsGuard": lambda folder: tf_hooks.NumericsGuard("rollback", snapshot_every_steps=4, report_dir=folder),
    "HealthPillHook": lambda folder: tf_hooks.HealthPillHook(folder, every_n_steps=5),
    "DumpingDebugHook": lambda folder: tf_hooks.DumpingDebugHook(folder, every_n_steps=5),
    "InMemoryEvaluatorHook": lambda folder: tf_hooks.InMemoryEvaluatorHook(HELD_OUT, every_n_iter=7, output_dir=folder),
    "WatchdogHook": lambda folder: tf_hooks.WatchdogHook(),
    "StatusHook": lambda folder: tf_hooks.StatusHook(folder, every_n_secs=0.02),
    "TrackerHook": lambda folder: tf_hooks.TrackerHook(print),
    "standard_hooks": lambda folder: tf_hooks.standard_hooks(tf_hooks.RunConfig(log_step_count_steps=4)),
}


# These reach into the step or its variables, so `make test` takes them through strategies too.
INSIDE_THE_STEP = ("NumericsGuard", "HealthPillHook", "InMemoryEvaluatorHook", "standard_hooks")


def conformance_of(make, name=""):
    """Returns the members of a test class. A test that is None is left out."""
    tests = [test for test in dir(testing.HookConformance) if test.startswith("test_")]
    chosen = ["test_conforms_with_op_determinism", "test_conforms_in_a_loop_default_steps_per_execution_4"]
    chosen.append("test_conforms_on_tf_keras_default_steps_per_execution_4")
    # Under `make test` the hooks take turns at these.
    turn = list(HOOKS).index(name) % len(chosen) if name in HOOKS and name != "StopAtStepHook" else 0
    chosen = chosen[turn:] + chosen[:turn]
    if name in INSIDE_THE_STEP:
        chosen.insert(0, "test_conforms_mirrored_steps_per_execution_4")
    left_out = set(tests) - set(helpers.sample(tests, *chosen))
    members = {"make_hook": lambda self, directory: make(directory), "front_ends": FRONT_ENDS}
    return {**members, "stops_by_itself": name in STOPS, **dict.fromkeys(left_out)}


for name, make in HOOKS.items():
    bases = testing.HookConformance, helpers.TestCase
    globals()[f"Test{name}"] = type(f"Test{name}", bases, conformance_of(make, name))


class SuiteTest(helpers.TestCase):
    def test_no_hook_is_missing(self):
        exported = {name: getattr(tf_hooks, name) for name in tf_hooks.__all__}
        hooks = {
            name for name, thing in exported.items() if inspect.isclass(thing) and issubclass(thing, tf_hooks.Hook)
        }
        self.assertEqual(set(HOOKS), hooks | {name for name in exported if name.endswith("_hook")} | {"standard_hooks"})

    def test_the_suite_catches_bad_hooks(self):
        class Meddling(tf_hooks.Hook):
            def after_run(self, run_context, run_values):
                self.model.weights[0].assign(self.model.weights[0] * 1.001)

        class Unsaveable(tf_hooks.Hook):
            def get_state(self):
                return {"module": os}

        for hook, name, message in (
            (Meddling(), "", "changed the weights"),
            (Unsaveable(), "", "Only JSON values"),
            (tf_hooks.StopAtStepHook(last_step=10), "StopAtStepHook", "did not stop on its step"),
        ):
            case = type(
                "Case", (testing.HookConformance, absltest.TestCase), conformance_of(lambda _, hook=hook: hook, name)
            )()
            self.assertRaisesRegex((AssertionError, TypeError), message, case.test_conforms_with_op_determinism)


if __name__ == "__main__":
    absltest.main()
