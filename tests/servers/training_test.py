"""Training on a real cluster of a chief, two workers and two parameter servers, none of which fails."""

import functools

from absl.testing import absltest, parameterized

from tests import helpers
from tests.servers import job, on_the_chief
from tf_hooks import testing

QUICK = ["a_job_counts_exactly_and_resumes_here_and_on_one_machine_keras_3"]
NAMES = list(on_the_chief.CHECKS) if helpers.LONG else QUICK


@functools.cache
def tasks():
    return testing.run_cluster(job.run_checks, [NAMES], workers=2, ps=2, timeout_secs=560)


class TrainingTest(helpers.TestCase):
    @parameterized.named_parameters((name, name) for name in NAMES)
    def test(self, name):
        failures = tasks()["chief-0"].value
        self.assertNotIn(name, list(failures), failures.get(name))

    def test_every_task_ends_well_with_the_chief(self):
        statuses = {name: task.status for name, task in tasks().items()}
        self.assertEqual(statuses, dict.fromkeys(["chief-0", "worker-0", "worker-1", "ps-0", "ps-1"], 0))


if __name__ == "__main__":
    absltest.main()
