"""`tf-hooks report`: gathers what a run left in a folder. A part that cannot be read costs only a warning."""

from __future__ import annotations

import argparse
import collections
import os
import re

from tf_hooks.checkpoints import listing
from tf_hooks.checkpoints.catalog import list_checkpoints
from tf_hooks.cli import output, report_page
from tf_hooks.common import log
from tf_hooks.health.pill_hook import read_pills
from tf_hooks.numerics import fault_bundles, journal, remedies
from tf_hooks.numerics.fault_report import FaultReport
from tf_hooks.status.status_reader import read_status
from tf_hooks.storage import event_files, files, urls

_RATES = {"global_step/sec": "Steps per second", "examples/sec": "Examples per second"}
_TITLES = {**_RATES, "loss": "Loss", "epoch/loss": "Mean loss of each epoch", "learning_rate": "Learning rate"}
# Keras' TensorBoard callback numbers the first kind by epoch, and the status has the time spent on the input.
_NOT_DRAWN = re.compile(r"epoch_|input_wait_share$")


def _add_faults(run: report_page.JobRecord, root: str) -> None:
    """Adds each fault once, though every worker of a cluster reports it."""
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    found: dict[tuple[str, int], FaultReport] = {}
    for folder in fault_bundles.folders_under(root):
        try:
            report = fault_bundles.load(folder)[0]
            # The advice is today's, also for an older bundle.
            report.remedy = remedies.remedy(report)
        except (ValueError, KeyError, TypeError):
            log.event(f"{folder} is a damaged bundle, and is marked so on the page.")
            run.damaged_bundles.append(folder)
            continue
        what = repr((report.step, report.phase, report.layer, report.rows, report.action))
        task = os.path.dirname(folder), what
        seen[task] += 1
        found.setdefault((what, seen[task]), report)
    run.faults = sorted(found.values(), key=lambda report: report.step)


def _add_history(run: report_page.JobRecord, path: str) -> None:
    history = journal.read(path)
    if history.damaged_lines:
        log.event(f"Passing over {history.damaged_lines} damaged lines of {path}.")
    run.marks = history.faults
    if history.steps:
        run.training["Loss"] = [(record.step, record.loss) for record in history.steps]
        run.training["Gradient norm"] = [(record.step, record.gradient_norm) for record in history.steps]


def _add_events(run: report_page.JobRecord, root: str, folder: str) -> None:
    for step, name, pill in read_pills(folder):
        earlier = run.health.setdefault(name, {}).get(step)
        # A step that was tried twice is shown by its bad try.
        run.health[name][step] = pill if earlier is None or earlier.is_finite else earlier
    summaries, results = event_files.read_curves(folder)
    for name, curve in sorted(summaries.items(), key=lambda item: item[0] in _RATES):
        if name.startswith("val_"):
            run.evaluations.setdefault(name, sorted(curve.items()))
        elif not _NOT_DRAWN.match(name):
            run.training.setdefault(_TITLES.get(name, name), sorted(curve.items()))
    where = "" if folder == root.rstrip("/") else f"{os.path.relpath(folder, root)}: "
    for name, curve in results.items():
        run.evaluations[where + name] = sorted(curve.items())


def _add_status(run: report_page.JobRecord, root: str) -> None:
    try:
        run.status = read_status(root)
    except FileNotFoundError:
        pass
    except ValueError as error:
        log.event(str(error))


def _gather(root: str) -> report_page.JobRecord:
    run = report_page.JobRecord(os.path.basename(urls.canonical(root)), checkpoints=listing.scan(root))
    run.results = {checkpoint.step: checkpoint.metrics for checkpoint in list_checkpoints(root)}
    _add_status(run, root)
    _add_faults(run, root)
    paths = sorted(os.path.split(files.join(root, path)) for path in files.sizes_under(root))
    histories = [files.join(folder, name) for folder, name in paths if name == journal.NAME]
    if histories:
        _add_history(run, histories[0])
    for folder in output.progress(sorted({folder for folder, name in paths if "tfevents" in name}), "folder"):
        _add_events(run, root, folder)
    run.marks = run.marks or [(report.step, report.action or "raise") for report in run.faults]
    return run


def run(arguments: argparse.Namespace) -> int:
    root, target = urls.checked("DIR", arguments.directory), urls.checked("--output", arguments.output)
    if not files.is_folder(root):
        raise ValueError(f"There is no folder {root}. Give a job's model_dir, or the report_dir of a NumericsGuard.")
    if files.is_folder(target) or (files.is_local(target) and not os.path.isdir(os.path.dirname(target) or ".")):
        raise ValueError(f"Cannot write {target}. Give -o a file in a folder that exists.")
    found = _gather(root)
    if found.is_empty:
        raise ValueError(f"{root} holds no run. Train there with standard_hooks, or NumericsGuard(report_dir=...).")
    files.write_atomically(target, report_page.render(found).encode(errors="backslashreplace"))
    if arguments.json:
        output.print_json({"page": target, "faults": [report.to_json() for report in found.faults]})
    else:
        print(f"Wrote {target}: {report_page.headline(found)}")
    return 0
