"""Runs a suite's parts in turn on one cluster, each as often as its time allows."""

from __future__ import annotations

import contextlib
import os
import shlex
import shutil
import threading
import time
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Unpack

from raydlio.config.locations import NULL, PathLike, normalize_location
from raydlio.errors import Interrupted, RaydlioError, RunError, StorageError, UsageError
from raydlio.launch.options import Launch, LaunchOptions
from raydlio.launch.signals import deferred
from raydlio.metrics.hosts import HostFacts
from raydlio.results.base import Failure, RecordFields, ResultWarning, RunResult, Status
from raydlio.results.folder import ResultsFolder
from raydlio.results.kinds import view_of
from raydlio.results.summary import Summary, summarize
from raydlio.results.view import View
from raydlio.runner.collection import Named, options_of
from raydlio.runner.ending import Ending
from raydlio.runner.run import results_root
from raydlio.runner.session import Session, session
from raydlio.storage.base import join_key
from raydlio.storage.registry import storage_class
from raydlio.studies.job_file import JobSpec, folder_of
from raydlio.studies.repeat.result import Run
from raydlio.studies.repeat.run import run_of
from raydlio.studies.suite import plan as planning
from raydlio.studies.suite.parts import Part, Room
from raydlio.studies.suite.plan import SuitePlan, share_of
from raydlio.studies.suite.result import Suite
from raydlio.studies.suite.resuming import command_line, earlier_suite, parts_to_keep, settings_of
from raydlio.studies.suite.work_folder import WorkFolder
from raydlio.units import format_seconds, parse_bytes, parse_seconds

_MOST_RUNS = 30
_OVERRUN = 0.05  # Of the whole budget, before a run is stopped.
_REMOVING_SHARE = 0.3  # Of the time that generating the data took.
_KILLED = Failure(message="unfinished: the suite is still going, or its driver was killed")


def plan_suite(
    *,
    data_dir: PathLike,
    file: PathLike | None = None,
    time_budget: str | float = planning.TIME_BUDGET,
    space_budget: str | int | None = None,
    keep_data: bool = False,
) -> SuitePlan:
    """What `suite` would do. The free space counts only if this machine has the folder."""
    location, jobs, seconds, budget = _checked(data_dir, file, time_budget, space_budget)
    nearest = (Path(location), *Path(location).parents) if os.path.isabs(location) else ()
    free_bytes = next((shutil.disk_usage(p).free or None for p in nearest if p.is_dir()), None)
    space_bytes = planning.space_for(budget, free_bytes)
    return planning.plan_parts(jobs, location, seconds, space_bytes, keep_data)[0]


def suite(
    *,
    data_dir: PathLike,
    file: PathLike | None = None,
    time_budget: str | float = planning.TIME_BUDGET,
    space_budget: str | int | None = None,
    keep_data: bool = False,
    resume: PathLike | bool = False,
    results_dir: PathLike | None = None,
    **options: Unpack[LaunchOptions],
) -> Suite:
    """Size, generate, run and clean up each part of the built-in suite, or of `file`.

    `resume` is an unfinished suite's folder, or True for the latest one on `data_dir`.
    If a part fails the others still run, and then `RunError` holds the saved `result`.
    """
    began, launch = time.monotonic(), Launch(**options)
    location, jobs, seconds, budget = _checked(data_dir, file, time_budget, space_budget)
    plan, _ = planning.plan_parts(
        jobs, location, seconds, planning.space_for(budget, None), keep_data
    )
    root = results_root(results_dir, None)
    earlier = earlier_suite(resume, root, location, jobs, launch) if resume else None
    if earlier:
        launch = replace(
            launch, label=launch.label or earlier.label, meta=launch.meta or earlier.meta
        )
    command = command_line(location, file, time_budget, space_budget, keep_data, launch)
    settings = settings_of(jobs, plan, budget, keep_data, launch)
    with session(launch) as current:
        folder = ResultsFolder(root, launch.folder_name("suite"), current.environment)
        if earlier:
            folder.take_over(earlier.results_path)
        ending = Ending(folder, launch)
        if earlier:
            earlier = parts_to_keep(earlier, settings, command, current.observer)
        running = _Running(
            current, ending, jobs, plan, command, settings, began, keep_data, earlier
        )
        with folder.opened(current.environment):
            try:
                ending.watch(lambda: running.work(budget), lambda: not running.has_begun)
            finally:
                running.clean_up()
            return ending.deliver(ending.save(running.result))


