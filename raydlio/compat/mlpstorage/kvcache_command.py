"""mlpstorage's `closed|open|whatif kvcache run|datasize`."""

from __future__ import annotations

import os
from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from raydlio.compat import flags
from raydlio.compat.execution import looped
from raydlio.compat.mlpstorage import places
from raydlio.compat.mlpstorage.datasize import named_host_count
from raydlio.compat.mlpstorage.kvcache_files import KvCacheFolder
from raydlio.config.flags import add_flags, add_json, given_flags
from raydlio.config.locations import normalize_location
from raydlio.config.parser import Parser
from raydlio.config.settings import read_value
from raydlio.config.value_types import Duration, HowMany, Size
from raydlio.errors import UsageError
from raydlio.kinds.kvcache.mlperf.driver import MlperfKvCache
from raydlio.kinds.kvcache.mlperf.pattern import GENERATION_S, LONGEST_TOKENS, OPTIONS, MlperfOption
from raydlio.kinds.kvcache.mlperf.result import MlperfKvCacheResult
from raydlio.kinds.kvcache.models import find_model
from raydlio.launch.options import Launch
from raydlio.output.printing import note, show
from raydlio.output.text import table
from raydlio.results.rules import Finding
from raydlio.runner.run import Run
from raydlio.runner.session import session
from raydlio.runner.settings import RunSettings
from raydlio.units import counted, format_bytes, format_seconds

_USAGE = "%(prog)s run|datasize [FLAGS]"
_DESCRIPTION = "MLPerf's KV cache pattern and its three options. See also `raydlio kvcache`."
_MAX_USERS = 10_000
# What only OPEN may set, with mlpstorage's defaults there. They apply to all three options.
_OPEN: dict[str, Any] = {
    "model": "tiny-1b",
    "num_users": 100,
    "duration": 60.0,
    "cpu_mem_gb": 32.0,
    "gpu_mem_gb": 0.0,
    "generation_mode": "realistic",
    "disable_multi_turn": False,
    "disable_prefix_caching": False,
    "seed": 42,
    "trials": 3,
    "inter_option_delay": 90.0,
    "max_concurrent_allocs": None,
}
_LARGEST = 1_000_000  # Of seconds, GiB or writes.
_LACKING = ("enable_rag", "enable_autoscaling", "enable_latency_tracing", "config")
_UNUSED: dict[tuple[str, ...], int] = {
    (flag,): 1
    for flag in (
        "--performance-profile",
        "--rag-num-docs",
        "--autoscaler-mode",
        "--kvcache-bin-path",
    )
}


def main(mode: str, words: Sequence[str]) -> int:
    parser = _parser(mode)
    arguments, rest = flags.parse(parser, words, typed_wins=True)
    if rest not in (["run"], ["datasize"]):
        parser.error("expected run or datasize")
    places.fill_from_variables(arguments)
    options, launch = _options(mode, arguments), RunSettings(**given_flags(arguments, Launch))
    trials = read_value(HowMany, arguments.trials, "--trials")
    each = launch.ranks(arguments.accelerators_per_host, "--npernode", 1)
    hosts = named_host_count(launch) or 1
    ranks = launch.ranks(arguments.num_processes, "--num-processes", each * hosts)
    if rest == ["datasize"]:
        _show_plan(options, ranks, trials, arguments.json)
        return 0
    if arguments.cache_dir is None:
        raise UsageError("--cache-dir is missing", "Name a folder on the storage to be measured.")
    parent = places.results_parent(arguments, mode, "kv_cache", options[0].model, "run")
    capacity = arguments.capacity

    def job() -> MlperfKvCache:
        return MlperfKvCache(
            arguments.cache_dir,
            ranks,
            options,
            trials=trials,
            delay_s=_not_negative(arguments, "inter_option_delay"),
            capacity_bytes=None if capacity is None else read_value(Size, capacity, "--capacity"),
            findings=list(_findings(mode, arguments, parent)),
        )

    def run() -> MlperfKvCacheResult:
        recorded = {name: getattr(arguments, name) for name in (*_OPEN, "systemname")}
        with session(launch) as current:
            folder = KvCacheFolder(parent, current.environment, recorded | {"mode": mode})
            return Run(launch, job).run_in(current, folder)

    job()  # Refuses what it can before a folder is claimed.
    if arguments.what_if:
        _show_plan(options, ranks, trials, arguments.json)
        return 0
    loops = 1 if arguments.loops is None else read_value(HowMany, arguments.loops, "--loops")
    looped(run, loops, arguments.json)
    return 0


