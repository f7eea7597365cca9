import os
import time

from absl.testing import absltest

import tf_hooks
from tests import helpers
from tf_hooks import testing


def by_role(factor):
    if not tf_hooks.is_chief():
        raise KeyError("planted")
    return {"answer": 21 * factor}


def hang():
    time.sleep(999)


class KitTest(helpers.TestCase):
    @helpers.long
    def test_each_tasks_result_or_traceback(self):
        tasks = testing.run_cluster(by_role, [2], check=False)
        self.assertEqual((tasks["chief-0"].value, tasks["worker-0"].status), ({"answer": 42}, 1))
        self.assertIn("KeyError: 'planted'", tasks["worker-0"].traceback)

    def test_a_timeout_and_a_function_that_cannot_be_found(self):
        self.assertRaisesRegex(
            TimeoutError, "chief-0, status None", testing.run_cluster, hang, workers=1, timeout_secs=0.5
        )
        self.assertRaisesRegex(ValueError, "top of a module", testing.run_cluster, lambda: 0)

    def test_tf_config_is_put_back(self):
        with testing.tf_config("evaluator"):
            self.assertEqual(tf_hooks.RunConfig().task_type, "evaluator")
        self.assertNotIn("TF_CONFIG", os.environ)

    def test_a_target_of_one_strategy_skips_the_cases_of_the_others(self):
        with absltest.mock.patch.dict(os.environ, TF_HOOKS_STRATEGY="one_device"):
            default, one_device = (case["strategy"] for case in testing.combinations(["default", "one_device"]))
            self.assertRaisesRegex(absltest.SkipTest, "not default", testing.get_strategy, default)
            self.assertIn("OneDevice", type(testing.get_strategy(one_device)).__name__)
            # A test may still ask for any by name, to compare with.
            self.assertEqual(testing.get_strategy("default").num_replicas_in_sync, 1)

    def test_combinations_for_pytest(self):
        names, cases = testing.parametrize(["default", "mirrored"], size=[1]).args
        self.assertEqual(
            (names, [case.values for case in cases]), (["strategy", "size"], [("default", 1), ("mirrored", 1)])
        )
        self.assertIs(testing.get_strategy("mirrored"), tf_hooks.make_strategy())


if __name__ == "__main__":
    absltest.main()
