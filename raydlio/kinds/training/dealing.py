"""Which of a dataset's samples each rank gets, as the workload's loader would deal them."""

from __future__ import annotations

from collections.abc import Callable

from raydlio.config.workload import Workload
from raydlio.dataset.shards import Files, Shard
from raydlio.kinds.training.plan import shuffle_seed


def deal(
    workload: Workload, files: Files, samples_per_rank: int, epoch: int
) -> Callable[[int], Shard]:
    return files.deal(samples_per_rank, shuffle_seed(workload, epoch))
