"""Turns glances at a run into status records, which carry on from those of the job's earlier runs."""

from __future__ import annotations

import collections
import math
import re
import time
from typing import Any, NamedTuple

from tf_hooks.common import exit_status
from tf_hooks.common.formatting import duration
from tf_hooks.core.api.faults import Fault
from tf_hooks.core.api.monitor import Glance, Monitor, StallError
from tf_hooks.core.api.news import News
from tf_hooks.status import job_requests, status_writer, time_account
from tf_hooks.status.status_format import ENDINGS, StatusRecord
from tf_hooks.status.status_writer import StatusFile

_RUNS_KEPT, _GLANCES_KEPT, _NUMBERS_KEPT = 20, 7, 20
# A run has stalled after so many writes and so many of its usual steps with no progress, and no sooner than this.
_STALL_WRITES, _STALL_STEPS, _SHORTEST_STALL_SECS = 6, 10, 3.0
# The same while it starts, traces or saves.
_SLOW_STALL_SECS = 1800.0
_OWN_TIME = ("input", "hooks", "saves", "evaluation")
_SHOWN_ELSEWHERE = re.compile(r"(epoch/)?loss|val_.*|eval(_.*)?/.*|.*/sec|input_wait_share")


class _Sample(NamedTuple):
    steps_run: int
    #: Those since the start-up, and the part of them in which others would have waited.
    secs: float
    own_secs: float


