"""Which trial a sweep names, and its trials as a table."""

import itertools
from dataclasses import replace
from pathlib import Path

import pyarrow as pa
import pytest

import raydlio
from raydlio.results.search import Search
from raydlio.runner.cheapest import cheapest
from tests.support import jobs
from tests.support.workloads import tiny

STORED = sorted(Path(__file__).parents[1].glob("released/**/search.json"))


@pytest.mark.parametrize(
    "settings",
    [
        [{"a.threads": 0}, {"a.threads": 4}, {"a.threads": -1}, {"a.threads": None}],
        [{"pin": False}, {"pin": True}],
        [{"a.prefetch": 8, "z.num_workers": 2}, {"z.num_workers": 4, "a.prefetch": 2}],
        [{"num_client_hosts": 1, "a.workers": 8}, {"num_client_hosts": 2, "a.workers": 1}],
    ],
)
def test_the_first_of_these_is_the_cheapest_in_any_order(settings):
    for order in itertools.permutations(settings):
        assert [order[index] for index in cheapest(range(len(order)), order)] == settings[:1]


@pytest.fixture
def swept(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    given = {"data_dir": "null://", "num_accelerators": 1, "steps": 3, "probe": False}
    with jobs.without_ray():
        workload = tiny().override({"metric.au": 1e-6})
        return raydlio.sweep(workload, {"reader.read_threads": [8, 2, 4]}, **given)


def test_own_readers_get_the_fewest_threads_that_pass(swept):
    assert (swept.best, swept.best_flags) == (1, "--params reader.read_threads=2")


def test_a_saved_sweep_gives_its_trials_as_a_table(swept):
    table = raydlio.load_result(swept.results_path).trials_table
    assert table.select(["trial", "reader.read_threads", "passed"]).to_pydict() == {
        "trial": [1, 2, 3],
        "reader.read_threads": [8, 2, 4],
        "passed": [True] * 3,
    }
    assert table["busy_percent"].type == pa.float64()
    assert replace(swept, trials=()).trials_table.num_rows == 0


def test_values_of_any_type_and_text_fit_the_table_and_the_notebook(swept):
    values = zip(swept.trials, (1, "<script>", [2]), strict=True)
    trials = tuple(replace(trial, settings={"<i>": value}) for trial, value in values)
    odd = replace(swept, keys=("<i>",), trials=trials)
    assert odd.trials_table["<i>"].to_pylist() == ["1", "<script>", "[2]"]
    markup = odd._repr_mimebundle_()["text/html"]
    assert "<td>&lt;script&gt;</td>" in markup and "<th>&lt;i&gt;</th>" in markup
    assert "<script>" not in markup and "TRIAL" not in markup


def test_every_released_search_has_a_table():
    searches = [raydlio.load_result(path.parent, expect=Search) for path in STORED]
    assert {"find-max", "find-max-rate", "sweep"} <= {each.kind for each in searches}
    for each in searches:
        assert each.trials_table["passed"].to_pylist() == [trial.passed for trial in each.trials]
        assert each._repr_mimebundle_()["text/html"].count("<tr>") == len(each.trials) + 1
