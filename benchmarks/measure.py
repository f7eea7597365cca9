"""Interleaved rounds, and their ratios as medians with a spread."""

import pathlib
import re
import statistics
import subprocess
import sys


def spread(values, unit=""):
    """Returns the median, and the lowest and highest."""
    return f"{statistics.median(values):.2f}{unit} ({min(values):.2f} to {max(values):.2f})"


def compare(title, variants, rounds, warm_up=True):
    """Prints each variant's time over the first's in the same round. A variant is a function that returns seconds."""
    names = list(variants)
    times = {name: [] for name in names}
    for index in range(-warm_up, rounds):
        for name in names[::-1] if index % 2 else names:
            seconds = variants[name]()
            times[name] += [seconds] * (index >= 0)
    print(f"\n{title}: {names[0]} takes {spread([1000 * t for t in times[names[0]]], ' ms')}")
    for name in names[1:]:
        ratios = [own / base for own, base in zip(times[name], times[names[0]], strict=True)]
        print(f"  {name:<44}{spread(ratios, 'x')}", flush=True)


def in_new_process(*arguments, python=sys.executable):
    """Runs Python, and returns the numbers on the last line that it prints."""
    done = subprocess.run([python, *map(str, arguments)], capture_output=True, text=True, timeout=900)
    if done.returncode:
        raise RuntimeError(done.stderr[-2000:])
    return [float(word) for word in done.stdout.splitlines()[-1].split()]


def peak_megabytes():
    """Linux only: getrusage would count the parent's peak too."""
    return int(re.search(r"VmHWM:\s+(\d+)", pathlib.Path("/proc/self/status").read_text()).group(1)) * 1024 / 1e6
