"""The judge, held to a model of storage whose fault is known."""

import random
from dataclasses import replace

import pytest

from raydlio.analysis.judge import judge
from raydlio.metrics.operations import HostCpu
from raydlio.results.base import Diagnosis
from tests.support.made_up import IDLE, Model, case_of, histogram_of

CROWDED = [HostCpu("h0", 1, 2, ranks_cores=0.1, others_share=0.95)]
STARVED = replace(IDLE, running_cores=0.4, queued_cores=3)

FAULTS = {
    "a cap": ("storage_bandwidth", lambda d: {"bytes_per_s": d.uniform(2e6, 1e7)}),
    "latency": ("storage_latency", lambda d: {"latency_s": d.uniform(0.1, 0.4)}),
    "a tail": ("storage_latency", lambda d: {"tail_share": 0.05, "tail_s": d.uniform(0.8, 1.5)}),
    "slow opens": ("storage_metadata", lambda d: {"open_s": d.uniform(0.1, 0.4)}),
    "a slow host": ("straggler", lambda d: {"slow_host_s": d.uniform(0.1, 0.4)}),
    "an outage": ("storage_outage", lambda d: {"outage": (2, d.uniform(6, 7))}),
    "a slowdown": ("storage_slowdown", lambda d: {"slowdown": (2, 99, d.uniform(2e6, 4e6))}),
}


@pytest.mark.parametrize("needed", [None, 2.5e7], ids=["as fast as it can", "with a need"])
@pytest.mark.parametrize("seed", range(4))
@pytest.mark.parametrize(("bottleneck", "fault"), FAULTS.values(), ids=FAULTS)
def test_the_planted_cause_is_named(bottleneck, fault, seed, needed):
    model = Model(
        **{"latency_s": 0.025, "bytes_per_s": 6e7, "seed": seed} | fault(random.Random(seed))
    )
    found = judge(case_of(model, needed=needed, cpu=CROWDED if seed % 2 else ()))
    assert found.bottleneck == bottleneck, found
    assert found.host == ("h1" if bottleneck == "straggler" else None)
    assert found.summary and found.next_step


@pytest.mark.parametrize("seed", range(20))
def test_a_setting_is_advised_only_if_it_helps(seed):
    draw = random.Random(seed)
    model = Model(draw.choice([0.02, 0.1, 0.4]), draw.choice([1e6, 4e6, 2e7]), seed=seed)
    case = case_of(model, 4, depth=draw.choice([1, 4]))
    found = judge(case)
    best = case_of(model, 4, depth=found.settings.get("concurrency", 16 * case.depth.in_flight))
    if found.settings:
        assert best.bytes_per_s > 1.15 * case.bytes_per_s
        assert f"--concurrency {found.settings['concurrency']}" in found.next_step
    else:
        assert best.bytes_per_s < 1.6 * case.bytes_per_s and found.bottleneck == "storage_bandwidth"


def test_a_run_at_its_cap_on_busy_clients_is_limited_by_the_storage():
    shortage = "On average 0.9 threads of a rank were waiting for a CPU."
    found = judge(case_of(Model(bytes_per_s=2e6), needed=3e7, shortage=shortage, cpu=CROWDED))
    assert (found.bottleneck, found.also) == ("storage_bandwidth", ())
    assert "Other programs took 95% of the CPU time of h0." in found.evidence


def test_when_both_fall_short_both_are_named():
    late = Diagnosis("client_cpu", ("Sleeps ran over.",), "The clients.", "Stop the others.")
    found = judge(case_of(Model(bytes_per_s=2e6), needed=3e7), late)
    assert (found.bottleneck, found.also) == ("storage_bandwidth", ("client_cpu",))
    assert "clients' CPUs fell short as well" in found.summary and "Stop the" in found.next_step


def test_a_level_that_the_clients_set_is_not_the_storages():
    case = case_of(Model(bytes_per_s=2e7), cpu_of=lambda depth: STARVED, cpu=CROWDED)
    found = judge(case)
    assert found.bottleneck == "client_cpu" and "Stop the other programs on h0" in found.next_step


def test_one_rank_on_a_host_is_never_told_to_have_fewer():
    alone = [HostCpu("h0", 1, 2, ranks_cores=1.9, others_share=0)]
    found = judge(case_of(Model(bytes_per_s=2e7), cpu_of=lambda depth: STARVED, cpu=alone))
    assert found.next_step == "Use hosts with more or faster cores."


