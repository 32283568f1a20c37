"""`model-load` beside vLLM's loaders, safetensors and Run:ai's Model Streamer.

See docs/engines.md.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

import raydlio
from benchmarks.common.figure import Figure
from benchmarks.common.isolation import isolate
from benchmarks.common.options import Refused, require_in_venv
from benchmarks.engines.conditions import CONDITIONS, cell, mounted
from raydlio.kinds.model_load.choice import strategy_to_use
from tests.support import s3, slow_filesystem
from tests.support.cluster import ray_cluster
from tests.support.remote_proxy import remote_proxy

SCALE = 0.01  # Of llama3-8b: 153 MiB in 291 tensors and 4 files.
TOLERANCE = 0.1
TIE = 0.97
"""The engine's own times cannot tell strategies apart that are closer than this."""
ROWS = {
    "mmap": ("mmap", 1, "lazy"),
    "mmap, tensor parallel 2": ("mmap", 2, "lazy"),
    "eager": ("eager", 1, "eager"),
    "prefetch": ("prefetch", 1, "prefetch"),
    "all": ("all", 1, "runai_streamer"),
    "spans, tensor parallel 2": ("spans", 2, "distributed"),
}
"""raydlio's strategy, the ranks, and vLLM's name for it."""


@contextlib.contextmanager
def engine(venv, ranks, env=None):
    """A function that has so many of vLLM's ranks load some files, and returns the times at
    which the first began and the last ended."""
    command = [f"{venv}/bin/python", Path(__file__).with_name("loading_peer.py")]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}

    def answer(peer):
        return peer.stdout.readline() or sys.exit("The engine failed.")

    def load(strategy, files, ranks):
        for place, peer in enumerate(peers[:ranks]):
            print(json.dumps([strategy, files, place, ranks]), file=peer.stdin, flush=True)
        began, ended = zip(*(json.loads(answer(peer)) for peer in peers[:ranks]), strict=True)
        return min(began), max(ended)

    with contextlib.ExitStack() as stack:
        command.append(Path(stack.enter_context(tempfile.TemporaryDirectory()), "group"))
        env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "RUNAI_STREAMER_DIST": "1"} | (env or {})
        peers = [
            stack.enter_context(subprocess.Popen(command, env=env, **pipes)) for _ in range(ranks)
        ]
        for peer in peers:
            answer(peer)
        yield load


def measure(
    *,
    engines: Annotated[Path, "a virtual environment with vLLM and the streamer"],
    conditions: Sequence[Literal[tuple(CONDITIONS)]] = tuple(CONDITIONS),
):
    require_in_venv(engines, "python", "--engines")
    if not slow_filesystem.fuse_is_usable():
        raise Refused(slow_filesystem.MISSING)
    if not s3.find_server():
        raise Refused(s3.MISSING)
    with contextlib.ExitStack() as stack:
        isolate(Path(root := stack.enter_context(tempfile.TemporaryDirectory(dir="/tmp"))))
        os.environ.update(stack.enter_context(ray_cluster(["host"])).env)
        options = {"results_dir": f"{root}/results", "progress": False, "probe": False}
        model = Path(root, "model").absolute()
        raydlio.model_load(model_dir=model, model="llama3-8b", scale=SCALE, keep=True, **options)
        sizes = {path.name: path.stat().st_size for path in sorted(model.glob("*.safetensors"))}
        with engine(engines, 2) as load:
            for _, ranks, vllm_name in ROWS.values():  # Its first use of each imports modules.
                load(vllm_name, [f"{model}/{key}" for key in sizes], ranks)
            for condition in conditions:
                yield from on_a_mount(model, sizes, condition, load, options)
        with s3.running_server() as server:
            bucket = server.new_bucket()
            for key in sizes:
                server.request("PUT", f"{bucket}/{key}", (model / key).read_bytes())
            yield from on_objects(server, bucket, sizes, conditions, engines, options)


def on_a_mount(model, keys, condition, load, options):
    theirs = {}
    for row, (strategy, ranks, vllm_name) in ROWS.items():
        with mounted(model, condition) as (folder, _):
            began, ended = load(vllm_name, [f"{folder}/{key}" for key in keys], ranks)
            peer_s = ended - began
        with mounted(model, condition) as (folder, _):
            result = raydlio.model_load(
                model_dir=folder, strategy=strategy, tensor_parallel=ranks, **options
            )
        theirs |= {strategy: peer_s} if ranks == 1 else {}
        yield cell(row, condition, result.model_load.ready_s, peer_s, "s", TOLERANCE)
    with mounted(model, condition) as (folder, _):
        chosen = raydlio.model_load(model_dir=folder, strategy="best", **options).plan.strategy
    quickest = strategy_to_use(theirs, "mmap")
    is_same = TIE * theirs[chosen] <= theirs[quickest]
    what = f"The strategy to use; {condition}"
    yield Figure(what, chosen, peer="the engine", peer_value=quickest, passed=is_same)


def on_objects(server, bucket, sizes, conditions, venv, options):
    with remote_proxy(server, CONDITIONS["healthy"]) as storage:
        env = server.env | {"AWS_ENDPOINT_URL": storage.addresses[0]}
        own = {
            "RUNAI_STREAMER_S3_USE_VIRTUAL_ADDRESSING": "0",
            # The proxy holds a body back until it is due. A silence makes the streamer retry.
            "RUNAI_STREAMER_S3_REQUEST_TIMEOUT_MS": "60000",
        }
        with engine(venv, 1, env | own) as load:
            files = [f"s3://{bucket}/{key}" for key in sizes]
            for condition in conditions:
                storage.behave(CONDITIONS[condition])
                began, ended = load("runai_streamer", files, 1)
                # From its first request: before that it starts its clients, which is no I/O.
                peer_s = ended - min(each.at for each in storage.requests() if each.at > began)
                peer_s += CONDITIONS[condition].metadata_s  # The proxy logs a request after this.
                result = raydlio.model_load(model_dir=f"s3://{bucket}", env=env, **options)
                ready_s = result.model_load.ready_s
                yield cell("all, on S3", condition, ready_s, peer_s, "s", TOLERANCE)
