"""Measures cells, a few at a time, and judges each against the targets."""

import threading
from concurrent.futures import ThreadPoolExecutor
from dataclasses import asdict, dataclass

from benchmarks.fidelity.cpu import CpuWatch
from benchmarks.fidelity.loaders import AU_BAR_PERCENT, STEP_S, Loader
from benchmarks.fidelity.sides import Outcome, run_peer, run_raydlio

BYTES_TOLERANCE = 0.1
REQUESTS_FACTOR = 2
MOST_RANK_BYTES = 2**30
# One such wait in each step would move AU by about the tolerance.
SHORT_OF_CPU_S = STEP_S * Loader.tolerance_points / 100


@dataclass(frozen=True, kw_only=True)
class Side(Outcome):
    cpu_wait_s: float
    """The mean wait for a CPU of a thread that woke during the epoch."""
    bytes_read: int
    reads: int
    lookups: int
    """Opens and stats, or HEADs. These three are what the storage saw during the epoch."""
    files_touched_before: int
    requests: list
    """All of them, from the start of the epoch."""


@dataclass(frozen=True, kw_only=True)
class Cell:
    loader: str
    condition: str
    causes: list
    ours: Side
    peer: Side
    tolerance_points: float = Loader.tolerance_points
    judges_traffic: bool = False
    is_large: bool = False

    @property
    def gap(self):
        return self.ours.au_percent - self.peer.au_percent

    @property
    def bytes_ratio(self):
        return self.ours.bytes_read / max(1, self.peer.bytes_read)

    @property
    def requests_ratio(self):
        return (self.ours.reads + self.ours.lookups) / max(1, self.peer.reads + self.peer.lookups)

    @property
    def peer_short_of_cpu(self):
        return self.peer.cpu_wait_s > SHORT_OF_CPU_S

    @property
    def misses(self):
        targets = {
            "steps": self.ours.steps != self.peer.steps,
            "AU": abs(self.gap) > self.tolerance_points and not self.peer_short_of_cpu,
            "memory": self.ours.rank_memory_bytes >= MOST_RANK_BYTES,
            "false pass": self.ours.passed
            and self.peer.au_percent < AU_BAR_PERCENT - self.tolerance_points,
            "diagnosis": not self.ours.passed and self.ours.bottleneck not in self.causes,
            "bytes": self.judges_traffic and abs(self.bytes_ratio - 1) > BYTES_TOLERANCE,
            "requests": self.judges_traffic
            and not 1 / REQUESTS_FACTOR <= self.requests_ratio <= REQUESTS_FACTOR,
        }
        return [name for name, missed in targets.items() if missed]


def measure_cells(bench, loader, conditions, ranks_at_once):
    conditions = [condition for condition in conditions if condition.suits(loader)]
    for group in _groups(conditions, 1 if loader.is_large else ranks_at_once):
        for condition in group:
            bench.dataset(loader, condition)
        peers, ours = (_together(run, bench, loader, group) for run in (run_peer, run_raydlio))
        for condition, our_side, peer in zip(group, ours, peers, strict=True):
            yield Cell(
                loader=loader.name,
                condition=condition.name,
                causes=condition.causes(loader),
                ours=our_side,
                peer=peer,
                tolerance_points=loader.tolerance_points,
                judges_traffic=loader.judges_traffic,
                is_large=loader.is_large,
            )


def _groups(conditions, ranks_at_once):
    """A cell of several ranks runs alone, since MPI's barrier spins."""
    single = [condition for condition in conditions if condition.ranks == 1]
    for start in range(0, len(single), ranks_at_once):
        yield single[start : start + ranks_at_once]
    yield from ([condition] for condition in conditions if condition.ranks > 1)


def _together(run, bench, loader, conditions):
    start_line = threading.Barrier(len(conditions))

    def one(condition):
        try:
            with bench.storage(loader, condition) as storage:
                outcome = run(bench, loader, condition, storage, start_line)
                return _side(outcome, storage.requests(), cpu)
        except threading.BrokenBarrierError:
            return None  # The cell that broke it raises the cause.
        except BaseException:
            start_line.abort()
            raise

    with CpuWatch() as cpu, ThreadPoolExecutor(len(conditions)) as pool:
        return list(pool.map(one, conditions))


def _side(outcome, requests, cpu):
    start, end = outcome.started_at, outcome.ended_at
    timed = [request for request in requests if start <= request.at <= end]
    reads = [request for request in timed if request.operation == "read"]
    return Side(
        **asdict(outcome),
        cpu_wait_s=cpu.mean_wait_s(start, end),
        bytes_read=sum(read.size_bytes for read in reads),
        reads=len(reads),
        lookups=len(timed) - len(reads),
        files_touched_before=len({r.key for r in requests if r.at < start}),
        requests=[request._replace(at=round(request.at - start, 4)) for request in requests],
    )
