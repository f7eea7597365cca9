"""Hooks in a loop of the user's."""

import itertools
import os
import signal

import keras
import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import At, Fetch, dataset, kept
from tf_hooks import testing

Saver, Stop, Guard = tf_hooks.CheckpointSaverHook, tf_hooks.StopAtStepHook, tf_hooks.NumericsGuard


def replicas():
    return tf.distribute.get_strategy().num_replicas_in_sync


def with_keras(strategy="default", *, rich=False, built=True, seed=0):
    """Returns a step and its state."""
    strategy = testing.get_strategy(strategy) if isinstance(strategy, str) else strategy
    with strategy.scope():
        keras.utils.set_random_seed(seed)
        middle = [keras.layers.BatchNormalization(name="norm"), keras.layers.Dropout(0.2)] if rich else []
        stack = [keras.layers.Dense(5, "tanh", name="hidden"), *middle, keras.layers.Dense(1, name="out")]
        model, optimizer = keras.Sequential([keras.Input((4,))] * built + stack), keras.optimizers.Adam(0.01)
        if helpers.OLD_KERAS and strategy.num_replicas_in_sync > 1:
            optimizer.build(model.trainable_weights)

    def step(batch):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean(tf.square(batch[1] - model(batch[0], training=True)))
            share = loss / replicas()
        optimizer.apply_gradients(
            zip(tape.gradient(share, model.trainable_weights), model.trainable_weights, strict=True)
        )
        return {"loss": loss}

    return step, {"net": model, "adam": optimizer}


class Linear(tf.Module):
    def __init__(self):
        super().__init__(name="linear")
        self.w = tf.Variable(tf.ones((4, 1)), aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)

    def __call__(self, x):
        return tf.matmul(x / tf.reduce_sum(tf.abs(x), 1, keepdims=True), self.w)


def by_hand(strategy="default"):
    """No Keras: a module, a bare variable, a random generator and a table, updated without an optimizer."""
    strategy = testing.get_strategy(strategy) if isinstance(strategy, str) else strategy
    with strategy.scope():
        linear, noise = Linear(), tf.random.Generator.from_seed(1)
        bias = tf.Variable(0.0, aggregation=tf.VariableAggregation.ONLY_FIRST_REPLICA)
    seen = tf.lookup.experimental.MutableHashTable(tf.int64, tf.float32, 0.0)

    def step(batch):
        with tf.GradientTape() as tape:
            guess = tf_hooks.tap("guess", linear(batch[0]) + bias + 0.01 * noise.normal(()))
            loss = tf.reduce_mean(tf.square(batch[1] - guess))
        gradients = tf.distribute.get_replica_context().all_reduce("MEAN", tape.gradient(loss, [linear.w, bias]))
        if loss > 0:  # Autograph makes this a cond.
            rate = 0.1
        else:
            rate = 0.0
        for variable, gradient in zip([linear.w, bias], gradients, strict=True):
            variable.assign_sub(rate * gradient)
        if replicas() == 1:
            key = tf.cast(tf.math.is_nan(loss), tf.int64)
            seen.insert(key, seen.lookup(key) + 1)
        return loss

    return step, {"linear": linear, "bias": bias, "noise": noise, "seen": seen}


def train(job, hooks=(), data=None, kind=tf_hooks.MonitoredSession, **options):
    """Returns the session once it has ended, with the `results` of each call and the final `values`."""
    step, state = job
    with kind(step, dataset() if data is None else data, state=state, hooks=hooks, **options) as loop:
        loop.results = []
        while not loop.should_stop():
            loop.results.append(loop.run())
    loop.values = values_of(loop)
    return loop


def values_of(loop):
    snapshot = loop.session.state.snapshot()
    return [[np.asarray(value) for value in values] for name, values in snapshot.items() if name != "seeds/global"]


def batches(count=8):
    return list(dataset(count).as_numpy_iterator())


def spoiled(row=16):
    x, y = helpers.data()
    x[row] = 0 if row % 2 else np.nan
    return tf.data.Dataset.from_tensor_slices((x, y)).batch(6)


def without_batch(index):
    return dataset().take(index).concatenate(dataset().skip(index + 1))


