"""Fault bundles: a report, and the batch, weights and random state that reproduce it."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import json
import os
import posixpath
import re
import uuid
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import tensorflow as tf

from tf_hooks.checkpoints import fingerprints, frozen_weights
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

VERSION = 3
REPORT, TENSORS = "report.json", "tensors" + dump_format.SUFFIX
_MAX_REPORT_BYTES = 256 * 2**20
#: The link in a bundle to the file of frozen weights that bundles share. The budget counts that file alone.
_FROZEN_LINK = "frozen"
_FROZEN_FILE = re.compile("frozen-[0-9a-f]{16}" + re.escape(dump_format.SUFFIX))
_LEAST_FROZEN_BYTES = 2**19


class Replay(NamedTuple):
    """What a batch was replayed on."""

    snapshot: Snapshot
    scene: Scene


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


def write(allowance: budget.Budget, folder: str, report: FaultReport, replay: Replay | None) -> None:
    """Writes a bundle within the budget, or failing that the report alone, and sets `report.bundle`."""
    name = f"fault-{report.step:09d}-{uuid.uuid4().hex[:6]}"
    for kept in (replay, None) if replay and not replay.snapshot.has_split_tables else (None,):
        try:
            _write(allowance, folder, name, report, kept)
        except budget.DumpLimitError as error:
            if kept:
                log.warn(f"A fault's batch and weights were not kept. {error}")
            continue
        report.bundle = files.join(folder, name)
        return


def _write(allowance: budget.Budget, folder: str, name: str, report: FaultReport, replay: Replay | None) -> None:
    arrays: list[np.ndarray] = []
    tree, frozen_file = None, None
    if replay is not None:
        snapshot = replay.snapshot
        frozen_file = _write_frozen(allowance, folder, snapshot)
        own = {name: parts for name, parts in snapshot.values.items() if not frozen_file or name not in snapshot.frozen}
        tree = codec.split({"scene": replay.scene._asdict(), "values": own, "kinds": snapshot.kinds}, arrays)
    text = json.dumps({"version": VERSION, **report.to_json(), "replay": tree, "frozen": frozen_file}).encode()
    tensors = [dump_format.Tensor(str(index), "", "DebugIdentity", array) for index, array in enumerate(arrays)]
    _commit(
        allowance, folder, dump_format.DumpRecord(report.step, tensors), f"{name}/{TENSORS}", {f"{name}/{REPORT}": text}
    )
    if frozen_file is not None and files.abilities(folder).link:
        with contextlib.suppress(OSError):
            os.link(os.path.join(folder, frozen_file), os.path.join(folder, name, _FROZEN_LINK))


def _write_frozen(allowance: budget.Budget, folder: str, snapshot: Snapshot) -> str | None:
    """Returns the name of the file that holds the frozen weights; None if they are too few for one."""
    frozen = [(name, value) for name in sorted(snapshot.frozen) for value in snapshot.values[name]]
    if sum(frozen_weights.bytes_of(value) for _, value in frozen) < _LEAST_FROZEN_BYTES:
        return None
    content = repr([[name for name, _ in frozen], fingerprints.of_each([value for _, value in frozen])])
    file_name = f"frozen-{hashlib.sha256(content.encode()).hexdigest()[:16]}{dump_format.SUFFIX}"
    if not files.exists(files.join(folder, file_name)):
        tensors = [dump_format.Tensor(name, "", "DebugIdentity", np.asarray(value)) for name, value in frozen]
        _commit(allowance, folder, dump_format.DumpRecord(snapshot.step, tensors), file_name, {})
    return file_name


def _commit(
    allowance: budget.Budget, folder: str, record: dump_format.DumpRecord, name: str, others: dict[str, bytes]
) -> None:
    """Writes the `record` under `name`, and `others` with it."""
    group = [name, *others]

    def write_all(staging: str) -> None:
        os.makedirs(os.path.dirname(os.path.join(staging, group[0])), exist_ok=True)
        record.append_to(os.path.join(staging, group[0]))
        for other, content in others.items():
            files.write(os.path.join(staging, other), content)

    extra = sum(map(len, others.values())) + 8192
    with allowance.held(), contextlib.closing(Committer(folder)) as committer:
        committer.recover(files.names_in(folder))
        path, undo = files.join(folder, group[0]), functools.partial(committer.drop, [group])
        with (
            allowance.admitting(record, path, undo, extra=extra),
            committer.staged(f"write {path}", write_all) as staging,
        ):
            committer.commit(staging, group)


def load(path: str) -> tuple[FaultReport, Any, str | None]:
    """Returns a bundle's report, the index of its tensors, and the name of its file of frozen weights.

    Args:
        path: Its folder or its report file.
    """
    path = os.path.dirname(path) if os.path.basename(path) == REPORT else path
    try:
        fields = json.loads(files.read(os.path.join(path, REPORT), _MAX_REPORT_BYTES))
        check_version(fields.pop("version"), VERSION, path)
        replay, frozen_file = fields.pop("replay"), fields.pop("frozen", None)
        if frozen_file is not None and not _FROZEN_FILE.fullmatch(frozen_file):
            raise ValueError(frozen_file)
        return FaultReport.from_json({**fields, "bundle": path}), replay, frozen_file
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
    recorded, tree, frozen_file = load(path)
    path = recorded.bundle or "."
    if recorded.record is not None:
        raise ValueError(f"{path} is of an error in the input, which made no batch to replay: {recorded.detail}.")
    if tree is None:
        raise ValueError(
            f"{path} holds only a report, since its tensors did not fit the budget, or a table was split over "
            "parameter servers. Raise max_bytes."
        )
    try:
        saved = codec.join(tree, [stored.read() for stored in dump_format.scan(os.path.join(path, TENSORS))])
    except (IndexError, FileNotFoundError) as error:
        raise ValueError(f"The tensors in {path} are missing or cut short.") from error
    if frozen_file is not None:
        everything = {**saved["values"], **_read_frozen(path, frozen_file)}
        # Their order is that of the model's layers.
        saved["values"] = {name: everything[name] for name in saved["kinds"] if name in everything}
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
    report.epoch, report.batch = recorded.epoch, recorded.batch
    report.source_rows = recorded.source_rows if report.rows == recorded.rows else []
    report.remedy, report.bundle = remedies.remedy(report), path
    return report


def _read_frozen(path: str, file_name: str) -> dict[str, list[np.ndarray]]:
    places = [files.join(path, _FROZEN_LINK), files.join(os.path.dirname(path.rstrip("/")), file_name)]
    place = next(filter(files.exists, places), None)
    found: dict[str, list[np.ndarray]] = {}
    for stored in () if place is None else dump_format.scan(place):
        found.setdefault(stored.name, []).append(stored.read())
    if not found:
        raise ValueError(f"The frozen weights of {path} are missing or cut short. Put {file_name} beside that folder.")
    return found
