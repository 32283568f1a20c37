"""Each host's throughput, CPU, network and memory over time, on one grid."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from raydlio.config.host_plan import HostPlan
from raydlio.metrics.records import step_counts
from raydlio.metrics.usage import HostSample

if TYPE_CHECKING:
    import pyarrow as pa

MAX_INTERVALS = 240
_SHORTEST_INTERVAL_S = 0.5

Floats = NDArray[np.float64]


def timeline_table(
    steps: pa.Table, hosts: Sequence[HostPlan], samples: Sequence[Sequence[HostSample]]
) -> pa.Table:
    import pyarrow as pa

    rank, step, start_s, wait_s, compute_s, size = (
        steps[name].to_numpy()
        for name in ("rank", "step", "start_s", "wait_s", "compute_s", "bytes_read")
    )
    # The last batch of merged steps was ready near their end.
    merged_s = np.where(step_counts(steps) > 1, compute_s + steps["barrier_s"].to_numpy(), 0)
    end_s = float((start_s + wait_s + np.maximum(compute_s, merged_s)).max())
    count = min(MAX_INTERVALS, math.ceil(end_s / _SHORTEST_INTERVAL_S))
    edges_s, width_s = np.linspace(0, end_s, count + 1), end_s / count
    host_of = np.repeat(np.arange(len(hosts)), [host.ranks for host in hosts])
    # A step's bytes arrived evenly since the batch before it was ready, or since its epoch began.
    ready_s = start_s + wait_s + merged_s
    since_s = np.where(step == 1, start_s, np.roll(ready_s, 1))
    moved = _spread(size, since_s, ready_s, host_of[rank], len(hosts), edges_s)
    usage = np.concatenate([_usage(each, edges_s) for each in samples], axis=1)
    names = ("cpu_percent", "network_in_bytes_per_s", "network_out_bytes_per_s")
    return pa.table(
        {
            "host": pa.array([host.name for host in hosts]).take(np.arange(moved.size) // count),
            "start_s": np.tile(edges_s[:-1], len(hosts)),
            "duration_s": np.full(moved.size, width_s),
            "read_bytes_per_s": moved.ravel() / width_s,
        }
        | {
            name: pa.array(values, mask=np.isnan(values))
            for name, values in zip((*names, "memory_available_bytes"), usage, strict=True)
        }
    )


def _spread(
    amounts: Floats,
    since_s: Floats,
    until_s: Floats,
    group: NDArray[np.intp],
    groups: int,
    edges_s: Floats,
) -> Floats:
    """Spread each amount evenly over its time span, and sum by group and interval.

    An amount's running total is a ramp that starts at `since_s`, minus one at `until_s`.
    """
    since_s = np.minimum(since_s, until_s - 1e-6)
    rates, width = amounts / (until_s - since_s), len(edges_s)
    total = np.zeros((groups, width))
    for sign, at_s in ((1, since_s), (-1, until_s)):
        cells = group * width + np.minimum(np.ceil(at_s / edges_s[1]), width - 1).astype(np.intp)
        slope, offset = (
            np.bincount(cells, weights, total.size).reshape(total.shape).cumsum(axis=1)
            for weights in (rates, rates * at_s)
        )
        total += sign * (slope * edges_s - offset)
    return np.diff(total, axis=1).clip(0)


def _usage(samples: Sequence[HostSample], edges_s: Floats) -> Floats:
    """NaN where the samples do not reach."""
    if not samples:
        return np.full((4, len(edges_s) - 1), np.nan)
    at_s, *counters, memory = np.array(samples).T
    busy_s, total_s, received, sent, seen_s = (
        np.diff(np.interp(edges_s, at_s, counter)) for counter in (*counters, at_s)
    )
    seen_s[seen_s <= 0] = total_s[total_s <= 0] = np.nan
    available = np.where(np.isnan(seen_s), np.nan, np.interp(edges_s[1:], at_s, memory).round())
    return np.array(
        [np.clip(100 * busy_s / total_s, 0, 100), received / seen_s, sent / seen_s, available]
    )
