import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.helpers import fit, shared_model
from tf_hooks import testing


class WaitingTest(helpers.TestCase):
    def write_tf1_checkpoint(self, step):
        with tf.Graph().as_default(), tf.compat.v1.Session() as session:
            session.run(tf.compat.v1.train.create_global_step().assign(step))
            tf.compat.v1.train.Saver().save(session, str(self.dir / "model"), write_meta_graph=False)

    def worker_hook(self):
        with testing.tf_config("worker"):
            return tf_hooks.make_stop_at_checkpoint_step_hook(tf_hooks.RunConfig(self.dir), 5, 7)

    def test_the_chief_gets_a_plain_stop(self):
        self.assertIs(
            type(tf_hooks.make_stop_at_checkpoint_step_hook(tf_hooks.RunConfig(), 5)), tf_hooks.StopAtStepHook
        )
        self.assertIs(type(self.worker_hook()), tf_hooks.StopAtCheckpointStepHook)

    def test_a_worker_sleeps_only_at_its_last_step_until_the_checkpoint_is_there(self):
        model, slept_at, clock, arrivals = shared_model("default", 4), [], self.fake_clock(), iter([2, 4, 5])
        clock.on_sleep = lambda: (
            slept_at.append(tf_hooks.global_step(model)),
            self.write_tf1_checkpoint(next(arrivals)),
        )
        fit(model, [self.worker_hook()])
        self.assertEqual((slept_at, clock.sleeps), ([5, 5, 5], [7, 7, 7]))
        fit(model := shared_model(), [self.worker_hook()])
        self.assertEqual((tf_hooks.global_step(model), len(clock.sleeps)), (5, 3))

    def test_on_a_chief_it_warns_and_a_timeout_ends_the_wait(self):
        clock = self.fake_clock()
        with self.assertWarnsRegex(UserWarning, "wait for itself"), self.assertRaisesRegex(TimeoutError, "it has none"):
            fit(shared_model(), [tf_hooks.StopAtCheckpointStepHook(self.dir, 2, timeout_secs=70)])
        self.assertEqual(clock.sleeps, [30, 30, 10])

    def test_the_waiter_holds_the_first_step_back(self):
        model, slept_at, clock, arrivals = shared_model(), [], self.fake_clock(), iter([9, 10])
        clock.on_sleep = lambda: (
            slept_at.append(tf_hooks.global_step(model)),
            self.write_tf1_checkpoint(next(arrivals)),
        )
        fit(model, [tf_hooks.GlobalStepWaiterHook(10, model_dir=self.dir)])
        self.assertEqual((slept_at, tf_hooks.global_step(model)), ([0, 0], 8))

    def test_a_time_limit(self):
        model, hook = shared_model(), tf_hooks.StopAtSecsHook(25)
        fit(model, [hook, self.fake_clock().per_batch(10)])
        self.assertEqual((tf_hooks.stop_reason(model).hook, tf_hooks.global_step(model)), (hook, 3))


if __name__ == "__main__":
    absltest.main()
