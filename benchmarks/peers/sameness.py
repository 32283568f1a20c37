"""Whether raydlio and DLIO give the same numbers, and take the same files."""

from benchmarks.common.figure import beside
from benchmarks.peers.bench import CACHED, SMALL, UNET3D
from benchmarks.peers.throttle import disk_limited
from benchmarks.peers.tools import run_raydlio
from raydlio import Workload
from raydlio.units import KIB

_RANKS, _FILE_BYTES = 2, 256 * KIB


def agreement(bench, steps=24, length="short"):
    """Limited by unet3d's compute time on a100, and then by a disk throttled to half of what the
    ranks need. That epoch has more steps: DLIO fills its read-ahead in the unmeasured first."""
    step_s = Workload.preset("unet3d", "a100").train.computation_time.mean_s
    files = steps * _RANKS * UNET3D.reader.batch_size
    keys = {"dataset.num_files_train": files, "dataset.record_length_bytes": _FILE_BYTES}
    long_steps = UNET3D.override(
        keys | {"train.epochs": 1, "train.computation_time": step_s, "metric.au": 0}
    )
    many_steps = long_steps.override({"reader.batch_size": 1, "train.computation_time": 0.04})
    for limit, workload, share in (("compute", long_steps, 1000), ("storage", many_steps, 0.5)):
        full_rate = _RANKS * workload.reader.batch_size / workload.train.computation_time.mean_s
        folder, _ = bench.files(workload, cached=False)
        with disk_limited(bench.folder, rbps=int(share * full_rate * _FILE_BYTES)):
            dlio = bench.dlio.train(workload, folder, _RANKS)
            ours = run_raydlio(workload, folder, _RANKS)
        case, au, rate = f"{length} epoch limited by {limit}", dlio.au_percent, ours.samples_per_s
        yield beside(f"AU, {case}", ours.au_percent, "%", "DLIO", au, **around_one(2 / au))
        # 2.0.0 counts the first step, with its workers' start, in its rate but not in its AU.
        target = around_one(0.02) if length == "long" else {}
        yield beside(f"Rate, {case}", rate, "samples/s", "DLIO", dlio.samples_per_s, **target)
        what, later_rate = f"Rate from step 2, {case}", full_rate * au / 100
        yield beside(what, rate, "samples/s", "DLIO", later_rate, **around_one(0.02))


def around_one(share):
    return {"at_least": 1 - share, "at_most": 1 + share}


def long_agreement(bench):
    """The same with the 500 steps that MLPerf asks for, in which the first weighs little."""
    return agreement(bench, 500, "long")


def formats(bench):
    """DLIO trains on what raydlio generated."""
    for name, each in (("npz", 1), ("tfrecord", 8), ("hdf5", 8), ("jpeg", 1)):
        dataset = {"format": name, "num_files_train": 240 // each, "num_samples_per_file": each}
        keys = {"dataset": dataset, "reader.batch_size": 4, "train.computation_time": 0.05}
        workload = SMALL.override(CACHED | keys)
        folder, _ = bench.files(workload)
        dlio = bench.dlio.train(workload, folder).au_percent
        ours = run_raydlio(workload, folder).au_percent
        yield beside(f"AU on raydlio's {name}", ours, "%", "DLIO", dlio)
