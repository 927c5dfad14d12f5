import subprocess
import sys
from pathlib import Path

import pytest

EXAMPLES = sorted((Path(__file__).parents[1] / "examples").glob("*.py"))
# The first sample image is of an astronaut.
EXPECTED = {
    "images": ["person: score"],
    "server_clients": ["HTTP: ['person'", "Triton: ['person'"],
    "with_supervision": ["Blurred: person"],
}


@pytest.mark.parametrize("example", EXAMPLES, ids=lambda path: path.stem)
def test_runs_in_an_empty_directory(example, tmp_path, published_weights):
    process = subprocess.run(
        [sys.executable, example], cwd=tmp_path, capture_output=True, text=True, timeout=600
    )
    assert process.returncode == 0, process.stderr
    assert process.stdout and all(text in process.stdout for text in EXPECTED.get(example.stem, []))
