"""`io` on storage with planted limits, in simulated time: each figure has one right value."""

import threading
import time
from unittest.mock import patch

import pytest

from raydlio.errors import NotFoundError, StorageError, WrongBytesError
from raydlio.kinds.io.driver import Io
from raydlio.kinds.io.settings import IoSettings
from raydlio.output.terminal import summary
from raydlio.results.kinds import view_of
from raydlio.results.summary import summarize
from raydlio.storage.base import Source, Storage
from raydlio.units import KIB
from tests.support.ranks import ThreadGroup, run_on
from tests.support.simulated_time import simulated_time

BLOCK = 4 * KIB


class Line:
    """Serves so many requests a second, in order."""

    def __init__(self, per_s):
        self._each_s, self._lock, self._free_at = 1 / per_s, threading.Lock(), 0.0

    def turn(self, at):
        with self._lock:
            self._free_at = max(at, self._free_at) + self._each_s
            return self._free_at


class Planted:
    """A store in memory. Each host has one rank, and a link."""

    def __init__(self, cap=1e9, links=(1e9,), latency_s=0.0, during=lambda seconds: None):
        self.files = {}
        self._cap, self._links = Line(cap), [Line(each) for each in links]
        self._latency_s, self._during, self._began = latency_s, during, None

    def wait(self, key, rank):
        if key.startswith("raydlio-io-"):
            self._began = self._began or time.monotonic()
            self._during(time.monotonic() - self._began)
            now = time.monotonic()
            due = max(self._cap.turn(now), self._links[rank].turn(now))
            time.sleep(max(0, due + self._latency_s - time.monotonic()))

    def run(self, **given):
        planted = self

        class Opened(Source):
            @property
            def size(self):
                if self.key not in planted.files:
                    raise NotFoundError(self.key)
                return len(planted.files[self.key])

            def _fetch(self, offset, length):
                planted.wait(self.key, self.storage.options.rank)
                return memoryview(planted.files[self.key])[offset : offset + length]

            def close(self):
                pass

        class Store(Storage):
            def open(self, key, lane):
                return Opened(self, key, lane)

            def write(self, key, chunks, sync=False):
                content = b"".join(chunks)
                planted.wait(key, self.options.rank)
                planted.files[key] = content

            def size(self, key):
                planted.wait(key, self.options.rank)
                return len(planted.files[key]) if key in planted.files else None

            def list(self, folder=""):
                return iter(
                    [k for k in list(planted.files) if k.startswith(folder and f"{folder}/")]
                )

            def delete(self, key):
                planted.wait(key, self.options.rank)
                planted.files.pop(key, None)

            def caching(self):
                return "uncached"

        hosts = len(self._links)
        given = {"block_size": BLOCK, "file_size": 32 * BLOCK, "duration": 4} | given
        job = Io(IoSettings(data_dir="s3://b/p", num_processes=hosts, **given))
        with patch("raydlio.storage.registry.storage_class", lambda _: Store), simulated_time():
            result = run_on(ThreadGroup(*[1] * hosts), job)
        assert not self.files
        return result


def test_a_cap_is_found_behind_latency():
    result = Planted(cap=40, latency_s=0.07).run(tests="write,read,randread,mixed")
    for test in result.io.tests:
        assert test.operations_per_s == pytest.approx(40, rel=0.03)
        assert test.bytes_per_s == pytest.approx(BLOCK * test.operations_per_s)
        assert (test.depth in (4, 16), test.limit) == (True, "storage")
        assert test.by_depth[0].operations_per_s == pytest.approx(1 / 0.095, rel=0.02)
        assert test.latency.p50_s == pytest.approx(test.depth / 40, rel=0.05)
    assert result.diagnosis.bottleneck == "storage_bandwidth"
    assert not result.warnings


