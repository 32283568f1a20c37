"""Runs a suite's parts on one cluster: each of them once, and then those that are least sure."""

from __future__ import annotations

import os
import re
import shlex
import shutil
import time
import traceback
from collections.abc import Iterable
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path
from typing import Any

from raydlio.config.command_line import command_line
from raydlio.config.locations import PathLike
from raydlio.config.settings import verb
from raydlio.errors import RaydlioError, RunError
from raydlio.metrics.hosts import HostFacts
from raydlio.results.base import Record, RecordFields, ResultWarning, RunResult
from raydlio.results.folder import ResultsFolder
from raydlio.results.outside import DataRead
from raydlio.results.summary import NOT_RUN, Summary
from raydlio.results.troubles import troubles, warnings_of
from raydlio.runner.ending import unexpected
from raydlio.runner.fitting import Room, Speed
from raydlio.runner.run import Work
from raydlio.runner.session import Session
from raydlio.studies.job_file import folder_of
from raydlio.studies.repeat import listed
from raydlio.studies.runner import OutOfTimeError, Step, Study, StudyRunner
from raydlio.studies.suite import own_data
from raydlio.studies.suite import plan as planning
from raydlio.studies.suite.plan import SuiteJob, SuitePlan
from raydlio.studies.suite.result import Suite
from raydlio.studies.suite.resuming import digests_of, earlier_suite, parts_to_keep
from raydlio.studies.suite.settings import SuiteSettings
from raydlio.studies.suite.turns import RunningPart, least_sure, must_go, unfinished
from raydlio.studies.suite.work_folder import WorkFolder
from raydlio.units import format_bytes, format_seconds

_OVERRUN = 0.05  # Of the whole budget, before a run is stopped.
_LEAST_LIMIT_S = 15.0  # Starting ranks, the shortest trial and its probe shrink with no budget.
_TOO_LITTLE = 0.1  # Of a part's planned time.
_FAR_SLOWER, _GRACE_S = 2.0, 3.0  # Than the slowest of a part's earlier runs.
_SEARCH_SHARE = 0.7  # Of its time limit, so that a search ends by itself unless a trial hangs.


