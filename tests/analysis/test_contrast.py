"""The one comparison, on made-up scores."""

import math
from dataclasses import replace

import numpy as np
import pytest

import raydlio
from raydlio.analysis.contrast import compare
from raydlio.analysis.ratios import ratio_of
from raydlio.metrics.confidence import margin
from raydlio.results.base import ResultWarning
from raydlio.results.figures import SAVE_RATE
from raydlio.results.kinds import find_kind
from raydlio.results.summary import Score, Summary
from raydlio.studies.repeat import Repeated
from raydlio.units import MIB
from tests.support.results import suite_of

SAVE = SAVE_RATE.key
RANK = {"worse": -1, "better": 1}


def side(kind="checkpoint", warnings=(), settings=None, **scores):
    """A list is a figure's runs, and a tuple the checkpoints or epochs of one run."""
    return Summary(
        name="",
        kind=kind,
        title=kind,
        status="completed",
        answer="",
        runs=max(len(each) if isinstance(each, list) else 1 for each in scores.values()),
        scores=tuple(score(values, key) for key, values in scores.items()),
        warnings=tuple(ResultWarning(code, f"The {code}.") for code in warnings),
        settings=settings or {},
    )


def score(values, key=SAVE):
    if isinstance(values, list):
        return Score.of(key, values)
    return replace(Score.of(key, [sum(values) / len(values)]), within_run=values)


def findings(a, b):
    return {each.figure: each.finding for each in compare(a, b, 5).ratios}


def compared(*sides):
    like = suite_of()
    fields = {n: getattr(like, n) for n in ("status", "error", "results_path", "started_at")}
    return raydlio.compare(
        *(Repeated(**fields, ended_at="", runs=(), place="", summary=each) for each in sides)
    )


def drawn(noise, sigma, mean=100.0):
    values = (mean * noise.lognormal(0, sigma, noise.integers(1, 6))).tolist()
    return values if noise.random() < 0.5 else tuple(values)


@pytest.mark.parametrize(("runs", "t"), [(2, 12.706), (5, 2.776), (12, 2.201), (31, 2.042)])
def test_the_margin_is_students(runs, t):
    values = np.arange(runs, dtype=float)
    assert margin(values.tolist()) == pytest.approx(t * values.std(ddof=1) / runs**0.5, rel=2e-3)


@pytest.mark.parametrize(
    ("key", "a", "b", "finding"),
    [
        (SAVE, [100, 101, 99], [80, 81, 79], "worse"),
        (SAVE, [100, 130, 70], [80, 110, 50], "inconclusive"),
        (SAVE, [100, 100.5, 99.5, 100, 100], [100.5] * 5, "within_noise"),
        (SAVE, [100], [100], "inconclusive"),
        (SAVE, [100], [50], "worse"),
        (SAVE, [100], [75], "inconclusive"),
        (SAVE, (100, 101, 99), (75, 76, 74), "worse"),
        (SAVE, [200, 200.5, 199.5, 200, 200], (146, 146), "worse"),
        (SAVE, [185, 185.5, 184.5, 185, 185], (162, 130), "inconclusive"),
        (SAVE, [100, 100, 100], [50, 50, 0.1], "worse"),
        ("max_accelerators", [3, 3], [4, 4], "inconclusive"),
        ("max_accelerators", [3, 3], [5, 5], "better"),
        ("max_accelerators", [4], [0], "worse"),
        ("read_p99_s", [0.01], [0.2], "worse"),
        ("read_p99_s", [0.0001], [0.001], "not_judged"),
        ("operations_per_s", [1, 1], [9, 9], "not_judged"),
    ],
)
def test_a_finding_follows_from_each_sides_own_values(key, a, b, finding):
    assert ratio_of(score(a, key), score(b, key), 5).finding == finding


def test_five_noisy_runs_against_one_slow_one_give_the_ratio_and_how_sure():
    five = side(save_bytes_per_s=[MIB * each for each in (448, 640, 730, 790, 934)])
    one = side(save_bytes_per_s=[186 * MIB])
    found, mirrored = compared(five, one), compared(one, five)
    assert found.summary.startswith("REGRESSION: A is 3.8 times faster than B in Checkpoint save")
    assert mirrored.summary.startswith("B is 3.8 times faster than A")
    assert (found.regressed, mirrored.regressed) == (True, False)
    assert found.figures[0].low < 1 / 3.8 < found.figures[0].high < 0.6


def test_the_runs_that_are_asked_for_do_settle_it():
    found = compared(side(save_bytes_per_s=[100]), side(save_bytes_per_s=[80]))
    runs = found.figures[0].runs_to_settle
    assert f"inconclusive. About {runs} runs of each" in found.summary
    assert ratio_of(score([100] * runs), score([80] * runs), 5).finding == "worse"


def test_lost_headroom_is_said_and_fails_the_gate_unless_it_is_microseconds():
    def light(p50_s, headroom):
        return side("training", au_percent=[99.5], headroom=[headroom], read_p50_s=[p50_s])

    found = compared(light(0.02, 8), light(0.04, 4))
    assert found.regressed and "in Headroom" in found.summary and "from 8x to 4x" in found.summary
    assert not compared(light(0.00002, 8000), light(0.00006, 2500)).regressed


