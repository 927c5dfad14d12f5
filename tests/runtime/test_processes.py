"""A CPU model after a fork, and under an affinity mask."""

import os
import subprocess
import sys

import pytest

PROGRAM = """
import gc, multiprocessing, os, sys

allowed_cpus = {min(os.sched_getaffinity(0))}
all_cpus = os.sched_getaffinity(0)
os.sched_setaffinity(0, allowed_cpus)

import numpy as np
import maskrt

image = np.zeros((96, 128, 3), np.uint8)
image[20:60, 10:50, 0] = 255
model = maskrt.load(sys.argv[1], "cpu")
expected = model(image).records()
for thread_id in os.listdir("/proc/self/task"):
    assert os.sched_getaffinity(int(thread_id)) == allowed_cpus

os.sched_setaffinity(0, all_cpus)
model = maskrt.load(sys.argv[1], "cpu", threads=3)
model(image)

def segment_image(image):
    return model(image).records()

with multiprocessing.get_context("fork").Pool(2) as pool:
    assert pool.map(segment_image, [image] * 3) == [expected] * 3
for reloads in (False, True):
    if (child_id := os.fork()) == 0:
        if reloads:
            model = maskrt.load(sys.argv[1], "cpu", threads=3)
            gc.collect()
        sys.exit(segment_image(image) != expected)
    assert os.waitpid(child_id, 0)[1] == 0
print(len(segment_image(image)))
"""


@pytest.mark.skipif(not hasattr(os, "sched_setaffinity"), reason="needs Linux")
def test_threads_keep_the_affinity_mask_and_a_forked_child_runs_and_exits(red_box_bundle):
    process = subprocess.run(
        [sys.executable, "-c", PROGRAM, red_box_bundle], capture_output=True, text=True, timeout=120
    )
    assert (process.returncode, process.stdout.strip()) == (0, "1"), process.stderr
