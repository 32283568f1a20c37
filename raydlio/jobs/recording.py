"""A timed job leaves a result however it ends, and only a finished one looks finished."""

from __future__ import annotations

import contextlib
import copy
import functools
import os
import platform
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import asdict, replace
from datetime import datetime
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from raydlio.config.workload import Workload
from raydlio.errors import Interrupted, RaydlioError, RunError, StorageError, UsageError
from raydlio.jobs.fleeting import fleeting_data, fleeting_results
from raydlio.jobs.session import Session
from raydlio.launch.blame import LostError
from raydlio.launch.options import Launch
from raydlio.launch.signals import deferred
from raydlio.metrics.doubts import Doubt
from raydlio.metrics.progress import Progress
from raydlio.report.folder import ResultsFolder
from raydlio.report.result import BaseResult, Failure, Status

if TYPE_CHECKING:
    from raydlio.launch.crew import Crew

Outcome = TypeVar("Outcome", bound=BaseResult)
Folder = str | os.PathLike[str]

_LAST_RECORDS_S = 0.8  # `ray job stop` leaves three seconds in all.


class TimedJob(ABC, Generic[Outcome]):
    timing = False
    """Set by `work` when timing begins. A usage error before then leaves no result."""

    def __init__(self, workload: Workload, ranks: int) -> None:
        self.workload, self.ranks = workload, ranks

    @abstractmethod
    def work(self, crew: Crew) -> None: ...

    @abstractmethod
    def result(self, crew: Crew | None, **common: Any) -> Outcome:
        """From what has been recorded so far. `common` holds the fields of `BaseResult`, but for
        the warnings and the rules."""

    def claim_folder(self, results_dir: Folder | None) -> ResultsFolder:
        results_dir = results_dir or self.workload.output.folder or "results"
        return ResultsFolder(results_dir, self.workload.model.name)

    def locations(self) -> Iterable[str]:
        """Where the ranks read or write."""
        return filter(None, [getattr(self, "location", None)])

    def execute(self, session: Session, folder: ResultsFolder) -> Outcome:
        """After a retry, this job and the folder are those of the last attempt."""
        doubts = [fleeting_results(folder.path), *map(fleeting_data, self.locations())]
        warnings = list(filter(None, doubts))
        for warning in warnings:
            session.observer.note(f"warning: {warning.message}")
        launch = session.launch
        fresh = self._state() if launch.retries else {}
        try:
            with folder.opened(session.environment):
                for retry in range(1, launch.retries + 1):
                    try:
                        return self._attempt(session, folder, warnings, first=retry == 1)
                    except LostError as error:
                        warnings.append(_retried(retry, error))
                        session.observer.note(f"warning: {warnings[-1].message}")
                        _await_verdict(session, error)
                    self.__dict__ = fresh
                    fresh = self._state()
                    folder.renew(retry)
                return self._attempt(session, folder, warnings, first=not launch.retries)
        finally:
            session.launch = launch

    def _state(self) -> dict[str, Any]:
        return copy.deepcopy(vars(self), {id(self): self, id(self.workload): self.workload})

    def _attempt(
        self, session: Session, folder: ResultsFolder, warnings: Sequence[Doubt], first: bool
    ) -> Outcome:
        started_at, crew = timestamp(), None
        status: Status = "completed"
        failure: Failure | None = None
        ending: RunError | Interrupted | None = None
        # The result is saved before the ranks and the cluster are taken down.
        with contextlib.ExitStack() as stack:
            try:
                crew = stack.enter_context(session.crew(self.ranks))
                _load_what_saving_needs()
                self.work(crew)
            except KeyboardInterrupt:
                status, failure, ending = "interrupted", _interruption(crew), Interrupted()
                ending.args = (failure.message,)
            except RaydlioError as error:
                if isinstance(error, UsageError) and not self.timing and first:
                    folder.discard()
                    raise
                culprits = tuple(map(asdict, error.culprits))
                failure = Failure(message=error.message, hint=error.hint, ranks=culprits)
                status, ending = "failed", _as_run_error(error)
            if crew and ending:
                crew.collect(_LAST_RECORDS_S)
            if crew and isinstance(ending, LostError):
                session.launch = _on_as_many_hosts(session.launch, len(crew.hosts))
            common = {
                "status": status,
                "error": failure,
                "results_path": folder.path,
                "started_at": started_at,
                "ended_at": timestamp(),
                "hosts": tuple(crew.facts) if crew else (),
                "versions": dict(_versions()),
                "environment": session.environment.masked(),
                "accelerator_type": self.workload.accelerator,
                "workload": self.workload.to_dict(),
            }
            with deferred() as signals:
                result = self.result(crew, **common)
                result = replace(result, warnings=(*result.warnings, *warnings))
                try:
                    folder.save(result)
                except StorageError as error:
                    result, hint = _rescued(result, error.hint)
                    cause = f" after this failure: {failure.message}" if failure else ""
                    ending = RunError(f"the result was not saved: {error.message}{cause}", hint)
            if signals and status != "interrupted":
                ending = Interrupted(f"interrupted after the run had {status}")
            if status == "interrupted":  # A stopped Ray job may be killed before its summary.
                session.observer.note(f"interrupted; the records are in {result.results_path}")
        if ending:
            ending.result = result
            raise ending
        return result


