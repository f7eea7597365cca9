"""Evaluations, each with a digest of the data that it was on."""

from __future__ import annotations

from typing import NamedTuple, Protocol

from tf_hooks.cluster.run_config import RunConfig
from tf_hooks.core.api.hook_base import HookBase
from tf_hooks.core.api.session import BatchFunction, Data, Results, ResultsOnData, made
from tf_hooks.core.data import digests
from tf_hooks.core.data.data_identity import DataIdentity, identify
from tf_hooks.core.state.training_state import TrainingState
from tf_hooks.core.supervision.signals import Signals

_MOST_KNOWN = 8


class Evaluation(NamedTuple):
    """An evaluation to be done on this worker alone."""

    state: TrainingState
    data: Data
    steps: int | None
    hooks: list[HookBase]
    config: RunConfig
    global_step: int
    signals: Signals
    eval_fn: BatchFunction | None = None


class Evaluator(Protocol):
    """A front end's way to evaluate. It returns None if a signal cuts that short."""

    def __call__(self, evaluation: Evaluation) -> Results | None: ...


class IdentifyingEvaluator:
    """Looks at each piece of data once. A function that names files may name others each time, and so is asked anew.

    One that makes arrays is not, since it may draw another sample of the same data each time.
    """

    def __init__(self, evaluator: Evaluator) -> None:
        self._evaluator = evaluator
        self._known: dict[int, tuple[Data, DataIdentity]] = {}

    def __call__(self, evaluation: Evaluation) -> ResultsOnData | None:
        given = evaluation.data
        if len(self._known) > _MOST_KNOWN:
            self._known.clear()

        def make() -> Data:
            data, known = made(given), self._known.get(id(given))
            if known is None or (data is not given and known[1].files):
                self._known[id(given)] = given, identify(data)
            return data

        results = self._evaluator(evaluation._replace(data=make))
        if results is None:
            return None
        return ResultsOnData(results, digests.of_text(self._known[id(given)][1].digest, evaluation.steps))
