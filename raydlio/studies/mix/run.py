"""Runs each job alone, then all together on one cluster, and works out what each lost."""

from __future__ import annotations

import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor, wait
from datetime import datetime
from typing import TYPE_CHECKING, Any, Unpack

from raydlio.config.locations import PathLike
from raydlio.errors import ConfigError, Interrupted, RaydlioError
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.metrics.intervals import Intervals, union
from raydlio.metrics.progress import Observer, Progress
from raydlio.results.base import RecordFields, ResultWarning, RunResult
from raydlio.results.figures import Figure
from raydlio.results.folder import ResultsFolder
from raydlio.results.kinds import find_kind
from raydlio.results.outside import DataRead
from raydlio.runner.collection import Named, options_of
from raydlio.runner.ending import Ending
from raydlio.runner.run import results_root
from raydlio.runner.session import Session, session
from raydlio.studies.job_file import JobSpec, missing_arguments, read_jobs
from raydlio.studies.mix.checks import CHECKS, check_jobs
from raydlio.studies.mix.result import Mix, MixedJob

if TYPE_CHECKING:
    import pyarrow as pa

_POLL_S = 0.1
_INTERVALS = 80
_SHORT_OVERLAP_S = 2.0
_FOR_EVER = [(-1e9, 1e9)]


def mix(
    file: PathLike, *, results_dir: PathLike | None = None, **options: Unpack[LaunchOptions]
) -> Mix:
    """Run the jobs of a YAML file, each alone and then all together. Raises as `run` does."""
    launch = Launch(**options)
    jobs, read = read_mix(file, launch)
    with session(launch) as current:
        name = launch.folder_name("mix")
        folder = ResultsFolder(
            results_root(results_dir, None), name, current.environment, read=read
        )
        mixing, ending = _Mixing(jobs, current, folder.path), Ending(folder, launch)
        with folder.opened(current.environment):
            ending.watch(mixing.work, lambda: not mixing.alone)
            return ending.deliver(ending.save(lambda fields: mixing.result(fields, str(file))))


def read_mix(file: PathLike, launch: Launch) -> tuple[list[JobSpec], list[DataRead]]:
    """The jobs, and the data that they read."""
    jobs = read_jobs(file, "mix file", CHECKS, extra=["start"])
    if len(jobs) < 2:
        raise ConfigError(f"{jobs[0].where}: a mix needs a second job", "Add one to `jobs:`.")
    for job in jobs:
        job.seconds("start", 0)
        if missing := missing_arguments(job):
            raise ConfigError(f"{job.where}: the job {job.name} lacks {', '.join(missing)}")
    return jobs, check_jobs(jobs, launch)


class _Gate(Observer):
    """Holds a prepared job until its start, and a finished one until all have finished. So no
    job's set-up, probe or clean-up disturbs another's timing."""

    def __init__(self, job: JobSpec, inner: Observer, cancel: threading.Event) -> None:
        self.job, self._inner, self._cancel = job, Named(job.name, inner), cancel
        self.label = "starting"
        self.start_at: float | None = None
        self.is_prepared = self.may_end = False
        self.span: tuple[float, float] | None = None

    def note(self, text: str) -> None:
        self._inner.note(text)

    def progress(self, progress: Progress) -> None:
        self.label = progress.label

    def timing_begins(self) -> None:
        self.is_prepared, self.label = True, "waiting"
        self._wait(lambda: self.start_at is not None and time.time() >= self.start_at)
        self._began = time.time()

    def timing_ends(self) -> None:
        self.span, self.label = (self._began, time.time()), "done"
        self._wait(lambda: self.may_end)

    def _wait(self, is_over: Callable[[], bool]) -> None:
        while not is_over():
            if self._cancel.wait(_POLL_S / 10):
                raise KeyboardInterrupt