class StatusHistory:
    """`note_start` and `note_fault` are for the training thread, and `record` for the one that writes."""

    def __init__(self, monitor: Monitor, file: StatusFile) -> None:
        self._monitor, self._file = monitor, file
        self._earlier: StatusRecord | None = None
        self._has_taken_over = False
        #: The step that the run starts from, once it has been restored.
        self._first_step: int | None = None
        self._faults = 0
        self._request: dict[str, Any] | None = None
        self.is_asked_to_stop = False
        self._last_fault: dict[str, Any] | None = None
        self._samples = collections.deque([_Sample(0, 0.0, 0.0)], maxlen=_GLANCES_KEPT)

    def note_start(self, step: int) -> None:
        self._first_step = step

    def note_fault(self, fault: Fault) -> None:
        self._faults += 1
        symptoms = list(fault.symptoms) or ["NaN" if fault.record is None else "bad record"]
        self._last_fault = {"step": fault.step, "time": time.time(), "symptoms": symptoms}

    def _take_a_request(self) -> None:
        request, news = job_requests.read(self._file.directory), self._monitor.news
        if request is None or request.run != self._file.started or (self._request or {}).get("id") == request.id:
            return
        if self._first_step is None:
            return  # It is not known yet whether the run has a saver.
        refusal = ""
        if request.kind == "stop":
            self.is_asked_to_stop = True
        elif request.kind == "save" and news.wants_a_save is not None:
            news.wants_a_save = True
        else:
            refusal = "it has no CheckpointSaverHook" if request.kind == "save" else "it knows no such request"
        self._request = {"id": request.id, "time": time.time(), "refusal": refusal}

    def record(self) -> StatusRecord:
        if self._monitor.config.is_chief:
            self._take_a_request()
        glance = self._monitor.glance()
        if self._has_stalled(glance):
            reason = f"{glance.holdup}, with no progress for {duration(glance.holdup.idle_secs)}."
            return self._record(glance, "stalled", reason, is_stuck=True)
        return self._record(glance, "running", "")

    def last_record(self, error: BaseException | None) -> StatusRecord:
        glance = self._monitor.glance()
        if error is not None:
            record = self._record(glance, *status_writer.ending_of(error), is_stuck=isinstance(error, StallError))
            if self._monitor.news.will_fail_again and exit_status.FUTILE not in record.reason:
                record.reason = record.runs[-1]["reason"] = f"{record.reason} {exit_status.FUTILE}."
        else:
            record = self._record(glance, "finished", self._monitor.news.stop or "It has been through its data.")
        if not isinstance(error, StallError):
            record.place = ""
        record.seconds_left = None
        return record

    def _has_stalled(self, glance: Glance) -> bool:
        # A watchdog's stall shows here first.
        limits = self._monitor.stall_limits
        if glance.holdup.may_take_long:
            return glance.holdup.idle_secs > min([_SLOW_STALL_SECS, *(one.start_timeout_secs / 2 for one in limits)])
        working_secs = glance.seconds["steps"] + glance.seconds["input"] - glance.here.idle_secs
        step_secs = working_secs / max(1, glance.steps_run)
        limit = max(_STALL_WRITES * self._file.every_secs, _STALL_STEPS * step_secs, _SHORTEST_STALL_SECS)
        return glance.holdup.idle_secs > min([limit, *(one.timeout_secs / 2 for one in limits)])

    def _record(self, glance: Glance, state: str, reason: str, *, is_stuck: bool = False) -> StatusRecord:
        news, earlier = self._monitor.news, self._earlier_runs()
        record = self._file.record(state=state, reason=reason, place=glance.here.place)
        record.stalled_task = glance.holdup.task if is_stuck else ""
        record.step = earlier.step if self._first_step is None else glance.here.step
        record.workers = [worker._asdict() for worker in glance.workers]
        record.losses = _first_few(glance.losses) or earlier.losses
        record.metrics, record.request = _first_few(_of_training(news.scalars or {})) or earlier.metrics, self._request
        record.checkpoint = earlier.checkpoint if news.checkpoint is None else dict(news.checkpoint)
        record.evaluation = earlier.evaluation if news.evaluation is None else dict(news.evaluation)
        if record.evaluation is not None:
            record.evaluation = {**record.evaluation, "metrics": _first_few(record.evaluation["metrics"])}
        record.faults, record.last_fault = earlier.faults + self._faults, self._last_fault or earlier.last_fault
        record.highest_step = max(earlier.highest_step, record.step)
        record.restarts = earlier.restarts + bool(earlier.runs and (earlier.state != "finished" or news.resumed))
        record.seconds = time_account.added(earlier.seconds, self._seconds(glance, earlier, is_stuck))
        record.runs = [*_closed(earlier.runs), self._this_run(record)][-_RUNS_KEPT:]
        self._add_pace(record, glance, news)
        return record

    def _earlier_runs(self) -> StatusRecord:
        """Returns the last record of this job; an empty one if this run is its first."""
        if not self._has_taken_over:
            self._earlier, self._has_taken_over = self._file.take_over(), True
        earlier = self._earlier
        is_a_new_job = self._first_step == 0 and not self._monitor.news.resumed
        if earlier is None or (earlier.state == "finished" and is_a_new_job):
            return self._file.record(state="finished")
        return earlier

    def _seconds(self, glance: Glance, earlier: StatusRecord, is_stuck: bool) -> dict[str, float]:
        seconds: dict[str, float] = dict(glance.seconds)
        seconds["down"] = 0.0 if earlier.state == "finished" else max(0.0, self._file.started - earlier.time)
        if is_stuck and glance.here.kind == "step":
            stuck_secs = min(glance.here.idle_secs, seconds["steps"])
            seconds["steps"] -= stuck_secs
            seconds["down"] += stuck_secs
        new_steps = glance.here.step - max(earlier.highest_step, self._first_step or 0)
        return time_account.with_repeats_apart(seconds, glance.steps_run, new_steps)

    def _this_run(self, record: StatusRecord) -> dict[str, Any]:
        return {
            "started": record.started,
            "ended": record.time,
            "first_step": self._first_step,
            "step": record.step,
            "state": record.state,
            "reason": record.reason,
        }

    def _add_pace(self, record: StatusRecord, glance: Glance, news: News) -> None:
        own_secs = sum(secs for part, secs in glance.seconds.items() if part in _OWN_TIME)
        now = _Sample(glance.steps_run, sum(glance.seconds.values()) - glance.seconds["start-up"], own_secs)
        then = self._samples[0]
        # The window moves on only with the steps, so a slow step still has a rate.
        if now.steps_run > self._samples[-1].steps_run:
            self._samples.append(now)
        if now.secs > then.secs:
            record.own_share = round((now.own_secs - then.own_secs) / (now.secs - then.secs), 4)
            if now.steps_run > max(1, then.steps_run):
                # The first step is part of the start-up.
                record.steps_per_sec = (now.steps_run - max(1, then.steps_run)) / (now.secs - then.secs)
        limits = [limit for limit in (glance.last_step, news.last_step) if limit is not None]
        record.last_step = min(limits, default=None)
        estimates = []
        if record.last_step is not None and record.steps_per_sec:
            estimates.append((record.last_step - record.step) / record.steps_per_sec)
        if news.last_time is not None and math.isfinite(news.last_time):
            estimates.append(news.last_time - time.monotonic())
        if estimates:
            record.seconds_left = max(0.0, min(estimates))


def _closed(runs: list[dict[str, Any]]) -> list[dict[str, Any]]:
    """A run that was still going when it last wrote has since vanished."""
    return [run if run["state"] in ENDINGS else {**run, "state": "gone"} for run in runs]


def _of_training(scalars: dict[str, float]) -> dict[str, float]:
    """The losses, the pace and the evaluations have fields of their own."""
    return {name: value for name, value in scalars.items() if not _SHOWN_ELSEWHERE.fullmatch(name)}


def _first_few(numbers: dict[str, float]) -> dict[str, float]:
    return dict(list(numbers.items())[:_NUMBERS_KEPT])
