import json
from dataclasses import replace

import pytest

from raydlio import UsageError, compare
from raydlio.cli.main import main
from raydlio.results.base import ResultWarning
from tests.support.results import saved, stored, unfinished, with_figures


def training(au_percent):
    epochs = tuple(replace(each, au_percent=au_percent) for each in stored().train.epochs)
    return with_figures(stored(), au_percent=au_percent, epochs=epochs)


def change(comparison, figure="au_percent"):
    return next(each for each in comparison.figures if each.figure == figure)


@pytest.mark.parametrize("kind", ["training", "checkpoint", "find-max"])
def test_a_result_does_not_differ_from_itself(kind):
    comparison = compare(stored(kind), stored(kind), tolerance=0)
    assert (comparison.regressed, comparison.config) == (False, ())
    assert {each.change_percent for each in comparison.figures} == {0}


@pytest.mark.parametrize(
    ("au_percent", "verdict"),
    [(98.5, "within_tolerance"), (93.0, "inconclusive"), (80.0, "regressed")],
)
def test_the_same_needs_an_interval_inside_the_tolerance(au_percent, verdict):
    comparison = compare(training(99), training(au_percent))
    assert change(comparison).verdict == verdict
    assert comparison.regressed == (verdict == "regressed")
    assert comparison.may_have_regressed == (verdict != "within_tolerance")


def test_one_epoch_has_no_spread():
    single = with_figures(training(90), epochs=stored().train.epochs[:1])
    assert change(compare(single, training(90))).within_spread is None


def test_a_baseline_of_zero_has_no_percentage():
    found = change(compare(training(0), training(50)))
    assert (found.change_percent, found.verdict) == (None, "improved")


def test_slower_loads_and_fewer_accelerators_are_regressions():
    before = stored("checkpoint")
    rate = before.checkpoint.load_bytes_per_s / 4
    loads = tuple(
        replace(each, duration_s=4 * each.duration_s, bytes_per_s=each.bytes_per_s / 4)
        for each in before.checkpoint.loads
    )
    after = with_figures(before, "checkpoint", load_bytes_per_s=rate, loads=loads)
    assert compare(before, after).summary.startswith(
        "REGRESSION: A is 4.0 times faster than B in Checkpoint load (95% interval: "
    )
    many, fewer, few = (
        replace(stored("find-max"), max_accelerators=count, limited_by="storage")
        for count in (9, 8, 6)
    )
    assert (compare(many, fewer).regressed, compare(many, few).regressed) == (False, True)


def test_an_answer_that_the_storage_did_not_limit_is_pointed_out():
    a, b = (replace(stored("find-max"), limited_by=limit) for limit in ("storage", "dataset"))
    notes = [note for note in compare(a, b).notes if "limited" in note]
    assert notes == ["B was limited by dataset, so its storage may feed more."]


@pytest.mark.parametrize(("p50_s", "regressed"), [(0.01, True), (0.0001, False)])
def test_doubled_latency_fails_the_gate_unless_it_is_microseconds(p50_s, regressed):
    a, b = (
        with_figures(stored(), "evidence", latency=replace(stored().evidence.latency, p50_s=each))
        for each in (p50_s, 2 * p50_s)
    )
    assert compare(a, b).regressed == regressed


def test_changed_settings_and_new_doubts_are_listed():
    before, after = stored(), stored()
    after.workload["reader"]["read_threads"] = 16
    after = replace(
        after, data_dir="s3://new", warnings=(ResultWarning("page_cache", "All cached."),)
    )
    comparison = compare(before, after)
    assert {each.key: each.b for each in comparison.config} == {
        "data_dir": "s3://new",
        "reader.read_threads": 16,
    }
    assert "B warns [page_cache]: All cached." in comparison.notes


def test_what_cannot_be_compared_is_refused():
    with pytest.raises(UsageError, match="no baseline"):
        compare(unfinished(), stored())
    with pytest.raises(UsageError, match="no figure in common"):
        compare(stored(), stored("checkpoint"))


@pytest.mark.parametrize(
    ("b", "words", "status"),
    [
        (80, [], 3),
        (80, ["--tolerance", "12%"], 0),
        (90, [], 0),
        ("failed", ["--tolerance", "100"], 3),
        ("interrupted", [], 3),
        (80, ["--tolerance", "nan"], 2),
        (80, ["--tolerance", "-1"], 2),
        (80, ["--tolerance", "some"], 2),
    ],
)
def test_the_command_tells_by_its_status(tmp_path, capsys, b, words, status):
    results = (training(90), unfinished(b) if isinstance(b, str) else training(b))
    paths = [str(saved(result, tmp_path)) for result in results]
    assert main(["compare", *paths, "--json", *words]) == status
    printed = capsys.readouterr()
    assert json.loads(printed.out).get("regressed") == {0: False, 3: True, 2: None}[status]
    assert ("REGRESSION" in printed.err) == (status == 3)
