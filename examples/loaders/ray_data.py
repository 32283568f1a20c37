"""Ray Data: one pipeline on the cluster, whose output is split evenly among the ranks.

raydlio run --loader examples/loaders/ray_data.py:batches --data-dir /mnt/data \
    --loader-arg batch_size=8 --step-time 0.1 --steps 100 --num-accelerators 2
"""

import os
from pathlib import Path

import ray


def preprocess(batch):
    return batch  # Decode and augment here, as your job does.


@ray.remote(num_cpus=0)
class Splits:
    """All ranks must share one `streaming_split`, so the first to ask makes it."""

    def __init__(self, folder, world_size):
        files = sorted(map(str, Path(folder).rglob("*.parquet")))
        rows = ray.data.read_parquet(files).map_batches(preprocess)
        self.splits = rows.streaming_split(world_size, equal=True)

    def get(self, rank):
        return self.splits[rank]


_kept = []  # An actor ends with its last handle.


def batches(rank, world_size, epoch, batch_size=8, prefetch_batches=1):
    shared = Splits.options(name=f"splits-{epoch}", get_if_exists=True)
    _kept[:] = [shared.remote(os.environ["RAYDLIO_DATA_DIR"], world_size)]
    rows = ray.get(_kept[0].get.remote(rank))
    return rows.iter_batches(
        batch_size=batch_size, prefetch_batches=prefetch_batches, drop_last=True
    )
