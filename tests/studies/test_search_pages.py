"""What a page and a comparison say of searches, and of runs side by side."""

from dataclasses import fields, replace
from pathlib import Path

import raydlio
from raydlio import compare
from raydlio.kinds.training.search_result import Sweep, TrainingSearch
from raydlio.kinds.training.view.searches import find_max_view
from raydlio.output.html.overview import overview_section
from raydlio.output.html.page import section
from raydlio.results.base import Diagnosis
from raydlio.results.kinds import view_of
from tests.support.results import stored, synthetic, with_figures


def sweep(passed=True):
    search = stored("find-max")
    trials = tuple(
        replace(
            search.trials[0],
            accelerators=count,
            settings={"num_accelerators": count, "reader.read_threads": threads},
            au_percent=10 * threads - count,
            passed=passed,
        )
        for count in (1, 2)
        for threads in (4, 8)
    )
    shared = {field.name: getattr(search, field.name) for field in fields(TrainingSearch)}
    return Sweep(**shared | {"trials": trials}, keys=tuple(trials[0].settings), best=0)


def test_a_sweep_has_a_curve_for_each_other_setting():
    curves = search_section(sweep()).charts[0].figure["data"][:-1]
    assert [(curve["name"], curve["x"], curve["y"]) for curve in curves] == [
        ("read_threads=4", [1, 2], [39, 38]),
        ("read_threads=8", [1, 2], [79, 78]),
    ]


def test_a_sweep_in_which_nothing_passed_looks_it():
    assert [verdict(sweep(passed)).tone for passed in (True, False)] == ["plain", "poor"]


def test_an_unconfirmed_answer_says_so():
    search = replace(stored("find-max"), max_accelerators=2)
    said = [" ".join(verdict(replace(search, confirmed=c)).paragraphs) for c in (True, False)]
    assert ["Not confirmed" in text for text in said] == [False, True]


def test_a_trial_that_read_ahead_carried_over_the_bar_is_no_pass():
    trial = with_figures(stored(), au_percent=99, meets_au_bar=True)
    trial = with_figures(trial, "evidence", sustained_percent=60)
    found = verdict(replace(trial, warnings=(), diagnosis=Diagnosis("storage_bandwidth", ())))
    assert found.tone == "poor" and "only by reading ahead" in found.headline


def test_a_sweep_has_the_settings_of_the_trial_that_gives_its_figures():
    config = compare(sweep(), replace(sweep(), best=3)).config
    assert {each.key: (each.a, each.b) for each in config} == {
        "reader.read_threads": (4, 8),
        "ranks": (1, 2),
    }
    keys = [each.key for each in compare(sweep(), stored()).config]
    assert "ranks" in keys and not [key for key in keys if key.startswith("versions")]


def test_two_storages_at_the_same_sizes_have_a_curve_each():
    runs = [synthetic(["h1"], ranks, 2) for ranks in (2, 8)]

    def curves(*places):
        results = [replace(runs[n % 2], data_dir=place) for n, place in enumerate(places)]
        return [curve["x"] for curve in overview(results).charts[0].figure["data"][:-1]]

    assert curves("/a", "/a", "/b", "/b") == [[2, 8], [2, 8]]
    assert curves("/small", "/large") == [[2, 8]]


def verdict(result):
    return view_of(result).verdict


def search_section(search):
    return section(view_of(search))


def overview(results):
    return overview_section([view_of(result) for result in results])


def test_a_search_that_never_tried_one_accelerator_does_not_say_that_one_fails():
    found = raydlio.load_result(Path(__file__).parents[1] / "results/format_1/find-max")
    failed = replace(found.trials[0], accelerators=4, passed=False)
    cut_short = replace(found, trials=(failed,), max_accelerators=0, limited_by="time")
    assert find_max_view(cut_short).answer.endswith(
        "4 accelerators; there was no time to try fewer"
    )
