"""Outages, slowdowns and failed requests in any of several runs, which no mean may hide."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from raydlio.results.base import Outcome, ResultWarning, RunResult
from raydlio.results.search import Search
from raydlio.results.view import View

_NAMES = {
    "outage": "an outage",
    "failed_requests": "failed requests",
    "slowdown": "a slowdown",
    "failed_trial": "a trial whose requests failed",
}
BREAKDOWNS = ("outage", "failed_requests")
"""A run with one of these warnings has fallen short, whatever its figures."""


def warnings_of(results: Sequence[Outcome], noun: str = "run") -> tuple[ResultWarning, ...]:
    """The first of each code, or the first that flatters. Trouble says which run had it."""
    found: dict[str, ResultWarning] = {}
    for number, result in enumerate(results, 1):
        for warning in _own(result):
            if warning.code in _NAMES and len(results) > 1:
                warning = replace(warning, message=f"In {noun} {number}: {warning.message}")
            if warning.code not in found or warning.flatters > found[warning.code].flatters:
                found[warning.code] = warning
    return tuple(found.values())


def troubles(warnings: Iterable[ResultWarning]) -> tuple[ResultWarning, ...]:
    """The gravest first."""
    by_code = {warning.code: warning for warning in warnings}
    return tuple(by_code[code] for code in _NAMES if code in by_code)


def describe(warnings: Iterable[ResultWarning]) -> str:
    """Such as "an outage and a slowdown". Empty if there was no trouble."""
    return " and ".join(_NAMES[warning.code] for warning in troubles(warnings))


def fell_short(view: View) -> bool:
    return view.verdict.tone == "poor" or any(w.code in BREAKDOWNS for w in _own(view.result))


def _own(result: Outcome) -> Iterator[ResultWarning]:
    """Its warnings, and one for any trouble that it only lists."""
    outages = result.outages if isinstance(result, RunResult) else ()
    of_storage = [outage for outage in outages if not outage.clients_paused]
    for warning in result.warnings:
        is_pause = warning.code == "outage" and outages and not of_storage
        yield replace(warning, code="clients_paused") if is_pause else warning
    if isinstance(result, RunResult):
        yield from (ResultWarning("outage", f"{each}.") for each in of_storage[:1])
        yield from (ResultWarning("slowdown", f"{each}.") for each in result.slowdowns[:1])
        if result.failed_requests:
            yield ResultWarning("failed_requests", str(result.failed_requests))
    if isinstance(result, Search):
        for number, trial in enumerate(result.trials, 1):
            if trial.diagnosis.bottleneck == "storage_errors":
                yield ResultWarning("failed_trial", f"In trial {number}: {trial.diagnosis.summary}")
