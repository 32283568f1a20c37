"""Files that are listed and never read."""

from collections.abc import Iterator

from raydlio.formats.base import Format, Shape
from raydlio.formats.noise import Noise
from raydlio.storage.base import Chunk, Source


class Synthetic(Format):
    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        """The file's position in the dataset, which ends its seed, as decimal text."""
        yield b"%d" % noise.seed[-1]

    def count_samples(self, source: Source) -> int:
        return self.dataset.num_samples_per_file

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        yield count
