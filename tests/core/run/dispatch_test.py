"""The stop state, dispatch and agreement, each by itself and without a model."""

import concurrent.futures
import itertools
import signal
import threading
import types

from absl.testing import absltest

import tf_hooks
from tests import helpers
from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.core.run.dispatch import HookSet
from tf_hooks.core.run.stop_state import StopRequest, StopState
from tf_hooks.core.supervision.signals import Signals
from tf_hooks.core.workers.rounds import Rounds


class StoppingTest(helpers.TestCase):
    def setUp(self):
        super().setUp()
        self.stopping = StopState(Signals())

    def test_the_first_reason_stands_and_halts_only_after_a_round(self):
        for reason in ("first", "second"):
            self.stopping.ask(tf_hooks.StopReason(self, 3, reason))
        self.assertEqual((self.stopping.reason.reason, self.stopping.halted), ("first", False))
        self.stopping.agree([self.stopping.stop_request()], may_halt=False)
        self.assertFalse(self.stopping.halted)
        self.stopping.agree([StopRequest(None, None), self.stopping.stop_request()])
        self.assertEqual((self.stopping.halted, self.stopping.reason.hook), (True, self))

    def test_another_workers_stop_or_signal(self):
        self.stopping.agree([self.stopping.stop_request(), StopRequest(None, signal.SIGTERM)])
        found = self.stopping.halted, self.stopping.interrupted, self.stopping.agreed_signal, self.stopping.reason
        self.assertEqual(found, (True, True, signal.SIGTERM, None))
        self.stopping.agree([StopRequest((7, "enough"), None)])
        self.assertEqual(str(self.stopping.reason), "Stopped at step 7 by another worker: enough")

    def test_a_stop_that_is_put_off_gets_the_step_that_ended(self):
        self.stopping.ask(tf_hooks.StopReason(self, 3, "soon"))
        for _ in range(2):  # A step of two batches.
            self.stopping.put_off_until_step_ends()
            self.stopping.agree([self.stopping.stop_request()])
            self.assertEqual((self.stopping.halted, self.stopping.reason), (False, None))
        self.stopping.step_ended(4)
        self.assertEqual(self.stopping.reason, tf_hooks.StopReason(self, 4, "soon"))

    def test_it_is_too_late_once_the_run_is_over(self):
        self.stopping.close()
        self.assertRaisesRegex(RuntimeError, "too late", self.stopping.ask, tf_hooks.StopReason(self, 3, None))


class Scripted(HookBase):
    """Answers `next_step` from a list, and notes its calls."""

    def __init__(self, name, calls, answers=(), run_order=0):
        self.name, self.calls, self.answers, self.run_order = name, calls, iter(answers), run_order

    def next_step(self, step):
        return next(self.answers, None)

    def before_run(self, run_context):
        self.calls.append(f"before {self.name}")
        return tf_hooks.SessionRunArgs(self.name)

    def after_run(self, run_context, run_values):
        self.calls.append(f"after {run_values.results}")

    def on_error(self, error):
        self.calls.append(f"error {self.name}")
        raise KeyError(self.name)

    def get_state(self):
        return {"name": self.name}


class DispatchTest(helpers.TestCase):
    def test_a_deadline_can_come_forward_but_not_be_put_off(self):
        hooks = HookSet([Scripted("a", [], [9, 12, None, 5, 0])], None, 1)
        self.assertEqual([hooks.deadline(2) for _ in range(5)], [9, 9, 9, 5, 3])

    def test_due_hooks_surround_a_step_once_and_in_their_order(self):
        calls, context = [], types.SimpleNamespace(step=4)
        late, early = Scripted("late", calls, [4], run_order=5), Scripted("early", calls, [4])
        hooks = HookSet([late, Scripted("idle", calls, [8]), early, late], None, 1)
        self.assertEqual(hooks.deadline(3), 4)
        for step_done in (False, True):
            self.assertEqual(hooks.open(context, 4), ["early", "late"])
            hooks.close(context, str.upper, None, step_done=step_done)
        self.assertEqual(calls, ["before early", "before late", "after EARLY", "after LATE"])
        self.assertEqual(hooks.deadline(4), 8)

    def test_each_hook_that_has_begun_hears_of_an_error_once(self):
        calls = []
        hooks = HookSet([Scripted(name, calls) for name in "ab"], None, 1)
        hooks.fail(ValueError())
        hooks.begin()
        with self.logs_about("on_error raised") as lines:
            for _ in range(2):
                hooks.fail(ValueError())
        self.assertEqual((calls, len(lines)), (["error a", "error b"], 2))

    def test_states_go_by_key_and_then_by_the_order_of_the_list(self):
        hooks = HookSet([Scripted("a", [], run_order=1), Scripted("b", [])], None, 1)
        self.assertEqual(hooks.get_state(), {"Scripted": {"name": "a"}, "Scripted_1": {"name": "b"}})

    def test_any_proxy_that_forwards_calls_will_do(self):
        class Proxy:
            def __getattr__(self, name):
                return lambda *arguments: getattr(hook, name)(*arguments)

        hook = HookBase()
        hook.training_only = True
        hooks = HookSet([Proxy()], "the model", 1)
        self.assertEqual((hooks.deadline(6), hook.model), (7, "the model"))
        self.assertRaisesRegex(ValueError, "only works in training", hooks.refuse_training_only, "predict")


