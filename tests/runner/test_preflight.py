"""What is said of the hosts before a run."""

from raydlio.rank.kernel import MachineMeter
from raydlio.runner.preflight import note_busy_hosts
from tests.support.ranks import ThreadGroup


def test_a_busy_host_is_named_once_and_a_burst_is_not(monkeypatch):
    shares, group, noted = iter([0.99, 0.2, 0.99, 0.97, 0.95]), ThreadGroup(2), set()
    monkeypatch.setattr(MachineMeter, "busy_share", lambda _: next(shares))
    for _ in range(3):
        note_busy_hosts(group, noted)
    (note,) = group.observer.notes
    assert "other programs keep the CPUs busy on h1 (95%)" in note
