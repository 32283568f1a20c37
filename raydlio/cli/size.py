"""The command that sizes a system from saved results."""

from __future__ import annotations

from argparse import Namespace

from raydlio.cli.command import Task, command
from raydlio.cli.report import add_result_flags
from raydlio.config.parser import Handler, Parser
from raydlio.output.printing import note, show


@command("size", "say how many such systems a number of accelerators needs", Task.READ)
def _build_size(parser: Parser) -> Handler:
    parser.add_argument(
        "results",
        nargs="+",
        metavar="RESULT",
        help="a suite, a search, a run or a checkpoint run; all of one storage system",
    )
    parser.add_argument(
        "--num-accelerators", "-na", required=True, metavar="N", help="the accelerators to feed"
    )
    parser.add_argument(
        "--accelerators-per-host",
        metavar="N",
        help="in each client host (default: as many as one was seen to feed)",
    )
    add_result_flags(parser)
    return _size


def _size(arguments: Namespace) -> None:
    from raydlio.commands.size.command import size

    found = size(
        *arguments.results,
        num_accelerators=arguments.num_accelerators,
        accelerators_per_host=arguments.accelerators_per_host,
        env=arguments.env,
        env_file=arguments.env_file,
    )
    for text in found.notes:
        note(text)
    show(found, found.text, arguments.json)
