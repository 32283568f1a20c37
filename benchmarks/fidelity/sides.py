"""Runs one side of a cell, raydlio or the peer, on a storage that is ready."""

import contextlib
import json
import os
import shlex
import subprocess
import sys
import tempfile
import time
from dataclasses import dataclass
from datetime import datetime
from pathlib import Path

import psutil
import yaml

import raydlio
from benchmarks.fidelity.loaders import merged
from tests.support import dataset_libraries

PEERS = Path(__file__).parent / "peers"
_MPIRUN = (
    *("mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
    *("--mca", "pml", "ob1", "--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"),
    *("--mca", "mpi_yield_when_idle", "1"),
)
_START_S = 600


@dataclass(frozen=True, kw_only=True)
class Outcome:
    au_percent: float
    steps: int
    started_at: float
    ended_at: float
    passed: bool | None = None
    """raydlio's own verdict."""
    bottleneck: str | None = None
    diagnosis: str | None = None
    rank_memory_bytes: int = 0
    """The peak of raydlio's largest rank."""


def run_raydlio(bench, loader, condition, storage, start_line):
    dataset, ranks = bench.dataset(loader, condition), condition.ranks
    location, env = storage.addresses[0], {}
    if loader.on_s3:
        location, env = f"s3://{dataset.bucket}", bench.s3.env
        env |= {"AWS_ENDPOINT_URL": storage.addresses[0]}
        if ranks > 1:
            env |= {"S3_ENDPOINT_URIS": ",".join(storage.addresses)}
    start_line.wait()
    result = raydlio.run(
        raydlio.Workload.from_dict(dataset.keys),
        data_dir=location,
        num_accelerators=ranks,
        hosts=bench.hosts[:ranks],  # A straggler is a host, so each rank has its own.
        results_dir=tempfile.mkdtemp(dir=bench.folder),
        env=env,
        progress=False,
    )
    started_at = datetime.fromisoformat(result.first_step_at).timestamp()
    return Outcome(
        au_percent=result.train.au_percent,
        steps=result.plan.steps_per_epoch,
        started_at=started_at,
        ended_at=started_at + result.train.epochs[0].duration_s,
        passed=result.train.meets_au_bar,
        bottleneck=result.diagnosis.bottleneck,
        diagnosis=" ".join((result.diagnosis.summary, *result.diagnosis.evidence)),
        rank_memory_bytes=max(result.host_figures["rank_memory_bytes"].to_pylist()),
    )


def run_peer(bench, loader, condition, storage, start_line):
    """The peer starts up first, so that its imports disturb no other cell's epoch."""
    folder = Path(tempfile.mkdtemp(dir=bench.folder))
    env = os.environ | {"DLIO_DROP_CACHES_TIMEOUT": str(_START_S), "TF_CPP_MIN_LOG_LEVEL": "3"}
    if loader.environment:
        python = str(bench.environments[loader.environment] / "bin" / "python")
    else:
        python, env = sys.executable, env | dataset_libraries.ENV | {"TMPDIR": str(folder)}
    _write_job(folder, python, bench.dataset(loader, condition), loader, condition.ranks, storage)
    command = [python, str(PEERS / loader.program)]
    if loader.uses_mpi:
        command = [*_MPIRUN, "-np", str(condition.ranks), *command]
        env["TMPDIR"] = str(folder)  # Two mpiruns that start together race for one session folder.
    if loader.on_s3:
        env |= bench.s3.env | {"AWS_ENDPOINT_URL": storage.addresses[0]}
        env["S3DLIO_RANGE_CONCURRENCY"] = "4"  # As on any host of up to 4 cores.
    with _running(command, folder, env) as process:
        give_up = time.monotonic() + _START_S
        while not (folder / "ready").exists():
            if process.poll() is not None or time.monotonic() > give_up:
                raise _failure(loader, "did not start", folder)
            time.sleep(0.1)
        storage.forget()
        start_line.wait()
        (folder / "go").touch()
        with contextlib.suppress(subprocess.TimeoutExpired):
            process.wait(60 + 20 * bench.steps * loader.step_s * loader.share_of_steps)
        if process.returncode != 0:
            raise _failure(loader, "did not finish", folder)
    return Outcome(**json.loads((folder / "outcome.json").read_text()))


def _write_job(folder, python, dataset, loader, ranks, storage):
    keys = merged(dataset.keys, loader.peer_sections)
    location, endpoints = storage.addresses[0], []
    if loader.on_s3:
        bucket, endpoints = dataset.bucket, storage.addresses
        location = f"s3://{bucket}"
        keys = merged(keys, {"storage": {"storage_type": "s3", "storage_root": bucket}})
    keys = merged(keys, {"dataset": {"data_folder": location}})
    job = {"workload": keys, "ranks": ranks, "location": location, "endpoints": endpoints}
    (folder / "job.json").write_text(json.dumps(job))
    if loader.uses_mpi:
        (folder / "workload").mkdir()
        keys |= {"workflow": {"train": True}, "output": {"folder": str(folder / "out")}}
        (folder / "workload" / "peer.yaml").write_text(yaml.safe_dump(keys))
        (folder / "bin").mkdir()
        sudo = folder / "bin" / "sudo"
        sudo.write_text(f"#!/bin/sh\nexec {shlex.join([python, str(PEERS / 'gate.py')])}\n")
        sudo.chmod(0o755)


@contextlib.contextmanager
def _running(command, folder, env):
    with (folder / "log").open("w") as log:
        process = subprocess.Popen(
            command, cwd=folder, env=env, stdin=subprocess.DEVNULL, stdout=log, stderr=log
        )
    try:
        yield process
    finally:
        if process.poll() is None:
            root = psutil.Process(process.pid)
            for member in [*root.children(recursive=True), root]:
                with contextlib.suppress(psutil.NoSuchProcess):
                    member.kill()
            process.wait()


def _failure(loader, problem, folder):
    return RuntimeError(f"{loader.name} {problem}:\n{(folder / 'log').read_text()[-3000:]}")
