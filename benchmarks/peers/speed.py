"""How fast raydlio reads, steps, starts and writes."""

import compileall
import json
import os
import random
import shutil
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from pathlib import Path

import raydlio
from benchmarks.common.figure import Figure, beside
from benchmarks.common.fio import fio_bytes_per_s, fio_like_datagen
from benchmarks.peers.bench import CACHED, COSMOFLOW, RESNET50, SMALL, UNET3D
from benchmarks.peers.tools import run_raydlio
from raydlio.storage.base import ALIGNMENT
from raydlio.units import MIB, counted
from tests.support.cluster import ray_cluster
from tests.support.stock_ray import stock_cluster

EMPTY_ACTORS = """
import time, ray
ray.init(logging_level="error")
actor = ray.remote(num_cpus=0)(type("Empty", (), {"ready": lambda self: None}))
actors = [actor.remote() for _ in range(8)]
ray.get([each.ready.remote() for each in actors])
print(time.time())
"""


def large_reads(bench):
    """MiB/s of one rank on unet3d's files, against fio with the same threads, request size and
    alignment. Requests of 1 MiB stay in the CPU's cache for fio too: the harder test."""
    for direct, transfer_size in ((False, None), (False, MIB), (True, None)):
        epochs = 2 if direct else 5
        keys = {"reader.odirect": direct, "reader.batch_size": 1, "train.epochs": epochs}
        keys |= {"reader.transfer_size": transfer_size} if transfer_size else {}
        workload = UNET3D.override(CACHED | keys | {"train.computation_time": 0})
        reading = raydlio.plan(workload, num_accelerators=1).reading
        folder, paths = bench.files(workload)
        threads, file_bytes = reading.reads_in_flight, min(map(os.path.getsize, paths))
        block_bytes = min(reading.request_bytes, file_bytes - file_bytes % ALIGNMENT)
        fio = fio_bytes_per_s(
            "read",
            [paths[index::threads] for index in range(threads)],
            *(f"--bs={block_bytes}", f"--direct={direct:d}", f"--loops={epochs}"),
            *("--invalidate=0", "--readonly", f"--iomem_align={ALIGNMENT}"),
        )
        ours = run_raydlio(workload, folder).read_bytes_per_s
        how = f"{'O_DIRECT' if direct else 'cached'}, {reading.request_bytes // MIB} MiB"
        target = None if transfer_size else 0.95
        what = f"unet3d's files, {how} requests"
        yield beside(what, ours / MIB, "MiB/s", "fio", fio / MIB, at_least=target)


def small_files(bench):
    """Files of 100 KB a second, on one rank, from the page cache. The bare loop has as many
    threads, and runs before and after."""
    workload = SMALL.override(CACHED | {"dataset.num_files_train": 24_000})
    folder, paths = bench.files(workload)
    random.Random(0).shuffle(paths)  # As raydlio's are.

    def bare_loop(share):
        for path in share * 2:
            with open(path, "rb") as file:
                file.read()

    def bare_rate(threads):
        began = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(bare_loop, [paths[index::threads] for index in range(threads)]))
        return 2 * len(paths) / (time.perf_counter() - began)

    rates = {}
    for threads in (1, 4):
        before = bare_rate(threads)
        keys = {"train.epochs": 4, "reader.read_threads": threads}
        ours = rates[threads] = run_raydlio(workload.override(keys), folder).samples_per_s
        bare = (before + bare_rate(threads)) / 2
        what = f"100 KB files, {counted(threads, 'thread')}"
        yield beside(what, ours, "files/s", "bare loop", bare, at_least=0.9)
    yield beside(f"{what}, beside 1", ours, "files/s", "1 thread", rates[1], at_least=0.95)
    dlio = bench.dlio.train(workload.override({"dataset.num_files_train": 4800}), folder)
    yield beside(f"{what}, beside DLIO", ours, "files/s", "DLIO", dlio.samples_per_s, at_least=10)