def _as_run_error(error: RaydlioError) -> RunError:
    ending = RunError(error.message, error.hint)
    for cause in (error, error.__context__):  # A job may have put a loss in its own words.
        if isinstance(cause, LostError):
            ending = LostError(error.message, error.hint)
            ending.node_ids = cause.node_ids
    ending.culprits = error.culprits
    return ending


def _on_as_many_hosts(launch: Launch, hosts: int) -> Launch:
    """The same ranks on fewer hosts would be another experiment."""
    are_open = all("=" in host.name for host in launch.named_hosts)
    return replace(launch, num_client_hosts=hosts) if are_open else launch


def _retried(attempt: int, error: LostError) -> Doubt:
    return Doubt(
        "retried",
        f"Attempt {attempt} failed, so the whole run was repeated: "
        f"{error.message.splitlines()[0]}. Its result is in {error.result.results_path}.",
    )


def _await_verdict(session: Session, error: LostError) -> None:
    """Otherwise the next attempt could be placed on a node that Ray has yet to give up."""
    from raydlio.launch.placement import await_verdict

    session.observer.progress(Progress("waiting for Ray to find out which nodes are left"))
    try:
        await_verdict(error.node_ids, session.launch)
    except KeyboardInterrupt:
        interrupted = Interrupted("interrupted before the run was repeated")
        interrupted.result = error.result
        raise interrupted from None


def _rescued(result: Outcome, hint: str) -> tuple[Outcome, str]:
    """A run may have taken hours, so its records go to the temporary folder as a last resort."""
    with contextlib.suppress(UsageError, OSError):
        folder = ResultsFolder(tempfile.mkdtemp(prefix="raydlio-"), "rescued")
        moved = replace(result, results_path=folder.path)
        folder.save(moved)
        return moved, f"It is in {folder.path} on {platform.node()} instead. {hint}".strip()
    return result, hint


def _load_what_saving_needs() -> None:
    """Importing these could take all the time that a stopped job has."""
    for module in ("pyarrow.acero", "pyarrow.compute", "pyarrow.parquet"):
        import_module(module)
    _versions()


def _interruption(crew: Crew | None) -> Failure:
    if not crew:
        return Failure(message="interrupted before the ranks had started")
    rank, pulse = min(enumerate(crew.watchdog.pulses), key=lambda each: each[1].beat.step)
    where = f"rank {rank} on {pulse.host} was last seen in {pulse.beat.position()}"
    return Failure(message=f"interrupted: {where}")


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


@functools.cache
def _versions() -> dict[str, str]:
    packages = ("raydlio", "ray", "s3dlio", "numpy", "pyarrow")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
