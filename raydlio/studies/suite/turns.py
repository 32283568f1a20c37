"""A part of a suite while it runs, and which part is to run next."""

from __future__ import annotations

import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from raydlio.results.base import Record, Status
from raydlio.results.kinds import view_of
from raydlio.results.ranges import log, log_range, nearest
from raydlio.results.summary import Score, Summary, summarize
from raydlio.results.troubles import troubles, warnings_of
from raydlio.runner.fitting import Part, Room
from raydlio.studies.job_file import folder_of
from raydlio.studies.suite.plan import SuiteJob

MOST_RUNS = 30
_SURE = 0.05  # As a natural logarithm, to each side. It is the default tolerance of `compare`.
_OF_A_BOUND = 0.5  # The doubt of a search that ran out of time, which is above that of one run.
_WELL_BELOW = 0.25
_REMOVING_SHARE = 0.3  # Of the time that writing the data took.


@dataclass(eq=False)
class RunningPart:
    job: SuiteJob
    part: Part[Any]
    room: Room
    results: list[Record] = field(default_factory=list)
    summary: Summary | None = None
    """None until its first turn has ended."""
    slowest_s: float = 0.0
    preparing_s: float = 0.0
    has_data: bool = False
    """Whether its folder holds what it last wrote."""

    @property
    def folder(self) -> str:
        return folder_of(self.job.name)

    @property
    def is_prepared(self) -> bool:
        return self.has_data and self.part.has_input and self.part.growth == 1

    @property
    def turn_s(self) -> float:
        """What a further run is expected to take."""
        preparing_s = 0 if self.is_prepared else (1 + _REMOVING_SHARE) * self.preparing_s
        return self.part.growth * (self.slowest_s + preparing_s)

    @property
    def removing_s(self) -> float:
        return _REMOVING_SHARE * self.preparing_s * self.is_prepared

    def settings(self, search_s: float) -> Any:
        """A search begins where the last one ended, or else where the ceiling predicts."""
        part = self.part
        if not self.job.is_search:
            return part.settings
        expected = part.settings.expected_load
        view = view_of(self.results[-1]) if self.results else None
        for last in view.figures[:1] if view and view.limited_by != "dataset" else ():
            expected = last.value * (_WELL_BELOW if last.bound == "fewer than" else 1)
        return replace(
            part.settings,
            expected_load=expected or part.expected_load(self.room.speed),
            trial_seconds=part.trial_seconds(self.room),
            max_seconds=max(1, search_s),
        )

    def sum_up(self, failure: Summary | None) -> None:
        part, results = self.part, self.results
        part.review(results)
        if failure or not results:
            ended = failure or unfinished(self.job, "interrupted", "Interrupted")
            warnings = (*troubles(warnings_of(results)), *ended.warnings)
            self.summary = replace(ended, runs=len(results), warnings=warnings)
            return
        summary = summarize([part.scored(view_of(each)) for each in results], self.job.name)
        warnings = (*part.warnings, *summary.warnings)
        self.summary = replace(summary, warnings=warnings, data_bytes=round(part.data_bytes))
        part.learn(self.summary, self.room.speed)


def unfinished(job: SuiteJob, status: Status, text: str) -> Summary:
    return Summary(name=job.name, kind=job.kind, title=job.kind, status=status, answer=text)


def least_sure(parts: Sequence[RunningPart], left_s: float) -> RunningPart | None:
    """The part with the widest range, among those for whose further run there is time."""
    left_s -= sum(each.removing_s for each in parts)
    doubts = {
        each: math.inf if each.part.growth > 1 else doubt(each.summary)
        for each in parts
        if each.summary
        and each.summary.status == "completed"
        and 0 < len(each.results) < MOST_RUNS
        and each.turn_s < left_s
    }
    widest = max(doubts, key=doubts.__getitem__, default=None)
    return widest if widest and doubts[widest] > _SURE else None


def doubt(summary: Summary) -> float:
    """How far a figure that a page leads with may be off, in a way that more runs can mend."""
    if summary.limited_by == "time":
        return _OF_A_BOUND
    judged = [score for score in summary.scores if score.quantity.better]
    leading = [score for score in judged if score.quantity.question] or judged
    return max(map(_reach, leading), default=math.inf if summary.runs == 1 else 0.0)


def _reach(score: Score) -> float:
    if not score.mean:
        return 0.0
    ends = (end for end in log_range(score) if math.isfinite(end))
    return max((abs(end - log(nearest(score))) for end in ends), default=0.0) - score.slack


def must_go(parts: Iterable[RunningPart], coming: RunningPart) -> list[RunningPart]:
    """Those whose data is to be removed before this run. Datasets stay while the space allows."""
    free_bytes, going = coming.room.space_bytes - coming.part.most_bytes(coming.room), []
    for each in parts:
        if each is coming or not each.has_data:
            continue
        may_run_again = each.summary and each.summary.status == "completed"
        if each.is_prepared and may_run_again and each.part.data_bytes <= free_bytes:
            free_bytes -= each.part.data_bytes
        else:
            going.append(each)
    return going
