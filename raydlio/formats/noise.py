"""Bytes that storage can neither compress nor deduplicate."""

from collections.abc import Iterator

import numpy as np

CHUNK_BYTES = 1 << 20  # Small enough to stay in the CPU's cache between generating and writing.


class Noise:
    """A stream that is the same for the same seed, and unrelated to that of any other seed."""

    def __init__(self, *seed: int) -> None:
        self.seed = seed
        self._bits = np.random.SFC64(seed)

    def take(self, size_bytes: int) -> memoryview:
        """The next bytes, in a new writable buffer. Other threads run meanwhile."""
        words = self._bits.random_raw(-(-size_bytes // 8))
        return words.view(np.uint8)[:size_bytes].data

    def chunks(self, size_bytes: int) -> Iterator[memoryview]:
        for start in range(0, size_bytes, CHUNK_BYTES):
            yield self.take(min(CHUNK_BYTES, size_bytes - start))
