"""Checks that run on the chief of one cluster, since a cluster takes long to start. Each gets a folder."""

import contextlib
import importlib.util
import logging.handlers
import pathlib
import tempfile
import traceback
import warnings
from unittest import mock

import keras
import numpy as np
import pytest
import tensorflow as tf

import tf_hooks
from tests.helpers import Fetch
from tests.servers import recommender
from tests.servers.recommender import BATCH, ROWS, WIDTH
from tf_hooks.core.tf_internals.split_variables import SplitVariable

CHECKS = {}
HERE = tf.distribute.get_strategy()
X, Y = recommender.data(60)
HELD_OUT = recommender.data(4, seed=1)
equal, close = np.testing.assert_equal, np.testing.assert_allclose


def check(function):
    CHECKS[function.__name__] = function
    return function


def in_either_keras(function):
    CHECKS[f"{function.__name__}_keras_3"] = lambda folder: function(keras, folder)
    if importlib.util.find_spec("tf_keras"):
        CHECKS[f"{function.__name__}_tf_keras"] = lambda folder: function(importlib.import_module("tf_keras"), folder)
    return function


def run(names):
    """Returns the traceback of each check that has failed."""
    failures = {}
    for name in names:
        with tempfile.TemporaryDirectory() as folder:
            try:
                CHECKS[name](pathlib.Path(folder))
            except BaseException:
                failures[name] = traceback.format_exc()
    return failures


def model(keras=keras, *arguments, **options):
    return recommender.model(keras, tf_hooks.make_strategy(), *arguments, **options)


def fit(trained, hooks, x=X, y=Y, **options):
    return trained.fit(list(x), y, BATCH, shuffle=False, verbose=0, callbacks=hooks, **options).history


@contextlib.contextmanager
def no_table_read_whole():
    read = SplitVariable._read_variable_op

    def only_rows(table, *arguments, **options):
        assert table.layout.view is not None and table.layout.view[1] is not None, "A table or a part was read whole."
        return read(table, *arguments, **options)

    with (
        mock.patch.object(SplitVariable, "_read_variable_op", only_rows),
        mock.patch("tf_hooks.core.api.pieces.InPieces.__array__", side_effect=AssertionError("put together")),
    ):
        yield


@contextlib.contextmanager
def log_lines():
    lines, handler = [], logging.handlers.BufferingHandler(10**6)
    logging.getLogger("tf_hooks").addHandler(handler)
    try:
        yield lines
    finally:
        logging.getLogger("tf_hooks").removeHandler(handler)
        lines += [record.getMessage() for record in handler.buffer]


@in_either_keras
def a_job_counts_exactly_and_resumes_here_and_on_one_machine(keras, folder):
    def job(trained, last_step, *more):
        hooks = tf_hooks.standard_hooks(tf_hooks.RunConfig(folder, save_checkpoints_steps=50))
        stop = tf_hooks.StopAtStepHook(last_step=last_step)
        return fit(trained, [*hooks, stop, *more], epochs=3, validation_data=(list(HELD_OUT[0]), HELD_OUT[1]))

    with no_table_read_whole(), log_lines() as lines:
        first = model(keras)
        history = job(first, 97)
    assert isinstance(first.distribute_strategy, tf.distribute.ParameterServerStrategy)
    equal(sum("asynchronous" in line for line in lines), 1)
    equal([history["rows"], history["val_rows"]], [[60 * BATCH, 37 * BATCH], [4 * BATCH] * 2])
    equal([tf_hooks.global_step(first), first.optimizer.iterations.numpy(), tf_hooks.latest_step(folder)], [97] * 3)
    assert history["val_loss"][-1] < 0.4, history
    workers = tf_hooks.read_status(folder)["tasks"][1:]
    equal([(task["name"], task["state"]) for task in workers], [("worker-0", "finished"), ("worker-1", "finished")])
    equal(tf.train.load_variable(str(folder), "table/embeddings"), first.get_weights()[0])

    alone, seen = recommender.model(keras, HERE), Fetch("features")
    job(alone, 98, seen)
    equal(seen.seen[98][0][0, 0], 37 * BATCH)
    with no_table_read_whole():
        again = model(keras)
        job(again, 98)
    equal(again.get_weights(), alone.get_weights())
    with no_table_read_whole():
        equal(job(model(keras), 180)["rows"][-2:], [60 * BATCH] * 2)


