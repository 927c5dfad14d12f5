import functools

import pytest

from maskrt import api


@pytest.fixture(autouse=True)
def cached_models(monkeypatch):
    """These tests run many jobs, and loading the model would take most of their time."""
    monkeypatch.setattr(api, "load", functools.cache(api.load))
