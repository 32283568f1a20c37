"""The `raydlio` command: parse, run one verb, and turn its outcome into output and a status."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
from collections.abc import Sequence
from importlib import import_module

import raydlio
from raydlio.cli.overview import group_by_task
from raydlio.config.parser import Parser
from raydlio.errors import Interrupted, RaydlioError
from raydlio.launch.cluster import monitor
from raydlio.output import streams
from raydlio.output.printing import print_ending

_MODULES_AND_VERBS = {
    "cli.training": "demo presets plan datagen run",
    "cli.checkpoint": "checkpoint",
    "cli.search": "find-max",
    "cli.dataset": "inspect verify",
    "cli.report": "report compare",
    "cli.hosts": "doctor cluster",
    "cli.kvcache": "kvcache",
    "cli.model_load": "model-load",
    "cli.mix": "mix",
    "cli.suite": "suite clean",
    "cli.completion": "",
    "mpi.cli.command": "mpirun mpiexec exec",
    "cli.other_tools": "",
}
"""A verb that is listed starts sooner, since it is spared the other modules' imports."""


def build_parser(first_word: str | None = None) -> Parser:
    parser = Parser(
        prog="raydlio",
        description="A storage benchmark for ML: the MLPerf Storage and DLIO workloads on Ray.",
        epilog="Start with `raydlio demo`. Exit status: 0 done, 1 the run failed, 2 bad usage, "
        "config or dataset, 3 below the bar (--strict), 130 interrupted.",
    )
    parser.add_argument("--version", action="version", version=f"raydlio {raydlio.__version__}")
    commands = parser.add_subparsers(metavar="COMMAND")
    own = [module for module, verbs in _MODULES_AND_VERBS.items() if first_word in verbs.split()]
    for module in own or _MODULES_AND_VERBS:
        import_module(f"raydlio.{module}").add_commands(commands)
    group_by_task(parser, commands)
    return parser


def main(argv: Sequence[str] | None = None) -> int:
    status = _run(argv)
    if argv is None and monitor.is_stuck():  # Ray's native code would hang or abort at exit.
        os._exit(status)
    return status


def _run(argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in words[: words.index("--") if "--" in words else None]
    streams.prepare()
    try:
        with contextlib.ExitStack() as until_exit:
            until_exit.callback(streams.flush)  # Also after --help, which exits by itself.
            parser = build_parser(next(iter(words), None))
            arguments = parser.parse_words(words)
            if not hasattr(arguments, "handler"):
                parser.print_help(sys.stderr)
                return 2
            # The word may belong to a command to execute. Other tools' flags are parsed later.
            as_json = getattr(arguments, "json", as_json)
            if as_json and argv is None:
                streams.reserve_stdout()
            arguments.owns_process, arguments.until_exit = argv is None, until_exit
            return int(arguments.handler(arguments) or 0)
    except (RaydlioError, Interrupted) as error:
        print_ending(error, as_json)
        return error.exit_status
    except KeyboardInterrupt:
        print_ending(Interrupted(), as_json)
        return Interrupted.exit_status
    except BrokenPipeError:  # As in `raydlio presets | head`.
        return 128 + signal.SIGPIPE
