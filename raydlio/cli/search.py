"""`find-max`, and `run --sweep`."""

from __future__ import annotations

import re
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from raydlio.cli import kvcache
from raydlio.commands.arguments import flags
from raydlio.config.overrides import parse_params
from raydlio.config.parser import add_command
from raydlio.errors import UsageError
from raydlio.kinds.training.trial import TRIAL_SECONDS
from raydlio.output.printing import BELOW_THE_BAR, show_result, show_runs
from raydlio.studies.search.find_max import find_max
from raydlio.studies.search.max_rate import find_max_rate
from raydlio.studies.search.result import ACCELERATORS
from raydlio.studies.search.sweep import sweep

if TYPE_CHECKING:
    from raydlio.config.parser import Commands

_VALUE = re.compile(r"(?:\[[^\]]*\]|\{[^}]*\}|[^,])+")  # A list or a mapping keeps its commas.


def add_commands(commands: Commands) -> None:
    summary = "find the most accelerators, or requests a second, that stay above the bar"
    parser = add_command(commands, "find-max", _find_max, summary)
    flags.add_workload(parser)
    flags.add_step(parser)
    flags.add_data_dir(parser)
    flags.add_results_dir(parser)
    parser.add_argument("--max-accelerators", type=int, metavar="N", help="try no more than this")
    parser.add_argument(
        "--max-seconds", type=float, metavar="SECONDS", help="begin no trial that would end later"
    )
    flags.add_host_memory(parser)
    flags.add_repeat(parser)
    add_trial_flags(parser)
    parser.add_argument("--strict", action="store_true", help="exit 3 if even one is too many")
    flags.add_launch(parser)
    add = kvcache.add_settings(parser, with_load=False)
    add("--ttft", metavar="SECONDS", help="find the most requests/s within this p99 first token")
    add("--num-accelerators", "-na", type=int, metavar="N", help="that serve the requests")


def add_trial_flags(parser: ArgumentParser) -> None:
    parser.add_argument(
        "--trial-seconds",
        type=float,
        metavar="SECONDS",
        help=f"the compute time of each trial of a search (default: {TRIAL_SECONDS:g})",
    )
    flags.add_no_probe(parser)


def parse_sweeps(words: Sequence[str]) -> dict[str, list[str]]:
    settings: dict[str, list[str]] = {}
    for word in words:
        spelt, _, text = word.partition("=")
        if not (values := [value.strip() for value in _VALUE.findall(text) if value.strip()]):
            raise UsageError(
                "--sweep needs a key and its values",
                "Write --sweep key=a,b,c, such as --sweep reader.read_threads=2,4,8.",
            )
        (key,) = parse_params([f"{spelt.strip().lstrip('-')}=0"])
        if key.lower().replace("-", "_") in (ACCELERATORS, "accelerators"):
            key = ACCELERATORS
        settings.setdefault(key, []).extend(values)
    return settings


def run_sweep(arguments: Namespace) -> int:
    done = show_result(
        lambda: sweep(
            flags.workload_from(arguments),
            parse_sweeps(arguments.sweep),
            num_accelerators=arguments.num_accelerators,
            calibrate=arguments.calibrate,
            **_shared_options(arguments),
        ),
        arguments.json,
    )
    return BELOW_THE_BAR if arguments.strict and not any(t.passed for t in done.trials) else 0


def _find_max_rate(arguments: Namespace) -> int:
    if arguments.ttft is None or arguments.model is None:
        raise UsageError(
            f"{'--model' if arguments.ttft else '--ttft'} is missing",
            "A search of a KV cache needs --model, --cache-dir, --num-accelerators and --ttft.",
        )
    own = {name: getattr(arguments, name) for name in ("ttft", "trial_seconds", "max_seconds")}
    own = {name: value for name, value in own.items() if value is not None}
    found = show_runs(arguments, find_max_rate, **own, **kvcache.common_arguments(arguments))
    return BELOW_THE_BAR if arguments.strict and not all(f.max_requests_per_s for f in found) else 0


def _find_max(arguments: Namespace) -> int:
    if kvcache.is_meant(arguments):
        return _find_max_rate(arguments)
    if arguments.num_accelerators is not None:
        raise UsageError("find-max searches for that number", "Bound it with --max-accelerators.")
    found = show_runs(
        arguments,
        find_max,
        flags.workload_from(arguments),
        max_accelerators=arguments.max_accelerators,
        max_seconds=arguments.max_seconds,
        **_shared_options(arguments),
    )
    return BELOW_THE_BAR if arguments.strict and not all(f.max_accelerators for f in found) else 0


def _shared_options(arguments: Namespace) -> dict[str, Any]:
    seconds = arguments.trial_seconds
    return {
        "data_dir": arguments.data_dir,
        "results_dir": arguments.results_dir,
        "client_host_memory_in_gb": arguments.client_host_memory_in_gb,
        "trial_seconds": TRIAL_SECONDS if seconds is None else seconds,
        "probe": arguments.probe,
        **flags.launch_options(arguments),
    }
