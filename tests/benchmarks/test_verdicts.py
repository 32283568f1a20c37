"""The verdicts benchmark draws what it says, and its scoring tells right answers from wrong."""

import os
import time
from collections import Counter
from pathlib import Path
from typing import NamedTuple
from unittest.mock import Mock

import pytest

from benchmarks.verdicts import report, scoring
from benchmarks.verdicts.expected import expected
from benchmarks.verdicts.lanes import outcomes
from benchmarks.verdicts.planter import Planter
from benchmarks.verdicts.playing import Outcome
from benchmarks.verdicts.said import Compared, Said
from benchmarks.verdicts.scenarios import FAULTS, KINDS, Scenario, drawn
from benchmarks.verdicts.scoring import Score
from raydlio import Progress
from tests.support.delays import Behaviour, Spell

CLEARED = "cleared or blamed wrongly"


def said(*causes, **rest):
    return Said(causes=causes, **rest)


def test_a_seed_fixes_each_scenario_whatever_the_count():
    assert drawn(3, 20) == drawn(3, 500)[:20] != drawn(4, 20)


def test_200_scenarios_have_every_kind_with_every_fault_at_every_strength():
    scenarios = drawn(1, 200)
    alone = {(each.kind, each.fault, each.strength) for each in scenarios if each.mode == "alone"}
    assert len(alone) == len(KINDS) * len(FAULTS) * 3
    modes = Counter(each.mode for each in scenarios)
    assert modes == {"alone": 144, "compared": 28, "search": 16, "suite": 12}
    assert all(report.json_line(Outcome(scenario=each, said="")) for each in scenarios)


@pytest.mark.parametrize(
    ("planted", "answer", "misses"),
    [
        ({"fault": "cap"}, said("storage_bandwidth"), []),
        ({"fault": "cap"}, said("none", passed=True), ["passed", CLEARED, "cause wrong"]),
        ({"fault": "cap"}, said("unknown"), ["cause unknown"]),
        ({"fault": "cap"}, said("storage_latency", "storage_bandwidth"), ["cause wrong"]),
        ({"fault": "cap", "busy": True}, said("client_cpu"), [CLEARED, "cause wrong"]),
        ({"fault": "cap", "busy": True}, said("client_cpu", "storage_bandwidth"), []),
        ({"fault": "metadata"}, said("storage_latency"), ["cause wrong"]),
        ({"fault": "metadata", "storage": "s3"}, said("storage_latency"), []),
        ({"fault": "slow_host"}, said("straggler", host="h2"), []),
        ({"fault": "slow_host"}, said("straggler", host="h1"), ["cause wrong"]),
        ({"fault": "outage"}, said("storage_outage", outages=((2.2, 3.9),)), []),
        ({"fault": "outage"}, said("storage_outage", outages=((2.2, 2.0),)), ["cause wrong"]),
        ({"fault": "outage"}, said("storage_outage"), ["cause wrong"]),
        ({"fault": "slowdown"}, said("storage_bandwidth", slowdowns=((2.5, 4),)), []),
        ({"fault": "slowdown"}, said("storage_bandwidth"), ["cause wrong"]),
        ({"fault": "wrong_bytes"}, said(error="/mnt/train/a.npz is wrong"), []),
        ({"fault": "wrong_bytes"}, said(error="/mnt/train/b.npz is wrong"), ["cause unknown"]),
        ({"fault": "wrong_bytes"}, said("none", passed=True), ["passed", "cause wrong"]),
        ({"fault": "errors", "variant": 1}, said("storage_errors", failed_requests=3), []),
        ({"fault": "errors", "variant": 1}, said(error="EIO"), ["cause wrong"]),
        (
            {"fault": "cap", "mode": "search"},
            said("storage_bandwidth", passed=True, answer=2, limited_by="storage"),
            ["passed"],
        ),
    ],
)
def test_a_fault_must_fail_the_run_and_be_named(planted, answer, misses):
    right = expected(Scenario(kind="training", **planted))
    assert scoring.of_fault(right, answer, ["train/a.npz"]).misses == misses


