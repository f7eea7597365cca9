"""Small parts of a run, and what we assume of Keras and TensorFlow."""

from unittest import mock

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized
from hypothesis import given, settings, strategies as st

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model, shared_model
from tf_hooks import testing
from tf_hooks.common import codec
from tf_hooks.core.run import scheduler
from tf_hooks.core.state import stable_names
from tf_hooks.core.tf_internals import graphs, iterators


class SchedulerTest(helpers.TestCase):
    @settings(derandomize=True, database=None, deadline=None)
    @given(st.sets(st.integers(1, 30)), st.integers(1, 3), st.integers(1, 9), st.integers(1, 60))
    def test_exactly_the_batches_of_due_steps_run_alone(self, deadlines, per_step, longest, total):
        calls, due = 0, []
        while calls < total:
            deadline = min((step for step in deadlines if step > calls // per_step), default=None)
            stretch = scheduler.next_stretch(
                calls=calls,
                calls_per_step=per_step,
                deadline=deadline,
                batch=calls,
                batches_left=total - calls,
                longest=longest,
            )
            self.assertBetween(stretch.batches, 1, 1 if stretch.due else longest)
            due += [calls] * stretch.due
            calls += stretch.batches
        self.assertEqual((calls, due), (total, [call for call in range(total) if call // per_step + 1 in deadlines]))


class TimerTest(helpers.TestCase):
    def test_steps(self):
        timer = tf_hooks.SecondOrStepTimer(every_steps=3)
        fired = [s for s in range(2, 10) if timer.should_trigger_for_step(s) and timer.update_last_triggered_step(s)]
        self.assertEqual((fired, timer.next_step(8), timer.next_step(20)), ([2, 5, 8], 11, 21))

    def test_seconds(self):
        clock, timer = self.fake_clock(), tf_hooks.SecondOrStepTimer(every_secs=10)
        self.assertEqual(timer.update_last_triggered_step(1), (None, None))
        self.assertIsNone(timer.next_step(5))
        clock.now += 10
        self.assertEqual((timer.should_trigger_for_step(1), timer.next_step(5)), (False, 6))
        self.assertEqual(timer.update_last_triggered_step(6), (10, 5))

    @parameterized.parameters(
        {}, {"every_secs": 1, "every_steps": 1}, {"every_steps": 0}, {"every_steps": 1.5}, {"every_secs": "1"}
    )
    def test_bad_arguments(self, **arguments):
        self.assertRaisesRegex(ValueError, "every_s", tf_hooks.SecondOrStepTimer, **arguments)


class RolesTest(helpers.TestCase):
    @parameterized.parameters(("chief", True), ("worker", False))
    def test_chief_hooks_run_only_there(self, role, runs):
        everywhere, on_chief, wrapped = (mock.MagicMock(wraps=tf_hooks.Hook(), spec=tf_hooks.Hook) for _ in range(3))
        with testing.tf_config(role):
            fit(shared_model(), [*tf_hooks.select_hooks([everywhere], [on_chief]), tf_hooks.chief_only(wrapped)])
        self.assertEqual([hook.begin.call_count for hook in (everywhere, on_chief, wrapped)], [1, runs, runs])
        self.assertEqual((everywhere.after_run.call_count, everywhere.end.call_count), (8, 1))

    def test_a_subclass_is_obeyed_by_the_hooks_too(self):
        class NeverChief(tf_hooks.RunConfig):
            is_chief = property(lambda self: False)

        saver = tf_hooks.CheckpointSaverHook(self.dir, save_steps=1)
        self.assertEqual(tf_hooks.select_hooks([saver], [tf_hooks.Hook()], NeverChief()), [saver])
        fit(shared_model(), [saver])
        self.assertEqual(list(self.dir.iterdir()), [])

    def test_a_mock_around_a_real_hook_with_state(self):
        hook = mock.MagicMock(wraps=tf_hooks.StopAtStepHook(3), spec=tf_hooks.Hook)
        fit(model := shared_model(), [hook, tf_hooks.CheckpointSaverHook(self.dir, save_steps=2)])
        self.assertEqual((tf_hooks.global_step(model), tf_hooks.latest_step(self.dir)), (3, 3))

    def test_wrong_things_in_the_lists(self):
        self.assertRaisesRegex(TypeError, "training_chief_hooks", tf_hooks.select_hooks, [], ["hook"])
        self.assertRaisesRegex(TypeError, "training_hooks must be a list", tf_hooks.select_hooks, tf_hooks.Hook())


class StateTest(helpers.TestCase):
    def test_names_are_unambiguous(self):
        class Twice(keras.Layer):
            def build(self, shape):
                self.pair = [self.add_weight((1,), name="w") for _ in range(2)]

            def call(self, inputs):
                return inputs * self.pair[0] + self.pair[1]

        def layers():
            return [keras.Sequential([Twice(name="twice")], name=name) for name in "ab"]

        model = make_model(optimizer=lambda: keras.optimizers.SGD(momentum=0.5), layers=layers)
        model.optimizer.build(model.weights)
        state = helpers.state_of(model)
        self.assertEqual(list(state.weights), ["a/twice/w", "a/twice/w_1", "b/twice/w", "b/twice/w_1"])
        self.assertIs(state.entries["optimizer/b/twice/w_1/momentum"].variable, model.optimizer.variables[-1])

    def test_only_automatic_names_are_renumbered(self):
        names = ["dense_10/kernel", "dense_9/kernel", "block_2/dense_4/kernel"]
        self.assertEqual(
            list(stable_names.renumbered(names, {"dense"}).values()),
            ["dense_1/kernel", "dense/kernel", "block_2/dense/kernel"],
        )

    def test_a_snapshot_does_not_follow_training(self):
        state = helpers.state_of(model := shared_model("mirrored"))
        before, snapshot = model.get_weights(), state.snapshot()
        fit(model, [tf_hooks.Hook()])
        state.restore(snapshot)
        self.assert_same_weights(model, before)

    def test_codec_round_trip(self):
        value = {1: (b"\xff", None, float("inf")), "a": [np.arange(3), np.array([b"x"], object), np.float32(1.5)]}
        np.testing.assert_equal(codec.loads(codec.dumps(value)), value)
        self.assertRaisesRegex(TypeError, "Only JSON values and arrays", codec.dumps, object())


class PrivatesTest(helpers.TestCase):
    def test_another_stack_gets_one_clear_error(self):
        self.assertRaisesRegex(TypeError, "Keras 3 model.*tf_keras", tf_hooks.Hook().set_model, tf.Module())
        model = shared_model()
        with mock.patch.object(keras.backend, "backend", return_value="jax"):
            self.assertRaisesRegex(RuntimeError, "KERAS_BACKEND", tf_hooks.Hook().set_model, model)

    def test_keras_callbacks_hear_the_same_events(self):
        def events(*hooks):
            heard, callback = [], keras.callbacks.Callback()
            for name in (name for name in dir(callback) if name.startswith("on_")):
                setattr(
                    callback,
                    name,
                    lambda *args, name=name, logs=None: heard.append((name, [a for a in args if isinstance(a, int)])),
                )
            callbacks = keras.callbacks.CallbackList(
                [*hooks, callback], add_history=True, model=(model := shared_model())
            )
            callbacks._async_train = callbacks._async_test = False
            model.fit(*helpers.data(), 6, 3, 0, callbacks, validation_split=0.25, initial_epoch=1, validation_freq=2)
            return heard

        self.assertEqual(events(tf_hooks.Hook()), events())

    def test_written_handles(self):
        read, written = tf.Variable(1.0), tf.Variable(1.0)
        function = tf.function(lambda: written.assign(read)).get_concrete_function()
        self.assertEqual(graphs.written_handles(function), {id(written.handle)})

    def test_an_iterator_is_saved_if_it_is_tensorflows(self):
        first, second = iter(tf.data.Dataset.range(9)), iter(tf.data.Dataset.range(9))
        next(first)
        self.assertTrue(iterators.deserialize(second, np.frombuffer(iterators.serialize(first), np.uint8)))
        self.assertEqual(int(next(second)), 1)
        self.assertIsNone(iterators.serialize(iter([1, 2])))

    def test_a_localized_model_needs_no_strategy_even_inside_its_scope(self):
        model = shared_model("mirrored")
        with model.distribute_strategy.scope(), helpers.state_of(model).localized():
            self.assertFalse(tf.distribute.has_strategy())
            self.assertNotIsInstance(model.weights[0].value, tf.distribute.DistributedValues)
        self.assertIsInstance(model.weights[0].value, tf.distribute.DistributedValues)


if __name__ == "__main__":
    absltest.main()
