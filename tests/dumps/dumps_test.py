import collections
import concurrent.futures
import os
import shutil
from unittest import mock

import numpy as np
import tensorflow as tf
from absl.testing import absltest, parameterized

import tf_hooks
from tests import helpers
from tests.helpers import fit, shared_model
from tf_hooks import testing
from tf_hooks.dumps import budget, dump_writer


def watch(names, types=None, ops="DebugIdentity"):
    return lambda fetches, feeds: (ops, names, types)


HIDDEN = watch(".*hidden", "Tanh$")
HIDDEN_BYTES = 6 * 5 * 4


@tf.function
def add_delta(x):
    if x > 100:
        x = -x
    return x + tf.constant(1.0, name="delta")


class WrapperTest(helpers.TestCase):
    def wrapper(self, **arguments):
        return tf_hooks.DumpingDebugWrapper(add_delta, self.dir, watch("delta", "Const"), **arguments)

    @parameterized.parameters(helpers.reference("dump_limit.json"))
    def test_matches_estimator(self, TFDBG_DISK_BYTES_LIMIT, bytes_per_step, steps_that_pass):
        with mock.patch.dict(os.environ, TFDBG_DISK_BYTES_LIMIT=str(TFDBG_DISK_BYTES_LIMIT)):
            wrapper = self.wrapper()
        for _ in range(steps_that_pass):
            self.assertEqual(float(wrapper(tf.constant(1.0))), 2)
        self.assertRaises(tf_hooks.DumpLimitError, wrapper, tf.constant(1.0))
        dumps = tf_hooks.DebugDumpDir(self.dir)
        self.assertEqual((dumps.bytes_used, len(dumps.steps)), (steps_that_pass * bytes_per_step, steps_that_pass))

    def test_the_budget_holds_across_threads_and_restarts(self):
        def until_refused(wrapper):
            with self.assertRaises(tf_hooks.DumpLimitError):
                for _ in range(100):
                    wrapper(tf.constant(1.0))

        with concurrent.futures.ThreadPoolExecutor(3) as pool:
            list(pool.map(until_refused, [self.wrapper(max_bytes=101) for _ in range(3)], timeout=120))
        until_refused(self.wrapper(max_bytes=101))
        self.assertEqual(tf_hooks.DebugDumpDir(self.dir).get_tensors("delta"), [1.0] * 25)

    @parameterized.parameters("-1", "ten", "1.5")
    def test_a_bad_limit_names_the_setting(self, text):
        with mock.patch.dict(os.environ, TFDBG_DISK_BYTES_LIMIT=text):
            self.assertRaisesRegex(ValueError, f"TFDBG_DISK_BYTES_LIMIT.*{text}", self.wrapper)
        self.assertRaisesRegex(ValueError, "max_bytes", self.wrapper, max_bytes=text)

    def test_a_killed_writer_leaves_a_readable_folder(self):
        wrapper = self.wrapper()
        wrapper(tf.constant(1.0))
        (path,) = self.dir.glob("*.tfdump")
        first = path.stat().st_size
        wrapper(tf.constant(1.0))
        for size in range(path.stat().st_size - 1, first - 1, -7):
            os.truncate(path, size)
            self.assertEqual(tf_hooks.DebugDumpDir(self.dir).get_tensors("delta"), [1.0])
        self.wrapper()(tf.constant(1.0))
        self.assertEqual(tf_hooks.DebugDumpDir(self.dir).steps, [1, 2])

    def test_a_nearly_full_disk_is_the_limit(self):
        usage = collections.namedtuple("Usage", "total free")(2**40, 2**20)
        with mock.patch.object(shutil, "disk_usage", return_value=usage):
            self.assertRaisesRegex(tf_hooks.DumpLimitError, "nearly full", self.wrapper(), tf.constant(1.0))

    def test_tiny_tensors_meet_a_cap_on_overhead(self):
        dump, empties = (
            dump_writer.DumpWriter(str(self.dir), 10),
            {f"node{i}:0 Const": np.zeros(0) for i in range(5000)},
        )
        with self.assertRaisesRegex(tf_hooks.DumpLimitError, "names and files"):
            for step in range(100):
                dump.write(step, ("DebugIdentity",), empties)
        self.assertLessEqual(sum(path.stat().st_size for path in self.dir.iterdir()), budget.MIN_OVERHEAD_CAP)

    def test_dtypes_and_names_that_look_like_paths(self):
        values = {
            "../a b:0 X": tf.constant([b"\xff\0", b""]),
            "b:0 X": tf.constant([[1.5]], tf.bfloat16),
            "c:1 X": tf.constant(True),
        }
        dump_writer.DumpWriter(str(self.dir), 999).write(1, ("DebugIdentity",), values)
        for key, value in values.items():
            np.testing.assert_array_equal(tf_hooks.DebugDumpDir(self.dir).get_tensors(key[:-2])[0], value.numpy())

    def test_format_version_1(self):
        dumps = tf_hooks.DebugDumpDir(helpers.DATA / "formats/dump_v1")
        self.assertEqual((dumps.steps, dumps.get_tensors("log", step=1), dumps.first_bad().step), ([1, 2], [0.0], 2))