class Mailbox:
    """One worker's view of a dict that threads share."""

    def __init__(self, rank, size, shared):
        self.rank, self.size, self._shared, self._rounds = rank, size, shared, itertools.count()
        self.names = [f"worker {other}" for other in range(size)]

    def next_round(self):
        return next(self._rounds)

    def put(self, key, value):
        with self._shared.changed:
            self._shared.traffic.append(len(value))
            self._shared.texts[key] = value
            self._shared.changed.notify_all()

    def get(self, key, timeout_secs):
        with self._shared.changed:
            self._shared.changed.wait_for(lambda: key in self._shared.texts, min(timeout_secs, 0.5))
            if key in self._shared.texts:
                self._shared.traffic.append(len(self._shared.texts[key]))
            return self._shared.texts.get(key)

    def delete(self, key):
        with self._shared.changed:
            for under in [one for one in self._shared.texts if f"{one}/".startswith(f"{key}/")]:
                del self._shared.texts[under]

    def is_gone(self, rank):
        return rank in self._shared.gone


class AgreementTest(helpers.TestCase):
    def on_three_workers(self, work):
        return self.on_workers(3, work)

    def on_workers(self, count, work):
        self.shared = types.SimpleNamespace(texts={}, gone=set(), changed=threading.Condition(), traffic=[])

        def worker(rank):
            try:
                return work(Rounds(Mailbox(rank, count, self.shared), name="fit"))
            except tf_hooks.WorkerError as error:
                return str(error)
            finally:
                self.shared.gone.add(rank)

        with concurrent.futures.ThreadPoolExecutor(count) as pool:
            return list(pool.map(worker, range(count), timeout=60))

    def test_a_round_grows_no_faster_than_the_workers(self):
        traffic = {}
        for count in (16, 256):
            heard = self.on_workers(count, lambda peers: peers.exchange("stop" if peers.rank == 7 else None))
            self.assertEqual(heard, [["stop" if rank == 7 else None for rank in range(count)]] * count)
            traffic[count] = self.shared.traffic
        self.assertLen(traffic[256], 3 * 256 - 2)
        self.assertLess(sum(traffic[256]), 17 * sum(traffic[16]))

    def test_all_hear_all_and_old_messages_go(self):
        found = self.on_three_workers(lambda peers: [peers.exchange(peers.rank + turn) for turn in range(20)][-1])
        self.assertEqual((found, len(self.shared.texts)), ([[19, 20, 21]] * 3, 3))

    def test_workers_that_wait_in_a_round_give_each_service_once(self):
        def work(peers):
            served, answer = [], None
            peers.offer("times", lambda factor: served.append(factor) or factor * peers.rank)
            if peers.rank > 0:
                answer = peers.call("times", 10)
            return answer, peers.anyone(peers.rank == 2), served

        expected = [(None, True, [10]), ([0, 10, 20], True, [10]), ([0, 10, 20], True, [10])]
        self.assertEqual(self.on_three_workers(work), expected)

    def test_an_error_reaches_the_others_and_all_leave_word(self):
        def work(peers):
            error = ZeroDivisionError("planted")
            if peers.rank != 1:
                with self.assertRaisesRegex(tf_hooks.WorkerError, "worker 1 failed with ZeroDivisionError") as raised:
                    peers.exchange()
                error = raised.exception
            peers.announce(error)
            peers.leave_word("topic", peers.rank)
            return peers.last_words("topic")

        self.assertEqual(self.on_three_workers(work), [[0, 1, 2]] * 3)

    def test_workers_at_different_stages_all_raise(self):
        found = self.on_three_workers(lambda peers: peers.exchange(stage="late" if peers.rank == 2 else "early"))
        self.assertLen(set(found), 1)
        self.assertIn("worker 0 is early of fit, and worker 2 is late of fit", found[0])


if __name__ == "__main__":
    absltest.main()
