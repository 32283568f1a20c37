"""Outages and slowdowns, found in made-up records whose truth is known."""

import random
from datetime import datetime
from itertools import accumulate, pairwise

import pytest

from raydlio.analysis.incidents import find_incidents
from raydlio.metrics.operations import OperationRecord, Recorded, Round, Row, Stop
from tests.support.made_up import NOON, Model, Request, record_of


def incidents(model, seconds=12, **load):
    return find_incidents(record_of(model.requests(seconds, **load)))


@pytest.mark.parametrize("seed", range(12))
def test_an_outage_is_listed_with_its_time_its_length_and_its_hosts(seed):
    draw = random.Random(seed)
    start_s, length_s = draw.uniform(1, 5), draw.choice([2.5, 4, 10, 45])
    model = Model(draw.choice([0.02, 0.1]), outage=(start_s, start_s + length_s), seed=seed)
    found = incidents(model, start_s + length_s + 3, pause_s=draw.choice([0, 0.2]))
    (outage,) = found.outages
    assert (outage.start_s, outage.duration_s) == pytest.approx((start_s, length_s), abs=0.4)
    assert datetime.fromisoformat(outage.at).timestamp() == pytest.approx(NOON + start_s, abs=0.4)
    assert (outage.hosts, outage.requests, found.slowdowns) == (("h0", "h1"), 8, ())


@pytest.mark.parametrize("seed", range(12))
def test_a_slowdown_is_listed_from_its_moment(seed):
    draw = random.Random(seed)
    start_s, end_s, rate = draw.uniform(2, 5), draw.choice([9, 99]), draw.choice([1.7e6, 5e6])
    found = incidents(Model(bytes_per_s=2e7, slowdown=(start_s, end_s, rate), seed=seed))
    (slowdown,) = found.slowdowns
    assert (slowdown.start_s, slowdown.end_s) == pytest.approx((start_s, min(end_s, 12)), abs=0.8)
    assert slowdown.bytes_per_s == pytest.approx(rate, rel=0.2)
    assert slowdown.usual_bytes_per_s == pytest.approx(2e7, rel=0.15) and not found.outages


@pytest.mark.parametrize("seed", range(30))
def test_storage_that_is_slow_all_along_has_no_incident(seed):
    draw = random.Random(seed)
    model = Model(
        latency_s=draw.choice([0.02, 0.3, 3]),
        bytes_per_s=draw.choice([2e5, 2e6, 1e9]),
        tail_share=draw.choice([0, 0.02, 0.1]),
        tail_s=draw.choice([0.2, 0.8]),
        seed=seed,
    )
    load = {"depth": draw.choice([1, 4]), "pause_s": draw.choice([0, 0.5, 3])}
    assert incidents(model, 20, **load) == ((), (), None)


def test_slow_requests_that_come_close_together_are_a_tail_and_no_slowdown():
    """From 2 s to 5 s, one request in five takes 0.7 s. The others are as quick as ever."""
    starts_s = [number / 12 + 0.01 for number in range(84)]
    is_slow = [2 < start_s < 5 and number % 5 == 0 for number, start_s in enumerate(starts_s)]
    requests = [
        Request(0, start_s, start_s + (0.7 if slow else 0.01))
        for start_s, slow in zip(starts_s, is_slow, strict=True)
    ]
    assert find_incidents(record_of(requests)) == ((), (), None)


def test_a_job_that_asks_for_less_has_not_slowed_down():
    busy = Model(0.02).requests(5)
    idle = [
        r._replace(start_s=r.start_s + 5, end_s=r.end_s + 5)
        for r in Model(0.02).requests(8, pause_s=0.3)
    ]
    assert find_incidents(record_of(busy + idle)) == ((), (), None)


def test_an_outage_of_one_host_names_only_that_host():
    well, ill = (Model(0.05, outage=span).requests(10) for span in ((0, 0), (3, 7)))
    requests = [r for r in well if r.rank == 0] + [r for r in ill if r.rank == 1]
    assert [outage.hosts for outage in find_incidents(record_of(requests)).outages] == [("h1",)]
    # On one host, a rank that waits while its neighbour reads on is no outage.
    assert not find_incidents(record_of(requests, ["h", "h"])).outages


