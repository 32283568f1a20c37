"""Which of a dataset's samples each rank gets, as the workload's loader would deal them."""

from __future__ import annotations

from collections.abc import Callable

from raydlio.config.workload import Workload
from raydlio.dataset.shards import Files, Shard, scatter
from raydlio.kinds.training.plan import shuffle_seed
from raydlio.kinds.training.read_plan import shuffles_all_samples


def deal(
    workload: Workload, files: Files, samples_per_rank: int, epoch: int
) -> Callable[[int], Shard]:
    seed = shuffle_seed(workload, epoch)
    # One file of tokens is nanoGPT's, which maps it anew for each batch and shuffles within it.
    is_nanogpt = workload.dataset.format == "tokens" and files.files == 1
    if shuffles_all_samples(workload) and files.samples > files.files and not is_nanogpt:
        return scatter(files, samples_per_rank, seed)
    return files.deal(samples_per_rank, seed)
