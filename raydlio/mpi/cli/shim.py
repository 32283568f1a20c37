"""`--shim DIR`: scripts named mpirun and mpiexec, for tools that call those."""

from __future__ import annotations

import os
import shlex
import sys
from argparse import Namespace
from pathlib import Path

from raydlio.config.flags import given_flags
from raydlio.errors import UsageError
from raydlio.launch.options import Launch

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
    "mpi": "--mpi",
}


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
        f"{flag}={each}"
        for flag, value in given.items()
        if value is not None
        for each in (value if isinstance(value, list) else [value])
    ]
