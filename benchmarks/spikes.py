"""How many harmful spikes the guard refuses, and how many clean steps; beside a plain 6-sigma rule."""

import collections
import logging

import keras
import numpy as np
import tensorflow as tf

import tf_hooks
from benchmarks import spike_jobs
from benchmarks.spike_jobs import JOBS, STEPS

SIGMAS, WINDOW = 6, 128
# A spike is harmful if the held-out loss is this much higher, so many steps later, than after the batch unspoiled.
HARM, HORIZON = 1.1, 10
PLANTED = range(25, STEPS - HORIZON, 25)
# The statistic was chosen on seeds 0 and 1.
FIRST_SEED = 10


class Twin:
    """A second model, which tries out what a batch would do to the first."""

    def __init__(self, job, original, held_out):
        model = job.model()
        loss_of = keras.losses.MeanSquaredError() if model.loss == "mse" else model.loss
        for one in (model, original):
            one.optimizer.build(one.trainable_variables)
        pairs = list(zip(*([*one.variables, *one.optimizer.variables] for one in (model, original)), strict=True))

        def step(x, y):
            with tf.GradientTape() as tape:
                loss = loss_of(y, model(x, training=True))
            gradients = tape.gradient(loss, model.trainable_variables)
            model.optimizer.apply(gradients, model.trainable_variables)
            return tf.stack([loss, tf.linalg.global_norm(list(map(tf.convert_to_tensor, gradients)))])

        self._step = tf.function(step)
        self._catch_up = tf.function(lambda: [own.value.assign(theirs.value) for own, theirs in pairs])
        self._test = tf.function(lambda: loss_of(held_out[1], model(held_out[0])))

    def after(self, batches):
        """Returns the first batch's loss and gradient norm, and the held-out loss after the last."""
        self._catch_up()
        figures = [self._step(*batch) for batch in batches]
        return figures[0].numpy(), float(self._test())


class Observer(tf_hooks.Hook):
    """Follows the guard batch by batch, and gives the plain rule the same figures."""

    run_order = 20

    def __init__(self, guard, before_batch):
        self._guard, self._before_batch = guard, before_batch
        self._window = collections.deque(maxlen=WINDOW)
        self.reports, self.refused_by_the_plain_rule = {}, set()

    def on_train_batch_begin(self, batch, logs=None):
        self._batch = batch
        self._planted = self._before_batch(batch)
        if self._planted is not None:
            self._judge(self._planted)

    def before_run(self, run_context):
        return tf_hooks.SessionRunArgs(["loss", "gradient_norm"])

    def after_run(self, run_context, run_values):
        # That no planted spike enters the window favours the plain rule.
        if self._planted is None:
            self._judge(run_values.results)
            self._window.append(run_values.results)

    def after_fault(self, run_context, fault):
        self.reports[self._batch] = self._guard.reports[-1]

    def _judge(self, figures):
        if len(self._window) >= 20 and any(figures > np.mean(self._window, 0) + SIGMAS * np.std(self._window, 0)):
            self.refused_by_the_plain_rule.add(self._batch)


def _observed_fit(model, batches, before_batch=lambda batch: None):
    guard = tf_hooks.NumericsGuard("skip", spike_sigmas=SIGMAS, spike_window=WINDOW)
    observer = Observer(guard, before_batch)
    data = tf.data.Dataset.from_tensor_slices(tuple(map(np.stack, zip(*batches, strict=True))))
    model.fit(data, shuffle=False, verbose=0, callbacks=[guard, observer])
    return observer


def _count(job, seed):
    random, counts = np.random.default_rng(seed), collections.Counter(steps=STEPS)
    clean = [spike_jobs.batch(job, random) for _ in range(STEPS)]
    keras.utils.set_random_seed(seed)
    observer = _observed_fit(job.model(), clean)
    counts.update(false=len(observer.reports), plain_false=len(observer.refused_by_the_plain_rule))

    keras.utils.set_random_seed(seed)
    model, harmful = job.model(), set()
    twin = Twin(job, model, spike_jobs.batch(job, random, 512, held_out=True))
    spoiled = {place: spike_jobs.spoiled(job, random, clean[place]) for place in PLANTED}

    def try_out(place):
        if place not in spoiled:
            return None
        figures, with_it = twin.after([spoiled[place], *clean[place + 1 : place + 1 + HORIZON]])
        if not with_it < HARM * twin.after(clean[place : place + 1 + HORIZON])[1]:
            harmful.add(place)
        return figures

    observer = _observed_fit(model, [spoiled.get(place, batch) for place, batch in enumerate(clean)], try_out)
    counts.update(planted=len(spoiled), harmful=len(harmful), caught=len(harmful & observer.reports.keys()))
    counts.update(plain_caught=len(harmful & observer.refused_by_the_plain_rule))
    for place in spoiled.keys() & observer.reports.keys():
        differs = [
            (one != other).reshape(len(one), -1).any(1) for one, other in zip(spoiled[place], clean[place], strict=True)
        ]
        rows = np.flatnonzero(np.any(differs, 0)).tolist()
        if len(rows) == 1:
            counts.update(single=1, named=observer.reports[place].rows == rows)
    return counts


def _show(name, counts):
    def rule(prefix):
        caught, false = counts[prefix + "caught"], counts[prefix + "false"]
        return (
            f"catches {caught} ({caught / counts['harmful']:.1%}) and refuses {false} ({false / counts['steps']:.3%})"
        )

    print(f"\n{name}: {counts['harmful']} of {counts['planted']} spikes harm; {counts['steps']} clean steps")
    print(f"  the guard {rule('')}; it names just the row in {counts['named']} of {counts['single']}")
    print(f"  the plain rule {rule('plain_')}", flush=True)


def against_a_plain_rule(seeds):
    logging.getLogger("tf_hooks").setLevel(logging.ERROR)
    total = collections.Counter()
    for name, job in JOBS.items():
        counts = sum((_count(job, FIRST_SEED + seed) for seed in range(seeds)), collections.Counter())
        _show(name, counts)
        total += counts
    _show("All five", total)
    logging.getLogger("tf_hooks").setLevel(logging.WARNING)
