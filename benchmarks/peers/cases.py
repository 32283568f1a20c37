"""The comparisons. Each yields rows of (what, raydlio's figure, the peer's) for one repeat."""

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
from functools import cache

import raydlio
from benchmarks.peers.throttle import reads_limited
from benchmarks.peers.tools import fio_bytes_per_s, run_raydlio
from raydlio import Workload
from raydlio.units import MIB
from tests.support.cluster import ray_cluster
from tests.support.workloads import write_dataset

CACHED = {"reader.evict": False, "metric.au": 0}  # No bar, so that no run is followed by a probe.
NO_COMPUTE = {"train.computation_time": 0}
UNET3D = Workload.preset("unet3d", "h100").override(
    {"dataset.num_files_train": 28, "dataset.record_length_bytes_stdev": 0, "train.epochs": 2}
)
RESNET50 = Workload.preset("resnet50", "h100").override(
    {"dataset.num_files_train": 8, "train.epochs": 1}
)
COSMOFLOW = Workload.preset("cosmoflow", "h100").override(
    {"dataset.num_files_train": 800, "train.epochs": 2}
)
SMALL = Workload.from_dict(
    {
        "dataset": {"format": "npz", "num_files_train": 9600, "record_length_bytes": 100_000},
        "reader": {"batch_size": 32, "read_threads": 4, "file_shuffle": "seed"},
        "train": {"epochs": 1},
    }
)


class Bench:
    def __init__(self, folder, dlio):
        self.folder, self.dlio = folder, dlio
        self.data = cache(self._data)

    def _data(self, dataset):
        return write_dataset(Workload(dataset=dataset), tempfile.mkdtemp(dir=self.folder))

    def files(self, workload, cached=True):
        """The dataset's folder and files, wholly in the page cache or wholly out of it."""
        folder = self.data(workload.dataset)
        paths = sorted(entry.path for entry in os.scandir(f"{folder}/train"))
        for path in paths:
            with open(path, "rb", buffering=0) as file:
                while cached and file.read(MIB):
                    pass
                if not cached:
                    os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
        return folder, paths


def large_reads(bench):
    """MiB/s of one rank on unet3d's files, against fio with the same threads, request size and
    alignment. Requests of 1 MiB stay in the CPU's cache, and so are the harder test."""
    for direct, transfer_size in ((False, None), (False, MIB), (True, None)):
        epochs = 2 if direct else 5
        keys = {"reader.odirect": direct, "reader.batch_size": 1, "train.epochs": epochs}
        keys |= {"reader.transfer_size": transfer_size} if transfer_size else {}
        workload = UNET3D.override(CACHED | NO_COMPUTE | keys)
        reading = raydlio.plan(workload, num_accelerators=1).reading
        folder, paths = bench.files(workload)
        threads = reading.reads_in_flight
        fio = fio_bytes_per_s(
            "read",
            [paths[index::threads] for index in range(threads)],
            *(f"--bs={reading.request_bytes}", f"--direct={direct:d}", f"--loops={epochs}"),
            *("--invalidate=0", "--readonly", "--iomem_align=4096"),
        )
        ours = run_raydlio(workload, folder).read_bytes_per_s
        how = f"{'O_DIRECT' if direct else 'cached'}, {reading.request_bytes // MIB} MiB"
        yield f"large reads, {how}, MiB/s: fio", ours / MIB, fio / MIB


def small_files(bench):
    """Files of 100 KB a second, on one rank, from the page cache. The bare loop has as many
    threads."""
    workload = SMALL.override(CACHED | {"dataset.num_files_train": 24_000})
    folder, paths = bench.files(workload)
    random.Random(0).shuffle(paths)  # As raydlio's are.

    def bare_loop(share):
        for path in share * 3:
            with open(path, "rb") as file:
                file.read()

    for threads in (1, 4):
        began = time.perf_counter()
        with ThreadPoolExecutor(threads) as pool:
            list(pool.map(bare_loop, [paths[index::threads] for index in range(threads)]))
        bare = 3 * len(paths) / (time.perf_counter() - began)
        keys = {"train.epochs": 3, "reader.read_threads": threads}
        ours = run_raydlio(workload.override(keys), folder).samples_per_s
        yield f"100 KB files/s, read_threads={threads}: bare loop", ours, bare
    yield (
        "100 KB files/s, read_threads=4: DLIO",
        ours,
        bench.dlio.train(
            workload.override({"dataset.num_files_train": 2560}), folder
        ).samples_per_s,
    )


def cpu(bench):
    """The whole machine's CPU-seconds for each GiB, at the presets' own step, from the cache."""
    for workload in (UNET3D, RESNET50, COSMOFLOW):
        workload = workload.override(CACHED)
        folder, _ = bench.files(workload)
        dlio = bench.dlio.train(workload, folder).cpu_s_per_gib
        for verify in (False, True):
            ours = run_raydlio(workload.override({"reader.verify": verify}), folder).cpu_s_per_gib
            name = workload.preset_name + (", verify" if verify else "")
            yield f"CPU-s/GiB, {name}: DLIO", ours, dlio