def test_a_deeper_queue_that_was_slower_is_not_advised():
    case = case_of(Model(bytes_per_s=4.8e6), needed=6e6)
    probe = replace(case.probe, wide=replace(case.probe.wide, bytes_per_s=3.5e6))
    found = judge(replace(case, probe=probe))
    assert (found.bottleneck, found.settings) == ("storage_bandwidth", {})
    assert "in flight" not in found.next_step


@pytest.mark.parametrize("needed", [None, 2e7])
def test_a_storage_that_gives_far_more_than_the_run_took_is_not_short_of_bandwidth(needed):
    slow, quick = (case_of(Model(0.001, rate), 1, needed=needed) for rate in (2.4e6, 2e8))
    probe = quick.probe or case_of(Model(0.001, 2e8), 1).probe
    assert (
        judge(replace(slow, probe=probe, requests_are_alike=False)).bottleneck
        != "storage_bandwidth"
    )


def test_without_a_probe_it_does_not_guess():
    for model in (Model(bytes_per_s=2e6), Model(0.3)):
        assert judge(replace(case_of(model), probe=None)).bottleneck == "unknown"


def test_what_the_page_cache_served_says_nothing_of_the_storage():
    found = judge(case_of(Model(bytes_per_s=2e6), cached_share=0.5))
    assert found.bottleneck == "unknown" and "untested" in found.summary


def test_no_depth_is_advised_on_a_probe_that_found_the_storage_warmer():
    cold, warm = case_of(Model(open_s=0.3), needed=2e7), case_of(Model(open_s=0.1), needed=2e7)
    assert judge(cold).settings
    found = judge(replace(cold, probe=warm.probe))
    assert (found.bottleneck, found.settings) == ("storage_metadata", {})


@pytest.mark.parametrize(("cores", "bottleneck"), [(0.3, "client_cpu"), (0.02, "unknown")])
def test_a_crowded_host_is_blamed_only_by_ranks_that_had_work_to_do(cores, bottleneck):
    slow, quick = (case_of(Model(0.001, rate), 1, cpu=CROWDED) for rate in (2e7, 6e7))
    case = replace(slow, probe=quick.probe, running_cores=cores, operation="write")
    assert judge(case).bottleneck == bottleneck


def _with_hosts(case, *durations_s):
    hosts = zip(case.hosts, durations_s, strict=True)
    return replace(case, hosts=[replace(host, histogram=histogram_of(s)) for host, s in hosts])


def test_a_slow_host_is_named_though_read_ahead_serves_most_of_its_reads():
    case, ahead = case_of(Model(bytes_per_s=6e7)), [1e-5] * 800
    found = judge(_with_hosts(case, ahead + [0.01] * 200, ahead + [0.1] * 200))
    assert (found.bottleneck, found.host) == ("straggler", "h1")


def test_a_few_outliers_on_one_host_do_not_make_it_a_straggler():
    case, usual = case_of(Model(bytes_per_s=6e7)), [0.025] * 40
    assert judge(_with_hosts(case, usual, usual + [1.0] * 6)).bottleneck != "straggler"


def test_the_reads_that_read_ahead_missed_are_no_tail_at_a_cap():
    case, reads_s = case_of(Model(bytes_per_s=2e6), needed=3e7), [1e-5] * 800 + [0.15] * 200
    narrow, wide = (replace(p, median_s=1e-5) for p in (case.probe.narrow, case.probe.wide))
    case = replace(case, probe=replace(case.probe, narrow=narrow, wide=wide))
    assert judge(_with_hosts(case, reads_s, reads_s)).bottleneck == "storage_bandwidth"


def test_latency_is_named_on_busy_clients_though_the_probe_moved_more_with_each_request():
    case = case_of(Model(latency_s=0.1, bytes_per_s=6e8), cpu=CROWDED)
    case = replace(case, hosts=[replace(host, bytes=host.bytes // 2) for host in case.hosts])
    assert judge(case).bottleneck == "storage_latency"


@pytest.mark.parametrize("needed", [None, 2e7])
def test_slow_first_reads_are_not_put_down_to_the_cpu_that_a_warm_probe_lacked(needed):
    warm = case_of(Model(0.01, 6e9), 1, cpu_of=lambda depth: STARVED)
    found = judge(replace(case_of(Model(0.3, 6e9), needed=needed), probe=warm.probe))
    assert found.bottleneck == "storage_latency" and "first read" in found.summary
