"""Two workers: a step with the standard hooks, against one of a bare `tf_keras`, since a bare Keras 3 cannot."""

import tempfile
import time

import keras

import tf_hooks
from benchmarks import measure, models, steps
from tf_hooks import testing

STEPS = 200


def _on_each_worker(folder, rounds):
    import tf_keras

    strategy, data = tf_hooks.make_strategy(), models.dataset("MLP")
    with strategy.scope():
        ours, theirs = tf_hooks.prepare_multi_worker(models.compiled("MLP")), models.compiled("MLP", tf_keras)

    def timed(model, front_end, hooks=(), verbose=0):
        marks = []

        def mark(*_):
            marks.append(time.perf_counter())

        watch = front_end.callbacks.LambdaCallback(on_epoch_begin=mark, on_epoch_end=mark)
        model.fit(data, steps_per_epoch=STEPS, shuffle=False, verbose=verbose, callbacks=[watch, *hooks])
        return (marks[1] - marks[0]) / STEPS

    variants = {
        "bare tf_keras": lambda: timed(theirs, tf_keras),
        "standard hooks, logging and a stop": lambda: timed(ours, keras, steps.standard(folder)),
        "the same with verbose=2": lambda: timed(ours, keras, steps.standard(folder), verbose=2),
        "the same with a guard": lambda: timed(ours, keras, [*steps.standard(folder), tf_hooks.NumericsGuard()]),
    }
    measure.compare("MLP on two workers", variants, rounds)
    print(f"  the chief's peak is {measure.peak_megabytes():.0f} MB, with both models")


def two_workers(rounds):
    with tempfile.TemporaryDirectory() as folder:
        output = testing.run_cluster(_on_each_worker, [folder, rounds], timeout_secs=900)["chief-0"].output
    print("\n" + output[output.index("MLP on two workers") :])
