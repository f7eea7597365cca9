"""The real Estimator's side of the benchmarks. It runs under TensorFlow 2.15.1."""

import sys
import tempfile
import time

import tensorflow as tf

from benchmarks import measure, models

v1 = tf.compat.v1


def step():
    class Stopwatch(tf.estimator.SessionRunHook):
        def after_run(self, run_context, run_values):
            times.append(time.perf_counter())

    def model_fn(features, labels, mode):
        tf.keras.backend.set_learning_phase(1)
        logits = models.layers.Dense(10)(models.MODELS["MLP"][0](features))
        statistics = [op for op in v1.get_default_graph().get_operations() if op.type == "AssignSubVariableOp"]
        loss = v1.losses.sparse_softmax_cross_entropy(labels, logits)
        accuracy = v1.metrics.accuracy(labels, tf.argmax(logits, 1))[1]
        update = v1.train.AdamOptimizer().minimize(loss, v1.train.get_global_step())
        return tf.estimator.EstimatorSpec(mode, loss=loss, train_op=tf.group(update, accuracy, *statistics))

    times = []
    with tempfile.TemporaryDirectory() as folder:
        tf.estimator.Estimator(model_fn, folder).train(lambda: models.dataset("MLP"), [Stopwatch()], steps=1000)
    print((times[-1] - times[199]) / 800)


def remap(folder, rows):
    with tf.Graph().as_default(), v1.Session() as session:
        table = v1.get_variable("table", (rows, 128), initializer=v1.zeros_initializer())
        session.run(table.initializer)
        before, started = measure.peak_megabytes(), time.perf_counter()
        info = v1.train.VocabInfo(f"{folder}/new.txt", rows, 0, f"{folder}/old.txt")
        v1.train.warm_start(f"{folder}/old", var_name_to_vocab_info={"table": info})
        session.run(table.initializer)
        print(time.perf_counter() - started, measure.peak_megabytes() - before)


if __name__ == "__main__":
    step() if sys.argv[1] == "step" else remap(sys.argv[2], int(sys.argv[3]))
