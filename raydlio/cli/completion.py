"""The command that prints a shell's completion script."""

from __future__ import annotations

from argparse import Namespace
from importlib import import_module
from typing import TYPE_CHECKING

from raydlio.config.parser import add_command
from raydlio.output import streams
from raydlio.output.printing import show

if TYPE_CHECKING:
    from raydlio.config.parser import Commands

_PATHS = ("D", "R", "FILE", "FILE.yaml", "RESULT", "RESULTS", "A", "B", "C", "DIR")


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "completion", _completion, "print a shell's completion script")
    parser.add_argument("shell", choices=("bash", "zsh", "tcsh"))
    parser.add_argument("--json", action="store_true", help="print one JSON document")
    parser.epilog = 'For bash, add this to ~/.bashrc: eval "$(raydlio completion bash)"'


def _completion(arguments: Namespace) -> None:
    import shtab

    root = import_module("raydlio.cli.main").build_parser()
    for command in root._subparsers._actions[-1].choices.values():
        for action in command._actions:
            if action.metavar in _PATHS and action.type is None:
                action.complete = shtab.FILE
    script = shtab.complete(root, arguments.shell)
    if arguments.json:
        show({"shell": arguments.shell, "script": script}, "", as_json=True)
    else:  # Not through `show`, which would break its lines on a terminal.
        streams.write(f"{script}\n", streams.stdout())