@in_either_keras
def one_step_at_a_time_is_as_on_one_machine(keras, folder):
    # Keras 3's Adagrad squares the gradients of a repeated id one by one, and ours squares their sum.
    each_once = np.stack([X[0][:, 0], ROWS - 1 - X[0][:, 0]], axis=1), X[1]
    cases = [
        (lambda: keras.optimizers.Adagrad(0.1), each_once),
        (lambda: keras.optimizers.SGD(0.1, weight_decay=0.01, clipnorm=0.1), X),
    ]
    if keras.__name__.startswith("tf_keras"):
        cases.append((lambda: keras.optimizers.legacy.Ftrl(0.1), X))
    for make, x in cases:
        on_servers, alone = model(keras, make), recommender.model(keras, HERE, make)
        equal(on_servers.get_weights(), alone.get_weights())
        for trained in (on_servers, alone):
            fit(trained, [Fetch("loss")], x, steps_per_epoch=8)
        for ours, theirs in zip(on_servers.get_weights(), alone.get_weights(), strict=True):
            close(ours, theirs, atol=1e-6)


@check
def adam_moves_only_the_rows_of_a_batch(folder):
    with no_table_read_whole():
        trained, tables = model(keras, keras.optimizers.Adam), []
    for start in (0, BATCH):
        with no_table_read_whole():
            fit(trained, [tf_hooks.Hook()], [part[start : start + BATCH] for part in X], Y[start : start + BATCH])
        tables.append(trained.get_weights()[0])
    equal(np.flatnonzero((tables[0] != tables[1]).any(axis=1)), np.unique(X[0][BATCH : 2 * BATCH]))


@check
def a_table_that_is_used_whole_trains_rightly_with_a_warning(folder):
    options = {"embedding": {"embeddings_regularizer": "l2"}}
    with pytest.warns(UserWarning, match="uses all of its table"):
        models = model(**options), recommender.model(keras, HERE, **options)
        for trained in models:
            fit(trained, [Fetch("loss")], steps_per_epoch=3)
    close(*(trained.get_weights()[0] for trained in models), atol=1e-6)


@in_either_keras
def the_guard_refuses_each_bad_batch_before_the_servers(keras, folder):
    ids, numbers = (part.copy() for part in X)
    numbers[[5 * BATCH + 1, 6 * BATCH + 2, 7 * BATCH + 3], 0], ids[20 * BATCH, 1] = np.nan, ROWS + 7
    guard = tf_hooks.NumericsGuard("skip", report_dir=folder / "faults")
    with no_table_read_whole():
        trained = model(keras, keras.optimizers.Adam, layers=[keras.layers.BatchNormalization])
    before = trained.get_weights()[0]
    with no_table_read_whole():
        history = fit(trained, [guard, tf_hooks.StatusHook(folder)], (ids, numbers))
    found = [(report.batch, report.source_rows) for report in guard.reports]
    equal(found, [(5, [5 * BATCH + 1]), (6, [6 * BATCH + 2]), (7, [7 * BATCH + 3]), (20, [20 * BATCH])])
    assert f"the id {ROWS + 7} is outside the table's rows 0 to {ROWS - 1}" in guard.reports[-1].detail
    equal(
        [history["rows"], tf_hooks.global_step(trained), tf_hooks.read_status(folder)["faults"]], [[56 * BATCH], 56, 4]
    )
    assert all(np.isfinite(weight).all() for weight in trained.get_weights())
    equal(trained.get_weights()[0][5 * BATCH : 8 * BATCH], before[5 * BATCH : 8 * BATCH])


