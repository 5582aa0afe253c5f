"""Clocks and output lines that all benchmarks share."""

import os
import subprocess
import sys
import time
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path

PUBLIC_DATA = Path(__file__).parents[2] / "shared" / "data"
CELLCHOIR = Path(sys.executable).with_name("cellchoir")


def time_call(work, *, repeats=1):
    """Return the best wall time of `work()` in seconds, and its last result."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        result = work()
        times.append(time.perf_counter() - start)
    return min(times), result


def time_process(*command, env=None):
    """Return the wall time in seconds and the peak memory in GB of a whole process."""
    # A child's peak memory starts from its parent's, so a fresh process starts it.
    with ProcessPoolExecutor(1) as fresh:
        return fresh.submit(_timed_child, command, os.environ | (env or {})).result()


def time_best_process(command, repeats, *, env=None):
    """Return the best time and its peak memory. The first run also fills the file and compiler caches."""
    return min(time_process(*command, env=env) for _ in range(repeats))


def _timed_child(command, env):
    start = time.perf_counter()
    with subprocess.Popen([str(word) for word in command], stdout=subprocess.DEVNULL, env=env) as process:
        _, status, usage = os.wait4(process.pid, 0)
    if status:
        raise subprocess.CalledProcessError(status, command)
    return time.perf_counter() - start, usage.ru_maxrss / 1e6


def format_verdict(met):
    return "met" if met else "MISSED"


def print_ratio(work, *, ours, peer, peer_name, target, detail=""):
    """Print one line: our seconds, the peer's, their ratio and whether it reaches the target."""
    ratio = peer / ours
    print(
        f"{work}: {ours:.3g} s, {peer_name} {peer:.3g} s, {ratio:.1f}x"
        f" (target {target}x: {format_verdict(ratio >= target)}) {detail}",
        flush=True,
    )
