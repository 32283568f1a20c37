"""The interface of a file format: how to write a file, and where its samples lie."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING, ClassVar, NamedTuple

from raydlio.errors import ConfigError, DatasetError
from raydlio.storage.base import Chunk, Source
from raydlio.units import counted

if TYPE_CHECKING:
    from raydlio.config.workload import Workload
    from raydlio.formats.noise import Noise

Shape = tuple[int, ...]
"""The dimensions of one sample, in elements. All samples of a generated file share them."""


class Count(NamedTuple):
    samples: int
    exact: bool
    error: float = 0.0
    """An estimate's standard error, in samples."""


class Format(ABC):
    """One instance serves a rank's threads for a whole run, so it may cache footers."""

    extensions: ClassVar[tuple[str, ...]] = ()
    """Other endings, in lower case and without the dot, that a user's files may have."""

    compressions: ClassVar[tuple[str, ...]] = ()
    """The values of `dataset.compression`, besides `none`, that this format honours."""

    one_sample: ClassVar[bool] = False
    """Whether every file is one sample, so that none needs counting."""

    samples_per_task: int | None = None
    """If set, runs of this many samples of one file may be read side by side."""

    def __init__(self, workload: Workload) -> None:
        """Raises `ConfigError` for settings that this format cannot honour."""
        self.workload = workload
        self.dataset = dataset = workload.dataset
        self.verify = workload.reader.verify
        if dataset.compression not in ("none", *self.compressions):
            raise ConfigError(
                f"the {dataset.format} format has no {dataset.compression} compression",
                f"Set dataset.compression to {' or '.join(('none', *self.compressions))}.",
            )
        if dataset.compression in ("gzip", "zip", "bz2", "xz") and dataset.compression_level > 9:
            raise ConfigError(
                f"{dataset.compression} has no level {dataset.compression_level}",
                "Set dataset.compression_level to 9 or less.",
            )

    @abstractmethod
    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        """A file of `dataset.num_samples_per_file` samples, in bounded chunks where possible."""

    def encodings(self, shape: Shape, noise: Noise) -> Iterator[Iterator[Chunk]]:
        """What `encode` yields, and then what it yielded in earlier releases, if that differs."""
        yield self.encode(shape, noise)

    def file_bytes(self, shape: Shape) -> int | None:
        """The exact size of what `encode` yields, or None if it depends on the content."""
        return None

    def sidecars(self, key: str, shape: Shape) -> dict[str, bytes]:
        """Index files that belong to the file at this key, by their own keys."""
        return {}

    def check_sidecars(self, source: Source, samples: int) -> None:  # noqa: B027
        """For `raydlio verify`: raise if an index that `read` does not need is wrong."""

    @abstractmethod
    def count_samples(self, source: Source) -> int:
        """How many samples the file holds, from as few reads as it takes."""

    def estimate_samples(self, source: Source) -> Count:
        """As `count_samples`, but a streamed format reads only the start of a large file."""
        return Count(self.count_samples(source), exact=True)

    def sample_spans(self, source: Source, index: int, total: int) -> list[tuple[int, int]]:
        """Where a sample's parts start and stop, in a format that loaders map into memory."""
        raise NotImplementedError

    def block_starts(self, source: Source, fresh: bool) -> Sequence[int]:
        """The first sample of each block, such as a row group, that is read as one.

        With `fresh`, the file's footer is read again even if it is cached.
        """
        return (0,)

    @abstractmethod
    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        """Read samples `first` to `first + count` of a file that should hold `total`.

        Yields how many more are complete, never 0, after each request that completes any. The
        caller may pause between them. The last comes only after the file has passed its checks.
        A short, empty or truncated file raises `source.damaged(...)`; with `reader.verify`, so
        does a wrong checksum.
        """


def too_few(source: Source, found: int, total: int) -> DatasetError:
    return source.damaged(f"holds {counted(found, 'sample')}, but should hold {total:,}")


def cut_short(source: Source, size_bytes: int, problem: str) -> DatasetError:
    if not size_bytes:
        return source.damaged("the file is empty")
    return source.damaged(f"{problem} (the file has {counted(size_bytes, 'byte')})")