@check
def a_rollback_restores_the_table(folder):
    trained, tables = model(), {}

    class Roll(tf_hooks.Hook):
        def after_run(self, run_context, run_values):
            tables[len(tables)] = trained.get_weights()[0]
            progress = run_context.session.progress
            progress.hold("start") if len(tables) == 1 else progress.return_to("start")

    fit(trained, [Roll(every_n_steps=4)], steps_per_epoch=8)
    assert (tables[0] != tables[1]).any()
    equal(trained.get_weights()[0], tables[0])


@check
def one_divergence_is_one_rollback(folder):
    trained, guard = model(), tf_hooks.NumericsGuard("rollback")

    def diverge(epoch, logs):
        if epoch == 1:
            trained.get_layer("table").embeddings.assign(np.full((ROWS, WIDTH), np.nan, "float32"))

    fit(trained, [guard, keras.callbacks.LambdaCallback(on_epoch_begin=diverge)], epochs=2)
    equal([(report.action, report.phase) for report in guard.reports], [("rollback", "state")])
    assert np.isfinite(trained.get_weights()[0]).all()


@check
def without_a_guard_a_nan_ends_the_run_unsaved(folder):
    numbers = X[1].copy()
    numbers[9 * BATCH] = np.inf
    with pytest.raises((tf_hooks.NanLossDuringTrainingError, tf_hooks.NotFiniteError)):
        fit(model(), tf_hooks.standard_hooks(tf_hooks.RunConfig(folder)), (X[0], numbers))
    equal(tf_hooks.latest_step(folder), 0)


@check
def an_error_of_the_input_saves_the_steps_before_it(folder):
    def batches():
        for start in range(0, 23 * BATCH, BATCH):
            yield tuple(part[start : start + BATCH] for part in X), Y[start : start + BATCH]
        raise OSError("The disk has gone.")

    trained = tf_hooks.prepare_multi_worker(model())
    with pytest.raises(tf.errors.OpError, match="The disk has gone"):
        trained.fit(batches(), verbose=0, callbacks=tf_hooks.standard_hooks(tf_hooks.RunConfig(folder)))
    equal([tf_hooks.latest_step(folder), trained.optimizer.iterations.numpy()], [23, 23])


@check
def a_loop_of_ones_own_trains_with_lookups_and_noise(folder):
    with tf_hooks.make_strategy().scope():
        lookup = keras.layers.StringLookup(vocabulary=["a", "b"])
        table, optimizer, rows = keras.layers.Embedding(ROWS, WIDTH), keras.optimizers.SGD(0.5), keras.metrics.Sum()
        table.build()

    def step(words):
        with tf.GradientTape() as tape:
            loss = tf.reduce_mean((table(lookup(words)) - 1 + tf.random.normal([], stddev=0.01)) ** 2)
        optimizer.apply(tape.gradient(loss, table.trainable_weights), table.trainable_weights)
        rows.update_state(tf.ones_like(words, tf.float32))
        return {"loss": loss, "first": words[0]}

    data = tf.data.Dataset.from_tensors(["a", "b"]).repeat()
    state = {"table": table, "lookup": lookup, "optimizer": optimizer, "rows": rows}
    hooks = [tf_hooks.StopAtStepHook(last_step=130)]
    with (
        no_table_read_whole(),
        tf_hooks.MonitoredTrainingSession(
            step, data, state=state, hooks=hooks, config=tf_hooks.RunConfig(folder), steps_per_execution=50
        ) as loop,
    ):
        while not loop.should_stop():
            results = loop.run()
    equal([tf_hooks.latest_step(folder), optimizer.iterations.numpy(), rows.result().numpy()], [130, 130, 260])
    assert results["loss"] < 0.01 and results["first"] == b"a", results