@pytest.mark.parametrize(
    ("kind", "busy", "answer", "misses"),
    [
        ("training", False, said("none", passed=True), []),
        ("training", False, said("client_cpu"), ["healthy accused"]),
        ("training", True, said("client_cpu"), []),
        ("training", True, said("storage_latency"), [CLEARED, "healthy accused"]),
        ("checkpoint", False, said("storage_bandwidth", passed=True), []),
        ("checkpoint", False, said("straggler", passed=True), ["healthy accused"]),
        ("model-load", False, said("none", passed=True, outages=((1, 2),)), ["healthy accused"]),
    ],
)
def test_healthy_storage_may_have_a_limit_but_no_fault(kind, busy, answer, misses):
    right = expected(Scenario(kind=kind, fault="healthy", busy=busy))
    assert scoring.of_healthy(right, answer).misses == misses


def test_a_note_amid_a_run_does_not_count_as_another_run():
    storage, fault = Mock(), Behaviour(latency_s=0.01, outage=Spell(1, 5))
    planter, planted = Planter(storage, fault, spell_in_run=2), []
    for _ in range(3):
        for label in ("starting ranks", "serving", "warning: other work", "serving"):
            planter.progress(Progress(f"part: {label}"))
        planted.append(storage.behave.call_args.args[0])
    assert planted == [Behaviour(latency_s=0.01), fault, Behaviour(latency_s=0.01)]


def test_comparisons_are_scored_in_both_orders():
    worse, better = Compared(True, {"rate": "worse"}), Compared(False, {"rate": "better"})
    same, unsure = Compared(False, {"rate": "same"}), Compared(False, {"rate": "inconclusive"})
    assert scoring.of_unequals(worse, better).misses == []
    assert scoring.of_unequals(worse, worse).misses == ["worse called better"]
    assert scoring.of_unequals(same, same).misses == ["passed", "cause wrong"]
    assert scoring.of_unequals(unsure, unsure).misses == ["cause unknown"]
    assert scoring.of_twins(same, unsure).misses == []
    assert scoring.of_twins(same, better).misses == ["healthy accused"]


@pytest.mark.parametrize(
    ("score", "times", "missed"),
    [
        (Score(cause="unknown"), 1, []),
        (Score(cause="unknown"), 2, ["The planted cause is named"]),
        (Score(false_pass=True), 1, ["Passes that should have missed"]),
        (Score(accused=True), 1, ["Healthy storage accused, or found different from itself"]),
        (None, 1, ["Scenarios that crashed, hung or missed their fault"]),
    ],
)
def test_each_target_can_be_missed(score, times, missed):
    scores = [score] * times + [Score(cause="named", accused=False)] * 19
    done = [Outcome(scenario=drawn(0, 1)[0], score=each, said="") for each in scores]
    assert [figure.what for figure in report.figures(done) if figure.met is False] == missed


class NoStage(NamedTuple):
    folder: Path

    def connect(self):
        pass


def misbehave(stage, scenario):
    if scenario.number == 1:
        raise ValueError("broken")
    if scenario.number == 2:
        os._exit(1)
    if scenario.number == 4:
        time.sleep(600)
    return Outcome(scenario=scenario, score=Score(), said="fine")


def test_a_crash_or_a_hang_is_counted_and_the_rest_still_run(tmp_path):
    *first, hanging = drawn(0, 4)
    raised, died, fine = outcomes(NoStage(tmp_path), first, 1, misbehave)
    assert "broken" in raised.said and "died" in died.said and fine.score
    (hung,) = outcomes(NoStage(tmp_path), [hanging], 1, misbehave, limit_s=1)
    assert "hung" in hung.said and not any((raised.score, died.score, hung.score))