def _checked(
    data_dir: PathLike,
    file: PathLike | None,
    time_budget: str | float,
    space_budget: str | int | None,
) -> tuple[str, list[JobSpec], float, int | None]:
    storage_class(location := normalize_location(data_dir))
    if location == NULL:
        raise UsageError(
            "null:// keeps no data, so a suite cannot run on it", "Use a real storage."
        )
    seconds = planning.parse_budget("--time-budget", parse_seconds, time_budget)
    if space_budget is not None:
        space_budget = planning.parse_budget("--space-budget", parse_bytes, space_budget)
    return location, planning.read_suite(file), seconds, space_budget


class _Running:
    def __init__(
        self,
        current: Session,
        ending: Ending,
        jobs: Sequence[JobSpec],
        plan: SuitePlan,
        command: str,
        settings: dict[str, str],
        began: float,
        keeps_data: bool,
        earlier: Suite | None,
    ) -> None:
        self._session, self._ending, self._jobs = current, ending, jobs
        self._plan, self._command, self._began, self._keeps = plan, command, began, keeps_data
        self._settings, self._is_resumed = settings, earlier is not None
        done = [part for part in earlier.parts if part.status == "completed"] if earlier else []
        self._summaries = {part.name: part for part in done}
        self._runs: list[Run] = [
            r for r in (earlier.runs if earlier else ()) if r.name in self._summaries
        ]
        self._hosts: dict[str, HostFacts] = {h.name: h for h in (earlier.hosts if earlier else ())}
        self._storage = earlier.storage if earlier else ()
        self._earlier_s = earlier.elapsed_s if earlier else 0.0
        self._peak_bytes = earlier.peak_bytes if earlier else 0
        self._folder = WorkFolder(
            current,
            plan.data_dir,
            earlier.work_dir if earlier else None,
            earlier.made_folders if earlier else (),
        )
        self._kept = [folder_of(name) for name in self._summaries] if keeps_data else []
        self._write_rate: float | None = None
        self._warnings: list[ResultWarning] = []
        self.has_begun = False

    def work(self, budget_bytes: int | None) -> None:
        free_bytes = self._folder.open([folder_of(job.name) for job in self._jobs])
        skips = self._session.launch.skip_space_check
        space_bytes = planning.space_for(budget_bytes, None if skips else free_bytes)
        self._folder.empty(self._kept)
        plan = self._plan
        self._plan, parts = planning.plan_parts(
            self._jobs, plan.data_dir, plan.time_budget_s, space_bytes, self._keeps
        )
        self._session.observer.note(planning.plan_summary(self._plan))
        self.has_begun = True
        waiting = [part for part in parts if part.job.name not in self._summaries]
        planned_s = {each.name: each.seconds for each in self._plan.parts}
        # What a resumed suite has to remove first is no part's fault.
        began = time.monotonic() if self._is_resumed else self._began
        deadline = began + sum(planned_s[part.job.name] for part in waiting)
        self._save_so_far()
        while waiting:
            left_s, shares = deadline - time.monotonic(), [share_of(part.job) for part in waiting]
            own_s = left_s * shares[0] / sum(shares)
            # A slow part may borrow half of the later parts' time.
            most_s = (
                own_s + (left_s - own_s) / 2 + _OVERRUN * plan.time_budget_s * (len(waiting) == 1)
            )
            self._run_part(waiting.pop(0), own_s, most_s)
            self._save_so_far()
            if waiting:
                self._folder.empty(self._kept)
        if failed := [name for name, part in self._summaries.items() if part.status != "completed"]:
            raise RunError(
                f"{', '.join(failed)} did not complete: {self._summaries[failed[0]].answer}",
                "The other parts are saved. Run the same command with --resume to try these again.",
            )

    def clean_up(self) -> None:
        """The result is saved first, since the storage may hang until the driver is killed."""
        path, ending = self._folder.path, self._ending
        if self.has_begun and ending.failure:
            with contextlib.suppress(StorageError), deferred():
                if ending.folder.can_replace():
                    ending.folder.save(self.result(ending.fields()))
        try:
            self._folder.close(self._kept, hurried=ending.status == "interrupted")
            if self._kept and self.has_begun:
                self._session.observer.note(f"note: the data stays in {path}")
        except (RaydlioError, KeyboardInterrupt) as error:
            cause = ending.clean_up_ended_by(error, "suite")
            text = f"Data may be left, which `raydlio clean {shlex.quote(path)}` removes: {cause}."
            self._warnings.append(ResultWarning("data_left", text))

    def result(self, fields: RecordFields) -> Suite:
        return Suite(
            **fields,
            warnings=tuple(self._warnings),
            runs=tuple(self._runs),
            data_dir=self._plan.data_dir,
            work_dir=self._folder.path,
            made_folders=self._folder.made_folders,
            command=self._command,
            part_settings=self._settings,
            plan=self._plan,
            parts=tuple(
                self._summaries.get(job.name) or _unfinished(job, "interrupted", "Not run")
                for job in self._jobs
            ),
            hosts=tuple(self._hosts.values()),
            storage=self._storage,
            elapsed_s=self._earlier_s + time.monotonic() - self._began,
            peak_bytes=self._peak_bytes,
        )

    def _save_so_far(self) -> None:
        fields = self._ending.fields() | {"status": "interrupted", "error": _KILLED}
        self._ending.folder.save(self.result(fields))

    def _run_part(self, part: Part, own_s: float, most_s: float) -> None:
        job, began, views = part.job, time.monotonic(), list[View]()
        location = join_key(self._folder.path, folder_of(job.name))
        room = Room(location, own_s, part.space_bytes, self._write_rate)
        self._kept += [folder_of(job.name)] * self._keeps
        shown, failure = Named(job.name, self._session.observer), None
        try:
            with _cancelled_after(most_s, self._session.launch.cancel) as cancel:
                options = options_of(self._session.launch) | {"progress": shown, "cancel": cancel}
                part.prepare(room, options)
                end = began + own_s - _REMOVING_SHARE * (time.monotonic() - began)
                options["results_dir"] = join_key(self._ending.folder.path, folder_of(job.name))
                sized, took_s = part.sized(room, end - time.monotonic()), 0.0
                while not views or (len(views) < _MOST_RUNS and time.monotonic() + took_s < end):
                    start = time.monotonic()
                    views.append(view_of(sized.run(**options)))
                    took_s = max(took_s, time.monotonic() - start)
                    shown.note(views[-1].answer)
        except Interrupted as error:
            if not cancel.is_set() or self._session.launch.cancel.is_set():
                raise
            if not views:
                text = (
                    f"It was stopped after {format_seconds(max(0, most_s))}. Raise --time-budget."
                )
                failure = self._failed(job, text, error)
        except RaydlioError as error:
            cause = error.message.partition("\nStacks of ")[0]  # The run's own result has them.
            failure = self._failed(job, f"{cause}. {error.hint}".strip(), error)
        finally:
            self._write_rate = room.write_bytes_per_s
            self._record(part, views, failure)

    def _failed(self, job: JobSpec, text: str, error: BaseException) -> Summary:
        self._session.observer.note(f"{job.name} failed: {text}")
        if result := getattr(error, "result", None):
            self._runs.append(run_of(view_of(result), job.name))
        return _unfinished(job, "failed", text)

    def _record(self, part: Part, views: Sequence[View], failure: Summary | None) -> None:
        name = part.job.name
        self._runs += (run_of(view, name) for view in views)
        for result in (view.result for view in views if isinstance(view.result, RunResult)):
            self._hosts |= {host.name: host for host in result.hosts}
            self._storage = result.storage
        before_bytes = self._keeps * sum(each.data_bytes or 0 for each in self._summaries.values())
        self._peak_bytes = max(self._peak_bytes, before_bytes + round(part.data_bytes))
        if failure or not views:
            self._summaries[name] = failure or _unfinished(part.job, "interrupted", "Interrupted")
            return
        summary = summarize(views, name)
        self._summaries[name] = replace(
            summary,
            scores=tuple(score for score in summary.scores if score.key not in part.unscored),
            warnings=(*part.warnings, *summary.warnings),
            data_bytes=round(part.data_bytes),
        )


def _unfinished(job: JobSpec, status: Status, text: str) -> Summary:
    return Summary(name=job.name, kind=job.kind, title=job.kind, status=status, answer=text)


@contextlib.contextmanager
def _cancelled_after(seconds: float, outer: threading.Event) -> Iterator[threading.Event]:
    """An event that is set when the time is up, or when `outer` is."""
    cancel, over, deadline = threading.Event(), threading.Event(), time.monotonic() + seconds

    def watch() -> None:
        while not over.wait(0.1):
            if outer.is_set() or time.monotonic() > deadline:
                cancel.set()

    threading.Thread(target=watch, name="time budget", daemon=True).start()
    try:
        yield cancel
    finally:
        over.set()
