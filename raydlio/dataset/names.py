"""The names that DLIO gives to a dataset's files."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Literal

from raydlio.config.workload import Workload

Split = Literal["train", "valid"]
SPLITS: tuple[Split, ...] = ("train", "valid")
SPLIT_FOLDER = rf"({'|'.join(SPLITS)})(/\d+)?"
"""A pattern for the folders that hold the files, below the dataset's own."""


@dataclass(frozen=True)
class Names:
    """`train/[subfolder/]prefix_index_of_count.extension`, for any index below `count`."""

    split: Split
    prefix: str
    count: int
    subfolders: int
    extension: str

    @classmethod
    def of(cls, workload: Workload, split: Split) -> Names:
        dataset = workload.dataset
        train = split == "train"
        count = dataset.num_files_train if train else dataset.num_files_eval
        subfolders = dataset.num_subfolders_train if train else dataset.num_subfolders_eval
        return cls(split, dataset.file_prefix, count, subfolders, dataset.extension)

    def keys(self, indices: Iterable[int]) -> Iterator[str]:
        # DLIO pads to the digits of the count itself, not of the highest index.
        digits, folder_digits = len(str(self.count)), len(str(self.subfolders))
        prefix, extension = self.prefix.replace("%", "%%"), self.extension.replace("%", "%%")
        name = f"{prefix}_%0{digits}d_of_{self.count}.{extension}"
        if (folders := self.subfolders) <= 1:
            return map(f"{self.split}/{name}".__mod__, indices)
        key = f"{self.split}/%0{folder_digits}d/{name}"
        return (key % (index % folders, index) for index in indices)

    def key(self, index: int) -> str:
        return next(self.keys((index,)))

    def index(self, key: str) -> int | None:
        """The inverse of `key`, or None for a name that is not one of these."""
        digits = key.rpartition("_of_")[0].rpartition("_")[2]
        if digits.isdecimal() and int(digits) < self.count and self.key(int(digits)) == key:
            return int(digits)
        return None


@dataclass(frozen=True)
class EveryNth:
    """The names at these indices, in a form that is cheap to send to a rank."""

    names: Names
    indices: range

    def __iter__(self) -> Iterator[str]:
        return self.names.keys(self.indices)
