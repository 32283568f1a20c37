"""`raydlio.mpirun` and `raydlio.execute`: any program on the hosts, with MPI or without."""

from __future__ import annotations

import os
from collections.abc import Mapping, Sequence
from typing import IO, Any, BinaryIO, Unpack, cast

from raydlio.errors import UsageError
from raydlio.launch.keywords import LaunchKeywords
from raydlio.launch.options import Launch
from raydlio.mpi.driver.job import run_job
from raydlio.mpi.driver.placement import PlacementOptions, resolve_placement
from raydlio.mpi.driver.relay import NotesOnly
from raydlio.mpi.driver.request import (
    OPEN_MPI_TAG,
    Execution,
    MpiChoice,
    Program,
    ProgramRequest,
    Streams,
    Words,
)


def mpirun(
    command: Words | Sequence[Program],
    *,
    num_processes: int | None = None,
    processes_per_host: int | None = None,
    mpi: MpiChoice = "auto",
    map_by: str | None = None,
    rank_by: str | None = None,
    oversubscribe: bool = False,
    mca: Mapping[str, str | int] | None = None,
    working_dir: str | os.PathLike[str] | None = None,
    prefix: str | os.PathLike[str] | None = None,
    tag_output: bool = False,
    output_dir: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    verbose: bool = False,
    stdin: IO[bytes] | bytes | None = None,
    stdout: IO[bytes] | None = None,
    stderr: IO[bytes] | None = None,
    **options: Unpack[LaunchKeywords],
) -> Execution:
    """Start an MPI program, or several `Program`s as one job, and wait for its end.

    A program that fails is a result, not an exception. `map_by`, `rank_by` and `bind_to` are in
    Open MPI's notation. Rank 0 reads `stdin`. `options` are the cluster's.
    """
    if command and isinstance(command, Sequence) and isinstance(command[0], Program):
        if num_processes is not None or working_dir is not None:
            hint = "Give them to each Program."
            raise UsageError(
                "num_processes and working_dir cannot go with a list of Programs", hint
            )
        programs = cast("Sequence[Program]", command)
    else:
        programs = [Program(cast("Words", command), num_processes, working_dir=working_dir)]
    asked, launch = _split_options(options, map_by, rank_by, processes_per_host, oversubscribe)
    tag = OPEN_MPI_TAG if tag_output else None
    parameters = {name: str(value) for name, value in (mca or {}).items()}
    request = ProgramRequest(
        programs=programs,
        mpi=mpi,
        placement=resolve_placement(asked, parameters),
        streams=Streams(stdin=stdin, stdout=stdout, stderr=stderr, tag=tag, folder=output_dir),
        variables={f"OMPI_MCA_{name}": value for name, value in parameters.items()},
        prefix=prefix,
        timeout_s=timeout,
        verbose=verbose,
    )
    return run_job(request, launch)


mpiexec = mpirun


def execute(
    command: Words,
    *,
    num_processes: int | None = None,
    processes_per_host: int | None = None,
    map_by: str | None = None,
    rank_by: str | None = None,
    oversubscribe: bool = False,
    working_dir: str | os.PathLike[str] | None = None,
    tag_output: bool = False,
    output_dir: str | os.PathLike[str] | None = None,
    timeout: float | None = None,
    verbose: bool = False,
    stdout: BinaryIO | None = None,
    stderr: BinaryIO | None = None,
    **options: Unpack[LaunchKeywords],
) -> Execution:
    """As `mpirun`, but the command gets no MPI and no input."""
    asked, launch = _split_options(options, map_by, rank_by, processes_per_host, oversubscribe)
    tag = OPEN_MPI_TAG if tag_output else None
    request = ProgramRequest(
        programs=[Program(command, num_processes, working_dir=working_dir)],
        placement=resolve_placement(asked, {}, with_mpi=False),
        streams=Streams(stdout=stdout, stderr=stderr, tag=tag, folder=output_dir),
        timeout_s=timeout,
        verbose=verbose,
    )
    return run_job(request, launch)


def _split_options(
    options: Mapping[str, Any],
    map_by: str | None,
    rank_by: str | None,
    per_host: int | None,
    oversubscribe: bool,
) -> tuple[PlacementOptions, Launch]:
    """The hosts and the binding are for the program's ranks, and the rest is for the actors."""
    rest = {"progress": NotesOnly(), **options}
    asked = {name: rest.pop(name, None) for name in ("hosts", "hostfile", "bind_to")}
    asked |= {"map_by": map_by, "rank_by": rank_by, "oversubscribe": oversubscribe or None}
    return PlacementOptions(**asked, per_host=per_host, address=rest.get("address")), Launch(**rest)
