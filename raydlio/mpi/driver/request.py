"""What to start, where, and what to do with its streams; and how that ended."""

from __future__ import annotations

import math
import os
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import IO, Any, Literal, get_args

from raydlio.errors import UsageError
from raydlio.mpi.driver.placement import RankPlacement

Words = Sequence[str | os.PathLike[str]]
MpiChoice = Literal["auto", "pmi", "pmix"]
MPI_CHOICES = get_args(MpiChoice)

TIMED_OUT = 124  # As timeout(1) has it.
OPEN_MPI_TAG, HYDRA_TAG = "[1,{rank}]<{stream}>:", "[{rank}] "


@dataclass(frozen=True)
class Program:
    """One part of mpirun's `A : B`. All parts share one MPI_COMM_WORLD, in the order given."""

    command: Words
    num_processes: int | None = None
    hosts: str | Sequence[str] | None = field(default=None, kw_only=True)
    """Where this program runs, if not on all of the job's hosts."""
    env: Mapping[str, str] = field(default_factory=dict, kw_only=True, repr=False)
    working_dir: str | os.PathLike[str] | None = field(default=None, kw_only=True)

    @property
    def words(self) -> list[str]:
        if isinstance(self.command, str | bytes | os.PathLike):
            raise UsageError(
                "the command is one string, not a list of words",
                'Write ["program", "argument"], or ["sh", "-c", text] for a shell.',
            )
        words = [str(word) for word in self.command]
        if not words or not words[0]:
            raise UsageError("no command is given", "Put it after the flags: `-n 4 hostname`.")
        if any("\0" in word for word in words):
            raise UsageError("the command has a NUL character in it", "Remove it.")
        return words


@dataclass(frozen=True, kw_only=True)
class Streams:
    stdin: IO[Any] | bytes | None = None
    input_rank: int = 0
    stdout: IO[Any] | None = None
    stderr: IO[Any] | None = None
    tag: str | None = None
    """Begins each line. It may hold `{rank}`, `{stream}` and `{time}`."""
    merge_stderr: bool = False
    folder: str | os.PathLike[str] | None = None
    """Where each rank's output is also saved."""
    only_to_folder: bool = False


@dataclass(frozen=True, kw_only=True)
class ProgramRequest:
    programs: Sequence[Program]
    mpi: MpiChoice | None = None
    """None supplies no MPI."""
    placement: RankPlacement = field(default_factory=RankPlacement)
    streams: Streams = field(default_factory=Streams)
    variables: Mapping[str, str] = field(default_factory=dict, repr=False)
    """MPI's parameters, which outrank the variables that are forwarded."""
    prefix: str | os.PathLike[str] | None = None
    timeout_s: float | None = None
    verbose: bool = False

    def __post_init__(self) -> None:
        if not all([program.words for program in self.programs] or [False]):
            raise UsageError("no command is given", "Put it after the flags: `-n 4 hostname`.")
        if self.timeout_s is not None and not 0 < self.timeout_s < math.inf:
            hint = "Give a finite number of seconds above 0."
            raise UsageError(f"--timeout is {self.timeout_s}", hint)
        if self.mpi not in (None, *MPI_CHOICES):
            raise UsageError(f"--mpi is {self.mpi!r}", f"Use {', '.join(MPI_CHOICES)}.")
        if len(self.programs) > 1 and any(each.num_processes is None for each in self.programs):
            raise UsageError("a program of `A : B` has no -n", "Give each its number of ranks.")
        for variables in (self.variables, *(program.env for program in self.programs)):
            if any(not k or "=" in k or "\0" in f"{k}{v}" for k, v in variables.items()):
                hint = "A name has only letters, digits and _."
                raise UsageError("a variable or an MCA parameter has no valid name or value", hint)


@dataclass(frozen=True, kw_only=True)
class RankExit:
    rank: int
    host: str
    state: str
    """How far it has come, such as `waits in MPI_Init` or `ended with status 0`."""
    pid: int | None = None
    process: str = ""
    """Its name and the kernel's state, such as `python, sleeping`."""
    cpu_percent: float | None = None
    stack: str = ""


@dataclass(frozen=True, kw_only=True)
class Execution:
    status: str
    """`completed`, `failed` or `interrupted`."""
    exit_status: int
    """That of the first rank to fail, or MPI_Abort's code: 128 + N for signal N, 127 for no such
    command. 124 is for the timeout."""
    ranks: int
    rank: int | None = None
    """The first to fail."""
    host: str | None = None
    message: str = ""
    hint: str = ""
    ranks_by_host: Mapping[str, int] = field(default_factory=dict)
    mpi: str | None = None
    """`pmi` or `pmix`: what the ranks joined the job by. None if none called MPI_Init."""
    rank_statuses: Sequence[RankExit] = ()
    """What each rank was doing, after a timeout, a stall or an interruption."""
