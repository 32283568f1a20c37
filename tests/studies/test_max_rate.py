"""The search for the highest request rate."""

import pytest

import raydlio
from raydlio.studies.search.algorithm import Rates, TrialOutcome, bracket, next_attempt


def search(short_limit, long_limit, expected=None):
    trials = []
    while attempt := next_attempt(trials, Rates(expected), 2**20):
        load, confirming = attempt
        passed = load <= (long_limit if confirming else short_limit)
        trials.append(TrialOutcome(load, confirming, passed, 0))
    return bracket(trials)[0]


@pytest.mark.parametrize("limit", [0.07, 0.9, 1, 3.3, 700])
@pytest.mark.parametrize("expected", [None, 0.5, 3, 900])
def test_the_answer_is_confirmed_and_within_a_tenth(limit, expected):
    best = search(limit, limit, expected)
    assert best.confirming
    assert limit / 1.1 <= best.load <= limit


def test_a_longer_trial_overrules_short_ones():
    best = search(10, 7)
    assert best.confirming
    assert 7 * 0.8 <= best.load <= 7
    assert search(0, 0) is None


def test_a_bar_below_the_prefill_time_does_not_blame_the_storage(cluster, raydlio_cli):
    words = (
        "find-max -m llama3.1-8b --cache-dir c -na 1 --ttft 1ms --trial-seconds 0.2 --scale 1e-4"
    )
    done = raydlio_cli(*words.split(), "--max-seconds", 0.1, "--strict", "--json")
    assert (done.status, done.json["max_requests_per_s"]) == (3, 0), done.stderr
    found = raydlio.load_result(done.json["results_path"])
    assert (found.limited_by, found.trials[0].passed) == ("time", False)
    raydlio.report(found.results_path)
