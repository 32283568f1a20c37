"""What the comparisons share: their workloads and their files."""

import os
import tempfile
from functools import cache

from raydlio import Workload
from raydlio.units import MIB
from tests.support.workloads import write_dataset

CACHED = {"reader.evict": False, "metric.au": 0}  # No bar, so that no run is followed by a probe.
UNET3D = Workload.preset("unet3d", "h100").override(
    {"dataset.num_files_train": 28, "dataset.record_length_bytes_stdev": 0, "train.epochs": 2}
)
RESNET50 = Workload.preset("resnet50", "h100").override(
    {"dataset.num_files_train": 16, "train.epochs": 1}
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