@verb(SuiteSettings)
def plan_suite(settings: SuiteSettings) -> SuitePlan:
    """What `suite` would do. The free space counts only if this machine has the folder.

    It starts nothing, except one rank to look at your own data.
    """
    jobs = planning.read_suite(settings.file, settings.accelerator_type)
    settings = own_data.with_place(settings, jobs)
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
        self._jobs = jobs = planning.read_suite(settings.file, settings.accelerator_type)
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
        self.command = command_line("suite", self.settings, without=["resume"])
        self._digests = digests_of(jobs, self._plan, self.settings)
        self._summaries: dict[str, Summary] = {}
        self._runs = list(earlier.runs if earlier else ())
        self._hosts: dict[str, HostFacts] = {h.name: h for h in (earlier.hosts if earlier else ())}
        self._storage = earlier.storage if earlier else ()
        self._peak_bytes = earlier.peak_bytes if earlier else 0
        self._kept: list[str] = []
        """The parts' folders whose data stays."""
        self._parts: list[RunningPart] = []
        """Without those that a resumed suite keeps."""
        self._warnings: list[ResultWarning] = []
        self._remarks: set[str] = set()

    def data_read(self) -> Iterable[DataRead]:
        return self._data_read

    def new_folder(self, current: Session, root: PathLike, name: str) -> ResultsFolder:
        folder = super().new_folder(current, root, name)
        if self._earlier:
            folder.take_over(self._earlier.results_path)
        return folder

    def direct(self, runner: StudyRunner) -> None:
        runner.leaves_line = self._is_news
        self._open(runner)
        waiting = sorted(self._parts, key=lambda each: not each.part.is_ceiling)
        # What a resumed suite has to remove first is no part's fault.
        began = runner.now() if self._earlier else self.began
        deadline = began + sum(each.room.seconds for each in waiting)
        overrun_s = _OVERRUN * self.settings.time_budget
        while waiting:
            left_s = max(0, deadline - runner.now())
            shares = [each.job.keys.share for each in waiting]
            own_s, part = left_s * shares[0] / sum(shares), waiting.pop(0)
            # A slow part may borrow half of the later parts' time.
            limit_s = own_s + (left_s - own_s) / 2 + overrun_s * (not waiting)
            limit_s = max(limit_s, _LEAST_LIMIT_S)
            if limit_s < _TOO_LITTLE * part.room.seconds:
                text = f"{NOT_RUN}, since the parts before it had taken its time."
                self._summaries[part.job.name] = unfinished(part.job, "interrupted", text)
                continue
            self._turn(runner, part, own_s, limit_s)
            if part.summary and part.summary.status == "completed":
                runner.session.observer.note(f"{part.job.name}: {part.summary.answer}")
        while again := least_sure(self._parts, left_s := deadline - runner.now()):
            # The budget alone never stops a further run: only one that is far slower is cut.
            limit_s = max(left_s + overrun_s, _FAR_SLOWER * again.turn_s + _GRACE_S)
            own_s = min(left_s, _SEARCH_SHARE * limit_s, again.turn_s + again.room.seconds)
            self._turn(runner, again, own_s, limit_s)
        if failed := [name for name, part in self._summaries.items() if part.status != "completed"]:
            whose = f". {failed[0]}" * (len(failed) > 1)
            raise RunError(
                f"{', '.join(failed)} did not complete{whose}: {self._summaries[failed[0]].answer}",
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
            part_settings=self._digests,
            plan=self._plan,
            parts=tuple(
                self._summaries.get(job.name) or unfinished(job, "interrupted", NOT_RUN)
                for job in self._jobs
            ),
            hosts=tuple(self._hosts.values()),
            storage=self._storage,
            elapsed_s=earlier_s + time.monotonic() - self.began,
            peak_bytes=self._peak_bytes,
        )

    def _open(self, runner: StudyRunner) -> None:
        """Claims the work folder, and plans again for the space that is free there."""
        settings, earlier, current = self.settings, self._earlier, runner.session
        place = (earlier.work_dir, earlier.made_folders) if earlier else (None, ())
        self._folder = WorkFolder(current, self._plan.data_dir, *place)
        if earlier:
            kept = parts_to_keep(earlier, self._digests, current.observer)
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
        each_bytes, speed = planning.space_of_a_part(space_bytes, self._jobs, settings), Speed()
        for job, part, planned in zip(self._jobs, parts, self._plan.parts, strict=True):
            if summary := self._summaries.get(job.name):
                part.learn(summary, speed)
            else:
                self._parts.append(RunningPart(job, part, Room(planned.seconds, each_bytes, speed)))
        current.observer.note(planning.plan_summary(self._plan))
        runner.has_begun = True
        runner.save_so_far()

    def _turn(self, runner: StudyRunner, turn: RunningPart, own_s: float, limit_s: float) -> None:
        """One run of a part. A search tries to end within `own_s`; all is stopped at `limit_s`."""
        job, part, began, failure = turn.job, turn.part, runner.now(), None
        try:
            if not turn.results:
                part.fit(turn.room)
                if settled := part.settled(turn.room):
                    turn.summary = self._summaries[job.name] = replace(settled, name=job.name)
                    return
        except Exception as error:
            self._record(turn, self._failed(runner, job, error))
            return
        self._make_room(turn)
        try:
            with runner.time_limit(limit_s - (runner.now() - began)):
                self._prepare(runner, turn)
                spent_s = runner.now() - began
                settings = turn.settings(own_s - spent_s - turn.removing_s)
                grace_s = max(0, _SEARCH_SHARE * (limit_s - spent_s) - (own_s - spent_s))
                self._run(runner, turn, planning.work_of(job, settings, grace_s))
        except OutOfTimeError as error:
            if error.result and error.result.status == "completed":  # Only its probe was cut.
                self._add(turn, error.result, runner.now() - began)
            else:
                failure = self._failed(runner, job, error, self._why_stopped(turn, own_s, error))
        except Exception as error:
            failure = self._failed(runner, job, error)
        finally:
            self._record(turn, failure)
        runner.save_so_far()

    def _make_room(self, coming: RunningPart) -> None:
        if self.settings.keep_data:
            if self._keeps(coming.job.name) and coming.folder not in self._kept:
                self._kept.append(coming.folder)
        elif going := must_go(self._parts, coming):
            for each in going:
                each.has_data = False
            self._folder.empty([each.folder for each in self._parts if each.has_data])

    def _prepare(self, runner: StudyRunner, turn: RunningPart) -> None:
        was_prepared, turn.has_data = turn.is_prepared, turn.job.name not in self._own
        if not was_prepared:
            began, part = runner.now(), turn.part
            part.written = runner.attached(part.written, turn.job.name)
            part.prepare(turn.room)
            turn.preparing_s = runner.now() - began

    def _run(self, runner: StudyRunner, turn: RunningPart, work: Work[Any]) -> None:
        began, name = runner.now(), turn.job.name
        label = f"{name}, run {len(turn.results) + 1}" if turn.results else name
        result = runner.run(Step(work=work, label=label, folder=turn.folder))
        self._add(turn, result, runner.now() - began)

    def _add(self, turn: RunningPart, result: Record, took_s: float) -> None:
        name, turn.slowest_s = turn.job.name, max(turn.slowest_s, took_s)
        turn.results.append(result)
        self._runs.append(listed(result, name))
        if isinstance(result, RunResult):
            self._hosts |= {host.name: host for host in result.hosts}
            if name not in self._own or not (self._writes or self._storage):
                self._storage = result.storage

    def _why_stopped(self, turn: RunningPart, own_s: float, error: OutOfTimeError) -> str:
        if turn.results:
            return (
                f"Run {len(turn.results) + 1} hung, or was far slower than those before it, which "
                f"took at most {format_seconds(turn.slowest_s)}. {error.message}."
            )
        has_failure = any(each.status == "failed" for each in self._summaries.values())
        if own_s < turn.room.seconds / 2 and has_failure:
            return f"{error.message}, since a part that failed had taken its time."
        advice = "Raise --time-budget"
        if size_bytes := turn.has_data and turn.part.data_bytes:
            advice += (
                f". The work grows with it, unless --space-budget is about the "
                f"{format_bytes(size_bytes)} that this part had"
            )
        return f"{error.message}. {advice}."

    def _is_news(self, text: str) -> bool:
        """Each note or warning is said once, unless it is about the suite's own folders."""
        found = re.search(r"(?:^|: )((?:note|warning): .*)", text)
        if not found or found[1] in self._remarks or self._folder.path in text:
            return False
        self._remarks.add(found[1])
        return True

    def _keeps(self, name: str) -> bool:
        return self.settings.keep_data and name not in self._own

    def _failed(
        self, runner: StudyRunner, job: SuiteJob, error: Exception, text: str = ""
    ) -> Summary:
        """Even a fault in a kind must not cost the other parts."""
        current = runner.session
        if isinstance(error, RaydlioError):
            text = text or f"{error.message}. {error.hint}".strip()
        else:
            current.observer.note(current.environment.redact(traceback.format_exc()))
            text = unexpected(error)
        current.observer.note(f"{job.name} failed: {text}")
        if result := getattr(error, "result", None):
            self._runs.append(listed(result, job.name))
        warnings = troubles(warnings_of([result])) if result else ()
        return replace(unfinished(job, "failed", text), warnings=warnings)

    def _record(self, turn: RunningPart, failure: Summary | None) -> None:
        turn.sum_up(failure)
        assert turn.summary
        self._summaries[turn.job.name] = turn.summary
        held = {each.job.name: each.part.data_bytes for each in self._parts if each.has_data}
        kept = {name: s.data_bytes or 0 for name, s in self._summaries.items() if self._keeps(name)}
        self._peak_bytes = max(self._peak_bytes, sum(map(round, (kept | held).values())))