def null_au(bench):
    """On null://, all AU that is lost is raydlio's own overhead. 3.5 ms is cosmoflow's step."""
    for ranks, step_s, target in ((1, 0.0035, 99), (2, 0.0035, 99), (2, 0.0004, 95)):
        keys = {"train.computation_time": step_s, "train.total_training_steps": int(2 / step_s)}
        workload = COSMOFLOW.override(keys | {"dataset.num_files_train": 10**6, "train.epochs": 3})
        ours = run_raydlio(workload, "null://", ranks).au_percent
        what = f"AU on `null://`, {counted(ranks, 'rank')}, {step_s * 1e3:g} ms steps"
        yield Figure(what, ours, "%", at_least=target)


def start_up(bench):
    """Seconds from the command to the first step, with 8 ranks."""
    compileall.compile_dir(Path(raydlio.__file__).parent, quiet=1)  # As an installer does.
    workload = SMALL.override({"dataset.num_files_train": 512, "train.computation_time": 0.01})
    folder, _ = bench.files(workload)
    config = bench.folder / "start.yaml"
    config.write_text(json.dumps(workload.override(CACHED).to_dict()))

    def ours(env):
        command = [sys.executable, "-m", "raydlio", "run", "--config", config, "-na", "8", "--json"]
        began = time.time()
        done = subprocess.run(
            [*command, "--data-dir", folder],
            cwd=bench.folder,
            env=os.environ | env,
            capture_output=True,
            check=True,
        )
        return datetime.fromisoformat(json.loads(done.stdout)["first_step_at"]).timestamp() - began

    dlio = bench.dlio.train(workload, folder, 8).first_step_s
    what = "First step of 8 ranks"
    yield beside(f"{what}, starting Ray", ours({}), "s", "DLIO", dlio, at_most=1)
    with ray_cluster(["here"]) as cluster:
        time.sleep(2)  # Ray's agents are still starting.
        yield Figure(f"{what}, on raydlio's running cluster", ours(cluster.env), "s", at_most=3)
    with stock_cluster() as env:
        time.sleep(2)
        seconds = ours(env)
    yield Figure(f"{what}, on a cluster from `ray start`", seconds, "s", at_most=3)
    with stock_cluster() as env:
        time.sleep(2)
        began = time.time()
        bare = subprocess.check_output([sys.executable, "-c", EMPTY_ACTORS], env=os.environ | env)
    bare_s = float(bare.split()[-1]) - began
    yield beside(f"{what}, beside bare Ray", seconds, "s", "8 empty actors", bare_s, at_most=1.05)


def datagen(bench):
    """MiB/s with two processes, until the bytes are synced. In memory, no disk limits either."""
    for workload in (UNET3D, RESNET50):
        yield from _datagen(bench, workload, bench.folder / "generated", "disk")
    with tempfile.TemporaryDirectory(dir="/dev/shm") as memory:
        yield from _datagen(bench, UNET3D, Path(memory, "generated"), "tmpfs")


def _datagen(bench, workload, target, where, files=16):
    def clear():
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        os.sync()

    workload = workload.override({"dataset.num_files_train": files})
    clear()
    done = raydlio.datagen(workload, data_dir=target, num_processes=2, progress=False)
    ours, label = done.bytes_per_s / MIB, f"Datagen to {where}, {workload.preset_name}"
    if workload.dataset.format != "tfrecord":  # For its index, DLIO needs a tool of DALI's.
        clear()
        dlio = done.bytes_written / bench.dlio.generation_s(workload, target, 2)
        yield beside(f"{label}, beside DLIO", ours, "MiB/s", "DLIO", dlio / MIB, at_least=5)
    clear()
    if where != "disk":  # In memory, datagen_limit compares it with fio.
        return
    fio = fio_like_datagen(target, 2, files // 2, done.bytes_written // files)
    yield beside(f"{label}, beside fio", ours, "MiB/s", "fio", fio / MIB, at_least=0.85)
    clear()
