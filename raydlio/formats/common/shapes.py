"""The shapes of samples. Those of generated files are DLIO's, whatever the number of ranks."""

from __future__ import annotations

import math
import threading
from collections.abc import Iterator, Sequence
from itertools import repeat
from typing import TYPE_CHECKING, Any

from raydlio.formats.base import Shape

if TYPE_CHECKING:
    from raydlio.config.schema import Dataset

_DLIO_SEED = 10
_FILES_PER_DRAW = 1 << 14
_LEAST_STRIDE, _MOST_STATES = 256, 1 << 14  # A state takes 2.5 kB.


def mean_shape(dataset: Dataset) -> Shape:
    if dataset.record_dims:
        return tuple(dataset.record_dims)
    side = max(1, math.isqrt(int(dataset.record_length_bytes)))
    return side, side


def sample_shapes(dataset: Dataset, positions: range) -> Iterator[Shape]:
    """One shape for each of these rising positions among the train files, then the eval files."""
    if not _varies(dataset):
        yield from repeat(mean_shape(dataset), len(positions))
        return
    import numpy as np

    # This generator cannot jump, so the draws of other ranks' files are made and dropped.
    generator = np.random.RandomState(_DLIO_SEED)
    drawn = 0
    while positions:
        files = min(_FILES_PER_DRAW, positions[-1] + 1 - drawn)
        wanted = _draw(dataset, generator, files)[positions.start - drawn :: positions.step]
        yield from map(tuple, wanted.tolist())
        positions = positions[len(wanted) :]
        drawn += files


class ShapeFinder:
    """The same shapes for positions in any order, in bounded memory. Threads may share one."""

    def __init__(self, dataset: Dataset) -> None:
        self._dataset, self._lock = dataset, threading.Lock()
        files = dataset.num_files_train + dataset.num_files_eval
        self._stride = max(_LEAST_STRIDE, -(-files // _MOST_STATES))
        self._generator: Any = None
        self._states: list[Any] = []
        """The generator's, before every `stride`-th file."""

    def shape(self, position: int) -> Shape:
        if not _varies(self._dataset):
            return mean_shape(self._dataset)
        import numpy as np

        block, place = divmod(position, self._stride)
        with self._lock:
            generator = self._generator = self._generator or np.random.RandomState(_DLIO_SEED)
            states = self._states = self._states or [generator.get_state()]
            while len(states) <= block:
                generator.set_state(states[-1])
                _draw(self._dataset, generator, self._stride)
                states.append(generator.get_state())
            generator.set_state(states[block])
            return tuple(_draw(self._dataset, generator, place + 1)[-1].tolist())


def samples_among(expected: int, arrays: Sequence[tuple[Shape, int]]) -> int:
    """How many samples a file of several arrays holds, given each array's shape and bytes.

    The expected count if any reading of the arrays gives it, or else the largest array's rows.
    """
    if len(arrays) == expected or any(shape[:1] == (expected,) for shape, _ in arrays):
        return expected
    shape, _ = max(arrays, key=lambda array: array[1], default=((0,), 0))
    return shape[0] if shape else 1


def _varies(dataset: Dataset) -> bool:
    return bool(dataset.record_length_bytes_stdev and not dataset.record_dims)


def _draw(dataset: Dataset, generator: Any, files: int) -> Any:
    """A row of two sides for each file."""
    sigma = dataset.record_length_bytes_stdev / 2 / math.sqrt(dataset.record_length_bytes)
    return generator.normal(mean_shape(dataset)[0], sigma, (files, 2)).astype("int64").clip(min=1)
