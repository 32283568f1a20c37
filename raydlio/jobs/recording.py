"""A timed job leaves a result however it ends, and only a finished one looks finished."""

from __future__ import annotations

import contextlib
import os
import platform
from abc import ABC, abstractmethod
from dataclasses import asdict
from datetime import datetime
from importlib.metadata import version
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from raydlio.config.workload import Workload
from raydlio.errors import Interrupted, RaydlioError, RunError, StorageError, UsageError
from raydlio.jobs.session import Session
from raydlio.report.folder import ResultsFolder
from raydlio.report.result import BaseResult, Failure, Status

if TYPE_CHECKING:
    from raydlio.launch.crew import Crew

Outcome = TypeVar("Outcome", bound=BaseResult)
Folder = str | os.PathLike[str]

_LAST_RECORDS_S = 1.0  # `ray job stop` leaves three seconds in all.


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

    def execute(self, session: Session, folder: ResultsFolder) -> Outcome:
        started_at, crew = _now(), None
        status: Status = "completed"
        failure: Failure | None = None
        ending: RunError | Interrupted | None = None
        # The result is saved before the ranks and the cluster are taken down.
        with contextlib.ExitStack() as stack:
            try:
                crew = stack.enter_context(session.crew(self.ranks))
                self.work(crew)
            except KeyboardInterrupt:
                status, failure, ending = "interrupted", _interruption(crew), Interrupted()
                ending.args = (failure.message,)
            except RaydlioError as error:
                if isinstance(error, UsageError) and not self.timing:
                    folder.discard()
                    raise
                culprits = tuple(map(asdict, error.culprits))
                failure = Failure(message=error.message, hint=error.hint, ranks=culprits)
                status, ending = "failed", RunError(error.message, error.hint)
                ending.culprits = error.culprits
            if crew and ending:
                crew.collect(_LAST_RECORDS_S)
            result = self.result(
                crew,
                status=status,
                error=failure,
                results_path=folder.path,
                started_at=started_at,
                ended_at=_now(),
                hosts=tuple(crew.facts) if crew else (),
                versions=_versions(),
                environment=session.environment.masked(),
                accelerator_type=self.workload.accelerator,
                workload=self.workload.to_dict(),
            )
            try:
                folder.save(result)
            except StorageError as error:
                cause = f" after this failure: {failure.message}" if failure else ""
                ending = RunError(f"the result was not saved: {error.message}{cause}", error.hint)
        if ending:
            ending.result = result
            raise ending
        return result


def _interruption(crew: Crew | None) -> Failure:
    if not crew:
        return Failure(message="interrupted before the ranks had started")
    rank, pulse = min(enumerate(crew.watchdog.pulses), key=lambda each: each[1].beat.step)
    where = f"rank {rank} on {pulse.host} was last seen in {pulse.beat.position()}"
    return Failure(message=f"interrupted: {where}")


def _now() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def _versions() -> dict[str, str]:
    packages = ("raydlio", "ray", "s3dlio", "numpy", "pyarrow")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
