"""The command of the KV cache benchmark, and its flags for `plan` and `find-max`."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from raydlio.commands.arguments import flags
from raydlio.commands.kind_choice import is_kvcache
from raydlio.commands.plan import plan_cache
from raydlio.config.parser import add_command
from raydlio.errors import UsageError
from raydlio.kinds.kvcache.driver import kvcache
from raydlio.kinds.kvcache.models import MODELS
from raydlio.kinds.kvcache.plan import LAYOUTS, KvCacheOptions
from raydlio.launch.options import Launch
from raydlio.output.printing import show, show_runs

if TYPE_CHECKING:
    from raydlio.config.parser import Commands

_SETTINGS = ("duration", "rate", "speedup", *KvCacheOptions.__annotations__)
_OF_A_WORKLOAD = (
    *("config", "accelerator_type", "params", "batch_size", "step_time", "data_dir"),
    *("num_processes", "max_accelerators", "client_host_memory_in_gb"),
)


def add_commands(commands: Commands) -> None:
    summary = "serve LLM requests whose KV cache is on the storage"
    parser = add_command(commands, "kvcache", _kvcache, summary)
    add = parser.add_argument
    add("--model", "-m", required=True, help=", ".join(MODELS))
    add("--num-accelerators", "-na", type=int, metavar="N", help="simulated accelerators in all")
    add_settings(parser)
    add("--what-if", action="store_true", help="print the plan and start nothing")
    flags.add_repeat(parser)
    flags.add_results_dir(parser)
    flags.add_launch(parser)


def add_settings(parser: ArgumentParser, with_load: bool = True) -> Callable[..., object]:
    """Returns the `add_argument` of their group."""
    add = parser.add_argument_group("KV cache").add_argument
    add("--cache-dir", metavar="D", help="a folder or s3://bucket/prefix that all hosts share")
    if with_load:
        add("--duration", metavar="SECONDS", help="of the arrivals (default: 60, or the trace's)")
        add("--rate", type=float, metavar="R", help="requests a second (default: 1 a rank)")
        add("--speedup", type=float, metavar="X", help="replay the trace X times as fast")
    add("--trace", metavar="FILE", help="replay a trace of Mooncake, Azure or BurstGPT")
    room = "half its free space, or 1TiB on an object store"
    add("--capacity", metavar="SIZE", help=f"the most that D holds (default: {room})")
    add("--memory", metavar="SIZE", help="each accelerator's memory tier (default: none)")
    add("--layout", choices=LAYOUTS, help="the chunks' names (default: lmcache)")
    add("--concurrency", type=int, metavar="N", help="chunks in flight (lmcache: 4, vllm: 16)")
    add("--prefill-rate", type=float, metavar="TOKENS", help="a second (default: an H100's)")
    add("--scale", type=float, metavar="SHARE", help="shrink the chunks, to try things out")
    add("--seed", type=int, help="of the conversations (default: 0)")
    return add


def settings(arguments: Namespace) -> dict[str, Any]:
    given = {name: getattr(arguments, name, None) for name in _SETTINGS}
    return {name: value for name, value in given.items() if value is not None}


def is_meant(arguments: Namespace) -> bool:
    """Whether a command that also takes training workloads was asked about a KV cache."""

    def given(*names: str) -> dict[str, Any]:
        return {name: getattr(arguments, name, None) for name in names}

    of_cache = given("ttft", "cache_dir", *_SETTINGS)
    return is_kvcache(arguments.model, of_cache, given(*_OF_A_WORKLOAD))


def show_plan(arguments: Namespace) -> None:
    from raydlio.kinds.kvcache.view import plan_summary

    plan = plan_cache(
        Launch(**flags.launch_options(arguments)),
        arguments.model,
        arguments.num_accelerators,
        arguments.cache_dir,
        **settings(arguments),
    )
    show(plan, plan_summary(plan), arguments.json)


def common_arguments(arguments: Namespace) -> dict[str, Any]:
    if arguments.cache_dir is None:
        raise UsageError("--cache-dir is missing", "Name a folder on the storage to be measured.")
    names = ("model", "cache_dir", "num_accelerators", "results_dir")
    own = {name: getattr(arguments, name) for name in names}
    return own | settings(arguments) | flags.launch_options(arguments)


def _kvcache(arguments: Namespace) -> None:
    if arguments.what_if:
        show_plan(arguments)
    else:
        show_runs(arguments, kvcache, **common_arguments(arguments))