def memory(bench):
    """A rank's PSS with its buffers and workers, at the same prefetch_size."""
    for workload in (UNET3D, RESNET50, COSMOFLOW):
        workload = workload.override(CACHED | {"train.epochs": 1})
        folder, _ = bench.files(workload)
        dlio = bench.dlio.train(workload, folder, memory=True).rank_bytes
        ours = run_raydlio(workload, folder).rank_bytes
        yield f"MiB a rank, {workload.preset_name}: DLIO", ours / MIB, dlio / MIB


def flat_memory(bench):
    """A rank's PSS with ten times the files."""
    sizes = []
    for files in (100_000, 10_000):
        keys = {"dataset.num_files_train": files, "dataset.record_length_bytes": 1024}
        workload = SMALL.override(CACHED | keys)
        sizes.append(run_raydlio(workload, bench.data(workload.dataset)).rank_bytes / MIB)
    yield "MiB a rank, 100,000 files: 10,000 files", *sizes


def accelerators(bench):
    """The most a100 accelerators that hold cosmoflow's bar of 70%, from the cache."""
    step_s = Workload.preset("cosmoflow", "a100").train.computation_time.mean_s
    workload = COSMOFLOW.override(CACHED | {"train.computation_time": step_s})
    folder, _ = bench.files(workload)

    def most(train, guess):
        good, bad = 0, None
        while bad is None or bad - good > 1:
            ranks = min(max(guess, 2 * good), 32) if bad is None else (good + bad) // 2
            if ranks == good:
                break
            longer = workload.override({"train.epochs": max(1, ranks // 2)})
            holds = train(longer, folder, ranks).au_percent >= 70
            good, bad = (ranks, bad) if holds else (good, ranks)
        return good

    yield "accelerators at the bar: DLIO", most(run_raydlio, 8), most(bench.dlio.train, 1)


def start_up(bench):
    """Seconds from the command to the first step, with 8 ranks."""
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
    yield "s to the first step, starting Ray: DLIO", ours({}), dlio
    with ray_cluster(["here"]) as cluster:
        yield "s to the first step, running cluster: DLIO", ours(cluster.env), dlio


def datagen(bench):
    """MiB/s with two processes. raydlio's time and fio's include the sync, and DLIO's does not."""
    target = bench.folder / "generated"

    def clear():
        shutil.rmtree(target, ignore_errors=True)
        target.mkdir()
        os.sync()

    for workload, files in ((UNET3D, 16), (RESNET50, 16)):
        workload = workload.override({"dataset.num_files_train": files})
        clear()
        done = raydlio.datagen(workload, data_dir=target, num_processes=2, progress=False)
        ours, name = done.bytes_per_s / MIB, workload.preset_name
        if workload.dataset.format != "tfrecord":  # For its index, DLIO needs a tool of DALI's.
            clear()
            dlio = done.bytes_written / bench.dlio.generation_s(workload, target, 2)
            yield f"datagen MiB/s, {name}: DLIO", ours, dlio / MIB
        clear()
        paths = [[target / f"{thread}-{i}" for i in range(files // 2)] for thread in range(2)]
        size = f"--filesize={done.bytes_written // files // MIB}m"
        options = ("--bs=1m", size, "--end_fsync=1", "--fallocate=none", "--create_on_open=1")
        yield f"datagen MiB/s, {name}: fio", ours, fio_bytes_per_s("write", paths, *options) / MIB
    clear()


def agreement(bench):
    """Two ranks, limited by unet3d's compute time, and then by a disk throttled to half of what
    they need. That epoch is long, since DLIO fills its read-ahead in the unmeasured first step."""
    keys = {"dataset.num_files_train": 600, "dataset.record_length_bytes": MIB, "metric.au": 0}
    long_steps = UNET3D.override(keys | {"train.epochs": 1})
    many_steps = long_steps.override({"reader.batch_size": 2, "train.computation_time": 0.05})
    for limit, workload, share in (("compute", long_steps, 1000), ("storage", many_steps, 0.5)):
        full_rate = 2 * workload.reader.batch_size / workload.train.computation_time.mean_s
        bytes_per_s = int(share * full_rate * MIB)
        with reads_limited(bench.folder, bytes_per_s):
            folder, _ = bench.files(workload, cached=False)
            dlio = bench.dlio.train(workload, folder, 2)
            ours = run_raydlio(workload, folder, 2)
        yield f"AU %, limited by {limit}: DLIO", ours.au_percent, dlio.au_percent
        yield f"samples/s, limited by {limit}: DLIO", ours.samples_per_s, dlio.samples_per_s
        # 2.0.0 counts the first step, with its workers' start, in its rate but not in its AU.
        later = full_rate * dlio.au_percent / 100
        yield f"samples/s, limited by {limit}: DLIO from step 2", ours.samples_per_s, later


def formats(bench):
    """DLIO trains on what raydlio generated."""
    for name, each in (("npz", 1), ("tfrecord", 8), ("hdf5", 8), ("jpeg", 1)):
        dataset = {"format": name, "num_files_train": 240 // each, "num_samples_per_file": each}
        keys = {"dataset": dataset, "reader.batch_size": 4, "train.computation_time": 0.05}
        workload = SMALL.override(CACHED | keys)
        folder, _ = bench.files(workload)
        dlio = bench.dlio.train(workload, folder).au_percent
        yield f"AU % on raydlio's {name}: DLIO", run_raydlio(workload, folder).au_percent, dlio


CASES = (
    *(large_reads, small_files, cpu, memory, flat_memory),
    *(accelerators, start_up, datagen, agreement, formats),
)
