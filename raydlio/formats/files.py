"""Files of any sort, such as audio, video or scans. Each is one sample, and is read whole."""

from __future__ import annotations

import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from raydlio.errors import ConfigError
from raydlio.formats.base import Format, Shape, cut_short
from raydlio.formats.common.reading import skim
from raydlio.formats.common.shapes import mean_shape
from raydlio.formats.common.streams import is_generated
from raydlio.formats.noise import Noise
from raydlio.storage.base import Chunk, Source

if TYPE_CHECKING:
    from raydlio.config.workload import Workload


class WholeFiles(Format):
    one_sample = True

    def __init__(self, workload: Workload) -> None:
        super().__init__(workload)
        dataset = self.dataset
        if dataset.num_samples_per_file != 1:
            raise ConfigError(
                f"the format files has one sample a file, not {dataset.num_samples_per_file:,}",
                "Set dataset.num_samples_per_file to 1.",
            )
        varies = dataset.record_length_bytes_stdev or dataset.read_only
        self._generated_bytes = 0 if varies else self.file_bytes(mean_shape(dataset))

    def encode(self, shape: Shape, noise: Noise) -> Iterator[Chunk]:
        return noise.chunks(self.file_bytes(shape))

    def file_bytes(self, shape: Shape) -> int:
        return math.prod(shape) * self.dataset.item_bytes

    def count_samples(self, source: Source) -> int:
        return 1

    def read(self, source: Source, first: int, count: int, total: int) -> Iterator[int]:
        head, _, size = skim(source.skimmed())
        if error := source.pointer_error(head):
            raise error
        if size < self._generated_bytes and is_generated(source):
            raise cut_short(source, size, f"should have {self._generated_bytes:,} bytes")
        yield count