def _parser(mode: str) -> Parser:
    parser = flags.new_parser(f"{mode} kvcache", _USAGE, _DESCRIPTION)
    add = parser.add_argument
    add("--cache-dir", metavar="D", help="the storage to measure")
    add(
        "--capacity", metavar="SIZE", help="the most that D holds (default: 95%% of its free space)"
    )
    add("--num-processes", "-np", type=int, metavar="N", help="ranks in all (default: 1 a host)")
    add("--npernode", dest="accelerators_per_host", type=int, metavar="K", help="ranks a host")
    add = parser.add_argument_group("open and whatif, for all three options").add_argument
    add("--model", "-m", help="default: tiny-1b")
    add("--num-users", "-nu", type=int, metavar="N", help="of each rank (default: 100)")
    add("--duration", "-d", type=float, metavar="SECONDS", help="of a trial (default: 60)")
    add("--cpu-mem-gb", type=float, metavar="G", help="each rank's memory tier (default: 32)")
    add("--gpu-mem-gb", type=float, metavar="G", help="ignored, as on a host without a GPU")
    add("--generation-mode", choices=GENERATION_S, help="default: realistic")
    add("--seed", type=int, help="of rank 0 (default: 42)")
    add("--trials", type=int, metavar="N", help="of each option (default: 3)")
    add("--inter-option-delay", type=float, metavar="SECONDS", help="default: 90")
    add("--max-concurrent-allocs", type=int, metavar="N", help="writes at once; 0 for no limit")
    for name in ("multi-turn", "prefix-caching"):
        add(f"--disable-{name}", action="store_true", default=None)
    for name in _LACKING:
        add(_flag(name), nargs="?", const=True, help="not supported")
    flags.add_unused(parser, _UNUSED)
    flags.add_universal(parser)
    add_flags(parser, Launch)
    add_json(parser)
    return parser


def _options(mode: str, arguments: Namespace) -> list[MlperfOption]:
    """Also fills in the defaults."""
    if lacking := [_flag(name) for name in _LACKING if getattr(arguments, name)]:
        raise UsageError(f"raydlio lacks {lacking[0]}", "No official option uses it. Leave it out.")
    given = [name for name in _OPEN if getattr(arguments, name) is not None]
    if mode == "closed" and given:
        raise UsageError(f"CLOSED fixes {_flag(given[0])}", "Leave it out, or say `open`.")
    if arguments.gpu_mem_gb:
        note("there is no GPU tier, as in MLPerf's engine on a host without a GPU.")
    vars(arguments).update({name: each for name, each in _OPEN.items() if name not in given})
    if mode == "closed":
        arguments.model = OPTIONS[0].model
        return list(OPTIONS)
    if not 1 <= arguments.num_users <= _MAX_USERS:
        raise UsageError(f"--num-users is {arguments.num_users}", f"Give 1 to {_MAX_USERS:,}.")
    changes: dict[str, Any] = {
        "model": find_model(arguments.model).name,
        "users": arguments.num_users,
        "duration_s": read_value(Duration, arguments.duration, "--duration"),
        "cpu_memory_gib": _not_negative(arguments, "cpu_mem_gb"),
        "generation": arguments.generation_mode,
        "multi_turn": not arguments.disable_multi_turn,
        "prefixes": not arguments.disable_prefix_caching,
        "seed": arguments.seed,
    }
    if arguments.max_concurrent_allocs is not None:
        changes["writes_at_once"] = int(_not_negative(arguments, "max_concurrent_allocs"))
    return [replace(option, **changes) for option in OPTIONS]


def _findings(mode: str, arguments: Namespace, results: str) -> Iterator[Finding]:
    if mode != "closed":
        yield "OPEN", f"`{mode}` replaces the options' model, users, memory and duration"
    if arguments.capacity is not None:
        yield "OPEN", "--capacity replaces MLPerf's, which is 95% of the free space"
    cache = normalize_location(arguments.cache_dir)
    if "://" in cache:
        yield "OPEN", "MLPerf's engine has no object storage"
    elif "://" not in results and _device(cache) == _device(results):
        category: Any = "OPEN" if arguments.skip_fs_separation_gate else "INVALID"
        yield category, "the cache and the results are on the same filesystem"


def _device(path: str) -> int:
    return os.stat(next(p for p in (Path(path), *Path(path).parents) if os.path.exists(p))).st_dev


def _show_plan(options: Sequence[MlperfOption], ranks: int, trials: int, as_json: bool) -> None:
    rows = [("OPTION", "MODEL", "USERS", "MEMORY", "TRIAL", "AN ENTRY A USER", "LONGEST ENTRY")]
    rows += [
        (
            str(each.number),
            each.model,
            f"{each.users:,}",
            f"{each.cpu_memory_gib:g} GiB",
            format_seconds(each.duration_s),
            format_bytes(ranks * each.working_bytes),
            format_bytes(LONGEST_TOKENS * each.token_bytes),
        )
        for each in options
    ]
    size_bytes = ranks * max(each.working_bytes for each in options)
    text = (
        f"{counted(ranks, 'rank')}, {counted(trials, 'trial')} of each option\n"
        f"{table(rows, '  ')}\n"
        f"Allow at least {format_bytes(size_bytes)}. A trial writes all that the storage can take, "
        "and evicts when it is full."
    )
    show({"ranks": ranks, "trials": trials, "bytes": size_bytes, "options": options}, text, as_json)


def _not_negative(arguments: Namespace, name: str) -> float:
    if not 0 <= (value := float(getattr(arguments, name))) <= _LARGEST:
        raise UsageError(f"{_flag(name)} is {value:g}", f"Give a number from 0 to {_LARGEST:,}.")
    return value


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
