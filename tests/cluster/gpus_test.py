"""The devices that would be chosen on a machine with GPUs."""

import os
import sys
from unittest import mock

import tensorflow as tf
from absl.testing import absltest, parameterized
from tensorflow.python.distribute import collective_all_reduce_strategy

import tf_hooks
from tests import helpers
from tf_hooks.cluster import addresses, gpus, launcher

Options, NCCL = (
    tf.distribute.experimental.CommunicationOptions,
    tf.distribute.experimental.CommunicationImplementation.NCCL,
)


class StrategyTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.enter_context(mock.patch.object(addresses, "meet"))
        self.made = self.enter_context(mock.patch.object(tf.distribute, "MultiWorkerMirroredStrategy"))
        self.config = tf_hooks.RunConfig(tf_config=launcher.task_configs(2)["worker-0"])

    @parameterized.parameters((4, [f"GPU:{index}" for index in range(4)]), (0, ["CPU:0"]))
    def test_a_worker_uses_all_its_gpus(self, count, expected):
        tf_hooks.make_strategy(self.config)
        (resolver,) = self.made.call_args.args
        with mock.patch.object(collective_all_reduce_strategy.context, "num_gpus", return_value=count):
            extended = collective_all_reduce_strategy.CollectiveAllReduceExtended
            devices, _ = extended._initialize_local_devices(None, resolver, "")
        self.assertEqual(devices, tuple(f"/device:{name}" for name in expected))
        self.assertEqual(resolver.master(), self.config.master)

    def test_communication_options(self):
        strategy = tf_hooks.make_strategy(self.config, communication_options=Options(implementation=NCCL))
        self.assertEqual(self.made.call_args.kwargs["communication_options"].implementation, NCCL)
        for options in (None, Options(implementation=NCCL)):
            self.assertIs(tf_hooks.make_strategy(self.config, communication_options=options), strategy)
        with self.assertRaisesRegex(ValueError, "first call"):
            tf_hooks.make_strategy(self.config, communication_options=Options())
        self.assertRaisesRegex(TypeError, "='nccl'", tf_hooks.make_strategy, communication_options="nccl")


class SharedGpuTest(helpers.TestCase):
    def test_nccl_is_refused_before_the_workers_meet(self):
        nccl = tf.distribute.experimental.CommunicationOptions(implementation="NCCL")
        self.enter_context(mock.patch.dict(os.environ, gpus.share_out(["0"], 2, 0)[0]))
        with tf_hooks.testing.tf_config("worker"):
            self.assertRaisesRegex(ValueError, "share a GPU", tf_hooks.make_strategy, communication_options=nccl)


class LaunchTest(helpers.TestCase):
    def launch(self, *options, **environment):
        show = "import os; print(os.getenv('CUDA_VISIBLE_DEVICES'), os.getenv('TF_FORCE_GPU_ALLOW_GROWTH', ''))"
        with mock.patch.dict(os.environ):
            for name in ("CUDA_VISIBLE_DEVICES", "TF_FORCE_GPU_ALLOW_GROWTH"):
                os.environ.pop(name, None)
            command = ["-m", "tf_hooks", "launch", "--workers", 2, *options, "--", sys.executable, "-c", show]
            done = helpers.python(*command, environment=environment, check=False)
        # In the order chief, evaluator, worker.
        return [line.partition("] ")[2].strip() for line in sorted(done.stdout.splitlines())] or done.stderr

    @parameterized.parameters(
        ("0,1,2,3", [], ["0,1", "", "2,3"]),
        ("7, 5,GPU-a1,2,4", ["--evaluator-gpus", 1], ["7,5", "4", "GPU-a1,2"]),
        ("0,1,2", [], ["0", "", "1"]),
        ("3", [], ["3 true", "", "3 true"]),
        ("3", ["--evaluator-gpus", 1], ["", "3", ""]),
        ("-1", [], ["-1"] * 3),
    )
    def test_visible_gpus_are_shared_out(self, visible, options, expected):
        self.assertEqual(self.launch("--evaluator", *options, CUDA_VISIBLE_DEVICES=visible), expected)

    def test_without_the_variable_the_driver_is_asked(self):
        program = self.dir / "nvidia-smi"
        program.write_text("#!/bin/sh\necho 'GPU 0: Made up (UUID: GPU-a)'\necho 'GPU 1: Made up (UUID: GPU-b)'\n")
        program.chmod(0o755)
        self.assertEqual(self.launch(PATH=f"{self.dir}:{os.environ['PATH']}"), ["0", "1"])

    def test_too_many_for_the_evaluator(self):
        self.assertIn("asks for 2, and 1", self.launch("--evaluator", "--evaluator-gpus", 2, CUDA_VISIBLE_DEVICES="0"))


if __name__ == "__main__":
    absltest.main()
