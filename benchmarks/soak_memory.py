"""The memory of the driver and of a rank over a `--duration` run of very many short epochs."""

import tempfile
import time
from typing import Annotated

import psutil

import raydlio
from benchmarks.common.figure import Figure
from raydlio.units import MIB

_WORKLOAD = {
    "dataset": {"format": "npz", "num_files_train": 400, "record_length_bytes": 4096},
    "reader": {"batch_size": 1, "read_threads": 2},
    "train": {"computation_time": 0.002},
    "workflow": {"generate_data": True},
}


class _Memory(raydlio.Observer):
    def __init__(self):
        self.rows, self._due_at = [], 0.0

    def progress(self, progress):
        if progress.label.startswith("epoch") and time.monotonic() > self._due_at:
            driver, self._due_at = psutil.Process(), time.monotonic() + 2
            ranks = [p for p in driver.children(True) if p.name().startswith("ray::Rank")]
            self.rows.append((driver.memory_info().rss, max(p.memory_info().rss for p in ranks)))


def measure(*, seconds: Annotated[int, "the run's duration"] = 180):
    memory, workload = _Memory(), raydlio.Workload.from_dict(_WORKLOAD)
    with tempfile.TemporaryDirectory(dir=".") as folder:
        places = {"data_dir": f"{folder}/data", "results_dir": f"{folder}/results"}
        result = raydlio.run(
            workload, num_accelerators=2, duration=seconds, progress=memory, probe=False, **places
        )
    third = len(memory.rows) // 3
    yield Figure("Epochs of a soak run", len(result.train.epochs))
    for place, who in enumerate(("driver", "rank")):
        middle, last = (max(r[place] for r in memory.rows[n * third :][:third]) for n in (1, 2))
        yield Figure(f"Its {who}'s memory in the last third", last / MIB, "MiB")
        yield Figure(f"That over the {who}'s in the second third", last / middle, at_most=1.1)