@pytest.mark.parametrize(
    ("key", "a", "b", "finding"),
    [
        (SAVE, 500, 220, "inconclusive"),
        (SAVE, 500, 100, "worse"),
        ("read_p50_s", 0.002, 0.006, "inconclusive"),
        ("read_p50_s", 0.02, 0.04, "worse"),
    ],
)
def test_busy_clients_must_fall_further_behind(key, a, b, finding):
    assert findings(side(**{key: [a]}), side(**{key: [b]})) == {key: "worse"}
    assert (
        findings(side(**{key: [a]}), side(warnings=["client_busy"], **{key: [b]}))[key] == finding
    )


def test_a_side_that_does_less_work_does_not_win_on_latency():
    fast = side("training", au_percent=[99], read_p50_s=[0.02])
    starved = side("training", au_percent=[30], read_p50_s=[0.005])
    assert compare(fast, starved, 5).standing == "worse"
    assert compare(starved, fast, 5).standing == "better"


@pytest.mark.parametrize("code", ["outage", "failed_requests"])
def test_a_breakdown_is_said_first_and_never_wins(code):
    sound = side("training", au_percent=[99], read_p50_s=[0.02])
    broken = side("training", [code], au_percent=[99], read_p50_s=[0.005])
    found, mirrored = compared(sound, broken), compared(broken, sound)
    assert found.summary.startswith("REGRESSION: B had ") and mirrored.summary.startswith("A had ")
    assert (found.workloads[0].standings[1], mirrored.regressed) == ("worse", False)
    assert not compared(broken, broken).regressed


def test_a_slowdown_that_cost_a_figure_is_a_regression_despite_the_spread():
    steady = side(save_bytes_per_s=(100, 100, 100))
    assert compared(steady, side(warnings=["slowdown"], save_bytes_per_s=(100, 100, 10))).regressed


def test_the_headline_names_a_load_that_differs():
    a, b = (
        side(settings={"ranks": n, "checkpoint_folder": f"/{n}"}, save_bytes_per_s=[n])
        for n in (2, 8)
    )
    assert "The loads differ (ranks)" in compared(a, b).summary


def cache(hits, ttft_s, read_s, **settings):
    figures = {"ttft_p99_s": [ttft_s], "read_p50_s": [read_s], "reading_speedup": [1 / read_s]}
    find_kind("kvcache")
    return side("kvcache", settings=settings, hit_percent=[hits], **figures)


def test_a_cache_with_fewer_hits_wins_nothing():
    whole, lossy = cache(50, 1.0, 0.1), cache(10, 0.1, 0.01)
    assert set(findings(whole, lossy).values()) == {"worse", "inconclusive"}
    assert compare(whole, lossy, 5).standing == "worse"
    assert "better" not in findings(whole, cache(48, 0.1, 0.01)).values()


def test_slow_reads_do_not_win_by_the_hits_that_their_queue_brings():
    assert "better" not in findings(cache(40, 0.1, 0.01), cache(52, 5.0, 0.5)).values()


@pytest.mark.parametrize("key", ["requests_per_s", "duration_s", "seed", "trace", "chunk_bytes"])
def test_caches_that_got_different_requests_have_no_winner(key):
    found = compared(cache(50, 0.1, 0.01, **{key: 1}), cache(20, 9.0, 1.0, **{key: 2}))
    assert found.summary == f"No winner: the sides got different requests ({key})."
    assert {each.verdict for each in found.figures} == {"not_judged"}


def test_swapping_the_sides_mirrors_a_comparison():
    noise, keys = np.random.default_rng(1), (SAVE, "read_p50_s", "headroom", "hit_percent")
    mirror = {"better": "worse", "worse": "better"}
    for _ in range(60):
        a, b = (
            side(
                warnings=[c for c in ("outage", "slowdown") if noise.random() < 0.1],
                **{key: drawn(noise, 0.05, noise.uniform(10, 40)) for key in keys},
            )
            for _ in "ab"
        )
        there, back = compare(a, b, 5), compare(b, a, 5)
        assert back.standing == mirror.get(there.standing, there.standing)
        for one, other in zip(there.ratios, back.ratios, strict=True):
            assert other.finding == mirror.get(one.finding, one.finding)
            assert math.isclose(one.low * other.high, 1)
            assert one.runs_to_settle == other.runs_to_settle


def test_worsening_a_value_never_improves_a_finding():
    noise = np.random.default_rng(2)
    for _ in range(300):
        a, b = score(drawn(noise, 0.1)), drawn(noise, 0.1, noise.uniform(40, 200))
        worse = list(b)
        worse[noise.integers(len(b))] *= noise.choice([0.9, 0.5, 0.01])
        before, after = (ratio_of(a, score(each), 5) for each in (b, type(b)(worse)))
        assert RANK.get(after.finding, 0) <= RANK.get(before.finding, 0)
        assert after.high <= before.high * (1 + 1e-6)


@pytest.mark.parametrize("sigma", [0.02, 0.15])
def test_one_system_is_seldom_told_from_itself_by_any_of_its_figures(sigma):
    noise, keys = np.random.default_rng(3), (SAVE, "load_bytes_per_s", "read_p50_s", "read_p99_s")
    pairs = ([side(**{k: drawn(noise, sigma) for k in keys}) for _ in "ab"] for _ in range(200))
    assert sum(compare(a, b, 5).standing in ("better", "worse", "mixed") for a, b in pairs) < 10
