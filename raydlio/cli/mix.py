"""The command that runs jobs together."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from raydlio.commands.arguments import flags
from raydlio.config.parser import add_command
from raydlio.launch.options import Launch
from raydlio.output.printing import show, show_result
from raydlio.output.text import table

if TYPE_CHECKING:
    from raydlio.config.parser import Commands


def add_commands(commands: Commands) -> None:
    parser = add_command(
        commands, "mix", _mix, "run jobs alone and together, and show what each loses"
    )
    parser.add_argument("file", metavar="FILE.yaml", help="the jobs, each with its start time")
    parser.add_argument("--what-if", action="store_true", help="check the file and start nothing")
    flags.add_results_dir(parser)
    flags.add_launch(parser)


def _mix(arguments: Namespace) -> None:
    from raydlio.studies.mix.run import mix, read_mix

    options = flags.launch_options(arguments)
    if not arguments.what_if:
        show_result(
            lambda: mix(arguments.file, results_dir=arguments.results_dir, **options),
            arguments.json,
        )
        return
    jobs, _ = read_mix(arguments.file, Launch(**options))
    listed = [
        {"name": j.name, "kind": j.kind, "start_s": j.seconds("start", 0), **j.arguments}
        for j in jobs
    ]
    rows = [
        (
            job.name,
            job.kind,
            f"{job.seconds('start', 0):g} s",
            " ".join(f"{k}={v}" for k, v in job.arguments.items()),
        )
        for job in jobs
    ]
    show({"jobs": listed}, table([("JOB", "KIND", "START", ""), *rows]), arguments.json)
