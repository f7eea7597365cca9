import json
import os
from unittest import mock

from absl.testing import absltest, parameterized
from hypothesis import given, settings, strategies as st

import tf_hooks
from tests import helpers
from tf_hooks import testing

WORKERS = {"worker": ["a:1", "b:1"]}


def task(kind, index=0, cluster=WORKERS, **more):
    return json.dumps({"cluster": cluster, "task": {"type": kind, "index": index}, **more})


def sparse(kind, index, cluster):
    return task(kind, index, cluster).replace("cluster", "sparseCluster")


def differs_on_purpose(text):
    config = json.loads(text)
    kind = config.get("task", {}).get("type")
    return (kind == "chief" and "cluster" not in config) or (kind == "evaluator" and "master" in config["cluster"])


class RunConfigTest(helpers.TestCase):
    @parameterized.parameters(helpers.reference("tf_config.json"))
    def test_matches_estimator(self, TF_CONFIG, estimator):
        with testing.tf_config(TF_CONFIG):
            if differs_on_purpose(TF_CONFIG):
                self.assertEqual(tf_hooks.is_chief(), "evaluator" not in TF_CONFIG)
            elif estimator == "error":
                self.assertRaises(tf_hooks.TFConfigError, tf_hooks.is_chief)
            else:
                self.assertEqual({name: getattr(tf_hooks.RunConfig(), name) for name in estimator}, estimator)

    @parameterized.parameters(
        (task("worker", environment="cloud"), True),
        (task("worker", 1), False),
        (task("master", cluster={"master": ["m:1"], **WORKERS}, job={}), True),
        (task("worker", cluster={"master": ["m:1"], "ps": ["a:2"], **WORKERS}), False),
        (task("evaluator"), False),
        (task("evaluator", cluster={"evaluator": ["e:1"], **WORKERS}), False),
        (task("worker", 1, {"ps": ["p:1"], "worker": {"1": "b:1"}}), False),
        (sparse("worker", 3, {"worker": {"3": "d:1"}, "ps": None}), False),
        (sparse("ps", 0, {"worker": {}, "ps": ["p:1"]}), False),
        (sparse("chief", 0, {"worker": {}, "ps": []}), True),
        ("  ", True),
        (task("WORKER", "0", {"ps": [], **WORKERS}), True),
        ("\ufeff" + task("worker", 1) + "\r\n", False),
        (task("worker", 1).replace("cluster", "Cluster").replace("task", "Task"), False),
    )
    def test_platforms_and_slips(self, text, expected):
        self.assertIs(tf_hooks.RunConfig(tf_config=text).is_chief, expected)

    def test_worker_0_of_a_sparse_cluster_is_told_why_it_is_no_chief(self):
        with self.assertWarnsRegex(UserWarning, "cannot see whether a chief exists"):
            self.assertFalse(tf_hooks.RunConfig(tf_config=sparse("worker", 0, {"worker": {"0": "a:1"}})).is_chief)

    @parameterized.parameters(
        (task("worker").replace('"', "'"), "single quotes"),
        (task("worker", "$WORKER_INDEX"), "WORKER_INDEX.*did not expand"),
        (task("worker", True), "index.*true"),
        (task("worker", 1.5), "index.*1.5"),
        (task("worker", cluster={"worker": "a:1,b:1"}), "comma-separated"),
        (task("worker", cluster={"worker": [""]}), "not empty"),
        (task("worker", cluster={"worker": ["a:1", "a:1"]}), "'a:1' twice"),
        (task(""), "task type is missing or empty"),
        (task("worker", cluster={"worker_hosts": ["a:1"]}), "worker_hosts"),
        (task("chief"), "'chief', and its cluster has none"),
        (task("worker").replace("cluster", "clusters"), "no 'cluster'"),
        ("null", "JSON object"),
        ("[" * 100_000, "not valid JSON"),
    )
    def test_errors_name_the_cause(self, text, message):
        self.assertRaisesRegex(tf_hooks.TFConfigError, message, tf_hooks.RunConfig, tf_config=text)

    @settings(derandomize=True, database=None, deadline=None)
    @given(
        st.dictionaries(st.sampled_from(["chief", "master", "worker", "ps"]), st.integers(0, 3)),
    )
    def test_a_valid_cluster_has_one_chief_and_distinct_ids(self, sizes):
        cluster = {job: [f"{job}{i}:1" for i in range(size)] for job, size in sizes.items()}
        texts = [task(job, index, cluster) for job, size in sizes.items() for index in range(size)]
        if sizes.get("chief", 0) + sizes.get("master", 0) > 1:
            self.assertRaises(tf_hooks.TFConfigError, tf_hooks.RunConfig, tf_config=texts[0])
            return
        configs = [tf_hooks.RunConfig(tf_config=text) for text in texts]
        self.assertEqual(sum(config.is_chief for config in configs), len(texts) > sizes.get("ps", 0))
        self.assertCountEqual([config.global_id_in_cluster for config in configs], range(len(texts)))

    def test_a_resolver_decides(self):
        import tensorflow as tf

        resolver = tf.distribute.cluster_resolver.SimpleClusterResolver(
            tf.train.ClusterSpec(WORKERS), task_type="worker", task_id=1
        )
        config = tf_hooks.RunConfig(cluster_resolver=resolver)
        self.assertEqual((config.is_chief, config.cluster_spec), (False, WORKERS))

    def test_replace_keeps_the_role(self):
        config = tf_hooks.RunConfig(tf_config=task("worker", 1), save_checkpoints_secs=5).replace(
            model_dir="b", save_checkpoints_steps=2
        )
        self.assertEqual((config.task_id, config.model_dir, config.save_checkpoints_secs), (1, "b", None))
        self.assertRaisesRegex(ValueError, "Did you mean 'model_dir'", config.replace, modeldir="c")
        self.assertRaisesRegex(ValueError, "keep_checkpoint_max=-1", config.replace, keep_checkpoint_max=-1)

    def test_asking_for_the_role_imports_no_tensorflow(self):
        code = "import sys, tf_hooks; print(tf_hooks.is_chief(), {'tensorflow', 'keras', 'numpy'} & set(sys.modules))"
        with mock.patch.dict(os.environ, TF_CONFIG=task("worker", 1)):
            self.assertEqual(helpers.python("-c", code).stdout.strip(), "False set()")

    def test_parameter_servers_need_a_worker_and_each_address(self):
        for cluster, text in [
            ({"chief": ["c:1"], "ps": ["p:1"]}, "no worker to take them"),
            ({"chief": ["c:1"], "worker": {"1": "b:1"}, "ps": ["p:1"]}, "needs the full list"),
            ({"chief": ["c:1"], "worker": ["b:1"], "ps": ["p"]}, "must be 'host:port'"),
        ]:
            config = tf_hooks.RunConfig(tf_config=task("chief", cluster=cluster))
            self.assertRaisesRegex(ValueError, text, tf_hooks.make_strategy, config)


