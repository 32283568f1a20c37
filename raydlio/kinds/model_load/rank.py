"""A rank's side: it finds and checks a model's safetensors files, and then loads its share."""

from __future__ import annotations

import json
import posixpath
import re
import time
from collections.abc import Sequence
from dataclasses import dataclass
from time import perf_counter

from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.formats.arrays.safetensors import Tensor, read_header
from raydlio.metrics.reads import ReadCounters, ReadLog
from raydlio.metrics.transfers import RankTransfer
from raydlio.rank.bulk_reading import BulkRead, ByteRange, read_ranges
from raydlio.rank.context import RankContext
from raydlio.rank.kernel import Recorder
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Storage, StorageOptions
from raydlio.units import MIB

INDEX = "model.safetensors.index.json"
_ENDING, _INDEX_ENDING = ".safetensors", ".safetensors.index.json"
_MAX_INDEX_BYTES = 100 * MIB
_AGAIN = "Download or copy the model again."


@dataclass(frozen=True)
class ModelFile:
    key: str
    size_bytes: int
    tensors: tuple[Tensor, ...]


def model_keys(context: RankContext, location: str) -> list[str]:
    """The safetensors files and indexes anywhere below the folder."""
    context.activity.begin("listing the model", root=location)
    keys = (key for key in context.open_storage(location).list() if "/." not in f"/{key}")
    return sorted(key for key in keys if key.lower().endswith((_ENDING, _INDEX_ENDING)))


def find_model(context: RankContext, location: str) -> list[ModelFile]:
    storage = context.open_storage(location)
    storage.check(writing=False)
    found = model_keys(context, location)
    # A model's files are at the top of its folder. Those below are often another form of it.
    top = [key for key in found if "/" not in key]
    if not top:
        below = ", ".join(list(dict.fromkeys(map(posixpath.dirname, found)))[:8])
        raise DatasetError(
            f"{location} holds no .safetensors file"
            + (f" itself; these do: {below}" if below else ""),
            "Name the folder that has the model's files, or add --model PRESET to generate them.",
        )
    indexes = [key for key in top if key.lower().endswith(_INDEX_ENDING)]
    if len(indexes) > 1 and INDEX not in indexes:
        raise DatasetError(f"{location} has several indexes: {', '.join(indexes)}", "Keep one.")
    index = INDEX if INDEX in indexes else next(iter(indexes), None)
    wanted = _read_index(storage, index) if index else {key: set() for key in top}
    lanes, files = [Lane(MIB) for _ in range(8)], {}
    context.activity.begin("checking the model", 0, lanes, location)

    def check(key: str, lane: Lane) -> None:
        try:
            with storage.open(key, lane) as source:
                files[key] = ModelFile(key, source.size, tuple(read_header(source)))
        except NotFoundError:
            raise DatasetError(
                f"{storage.uri(key)} is missing, and {index} names it", _AGAIN
            ) from None
        if absent := wanted[key] - {tensor.name for tensor in files[key].tensors}:
            raise DatasetError(f"{storage.uri(key)} lacks the tensor {min(absent)}", _AGAIN)

    for_each(wanted, check, context.activity)
    if not index:
        _require_every_shard(storage, top)
    return [files[key] for key in sorted(files)]


def allows_direct(context: RankContext, location: str, key: str) -> bool:
    storage = context.open_storage(location, StorageOptions(direct=True))
    try:
        with storage.open(key, Lane(MIB)) as source:
            source.read(0, 1)
    except StorageError:
        return False
    return storage.evicts


def _require_every_shard(storage: Storage, keys: list[str]) -> None:
    """Without an index, the names still tell how many there should be."""
    for key in keys:
        if match := re.fullmatch(r"(.*-)(\d{1,6})(-of-(\d{1,6})\.safetensors)", key):
            for number in range(1, int(match[4]) + 1):
                if (shard := f"{match[1]}{number:0{len(match[2])}}{match[3]}") not in keys:
                    raise DatasetError(f"{storage.uri(shard)} is missing", _AGAIN)


def _read_index(storage: Storage, index: str) -> dict[str, set[str]]:
    """The names of each file's tensors."""
    if (storage.size(index) or 0) > _MAX_INDEX_BYTES:
        raise DatasetError(f"{storage.uri(index)} is larger than 100 MiB", _AGAIN)
    wanted: dict[str, set[str]] = {}
    try:
        for tensor, key in json.loads(storage.read_bytes(index))["weight_map"].items():
            if key.startswith("/") or ".." in key.split("/"):
                raise ValueError
            wanted.setdefault(key, set()).add(tensor)
        next(iter(wanted))
    except (ValueError, KeyError, TypeError, AttributeError, RecursionError, StopIteration):
        problem = "has no weight_map of tensors to files in this folder"
        raise DatasetError(f"{storage.uri(index)} {problem}", _AGAIN) from None
    return wanted


def load(
    context: RankContext,
    order: BulkRead,
    sampled: int,
    headers: Sequence[Sequence[ByteRange]],
    ranges: Sequence[ByteRange],
) -> tuple[RankTransfer, ReadCounters]:
    log = ReadLog(sampled, (context.rank,))
    with Recorder(log, samples_host=False):
        part = read_ranges(context, order, ranges, log.append, first=headers)
    return part, log.counters(perf_counter() - (time.time() - part.started_unix_s))
