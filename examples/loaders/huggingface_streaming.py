"""A Hugging Face dataset of Parquet files, streamed.

raydlio run --loader examples/loaders/huggingface_streaming.py:batches --data-dir /mnt/data \
    --loader-arg batch_size=8 --step-time 0.1 --steps 100 --num-accelerators 2
"""

import os

from datasets import load_dataset
from datasets.distributed import split_dataset_by_node


def batches(rank, world_size, epoch, batch_size=8, shuffle_buffer=100):
    files = f"{os.environ['RAYDLIO_DATA_DIR']}/**/*.parquet"
    rows = load_dataset("parquet", data_files=files, split="train", streaming=True)
    rows = split_dataset_by_node(rows.shuffle(seed=0, buffer_size=shuffle_buffer), rank, world_size)
    rows.set_epoch(epoch)
    return rows.iter(batch_size=batch_size, drop_last_batch=True)
