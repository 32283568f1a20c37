"""A PyTorch DataLoader with worker processes, over every file in a folder.

raydlio run --loader examples/loaders/pytorch_files.py:batches --data-dir /mnt/data/train \
    --loader-arg batch_size=8 --step-time 0.1 --num-accelerators 2 --sweep loader.num_workers=2,4,8
"""

import os
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset, DistributedSampler


class Files(Dataset):
    def __init__(self, folder):
        # Unlike Path.is_file, os.walk looks no file up.
        self.paths = sorted(Path(at, name) for at, _, names in os.walk(folder) for name in names)

    def __len__(self):
        return len(self.paths)

    def __getitem__(self, index):
        content = self.paths[index].read_bytes()
        return torch.tensor(len(content))  # Decode and augment here, as your job does.


def batches(rank, world_size, epoch, batch_size=8, num_workers=2, prefetch_factor=2):
    files = Files(os.environ["RAYDLIO_DATA_DIR"])
    sampler = DistributedSampler(files, num_replicas=world_size, rank=rank, drop_last=True)
    sampler.set_epoch(epoch)
    return DataLoader(
        files,
        batch_size=batch_size,
        sampler=sampler,
        num_workers=num_workers,
        prefetch_factor=prefetch_factor if num_workers else None,
        drop_last=True,
    )
