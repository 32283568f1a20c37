"""The commands of the training benchmark."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from raydlio.cli import kvcache
from raydlio.cli.search import add_trial_flags, run_sweep
from raydlio.commands.arguments import flags
from raydlio.commands.demo import demo
from raydlio.commands.plan import plan_workload
from raydlio.commands.presets import catalogue
from raydlio.config.overrides import parse_params
from raydlio.config.parser import add_command
from raydlio.config.workload import Workload
from raydlio.dataset.datagen import datagen, datagen_summary
from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.checkpoint.plan import CheckpointPlan
from raydlio.kinds.checkpoint.summary import checkpoint_plan_summary
from raydlio.kinds.training.plan import require_metric_window
from raydlio.kinds.training.run import run
from raydlio.kinds.training.view.summary import plan_summary
from raydlio.launch.options import Launch
from raydlio.output.printing import BELOW_THE_BAR, note, show, show_result, show_runs
from raydlio.output.text import table
from raydlio.units import format_bytes, format_seconds

if TYPE_CHECKING:
    from raydlio.config.parser import Commands


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "demo", _demo, "generate, run and report a small workload here")
    parser.add_argument("--num-accelerators", "-na", type=int, default=2, metavar="N")
    flags.add_params(parser)
    flags.add_data_dir(parser, "a temporary folder here")
    flags.add_results_dir(parser)
    flags.add_launch(parser)

    parser = add_command(commands, "presets", _presets, "list the built-in workloads")
    flags.add_launch(parser, hidden=True)

    parser = add_command(commands, "plan", _plan, "show steps, sizes and bandwidth; starts nothing")
    flags.add_workload(parser)
    flags.add_step(parser)
    flags.add_size(parser)
    flags.add_num_processes(parser, "for a checkpoint workload")
    flags.add_data_dir(parser)
    kvcache.add_settings(parser)
    flags.add_launch(parser)

    parser = add_command(commands, "datagen", _datagen, "write a dataset, or finish writing it")
    flags.add_workload(parser)
    flags.add_data_dir(parser)
    flags.add_num_processes(parser, "writers (default: up to 8 a host)")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace the dataset that raydlio wrote there"
    )
    flags.add_launch(parser)

    parser = add_command(commands, "run", _run, "run the training benchmark")
    flags.add_workload(parser)
    flags.add_step(parser)
    flags.add_size(parser)
    flags.add_data_dir(parser)
    flags.add_results_dir(parser)
    flags.add_checkpoint_folder(parser, "for a workload with workflow.checkpoint=true")
    parser.add_argument(
        "--loader",
        metavar="MODULE:FUNCTION",
        help="take batches from function(rank, world_size, epoch), in place of raydlio's readers",
    )
    parser.add_argument("--steps", type=int, metavar="K", help="steps an epoch (default: all)")
    parser.add_argument(
        "--calibrate",
        action="store_true",
        help="then repeat briefly on null://, for the AU of these clients with perfect storage",
    )
    parser.add_argument(
        "--sweep",
        nargs="+",
        action="extend",
        metavar="KEY=A,B,C",
        help="run a short trial for each value of a key, or of num_accelerators",
    )
    parser.add_argument(
        "--keep-all-steps",
        action="append_const",
        dest="params",
        const="output.max_step_records=0",
        help="save a record of every step, also above 2 million; takes 250 MiB a million",
    )
    add_trial_flags(parser)
    flags.add_repeat(parser)
    parser.add_argument("--strict", action="store_true", help="exit 3 if AU is below the bar")
    flags.add_launch(parser)


def _demo(arguments: Namespace) -> None:
    show_result(
        lambda: demo(
            data_dir=arguments.data_dir,
            num_accelerators=arguments.num_accelerators,
            results_dir=arguments.results_dir,
            params=parse_params(arguments.params),
            **flags.launch_options(arguments),
        ),
        arguments.json,
    )


def _presets(arguments: Namespace) -> None:
    entries = catalogue()
    rows = [("MODEL", "ACCELERATOR", "FORMAT", "FILES", "SAMPLE", "BATCH", "STEP", "AU BAR")]
    for entry in entries:
        if entry["kind"] == "training":
            rows.append(
                (
                    entry["model"],
                    entry["accelerator"],
                    entry["format"],
                    f"{entry['num_files_train']:,}",
                    format_bytes(entry["sample_bytes"]),
                    f"{entry['batch_size']:,}",
                    format_seconds(entry["computation_time_s"]),
                    f"{entry['au_bar_percent']:g}%",
                )
            )
    models = ", ".join(entry["model"] for entry in entries if entry["kind"] == "checkpoint")
    show({"presets": entries}, f"{table(rows)}\n\nCheckpointing: {models}", arguments.json)


def _plan(arguments: Namespace) -> None:
    if kvcache.is_meant(arguments):
        kvcache.show_plan(arguments)
        return
    workload = flags.workload_from(arguments)
    for text in workload.notes:
        note(text)
    ranks = arguments.num_accelerators
    planned = plan_workload(
        workload,
        Launch(**flags.launch_options(arguments)),
        arguments.num_processes if ranks is None else ranks,
        arguments.client_host_memory_in_gb,
        arguments.data_dir,
    )
    if isinstance(planned, CheckpointPlan):
        show(planned, checkpoint_plan_summary(workload, planned), arguments.json)
        return
    try:
        require_metric_window(workload, planned)
    except ConfigError as error:
        note(f"`run` would refuse this, since {error.message}. {error.hint}")
    show(planned, plan_summary(workload, planned), arguments.json)


def _datagen(arguments: Namespace) -> None:
    done = datagen(
        flags.workload_from(arguments),
        data_dir=arguments.data_dir,
        num_processes=arguments.num_processes,
        overwrite=arguments.overwrite,
        **flags.launch_options(arguments),
    )
    show(done, datagen_summary(done), arguments.json)


def _run(arguments: Namespace) -> int:
    for flag in ("repeat", "loader", "steps"):
        if arguments.sweep and getattr(arguments, flag) is not None:
            raise UsageError(f"--{flag} cannot go with --sweep", "Leave one of them out.")
    if arguments.sweep:
        return run_sweep(arguments)
    if arguments.trial_seconds is not None:
        raise UsageError(
            "--trial-seconds goes with --sweep",
            "Shorten a single run with train.total_training_steps and train.epochs.",
        )
    is_bare = arguments.loader is not None and not (arguments.model or arguments.config)
    workload = flags.adjusted(Workload(), arguments) if is_bare else flags.workload_from(arguments)
    if arguments.checkpoint_folder is not None and not workload.workflow.checkpoint:
        note("--checkpoint-folder does nothing without --params workflow.checkpoint=true.")
    results = show_runs(
        arguments,
        run,
        workload,
        data_dir=arguments.data_dir,
        num_accelerators=arguments.num_accelerators,
        results_dir=arguments.results_dir,
        checkpoint_folder=arguments.checkpoint_folder,
        loader=arguments.loader,
        steps=arguments.steps,
        calibrate=arguments.calibrate,
        probe=arguments.probe,
        client_host_memory_in_gb=arguments.client_host_memory_in_gb,
        **flags.launch_options(arguments),
    )
    passed = all(result.train.meets_au_bar for result in results)
    return BELOW_THE_BAR if arguments.strict and not passed else 0
