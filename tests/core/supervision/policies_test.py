"""The supervisor's rules, at their edges."""

import signal

from absl.testing import absltest, parameterized

from tf_hooks.core.api.activity import Whereabouts
from tf_hooks.core.api.monitor import StallLimits
from tf_hooks.core.supervision import policies
from tf_hooks.core.supervision.policies import ReceivedSignal, Sample
from tf_hooks.core.workers.messages import Alarm


def where(kind, idle_secs, task="chief-0", may_take_long=False):
    return Whereabouts(task, 7, kind, f"the {kind}", idle_secs, may_take_long)


def sample(here, now=0.0, **more):
    return Sample(now, here, more.pop("holdup", here), **more)


class PoliciesTest(parameterized.TestCase):
    @parameterized.parameters(
        (9.9, False, None), (10, False, "(timeout_secs=10)"), (99, True, None), (100, True, "(start_timeout_secs=100)")
    )
    def test_a_stall(self, idle_secs, may_take_long, ending):
        reason = policies.stall(sample(where("input", idle_secs, "", may_take_long)), StallLimits(10, 100, True))
        self.assertEqual(reason and reason.split()[-1].rstrip("."), ending)

    def test_a_wait_for_a_worker_that_gets_further_is_no_stall(self):
        waiting = sample(where("workers", 500), holdup=where("evaluation", 1, "worker-1"))
        self.assertIsNone(policies.stall(waiting, StallLimits(10, 100, True)))
        self.assertStartsWith(policies.reminder(waiting), "Waiting for worker-1, which is in the evaluation")
        self.assertEqual(policies.reminders_due(waiting), 8)

    @parameterized.parameters(
        ("input", 20, False, 20),
        ("input", 1, False, 50),
        ("hooks", 20, False, 50),
        ("hooks", 20, True, 90),
        ("step", 20, False, 90),
        ("save", 20, False, 90),
    )
    def test_when_a_signal_gives_the_run_up(self, kind, idle_secs, is_in_the_handler, expected_secs):
        more = {"signal": ReceivedSignal(signal.SIGTERM, 1000, 100), "is_in_the_users_handler": is_in_the_handler}
        alarms = [policies.missed_signal_deadline(sample(where(kind, idle_secs), 1000 + t, **more)) for t in range(100)]
        first = next(secs for secs, alarm in enumerate(alarms) if alarm)
        self.assertEqual((first, alarms[first].status, alarms[first].within_secs), (expected_secs, 143, 98 - first))

    @parameterized.parameters(
        (None, "step", 9, False),
        (Alarm("failed"), "step", 1, False),
        (Alarm("failed"), "step", 3, True),
        (Alarm("failed"), "hooks", 9, False),
        (Alarm("gone", is_gone=True), "hooks", 0, True),
        (Alarm("stalled", status=75), "step", 9, False),
    )
    def test_collectives_are_aborted_only_for_a_worker_that_will_not_come(self, alarm, kind, secs, expected):
        self.assertIs(policies.should_abort_collectives(sample(where(kind, 60), secs, alarm=alarm)), expected)

    @parameterized.parameters(
        ("workers", 14, False), ("workers", 15, True), ("hooks", 99, False), ("collective", 99, False)
    )
    def test_a_deadlock(self, kind_of_the_other, secs, expected):
        everyone = [where("collective", 99), where(kind_of_the_other, 99, "worker-0")]
        alarm = policies.deadlock(sample(everyone[0], secs, everyone=everyone), since=0)
        self.assertIs(alarm is not None and "worker-0 does not join" in alarm.reason, expected)


if __name__ == "__main__":
    absltest.main()
