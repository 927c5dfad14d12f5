"""The worker process of `compare_baselines.py`. Its virtual environment has no maskrt."""

import json
import sys
import time
from collections.abc import Callable, Mapping
from importlib.metadata import version
from pathlib import Path

Jobs = Mapping[str, Callable[[], object]]


def serve_jobs(make_jobs: Callable[[Path, int], Jobs], *packages: str) -> None:
    """Print the job names, then run each job named on stdin and print its milliseconds."""
    responses = sys.stdout
    sys.stdout = sys.stderr  # keep the peer's own output out of the protocol
    jobs = make_jobs(Path(sys.argv[1]), int(sys.argv[2]))
    handshake = {"jobs": list(jobs), "versions": [f"{name} {version(name)}" for name in packages]}
    print(json.dumps(handshake), file=responses, flush=True)
    for line in sys.stdin:
        job = jobs[line.strip()]
        start = time.perf_counter()
        job()
        print(1000 * (time.perf_counter() - start), file=responses, flush=True)
