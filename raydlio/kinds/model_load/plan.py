"""Which bytes each rank of a replica reads."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from raydlio.config.host_plan import HostPlan
from raydlio.formats.arrays.safetensors import LENGTH_BYTES
from raydlio.kinds.model_load.rank import ModelFile
from raydlio.rank.bulk_reading import ByteRange
from raydlio.units import KIB

Strategy = Literal["slices", "files", "all"]
_REPLICATED_BYTES = 64 * KIB  # Norms and biases, of which every rank holds a copy.


@dataclass(frozen=True, kw_only=True)
class ModelLoadPlan:
    ranks: int
    hosts: tuple[HostPlan, ...]
    replicas: int
    tensor_parallel: int
    strategy: Strategy
    concurrency: int
    """Reads in flight on each rank."""
    request_bytes: int
    files: int | None = None
    """None, like the sizes, until a user's own files have been found."""
    model_bytes: int | None = None
    direct: bool = False
    """Whether the ranks read with O_DIRECT."""


def headers_of(files: Sequence[ModelFile]) -> list[list[ByteRange]]:
    """What every rank must read to find its tensors: each header's length, and then the header."""
    ends = {file.key: file.tensors[0].start if file.tensors else file.size_bytes for file in files}
    return [
        [ByteRange(key, 0, LENGTH_BYTES), ByteRange(key, LENGTH_BYTES, end)]
        for key, end in ends.items()
    ]


def ranges_of(
    files: Sequence[ModelFile], strategy: Strategy, place: int, ranks: int, request_bytes: int
) -> list[ByteRange]:
    """The tensors' bytes, for the rank at this place among a replica's ranks.

    Neighbours are joined only if they fit in one request, so that no request ends inside a small
    tensor or goes on from a large one into the next.
    """
    ranges: list[ByteRange] = []

    def add(key: str, start: int, stop: int) -> None:
        last = ranges[-1] if ranges else None
        if last and (last.key, last.stop) == (key, start) and stop - last.start <= request_bytes:
            start = ranges.pop().start
        if start < stop:
            ranges.append(ByteRange(key, start, stop))

    for number, file in enumerate(files):
        for tensor in file.tensors:
            size, rows = tensor.stop - tensor.start, tensor.shape[0] if tensor.shape else 1
            if strategy == "slices" and size > _REPLICATED_BYTES and rows:
                low, high = (rows * each // ranks * size // rows for each in (place, place + 1))
                add(file.key, tensor.start + low, tensor.start + high)
            elif strategy != "files" or number % ranks == place:
                add(file.key, tensor.start, tensor.stop)
    return ranges


def smaller_counts(replicas: int) -> list[int]:
    """The numbers of replicas that show how the time grows: 1, 2, 4 and so on."""
    return [2**power for power in range((replicas - 1).bit_length())]