class SameAsBareTest(helpers.TestCase):
    @parameterized.parameters(helpers.sample([False, True], False))
    def test_observers_change_no_bit(self, jit_compile):
        data = dataset().unbatch().take(45).batch(6)
        step, state = with_keras(rich=True)
        bare = tf.function(step, jit_compile=jit_compile)
        expected = [bare(batch)["loss"].numpy() for batch in data]
        fetch = Fetch(["hidden", "global_step"], every_n_steps=3)
        loop = train(
            with_keras(rich=True), [fetch, Guard(), Saver(self.dir, save_steps=2)], data, jit_compile=jit_compile
        )
        self.assertEqual([results["loss"] for results in loop.results], expected)
        self.assert_same_weights(loop.session.model, state["net"])
        self.assertEqual((list(fetch.seen), loop.stop_reason), ([3, 6], None))

    @parameterized.named_parameters(testing.combinations(steps_per_execution=[4]))
    @helpers.one_case_if_quick
    def test_stops_and_fetches_are_exact_in_stretches(self, strategy, steps_per_execution):
        fetch = Fetch(["loss", "predictions", "labels", "gradients/out/bias", "net/out/bias"], every_n_steps=6)
        strategy, stop = testing.get_strategy(strategy), Stop(last_step=13)
        loop = train(with_keras(strategy), [fetch, stop], dataset().repeat(), strategy=strategy, steps_per_execution=4)
        # The stretches end at 4, 6, 8, 12 and 13.
        self.assertEqual((len(loop.results), loop.session.global_step, loop.stop_reason.hook), (5, 13, stop))
        loss, predictions, labels, gradient, _ = fetch.seen[6]
        self.assertEqual(loop.results[1]["loss"], loss)
        self.assertAlmostEqual(loss, np.mean((predictions - labels) ** 2), places=5)
        self.assertAlmostEqual(gradient[0], 2 * np.mean(predictions - labels), places=5)
        single = train(with_keras(), [Stop(13)], dataset().repeat())
        self.assert_same_weights(loop.session.model, single.session.model, atol=1e-5)


SOURCES = {
    "shuffled": lambda: dataset().shuffle(8, seed=1),
    "unknown_length": lambda: dataset().shuffle(8, seed=1).filter(lambda *_: True),
    "list": batches,
    "generator": lambda: (batch for batch in batches()),
}


