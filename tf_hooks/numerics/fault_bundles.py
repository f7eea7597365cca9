"""Fault bundles: a report, and the batch, weights and random state that reproduce it."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import posixpath
import uuid
from collections.abc import Iterator
from typing import Any

import numpy as np
import tensorflow as tf

from tf_hooks.common import codec, log
from tf_hooks.common.format_versions import check_version
from tf_hooks.core.api.faults import Spike
from tf_hooks.core.api.state import MismatchError, RunState, Snapshot
from tf_hooks.core.api.values import Foreign
from tf_hooks.dumps import budget, dump_format
from tf_hooks.frontends.make_replayer import make_replayer
from tf_hooks.numerics import diagnosis, remedies
from tf_hooks.numerics.evidence import Evidence, Scene
from tf_hooks.numerics.fault_report import FaultReport
from tf_hooks.storage import files
from tf_hooks.storage.commit import Committer

VERSION = 2
REPORT, TENSORS = "report.json", "tensors" + dump_format.SUFFIX
_MAX_REPORT_BYTES = 256 * 2**20


def evidence_from(state: RunState, snapshot: Snapshot, names: dict[str, str], scene: Scene) -> Evidence:
    """Pairs each share of the batch with its replica's values. `names` gives their names in the snapshot."""
    entries = state.entries
    own = {
        name: snapshot.values[saved]
        for name, saved in names.items()
        if entries[name].per_replica and entries[name].copies
    }
    values = [{name: [copies[replica % len(copies)]] for name, copies in own.items()} for replica in scene.replicas]
    return Evidence(scene, values)


def write(allowance: budget.Budget, folder: str, report: FaultReport, snapshot: Snapshot, scene: Scene) -> None:
    """Writes a bundle within the budget, or failing that the report alone, and sets `report.bundle`."""
    name = f"fault-{report.step:09d}-{uuid.uuid4().hex[:6]}"
    arrays: list[np.ndarray] = []
    replay = codec.split({"scene": scene._asdict(), "values": snapshot.values, "kinds": snapshot.kinds}, arrays)
    tensors = [dump_format.Tensor(str(index), "", "DebugIdentity", array) for index, array in enumerate(arrays)]
    for kept, how in ((tensors, replay), ([], None)):
        text = json.dumps({"version": VERSION, **report.to_json(), "replay": how}).encode()
        try:
            with allowance.held():
                _commit(allowance, folder, name, dump_format.DumpRecord(report.step, kept), text)
        except budget.DumpLimitError as error:
            if kept:
                log.warn(f"A fault's batch and weights were not kept. {error}")
            continue
        report.bundle = files.join(folder, name)
        return


def _commit(allowance: budget.Budget, folder: str, name: str, record: dump_format.DumpRecord, report: bytes) -> None:
    group = [f"{name}/{TENSORS}", f"{name}/{REPORT}"]

    def write_both(staging: str) -> None:
        os.mkdir(os.path.join(staging, name))
        record.append_to(os.path.join(staging, group[0]))
        files.write(os.path.join(staging, group[1]), report)

    with contextlib.closing(Committer(folder)) as committer:
        committer.recover(files.names_in(folder))
        path, undo = files.join(folder, group[0]), functools.partial(committer.drop, [group])
        with (
            allowance.admitting(record, path, undo, extra=len(report) + 8192),
            committer.staged(f"write {files.join(folder, name)}", write_both) as staging,
        ):
            committer.commit(staging, group)


def load(path: str) -> tuple[FaultReport, Any]:
    """Returns a bundle's report, and the index of its tensors. `path` is its folder or its report file."""
    path = os.path.dirname(path) if os.path.basename(path) == REPORT else path
    try:
        fields = json.loads(files.read(os.path.join(path, REPORT), _MAX_REPORT_BYTES))
        check_version(fields.pop("version"), VERSION, path)
        replay = fields.pop("replay")
        return FaultReport.from_json({**fields, "bundle": path}), replay
    except (FileNotFoundError, ValueError, KeyError, TypeError, AttributeError, RecursionError) as error:
        raise ValueError(
            f"{path} is no fault bundle, or a damaged one. Give a fault-* folder from a report_dir."
        ) from error


def folders_under(root: str) -> Iterator[str]:
    paths = files.sizes_under(root)
    for folder, name in map(posixpath.split, paths):
        if name == REPORT and posixpath.join(folder, TENSORS) in paths:
            yield files.join(root, folder) if folder else root


def replay(path: str, model: Foreign) -> FaultReport:
    """Loads a bundle's weights into `model`, and diagnoses its batch afresh."""
    recorded, tree = load(path)
    path = recorded.bundle or "."
    if tree is None:
        raise ValueError(f"{path} holds only a report, since its tensors did not fit the budget. Raise max_bytes.")
    try:
        saved = codec.join(tree, [stored.read() for stored in dump_format.scan(os.path.join(path, TENSORS))])
    except (IndexError, FileNotFoundError) as error:
        raise ValueError(f"The tensors in {path} are missing or cut short.") from error
    scene = Scene(**saved["scene"])
    scene = scene._replace(spikes=tuple(Spike(*spike) for spike in scene.spikes))
    largest = max(scene.shares, key=lambda share: np.size(tf.nest.flatten(share)[0]))
    replayer = make_replayer(model, largest)
    snapshot = Snapshot(recorded.step, saved["values"], saved["kinds"], {})
    try:
        names = replayer.restore(snapshot)
    except MismatchError as error:
        raise ValueError(f"{path} is a fault of another model:\n{error}") from None
    report = diagnosis.diagnose(replayer, evidence_from(replayer.state, snapshot, names, scene))
    report.recent_losses, report.recent_gradient_norms = recorded.recent_losses, recorded.recent_gradient_norms
    report.remedy, report.bundle = remedies.remedy(report), path
    return report