class _Mixing:
    def __init__(self, jobs: Sequence[JobSpec], current: Session, folder: str) -> None:
        self._jobs, self._session, self._folder = jobs, current, folder
        self.alone: dict[str, RunResult] = {}
        self._together: dict[str, RunResult] = {}
        self._spans: dict[str, tuple[float, float]] = {}
        self._origin = 0.0

    def work(self) -> None:
        self._session.connect()
        for job in self._jobs:
            shown = Named(f"{job.name}, alone", self._session.observer)
            self._run(job, self.alone, "alone", progress=shown)
        self._run_together()

    def _run(self, job: JobSpec, results: dict[str, Any], part: str, **own: Any) -> None:
        options = options_of(self._session.launch) | own
        try:
            results[job.name] = job.run(results_dir=f"{self._folder}/{part}", **options)
        except (RaydlioError, Interrupted) as error:
            if (partial := getattr(error, "result", None)) is not None:
                results[job.name] = partial
            if isinstance(error, RaydlioError):
                error.message = f"the job {job.name} ({job.where}), {part}: {error.message}"
            raise

    def _run_together(self) -> None:
        observer, cancel = self._session.observer, threading.Event()
        gates = [_Gate(job, observer, cancel) for job in self._jobs]
        with ThreadPoolExecutor(len(gates), "mix") as pool:
            try:
                runs = [
                    pool.submit(
                        self._run,
                        g.job,
                        self._together,
                        "together",
                        progress=g,
                        cancel=cancel,
                        retries=0,
                    )
                    for g in gates
                ]
                while (state := wait(runs, _POLL_S)).not_done:
                    for run in state.done:
                        run.result()
                    if self._session.launch.cancel.is_set():
                        raise KeyboardInterrupt
                    self._steer(gates)
                    observer.progress(
                        Progress("together: " + "; ".join(f"{g.job.name} {g.label}" for g in gates))
                    )
                for run in runs:
                    run.result()
            finally:
                cancel.set()  # If one fails, all end.
        self._spans = {gate.job.name: gate.span for gate in gates if gate.span}

    def _steer(self, gates: Sequence[_Gate]) -> None:
        if not self._origin and all(gate.is_prepared for gate in gates):
            self._origin = time.time()
            for gate in gates:
                gate.start_at = self._origin + gate.job.seconds("start", 0)
        if all(gate.span for gate in gates):
            for gate in gates:
                gate.may_end = True

    def result(self, fields: RecordFields, file: str) -> Mix:
        jobs = tuple(map(self._mixed, self._jobs))
        warnings = tuple(self._warnings(jobs)) if self._spans else ()
        timeline = self._timeline() if self._spans else None
        return Mix(**fields, file=file, jobs=jobs, warnings=warnings, timeline=timeline)

    def _overlap(self, name: str) -> Intervals:
        """By the clock."""
        if name not in self._spans:
            return []
        start, end = self._spans[name]
        others = (span for other, span in self._spans.items() if other != name)
        return union((max(start, low), min(end, high)) for low, high in others)

    def _mixed(self, job: JobSpec) -> MixedJob:
        alone, together = self.alone.get(job.name), self._together.get(job.name)
        overlap = self._overlap(job.name)
        before = {f.quantity: f.value for f in _during(alone, _FOR_EVER, relative=True)}
        after = {f.quantity: f.value for f in _during(together, overlap)}
        return MixedJob(
            name=job.name,
            kind=job.kind,
            start_s=job.seconds("start", 0),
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
                    f"{job.name} worked beside another job for only {job.overlap_s:.1f} s, which "
                    "shows little or nothing. Change the start times, or make the jobs longer.",
                )
            found = (w for runs in (self.alone, self._together) for w in runs[job.name].warnings)
            for warning in {warning.code: warning for warning in found}.values():
                yield ResultWarning(warning.code, f"In {job.name}: {warning.message}")

    def _timeline(self) -> pa.Table:
        import pyarrow as pa

        width_s = (max(end for _, end in self._spans.values()) - self._origin) / _INTERVALS
        rows = [
            {
                "job": name,
                "figure": figure.quantity.key,
                "label": figure.quantity.label,
                "unit": figure.quantity.axis[0],
                "start_s": start_s,
                "duration_s": width_s,
                "value": figure.value / figure.quantity.axis[1],
            }
            for name, result in self._together.items()
            for start_s in (number * width_s for number in range(_INTERVALS))
            for figure in _during(
                result, [(self._origin + start_s, self._origin + start_s + width_s)]
            )
            if figure.quantity.axis
        ]
        return pa.Table.from_pylist(rows) if rows else None


def _during(result: RunResult | None, intervals: Intervals, relative: bool = False) -> list[Figure]:
    if not (result and result.status == "completed" and result.timed_from and intervals):
        return []
    origin = 0.0 if relative else datetime.fromisoformat(result.timed_from).timestamp()
    kind = find_kind(result.kind)
    assert kind and kind.during
    return kind.during(result, [(start - origin, end - origin) for start, end in intervals])
