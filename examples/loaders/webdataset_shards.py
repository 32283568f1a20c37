"""WebDataset tar shards, shared out among the ranks.

raydlio run --loader examples/loaders/webdataset_shards.py:batches --data-dir /mnt/shards \
    --loader-arg batch_size=8 --step-time 0.1 --steps 100 --num-accelerators 2
"""

import os
import random
from pathlib import Path

import webdataset


def batches(rank, world_size, epoch, batch_size=8, shuffle_buffer=100):
    shards = sorted(map(str, Path(os.environ["RAYDLIO_DATA_DIR"]).rglob("*.tar")))
    random.Random(epoch).shuffle(shards)
    if len(shards) < world_size:
        return []  # find-max takes that for the limit of this dataset.
    # The shards are shared out here, so WebDataset must not do so again by RANK and WORLD_SIZE.
    samples = webdataset.WebDataset(shards[rank::world_size], shardshuffle=False, nodesplitter=None)
    samples = samples.shuffle(shuffle_buffer)  # Add .decode() here.
    return samples.batched(batch_size, collation_fn=None, partial=False)