class HookTest(helpers.TestCase):
    def dumped(self, hook_arguments, others=(), model=None, source=None, watch_fn=HIDDEN):
        fit(model or shared_model(), [tf_hooks.DumpingDebugHook(self.dir, watch_fn, **hook_arguments), *others], source)
        return tf_hooks.DebugDumpDir(self.dir)

    @parameterized.parameters(
        (lambda: shared_model("default", 4), 1),
        (lambda: shared_model("mirrored"), 2),
        (lambda: helpers.make_model(run_eagerly=True), 1),
        (lambda: helpers.make_model(jit_compile=True), 1),
    )
    def test_values_per_replica(self, make, replicas):
        fetch = helpers.Fetch("hidden", every_n_steps=3)
        dumps = self.dumped({"every_n_steps": 3}, [fetch], make())
        self.assertEqual((dumps.steps, len(dumps.nodes())), ([3, 6], replicas))
        np.testing.assert_array_equal(
            np.concatenate([dumps.get_tensors(node, 6)[0] for node in dumps.nodes()]), fetch.seen[6]
        )

    def test_pills_of_gradients(self):
        dumps = self.dumped({}, watch_fn=watch("gradient_tape/.*hidden", "BiasAddGrad", ["DebugNumericSummary"]))
        self.assertEqual([pill[1] for pill in dumps.get_tensors(dumps.nodes()[0])], [5] * 8)

    def test_a_step_larger_than_the_budget_is_refused_unwritten(self):
        self.assertRaises(tf_hooks.DumpLimitError, self.dumped, {"max_bytes": HIDDEN_BYTES})
        self.assertEqual(list(self.dir.glob("*.tfdump")), [])

    def test_stop_dumping(self):
        with self.warnings_about("No more dumps") as found:
            dumps = self.dumped({"max_bytes": 3 * HIDDEN_BYTES, "on_limit": "stop_dumping"})
        self.assertEqual((dumps.steps, len(found)), ([1, 2], 1))

    def test_keep_latest_deletes_only_its_own(self):
        (self.dir / "dump-notes.txt").write_text("mine")
        self.assertEqual(self.dumped({"max_bytes": 3 * HIDDEN_BYTES, "on_limit": "keep_latest"}).steps, [7, 8])
        self.assertTrue((self.dir / "dump-notes.txt").exists())

    def test_a_fault_alone_is_dumped_and_still_applied(self):
        (x, y), model = helpers.data(), shared_model("default", 4)
        x[42] = np.nan
        dumps = self.dumped({"on_fault_only": True}, model=model, source=(x, y))
        self.assertEqual((dumps.steps, dumps.first_bad().op_type, tf_hooks.global_step(model)), ([8], "Tanh", 8))
        self.assertTrue(np.isnan(model.get_weights()[0]).all())

    def test_each_task_has_a_folder(self):
        with testing.tf_config("worker", 1):
            self.assertLen(self.dumped({}).steps, 8)
        self.assertLen(list(self.dir.glob("worker-1/*.tfdump")), 1)

    def test_a_bad_watch_fn(self):
        self.assertRaisesRegex(ValueError, "DebugIdentity", self.dumped, {}, watch_fn=watch(".*", ops="Identity"))
        with self.assertWarnsRegex(UserWarning, "matches no tensor"):
            self.dumped({}, watch_fn=watch("absent"))


if __name__ == "__main__":
    absltest.main()
