"""The script of each task. It trains until it is asked to stop, and notes in its folder what the tests look at."""

import json
import os
import pathlib
import sys
import threading

import tf_hooks
from tests.servers import recommender


def run_checks(names):
    tf_hooks.make_strategy()
    from tests.servers import on_the_chief

    return on_the_chief.run(names)


def hang_in_the_input(folder):
    config = tf_hooks.RunConfig(folder)
    strategy = tf_hooks.make_strategy(config)
    import keras

    def batches():
        for index in range(30):
            yield recommender.data(1, seed=index)
        threading.Event().wait()

    model = tf_hooks.prepare_multi_worker(recommender.model(keras, strategy))
    hooks = [*tf_hooks.standard_hooks(config), tf_hooks.WatchdogHook(timeout_secs=5)]
    model.fit(batches(), shuffle=False, verbose=0, callbacks=hooks)


def main(folder):
    config = tf_hooks.RunConfig(folder / "job", save_checkpoints_steps=100, log_step_count_steps=50)
    (folder / f"{config.task_type}-{config.task_id}.pid").write_text(str(os.getpid()))
    strategy = tf_hooks.make_strategy(config)
    import keras
    import tensorflow as tf

    class NoteTheStart(tf_hooks.Hook):
        def after_create_session(self, session, coord):
            self.first_step, self.table = session.global_step + 1, model.get_weights()[0]

        def next_step(self, step):
            return self.first_step if step < self.first_step else None

        def before_run(self, run_context):
            return tf_hooks.SessionRunArgs("features")

        def after_run(self, run_context, run_values):
            saved = tf.train.load_variable(
                str(folder / "job" / f"model.ckpt-{self.first_step - 1}"), "table/embeddings"
            )
            start = [self.first_step, int(run_values.results[0][0, 0]), bool((saved == self.table).all())]
            (folder / "start.json").write_text(json.dumps(start))

    class Trace(tf_hooks.Hook):
        """TensorFlow tells every task of each new function."""

        def after_run(self, run_context, run_values):
            tf.function(lambda: tf.constant(1)).get_concrete_function()()

    NoteTheStart.can_wait = Trace.can_wait = True
    model = recommender.model(keras, strategy)
    data = tf.data.Dataset.from_tensor_slices(recommender.data(2500)).batch(recommender.BATCH).repeat()
    hooks = [*tf_hooks.standard_hooks(config), tf_hooks.StatusHook(every_n_secs=0.5), NoteTheStart()]
    hooks.append(Trace(every_n_steps=60))
    history = model.fit(data, steps_per_epoch=10**9, shuffle=False, verbose=0, callbacks=hooks).history
    end = [tf_hooks.global_step(model), int(model.optimizer.iterations.numpy()), history["rows"][0]]
    (folder / "end.json").write_text(json.dumps(end))


if __name__ == "__main__":
    main(pathlib.Path(sys.argv[1]))
