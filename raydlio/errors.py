"""Expected errors: each has a cause, a next step and an exit status, and needs no traceback."""

from __future__ import annotations

from typing import Any


class RaydlioError(Exception):
    """`message` says what happened and `hint` says what to do about it."""

    exit_status = 1
    culprits: tuple[Any, ...] = ()
    """The ranks at fault, each with its host, phase, epoch, step and file."""
    stacks = ""
    """Of the ranks that stalled."""

    def __init__(self, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.message = message
        self.hint = hint

    def __str__(self) -> str:
        return f"{self.message}\n{self.hint}" if self.hint else self.message


class UsageError(RaydlioError):
    """The request cannot be met as it stands. Found before any timing."""

    exit_status = 2


class TooFewSlotsError(UsageError):
    """The hosts' counts leave no room for all ranks. The largest count is `most_on_a_host`."""

    def __init__(self, message: str, hint: str, most_on_a_host: int) -> None:
        super().__init__(message, hint)
        self.most_on_a_host, self.args = most_on_a_host, (message, hint, most_on_a_host)


class ConfigError(UsageError):
    """A workload, an override or another file of settings is wrong."""


class SettingError(ConfigError):
    """The setting of this `name` is wrong. A job file adds its line."""

    def __init__(self, name: str, message: str, hint: str = "") -> None:
        super().__init__(message, hint)
        self.name, self.args = name, (name, message, hint)


class DatasetError(UsageError):
    """A file of the dataset is missing, short, or not what the workload describes."""


class WrongBytesError(DatasetError):
    """A file that raydlio wrote came back with other bytes."""


class StorageError(UsageError):
    """The storage refused or failed an operation."""


class NotFoundError(StorageError):
    """The storage answered, and has no such file."""


class FullError(StorageError):
    """The storage, or the user's quota, has no room left."""


class InUseError(UsageError):
    """Another job, which still lives, reads or writes what this one would."""


class ClusterError(RaydlioError):
    """Ray could not be started or reached, or lacks the hosts."""


class BarrierError(RaydlioError):
    """A rank could not reach a peer of the barrier, or lost it."""

    def __init__(self, message: str, hint: str = "", peer: int | None = None) -> None:
        super().__init__(message, hint)
        self.peer = peer


class RunError(RaydlioError):
    """The work began and did not finish. `result` holds what was recorded, if anything."""

    result: Any = None


class Interrupted(KeyboardInterrupt):
    """Ctrl-C or SIGTERM ended the work. `result` holds what was recorded, if anything."""

    exit_status = 130
    result: Any = None
