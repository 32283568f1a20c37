"""Runs each job alone, then all together on one cluster, and works out what each lost."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import replace
from datetime import datetime
from functools import partial
from typing import TYPE_CHECKING, Any

from raydlio.config.command_line import command_line
from raydlio.config.locations import NULL, PathLike
from raydlio.config.settings import option, verb
from raydlio.config.value_types import Delay, WithUnit
from raydlio.errors import ConfigError
from raydlio.metrics.intervals import Intervals, busy_rate, union
from raydlio.output.text import table
from raydlio.results.base import RecordFields, ResultWarning, RunResult
from raydlio.results.figures import OPERATIONS, Figure
from raydlio.results.kinds import view_of
from raydlio.results.outside import DataRead
from raydlio.runner.benchmark import Planned
from raydlio.runner.run import Run
from raydlio.runner.settings import RunSettings
from raydlio.runner.trials import describe_settings
from raydlio.studies.job_file import JobKeys, JobSpec, completed_settings, read_jobs
from raydlio.studies.mix.result import Mix, MixedJob
from raydlio.studies.runner import Span, Step, Study, StudyRunner
from raydlio.units import format_seconds

if TYPE_CHECKING:
    import pyarrow as pa

_INTERVALS = 80
_SHORT_OVERLAP_S = 2.0
_NOT_SHOWN = ("params", "loader_args")
_FOR_EVER = [(-1e9, 1e9)]
_OPERATION_RATE = replace(OPERATIONS, better="higher", axis=("operations/s", 1))


class MixSettings(RunSettings, group="mix"):
    file: PathLike = option(
        "the jobs, each with its start time", kw_only=False, metavar="FILE.yaml"
    )


class MixKeys(JobKeys):
    start: WithUnit[Delay] = option(
        "when its timing begins, after the mix's", default=0.0, flags=""
    )


@verb(MixSettings)
def mix(settings: MixSettings) -> Mix:
    """Run the jobs of a YAML file, each alone and then all together. Raises as `run` does."""
    with ExitStack() as stack:
        return Mixing(settings, stack).run()


class Mixing(Study[Mix]):
    """Every job is planned before the first runs."""

    def __init__(self, settings: MixSettings, stack: ExitStack) -> None:
        super().__init__(settings, "mix")
        self.command = command_line("mix", settings)
        self._file, self.jobs = str(settings.file), read_jobs(settings.file, "mix file", MixKeys)
        if len(self.jobs) < 2:
            where = self.jobs[0].where
            raise ConfigError(f"{where}: a mix needs a second job", "Add one to `jobs:`.")
        self._runs = self._new_runs(completed_settings(self.jobs, settings, stack, self._new_runs))
        self._require_no_clash()
        self._alone: dict[str, RunResult] = {}
        self._together: dict[str, RunResult] = {}
        self._spans: dict[str, Span] = {}
        self._origin = 0.0

    def data_read(self) -> Iterable[DataRead]:
        return [data for run in self._runs.values() for data in run.data_read()]

    def direct(self, runner: StudyRunner) -> None:
        for job in self.jobs:
            runner.run(self._step(job, "alone", self._alone))
        steps = [self._step(job, "together", self._together) for job in self.jobs]
        self._origin, spans = runner.run_together(steps)
        self._spans = {job.name: span for job, span in zip(self.jobs, spans, strict=True)}

    def conclude(self, fields: RecordFields) -> Mix:
        jobs = tuple(map(self._mixed, self.jobs))
        warnings = tuple(self._warnings(jobs)) if self._spans else ()
        timeline = self._timeline() if self._spans else None
        mix = Mix(**fields, file=self._file, jobs=jobs, warnings=warnings, timeline=timeline)
        if not self._spans:
            return mix
        began, runs = datetime.fromtimestamp(self._origin).astimezone(), self._together.values()
        return replace(
            mix,
            timed_from=began.isoformat(timespec="milliseconds"),
            outages=tuple(each.since(began) for run in runs for each in run.outages),
            slowdowns=tuple(each.since(began) for run in runs for each in run.slowdowns),
        )

    def _new_runs(self, settings: dict[str, Any]) -> dict[str, Run[RunResult]]:
        runs = {}
        for job in (job for job in self.jobs if job.name in settings):
            with job.located():
                runs[job.name] = job.benchmark.new_run(settings[job.name])
        return runs

    def _step(self, job: JobSpec[MixKeys], part: str, results: dict[str, RunResult]) -> Step[Any]:
        return Step(
            work=job.benchmark.new_run(self._runs[job.name].settings),
            label=f"{job.name}, {part}",
            origin=job.where,
            folder=part,
            start_s=job.keys.start,
            keep=partial(results.__setitem__, job.name),
        )

    def _require_no_clash(self) -> None:
        """The ranks would refuse it too, but much later."""
        claims = [(job, c) for job in self.jobs for c in self._runs[job.name].job.claims()]
        for (first, one), (second, other) in itertools.combinations(claims, 2):
            is_same = (one.what, one.location) == (other.what, other.location)
            if is_same and (one.writes or other.writes) and one.location != NULL:
                raise ConfigError(
                    f"{second.where}: the jobs {first.name} and {second.name} both use the "
                    f"{one.what} in {one.location}, and {(first if one.writes else second).name} "
                    "writes there",
                    "Give each a folder of its own.",
                )

    def _overlap(self, name: str) -> Intervals:
        """By the clock."""
        if name not in self._spans:
            return []
        start, end = self._spans[name]
        others = (span for other, span in self._spans.items() if other != name)
        return union((max(start, low), min(end, high)) for low, high in others)

    def _mixed(self, job: JobSpec[MixKeys]) -> MixedJob:
        alone, together = self._alone.get(job.name), self._together.get(job.name)
        overlap = self._overlap(job.name)
        before = {f.quantity: f.value for f in _during(job, alone, _FOR_EVER, relative=True)}
        after = {f.quantity: f.value for f in _during(job, together, overlap)}
        return MixedJob(
            name=job.name,
            kind=job.kind,
            start_s=job.keys.start,
            alone={quantity.key: value for quantity, value in before.items()},
            together={quantity.key: value for quantity, value in after.items()},
            lost_percent={
                q.key: 100 * (1 - after[q] / value) * (1 if q.better == "higher" else -1)
                for q, value in before.items()
                if q.better and q in after and value
            },
            overlap_s=sum(end - start for start, end in overlap),
            alone_path=alone.results_path if alone else None,
            together_path=together.results_path if together else None,
            shown={
                q.key: (q.label, q.show(value), q.show(after[q]) if q in after else "-")
                for q, value in before.items()
            },
        )

    def _warnings(self, jobs: Sequence[MixedJob]) -> Iterator[ResultWarning]:
        for job in jobs:
            if job.overlap_s < _SHORT_OVERLAP_S or not job.together:
                yield ResultWarning(
                    "short_overlap",
                    f"{job.name} worked beside another job for only "
                    f"{format_seconds(job.overlap_s)}, which shows little or nothing. "
                    "Change the start times, or make the jobs longer.",
                )
            found = (w for runs in (self._alone, self._together) for w in runs[job.name].warnings)
            for warning in {warning.code: warning for warning in found}.values():
                yield replace(warning, message=f"In {job.name}: {warning.message}")

    def _timeline(self) -> pa.Table:
        import pyarrow as pa

        width_s = (max(end for _, end in self._spans.values()) - self._origin) / _INTERVALS
        rows = [
            {
                "job": job.name,
                "figure": figure.quantity.key,
                "label": figure.quantity.label,
                "unit": figure.quantity.axis[0],
                "start_s": start_s,
                "duration_s": width_s,
                "value": figure.value / figure.quantity.axis[1],
            }
            for job in self.jobs
            for start_s in (number * width_s for number in range(_INTERVALS))
            for figure in _during(
                job,
                self._together[job.name],
                [(self._origin + start_s, self._origin + start_s + width_s)],
            )
            if figure.quantity.axis
        ]
        return pa.Table.from_pylist(rows) if rows else None


def _during(
    job: JobSpec[MixKeys], result: RunResult | None, intervals: Intervals, relative: bool = False
) -> list[Figure]:
    if not (result and result.status == "completed" and result.timed_from and intervals):
        return []
    origin = 0.0 if relative else datetime.fromisoformat(result.timed_from).timestamp()
    during = job.benchmark.during or _operation_rate
    return during(result, [(start - origin, end - origin) for start, end in intervals])


def _operation_rate(result: RunResult, intervals: Intervals) -> list[Figure]:
    """Over the time in which any ran. The timeline may hold only a sample of them."""
    import numpy as np

    timeline = view_of(result).timeline
    if not (timeline and (operations := timeline.operations)):
        return []
    start_s, duration_s = (operations[name].to_numpy() for name in ("start_s", "duration_s"))
    weights = np.full(len(start_s), max(1, timeline.operations_in_all / len(start_s)))
    return _OPERATION_RATE.of(busy_rate(start_s, start_s + duration_s, weights, intervals))


def plan_of(mixing: Mixing) -> Planned:
    """The jobs as they were read, without the maps of values, which may hold a secret."""
    own = [{k: v for k, v in job.given.items() if k not in _NOT_SHOWN} for job in mixing.jobs]
    listed, rows = [], [("JOB", "KIND", "START", "")]
    for job, given in zip(mixing.jobs, own, strict=True):
        listed.append({"name": job.name, "kind": job.kind, "start_s": job.keys.start, **given})
        shown = describe_settings(given, job.benchmark.settings.options())
        rows.append((job.name, job.kind, format_seconds(job.keys.start), shown))
    return Planned({"jobs": listed}, table(rows))
