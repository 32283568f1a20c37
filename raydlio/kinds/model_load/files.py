"""Finds and checks a model's safetensors files, on a rank."""

from __future__ import annotations

import json
import posixpath
import re
from dataclasses import dataclass
from statistics import median_low
from time import perf_counter
from typing import NamedTuple

import psutil

from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.formats.arrays.safetensors import Tensor, read_header
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane, Storage, StorageOptions
from raydlio.storage.mounts import filesystem_of, read_ahead_bytes
from raydlio.units import MIB, natural_order

INDEX = "model.safetensors.index.json"
_ENDING, _INDEX_ENDING = ".safetensors", ".safetensors.index.json"
_FORMS = (
    r"consolidated.*",
    r"model\.safetensors\.index\.json",
    r"model\.safetensors",
    r"model-\d+-of-\d+\.safetensors",
    r"(?s).*",
)
_MAX_INDEX_BYTES = 100 * MIB
_AGAIN = "Download or copy the model again."


@dataclass(frozen=True)
class ModelFile:
    key: str
    size_bytes: int
    tensors: tuple[Tensor, ...]

    @property
    def header_bytes(self) -> int:
        return self.tensors[0].start if self.tensors else self.size_bytes


class FoundModel(NamedTuple):
    files: list[ModelFile]
    """In the order of loading."""
    others: list[str]
    """The keys of other safetensors files beside them."""
    lookup_s: float
    """What a file's first look-up took, at the median. A client's cache answers later ones."""


class MountFacts(NamedTuple):
    """What decides how a host reads the model."""

    allows_direct: bool
    filesystem: str
    read_ahead_bytes: int | None
    available_bytes: int
    """Of the host's memory."""


def model_keys(context: RankContext, location: str) -> list[str]:
    """The safetensors files and indexes anywhere below the folder."""
    context.activity.begin("listing the model", root=location)
    keys = (key for key in context.open_storage(location).list() if "/." not in f"/{key}")
    return sorted(key for key in keys if key.lower().endswith((_ENDING, _INDEX_ENDING)))


def find_model(context: RankContext, location: str) -> FoundModel:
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
            "Name the folder that has the model's files, or add --model to generate them.",
        )
    index, shards = _one_form(location, top)
    wanted = _read_index(storage, index) if index else {key: set() for key in shards}
    lanes, files = [Lane(MIB) for _ in range(8)], {}
    context.activity.begin("checking the model", 0, lanes, location)

    lookups_s = []
    for key in wanted if storage.evicts else ():
        lanes[0].key, lanes[0].busy_since = key, perf_counter()
        storage.size(key)
        lookups_s.append(perf_counter() - lanes[0].busy_since)
        lanes[0].finish(0)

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
        _require_every_shard(storage, shards)
    others = [key for key in top if key not in files and key.lower().endswith(_ENDING)]
    ordered = [files[key] for key in sorted(files, key=natural_order)]
    return FoundModel(ordered, others, median_low(lookups_s or [0.0]))


def mount_facts(context: RankContext, location: str, key: str) -> MountFacts:
    storage = context.open_storage(location, StorageOptions(direct=True))
    available_bytes = psutil.virtual_memory().available
    if not storage.evicts:  # It is no filesystem.
        return MountFacts(False, "", None, available_bytes)
    path, allows_direct = storage.uri(key), True
    try:
        with storage.open(key, Lane(MIB)) as source:
            source.read(0, 1)
    except StorageError:
        allows_direct = False
    return MountFacts(allows_direct, filesystem_of(path), read_ahead_bytes(path), available_bytes)


def _one_form(location: str, keys: list[str]) -> tuple[str | None, list[str]]:
    """A folder may hold the same weights in several forms. Returns one's index, or its files.

    Like vLLM, it takes Mistral's own form before Hugging Face's.
    """
    for form in _FORMS:
        if own := [key for key in keys if re.fullmatch(form, key, re.IGNORECASE)]:
            indexes = [key for key in own if key.lower().endswith(_INDEX_ENDING)]
            if len(indexes) > 1:
                problem = f"{location} has several indexes: {', '.join(indexes)}"
                raise DatasetError(problem, "Give a folder with one of them, and its files.")
            if len(own) > len(indexes) or form != _FORMS[0]:  # Downloads often leave that form out.
                return next(iter(indexes), None), own
    raise AssertionError("the last form takes any file")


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
