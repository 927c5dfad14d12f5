import os
import subprocess
import sys

import pytest

PROGRAM = """
from maskrt.core.jit import jit

@jit
def double(x):
    return 2 * x

print(double(21), sum(double.stats.cache_hits.values()))
"""


@pytest.fixture
def run_jit_program(tmp_path):
    """A regular file occupies each cache directory's path, which also blocks root."""
    (tmp_path / "program.py").write_text(PROGRAM)
    (blocked := tmp_path / "__pycache__").touch()

    def run_program(cache_directory):
        env = os.environ | {
            "HOME": str(blocked),
            "XDG_CACHE_HOME": str(blocked),
            "NUMBA_CACHE_DIR": "",
            "MASKRT_CACHE": cache_directory,
            "PYTHONPATH": os.pathsep.join(sys.path),
        }
        command = [sys.executable, tmp_path / "program.py"]
        return subprocess.run(command, env=env, capture_output=True, text=True, check=True)

    return run_program


def test_loops_are_cached_in_maskrt_cache_when_default_locations_are_read_only(
    run_jit_program, tmp_path
):
    first, second = (run_jit_program(str(tmp_path / "cache")) for _ in range(2))
    assert (first.stdout, second.stdout, second.stderr) == ("42 0\n", "42 1\n", "")


def test_loops_run_without_a_writable_cache(run_jit_program):
    process = run_jit_program("")
    assert process.stdout == "42 0\n"
    assert process.stderr.count("set MASKRT_CACHE to a writable directory") == 1
