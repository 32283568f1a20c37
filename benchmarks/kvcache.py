"""The KV cache benchmark beside MLPerf's engine, a rank's memory, and Mooncake's hits.

`--engine` is the `kv_cache_benchmark` folder of mlcommons/storage, and `--engine-python` has numpy
and PyYAML. `--trace` is the first 2,000 lines of Mooncake's conversation trace.
"""

import json
import os
import resource
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, NamedTuple

import raydlio
from benchmarks.common.figure import Figure, beside
from benchmarks.common.options import Refused
from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.mlperf.driver import MlperfKvCache
from raydlio.kinds.kvcache.mlperf.pattern import OPTIONS
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.launch.options import Launch
from raydlio.runner.run import run_job
from raydlio.runner.session import session
from raydlio.units import GIB, MIB
from tests.support.storages import fuse_views

PEER = "MLPerf's engine"
QUIET = Launch(progress=False)
PARTS = ("engine", "memory", "mooncake")
REPEATED_BLOCKS = 15_771
# At full size a capped storage would finish too few requests to compare. With one layer and one
# KV head of 32 values, tiny-1b has 1/192 of its bytes.
SHRINK = 192
# The engine's users share one random stream, so two runs of it differ by over 10% in their mix of
# reads and writes. Here each user gets the stream that it has in raydlio, and so the same requests.
ENGINE = """
import functools, random, sys
from kv_cache import benchmark, cli, models
stream = functools.cache(lambda name: random.Random(f"42 {int(name[5:])}"))
class ByUser:
    def __getattr__(self, name):
        caller = sys._getframe(1)
        is_user = caller.f_code.co_name == "user_worker"
        return getattr(stream(caller.f_locals["user"].user_id) if is_user else random, name)
benchmark.random = ByUser()
benchmark.IntegratedBenchmark._print_summary = lambda *_: None  # It fails in some versions.
if sys.argv.pop(1) == "shrunk":
    model = models.MODEL_CONFIGS["tiny-1b"]
    model.num_layers = model.kv_heads = 1
    model._kv_dim_override = 32
cli.main()
"""


class Engine(NamedTuple):
    folder: Path
    python: Path


def with_peak(job, root):
    """The job's result, and its largest rank's peak resident memory."""
    peaks = []
    job.follow_up = lambda group: peaks.extend(
        group.all(lambda context: resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024)
    )
    return run_job(job, QUIET, f"{root}/results"), max(peaks)


def both_engines(engine, root, cache, option):
    """Tokens/s, bytes/s read and written, and peak memory: raydlio's, then MLPerf's."""
    result, peak = with_peak(MlperfKvCache(cache, 1, [option], capacity_bytes=8 * GIB), root)
    (found,) = result.options
    ours = (found.tokens_per_s, found.read_bytes_per_s, found.write_bytes_per_s, peak)
    words = (
        f"{'shrunk' if option.tensor_parallel > 1 else 'whole'} --model tiny-1b --seed 42 "
        f"--num-users {option.users} --duration {option.duration_s:.0f} --gpu-mem-gb 0 "
        "--cpu-mem-gb 0 --generation-mode none --max-concurrent-allocs 16 --storage-capacity-gb 8"
    ).split()
    places = ["--cache-dir", f"{cache}/engine", "--output", f"{root}/engine.json"]
    process = subprocess.Popen(
        [engine.python, "-c", ENGINE, *words, *places],
        env=os.environ | {"PYTHONPATH": str(engine.folder)},
        cwd=root,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
    )
    _, status, usage = os.wait4(process.pid, 0)
    if status:
        sys.exit("MLPerf's engine failed.")
    summary = json.loads(Path(root, "engine.json").read_text())["summary"]
    stats = summary["cache_stats"]
    rates = (GIB * stats[f"tier_storage_{verb}_bandwidth_gbps"] for verb in ("read", "write"))
    return ours, (summary["avg_throughput_tokens_per_sec"], *rates, usage.ru_maxrss * 1024)


def beside_engine(engine, seconds, root):
    option = replace(OPTIONS[0], model="tiny-1b", users=30, duration_s=seconds)
    with fuse_views("capped-100") as place:
        ours, theirs = both_engines(
            engine, root, place.roots[0], replace(option, tensor_parallel=SHRINK)
        )
    rates = (("tokens", "tokens/s", 1), ("reading", "MiB/s", MIB), ("writing", "MiB/s", MIB))
    for (name, unit, size), mine, other in zip(rates, ours, theirs, strict=False):
        what = f"MLPerf's pattern on storage capped at 100 MB/s, {name}"
        yield beside(what, mine / size, unit, PEER, other / size, at_least=0.9, at_most=1.1)
    ours, theirs = both_engines(
        engine, root, f"{root}/cache", replace(option, users=20, duration_s=5)
    )
    what = "Peak memory with 20 users of `tiny-1b`"
    yield beside(what, ours[-1] / MIB, "MiB", PEER, theirs[-1] / MIB, at_most=0.1)


def rereading(root, chunks, pause_s, repeats):
    """A trace that writes so many chunks, and after the pause reads them again and again."""
    row = {"input_length": 256 * chunks, "hash_ids": list(range(chunks // 2))}
    times = [0, *[1000 * pause_s] * repeats]
    path = Path(root, "trace.jsonl")
    path.write_text("".join(json.dumps({"timestamp": at, **row}) + "\n" for at in times))
    return {"trace": path, "prefill_rate": 1e9, "num_accelerators": 1}


def memory(root):
    """The model with the largest chunks, and every reader and writer at work."""
    trace = rereading(root, 16, 15, 1)
    job = KvCache(KvCacheSettings(cache_dir=f"{root}/cache", model="llama2-7b", **trace))
    result, peak = with_peak(job, root)
    if not result.kvcache.bytes_read:
        sys.exit("The disk is too slow: nothing was written in time to be read.")
    what = "A rank's peak with the largest chunks (`llama2-7b`)"
    planned = result.plan.buffer_bytes
    yield beside(what, peak / 1e6, "MB", "the plan's buffers", planned / 1e6, at_most=1.1)


def mooncake(trace, root):
    reuse = raydlio.kvcache(
        model="llama3.1-8b",
        cache_dir=f"{root}/cache",
        num_accelerators=2,
        trace=trace,
        speedup=30,
        scale=1e-4,
        prefill_rate=1e7,
        results_dir=f"{root}/results",
        progress=False,
    ).kvcache.reuse
    blocks = (reuse.hit + reuse.partial + reuse.being_written) / 2
    what = "Mooncake's trace, repeated blocks accounted for"
    yield beside(what, blocks, "", "the trace", REPEATED_BLOCKS, at_least=1, at_most=1)
    yield Figure("Of their chunks, hit", reuse.hit)
    yield Figure("Of their chunks, still being written", reuse.being_written)
    yield Figure("Of their chunks, partial", reuse.partial)


def measure(
    *,
    engine: Path | None = None,
    engine_python: Path = Path(sys.executable),
    trace: Path | None = None,
    seconds: Annotated[float, "of each side on capped storage"] = 25,
    only: Sequence[Literal[PARTS]] = PARTS,
):
    if ("engine" in only and not engine) or ("mooncake" in only and not trace):
        raise Refused("give --engine and --trace, or leave their parts out with --only")
    parts = {
        "engine": partial(beside_engine, Engine(engine, engine_python), seconds),
        "memory": memory,
        "mooncake": partial(mooncake, trace),
    }
    with session(QUIET) as cluster:
        cluster.connect()
        for name in only:
            with tempfile.TemporaryDirectory(dir=Path.cwd()) as root:
                yield from parts[name](root)
