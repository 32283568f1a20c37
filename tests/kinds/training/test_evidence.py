"""From single reads and steps to the evidence."""

import json
import time
from array import array

import numpy as np
import pytest

from raydlio.config.host_plan import HostPlan
from raydlio.dataset.shards import Piece
from raydlio.kinds.training.diagnosis import warnings
from raydlio.kinds.training.diagnosis.losses import idle_time
from raydlio.kinds.training.diagnosis.totals import RunTotals
from raydlio.kinds.training.epochs import figures_of
from raydlio.kinds.training.loaders.reader import PieceReader
from raydlio.metrics.latency import Histogram
from raydlio.metrics.reads import ReadLog
from raydlio.metrics.records import EpochCounters, steps_table
from raydlio.metrics.timeline import MAX_INTERVALS, timeline_table
from raydlio.metrics.usage import CpuCounters, HostSample
from raydlio.rank.context import RankContext
from raydlio.results.folder import to_json
from raydlio.storage import posix
from raydlio.storage.base import Lane
from tests.support.workloads import tiny, write_dataset


def histogram(durations_s):
    made = Histogram()
    made.add(np.array(durations_s))
    return made


def lockstep(waits_s, computes_s=None, barrier_s=0.0):
    """The steps of ranks that wait for each other, from a row of waits for each."""
    waits_s = np.array(waits_s, float)
    computes_s = np.ones_like(waits_s) if computes_s is None else np.array(computes_s, float)
    steps_s = (waits_s + computes_s).max(axis=0) + barrier_s
    starts_s = steps_s.cumsum() - steps_s
    rows = [array("d") for _ in waits_s]
    for (rank, i), wait_s in np.ndenumerate(waits_s):
        times = (wait_s, computes_s[rank, i], steps_s[i] - wait_s - computes_s[rank, i], 0)
        rows[rank].extend((0, 1, i + 1, starts_s[i], *times, 1, 1000))
    table = steps_table([each.tobytes() for each in rows])
    figures = figures_of(tiny(), table, "train", *waits_s.shape, completed=True)
    return table, figures, idle_time(table, len(rows), figures.epochs, range(1, len(steps_s)))


def test_histograms_merge_exactly_and_percentiles_are_close():
    durations_s = np.random.default_rng(1).lognormal(-6, 2, 50_000)
    merged = Histogram.merged(map(histogram, np.array_split(np.sort(durations_s), 7)))
    assert (merged.counts == histogram(durations_s).counts).all()
    latency = merged.latency()
    exact = np.quantile(durations_s, [0.5, 0.9, 0.99, 0.999], method="inverted_cdf")
    found = [latency.p50_s, latency.p90_s, latency.p99_s, latency.p999_s]
    assert found == pytest.approx(exact, rel=0.022)
    assert (latency.mean_s, latency.max_s) == pytest.approx((durations_s.mean(), durations_s.max()))
    assert histogram([0, 1e9]).latency().reads == 2 and histogram([]).latency() is None


def test_the_log_keeps_the_slowest_and_a_bounded_even_sample():
    log = ReadLog(200, (0,))
    durations_s = np.random.default_rng(2).permutation(20_000) / 1e5
    for i, duration_s in enumerate(durations_s.tolist()):
        log.append((i + 5.0, i + 5.0, i + 5 + duration_s, 10, 0, f"file{i}"))
        if i % 3000 == 0:
            log.fold()
    counter = log.counters(origin=5)
    assert counter.histogram.latency().reads == 20_000
    assert [r.file for r in counter.slowest] == [f"file{i}" for i in np.argsort(-durations_s)[:10]]
    assert len(set(counter.sample)) == 200
    assert 8000 < np.mean([read.start_s for read in counter.sample]) < 12_000


def test_opening_a_file_counts_towards_its_first_read_only(tmp_path, monkeypatch):
    workload, context, log = tiny(), RankContext(), ReadLog(10, (0,))
    storage = context.open_storage(str(write_dataset(workload, tmp_path)))
    opening = posix.PosixStorage.open
    monkeypatch.setattr(posix.PosixStorage, "open", lambda *a: time.sleep(0.5) or opening(*a))
    lane = Lane(4096)
    lane.reset(log.append)
    piece = Piece(next(storage.list("train")), 0, 1, 1)
    assert sum(PieceReader(context, workload, storage).read(piece, lane)) == 1
    counter = log.counters(0)
    first, second = sorted(counter.sample, key=lambda read: read.start_s)
    assert first.duration_s >= counter.opens.total_s >= 0.5 > second.duration_s


