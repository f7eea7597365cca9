"""The program of each task of `run_cluster`."""

from __future__ import annotations

import importlib
import json
import os
import runpy
import sys
import traceback


def main(folder: str) -> int:
    with open(os.path.join(folder, "job.json")) as file:
        job = json.load(file)
    sys.path[:] = job["path"]
    from tf_hooks.common import codec

    try:
        if job["module"] == "__main__":
            names = runpy.run_path(job["file"], run_name="__task__")
        else:
            names = vars(importlib.import_module(job["module"]))
        outcome, status = codec.dumps({"value": names[job["function"]](*codec.loads(job["args"]))}), 0
    except Exception:
        outcome, status = codec.dumps({"traceback": traceback.format_exc()}), 1
    task = json.loads(os.environ["TF_CONFIG"])["task"]
    path = os.path.join(folder, f"{task['type']}-{task['index']}")
    with open(path, "w") as file:
        file.write(outcome)
    os.rename(path, path + ".json")
    return status


if __name__ == "__main__":
    sys.exit(main(sys.argv[1]))
