"""Records of operations, and cases for the judge, from a model of storage. No clock runs."""

import heapq
import random
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from raydlio.analysis import probing
from raydlio.analysis.case import Advice, Case, Depth, HostRequests
from raydlio.analysis.incidents import find_incidents
from raydlio.analysis.judge import wants_probe
from raydlio.metrics.latency import Histogram
from raydlio.metrics.operations import INTERVAL_S, OperationRecord, Recorded
from raydlio.metrics.probe import Lookups, Probe, ProbePoint
from raydlio.metrics.usage import CpuUse
from raydlio.rank.recorder import Counts, Follower

SIZE_BYTES = 100_000
NOON = 1_800_000_000.0
IDLE = CpuUse(
    running_cores=0.02, python_cores=0.01, reader_cores=0.01, queued_cores=0, loop_queued_cores=0
)


class Request(NamedTuple):
    rank: int
    start_s: float
    end_s: float
    bytes: int = SIZE_BYTES
    open_s: float = 0.0


@dataclass(frozen=True)
class Model:
    """Rank r is on host r. Each request is opened, waits, and then passes one shared link."""

    latency_s: float = 0.002
    bytes_per_s: float = 1e9
    open_s: float = 0.0
    tail_share: float = 0.0
    tail_s: float = 0.0
    slow_host_s: float = 0.0
    outage: tuple[float, float] = (0.0, 0.0)
    slowdown: tuple[float, float, float] = (0.0, 0.0, 0.0)
    """From when, until when, and the link's rate then."""
    seed: int = 0

    def requests(self, seconds, ranks=2, depth=4, pause_s=0.0, size_bytes=SIZE_BYTES):
        """Each lane asks again `pause_s` after its answer."""
        draw, found, free_s = random.Random(self.seed), [], 0.0
        lanes = [(draw.uniform(0, 1e-3), rank) for rank in range(ranks) for _ in range(depth)]
        heapq.heapify(lanes)
        while lanes[0][0] < seconds:
            start_s, rank = heapq.heappop(lanes)
            rate = self.slowdown[2] if self.slowdown[0] <= start_s < self.slowdown[1] else None
            free_s = max(free_s, start_s) + size_bytes / (rate or self.bytes_per_s)
            end_s = max(free_s, start_s + self.open_s + self.latency_s * draw.uniform(0.8, 1.2))
            end_s += self.tail_s * (draw.random() < self.tail_share) + self.slow_host_s * (
                rank == 1
            )
            if self.outage[0] <= end_s < self.outage[1]:
                end_s = self.outage[1] + draw.uniform(0, 0.01)
            found.append(Request(rank, start_s, end_s, size_bytes, self.open_s))
            heapq.heappush(lanes, (end_s + pause_s, rank))
        return found


def record_of(requests, hosts=None):
    """As the ranks' recorders would have made it."""
    ranks = 1 + max(request.rank for request in requests)
    record = OperationRecord(hosts or [f"h{rank}" for rank in range(ranks)], NOON)
    last_s = max(request.end_s for request in requests)
    for rank in range(ranks):
        _, start_s, end_s, sizes, _ = np.array([r for r in requests if r.rank == rank]).T
        follower, recorded = Follower(rank, "train", 0.0), Recorded()
        for at_s in np.arange(INTERVAL_S, last_s + 2 * INTERVAL_S, INTERVAL_S).tolist():
            done, waiting = end_s <= at_s, (start_s <= at_s) & (at_s < end_s)
            counts = Counts(
                int(sizes[done].sum()),
                int(done.sum()),
                float((np.minimum(end_s, at_s) - start_s).clip(0).sum()),
                int(waiting.sum()),
                float(start_s[waiting].min(initial=at_s)),
                served_s=float((end_s - start_s)[done].sum()),
            )
            follower.read(counts, at_s, recorded)
        record.enter(rank, recorded)
    return record


def histogram_of(seconds):
    histogram = Histogram()
    histogram.add(np.array(list(seconds), float))
    return histogram


def case_of(model, seconds=8.0, needed=None, ranks=2, depth=4, cpu_of=lambda depth: IDLE, **more):
    """With the probe that the runner would make, after any outage or slowdown has ended."""
    requests = model.requests(seconds, ranks, depth)
    elapsed_s = max(request.end_s for request in requests)
    of_rank = [[r for r in requests if r.rank == rank] for rank in range(ranks)]
    compute_s = len(requests) * SIZE_BYTES / needed if needed else 0.0
    case = Case(
        operation="read",
        hosts=[
            HostRequests(
                host=f"h{rank}",
                bytes=len(own) * SIZE_BYTES,
                histogram=histogram_of(r.end_s - r.start_s for r in own),
            )
            for rank, own in enumerate(of_rank)
        ],
        ranks=ranks,
        depth=Depth(depth, SIZE_BYTES),
        elapsed_s=elapsed_s,
        opens=histogram_of(r.open_s for r in requests),
        needed_bytes_per_s=needed,
        lost_s=elapsed_s - compute_s,
        deeper=lambda n: Depth(n * depth, SIZE_BYTES, Advice.flag("concurrency", n * depth)),
        incidents=find_incidents(record_of(requests)),
        **more,
    )
    later = replace(model, outage=(0, 0), slowdown=(0, 0, 0), seed=model.seed + 1)
    return replace(case, probe=_probe(later, case, cpu_of)) if wants_probe(case) else case


def _probe(model, case, cpu_of):
    points = []
    while depth := probing.next_depth(case, points, 20):
        requests = model.requests(1.0, case.ranks, depth.in_flight)
        elapsed_s = max(request.end_s for request in requests)
        point = ProbePoint(
            reads_in_flight=depth.in_flight,
            bytes_per_s=len(requests) * SIZE_BYTES / elapsed_s,
            bytes_read=len(requests) * SIZE_BYTES,
            cpu=cpu_of(depth.in_flight),
            files_per_s=len(requests) / elapsed_s,
            median_s=float(np.median([r.end_s - r.start_s for r in requests])),
        )
        points = sorted([*points, point], key=lambda each: each.reads_in_flight)
    mean_s, lanes = model.open_s + 1e-4, case.ranks * points[-1].reads_in_flight
    return Probe(
        shallower=tuple(points[:-2]),
        narrow=points[-2],
        wide=points[-1],
        setting=None,
        lookups=Lookups(files_per_s=lanes / mean_s, mean_s=mean_s),
    )