def test_waiting_at_the_barrier_for_anothers_data_is_a_loss_to_data():
    _, figures, idle = lockstep([[0, 0, 0], [0, 1, 1], [0, 0, 0]])
    assert figures.barrier_percent > figures.wait_percent
    assert (idle.loss.data_percent, idle.loss.barrier_percent) == pytest.approx((50, 0))
    assert idle.held_up_percent.tolist() == [0, 100, 0]


def test_the_barrier_and_unequal_compute_are_told_apart():
    _, figures, idle = lockstep([[0] * 4] * 2, [[1, 1, 3, 1], [1, 3, 1, 1]], barrier_s=0.25)
    assert idle.loss.uneven_compute_percent == pytest.approx(2 * idle.loss.barrier_percent)
    assert sum(vars(idle.loss).values()) + figures.au_percent == pytest.approx(100)


def test_the_timeline_is_bounded_and_null_where_nothing_was_sampled():
    table, _, _ = lockstep([[1] * 500] * 2)
    samples = [HostSample(0, 0, 0, 0, 0, 8), HostSample(500, 250, 1000, 5000, 500, 8)]
    rows = timeline_table(table, [HostPlan("a", 1), HostPlan("b", 1)], [samples, []]).to_pylist()
    assert len(rows) == 2 * MAX_INTERVALS
    names = ("read_bytes_per_s", "cpu_percent", "network_in_bytes_per_s")
    assert [rows[9][name] for name in names] == pytest.approx([500, 25, 10])
    assert rows[MAX_INTERVALS - 1]["cpu_percent"] is rows[MAX_INTERVALS]["cpu_percent"] is None


def test_a_thousand_hosts_add_little_to_the_json_and_unknown_stays_unknown():
    totals = RunTotals([HostPlan(f"host{i}", 1) for i in range(1000)])
    log = ReadLog(1, (0,))
    log.append((1.0, 1.0, 12.0, 10, 0, "not-utf8-\udcff"))
    shared = {"phase": "train", "epoch": 1, "bytes_read": 10, "requests": 1, "retries": 0}
    shared |= {"planned_compute_s": 3, "reads": log.counters(0), "cpu": CpuCounters(duration_s=3)}
    table, figures, idle = lockstep([[0] * 3] * 1000)
    totals.enter(
        [EpochCounters(rank=i, bytes_from_storage=i or None, **shared) for i in range(1000)], table
    )
    hosts = totals.hosts(idle)
    evidence = totals.evidence(table, idle, hosts, None)
    assert len(to_json(evidence)) < 10_000
    assert json.loads(to_json(evidence))["cached_percent"] is None
    assert len(totals.tables(table, hosts)["host_figures"]) == 1000
    # AU is perfect, but the reads took four times the compute time.
    assert (figures.au_percent, evidence.sustained_percent) == (100, 25)


@pytest.mark.parametrize(("last_read_s", "sustained"), [(5, 100), (12.5, 100), (16, 50)])
def test_a_checkpoint_is_not_taken_for_slow_reads(last_read_s, sustained):
    """Three steps of 1 s, with a checkpoint of 10 s after the first."""
    starts_s = {1: 0, 2: 11, 3: 12}
    rows = [(0, 1, step, at_s, 0, 1, 0, 10 * (step == 1), 1, 10) for step, at_s in starts_s.items()]
    log = ReadLog(1, (0,))
    log.append((0.0, 0.0, last_read_s, 10, 0, "file"))
    shared = {"phase": "train", "epoch": 1, "bytes_read": 10, "requests": 1, "retries": 0}
    shared |= {"planned_compute_s": 3, "reads": log.counters(0), "bytes_from_storage": 10}
    totals = RunTotals([HostPlan("a", 2)])
    steps = steps_table([np.array(rows, float).tobytes()] * 2)
    totals.enter([EpochCounters(rank=rank, **shared) for rank in range(2)], steps)
    assert totals.sustained_percent(steps) == sustained


def test_a_run_is_short_by_its_steps_or_its_time():
    long, brief = (lockstep([[0] * 30], [[step_s] * 30])[1] for step_s in (1, 0.1))
    assert warnings.short_run(long, 29) is None
    assert warnings.short_run(long, 5).code == warnings.short_run(brief, 29).code
