"""How fast checkpoints are saved, as a share of fio on the same disk, and with how much memory."""

import contextlib
import os
import statistics
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated

from benchmarks.common.figure import Figure, beside, median_of
from benchmarks.common.fio import ON_A_HUGE_PAGE, fio_report
from benchmarks.common.options import (
    Uri,
    require_programs,
    require_space,
)
from raydlio import Workload
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location
from raydlio.kinds.checkpoint.driver import Checkpointing
from raydlio.launch.options import Launch
from raydlio.rank.kernel import peak_memory_bytes
from raydlio.runner.run import Run
from raydlio.runner.session import session
from raydlio.runner.settings import RunSettings
from raydlio.units import MIB, counted

RATE_TARGET = 0.85
MEMORY_TARGET_MB = 500
FIO = {
    "fio buffered": ["--ioengine=psync"],
    "fio direct": ["--ioengine=libaio", "--direct=1", "--iodepth=8"],
}
Folder = Annotated[Path, "on the disk to measure"]
Gigabytes = Annotated[float, "written to the disk each time"]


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
    result = Run(RunSettings(), lambda: job).run_below(current, folder / "results", job.name)
    return job, result.checkpoint


def fio(data, flags, ranks, rank_bytes):
    """Timed as a save is: until the last writer's fsync returns."""
    options = ["--name=write", f"--directory={data}", "--bs=4m", *flags, f"--size={rank_bytes}"]
    options += [f"--numjobs={ranks}", "--end_fsync=1", "--fallocate=none", ON_A_HUGE_PAGE]
    written = fio_report("write", *options)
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
    best = max(FIO, key=lambda name: statistics.median(rates[name]))
    what = f"Saving a checkpoint with {counted(ranks, 'rank')}"
    return median_of(
        beside(what, ours / MIB, "MiB/s", best, theirs / MIB, at_least=RATE_TARGET)
        for ours, theirs in zip(rates["raydlio"], rates[best], strict=True)
    )


@contextlib.contextmanager
def workplace(parent, size_bytes):
    require_space(parent, 1.5 * size_bytes)
    with (
        tempfile.TemporaryDirectory(dir=parent) as name,
        session(Launch(progress=False)) as current,
    ):
        yield current, Path(name).resolve()


def rate(
    *, folder: Folder = Path(), gb: Gigabytes = 4, ranks: Sequence[int] = (1, 2), rounds: int = 3
):
    """How fast checkpoints are saved, beside the faster of buffered and direct fio."""
    require_programs("fio")
    size_bytes = int(gb * 1e9)
    with workplace(folder, size_bytes) as (current, own):
        for count in ranks:
            yield compare(current, own, count, size_bytes, rounds)


def memory(
    *,
    folder: Folder = Path(),
    gb: Gigabytes = 4,
    null_gb: Annotated[float, "written to null://"] = 100,
    also: Annotated[Uri | None, "measure on this object store too"] = None,
):
    """A rank's peak memory while it saves a checkpoint and loads it again."""
    with workplace(folder, gb * 1e9) as (current, own):
        cases = [("`null://`", "null://", null_gb), ("disk", own / "data", gb)]
        cases += [("an object store", also, gb)] if also else []
        for name, location, size_gb in cases:
            job, _ = save(current, own, location, 1, int(size_gb * 1e9), reads=1)
            what = f"A rank's peak while it saves {size_gb:g} GB to {name}"
            yield Figure(what, job.peak_bytes / 1e6, "MB", at_most=MEMORY_TARGET_MB)
