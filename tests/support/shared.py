"""Reference data stored next to the checkout."""

import os
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared"


def get_shared_path(relative_path):
    path = SHARED / relative_path
    if not path.exists():
        report = pytest.fail if os.environ.get("MASKRT_TESTS_NEED_DATA") else pytest.skip
        report(f"needs ../shared/{relative_path}")
    return path