@in_either_keras
def an_evaluation_stops_early_and_its_export_serves(keras, folder):
    trained, held_out = model(keras), (list(HELD_OUT[0]), HELD_OUT[1])
    evaluator = tf_hooks.InMemoryEvaluatorHook(held_out, every_n_iter=20, exporters=[tf_hooks.LatestExporter("last")])
    config = tf_hooks.RunConfig(folder)
    stop = tf_hooks.stop_if_lower_hook(config, "loss", 10.0, min_steps=30, run_every_secs=None, run_every_steps=20)
    fit(trained, [*tf_hooks.standard_hooks(config), evaluator, stop], epochs=5)
    equal(tf_hooks.global_step(trained), 41)
    served = tf.saved_model.load(str(max((folder / "export" / "last").glob("[0-9]*")))).signatures["serving_default"]
    inputs = served.structured_input_signature[1]
    given = {name: HELD_OUT[0][spec.dtype == tf.float32] for name, spec in inputs.items()}
    with no_table_read_whole():
        predicted = trained.predict(held_out[0], verbose=0)
    close(*served(**given).values(), predicted, atol=1e-6)

    holder = tf.Module()
    holder.model, specs = trained, [tf.TensorSpec([None, 2], tf.int64), tf.TensorSpec([None, 3])]
    holder.serve = tf.function(lambda *inputs: trained(list(inputs)), input_signature=specs)
    tf.saved_model.save(holder, str(folder / "own"))
    loaded = tf.saved_model.load(str(folder / "own"))
    close(loaded.serve(*held_out[0]), predicted, atol=1e-6)


@check
def a_partitioned_variable_warm_starts_the_table_and_its_slot(folder):
    old = np.random.default_rng(0).random((2, ROWS, WIDTH), "float32")
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        for name, value in zip(("input_layer/weights", "input_layer/weights/Adagrad"), old, strict=True):
            partitioner = tf.compat.v1.fixed_size_partitioner(3)
            tf.compat.v1.get_variable(name, initializer=tf.constant(value), partitioner=partitioner)
        tf.compat.v1.get_variable("global_step", initializer=np.int64(5))
        session.run(tf.compat.v1.global_variables_initializer())
        source = tf.compat.v1.train.Saver().save(session, str(folder / "model.ckpt"))
    names = {"vars_to_warm_start": "table", "var_name_to_prev_var_name": {"table/embeddings": "input_layer/weights"}}
    with no_table_read_whole():
        started = model()
        tf_hooks.warm_start(started, source, training_state=True, **names)
    equal(started.get_weights()[0], old[0])
    equal(next(one.numpy() for one in started.optimizer.variables if one.shape == old[1].shape), old[1])

    (folder / "old.txt").write_text("\n".join(map(str, range(ROWS))))
    (folder / "new.txt").write_text("\n".join(["new", *map(str, range(ROWS - 2, -1, -1))]))
    info = tf_hooks.VocabInfo(str(folder / "new.txt"), ROWS, 0, str(folder / "old.txt"), backup_initializer="ones")
    with no_table_read_whole():
        tf_hooks.warm_start(started, source, var_name_to_vocab_info={"table/embeddings": info}, **names)
    equal(started.get_weights()[0], np.concatenate([np.ones((1, WIDTH)), old[0, -2::-1]]))


@check
def a_damaged_piece_falls_back_to_the_checkpoint_before(folder):
    saver = lambda: tf_hooks.CheckpointSaverHook(folder, save_steps=10)  # noqa: E731
    fit(model(), [saver(), tf_hooks.StopAtStepHook(last_step=20)])
    piece = sorted(folder.glob("model.ckpt-20.data-*"))[-1]
    content = bytearray(piece.read_bytes())
    content[100] ^= 1
    piece.write_bytes(content)
    seen = Fetch("global_step")
    with pytest.warns(UserWarning, match="ckpt-20 is damaged"), no_table_read_whole():
        fit(model(), [saver(), seen, tf_hooks.StopAtStepHook(last_step=12)])
    equal(list(seen.seen), [11, 12])


