"""What raydlio takes of the client: CPU time and memory, and so how many accelerators fit."""

from benchmarks.common.figure import Figure, beside
from benchmarks.peers.bench import CACHED, COSMOFLOW, RESNET50, SMALL, UNET3D
from benchmarks.peers.tools import run_raydlio
from raydlio import Workload
from raydlio.units import MIB


def cpu(bench):
    """The whole machine's CPU-seconds for each GiB, at the presets' own step, from the cache."""
    for workload in (UNET3D, RESNET50, COSMOFLOW):
        workload = workload.override(CACHED)
        folder, _ = bench.files(workload)
        dlio = bench.dlio.train(workload, folder).cpu_s_per_gib
        for verify in (False, True):
            bench.files(workload)  # A kernel may reclaim pages that lie idle while DLIO starts.
            ours = run_raydlio(workload.override({"reader.verify": verify}), folder)
            name = workload.preset_name + (", with `reader.verify`" if verify else "")
            target = None if verify else 0.15
            what = f"CPU time, {name}"
            yield beside(what, ours.cpu_s_per_gib, "s/GiB", "DLIO", dlio, at_most=target)
            if not verify:
                yield Figure(f"{what}, of the rank alone", ours.rank_cpu_s_per_gib, "s/GiB")


def memory(bench):
    """A rank's PSS with its buffers and workers, at the same prefetch_size."""
    for workload in (UNET3D, RESNET50, COSMOFLOW):
        folder, _ = bench.files(workload)
        workload = workload.override(CACHED | {"train.epochs": 1})
        dlio = bench.dlio.train(workload, folder, memory=True).rank_bytes
        ours = run_raydlio(workload, folder).rank_bytes
        what = f"A rank's memory, {workload.preset_name}"
        yield beside(what, ours / MIB, "MiB", "DLIO", dlio / MIB, at_most=0.25)


def flat_memory(bench):
    """A rank's PSS with ten times the files."""
    sizes = []
    for files in (100_000, 10_000):
        keys = {"dataset.num_files_train": files, "dataset.record_length_bytes": 1024}
        workload = SMALL.override(CACHED | keys)
        sizes.append(run_raydlio(workload, bench.data(workload.dataset)).rank_bytes / MIB)
    many, few = sizes
    yield beside("A rank's memory, 100,000 files", many, "MiB", "10,000 files", few, at_most=1.1)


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

    ours, dlio = most(run_raydlio, 8), most(bench.dlio.train, 1)
    what = "cosmoflow a100 accelerators held at the bar, cached"
    yield beside(what, ours, "", "DLIO", dlio, at_least=4)
