"""mlpstorage's `closed|open|whatif kvcache run|datasize`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Annotated, Any

from raydlio.compat import flags
from raydlio.compat.execution import looped
from raydlio.compat.mlpstorage import places
from raydlio.compat.mlpstorage.datasize import named_host_count
from raydlio.compat.mlpstorage.kvcache_files import KvCacheFolder
from raydlio.compat.mlpstorage.rules import device_of
from raydlio.config.flags import add_flags, add_json, given_flags
from raydlio.config.locations import normalize_location
from raydlio.config.parser import Parser
from raydlio.config.settings import Settings, option, read_value
from raydlio.config.value_types import Delay, Duration, HowMany, InGib, Range, Size
from raydlio.errors import UsageError
from raydlio.kinds.kvcache.mlperf.driver import MlperfKvCache
from raydlio.kinds.kvcache.mlperf.pattern import LONGEST_TOKENS, OPTIONS, Generation, MlperfOption
from raydlio.kinds.kvcache.mlperf.result import MlperfKvCacheResult
from raydlio.kinds.kvcache.mlperf.sizes import mlperf_model
from raydlio.launch.options import Launch
from raydlio.output.printing import note, show
from raydlio.output.text import table
from raydlio.results.rules import RuleFinding
from raydlio.runner.run import Run
from raydlio.runner.session import session
from raydlio.runner.settings import RunSettings
from raydlio.units import counted, format_bytes, format_seconds

_USAGE = "%(prog)s run|datasize [FLAGS]"
_DESCRIPTION = "MLPerf's KV cache pattern and its three options. See also `raydlio kvcache`."
_UP_TO_A_MILLION = Range(ge=0, le=1_000_000)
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


class OpenSettings(Settings, group="open and whatif, for all three options"):
    """What only OPEN may set, with mlpstorage's defaults there."""

    model: str = option("the model that is served", default="tiny-1b", flags="--* -m")
    num_users: Annotated[int, Range(ge=1, le=10_000)] = option(
        "each rank's users", default=100, flags="--* -nu"
    )
    duration: Duration = option("the length of a trial", default=60.0, flags="--* -d")
    cpu_mem_gb: Annotated[float, _UP_TO_A_MILLION, InGib] = option(
        "each rank's memory tier", default=32.0
    )
    gpu_mem_gb: float = option("ignored, as on a host without a GPU", default=0.0, metavar="G")
    generation_mode: Generation = option("how long an output token takes", default="realistic")
    disable_multi_turn: bool = option("end each conversation after one turn", default=False)
    disable_prefix_caching: bool = option("look up no shared prefixes", default=False)
    seed: int = option("the seed of rank 0", default=42)
    trials: HowMany = option("trials of each option", default=3)
    inter_option_delay: Delay = option("the rest between two options", default=90.0)
    max_concurrent_allocs: Annotated[int, _UP_TO_A_MILLION] | None = option(
        "writes at once; 0 for no limit", default=None
    )


def main(mode: str, words: Sequence[str]) -> int:
    parser = _parser(mode)
    arguments, rest = flags.parse(parser, words, typed_wins=True)
    if rest not in (["run"], ["datasize"]):
        parser.error("expected run or datasize")
    settings, launch = _settings(mode, arguments), RunSettings(**given_flags(arguments, Launch))
    options, trials = OPTIONS if mode == "closed" else _open_options(settings), settings.trials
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
            delay_s=settings.inter_option_delay,
            capacity_bytes=None if capacity is None else read_value(Size, capacity, "--capacity"),
            findings=list(_findings(mode, arguments, parent)),
        )

    def run() -> MlperfKvCacheResult:
        recorded = settings.as_keywords() | {"systemname": arguments.systemname, "mode": mode}
        with session(launch, results=parent) as current:
            folder = KvCacheFolder(parent, current.environment, recorded)
            return Run(launch, job).run_in(current, folder)

    job()  # Refuses what it can before a folder is claimed.
    if arguments.what_if:
        _show_plan(options, ranks, trials, arguments.json)
        return 0
    looped(run, arguments.loops, arguments.json)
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
    add_flags(parser, OpenSettings)
    for name in _LACKING:
        add(_flag(name), nargs="?", const=True, help="not supported")
    flags.add_unused(parser, _UNUSED)
    flags.add_universal(parser)
    add_flags(parser, Launch)
    add_json(parser)
    return parser


def _settings(mode: str, arguments: Namespace) -> OpenSettings:
    if lacking := [_flag(name) for name in _LACKING if getattr(arguments, name)]:
        raise UsageError(f"raydlio lacks {lacking[0]}", "No official option uses it. Leave it out.")
    given = given_flags(arguments, OpenSettings)
    if mode == "closed" and given:
        raise UsageError(f"CLOSED fixes {_flag(next(iter(given)))}", "Leave it out, or say `open`.")
    if arguments.gpu_mem_gb:
        note("there is no GPU tier, as in MLPerf's engine on a host without a GPU.")
    return OpenSettings(model=OPTIONS[0].model) if mode == "closed" else OpenSettings(**given)


def _open_options(settings: OpenSettings) -> list[MlperfOption]:
    changes: dict[str, Any] = {
        "model": mlperf_model(settings.model),
        "users": settings.num_users,
        "duration_s": settings.duration,
        "cpu_memory_gib": settings.cpu_mem_gb,
        "generation": settings.generation_mode,
        "multi_turn": not settings.disable_multi_turn,
        "prefixes": not settings.disable_prefix_caching,
        "seed": settings.seed,
    }
    if settings.max_concurrent_allocs is not None:
        changes["writes_at_once"] = settings.max_concurrent_allocs
    return [replace(each, **changes) for each in OPTIONS]


def _findings(mode: str, arguments: Namespace, results: str) -> Iterator[RuleFinding]:
    if mode != "closed":
        yield "OPEN", f"`{mode}` replaces the options' model, users, memory and duration"
    if arguments.capacity is not None:
        yield "OPEN", "--capacity replaces MLPerf's, which is 95% of the free space"
    cache = normalize_location(arguments.cache_dir)
    if "://" in cache:
        yield "OPEN", "MLPerf's engine has no object storage"
    elif "://" not in results and device_of(cache) == device_of(results):
        category: Any = "OPEN" if arguments.skip_fs_separation_gate else "INVALID"
        yield category, "the cache and the results are on the same filesystem"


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


def _flag(name: str) -> str:
    return f"--{name.replace('_', '-')}"
