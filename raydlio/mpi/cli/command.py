"""The commands `mpirun`, `mpiexec` and `exec`."""

from __future__ import annotations

import gc
import os
import shlex
import sys
from argparse import Namespace
from functools import partial

from raydlio.config.parser import Handler, Parser
from raydlio.errors import Interrupted
from raydlio.mpi.cli.flags import add_launcher_flags, normalized
from raydlio.output.printing import note, show
from raydlio.output.text import printable
from raydlio.units import counted

_OPTIONAL_IN_RAY = ("pyarrow", "pydantic")  # It loads them wherever they are installed.
_ALIKE = "Open MPI's and Hydra's flags are taken, with one dash or two."


def build(parser: Parser, with_mpi: bool) -> Handler:
    parser.description = f"{parser.description} {_ALIKE}"
    parser.usage = "%(prog)s [FLAG ...] [--] COMMAND ..." + with_mpi * " [: FLAG ... COMMAND ...]"
    parser.epilog = "The command gets RANK, WORLD_SIZE, MASTER_ADDR and the like."
    parser.rewrite = partial(normalized, parser)
    add_launcher_flags(parser, with_mpi)
    return partial(_run, with_mpi=with_mpi)


def _run(arguments: Namespace, with_mpi: bool) -> int:
    if with_mpi and arguments.shim is not None:
        return _write_shims(arguments)
    if not arguments.owns_process:
        return _launch(arguments, with_mpi)
    # A short job would spend most of its time in Ray's imports and farewells.
    gc.set_threshold(100_000)
    unused = () if arguments.json else _OPTIONAL_IN_RAY  # Printing a document needs them.
    sys.modules.update({name: None for name in unused if name not in sys.modules})  # type: ignore[misc]
    from raydlio.launch.cluster.discovery import stay_connected

    stay_connected()
    status = _launch(arguments, with_mpi)
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _launch(arguments: Namespace, with_mpi: bool) -> int:
    from raydlio.mpi.cli.translation import CommandLine
    from raydlio.mpi.driver.execute import split_options
    from raydlio.mpi.driver.job import run_job

    line = CommandLine(arguments, with_mpi)
    if line.ignored and not arguments.quiet:
        reason = "Ray starts the ranks" if with_mpi else "`exec` supplies no MPI"
        note(f"{reason}, so these have no effect: {', '.join(line.ignored)}")
    try:
        done = run_job(line.request, split_options(line.options)[1])
    except Interrupted as interrupted:
        if arguments.json and interrupted.result is not None:
            show(interrupted.result, f"{counted(interrupted.result.ranks, 'rank')} ended", True)
        raise
    failure = f"error: {done.message}\n{done.hint}".rstrip() if done.message else ""
    if arguments.json:
        show(done, failure or f"{counted(done.ranks, 'rank')} completed", as_json=True)
    elif failure:
        print(printable(failure), file=sys.stderr)
    return done.exit_status


def _write_shims(arguments: Namespace) -> int:
    from raydlio.mpi.cli.shim import write_shims

    paths = write_shims(arguments)
    folder = str(paths[0].parent)
    document = {"status": "completed", "folder": folder, "files": list(map(str, paths))}
    text = f'Wrote mpirun and mpiexec. To use them:\n  export PATH={shlex.quote(folder)}:"$PATH"'
    show(document, text, arguments.json)
    return 0
