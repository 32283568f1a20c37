"""The memory of a rank's process while it trains, beyond its read buffers.

Samples are tiny, so the buffers hold next to nothing, and nothing is subtracted. PSS splits shared
pages among the processes that map them, so it falls with more ranks; USS is a rank's own alone.
The dataset is written by other processes than those that are measured. Each figure is the
largest over the ranks and the formats.
"""

import tempfile
from collections.abc import Sequence

import raydlio
from benchmarks.common.figure import Figure
from benchmarks.common.light_cluster import light_cluster
from benchmarks.common.usage import processes

EPOCHS = 3


class Sampler(raydlio.Observer):
    def __init__(self):
        self.samples = []

    def progress(self, progress):
        if progress.label == f"epoch {EPOCHS}/{EPOCHS}":
            self.samples.append([rank.memory_full_info() for rank in processes("ray::Rank")])


def measure(*, ranks: int = 8, formats: Sequence[str] = ("tfrecord", "npz")):
    peaks = {"pss": 0, "uss": 0}
    with (
        tempfile.TemporaryDirectory(prefix="raydlio-bench-", dir=".") as folder,
        light_cluster(1) as options,
    ):
        for name in formats:
            workload = raydlio.Workload.preset("cosmoflow", "h100").override(
                {
                    "dataset.format": name,
                    "dataset.num_files_train": 100 * ranks,
                    "dataset.record_length_bytes": 4096,
                    "dataset.record_length_bytes_stdev": 0,
                    "train.computation_time": 0.01,
                    "train.epochs": EPOCHS,
                }
            )
            common = {"data_dir": f"{folder}/{name}", **options}
            raydlio.datagen(workload, num_processes=1, progress=False, **common)
            sampler = Sampler()
            raydlio.run(
                workload,
                num_accelerators=ranks,
                results_dir=folder,
                progress=sampler,
                **common,
            )
            usages = [rank for sample in sampler.samples for rank in sample]
            for kind in peaks:
                peaks[kind] = max(peaks[kind], *(getattr(each, kind) for each in usages))
    for kind, size_bytes in peaks.items():
        what = f"A rank's memory ({kind.upper()}) beyond its buffers, with {ranks} ranks"
        yield Figure(what, size_bytes / 1e6, "MB")
