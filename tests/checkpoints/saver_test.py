import os
import shutil
import signal
import threading
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, fit, kept, make_model, shared_model
from tf_hooks.checkpoints import checkpoint_format

Saver, Stop = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook


class Listener(tf_hooks.CheckpointSaverListener):
    def __init__(self, stop_at=None):
        self.calls, self.stop_at = [], stop_at

    def begin(self):
        self.calls.append(["begin"])

    def before_save(self, session, step):
        self.calls.append(["before_save", step])

    def after_save(self, session, step):
        self.calls.append(["after_save", step])
        return self.stop_at is not None and step >= self.stop_at

    def end(self, session, step):
        self.calls.append(["end", step])


class EstimatorReferenceTest(helpers.TestCase):
    @parameterized.product(row=helpers.reference("hooks.json"), steps_per_execution=[1, 4])
    def test_matches(self, row, steps_per_execution):
        model, arguments, listener, logged = shared_model("default", steps_per_execution), dict(row["args"]), None, []
        model.optimizer.iterations.assign(row["start_step"])
        if row["hook"] == "CheckpointSaverHook":
            listener = Listener(arguments.pop("listener_stops_at", None))
            arguments.update(checkpoint_dir=self.dir, listeners=[listener], keep_max=3)
        elif row["hook"] == "LoggingTensorHook":
            arguments.update(tensors=["global_step"], formatter=lambda values: logged.append(values["global_step"]))
        with self.warnings_about(""):
            fit(model, [getattr(tf_hooks, row["hook"])(**arguments)], helpers.data(row["steps_offered"]))
        found = {
            "final_step": tf_hooks.global_step(model),
            "logged_after_steps": logged,
            "listener_calls": listener and listener.calls,
            "kept_of_3": [f"model.ckpt-{step}" for step in kept(self.dir)],
        }
        self.assertEqual(row, {**row, **{key: value for key, value in found.items() if key in row}})


