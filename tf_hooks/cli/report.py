"""`tf-hooks report`: gathers what a run left in a folder."""

from __future__ import annotations

import argparse
import collections
import os

from tf_hooks.cli import output, page
from tf_hooks.common import checks, events, files
from tf_hooks.health.hook import read_pills
from tf_hooks.numerics import bundles, journal
from tf_hooks.numerics.report import FaultReport


def _faults(root: str) -> list[FaultReport]:
    """Returns each fault once, though every worker of a cluster reports it."""
    seen: collections.Counter[tuple[str, str]] = collections.Counter()
    found: dict[tuple[str, int], FaultReport] = {}
    for report in bundles.reports_under(root):
        what = repr((report.step, report.phase, report.layer, report.rows, report.action))
        seen[task := (os.path.dirname(report.bundle or ""), what)] += 1
        found.setdefault((what, seen[task]), report)
    return sorted(found.values(), key=lambda report: report.step)


def _gather(root: str) -> page.Run:
    run = page.Run(os.path.basename(os.path.abspath(root)), faults=_faults(root))
    folders = sorted((folder, names) for folder, _, names in os.walk(root))
    history = next((os.path.join(folder, journal.NAME) for folder, names in folders if journal.NAME in names), None)
    for entry in journal.read(history) if history else ():
        if "action" in entry:
            run.marks.append((entry["step"], entry["action"]))
        else:
            run.losses.append((entry["step"], float(entry["loss"])))
            run.gradient_norms.append((entry["step"], float(entry["gradient_norm"])))
    for folder in output.progress([folder for folder, names in folders if "tfevents" in " ".join(names)], "folder"):
        for step, name, pill in read_pills(folder):
            earlier = run.health.setdefault(name, {}).get(step)
            # A step that was tried twice is shown by its bad try.
            run.health[name][step] = pill if earlier is None or earlier.is_finite else earlier
        if not run.losses:
            run.losses = [
                (step, values["loss"]) for step, values in events.read_scalars(folder).items() if "loss" in values
            ]
    run.marks = run.marks or [(report.step, report.action or "raise") for report in run.faults]
    return run


def run(arguments: argparse.Namespace) -> int:
    root, target = checks.path("DIR", arguments.directory), checks.path("--output", arguments.output)
    if not os.path.isdir(root):
        raise ValueError(f"There is no folder {root}. Give the report_dir of a NumericsGuard, or a folder above it.")
    if os.path.isdir(target) or not os.path.isdir(os.path.dirname(target) or "."):
        raise ValueError(f"Cannot write {target}. Give -o a file in a folder that exists.")
    found = _gather(root)
    if not (found.losses or found.health or found.faults):
        raise ValueError(f"{root} holds no run. Train with NumericsGuard(report_dir=...) or HealthPillHook there.")
    files.write_atomically(target, page.render(found).encode(errors="backslashreplace"))
    if arguments.json:
        output.print_json({"page": target, "faults": [report.to_json() for report in found.faults]})
    else:
        print(f"Wrote {target}: {page.headline(found)}")
    return 0