class ResumeTest(helpers.TestCase):
    @parameterized.parameters(
        *((source, "default", 3) for source in SOURCES), ("shuffled", "mirrored", 3), ("list", "mirrored", 1)
    )
    @helpers.one_case_if_quick
    def test_a_restart_ends_with_the_same_bits(self, source, strategy, steps_per_execution):
        def run(folder, *hooks):
            hooks = [Saver(self.dir / folder, 600), *hooks]
            return train(by_hand(strategy), hooks, SOURCES[source](), steps_per_execution=steps_per_execution)

        straight = run("straight")
        self.assertEqual((straight.session.global_step, len(straight.results)), (8, -(-8 // steps_per_execution)))
        run("cut", Stop(5))
        with self.warnings_about("") as found:
            np.testing.assert_equal(run("cut").values, straight.values)
        self.assertEqual((run("cut").results, found), ([], []))

    @helpers.long
    def test_batches_given_one_by_one_to_a_model_that_is_not_built(self):
        def run(folder, last_step):
            (step, state), data = with_keras(rich=True, built=False), batches()
            hooks = [Saver(self.dir / folder, 600), Stop(last_step=last_step), Guard("rollback")]
            with tf_hooks.MonitoredSession(step, state=state, hooks=hooks) as loop:
                while not loop.should_stop():
                    loop.run(data[loop.session.global_step])
            return values_of(loop)

        for last_step in (0, 3, 3):
            run("cut", last_step)
        np.testing.assert_equal(run("cut", 7), run("straight", 7))

    @parameterized.parameters("v1", "own")
    def test_slots_are_named_alike_whenever_they_are_made(self, kind):
        def slots_by_name():
            module = tf.Module()
            module.weights = [tf.Variable(tf.ones(size), name="w") for size in range(1, 13)]
            if kind == "v1":
                optimizer = tf.compat.v1.train.AdamOptimizer()
                optimizer.apply_gradients([(weight * 1, weight) for weight in module.weights])
                # TensorFlow lists them by name, and numbers the names by what the process has made before.
                if made:
                    optimizer.variables = lambda own=optimizer.variables: own()[::-1]
            else:
                optimizer = tf.Module()
                optimizer.slots = {id(weight): tf.Variable(weight) for weight in module.weights}
            loop = train((lambda _: tf.constant(0.0), {"module": module, "own": optimizer}), [Stop(num_steps=1)])
            made.append(module)
            return {name: np.shape(values[0]) for name, values in loop.session.state.snapshot().items()}

        made = []
        self.assertEqual(slots_by_name(), slots_by_name())

    def test_checkpoints_pass_between_a_loop_and_fit(self):
        expected = helpers.make_model()
        helpers.fit(expected, source=dataset(3).repeat(3))
        train(with_keras(), [Saver(self.dir, 600), Stop(3)], dataset(5))
        helpers.fit(helpers.make_model(seed=1), [Saver(self.dir, 600), Stop(3)], dataset(5))
        loop = train(with_keras(seed=2), [Saver(self.dir, 600), Stop(3)], dataset(5))
        self.assertEqual(kept(self.dir), [0, 3, 6, 9])
        self.assert_same_weights(loop.session.model, expected, atol=1e-6)

    def test_leaving_early_saves_and_so_does_an_error(self):
        errors = []

        class Listening(tf_hooks.Hook):
            def on_error(self, error):
                errors.append(type(error))

        def run(steps, then):
            step, state = by_hand()
            hooks = [Listening(), Saver(self.dir, 600)]
            with tf_hooks.MonitoredSession(step, SOURCES["unknown_length"](), state=state, hooks=hooks) as loop:
                for _ in range(steps):
                    loop.run()
                loop.should_stop()
                then()
            return loop

        self.assertIn("the loop was left", str(run(2, list).stop_reason))
        self.assertRaises(ZeroDivisionError, run, 3, lambda: 1 / 0)
        self.assertEqual((kept(self.dir), errors), ([0, 2, 5], [ZeroDivisionError]))
        np.testing.assert_equal(values_of(run(3, list)), train(by_hand(), data=SOURCES["unknown_length"]()).values)

    def test_sigterm_saves_and_exits(self):
        with self.assertRaises(SystemExit) as raised:
            train(by_hand(), [Saver(self.dir, 600), At(3, lambda _: os.kill(os.getpid(), signal.SIGTERM))])
        self.assertEqual((raised.exception.code, kept(self.dir)), (143, [0, 3]))

    def test_the_step_carries_on_in_a_second_session(self):
        job = by_hand()
        self.assertEqual([train(job, [Stop(3)]).session.global_step for _ in range(2)], [3, 6])

    @parameterized.parameters(True, False)
    def test_a_warm_start(self, has_data):
        old = train(with_keras(), [Saver(self.dir, 600)])
        (step, state), fetch = with_keras(seed=1, built=False), Fetch("predictions")
        hooks = [tf_hooks.WarmStartHook(self.dir), fetch]
        with tf_hooks.MonitoredSession(step, dataset() if has_data else None, state=state, hooks=hooks) as loop:
            loop.run(None if has_data else batches()[0])
        np.testing.assert_allclose(fetch.seen[1], old.session.model(batches()[0][0]), atol=1e-6)


class GuardTest(helpers.TestCase):
    @parameterized.parameters(("default", 1), ("mirrored", 4))
    def test_a_skipped_batch_leaves_no_trace_and_its_cause_is_named(self, strategy, steps_per_execution):
        guard, options = Guard("skip", report_dir=self.dir), {"steps_per_execution": steps_per_execution}
        guarded = train(by_hand(strategy), [guard], spoiled(17), **options)
        np.testing.assert_equal(guarded.values, train(by_hand(strategy), (), without_batch(2), **options).values)
        self.assertTrue(np.isfinite(guarded.results).all())
        step, state = by_hand()
        replayed = Guard.replay(guard.reports[0].bundle, tf_hooks.MonitoredSession(step, state=state))
        for report in (*guard.reports, replayed):
            found = report.step, report.phase, report.layer, report.op_type, report.rows
            self.assertEqual(found, (3, "forward", "linear", "RealDiv", [5]))
            self.assertIn("tf.matmul(x /", report.source)

    def test_a_rollback_takes_back_slots_that_the_first_batch_made(self):
        step, state = with_keras()
        with tf_hooks.MonitoredSession(step, state=state, hooks=[Guard("rollback")]) as loop:
            for batch in tf.data.Dataset.from_tensor_slices(helpers.overflowing(helpers.data(), 16)).batch(6):
                loop.run(batch)
        np.testing.assert_equal(values_of(loop), train(with_keras(), data=dataset().skip(3)).values)


class OtherHooksTest(helpers.TestCase):
    def test_standard_hooks_take_a_step_with_several_losses_and_no_optimizer(self):
        inner, state = by_hand()

        def step(batch):
            loss = inner(batch)
            return {"d_loss": loss, "g_loss": 2 * loss, "rows": batch[1]}

        options = {"kind": tf_hooks.MonitoredTrainingSession, "config": tf_hooks.RunConfig(self.dir)}
        with self.logs_about("d_loss = ") as lines:
            self.assertRaises(tf_hooks.NanLossDuringTrainingError, train, (step, state), (), spoiled(), **options)
        self.assertEqual((len(lines), kept(self.dir)), (1, [0]))
        self.assertEqual(list(tf_hooks.read_eval_metrics(self.dir)[1]), ["d_loss", "g_loss"])

    @parameterized.parameters("default", "mirrored")
    @helpers.one_case_if_quick
    def test_an_evaluator_takes_a_function_and_exports_a_module(self, strategy):
        (step, state), (x, y) = by_hand(strategy), helpers.data(7, seed=3)
        linear = state["linear"]
        serve = tf.function(lambda x: {"y": linear(x)}, input_signature=[tf.TensorSpec([None, 4])])
        evaluator = tf_hooks.InMemoryEvaluatorHook(
            (x, y),
            every_n_iter=5,
            output_dir=self.dir,
            exporters=[tf_hooks.FinalExporter("final", signatures=serve)],
            eval_fn=lambda batch: {"mae": tf.reduce_mean(tf.abs(linear(batch[0]) - batch[1]))},
        )
        np.testing.assert_equal(train((step, state), [evaluator]).values, train(by_hand(strategy)).values)
        self.assertEqual(list(evaluator.results), [0, 5, 8])
        self.assertAlmostEqual(evaluator.results[8]["mae"], np.mean(np.abs(linear(x) - y)), places=5)
        exported = tf.saved_model.load(str(next((self.dir / "export/final").iterdir())))
        np.testing.assert_allclose(exported.signatures["serving_default"](x=tf.constant(x))["y"], linear(x), atol=1e-6)

    @parameterized.parameters(("chief", [2, 4, 6, 8]), ("worker", []))
    def test_chief_only_hooks(self, role, expected):
        with testing.tf_config(role):
            train(by_hand(), chief_only_hooks=[fetch := Fetch("guess", every_n_steps=2)])
        self.assertEqual(list(fetch.seen), expected)

    def test_batches_of_changing_shapes_and_none_at_all(self):
        total = tf.Variable(0.0)
        shapes = [(rows, length) for rows in (2, 3) for length in (1, 2, 3)]
        loop = train((lambda x: total.assign_add(tf.reduce_sum(x)), {"total": total}), data=map(tf.ones, shapes))
        self.assertEqual(loop.results, list(itertools.accumulate(rows * length for rows, length in shapes)))
        with tf_hooks.MonitoredSession(lambda _: {"total": total.assign_add(1)}, state={"total": total}) as loop:
            self.assertEqual(loop.run(), {"total": 31})


class MistakesTest(helpers.TestCase):
    @parameterized.named_parameters(
        ("callback", lambda: keras.callbacks.EarlyStopping(), "Keras callback and needs fit"),
        ("name", lambda: tf_hooks.HealthPillHook("unused", ["gues"]), "Did you mean 'guess'"),
        ("gradient", lambda: tf_hooks.FinalOpsHook("gradients/bias"), "no optimizer gets one"),
        ("rate", lambda: tf_hooks.FinalOpsHook("learning_rate"), "has no optimizer"),
        ("evaluator", lambda: tf_hooks.InMemoryEvaluatorHook(helpers.data()), "Give the evaluator eval_fn"),
    )
    def test_what_cannot_work_says_why_before_the_first_step(self, make, message):
        step, state = by_hand()
        self.assertRaisesRegex((TypeError, ValueError), message, train, (step, state), [make()])
        self.assertEqual(state["bias"].numpy(), 0)

    def test_arguments(self):
        step, state = by_hand()
        self.assertRaisesRegex(TypeError, r"state\['rate'\] must be", train, (step, {"rate": 0.1}))
        self.assertRaisesRegex(TypeError, "whole batches", train, (step, state), data=helpers.data())
        self.assertRaisesRegex(TypeError, "must return a dict", train, (lambda batch: batch, state))
        self.assertRaisesRegex(
            ValueError, "strategy.scope", train, (step, state), strategy=testing.get_strategy("mirrored")
        )
        self.assertRaisesRegex(RuntimeError, "Enter the session", tf_hooks.MonitoredSession(step, state=state).run)
        with tf_hooks.MonitoredSession(step, dataset(), state=state, hooks=[Stop(1)]) as loop:
            self.assertRaisesRegex(ValueError, "takes no batch", loop.run, batches()[0])
            loop.run()
            self.assertRaisesRegex(RuntimeError, "should_stop", loop.run)

    def test_warnings(self):
        class Epochal(tf_hooks.Hook):
            def on_epoch_end(self, epoch, logs=None):
                pass

        step, state = with_keras()
        with self.warnings_about("") as found:
            train((step, state), [Epochal(), Stop(1)])
        self.assertRegex("\n".join(found), "never calls Epochal.on_epoch_end")

    def test_a_hook_outside_any_run_points_to_the_session(self):
        model = helpers.shared_model()
        for call in (Stop(1).on_train_begin, keras.callbacks.CallbackList([Stop(1)], model=model).on_train_begin):
            self.assertRaisesRegex(RuntimeError, "outside Model.fit.*MonitoredSession", call)

    @parameterized.named_parameters(
        ("watch_for_nan", lambda session: session.watch_for_nan("loss")),
        ("check_numerics", lambda session: session.check_numerics(refuse=True)),
        ("hold_signals", lambda session: session.hold_signals()),
        ("restore", lambda session: session.progress.restore(session.progress.snapshot())),
    )
    def test_a_call_that_comes_too_late_raises(self, call):
        with self.assertRaisesRegex(RuntimeError, "too late"):
            helpers.fit(helpers.shared_model(), [At(1, lambda context: call(context.session))])


def on_two_workers(folder):
    strategy, chief, results = tf_hooks.make_strategy(), tf_hooks.is_chief(), {}
    for name, source in (("dataset", SOURCES["shuffled"]), ("list", batches)):
        for hooks in ([Stop(5)] * (not chief), []):
            on_chief = [Saver(f"{folder}/{name}", save_steps=2), Fetch(["guess", "loss"], every_n_steps=2)]
            loop = train(by_hand(strategy), hooks, source(), chief_only_hooks=on_chief, steps_per_execution=3)
        results[name] = loop.values, train(by_hand(strategy), (), source(), steps_per_execution=3).values
    step, state = by_hand(strategy)
    evaluator = tf_hooks.InMemoryEvaluatorHook(helpers.data(), eval_fn=lambda batch: state["linear"](batch[0])[:, 0])
    guard, feed = Guard("skip"), tf_hooks.FeedFnHook(lambda: {"bias": 5.0})
    loop = train((step, state), (), spoiled(17), chief_only_hooks=[guard, evaluator, feed])
    results["guarded"] = loop.session.global_step, [report.rows for report in guard.reports], loop.values[:2]
    for last_step in (3, 6):
        step, state = with_keras(strategy)
        with tf_hooks.MonitoredSession(step, state=state, chief_only_hooks=[Saver(f"{folder}/given", 600)]) as loop:
            while not loop.should_stop():
                loss = loop.run(batches()[loop.session.global_step])["loss"]
                if not chief and loop.session.global_step == last_step:
                    break
    results["given"] = state["net"].get_weights(), loss
    return results


class ClusterTest(helpers.TestCase):
    @helpers.long
    def test_two_workers(self):
        chief, worker = (
            task.value for task in testing.run_cluster(on_two_workers, [str(self.dir)], timeout_secs=300).values()
        )
        alone = train(with_keras(), [Stop(6)])
        for task in (chief, worker):
            for name in ("dataset", "list"):
                np.testing.assert_equal(*task[name])
            self.assert_same_weights(task["given"][0], alone.session.model, atol=1e-5)
            self.assertAlmostEqual(task["given"][1], alone.results[-1]["loss"], places=5)
        self.assertEqual((chief["guarded"][:2], kept(self.dir / "given")), ((7, [[5]]), [0, 3, 6]))
        np.testing.assert_equal(chief["guarded"][2], worker["guarded"][2])


class OneDeviceTest(helpers.TestCase):
    def test_the_strategy_is_found_though_the_variables_are_plain(self):
        with testing.get_strategy("one_device").scope():
            weight, optimizer = keras.Variable(1.0, name="weight"), keras.optimizers.Adam(0.5)

        def step(batch):
            optimizer.apply([tf.reduce_mean(batch)], [weight])
            return tf.reduce_mean(batch)

        with tf_hooks.MonitoredSession(step, state={"weight": weight, "optimizer": optimizer}) as loop:
            loop.run(np.ones((2, 1), "float32"))
        self.assertAlmostEqual(float(weight.numpy()), 0.5, places=4)


if __name__ == "__main__":
    absltest.main()
