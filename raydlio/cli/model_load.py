"""The command of the model-loading benchmark."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING, Any

from raydlio.commands.arguments import flags
from raydlio.config.parser import add_command
from raydlio.kinds.model_load.driver import ModelLoad, model_load
from raydlio.kinds.model_load.plan import STRATEGIES
from raydlio.launch.options import Launch
from raydlio.output.printing import show, show_runs

if TYPE_CHECKING:
    from raydlio.config.parser import Commands

_PLANNED = ("model_dir", "replicas", "tensor_parallel", "strategy", "concurrency", "model", "scale")


def add_commands(commands: Commands) -> None:
    summary = "time replicas of a served model until they are ready"
    parser = add_command(commands, "model-load", _model_load, summary)
    add = parser.add_argument
    add("--model-dir", required=True, metavar="D", help="the folder or prefix of its safetensors")
    add("--replicas", type=int, default=1, metavar="R", help="how many start at once (default: 1)")
    add("--tensor-parallel", type=int, default=1, metavar="T", help="ranks a replica (default: 1)")
    add("--strategy", choices=STRATEGIES, default="slices", help="what each of those ranks reads")
    add("--concurrency", type=int, metavar="N", help="reads in flight a rank (default: 16; S3: 8)")
    add("--model", "-m", help="generate this preset in D first, such as llama3-8b")
    add("--scale", type=float, default=1.0, metavar="SHARE", help="shrink the generated model")
    add("--keep", action="store_true", help="leave the generated model in D")
    add("--no-scaling", dest="scaling", action="store_false", help="do not also time 1, 2, 4 ...")
    add("--what-if", action="store_true", help="print the plan and start nothing")
    flags.add_no_probe(parser)
    flags.add_repeat(parser)
    flags.add_results_dir(parser)
    flags.add_launch(parser)


def _model_load(arguments: Namespace) -> None:
    planned: dict[str, Any] = {name: getattr(arguments, name) for name in _PLANNED}
    options = flags.launch_options(arguments)
    if arguments.what_if:
        from raydlio.kinds.model_load.view import plan_summary

        job = ModelLoad(launch=Launch(**options), **planned)
        show(job.plan, plan_summary(job.model, job.plan), arguments.json)
        return
    options |= {
        name: getattr(arguments, name) for name in ("keep", "scaling", "probe", "results_dir")
    }
    show_runs(arguments, model_load, **planned, **options)
