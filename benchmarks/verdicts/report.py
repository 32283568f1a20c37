"""The figures of all scenarios, and a line for each."""

import json
from dataclasses import asdict

from benchmarks.common.figure import Figure
from benchmarks.verdicts import planting
from benchmarks.verdicts.expected import expected

_NEVER = {
    "false_pass": "Passes that should have missed",
    "worse_called_better": "The worse system called better",
    "cleared_or_blamed": "The storage cleared or blamed wrongly",
}
_UNDER_5_PERCENT = 4.999


def figures(outcomes):
    scores = [outcome.score for outcome in outcomes if outcome.score]

    def judged(name):
        return [value for score in scores if (value := getattr(score, name)) is not None]

    yield Figure("Scenarios", len(outcomes))
    yield Figure(
        "Scenarios that crashed, hung or missed their fault", len(outcomes) - len(scores), at_most=0
    )
    for name, what in _NEVER.items():
        if values := judged(name):
            yield Figure(what, sum(values), f"of {len(values)}", at_most=0)
    if causes := judged("cause"):
        yield _share("The planted cause is named", causes.count("named"), causes, at_least=95)
        yield Figure("It is said to be unknown", causes.count("unknown"), f"of {len(causes)}")
        yield Figure(
            "A wrong cause is named", causes.count("wrong"), f"of {len(causes)}", at_most=0
        )
    if accused := judged("accused"):
        what = "Healthy storage accused, or found different from itself"
        yield _share(what, sum(accused), accused, at_most=_UNDER_5_PERCENT)
    if helped := judged("advice_helped"):
        yield _share("Advice that improved the figure", sum(helped), helped, at_least=90)


def misses_of(outcome):
    return outcome.score.misses if outcome.score else ["not scored"]


def line(outcome):
    scenario = outcome.scenario
    return (
        f"{scenario.number}. {', '.join(misses_of(outcome)).upper() or 'right'}: {scenario} | "
        f"planted: {_planted(scenario)} | expected: {_expected(scenario)} | said: {outcome.said}"
    )


def json_line(outcome):
    scenario = outcome.scenario
    words = {"planted": _planted(scenario), "expected": _expected(scenario)}
    return json.dumps(asdict(outcome) | words | {"misses": misses_of(outcome)})


def _share(what, count, values, **target):
    return Figure(what, 100 * count / len(values), f"%, {count} of {len(values)}", **target)


def _planted(scenario):
    return planting.described(planting.planted(scenario))


def _expected(scenario):
    if scenario.mode != "compared":
        return str(expected(scenario))
    return (
        "no difference" if scenario.fault == "healthy" else "B regressed, and is better in nothing"
    )
