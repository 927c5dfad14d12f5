"""Timing utilities for the benchmark scripts."""

import os
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version

from maskrt.benchmarks.machine import get_hardware


def make_timer(job: Callable[[], object]) -> Callable[[], float]:
    """Return a function that runs `job` and returns its duration in milliseconds."""

    def run_timed() -> float:
        start = time.perf_counter()
        job()
        return 1000 * (time.perf_counter() - start)

    return run_timed


def run_interleaved(
    timers: Mapping[str, Callable[[], float]], rounds: int, runs: int
) -> dict[str, float]:
    """Return each timer's median. Timers are interleaved, so that drift affects all equally."""
    times: dict[str, list[float]] = {name: [] for name in timers}
    for _ in range(rounds):
        for name, timer in timers.items():
            time.sleep(0.05)  # let the previous job's threads stop spinning
            timer()
            times[name] += [timer() for _ in range(runs)]
    return {name: statistics.median(values) for name, values in times.items()}


def time_interleaved(
    jobs: Mapping[str, Callable[[], object]], rounds: int = 8, runs: int = 10
) -> dict[str, float]:
    """Return each job's median duration in milliseconds."""
    return run_interleaved({name: make_timer(job) for name, job in jobs.items()}, rounds, runs)


def run_maskrt(*arguments: object, env: Mapping[str, str] | None = None) -> tuple[float, float]:
    """Run a maskrt command in a subprocess, and return its seconds and peak megabytes."""
    command = [sys.executable, "-m", "maskrt", *map(str, arguments)]
    null_output = subprocess.DEVNULL
    start = time.perf_counter()
    process = subprocess.Popen(command, env=env, stdout=null_output, stderr=null_output)
    _, status, usage = os.wait4(process.pid, 0)
    assert status == 0, f"{command} failed"
    return time.perf_counter() - start, usage.ru_maxrss * 1024 / 1e6


def describe_machine(*packages: str) -> str:
    return "; ".join([get_hardware()["cpu"], *(f"{name} {version(name)}" for name in packages)])
