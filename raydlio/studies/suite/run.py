"""Runs a suite's parts in turn on one cluster, each as often as its time allows."""

from __future__ import annotations

import os
import shlex
import shutil
import time
import traceback
from collections.abc import Iterable, Sequence
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from raydlio.config.locations import PathLike
from raydlio.config.settings import verb
from raydlio.errors import RaydlioError, RunError
from raydlio.metrics.hosts import HostFacts
from raydlio.results.base import Record, RecordFields, ResultWarning, RunResult, Status
from raydlio.results.folder import ResultsFolder
from raydlio.results.kinds import view_of
from raydlio.results.outside import DataRead
from raydlio.results.summary import Summary, summarize
from raydlio.results.troubles import troubles, warnings_of
from raydlio.runner.ending import unexpected
from raydlio.runner.fitting import Part, Room
from raydlio.runner.session import Session
from raydlio.studies.job_file import folder_of
from raydlio.studies.repeat import listed
from raydlio.studies.runner import OutOfTimeError, Step, Study, StudyRunner
from raydlio.studies.suite import own_data
from raydlio.studies.suite import plan as planning
from raydlio.studies.suite.plan import SuiteJob, SuitePlan
from raydlio.studies.suite.result import Suite
from raydlio.studies.suite.resuming import command_line, digests_of, earlier_suite, parts_to_keep
from raydlio.studies.suite.settings import SuiteSettings
from raydlio.studies.suite.work_folder import WorkFolder
from raydlio.units import format_seconds

_MOST_RUNS = 30
_OVERRUN = 0.05  # Of the whole budget, before a run is stopped.
_FAR_SLOWER, _GRACE_S = 2.0, 3.0  # Than the slowest of a part's earlier runs.
_SEARCH_SHARE = 0.7  # Of its time limit, so that a search ends by itself unless a trial hangs.
_REMOVING_SHARE = 0.3  # Of the time that generating the data took.


@verb(SuiteSettings)
def plan_suite(settings: SuiteSettings) -> SuitePlan:
    """What `suite` would do. The free space counts only if this machine has the folder.

    It starts nothing, except one rank to look at your own data.
    """
    settings = own_data.with_place(settings, jobs := planning.read_suite(settings.file))
    location = settings.location()
    with ExitStack() as stack:
        own = own_data.look_at_own_data(jobs, settings, stack)
    nearest = (Path(location), *Path(location).parents) if os.path.isabs(location) else ()
    free_bytes = next((shutil.disk_usage(p).free or None for p in nearest if p.is_dir()), None)
    space_bytes = planning.space_for(settings.space_budget, free_bytes)
    plan, parts = planning.plan_parts(jobs, settings, space_bytes, own=own)
    own_data.data_read(jobs, parts, settings)
    return plan


@verb(SuiteSettings)
def suite(settings: SuiteSettings) -> Suite:
    """Size, generate, run and clean up each part of the built-in suite, or of `file`.

    If a part fails the others still run, and then `RunError` holds the saved `result`.
    """
    with ExitStack() as stack:
        return Evaluating(settings, stack).run()