def test_runs_that_agree_keep_the_truth_in_range_where_a_short_test_is_biased():
    left = [1]

    def slow_once(seconds):
        if seconds > 2 and left:
            time.sleep(0.4 * left.pop())

    result = Planted(cap=40, during=slow_once).run(tests="write", depth=1)
    (score,) = summarize([view_of(result)] * 5).scores
    low, high = (end / BLOCK for end in score.range)
    assert score.mean / BLOCK == pytest.approx(36, rel=0.02)
    assert 31 < low < 40 < high < 42


def test_an_outage_does_not_widen_the_range_up_to_the_healthy_rate():
    def out(seconds):
        time.sleep(2 if 1 < seconds < 2 else 0)

    result = Planted(cap=40, during=out).run(tests="write", depth=1)
    (score,) = summarize([view_of(result)] * 5).scores
    assert 20 < score.range[1] / BLOCK < 24


def test_latency_alone_is_no_ceiling():
    result = Planted(latency_s=0.2).run(tests="write", duration=1)
    (test,) = result.io.tests
    assert (test.depth, test.limit, result.diagnosis.bottleneck) == (16, "depth", "storage_latency")
    assert view_of(result).is_lower_bound
    assert result.diagnosis.next_step.startswith("Raise --file-size")


def test_a_cache_that_serves_only_the_first_trial_does_not_set_the_depth():
    def running_out(seconds):
        time.sleep(0.2 if seconds > 1 else 0)

    (test,) = Planted(cap=100, during=running_out).run(tests="write").io.tests
    assert (test.depth, test.operations_per_s) == (16, pytest.approx(76, rel=0.05))


def test_a_bad_spell_in_the_test_is_not_measured_away():
    def slow_spell(seconds):
        time.sleep(0.5 if 3.6 < seconds < 7 else 0)

    (test,) = Planted(cap=50, during=slow_spell).run(tests="write").io.tests
    assert test.operations_per_s < 25


def test_a_small_gain_from_twice_the_hosts_is_the_ceiling():
    (test,) = Planted(cap=24, links=(20, 20)).run(tests="write", duration=2).io.tests
    assert (test.enough_hosts, test.limit) == (2, "storage")


def test_a_given_depth_is_kept_and_called_no_ceiling():
    result = Planted(latency_s=0.1).run(tests="write", depth=3)
    (test,) = result.io.tests
    assert test.operations_per_s == pytest.approx(30, rel=0.01)
    assert (test.by_depth, test.limit, result.diagnosis.bottleneck) == ((), "unknown", "unknown")


def test_no_depth_is_tried_at_which_requests_would_stall():
    (test,) = Planted(cap=0.4).run(tests="write").io.tests
    assert [point.count for point in test.by_depth] == [1]
    assert test.operations_per_s == pytest.approx(0.4, rel=0.01)


def test_each_metadata_operation_meets_a_cap_on_operations():
    result = Planted(cap=50).run(tests="metadata", require="put=48,stat=52")
    (test,) = result.io.tests
    assert [part.name for part in test.parts] == ["put", "head", "get", "list", "delete"]
    for name in ("metadata", "create", "head", "get", "delete"):
        assert result.io.test(name).operations_per_s == pytest.approx(50, rel=0.01)
    assert result.io.test("list").operations == result.io.test("put").operations
    assert [each.met for each in result.io.requirements] == [True, False]
    assert result.io.meets_requirements is False
    assert result.diagnosis.bottleneck == "storage_metadata"


def test_a_small_object_that_comes_back_as_another_fails_the_run():
    def swapping(seconds):
        small = [key for key in list(planted.files) if "/small/" in key]
        planted.files.update(dict.fromkeys(small, planted.files[small[0]]) if small else {})

    planted = Planted(cap=50, during=swapping)
    with pytest.raises(WrongBytesError, match="read other bytes"):
        planted.run(tests="metadata", depth=1)


