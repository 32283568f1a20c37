import pytest


@pytest.fixture(autouse=True)
def sizes_are_listed(monkeypatch):
    """On a busy machine, a look-up from memory may seem to have come from a server."""
    monkeypatch.setattr("raydlio.dataset.sizes._FROM_MEMORY_S", 1.0)
