"""Calls that outlast their connection, as after Ctrl-C, must not make Ray start a cluster."""

import pytest
import ray

from raydlio.errors import ClusterError
from raydlio.launch.ranks.calls import send


def test_a_series_of_calls_stops_when_the_connection_closes(monkeypatch):
    called = []
    monkeypatch.setattr(ray, "is_initialized", lambda: len(called) < 2)
    with pytest.raises(ClusterError, match="connection to Ray was closed"):
        send(range(5), called.append)
    assert called == [0, 1]
