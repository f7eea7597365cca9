"""One job on handwritten digits meets two bad rows, a kill and a hang, and ends with the bits of a calm run."""

import concurrent.futures
import os
import re
import subprocess
import sys
import tempfile

JOB = os.path.join(os.path.dirname(os.path.abspath(__file__)), "troubled_job.py")
# The job logs more than fits on a screen, such as each save and the stacks of its threads.
SHOWN = re.compile(r"Numeric fault|  (what|bad rows?):|Skipping|Resumed|The run has stalled|Exiting|Accuracy")


def run(folder, *arguments):
    """Runs the job, and returns the lines to show."""
    options = {"stdout": subprocess.PIPE, "stderr": subprocess.STDOUT, "text": True, "timeout": 200}
    done = subprocess.run([sys.executable, JOB, folder, *arguments], check=False, **options)
    if done.returncode == 1:
        sys.exit(done.stdout)
    return [f"   {line}" for line in done.stdout.splitlines() if SHOWN.match(line)]


def main():
    acts = {
        "1. One row has a NaN, and one has -999 for a gap. At step 250 the job gets SIGKILL.": ["--kill-at", "250"],
        "2. It is started again. At step 400 its input hangs.": ["--hang-at", "400"],
        "3. It is started again, and finishes.": [],
    }
    with concurrent.futures.ThreadPoolExecutor(1) as pool:
        calm = pool.submit(run, "calm")
        for title, arguments in acts.items():
            print(title, flush=True)
            print(*run("job", *arguments), sep="\n", flush=True)
    print("4. The same job with no kill and no hang.", calm.result()[-1], "5. tf-hooks status job", sep="\n")
    command = [sys.executable, "-m", "tf_hooks", "status", "job"]
    status = subprocess.run(command, capture_output=True, text=True, check=True, timeout=60).stdout
    print(*(f"   {line}" for line in status.partition("\n\n")[0].splitlines()), sep="\n")


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        main()
