"""`raydlio kvcache` beside LMCache's filesystem back end and vLLM's file I/O.

Both sides write some prompts' chunks and then read them, on each slow filesystem. One chunk of
llama3.1-8b is also followed with strace. `--lmcache-python` has LMCache 0.5.7, and `--vllm` is the
`vllm` folder of vLLM 0.36's unpacked wheel. The engines get no network, which takes root.
"""

import contextlib
import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Literal, NamedTuple

from benchmarks.common.figure import Figure, check
from benchmarks.common.options import Refused, require_programs
from benchmarks.engines import kvcache_peers
from benchmarks.engines.conditions import CONDITIONS, cell, mounted
from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.units import MIB
from tests.support.delays import Behaviour
from tests.support.ranks import ThreadGroup, run_on


class Row(NamedTuple):
    title: str
    layout: str
    o_direct: bool
    prompts: int
    tokens: int


ROWS = {
    "lmcache": Row("LMCache", "lmcache", False, 2, 1024),
    "lmcache-direct": Row("LMCache with O_DIRECT", "lmcache", True, 2, 1024),
    "vllm": Row("vLLM", "vllm", False, 3, 512),
}
TOKEN_BYTES = {"tiny-1b": 24_576, "llama3.1-8b": 131_072}
_CALLS = {
    "stat": "stat|newfstatat|statx|access|faccessat2?",
    "open": "openat",
    "write": "write|writev|pwrite64|pwritev2?",
    "read": "read|readv|pread64|preadv2?",
    "sync": "fsync|fdatasync",
    "rename": "rename|renameat2?",
}
_SERVE = """
import os, sys
from benchmarks.engines.kvcache import ROWS, ThreadGroup, job_of
job = job_of(ROWS[sys.argv[1]]._replace(prompts=1, tokens=512), "llama3.1-8b", sys.argv[2], 4)
job.prepare(group := ThreadGroup(1))
job.measure(group)
os._exit(0)  # Before the checks and the removal, which are not timed.
"""