def test_a_run_that_ended_in_a_stall_lists_it():
    record = record_of(Model(0.05).requests(3))
    record.enter(0, Recorded(ongoing=[Stop(0, "train", 3.0, 63.0, 4, 0.0, 0)]))
    (outage,) = find_incidents(record).outages
    assert (outage.start_s, outage.duration_s, outage.hosts) == (3, 60, ("h0",))


def test_the_storage_is_not_blamed_for_ranks_that_stood_still():
    record = record_of(Model(0.05, outage=(3, 13)).requests(15))
    record.enter(0, Recorded(stops=[Stop(0, "", 3.0, 13.0, 0, 0.0, 0, is_pause=True)]))
    (outage,) = find_incidents(record).outages
    assert outage.clients_paused and "own processes stood still" in str(outage)


@pytest.mark.parametrize(("syncs_s", "outages"), [([6], 0), ([6, 6], 0), ([0.5, 0.5, 20], 1)])
def test_a_long_sync_is_an_outage_only_beside_quick_ones(syncs_s, outages):
    record, at_s = OperationRecord(["h"], NOON), 0.0
    for sync_s in syncs_s:
        rows = [Row("save", at_s, 1e8, 25, 0.1), Row("save", at_s + sync_s, 0, 1, sync_s)]
        stop = Stop(0, "save", at_s + 0.25, at_s + 0.25 + sync_s, 1, sync_s, 10**8, is_sync=True)
        record.enter(0, Recorded(rows, [stop] * (sync_s > 1)))
        at_s += sync_s + 1
    assert len(find_incidents(record).outages) == outages


def test_eight_hours_take_the_memory_of_four_minutes_and_keep_a_short_outage():
    record = record_of([Request(0, 0, 0.1)])
    before = record.series["train"].nbytes
    rows = [Row("train", at_s, 1e6, 10, 0.1) for at_s in range(8 * 3600) if not 9000 < at_s < 9003]
    record.enter(0, Recorded(rows, [Stop(0, "train", 9000.0, 9003.0, 4, 0.0, 0)]))
    assert record.series["train"].nbytes == before
    assert record.series["train"][0, :, 1].sum() == 1 + 10 * len(rows)
    assert [(o.start_s, o.duration_s) for o in find_incidents(record).outages] == [(9000, 3)]


@pytest.mark.parametrize(
    ("took_s", "listed"), [([3, 4, 3], []), ([1, 2.1, 3.3, 1, 1], [(1, 5.4)]), ([0.2, 1], [])]
)
def test_a_save_at_half_the_rate_of_the_others_is_a_slowdown(took_s, listed):
    record, edges_s = OperationRecord(["h"], NOON), [0, *accumulate(took_s)]
    record.rounds += [Round("save", *span, 10**7) for span in pairwise(edges_s)]
    found = find_incidents(record).slowdowns
    assert [(each.start_s, round(each.duration_s, 1)) for each in found] == listed


def test_a_slow_start_is_no_slowdown():
    assert not incidents(Model(bytes_per_s=2e7, slowdown=(0, 6, 4e6))).slowdowns


def test_reads_that_give_way_to_the_jobs_own_writes_have_not_slowed_down():
    record = record_of(Model(bytes_per_s=2e7, slowdown=(4, 9, 5e6)).requests(12))
    assert find_incidents(record).slowdowns
    rows = [Row("writing", quarter / 4, 1.5e7 / 4, 4, 0.25) for quarter in range(16, 36)]
    record.enter(0, Recorded(rows))
    assert not find_incidents(record).slowdowns


def test_a_long_runs_slowdown_is_timed_as_finely_as_a_short_ones():
    (slowdown,) = incidents(Model(bytes_per_s=4e6, slowdown=(131, 170, 1e6)), 240).slowdowns
    assert (slowdown.start_s, slowdown.end_s) == pytest.approx((131, 170), abs=1)