@check
def the_other_hooks_work(folder):
    trained, final, tracked = model(), tf_hooks.FinalOpsHook(["rows", "out/bias"]), []
    y = Y.copy()
    y[40 * BATCH : 41 * BATCH] = 50 - 100 * y[40 * BATCH : 41 * BATCH]
    guard = tf_hooks.NumericsGuard("skip", spike_sigmas=6, max_gradient_norm=10)
    hooks = [
        tf_hooks.ProfilerHook(25, output_dir=folder),
        tf_hooks.FeedFnHook(lambda: {"learning_rate": 0.05}),
        tf_hooks.SummarySaverHook(10, output_dir=folder, histograms=["hidden/kernel"]),
        tf_hooks.HealthPillHook(folder, ["variables/*"], every_n_steps=20),
        tf_hooks.TrackerHook(lambda *scalars, **more: tracked.append(scalars)),
        tf_hooks.StepCounterHook(10),
        tf_hooks.WatchdogHook(),
    ]
    fit(trained, [*hooks, final, guard], y=y)
    assert 40 in [report.batch for report in guard.reports], guard.reports
    equal(final.final_ops_values, [(60 - len(guard.reports)) * BATCH, trained.get_weights()[-1]])
    assert tracked and trained.optimizer.learning_rate == np.float32(0.05)


@check
def what_cannot_work_raises_before_the_first_step(folder):
    in_python = lambda: keras.layers.Lambda(  # noqa: E731
        lambda x: x + tf.ensure_shape(tf.numpy_function(np.zeros_like, [x], tf.float32), x.shape), output_shape=(8,)
    )
    data, plain = tf.data.Dataset.range(3), model()
    reading = lambda: keras.layers.Lambda(  # noqa: E731
        lambda x: x + data.reduce(0.0, lambda total, _: total), output_shape=(8,)
    )
    cases = [
        (plain, [tf_hooks.LoggingTensorHook(["hidden"], every_n_iter=5)], "Cannot fetch 'hidden' on parameter servers"),
        (plain, [tf_hooks.HealthPillHook(folder, every_n_steps=5)], "on parameter servers"),
        (plain, [tf_hooks.DumpingDebugHook(folder, every_n_steps=5)], "on parameter servers"),
        (plain, [tf_hooks.NanTensorHook("hidden")], "on parameter servers"),
        (plain, [Fetch("gradient_norm")], "Cannot fetch 'gradient_norm' on parameter servers"),
        (plain, [Fetch("gradients/*", every_n_steps=7)], "on parameter servers: the step runs on a worker"),
        (model(run_eagerly=True), [], "Leave out run_eagerly"),
        (model(keras, lambda: keras.optimizers.SGD(gradient_accumulation_steps=2)), [], "gradient_accumulation_steps"),
        (model(keras, lambda: keras.optimizers.LossScaleOptimizer(keras.optimizers.SGD())), [], "loss scale"),
        (model(keras, lambda: keras.optimizers.SGD(use_ema=True)), [], "Leave out use_ema"),
        (model(keras, keras.optimizers.Lamb), [], "takes a norm or a mean of the table"),
        (model(layers=[in_python]), [], "workers run no Python"),
        (model(layers=[reading]), [], "cannot read a dataset of its own"),
    ]
    for refused, hooks, text in cases:
        before = tf_hooks.global_step(refused)
        with pytest.raises(ValueError, match=text), warnings.catch_warnings():
            warnings.simplefilter("ignore")
            fit(refused, [*hooks, tf_hooks.StopAtStepHook(last_step=50)])
        equal(tf_hooks.global_step(refused) - before, 6 if "runs on a worker" in text else 0)


@check
def what_leaves_workers_idle_gets_a_warning(folder):
    trained = model()
    with pytest.warns(UserWarning, match="runs on the chief, and the workers are idle"):
        fit(trained, [], steps_per_epoch=2)
    with pytest.warns(UserWarning, match="Only 1 of 2 workers can train at a time"):
        fit(trained, [tf_hooks.StopAtStepHook(last_step=4), keras.callbacks.TerminateOnNaN()])
    equal(tf_hooks.global_step(trained), 4)