@contextlib.contextmanager
def peer(command):
    """Yields a function that runs a load on the engine."""
    quiet = os.environ | {"LMCACHE_TRACK_USAGE": "false", "LMCACHE_LOG_LEVEL": "ERROR"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
    with subprocess.Popen(["unshare", "-n", *command], env=quiet, **pipes) as process:

        def run(row, model, folder):
            load = {"prompts": row.prompts, "tokens": row.tokens, "direct": row.o_direct}
            load |= {"folder": folder, "token_bytes": TOKEN_BYTES[model]}
            print(json.dumps(load), file=process.stdin, flush=True)
            return json.loads(process.stdout.readline() or sys.exit(f"{row.title} failed."))

        yield run


def job_of(row, model, folder, again_s):
    blocks = row.tokens // 512
    lines = (
        {"timestamp": 1000 * at_s, "input_length": row.tokens, "hash_ids": [prompt] * blocks}
        for at_s in (0, again_s)
        for prompt in range(row.prompts)
    )
    with tempfile.NamedTemporaryFile("w") as trace:
        print(*map(json.dumps, lines), sep="\n", file=trace, flush=True)
        engine = {"layout": row.layout, "o_direct": row.o_direct, "num_accelerators": 1}
        load = {"trace": trace.name, "prefill_rate": 1e9, "probe": False}
        return KvCache(KvCacheSettings(model=model, cache_dir=folder, **engine, **load))


def run_raydlio(row, folder, storage, again_s):
    """The same figures as a peer gives."""
    job = job_of(row, "tiny-1b", folder, again_s)
    measure, figures = job.measure, {}

    def timed(group):
        figures["began_at"] = time.time()
        measure(group)
        figures["ended_at"] = time.time()
        storage.behave(Behaviour())

    job.measure = timed
    result = run_on(ThreadGroup(1), job)
    if (found := result.kvcache).bytes_read != found.bytes_written:
        sys.exit(f"raydlio had not written {row.title}'s chunks after {again_s:.1f} s.")
    writes = (each for each in result.operations.to_pylist() if each["operation"] == "write")
    return figures | {
        "bytes": found.bytes_written,
        "write_s": max(each["start_s"] + each["duration_s"] for each in writes),
        "read_s": max(result.requests["ttft_s"].to_pylist()[row.prompts :]),
    }


def requests_of(storage, figures):
    """What reached the filesystem. Look-ups are left out: the kernel's cache of names ages."""
    during = [r for r in storage.requests() if figures["began_at"] <= r.at <= figures["ended_at"]]
    # raydlio renews its lease every few seconds, with a small file that is no chunk.
    of_lease = {r.key for r in during if r.size_bytes % 4096 or r.key.endswith(".json")}
    return Counter(
        (each.operation, each.size_bytes)
        for each in during
        if each.key not in of_lease and each.operation not in ("stat", "mkdir")
    )


def rates(row, run_peer, conditions):
    is_same = []
    for condition in conditions:
        with (
            tempfile.TemporaryDirectory() as root,
            mounted(root, condition, writable=True) as (folder, storage),
        ):
            theirs = run_peer(row, "tiny-1b", f"{folder}/engine")
            again_s = 1.25 * theirs["write_s"] + kvcache_peers.SETTLE_S
            ours = run_raydlio(row, f"{folder}/raydlio", storage, again_s)
            is_same.append(requests_of(storage, ours) == requests_of(storage, theirs))
        for verb in ("write", "read"):
            both = (side["bytes"] / side[f"{verb}_s"] / MIB for side in (ours, theirs))
            yield cell(f"{row.title}, {verb}s", condition, *both, "MiB/s", 0.1)
    what = f"{row.title}: the filesystem got the same opens, reads, writes, syncs and renames"
    yield check(what, all(is_same))


def calls_for_a_chunk(logs):
    """The name of one chunk's file, and the calls that named it or its temporary file."""
    lines = sorted(line for log in logs for line in log.read_text().splitlines())
    renames = (re.search(r'rename.*"(\S+)", .*"(\S+\.(?:data|bin))"', line) for line in lines)
    temporary, path = next(filter(None, renames)).groups()
    calls = []
    for line in (line for line in lines if temporary in line or path in line):
        name = re.match(r"\S+ (\w+)", line)[1]
        call = next((call for call, names in _CALLS.items() if re.fullmatch(names, name)), None)
        if call in ("read", "write") and (size_bytes := int(line.rpartition("= ")[2])):
            calls.append(f"{call} {size_bytes / MIB:g} MiB")
        elif call == "open":
            calls.append("create" if "O_CREAT" in line else "open")
            calls[-1] += " with O_DIRECT" * ("O_DIRECT" in line)
        elif call in ("sync", "rename") or (call == "stat" and "AT_EMPTY_PATH" not in line):
            calls.append(call)
    name = re.search(r"/(model|llama3\.1-8b)([_@].*)", path)[2]
    return re.sub("[0-9a-f]{12,}|(?<=/)[0-9a-f]+", lambda hash: "h" * len(hash[0]), name), calls


def traced(name, command):
    row = ROWS[name]
    with tempfile.TemporaryDirectory() as root:
        strace = ["strace", "-ff", "-ttt", "-y", "--seccomp-bpf", "-e", "trace=%file,%desc", "-o"]
        with peer([*strace, f"{root}/theirs", *command]) as run_peer:
            run_peer(row._replace(prompts=1, tokens=512), "llama3.1-8b", f"{root}/engine")
        serve = [sys.executable, "-c", _SERVE, name, f"{root}/raydlio"]
        subprocess.run([*strace, f"{root}/ours", *serve], cwd=Path(__file__).parents[2], check=True)
        ours, theirs = (calls_for_a_chunk(Path(root).glob(f"{s}.*")) for s in ("ours", "theirs"))
    what = f"{row.title}: the calls for a chunk of llama3.1-8b"
    is_same = ours[1] == theirs[1]
    other = "the same" if is_same else ", ".join(theirs[1])
    yield Figure(what, ", ".join(ours[1]), peer=other, passed=is_same)
    yield check(f"{row.title}: a file's name has the same form", ours[0] == theirs[0])


def measure(
    *,
    lmcache_python: Path | None = None,
    vllm: Path | None = None,
    rows: Sequence[Literal[tuple(ROWS)]] = tuple(ROWS),
    conditions: Sequence[Literal[tuple(CONDITIONS)]] = tuple(CONDITIONS),
):
    require_programs("strace", "unshare")
    commands = {
        "lmcache": [lmcache_python, "-P", kvcache_peers.__file__, "lmcache"],
        "vllm": [sys.executable, "-P", kvcache_peers.__file__, "vllm", vllm],
    }
    if any(None in commands[ROWS[name].layout] for name in rows):
        raise Refused("give --lmcache-python and --vllm, or leave their rows out with --rows")
    for name in rows:
        command = commands[ROWS[name].layout]
        with peer(command) as run_peer:
            yield from rates(ROWS[name], run_peer, conditions)
        yield from traced(name, command)
