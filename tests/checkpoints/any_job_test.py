"""Any job, interrupted at any moment, ends with the same bits or has said why not."""

import contextlib
import dataclasses
import pathlib
import re
import shutil
import signal
import tempfile

import keras
from absl.testing import absltest, parameterized
from hypothesis import Phase, example, given, settings, strategies as st

import tf_hooks
from tests import helpers
from tests.checkpoints import parts
from tests.checkpoints.parts import Job


@st.composite
def jobs(draw):
    strategy = draw(st.sampled_from(["default", "mirrored", "default"]))
    usable = [name for name in parts.LAYERS if strategy == "default" or name not in parts.ONE_REPLICA]
    optimizer = draw(st.sampled_from(list(parts.OPTIMIZERS)))
    source = draw(st.sampled_from(list(parts.INPUTS)))
    callbacks = [name for name in parts.CALLBACKS if parts.fits(name, optimizer)]
    if source == "py_dataset":
        callbacks.remove("annealing")  # It would race the input's thread for NumPy's generator.
    return Job(
        layers=tuple(draw(st.lists(st.sampled_from(usable), min_size=1, max_size=4, unique=True))),
        optimizer=optimizer,
        callbacks=tuple(draw(st.lists(st.sampled_from(callbacks), max_size=3, unique=True))),
        input=source,
        strategy=strategy,
        steps_per_execution=draw(st.sampled_from([1, 3])),
    )


#: How, where, and after how many batches or epochs.
MOMENTS = st.one_of(
    st.tuples(st.sampled_from(["kill", "signal", "error"]), st.just("step"), st.integers(1, 9)),
    st.tuples(
        st.sampled_from(["signal", "error", "kill"]), st.sampled_from(["epoch_end", "epoch_begin"]), st.integers(0, 2)
    ),
)


#: The jobs that wrote `tests/data/formats/job_v*`. Each was stopped at step 8.
SAMPLES = {
    1: {"layers": ("batch_norm", "bidirectional"), "optimizer": "accumulated", "input": "ordered"},
    2: {"layers": ("table", "module", "closures", "stateful_rnn"), "optimizer": "scaled", "input": "ordered"},
    3: {"layers": ("dropout", "vocabulary", "random_op"), "callbacks": ("plateau",), "input": "augmented"},
}


class PlantedError(Exception):
    pass


def interruption(moment, folder):
    how, where, count = moment

    def interrupt(*_):
        if how == "signal":
            signal.raise_signal(signal.SIGTERM)
            return
        if how == "kill":
            # What a kill would leave is kept aside, since the error that stands in for it saves once more.
            shutil.copytree(folder, folder.with_name("killed"))
        raise PlantedError

    if where == "step":
        return helpers.At(count, interrupt)
    return keras.callbacks.LambdaCallback(**{f"on_{where}": lambda epoch, logs: epoch == count and interrupt()})


class AnyJobTest(helpers.TestCase):
    def check(self, job, moments):
        # Where Keras alone can run the job, it is the measure.
        by_keras = job.strategy == "default" and job.steps_per_execution == 1
        expected, whole = dataclasses.replace(job).start(more=[] if by_keras else [tf_hooks.Hook(every_n_steps=99)])
        job = dataclasses.replace(job)
        folder = pathlib.Path(tempfile.mkdtemp(dir=self.dir)) / "run"
        said = []
        for moment in moments:
            with self.warnings_about("") as in_this_start, contextlib.suppress(PlantedError, SystemExit):
                job.start(folder, [interruption(moment, folder)], async_save=False)
            said.append(in_this_start)
            if folder.with_name("killed").exists():
                shutil.rmtree(folder)
                folder.with_name("killed").rename(folder)
        with self.warnings_about("") as in_the_last_start:
            model, history = job.start(folder)
        said.append(in_the_last_start)
        ours = {text for start in said for text in start if re.search("resume|Training carries on|goes on", text)}
        for wanted in job.warnings:
            counts = [sum(wanted in text for text in start) for start in said]
            self.assertEqual((counts[0], max(counts)), (1, 1), "In the first start, and never twice in one.")
        self.assertEqual(tf_hooks.global_step(model), tf_hooks.global_step(expected))
        self.assertEqual(history.epoch, whole.epoch)
        if not job.warnings:
            self.assertEqual(ours, set())
            self.assert_same_weights(model, expected)
            self.assertEqual(history.history, whole.history)

    @settings(
        derandomize=True,
        database=None,
        deadline=None,
        max_examples=30 if helpers.EVERYTHING else 2,
        phases=[Phase.explicit, Phase.generate],
    )
    @given(jobs(), st.lists(MOMENTS, min_size=1, max_size=2))
    @example(
        Job(("stateful_rnn", "table", "closures", "vocabulary"), "averaged", ("annealing", "swap_averages")),
        [("kill", "step", 9), ("signal", "epoch_end", 1)],
    )
    @example(
        Job(("module", "generator", "bidirectional"), list(parts.OPTIMIZERS)[-1], (), "augmented", "mirrored", 3),
        [("error", "step", 7)],
    )
    @example(
        Job(
            ("dense_table", "table_in_a_closure", "closures"),
            "accumulated",
            ("plateau",),
            "py_dataset",
            run_eagerly=True,
        ),
        [("signal", "step", 7)],
    )
    @example(Job(("random_op",), input="random_map"), [("signal", "step", 7)])
    @helpers.long
    def test_the_same_bits_or_the_expected_warning(self, job, moments):
        self.check(job, moments)

    @parameterized.parameters(*SAMPLES)
    def test_a_sample_of_each_format_resumes_exactly(self, version):
        job = Job(**SAMPLES[version])
        shutil.copytree(helpers.DATA / f"formats/job_v{version}", self.dir, dirs_exist_ok=True)
        with self.warnings_about("") as said:
            model, _ = job.start(self.dir)
        # Another processor may round differently from the one that wrote the sample. The gradient of a bias before
        # batch norm is all rounding, and Adam makes whole steps of that.
        for found, expected in zip(model.weights, Job(**SAMPLES[version]).start()[0].weights, strict=True):
            is_noise = version == 1 and found.name in ("bias", "moving_mean")
            self.assert_same_weights([found.numpy()], [expected.numpy()], atol=1e-2 if is_noise else 1e-4)
        self.assertEqual([text for text in said if "resume" in text or "restored" in text], [])


if __name__ == "__main__":
    absltest.main()