class SaverTest(helpers.TestCase):
    def save(self, last_step=8, directory=None, model=None, **arguments):
        model = model or shared_model()
        fit(
            model, [Saver(directory or self.dir, **{"save_steps": 2, **arguments}), Stop(last_step=last_step)], epochs=9
        )
        return model

    def test_tensorflow_reads_it_by_name(self):
        model = self.save(3)
        np.testing.assert_array_equal(tf.train.load_variable(str(self.dir), "hidden/kernel"), model.weights[0])
        self.assertEqual(tf.train.load_variable(str(self.dir), "global_step"), 3)

    def test_a_run_already_at_its_last_step_trains_nothing(self):
        weights = self.save(5).get_weights()
        self.assert_same_weights(self.save(5), weights)
        self.assertEqual(kept(self.dir), [0, 2, 4, 5])

    def test_a_second_fit_of_the_same_model_trains_again(self):
        model, saver = shared_model(), Saver(self.dir, save_steps=4)
        for _ in range(2):
            fit(model, [saver])
        self.assertEqual(tf_hooks.latest_step(self.dir), 16)

    def test_estimators_checkpoints_are_left_alone(self):
        shutil.copytree(helpers.DATA / "checkpoints/estimator_digits", self.dir, dirs_exist_ok=True)
        before = {path: path.read_bytes() for path in self.dir.iterdir()}
        self.assertEqual(tf_hooks.latest_step(self.dir), 1500)
        self.assertRaisesRegex(ValueError, "Estimator.*warm start", self.save)
        model = shared_model()
        model.optimizer.iterations.assign(1500)
        self.save(1504, model=model, resume=False, keep_max=1)
        self.assertEqual({path: path.read_bytes() for path in before}, before)

    @parameterized.parameters("cut_data", "cut_index", "flip", "no_data", "no_index")
    def test_a_damaged_newest_falls_back(self, damage):
        expected = self.save(8).get_weights()
        path = self.dir / ("model.ckpt-8" + (".index" if "index" in damage else checkpoint_format.DATA))
        raw = path.read_bytes()
        path.write_bytes(raw[:20] + bytes([raw[20] ^ 1]) + raw[21:] if damage == "flip" else raw[: len(raw) // 2])
        if damage.startswith("no_"):
            path.unlink()
        with self.assertWarnsRegex(UserWarning, "ckpt-8 is damaged.*Resuming from model.ckpt-6"):
            self.assert_same_weights(self.save(8), expected)
        self.assertEqual(checkpoint_format.read(str(self.dir / "model.ckpt-8")).step, 8)

    def test_with_nothing_but_damage_it_does_not_start_afresh(self):
        self.save(0)
        (self.dir / "model.ckpt-0.index").write_bytes(b"?")
        self.assertRaisesRegex(ValueError, "Every checkpoint.*damaged", self.save)

    def test_another_model_is_refused_before_anything_changes(self):
        fit(shared_model(), [Saver(self.dir, 600), Stop(3)])
        model = make_model(rich=True, seed=1)
        before = model.get_weights()
        self.assertRaisesRegex(
            ValueError, r"norm/gamma is \(5,\) float32 in the model and missing", self.save, model=model
        )
        self.assert_same_weights(model, before)

    def test_retention_across_restarts(self):
        clock = self.fake_clock()
        (self.dir / "model.ckpt-2.notes").write_text("mine")
        for last_step in (5, 12):
            saver = Saver(self.dir, save_steps=1, keep_max=2, keep_every_n_hours=4, async_save=False)
            fit(shared_model(), [saver, clock.per_batch(3600), Stop(last_step=last_step)], epochs=9)
        self.assertEqual(kept(self.dir), [4, 8, 11, 12])
        self.assertTrue((self.dir / "model.ckpt-2.notes").exists())

    def test_timed_saves(self):
        clock = self.fake_clock()
        fit(shared_model(), [Saver(self.dir, save_secs=2.5), clock.per_batch(1)])
        self.assertEqual(kept(self.dir), [0, 4, 8])

    def test_moved_folders_odd_names_and_other_file_systems(self):
        expected = self.save(8, self.dir / "straight").get_weights()
        self.save(3, self.dir / "first")
        (self.dir / "first").rename(self.dir / "lr [0.1] *")
        self.assert_same_weights(self.save(8, self.dir / "lr [0.1] *"), expected)
        self.save(3, ram := f"ram://{self.dir.name}")
        self.assert_same_weights(self.save(8, ram), expected)
        self.assertEqual(tf_hooks.latest_step(ram), 8)

    def test_starting_afresh_over_old_checkpoints(self):
        self.save(8, keep_max=2)
        self.save(6, keep_max=2, resume=False)
        self.assertEqual((tf_hooks.latest_step(self.dir), kept(self.dir)), (6, [4, 6]))

    @parameterized.parameters("", "ram:/")
    def test_two_jobs_get_an_error(self, scheme):
        directory = scheme + str(self.dir)
        other = At(3, lambda _: self.save(0, directory, shared_model("one_device")))
        with self.assertRaisesRegex(RuntimeError, "Another job"):
            fit(shared_model(), [Saver(directory, save_steps=2, async_save=False), other])

    def test_training_goes_on_while_a_checkpoint_is_written(self):
        release, write, on_disk = threading.Event(), checkpoint_format.write, []

        def slow_write(*arguments):
            self.assertTrue(release.wait(60))
            write(*arguments)

        model = shared_model()
        before = model.get_weights()[0]
        with mock.patch.object(checkpoint_format, "write", slow_write):
            fit(
                model,
                [Saver(self.dir, save_steps=99), At(5, lambda _: (on_disk.extend(kept(self.dir)), release.set()))],
            )
        self.assertEqual((on_disk, kept(self.dir)), ([], [0, 8]))
        np.testing.assert_array_equal(tf.train.load_variable(str(self.dir / "model.ckpt-0"), "hidden/kernel"), before)

    def test_ctrl_c_saves_and_handlers_are_kept(self):
        heard = []
        previous = signal.signal(signal.SIGTERM, mine := lambda *_: heard.append(tf_hooks.latest_step(self.dir)))
        self.addCleanup(signal.signal, signal.SIGTERM, previous)
        self.addCleanup(signal.signal, signal.SIGINT, signal.signal(signal.SIGINT, signal.default_int_handler))
        with self.assertRaises(KeyboardInterrupt):
            fit(shared_model(), [Saver(self.dir, save_steps=4), At(3, lambda _: os.kill(os.getpid(), signal.SIGINT))])
        with self.assertRaises(SystemExit) as raised:
            fit(shared_model(), [Saver(self.dir, save_steps=4), At(5, lambda _: os.kill(os.getpid(), signal.SIGTERM))])
        self.assertEqual((raised.exception.code, heard, kept(self.dir)), (143, [5], [0, 3, 4, 5]))
        self.assertIs(signal.getsignal(signal.SIGTERM), mine)

    def test_format_version_1_resumes_and_a_later_one_is_refused(self):
        shutil.copytree(helpers.DATA / "formats/checkpoint_v1", self.dir, dirs_exist_ok=True)
        model = self.save(3)
        np.testing.assert_array_equal(model.weights[0], tf.train.load_variable(str(self.dir), "hidden/kernel"))
        self.assertEqual(tf_hooks.global_step(self.save(5)), 5)
        with mock.patch.object(checkpoint_format, "VERSION", 0):
            self.assertRaisesRegex(tf_hooks.FormatVersionError, "Upgrade", self.save)

    @parameterized.parameters(
        ({}, "exactly one of save_steps and save_secs"),
        ({"save_steps": 0}, "save_steps=0"),
        ({"save_steps": 1, "keep_max": -1}, "keep_max=-1"),
        ({"save_steps": 1, "data_position": "guess"}, "data_position='guess'"),
    )
    def test_bad_arguments(self, arguments, message):
        self.assertRaisesRegex(ValueError, message, Saver, self.dir, **arguments)


if __name__ == "__main__":
    absltest.main()
