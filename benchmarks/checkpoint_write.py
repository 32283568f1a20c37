"""How fast checkpoints are saved, as a share of fio on the same disk, and with how much memory.

Run from the checkout:  python -m benchmarks.checkpoint_write [rate | memory]
"""

import argparse
import json
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from raydlio import Workload
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location
from raydlio.kinds.checkpoint.driver import Checkpointing
from raydlio.launch.options import Launch
from raydlio.rank.kernel import peak_memory_bytes
from raydlio.results.folder import ResultsFolder
from raydlio.runner.run import run_in_session
from raydlio.runner.session import session
from raydlio.units import MIB, format_rate

RATE_TARGET = 0.85
MEMORY_TARGET_BYTES = 500e6
FIO = {
    "fio buffered": ["--ioengine=psync"],
    "fio direct": ["--ioengine=libaio", "--direct=1", "--iodepth=8"],
}


class Measured(Checkpointing):
    def measure(self, group):
        super().measure(group)
        self.peak_bytes = max(group.all(lambda context: peak_memory_bytes()))


def save(current, folder, location, ranks, rank_bytes, reads=0):
    """One checkpoint of one file a rank, with fsync: the job, and its figures."""
    workload = Workload.from_dict(
        {
            "model": {"model_size_bytes": rank_bytes, "parallelism": {"zero_stage": 1}},
            "checkpoint": {
                "num_checkpoints_write": 1,
                "num_checkpoints_read": reads,
                "fsync": True,
            },
        }
    )
    job = Measured(workload, [HostPlan("localhost", ranks)], Location(str(location)))
    return job, run_in_session(job, current, ResultsFolder(folder / "results", job.name)).checkpoint


def fio(data, flags, ranks, rank_bytes):
    """Timed as a save is: until the last writer's fsync returns."""
    command = ["fio", "--name=write", f"--directory={data}", "--rw=write", "--bs=4m", *flags]
    command += [f"--size={rank_bytes}", f"--numjobs={ranks}", "--end_fsync=1", "--fallocate=none"]
    command += ["--group_reporting", "--output-format=json"]
    report = json.loads(subprocess.run(command, check=True, capture_output=True).stdout)
    written = report["jobs"][0]["write"]
    return written["io_bytes"] / written["runtime"] * 1000


def compare(current, folder, ranks, total_bytes, rounds):
    rank_bytes = max(1, total_bytes // ranks // (4 * MIB)) * 4 * MIB
    writers = ["raydlio", *FIO]
    rates = {name: [] for name in writers}
    for turn in range(rounds):
        for name in writers[turn % 3 :] + writers[: turn % 3]:
            with tempfile.TemporaryDirectory(dir=folder) as data:
                if name in FIO:
                    rates[name].append(fio(data, FIO[name], ranks, rank_bytes))
                else:
                    _, figures = save(current, folder, data, ranks, rank_bytes)
                    rates[name].append(figures.save_bytes_per_s)
            os.sync()  # The next writer must not pay for freeing these blocks.
            time.sleep(0.2)
    medians = {name: statistics.median(values) for name, values in rates.items()}
    best = max(FIO, key=medians.get)
    ratios = [ours / theirs for ours, theirs in zip(rates["raydlio"], rates[best], strict=True)]
    ratio = statistics.median(ratios)
    print(
        f"ranks {ranks}: {', '.join(f'{n} {format_rate(r)}' for n, r in medians.items())}; "
        f"{ratio:.0%} of {best} ({min(ratios):.0%} to {max(ratios):.0%})",
        flush=True,
    )
    return ratio >= RATE_TARGET


def peak(current, folder, location, size_bytes):
    job, figures = save(current, folder, location, 1, size_bytes, reads=1)
    loaded = f", loaded at {format_rate(figures.load_bytes_per_s)}" if figures.loads else ""
    print(
        f"{size_bytes / 1e9:g} GB to {location}: a peak of {job.peak_bytes / 1e6:.0f} MB; "
        f"saved at {format_rate(figures.save_bytes_per_s)}{loaded}",
        flush=True,
    )
    return job.peak_bytes < MEMORY_TARGET_BYTES


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("measure", nargs="?", choices=["rate", "memory"], default="rate")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--gb", type=float, default=4, help="written to the disk each time")
    parser.add_argument("--null-gb", type=float, default=100, help="written to null://")
    parser.add_argument("--also", metavar="URI", help="measure memory on this object store too")
    parser.add_argument("--ranks", type=int, nargs="+", default=[1, 2])
    parser.add_argument("--rounds", type=int, default=3)
    arguments = parser.parse_args()
    size_bytes = int(arguments.gb * 1e9)
    if min(size_bytes, arguments.null_gb, arguments.rounds, *arguments.ranks) <= 0:
        parser.error("sizes, ranks and rounds must be above 0")
    if shutil.disk_usage(arguments.folder).free < 1.5 * size_bytes:
        parser.error(f"{arguments.folder} has too little free space")
    if arguments.measure == "rate" and not shutil.which("fio"):
        parser.error("fio is not installed")
    with (
        tempfile.TemporaryDirectory(dir=arguments.folder) as name,
        session(Launch(progress=False)) as current,
    ):
        folder = Path(name).resolve()
        if arguments.measure == "rate":
            met = [
                compare(current, folder, ranks, size_bytes, arguments.rounds)
                for ranks in arguments.ranks
            ]
            target = f"{RATE_TARGET:.0%} of the faster fio"
        else:
            cases = [("null://", int(arguments.null_gb * 1e9)), (folder / "data", size_bytes)]
            cases += [(arguments.also, size_bytes)] if arguments.also else []
            met = [peak(current, folder, *case) for case in cases]
            target = f"{MEMORY_TARGET_BYTES / 1e6:.0f} MB a rank"
    print(f"The target of {target} is {'met' if all(met) else 'missed'}.")
    return 0 if all(met) else 1


if __name__ == "__main__":
    sys.exit(main())
