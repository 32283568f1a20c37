"""Live figures on Ray's Prometheus endpoint. The driver sets them from the heartbeats that it gets
anyway, so the ranks do nothing for them."""

from __future__ import annotations

import contextlib
import os
import time
from collections.abc import Iterator

import numpy as np
import ray
from ray.util.metrics import Gauge

from raydlio.launch.cluster.monitor import ask_ray
from raydlio.launch.cluster.placement import own_node_id
from raydlio.launch.ranks.group import RankGroup
from raydlio.metrics.progress import Observer, Progress
from raydlio.metrics.records import COLUMNS
from raydlio.rank.activity import AT_BARRIER, WAITING_FOR_DATA

OF_A_RUN = {
    "accelerators": "Simulated accelerators",
    "epoch": "The epoch under way",
    "step": "The steps of this epoch that every rank has done",
    "required_bytes_per_second": "What all hosts together must read for an AU of 100%",
}
OF_A_HOST = {
    "au_percent": "The share of the latest steps spent computing",
    "wait_percent": "The share of the latest steps spent waiting for data",
    "barrier_percent": "The share of the latest steps spent at the barrier",
    "samples_per_second": "Samples trained on",
    "read_bytes_per_second": "Bytes read",
}
_INTERVAL_S = 1.0
_MOST_CPU_SHARE = 0.05  # With very many hosts, the figures are set less often.
_SHARES = {"au_percent": "compute_s", "wait_percent": "wait_s", "barrier_percent": "barrier_s"}
_STATES = {"wait_percent": WAITING_FOR_DATA, "barrier_percent": AT_BARRIER}
_PATIENCE = 3  # In intervals or steps, whichever are longer.


@contextlib.contextmanager
def published(group: RankGroup, required_bytes_per_s: float | None, run: str) -> Iterator[None]:
    """Does nothing where this driver has no endpoint, as with a ray:// address."""
    observer = group.observer
    if url := _endpoint():
        guarded = os.environ.get("RAY_AUTH_MODE", "").lower() == "token"
        how = " (needs the cluster's token, unless Ray started with RAY_AUTH_SKIP_METRICS=1)"
        observer.note(f"live metrics: {url}{how if guarded else ''}")
        group.observer = _Publisher(group, required_bytes_per_s, run)
    try:
        yield
    finally:
        group.observer = observer


def _endpoint() -> str | None:
    here = own_node_id()
    for node in ask_ray(ray.nodes):
        if node["NodeID"] == here and (port := node.get("MetricsExportPort", 0)) > 0:
            address = node["NodeManagerAddress"]
            return f"http://{f'[{address}]' if ':' in address else address}:{port}/metrics"
    return None


class _Publisher(Observer):
    def __init__(self, group: RankGroup, required_bytes_per_s: float | None, run: str) -> None:
        self._group, self._inner = group, group.observer
        self._required_bytes_per_s = required_bytes_per_s
        self._gauges = {
            name: Gauge(f"raydlio_{name}", text, keys).set_default_tags({"run": run})
            for names, keys in ((OF_A_RUN, ("run",)), (OF_A_HOST, ("run", "host")))
            for name, text in names.items()
        }
        self._seen = [len(rows) for rows in group.step_rows]
        self._moved = [(0, time.monotonic())] * group.ranks
        self._rates = [0.0] * group.ranks
        self._stale_at: dict[range, float] = {}
        self._host_values: list[dict[str, float]] = [{} for _ in group.hosts]
        self._due_at = 0.0

    def note(self, text: str) -> None:
        self._inner.note(text)

    def progress(self, progress: Progress) -> None:
        self._inner.progress(progress)
        if (now := time.monotonic()) >= self._due_at:
            self._publish(progress.done if progress.unit == "steps" else 0, now)
            self._due_at = now + max(_INTERVAL_S, (time.monotonic() - now) / _MOST_CPU_SHARE)

    def _publish(self, step: int, now: float) -> None:
        group, gauges = self._group, self._gauges
        gauges["accelerators"].set(group.ranks)
        gauges["epoch"].set(group.watchdog.statuses[0].beat.epoch)
        gauges["step"].set(step)
        gauges["required_bytes_per_second"].set(self._required_bytes_per_s or 0)
        for host, first, values in zip(group.hosts, group.leaders, self._host_values, strict=True):
            ranks = range(first, first + host.ranks)
            values |= self._latest_steps(ranks, now)
            values["read_bytes_per_second"] = sum(self._read_rate(rank, now) for rank in ranks)
            for name, value in values.items():
                gauges[name].set(value, {"host": host.name})

    def _latest_steps(self, ranks: range, now: float) -> dict[str, float]:
        """A host's figures from its new steps. Empty if the last ones are still valid."""
        fresh = b"".join(self._group.step_rows[rank][self._seen[rank] :] for rank in ranks)
        for rank in ranks:
            self._seen[rank] = len(self._group.step_rows[rank])
        rows = np.frombuffer(fresh).reshape(-1, len(COLUMNS))
        sums = dict(zip(COLUMNS, rows.sum(axis=0).tolist(), strict=True))
        if not (whole_s := sum(sums[column] for column in _SHARES.values())):
            return self._stalled_figures(ranks) if now > self._stale_at.get(ranks, now) else {}
        self._stale_at[ranks] = now + _PATIENCE * max(_INTERVAL_S, whole_s / len(rows))
        shares = {name: 100 * sums[column] / whole_s for name, column in _SHARES.items()}
        return shares | {"samples_per_second": len(ranks) * sums["samples"] / whole_s}

    def _stalled_figures(self, ranks: range) -> dict[str, float]:
        """During a stall no step ends, so the last steps would keep showing a healthy run."""
        states = [self._group.watchdog.statuses[rank].beat.state for rank in ranks]
        shares = {name: 100 * states.count(state) / len(states) for name, state in _STATES.items()}
        return shares | {"au_percent": 0.0, "samples_per_second": 0.0}

    def _read_rate(self, rank: int, now: float) -> float:
        moved_bytes = self._group.watchdog.statuses[rank].beat.moved_bytes
        before_bytes, then = self._moved[rank]
        # Heartbeats come on their own schedule, so one unchanged count is not yet a stall.
        if moved_bytes != before_bytes or now - then > _PATIENCE * _INTERVAL_S:
            grown = moved_bytes - before_bytes if moved_bytes >= before_bytes else moved_bytes
            self._rates[rank] = grown / (now - then)
            self._moved[rank] = (moved_bytes, now)
        return self._rates[rank]
