"""Measures cold start time and peak memory in a dedicated subprocess.

The subprocess runs this module and times its imports, so slow imports are inside functions.
"""

import io
import json
import os
import re
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

_EXTRA_CALL_COUNT = 3  # enough for memory pools to stop growing


def measure_in_subprocess(
    bundle: Path, device: str, settings: Mapping[str, Any], batch: Sequence[Any]
) -> dict[str, Any]:
    """Run `measure_cold_start` in a new process. The images are repeated to fill a batch."""
    from maskrt.core.errors import MaskrtError
    from maskrt.core.files import get_cache_directory

    arguments = json.dumps([str(bundle.resolve()), device, settings], default=lambda n: n.item())
    process = subprocess.run(
        [sys.executable, "-m", __name__, arguments],
        input=serialize_batch(batch),
        capture_output=True,
        # `python -m` searches the working directory first: it must import this maskrt and no user
        # file.
        cwd=Path(__file__).parents[2],
        env=os.environ | {"MASKRT_CACHE": str(get_cache_directory().resolve())},
    )
    if process.returncode:
        cause = process.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise MaskrtError(
            f"the process that measures a cold start failed ({cause or process.returncode}); "
            "pass --no-cold-start to skip it"
        )
    return json.loads(process.stdout.splitlines()[-1])


def serialize_batch(batch: Sequence[Any]) -> bytes:
    import numpy as np

    np.savez(file := io.BytesIO(), *batch)
    return file.getvalue()


def measure_cold_start(
    bundle: str, device: str, settings: Mapping[str, Any], images: bytes
) -> dict[str, Any]:
    timestamps = [time.perf_counter()]
    import numpy as np

    from maskrt.api import load
    from maskrt.kernels.device import get_cuda_device

    timestamps.append(time.perf_counter())
    get_memory_info = get_cuda_device().xp.cuda.runtime.memGetInfo if device == "cuda" else None
    initial_memory = get_memory_info() if get_memory_info else None
    model = load(bundle, device, **settings)
    timestamps.append(time.perf_counter())
    frames = list(np.load(io.BytesIO(images)).values())
    batch = [frames[index % len(frames)] for index in range(settings["batch_size"])]
    del images
    start = time.perf_counter()
    model(batch)
    first_call_ms = (time.perf_counter() - start) * 1000
    import_ms, load_ms = (np.diff(timestamps) * 1000).tolist()
    for _ in range(_EXTRA_CALL_COUNT):
        model(batch)
    return {
        "cold_start_ms": [import_ms + load_ms + first_call_ms, import_ms, load_ms, first_call_ms],
        "peak_memory_mb": _read_peak_memory_mb(),
        "gpu_memory_mb": (initial_memory[0] - get_memory_info()[0]) / 1e6
        if get_memory_info and initial_memory
        else None,
    }


def _read_peak_memory_mb() -> float | None:
    if sys.platform == "darwin":
        import resource

        return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 1e6
    # On Linux, getrusage would include the parent process's peak.
    status = Path("/proc/self/status")
    peak = status.exists() and re.search(r"VmHWM:\s*(\d+) kB", status.read_text())
    return int(peak[1]) * 1024 / 1e6 if peak else None


if __name__ == "__main__":
    bundle, device, settings = json.loads(sys.argv[1])
    print(json.dumps(measure_cold_start(bundle, device, settings, sys.stdin.buffer.read())))
