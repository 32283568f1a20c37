"""When a search asks for hosts. Its trials are planted: a host has the CPUs for two ranks."""

import contextlib
import time
from dataclasses import replace
from unittest.mock import patch

import pytest

import raydlio
from raydlio.launch.cluster.keeping import kept_hosts
from raydlio.results.base import Diagnosis
from tests.support import jobs

MODEL = {"model": "llama3-8b", "model_dir": "m", "scale": 1e-5, "probe": False, "strategy": "all"}


class Cloud:
    """Stands in for `capacity.Clients`, and for the storage, which feeds `feeds` replicas."""

    def __init__(self):
        self.count, self.most, self.feeds, self.boot_s = 1, 100, 100, 0
        self.ranks_in_memory, self.cause = 1000, "client_cpu"
        self.asked, self.refusal, self.launch = [], "", None

    def __call__(self, kept, launch, observer):
        self.launch = launch
        return self

    def hold(self, least_ranks, most_ranks):
        pass

    def hosts_for(self, ranks):
        return -(-ranks // (self.launch.accelerators_per_host or 1))

    def grow(self, wanted):
        if wanted <= (before := self.count):
            return False
        self.asked.append(wanted)
        with kept_hosts().waiting():
            time.sleep(self.boot_s)
        self.count = min(wanted, self.most)
        self.refusal = "the cluster has no more hosts" * (self.count < wanted)
        return self.count > before

    def most_ranks(self, launch, wanted, *_):
        each = launch.accelerators_per_host
        most = self.count * (each or self.ranks_in_memory)
        return min(wanted, most), "" if most >= wanted else "slots" if each else "memory"

    def judged(self, result):
        ranks = result.plan.replicas
        is_crowded = ranks > 2 * len(result.hosts)
        cause = self.cause if is_crowded else "storage_bandwidth"
        ready_s = 1.2 if is_crowded or ranks > self.feeds else 0.5
        figures = replace(result.model_load, ready_s=ready_s)
        return replace(result, model_load=figures, diagnosis=Diagnosis(cause, ("planted",)))


@pytest.fixture(scope="module")
def loaded(tmp_path_factory):
    with contextlib.chdir(tmp_path_factory.mktemp("one")), jobs.without_ray():
        return raydlio.model_load(progress=False, **MODEL)


@pytest.fixture
def cloud(loaded, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    cloud = Cloud()

    def trial(run, session, *_):
        hosts = loaded.hosts * session.launch.hosts_wanted(run.job.ranks)
        return cloud.judged(replace(loaded, plan=run.job.plan, hosts=hosts))

    with (
        jobs.without_ray(),
        patch("raydlio.runner.run.Run.run_below", trial),
        patch("raydlio.launch.cluster.capacity.Clients", cloud),
        patch("raydlio.launch.cluster.capacity.most_ranks", cloud.most_ranks),
    ):
        yield cloud


def search(**options):
    return raydlio.find_max(ready_within="1s", progress=False, **MODEL, **options)


def test_a_trial_that_lacked_clients_is_made_again_on_more_and_bounds_nothing(cloud):
    cloud.feeds = 5
    found = search()
    assert (found.max_load, found.limited_by, found.confirmed) == (5, "storage", True)
    tried = [(trial.settings["replicas"], trial.passed) for trial in found.trials]
    assert tried[:3] == [(2, True), (4, False), (4, True)]
    assert cloud.asked == [2, 4]


def test_at_the_ceiling_the_answer_is_what_the_hosts_could_feed(cloud):
    cloud.most = 3
    found = search()
    assert (found.max_load, found.limited_by, found.confirmed) == (6, "clients", True)
    assert found.summary.startswith("At least 6 replicas")
    assert "the clients ran out: at 7 replicas" in found.summary


@pytest.mark.parametrize(
    ("options", "word"), [({}, "memory"), ({"accelerators_per_host": 1}, "slots")]
)
def test_memory_and_slots_call_for_hosts_too(cloud, options, word):
    cloud.most, cloud.ranks_in_memory = 3, 1
    found = search(**options)
    assert (found.max_load, found.limited_by) == (3, "clients")
    assert all(text in found.summary for text in ("the clients ran out", word, "no more hosts"))


def test_no_hosts_are_asked_for_beyond_the_highest_load(cloud):
    found = search(accelerators_per_host=1, max_load=3)
    assert (found.max_load, found.limited_by, cloud.asked) == (3, "max_load", [2, 3])


@pytest.mark.parametrize(
    ("cause", "options"), [("straggler", {}), ("client_cpu", {"accelerators_per_host": 4})]
)
def test_none_are_asked_for_where_more_would_not_help(cloud, cause, options):
    cloud.cause = cause
    assert (search(**options).max_load, cloud.asked) == (2, [])


def test_a_search_in_a_suite_asks_too(cloud, tmp_path):
    cloud.most = 2
    (tmp_path / "s.yaml").write_text(
        "jobs:\n- {name: a, kind: find-max, of: model-load, model: llama3-8b, scale: 0.00001,\n"
        "   ready_within: 1s, strategy: all, probe: false}\n"
    )
    (part,) = raydlio.suite(data_dir="d", file="s.yaml", space_budget="1GiB").parts
    assert part.limited_by == "clients"
    assert "replicas=4 or more" in part.answer


def test_the_wait_for_hosts_takes_none_of_a_studys_time(cloud, monkeypatch):
    monkeypatch.setattr("raydlio.launch.cluster.keeping.time", clock := Clock())
    monkeypatch.setattr("raydlio.studies.runner.time", clock)
    monkeypatch.setitem(globals(), "time", clock)
    cloud.boot_s = 600
    found = search(accelerators_per_host=1, max_load=3, max_seconds=60)
    assert (found.max_load, found.limited_by, clock.now) == (3, "max_load", 1200)


class Clock:
    now = 0

    def monotonic(self):
        return self.now

    def sleep(self, seconds):
        self.now += seconds
