"""`find-max`: the highest load of any kind that still meets its bar."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import replace
from functools import partial
from typing import Any

from raydlio.errors import RaydlioError, UsageError
from raydlio.results.base import RecordFields
from raydlio.results.outside import DataRead
from raydlio.results.search import LimitSearch
from raydlio.results.troubles import troubles, warnings_of
from raydlio.runner.benchmark import Benchmark, Planned
from raydlio.runner.other_work import SHARED_HOSTS
from raydlio.runner.run import Run
from raydlio.runner.settings import SearchSettings
from raydlio.runner.trials import CONFIRMING_LENGTH, Answer, Ceiling, Tried
from raydlio.studies.runner import Study, StudyRunner
from raydlio.studies.search.algorithm import (
    Attempt,
    Counts,
    Rates,
    Scale,
    TrialOutcome,
    bracket,
    next_attempt,
)
from raydlio.studies.search.hosts import SearchHosts
from raydlio.studies.search.trials import run_trial

_UNKNOWN_SHARE = 0.5  # Failed requests tell nothing of the capacity, so the load is halved.
_OUT_OF_TIME = Ceiling(0, "time", "the time ran out before the search did")


class FindMax(Study[LimitSearch]):
    settings: SearchSettings

    def __init__(
        self, kind: Benchmark[Any, Any], settings: SearchSettings, grace_s: float = 0
    ) -> None:
        """While no trial has passed, it may go on for `grace_s` after its `max_seconds`."""
        assert kind.load
        self._grace_s = grace_s
        self._kind, self._axis = kind.name, kind.load(settings, kind.job)
        settings = self._axis.settings  # The kind may have settled how ranks are placed.
        expected = settings.expected_load and settings.expected_load / self._axis.unit
        self._scale: Scale = Counts(expected) if self._axis.is_count else Rates(expected)
        self._smallest = self._axis.job(1, 1)  # Refuses what it can before a cluster starts.
        name, workload = f"{self._smallest.name[:50]}-find-max", self._smallest.workload
        super().__init__(settings, name, workload, settings.max_seconds)
        self._done: list[Tried[Any]] = []
        self._counted: list[Tried[Any]] = []
        """Without those that fell short for lack of hosts which have come since."""
        self._hosts = SearchHosts(settings, self._axis)
        self._ceilings: dict[float, Ceiling] = {}
        """Free memory changes, so the latest may not be the one that held."""
        self._stopped_by: Ceiling | None = None

    def planned(self) -> Planned:
        setting, bar = self._axis.setting, self._axis.bar()
        text = f"{self._kind}: it would raise {setting} for as long as a trial holds {bar}."
        return Planned({"of": self._kind, "setting": setting, "bar": bar}, text)

    def data_read(self) -> Iterable[DataRead]:
        return self._smallest.data_read()

    def direct(self, runner: StudyRunner) -> None:
        axis, done = self._axis, self._done
        while attempt := self._next(runner):
            load, confirming = attempt
            length = CONFIRMING_LENGTH if confirming else 1
            grace_s = 0 if any(each.passed for each in done) else self._grace_s
            if done and not runner.has_time_for(axis.expected_s(load, length, done[-1]) - grace_s):
                self._stopped_by = _OUT_OF_TIME
                return
            try:
                run = Run(self._hosts.settings(), partial(axis.job, load, length))
            except UsageError:
                if not (done and axis.too_large):
                    raise
                self._stopped_by = axis.too_large
                return
            described = axis.describe(load) + ", to confirm" * confirming
            try:
                tried = run_trial(
                    runner, run, described, axis.passes, done, load=load, confirming=confirming
                )
            except RaydlioError as error:
                if not axis.lowers_ceiling(load, error):
                    raise
                runner.session.observer.note(f"note: {error.message}")
                continue
            done.append(tried)
            self._counted.append(tried)

    def conclude(self, fields: RecordFields) -> LimitSearch:
        answer = self._answer() if fields["status"] == "completed" else None
        search = self._axis.record(fields, self._kind, self._done, answer)
        if answer and not answer.best:
            search = replace(search, summary=search.summary_without_answer())
        # Whichever trials a kind takes its warnings from, trouble in any of them is kept.
        said = {warning.code for warning in search.warnings}
        every = warnings_of([each.result for each in self._done], "trial")
        found = (*troubles(every), *(each for each in every if each.code == SHARED_HOSTS))
        return replace(
            search, warnings=(*search.warnings, *(w for w in found if w.code not in said))
        )

    def _next(self, runner: StudyRunner) -> Attempt | None:
        """First gets more hosts, while the clients are the limit and more are to be had."""
        axis, hosts, scale = self._axis, self._hosts, self._scale
        hosts.hold(runner, lambda: axis.ceiling(runner.session, self._done))
        while True:
            self._forget([each for each in self._counted if hosts.has_outgrown(each)])
            ceiling, outcomes = axis.ceiling(runner.session, self._done), self._outcomes()
            wished = next_attempt(outcomes, scale, max(ceiling.load, ceiling.with_more_hosts))
            if not hosts.grow(wished.load if wished else 0, ceiling, self._bracket()[1]):
                self._ceilings[ceiling.load] = ceiling
                return next_attempt(outcomes, scale, ceiling.load)
            self._ceilings = {k: c for k, c in self._ceilings.items() if not c.with_more_hosts}

    def _forget(self, trials: list[Tried[Any]]) -> None:
        """A long trial that passed only just below one of these confirms no answer any more."""
        left = [each for each in self._counted if each not in trials]
        if trials and not any(each.confirming and not each.passed for each in left):
            left = [each for each in left if not each.confirming]
        self._counted = left

    def _outcomes(self) -> list[TrialOutcome]:
        def share(result: Any) -> float:
            return _UNKNOWN_SHARE if result.error else self._axis.share_of_bar(result)

        return [
            TrialOutcome(t.load, t.confirming, t.passed, share(t.result)) for t in self._counted
        ]

    def _bracket(self) -> tuple[Tried[Any] | None, Tried[Any] | None]:
        outcomes = self._outcomes()
        best, failed = (each and self._counted[outcomes.index(each)] for each in bracket(outcomes))
        return best, failed

    def _answer(self) -> Answer[Any]:
        best, failed = self._bracket()
        most, refusal = best.load if best else 0, self._hosts.refusal
        reached = max((c for c in self._ceilings.values() if c.load <= most), default=None)
        bound = self._stopped_by or reached if failed else reached or self._stopped_by
        if failed and (not bound or self._scale.are_neighbours(most, failed.load)):
            limit, reason = self._axis.limit_of(failed.diagnosis), None
            if refusal and self._hosts.lacked_hosts(failed):
                load = self._axis.describe(failed.load)
                reason = f"the clients ran out: at {load} they fell behind, and {refusal}"
            return Answer(best=best, failed=failed, limit=limit, reason=reason)
        assert bound
        reason = bound.reason
        if bound.with_more_hosts:
            reason += f", and {refusal}" if refusal else "; add hosts"
        return Answer(best=best, failed=failed, limit=bound.limit, reason=reason)
