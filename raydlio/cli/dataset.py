"""The commands that describe and check a dataset."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from raydlio.commands.arguments import flags
from raydlio.config.overrides import parse_params
from raydlio.config.parser import add_command
from raydlio.dataset.own.inspection import inspect
from raydlio.dataset.own.read_only import REPAIR
from raydlio.dataset.own.report import inspection_summary
from raydlio.dataset.verify import verify
from raydlio.errors import DatasetError
from raydlio.output.printing import show
from raydlio.units import counted, format_bytes

if TYPE_CHECKING:
    from raydlio.config.parser import Commands


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "inspect", _inspect, "say what is in your own dataset")
    parser.add_argument(
        "data_dir", metavar="D", help="a folder, a quoted glob or s3://bucket/prefix"
    )
    parser.add_argument("--save", metavar="FILE.yaml", help="write a workload for --config")
    parser.add_argument(
        "--num-accelerators", "-na", type=int, metavar="N", help="judge the shards for N ranks"
    )
    flags.add_params(parser)
    flags.add_step(parser)
    flags.add_launch(parser)

    parser = add_command(commands, "verify", _verify, "name each missing or damaged file")
    flags.add_workload(parser)
    flags.add_data_dir(parser)
    flags.add_num_processes(parser, "readers (default: up to 8 a host)")
    flags.add_launch(parser)


def _inspect(arguments: Namespace) -> None:
    found = inspect(
        arguments.data_dir,
        save=arguments.save,
        num_accelerators=arguments.num_accelerators,
        batch_size=arguments.batch_size,
        step_time=arguments.step_time,
        params=parse_params(arguments.params),
        **flags.launch_options(arguments),
    )
    saved = f"\nSaved the workload as {arguments.save}." if arguments.save else ""
    show(found, inspection_summary(found) + saved, arguments.json)


def _verify(arguments: Namespace) -> int:
    workload = flags.workload_from(arguments)
    found = verify(
        workload,
        data_dir=arguments.data_dir,
        num_processes=arguments.num_processes,
        **flags.launch_options(arguments),
    )
    files = f"{counted(found.files, 'file')} in {found.data_dir}"
    if found.ok:
        show(found, f"{files}: all whole ({format_bytes(found.bytes_read)} read)", arguments.json)
        return 0
    lines = [f"{each.kind}: {each.message} (on {each.host})" for each in found.problems]
    lines += [
        f"{files}: {len(found.problems):,} missing or damaged.",
        "A glob as --data-dir can leave them out of a run."
        if workload.dataset.read_only
        else REPAIR
        if found.is_generated
        else "Restore them from their source.",
    ]
    show(found, "\n".join(lines), arguments.json)
    return DatasetError.exit_status
