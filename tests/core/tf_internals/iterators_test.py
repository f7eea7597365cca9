"""Runs that drop a distributed iterator while it prefetches, in a process where using freed memory is fatal."""

import tensorflow as tf
from absl.testing import absltest

import tf_hooks
from tests import helpers
from tests.helpers import fit, make_model
from tf_hooks import testing


def slow_data():
    """Returns a pipeline that tf.data does not rewrite, like Keras' own for arrays, and that is always mid-batch."""
    options = tf.data.Options()
    options.experimental_optimization.apply_default_optimizations = False
    batch = next(iter(helpers.dataset()))
    return tf.data.Dataset.range(10**12).batch(100_000).map(lambda _: batch).with_options(options)


def drop_iterators():
    for strategy in (tf.distribute.OneDeviceStrategy("CPU:0"), tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])):
        model = make_model(strategy)
        fit(model, [tf_hooks.Hook()], helpers.dataset(), epochs=2, validation_data=slow_data(), validation_steps=2)
        # Otherwise Keras drops an iterator of its own before any hook has a say.
        tf_hooks.prepare_multi_worker(model)
        distributed = strategy.distribute_datasets_from_function(lambda _: slow_data())
        for data in (slow_data(), slow_data() if helpers.OLD_KERAS else distributed):
            fit(model, [tf_hooks.StopAtStepHook(num_steps=2)], data)
            model.evaluate(data, steps=2, verbose=0)
        print(tf_hooks.global_step(model))

    model = make_model(testing.get_strategy("one_device"))
    fit(model, [], slow_data(), steps_per_epoch=3)
    print(tf_hooks.global_step(model))


class IteratorsTest(helpers.TestCase):
    @helpers.long
    def test_dropping_them_does_not_crash(self):
        script = "from tests.core.tf_internals import iterators_test; iterators_test.drop_iterators()"
        done = helpers.python("-X", "faulthandler", "-c", script, environment={"MALLOC_PERTURB_": "165"})
        self.assertEqual(done.stdout.split(), ["20", "20", "3"])

    @absltest.skipIf(helpers.OLD_KERAS, "it takes no dataset that a function distributes")
    def test_the_users_dataset_is_left_as_it_was(self):
        pipeline, model = helpers.dataset(), helpers.shared_model("one_device")
        data = model.distribute_strategy.distribute_datasets_from_function(lambda _: pipeline)
        fit(model, [tf_hooks.StopAtStepHook(num_steps=2)], data, shuffle=False)
        self.assertEqual(tf_hooks.global_step(model), 2)
        self.assertNotIn("with_options", vars(pipeline))


if __name__ == "__main__":
    absltest.main()
