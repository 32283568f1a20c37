"""What every layout of a checkpoint tells: the files that each rank saves, and what each reads."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import Any, ClassVar, Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from raydlio.config.schema import Parallelism

Integers = NDArray[np.int64]
Part = Literal["model", "optimizer"]


class CheckpointFile(NamedTuple):
    name: str
    size_bytes: int
    archives: Integers | None = None
    """In a file of DCP's, the length of each tensor's `torch.save` archive, in order."""


class FileRead(NamedTuple):
    name: str
    size_bytes: int
    """Of the whole file."""
    archives: Integers | None = None
    """The offset and the length of each archive to read, in order. None reads the whole file."""

    @property
    def read_bytes(self) -> int:
        return self.size_bytes if self.archives is None else int(self.archives[:, 1].sum())


class Totals(NamedTuple):
    """Of one checkpoint, over the ranks that run."""

    size_bytes: int
    files: int
    largest_rank_bytes: int
    model_bytes: int = 0
    optimizer_bytes: int = 0
    """Both are 0 where the files do not tell."""


class Layout(ABC):
    """It stays on the driver, which hands each rank its part."""

    name: ClassVar[Literal["deepspeed", "dcp", "like"]]
    ranks: int
    """Those that save."""
    scale: float
    split: Parallelism
    """Of the full job, so `data` is known."""

    @property
    def model_ranks(self) -> int:
        """The ranks that hold one copy of the model."""
        return self.split.tensor * self.split.pipeline

    @property
    def full_ranks(self) -> int:
        return self.model_ranks * self.split.data

    @property
    def parameters(self) -> int:
        """Of the whole model; 0 if that is not known."""
        return 0

    @property
    def indexes(self) -> Sequence[CheckpointFile]:
        """DCP's `.metadata`, which rank 0 saves after all other files. Other layouts have none."""
        return ()

    @property
    def source(self) -> str | None:
        """The user's checkpoint that it is taken from."""
        return None

    @property
    def restores_as_dlio(self) -> bool:
        """Whether each rank loads just what it saved, even a replica that lacks the weights."""
        return False

    @abstractmethod
    def files(self, rank: int) -> list[CheckpointFile]:
        """What this rank saves, in order, without the indexes."""

    @abstractmethod
    def reads(self, rank: int, ranks: int) -> list[FileRead]:
        """What this one of so many restoring ranks reads, in order, after the indexes."""

    @abstractmethod
    def describe(self) -> dict[str, Any]:
        """All that decides the files' names and sizes, as JSON gives it back."""

    def held_bytes(self, rank: int) -> int:
        """What this rank copies off its accelerator for a save in the background."""
        return sum(file.size_bytes for file in self.files(rank))

    def totals(self) -> Totals:
        sizes = [[file.size_bytes for file in self.saved_by(rank)] for rank in range(self.ranks)]
        return Totals(sum(map(sum, sizes)), sum(map(len, sizes)), max(map(sum, sizes)))

    def most_held_bytes(self) -> int:
        return max(map(self.held_bytes, range(self.ranks)))

    def restore_bytes(self, ranks: int) -> int:
        """What so many ranks read together."""
        return sum(read.read_bytes for rank in range(ranks) for read in self.read_by(rank, ranks))

    def saved_by(self, rank: int) -> list[CheckpointFile]:
        return [*self.files(rank), *(() if rank else self.indexes)]

    def read_by(self, rank: int, ranks: int) -> list[FileRead]:
        return [*whole(self.indexes), *self.reads(rank, ranks)]

    def scaled(self, size_bytes: int) -> int:
        """No file is empty: nothing could prove that it is raydlio's."""
        return max(1, round(size_bytes * self.scale) if self.scale < 1 else size_bytes)


def whole(files: Sequence[CheckpointFile]) -> Iterator[FileRead]:
    return (FileRead(file.name, file.size_bytes) for file in files)


def overlapping(share: int, shares: int, pieces: int) -> range:
    """Of a thing that was saved in equal pieces, those that hold one of its equal shares."""
    return range(share * pieces // shares, -(-(share + 1) * pieces // shares))


def stage_layers(layers: int, stages: int, stage: int) -> range:
    """The layers of a pipeline's stage, counted from 0. The first stages take any extra ones."""
    each, longer = divmod(layers, stages)
    first = stage * each + min(stage, longer)
    return range(first, first + each + (stage < longer))


def checkpoint_name(epoch: int, step: int) -> str:
    """A checkpoint's folder. Those of a run without training are steps of epoch 1."""
    return f"global_epoch{epoch}_step{step}"