class Evaluating(Study[Suite]):
    settings: SuiteSettings
    _folder: WorkFolder

    def __init__(self, settings: SuiteSettings, stack: ExitStack) -> None:
        self._jobs = jobs = planning.read_suite(settings.file)
        super().__init__(settings := own_data.with_place(settings, jobs), "suite")
        settings.location()
        self._earlier = (
            earlier_suite(settings, self.results_root, jobs) if settings.resume else None
        )
        self._own = own_data.look_at_own_data(jobs, settings, stack)
        self._writes = len(self._own) < len(jobs)
        space_bytes = planning.space_for(settings.space_budget, None)
        self._plan, parts = planning.plan_parts(jobs, settings, space_bytes, own=self._own)
        self._data_read = own_data.data_read(jobs, parts, settings)
        if earlier := self._earlier:
            label, meta = settings.label or earlier.label, settings.meta or earlier.meta
            self.settings = replace(settings, label=label, meta=meta)
        self._command = command_line(self.settings)
        self._digests = digests_of(jobs, self._plan, self.settings)
        self._summaries: dict[str, Summary] = {}
        self._runs = list(earlier.runs if earlier else ())
        self._hosts: dict[str, HostFacts] = {h.name: h for h in (earlier.hosts if earlier else ())}
        self._storage = earlier.storage if earlier else ()
        self._peak_bytes = earlier.peak_bytes if earlier else 0
        self._kept: list[str] = []
        """The parts' folders whose data stays."""
        self._write_rate: float | None = None
        self._warnings: list[ResultWarning] = []

    def data_read(self) -> Iterable[DataRead]:
        return self._data_read

    def new_folder(self, current: Session, root: PathLike, name: str) -> ResultsFolder:
        folder = super().new_folder(current, root, name)
        if self._earlier:
            folder.take_over(self._earlier.results_path)
        return folder

    def direct(self, runner: StudyRunner) -> None:
        parts = self._open(runner)
        waiting = [pair for pair in parts if pair[0].name not in self._summaries]
        planned_s = {each.name: each.seconds for each in self._plan.parts}
        # What a resumed suite has to remove first is no part's fault.
        began = runner.now() if self._earlier else self.began
        deadline = began + sum(planned_s[job.name] for job, _ in waiting)
        while waiting:
            left_s, shares = deadline - runner.now(), [job.keys.share for job, _ in waiting]
            own_s = left_s * shares[0] / sum(shares)
            # A slow part may borrow half of the later parts' time.
            overrun_s = _OVERRUN * self.settings.time_budget * (len(waiting) == 1)
            self._run_part(runner, *waiting.pop(0), own_s, own_s + (left_s - own_s) / 2 + overrun_s)
            runner.save_so_far()
            if waiting:
                self._folder.empty(self._kept)
        if failed := [name for name, part in self._summaries.items() if part.status != "completed"]:
            raise RunError(
                f"{', '.join(failed)} did not complete: {self._summaries[failed[0]].answer}",
                "Parts that completed are saved. Add --resume to the same command for the rest.",
            )

    def clean_up(self, runner: StudyRunner) -> None:
        """The result is saved first, since the storage may hang until the driver is killed."""
        path, ending = self._folder.path, runner.ending
        if ending.failure:
            runner.save_so_far()
        try:
            self._folder.close(self._kept, hurried=ending.status == "interrupted")
            if self._kept and runner.has_begun:
                runner.session.observer.note(f"note: the data stays in {path}")
        except (RaydlioError, KeyboardInterrupt) as error:
            cause = ending.clean_up_ended_by(error, "suite")
            text = f"Data may be left, which `raydlio clean {shlex.quote(path)}` removes: {cause}."
            self._warnings.append(ResultWarning("data_left", text))

    def conclude(self, fields: RecordFields) -> Suite:
        earlier_s = self._earlier.elapsed_s if self._earlier else 0.0
        return Suite(
            **fields,
            warnings=tuple(self._warnings),
            runs=tuple(self._runs),
            data_dir=self._plan.data_dir,
            work_dir=self._folder.path if self._writes else "",
            made_folders=self._folder.made_folders,
            command=self._command,
            part_settings=self._digests,
            plan=self._plan,
            parts=tuple(
                self._summaries.get(job.name) or _unfinished(job, "interrupted", "Not run")
                for job in self._jobs
            ),
            hosts=tuple(self._hosts.values()),
            storage=self._storage,
            elapsed_s=earlier_s + time.monotonic() - self.began,
            peak_bytes=self._peak_bytes,
        )

    def _open(self, runner: StudyRunner) -> list[tuple[SuiteJob, Part[Any]]]:
        """Claims the work folder, and plans again for the space that is free there."""
        settings, earlier, current = self.settings, self._earlier, runner.session
        place = (earlier.work_dir, earlier.made_folders) if earlier else (None, ())
        self._folder = WorkFolder(current, self._plan.data_dir, *place)
        if earlier:
            kept = parts_to_keep(earlier, self._digests, self._command, current.observer)
            self._summaries = {part.name: part for part in kept}
            self._runs = [run for run in self._runs if run.name in self._summaries]
            self._warnings += (each for each in earlier.warnings if each.code == "failed_before")
            self._warnings += (
                ResultWarning("failed_before", f"Before --resume, {part.name} failed: {cause}")
                for part in earlier.parts
                if part.status == "failed" and (cause := part.answer.partition("\n")[0])
            )
            self._kept = [folder_of(part.name) for part in kept if self._keeps(part.name)]
        folders = [folder_of(job.name) for job in self._jobs if job.name not in self._own]
        free_bytes = self._folder.open(folders) if folders else None
        free_bytes = None if settings.skip_space_check else free_bytes
        self._folder.empty(self._kept)
        space_bytes = planning.space_for(settings.space_budget, free_bytes)
        self._plan, parts = planning.plan_parts(
            self._jobs, settings, space_bytes, self._folder.path, self._own
        )
        current.observer.note(planning.plan_summary(self._plan))
        runner.has_begun = True
        runner.save_so_far()
        return list(zip(self._jobs, parts, strict=True))

    def _run_part(
        self, runner: StudyRunner, job: SuiteJob, part: Part[Any], own_s: float, most_s: float
    ) -> None:
        began, results, failure = runner.now(), list[Record](), None
        space_bytes = planning.space_of_a_part(
            self._plan.space_budget_bytes, self._jobs, self.settings
        )
        room = Room(own_s, space_bytes, self._write_rate)
        self._kept += [folder_of(job.name)] * self._keeps(job.name)
        planned_s = next(each.seconds for each in self._plan.parts if each.name == job.name)
        took_s = 0.0
        try:
            with runner.time_limit(most_s):
                part.written = runner.attached(part.written, job.name)
                part.prepare(room)
                end = began + own_s - _REMOVING_SHARE * (runner.now() - began)
                search_s = end - runner.now()
                took_s = _run_once(runner, job, _timed(job, part, planned_s, search_s), results)
            while len(results) < _MOST_RUNS and runner.now() + took_s < end:
                # The budget alone never stops a further run: only one that is far slower is cut.
                limit_s = max(began + most_s - runner.now(), _FAR_SLOWER * took_s + _GRACE_S)
                settings = _timed(job, part, planned_s, min(search_s, _SEARCH_SHARE * limit_s))
                with runner.time_limit(limit_s):
                    took_s = max(took_s, _run_once(runner, job, settings, results))
        except OutOfTimeError as error:
            text = f"{error.message}. Raise --time-budget."
            if own_s < planned_s / 2 and any(
                s.status == "failed" for s in self._summaries.values()
            ):
                text = f"{error.message}, since a part that failed had taken its time."
            if results:
                text = (
                    f"Run {len(results) + 1} hung, or was far slower than those before it, which "
                    f"took at most {format_seconds(took_s)}. {error.message}."
                )
            failure = self._failed(runner, job, text, error)
        except RaydlioError as error:
            cause = error.message.partition("\nStacks of ")[0]  # The run's own result has them.
            failure = self._failed(runner, job, f"{cause}. {error.hint}".strip(), error)
        except Exception as error:  # A fault in one kind must not cost the other parts.
            current = runner.session
            current.observer.note(current.environment.redact(traceback.format_exc()))
            failure = self._failed(runner, job, unexpected(error), error)
        finally:
            self._write_rate = room.write_bytes_per_s
            self._record(job, part, results, failure)

    def _keeps(self, name: str) -> bool:
        return self.settings.keep_data and name not in self._own

    def _failed(self, runner: StudyRunner, job: SuiteJob, text: str, error: Exception) -> Summary:
        runner.session.observer.note(f"{job.name} failed: {text}")
        if result := getattr(error, "result", None):
            self._runs.append(listed(result, job.name))
        warnings = troubles(warnings_of([result])) if result else ()
        return replace(_unfinished(job, "failed", text), warnings=warnings)

    def _record(
        self, job: SuiteJob, part: Part[Any], results: Sequence[Record], failure: Summary | None
    ) -> None:
        name = job.name
        part.review(results)
        self._runs += (listed(result, name) for result in results)
        for result in (each for each in results if isinstance(each, RunResult)):
            self._hosts |= {host.name: host for host in result.hosts}
            if name not in self._own or not (self._writes or self._storage):
                self._storage = result.storage
        if name not in self._own:
            kept = (s.data_bytes or 0 for s in self._summaries.values() if self._keeps(s.name))
            self._peak_bytes = max(self._peak_bytes, sum(kept) + round(part.data_bytes))
        if failure or not results:
            ended = failure or _unfinished(job, "interrupted", "Interrupted")
            warnings = (*troubles(warnings_of(results)), *ended.warnings)
            self._summaries[name] = replace(ended, runs=len(results), warnings=warnings)
            return
        summary = summarize(list(map(view_of, results)), name)
        self._summaries[name] = replace(
            summary,
            scores=tuple(score for score in summary.scores if score.key not in part.unscored),
            warnings=(*part.warnings, *summary.warnings),
            data_bytes=round(part.data_bytes),
        )


def _unfinished(job: SuiteJob, status: Status, text: str) -> Summary:
    return Summary(name=job.name, kind=job.kind, title=job.kind, status=status, answer=text)


def _run_once(runner: StudyRunner, job: SuiteJob, settings: Any, results: list[Record]) -> float:
    """Adds to `results`, and returns the seconds that the run took."""
    start, work = runner.now(), planning.work_of(job, settings)
    results.append(runner.run(Step(work=work, label=job.name, folder=folder_of(job.name))))
    runner.observer(job.name).note(view_of(results[-1]).answer)
    return runner.now() - start


def _timed(job: SuiteJob, part: Part[Any], planned_s: float, search_s: float) -> Any:
    """A search's trials follow from the plan alone, so that every system gets the same ones."""
    if not job.is_search:
        return part.settings
    trial_s = part.settings.trial_seconds or min(30, max(2, planned_s / 50))
    return replace(part.settings, trial_seconds=trial_s, max_seconds=max(1, search_s))