def test_the_curve_shows_where_hosts_stop_helping():
    result = Planted(cap=40, links=[20] * 4).run(tests="write", duration=2)
    (test,) = result.io.tests
    curve = {point.count: point.operations_per_s for point in test.by_hosts}
    assert curve == pytest.approx({1: 20, 2: 40, 4: 40}, rel=0.03)
    assert (test.enough_hosts, result.io.slow_hosts) == (2, ())
    assert "levels off at 2 hosts" in result.diagnosis.summary


def test_a_curve_that_still_grows_is_a_lower_bound():
    result = Planted(links=[10] * 3).run(tests="write", duration=2)
    (test,) = result.io.tests
    assert ([p.count for p in test.by_hosts], test.limit) == ([1, 2, 3], "hosts")
    assert result.diagnosis.next_step == "Add hosts."


@pytest.mark.parametrize(
    ("cap", "links", "slow"),
    [
        (1e9, (20, 20, 5, 20), {"h3": 0.25}),
        (24, (24, 12, 24, 24), {"h2": 0.5}),  # Beside the others it gets its full share.
        (1e9, (8, 4, 2, 8), {"h3": 0.25, "h2": 0.5}),
        (1e9, (4, 4, 4, 4, 4, 4, 4, 4, 2, 4), {"h9": 0.5}),
    ],
)
def test_each_slow_host_is_named(cap, links, slow):
    result = Planted(cap, links).run(tests="write", duration=2)
    assert {s.host: s.share for s in result.io.slow_hosts} == pytest.approx(slow, rel=0.05)
    assert (result.diagnosis.bottleneck, result.diagnosis.host) == ("straggler", next(iter(slow)))
    assert view_of(result).verdict.tone == "poor"
    rate = result.io.tests[0].operations_per_s
    assert 0.95 <= rate / min(cap, sum(links)) <= 1.001


def test_a_stragglers_tail_neither_inflates_nor_drags_the_rate():
    (test,) = Planted(links=(40, 2)).run(tests="write", depth=8).io.tests
    assert test.operations_per_s == pytest.approx(42, rel=0.02)


@pytest.mark.parametrize("name", ["write", "mixed"])
def test_a_write_that_the_others_overtake_is_not_joined_by_a_second(name):
    """Mountpoint for S3 refuses to write a file that is being written."""

    class OneSlowBlock(Planted):
        def wait(self, key, rank):
            if key.endswith("/3.bin"):
                slow.append(key)
                at_once.append(len(slow))
                time.sleep(1)
                slow.pop()
            super().wait(key, rank)

    slow, at_once = [], []
    OneSlowBlock(latency_s=0.05).run(tests=name, depth=2, file_size=4 * BLOCK)
    assert len(at_once) > 2
    assert max(at_once) == 1


def failing(seconds):
    if 1 < seconds < 2:
        raise StorageError("cannot write: planted")


def test_an_error_ends_the_run():
    with pytest.raises(StorageError, match="planted"):
        Planted(cap=20, during=failing).run(tests="write", depth=2)


def test_errors_are_counted_with_continue_and_fail_the_gate():
    given = {"tests": "write,read", "depth": 2, "on_error": "continue", "require": "write=1iops"}
    result = Planted(cap=20, during=failing).run(**given)
    assert result.failed_requests.count >= 6
    assert result.io.test("write").operations_per_s == pytest.approx(15, rel=0.08)
    assert (result.diagnosis.bottleneck, result.io.meets_requirements) == ("storage_errors", False)
    assert "Not accepted" in summary(result)


def test_an_outage_is_timed_and_fails_the_gate():
    def freezing(seconds):
        time.sleep(7 - seconds if 3 < seconds < 7 else 0)

    given = {"tests": "write", "depth": 2, "duration": 10, "require": "write=1iops"}
    result = Planted(cap=20, during=freezing).run(**given)
    assert [each.duration_s for each in result.outages] == [pytest.approx(4, abs=0.3)]
    assert result.io.tests[0].operations_per_s == pytest.approx(12, rel=0.03)
    assert result.io.meets_requirements is False
