"""How a job ended, and saving its result however it did. Only a finished one looks finished."""

from __future__ import annotations

import contextlib
import os
import platform
import shutil
import tempfile
from collections.abc import Callable
from dataclasses import asdict, dataclass, field, replace
from datetime import datetime

from raydlio.errors import Interrupted, RaydlioError, RunError, StorageError, UsageError
from raydlio.launch.options import Launch
from raydlio.launch.ranks.failures import LostError
from raydlio.launch.signals import deferred
from raydlio.results.base import Failure, RecordFields, RecordT, Status
from raydlio.results.folder import ResultsFolder


def timestamp() -> str:
    return datetime.now().astimezone().isoformat(timespec="milliseconds")


def unexpected(error: Exception) -> str:
    """For a result, and so without the error's own text, which may hold a secret."""
    return f"unexpected error in the driver: {type(error).__name__}"


@dataclass
class Ending:
    folder: ResultsFolder
    launch: Launch
    command: str = ""
    started_at: str = field(default_factory=timestamp)
    status: Status = "completed"
    failure: Failure | None = None
    error: BaseException | None = None
    """What the caller gets in place of a return value."""

    def capture(self, work: Callable[[], object], may_refuse: Callable[[], bool]) -> None:
        """Do the work, and record how it ended.

        While `may_refuse()` holds, a usage error is raised as it is and leaves no result.
        """
        try:
            work()
        except KeyboardInterrupt as interrupt:
            self.status, self.failure = (
                "interrupted",
                Failure(message=str(interrupt) or "interrupted"),
            )
            self.error = Interrupted(self.failure.message)
        except RaydlioError as error:
            if isinstance(error, UsageError) and may_refuse():
                self.folder.discard()
                raise
            message, culprits = error.message, tuple(map(asdict, error.culprits))
            self.status, self.error = "failed", _as_run_error(message, error)
            # A job may have put a stall in its own words.
            stacks = error.stacks or getattr(error.__context__, "stacks", "")
            self.failure = Failure(message=message, hint=error.hint, ranks=culprits, stacks=stacks)
        except Exception as error:  # Its traceback follows, once the result is saved.
            self.status, self.error = "failed", error
            self.failure = Failure(message=unexpected(error))

    def clean_up_ended_by(self, error: RaydlioError | KeyboardInterrupt, job: str) -> str:
        """Why files were left, in a line. An interruption also reaches the caller of the `job`."""
        if isinstance(error, RaydlioError):
            return error.message.splitlines()[0]
        self.error = self.error or Interrupted(f"interrupted after the {job} had completed")
        return "the clean-up was interrupted"

    def fields(self) -> RecordFields:
        return RecordFields(
            status=self.status,
            error=self.failure,
            results_path=self.folder.path,
            started_at=self.started_at,
            ended_at=timestamp(),
            label=self.launch.label,
            meta=self.launch.meta_pairs,
            command=self.command,
        )

    def save(self, build: Callable[[RecordFields], RecordT]) -> RecordT:
        """A signal waits until the result is saved."""
        with deferred() as signals:
            result = build(self.fields())
            try:
                self.folder.save(result)
            except StorageError as error:
                result, hint = _rescued(result, error.hint)
                message = f"the result was not saved: {error.message}"
                if self.failure and error.message in self.failure.message:
                    message = self.failure.message
                elif self.failure:
                    message += f" after this failure: {self.failure.message}"
                self.error = RunError(message, hint)
        if signals and self.status != "interrupted":
            self.error = Interrupted(f"interrupted after the run had {self.status}")
        return result

    def deliver(self, result: RecordT) -> RecordT:
        """Return the result, or raise the error that holds it."""
        if self.error:
            vars(self.error)["result"] = result
            raise self.error
        return result


def _as_run_error(message: str, error: RaydlioError) -> RunError:
    ending = RunError(message, error.hint)
    for cause in (error, error.__context__):  # A job may have put a loss in its own words.
        if isinstance(cause, LostError):
            ending = LostError(message, error.hint)
            ending.node_ids = cause.node_ids
    ending.culprits, ending.__cause__ = error.culprits, error
    return ending


def _rescued(result: RecordT, hint: str) -> tuple[RecordT, str]:
    """A run may have taken hours, so its records go to another folder as a last resort."""
    for parent in (tempfile.gettempdir(), os.path.expanduser("~"), "/dev/shm"):
        with contextlib.suppress(UsageError):
            folder = ResultsFolder(parent, "raydlio-rescued")
            moved = replace(result, results_path=folder.path)
            try:
                folder.save(moved)
            except StorageError:  # The same disk may be full.
                shutil.rmtree(folder.path, ignore_errors=True)
                raise
            place = f"{folder.path} on {platform.node()}"
            return moved, f"The result is in {place} instead. {hint}".strip()
    return result, hint
