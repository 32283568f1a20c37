"""The commands `mpirun`, `mpiexec` and `exec`, and `--shim`'s scripts that stand in for mpirun."""

from __future__ import annotations

import gc
import os
import shlex
import sys
from argparse import Namespace
from functools import partial
from pathlib import Path

from raydlio.config.flags import given_flags
from raydlio.config.parser import Handler, Parser
from raydlio.errors import Interrupted, RaydlioError, UsageError
from raydlio.launch.options import Launch
from raydlio.mpi.cli.flags import add_launcher_flags, normalized
from raydlio.output.printing import note, print_ending, show
from raydlio.output.text import printable
from raydlio.units import counted

_OPTIONAL_IN_RAY = ("pyarrow", "pydantic")  # It loads them wherever they are installed.
_ALIKE = "Open MPI's and Hydra's flags are taken, with one dash or two."

NAMES = ("mpirun", "mpiexec")

_HEAD = "#!/bin/sh\n# Written by `raydlio mpirun --shim`.\n"
# What a tool's own mpirun line knows nothing of, and so cannot contradict.
_KEPT = {
    "address": "--address",
    "node_selector": "--node-selector",
    "interface": "--interface",
    "env": "-x",
    "env_file": "--env-file",
    "stall_timeout": "--stall-timeout",
    "startup_timeout": "--startup-timeout",
    "queue_timeout": "--queue-timeout",
    "share_hosts": "--share-hosts",
    "mpi": "--mpi",
}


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
    try:
        status = _launch(arguments, with_mpi)
    except (RaydlioError, Interrupted) as error:
        # Or Python might close the open connection as it shuts down, when nothing can be imported.
        print_ending(error, arguments.json)
        status = error.exit_status
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(status)


def _launch(arguments: Namespace, with_mpi: bool) -> int:
    from raydlio.mpi.cli.translation import CommandLine
    from raydlio.mpi.driver.job import run_job
    from raydlio.mpi.driver.relay import NotesOnly

    line = CommandLine(arguments, with_mpi)
    if line.ignored and not arguments.quiet:
        reason = "Ray starts the ranks" if with_mpi else "`exec` supplies no MPI"
        note(f"{reason}, so these have no effect: {', '.join(line.ignored)}")
    try:
        done = run_job(line.request, Launch(**line.options, progress=NotesOnly()))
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

    paths = write_shims(arguments)
    folder = str(paths[0].parent)
    document = {"status": "completed", "folder": folder, "files": list(map(str, paths))}
    text = f'Wrote mpirun and mpiexec. To use them:\n  export PATH={shlex.quote(folder)}:"$PATH"'
    show(document, text, arguments.json)
    return 0


def write_shims(arguments: Namespace) -> list[Path]:
    folder = Path(arguments.shim).expanduser().absolute()
    paths, kept = [folder / name for name in NAMES], _kept_words(arguments)
    try:
        for path in paths:
            if os.path.lexists(path) and not _is_shim(path):
                hint = "Name a new folder, and put it first on the PATH."
                raise UsageError(f"{path} exists, and raydlio did not write it", hint)
        folder.mkdir(parents=True, exist_ok=True)
        for path in paths:
            command = shlex.join([sys.executable, "-P", "-m", "raydlio", path.name, *kept])
            path.write_bytes(os.fsencode(f'{_HEAD}exec {command} "$@"\n'))
            path.chmod(0o755)
    except OSError as error:
        message = f"cannot write {error.filename}: {error.strerror}"
        raise UsageError(message, "Give --shim a folder that you may write to.") from None
    return paths


def _is_shim(path: Path) -> bool:
    if path.is_symlink():
        return False
    with path.open("rb") as file:
        return file.read(len(_HEAD)) == _HEAD.encode()


def _kept_words(arguments: Namespace) -> list[str]:
    parser = arguments.parser
    for action in parser._actions:
        value = getattr(arguments, action.dest, action.default)
        if action.dest not in (*_KEPT, "shim", "json") and value not in (action.default, []):
            what = next(iter(action.option_strings), "a command")
            raise UsageError(
                f"--shim cannot go with {what}", f"The scripts keep {', '.join(_KEPT.values())}."
            )
    if any("=" in word for word in arguments.env or ()):
        hint = "Write -x NAME, or use --env-file."
        raise UsageError("--shim saves no variable's value, which may be a secret", hint)
    Launch(**given_flags(arguments, Launch))  # A bad value is refused now, not in the tool's log.
    if arguments.env_file:
        arguments.env_file = os.path.abspath(os.path.expanduser(arguments.env_file))
    given = {flag: getattr(arguments, name) for name, flag in _KEPT.items()}
    return [
        flag if each is True else f"{flag}={each}"
        for flag, value in given.items()
        if value is not None and value is not False
        for each in (value if isinstance(value, list) else [value])
    ]
