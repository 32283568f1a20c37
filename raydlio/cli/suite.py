"""The commands that evaluate a whole storage system, and clean it."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from raydlio.commands.arguments import flags
from raydlio.config.parser import add_command
from raydlio.output.printing import show, show_result

if TYPE_CHECKING:
    from raydlio.config.parser import Commands

_PLANNED = ("data_dir", "file", "time_budget", "space_budget", "keep_data")


def add_commands(commands: Commands) -> None:
    summary = "size, run and clean up every benchmark, within a budget"
    parser = add_command(commands, "suite", _suite, summary)
    add = parser.add_argument
    add("--data-dir", "-dd", required=True, metavar="D", help="a folder or s3://bucket/prefix")
    add("--time-budget", metavar="TIME", help="such as 90s, 30m or 2h (default: 30m)")
    add(
        "--space-budget",
        metavar="SIZE",
        help="the most data at one time (default: half of the free space, up to 500GiB)",
    )
    add("--file", metavar="FILE.yaml", help="your own list of jobs")
    add("--keep-data", action="store_true", help="leave the data in the suite's subfolder of D")
    add(
        "--resume",
        nargs="?",
        const=True,
        default=False,
        metavar="RESULT",
        help="run what an unfinished suite lacks (default: the latest one on D)",
    )
    add("--what-if", action="store_true", help="print the plan and start nothing")
    flags.add_results_dir(parser)
    flags.add_launch(parser)

    parser = add_command(commands, "clean", _clean, "remove the data that raydlio made in a folder")
    parser.add_argument("data_dir", metavar="D", help="a folder or s3://bucket/prefix")
    parser.add_argument("--what-if", action="store_true", help="list it and remove nothing")
    flags.add_launch(parser)


def _suite(arguments: Namespace) -> None:
    from raydlio.studies.suite.plan import plan_summary
    from raydlio.studies.suite.run import plan_suite, suite

    given = {key: value for key in _PLANNED if (value := getattr(arguments, key)) is not None}
    if arguments.what_if:
        plan = plan_suite(**given)
        show(plan, plan_summary(plan), arguments.json)
        return
    given |= {key: getattr(arguments, key) for key in ("resume", "results_dir")}
    show_result(lambda: suite(**given, **flags.launch_options(arguments)), arguments.json)


def _clean(arguments: Namespace) -> None:
    from raydlio.commands.clean.run import clean, clean_summary

    done = clean(arguments.data_dir, what_if=arguments.what_if, **flags.launch_options(arguments))
    show(done, clean_summary(done), arguments.json)