LAUNCHERS = (
    {"HOROVOD_RANK": "2", "HOROVOD_SIZE": "4", "OMPI_COMM_WORLD_RANK": "0", "OMPI_COMM_WORLD_SIZE": "1"},
    {"OMPI_COMM_WORLD_RANK": "2", "OMPI_COMM_WORLD_SIZE": "4", "SLURM_PROCID": "0", "SLURM_NTASKS": "1"},
    {"PMI_RANK": " 2", "PMI_SIZE": "4"},
    {"SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "4", "SLURM_NTASKS": "16"},
)


class RanksTest(helpers.TestCase):
    def under(self, variables):
        self.enter_context(absltest.mock.patch.dict("os.environ", variables))

    @parameterized.parameters([variables] for variables in LAUNCHERS)
    def test_the_nearest_launcher_gives_the_role(self, variables):
        self.under(variables)
        config = tf_hooks.RunConfig.from_ranks("runs/a", save_checkpoints_steps=5).replace(keep_checkpoint_max=1)
        role = config.is_chief, config.task_id, config.global_id_in_cluster, config.num_worker_replicas
        self.assertEqual((role, config.model_dir, config.save_checkpoints_steps), ((False, 2, 2, 4), "runs/a", 5))

    def test_rank_0_and_a_process_with_no_rank_are_the_chief(self):
        self.assertTrue(tf_hooks.RunConfig.from_ranks().is_chief)
        self.under({"PMI_RANK": "0", "PMI_SIZE": "2"})
        with self.warnings_about("from_ranks") as warned:
            self.assertTrue(tf_hooks.RunConfig.from_ranks().is_chief and tf_hooks.is_chief())
        self.assertEqual(warned, [])

    def test_a_rank_that_takes_itself_for_the_chief_is_warned_once(self):
        self.under({"PMI_RANK": "7", "PMI_SIZE": "9"})
        with self.warnings_about("rank 7 of 9") as warned:
            self.assertTrue(tf_hooks.is_chief() and tf_hooks.RunConfig().is_chief)
        self.assertLen(warned, 1)
        self.assertIn("from_ranks", warned[0])

    @parameterized.parameters(
        ({"PMI_RANK": "$RANK", "PMI_SIZE": "2"}, "PMI_RANK must be a whole number"),
        ({"PMI_RANK": "2", "PMI_SIZE": "2"}, "count from 0"),
        ({"HOROVOD_RANK": "1"}, "HOROVOD_SIZE is not set"),
    )
    def test_variables_that_make_no_rank(self, variables, message):
        self.under(variables)
        self.assertRaisesRegex(ValueError, message, tf_hooks.RunConfig.from_ranks)
        self.assertTrue(tf_hooks.RunConfig().is_chief)

    def test_a_parameter_server_of_a_sparse_cluster_lists_only_itself(self):
        sparse = {"sparseCluster": {"worker": {}, "ps": ["ps-2:2222"]}, "task": {"type": "ps", "index": 2}}
        config = tf_hooks.RunConfig(tf_config=sparse)
        self.assertEqual((config.is_chief, config.task_id, config.cluster_spec), (False, 2, {"ps": {2: "ps-2:2222"}}))


if __name__ == "__main__":
    absltest.main()
