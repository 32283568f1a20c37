"""The command of the checkpointing benchmark."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from raydlio.commands.arguments import flags
from raydlio.config.parser import add_command
from raydlio.kinds.checkpoint.driver import checkpoint
from raydlio.output.printing import show_runs

if TYPE_CHECKING:
    from raydlio.config.parser import Commands


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "checkpoint", _checkpoint, "save and load a model's checkpoints")
    flags.add_workload(parser)
    group = parser.add_argument_group("checkpoints")
    flags.add_num_processes(group, "ranks (default: the full job's)")
    flags.add_checkpoint_folder(
        group, "a folder, s3://bucket/prefix or null:// (default: the workload's)"
    )
    group.add_argument(
        "--num-checkpoints-write",
        "-ncw",
        type=int,
        metavar="N",
        help="saves; 0 only loads those of an earlier run",
    )
    group.add_argument(
        "--num-checkpoints-read", "-ncr", type=int, metavar="N", help="loads; 0 only saves"
    )
    group.add_argument(
        "--subset",
        action="store_true",
        help="act as the first ranks of the full job (the default with fewer ranks than it has)",
    )
    flags.add_no_probe(parser)
    flags.add_repeat(parser)
    flags.add_results_dir(parser)
    flags.add_launch(parser)


def _checkpoint(arguments: Namespace) -> None:
    show_runs(
        arguments,
        checkpoint,
        flags.workload_from(arguments),
        num_processes=arguments.num_processes,
        checkpoint_folder=arguments.checkpoint_folder,
        results_dir=arguments.results_dir,
        num_checkpoints_write=arguments.num_checkpoints_write,
        num_checkpoints_read=arguments.num_checkpoints_read,
        subset=arguments.subset,
        probe=arguments.probe,
        **flags.launch_options(arguments),
    )
