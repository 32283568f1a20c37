import math

import pytest

from raydlio.studies.search.algorithm import Counts, TrialOutcome, bracket, next_attempt


def search(share_of_bar, ceiling=10**6, expected=None):
    outcomes = []
    while attempt := next_attempt(outcomes, Counts(expected), ceiling):
        assert 1 <= attempt.load <= ceiling and len(outcomes) < 100
        share = share_of_bar(*attempt)
        outcomes.append(TrialOutcome(*attempt, share >= 1, share))
    best, _ = bracket(outcomes)
    return best.load if best else 0, outcomes


any_shortfall = pytest.mark.parametrize(
    "shortfall",
    [lambda k, n: k / n, lambda k, n: 0.999, lambda k, n: 0.01, lambda k, n: (k / n) ** 3],
    ids=["saturates", "barely fails", "collapses", "thrashes"],
)


@any_shortfall
def test_the_answer_is_exact_confirmed_and_within_the_budget(shortfall):
    for most in [*range(1, 140), 511, 512, 513, 1024]:
        answer, outcomes = search(lambda n, _, k=most: 1.1 if n <= k else shortfall(k, n))
        assert answer == most
        assert outcomes[-1][:3] == (most, True, True)
        assert len(outcomes) <= 2 * math.log2(most) + 3


def test_saturated_storage_is_found_soon_after_the_first_failure():
    _, outcomes = search(lambda n, _: 100.5 / n)
    assert [each.load for each in outcomes] == [2, 4, 8, 16, 32, 64, 128, 100, 101, 100]


@pytest.mark.parametrize("ceiling", [1, 2, 3, 100])
def test_the_ceiling_is_the_answer_if_nothing_fails(ceiling):
    answer, outcomes = search(lambda *_: 1.1, ceiling)
    assert answer == ceiling and outcomes[-1].confirming


def test_storage_that_feeds_none_gives_zero():
    assert search(lambda *_: 0.5)[0] == 0


def test_a_burst_that_fools_short_trials_does_not_fool_the_search():
    answer, outcomes = search(lambda n, confirming: (20.5 if confirming else 50.5) / n)
    assert answer == 20
    assert [each.load for each in outcomes if each.confirming] == [50, 20, 21]


@any_shortfall
@pytest.mark.parametrize("fooled", [2, 7, 50, 64])
def test_after_a_failed_confirmation_the_answer_is_still_exact(shortfall, fooled):
    for most in range(fooled):

        def share(count, confirming, most=most):
            limit = most if confirming else fooled
            return 1.1 if count <= limit else shortfall(limit, count)

        answer, outcomes = search(share)
        long = [each for each in outcomes if each.confirming]
        assert len(long) - 1 <= math.ceil(math.log2(fooled)) + 3
        if any(each.passed for each in long) or not answer:
            assert answer == most
        else:
            assert long[-1][:3] == (answer + 1, True, False)


@pytest.mark.parametrize(
    ("expected", "most", "loads"),
    [(0.3, 0.3, [1]), (100.5, 100.5, [101, 100, 100]), (100.5, 80.5, [101, 80, 81, 80])],
)
def test_a_good_prediction_saves_trials(expected, most, loads):
    _, outcomes = search(lambda n, _: most / n, expected=expected)
    assert [each.load for each in outcomes] == loads


@any_shortfall
@pytest.mark.parametrize("expected", [0.1, 7, 1000])
def test_a_wrong_prediction_changes_no_answer(shortfall, expected):
    for most in range(70):
        answer, outcomes = search(
            lambda n, _, k=most: 1.1 if n <= k else shortfall(k, n), expected=expected
        )
        assert answer == most and len(outcomes) <= 16
