"""Indexes that a dataset's own library wrote. They decide its files, and often their counts."""

from __future__ import annotations

import contextlib
import json
import posixpath
import re
import struct
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from itertools import islice
from typing import Any

import numpy as np

from raydlio.dataset.keys import SAMPLE_FILES, spaced
from raydlio.dataset.own import delta
from raydlio.dataset.own.catalog import Catalog, Entry
from raydlio.dataset.own.naming import DELTA_LOG, OTHER_TABLES
from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.storage.base import RESTORE, Lane, Storage

SUPERSEDED = "not in the index"

_SHARD_ENDINGS = ("bin", "parquet", "arrow", "lance", "mds", "json", "csv", "tsv")
_MOSAIC_SHARD = r"shard\.\d+\.(?:mds|json|[ctx]sv)(?:\.\w+)?$"
_LITDATA_CHUNK = r"chunk-\d+-\d+(?:\.\w+)?\.bin$"
_SAVED_ARROW = r"data-\d+-of-\d+\.arrow$"
_PARQUET = r"\.parquet$"
_INDEXABLE = re.compile("|".join((_MOSAIC_SHARD, _LITDATA_CHUNK, _SAVED_ARROW, _PARQUET)))
_MOSAIC_FORMATS = {"mds": "mds", "json": "jsonl", "csv": "csv", "tsv": "csv", "xsv": "csv"}

_MEGATRON_HEADER = struct.Struct("<9sQBQQ")
_MEGATRON_MAGIC = b"MMIDIDX\0\0"
_MEGATRON_TYPES = {1: "uint8", 2: "int8", 3: "int16", 4: "int32", 5: "int64", 8: "uint16"}
_TOKEN_TYPES = {2: "uint16", 4: "int32", 8: "int64"}  # By their bytes.
_LOOKED_AT_ABOVE = 1000


@dataclass(frozen=True)
class _Index:
    uri: str
    folder: str
    """Empty, or with a final `/`."""
    format: str
    files: dict[str, Entry]
    """By their keys."""
    shards: str
    """The names of its library's files. Those that it does not have are left from earlier."""
    settings: Mapping[str, Any] = field(default_factory=dict)


def apply_indexes(catalog: Catalog, open_storage: Callable[[str], Storage], is_whole: bool) -> None:
    """Regroups the catalog. Unless it `is_whole`, it need not have every file of an index."""
    groups = [g for g in catalog.groups if g.ending.partition(".")[0] in _SHARD_ENDINGS]
    present = {key for group in groups for key in group.keys.to_pylist()}
    indexes = [*_in_folders(catalog, present), *_megatron(catalog, present)]
    tables = dict(_tables_marked(catalog.markers))
    if any(group.ending in ("parquet", "lance") for group in groups):
        with contextlib.suppress(StorageError):  # The folders above need not be readable.
            _look_above(catalog.storage.root, open_storage, indexes, tables)
    claims = {key: index for index in indexes for key in index.files}
    if is_whole and (missing := next((key for key in claims if key not in present), None)):
        raise DatasetError(f"{claims[missing].uri} names {missing}, which is missing", RESTORE)
    by_folder = {index.folder: index for index in indexes if index.shards}
    entries = {key: index.files[key] for key, index in claims.items()}
    for group in groups if indexes or tables else ():
        parts: dict[tuple[str | None, str], list[str]] = defaultdict(list)
        for key in group.keys.to_pylist():
            above = list(_folders_above(key))
            if key in claims:
                parts[claims[key].format, ""].append(key)
            elif any(re.search(by_folder[f].shards, key) for f in above if f in by_folder):
                catalog.skip(SUPERSEDED, key)
            else:
                parts[None, next((tables[f] for f in above if f in tables), "")].append(key)
        catalog.groups.remove(group)
        for (name, table), keys in parts.items():
            if name:
                settings = claims[keys[0]].settings
                catalog.groups += group.of(keys, format=name, entries=entries, settings=settings)
            else:
                catalog.groups += group.of(keys, table=table)


def _tables_marked(keys: Iterable[str]) -> Iterator[tuple[str, str]]:
    """The folder and the sort of each table whose live files cannot be told."""
    for key in keys:
        for sort, marker in OTHER_TABLES.items():
            if match := marker.fullmatch(key):
                yield match[1], sort


def _folders_above(key: str) -> Iterator[str]:
    yield ""
    yield from (key[: slash.end()] for slash in re.finditer("/", key))


def _in_folders(catalog: Catalog, present: set[str]) -> Iterator[_Index]:
    """The outermost first. Mosaic's merged index spares reading those of its parts."""
    storage, logs = catalog.storage, defaultdict(list)
    if not catalog.markers:
        return
    wanted = {folder for key in present if _INDEXABLE.search(key) for folder in _folders_above(key)}
    for key in sorted(catalog.markers, key=lambda key: key.count("/")):
        name = posixpath.basename(key)
        folder = key.removesuffix(name)
        if folder.endswith(f"{DELTA_LOG}/"):
            logs[folder.removesuffix(f"{DELTA_LOG}/")].append(name)
        elif name in ("index.json", "state.json") and folder in wanted:
            with _parsing(storage.uri(key)):
                index = _json_index(storage, key, folder, present)
            if index:
                wanted -= {above for each in index.files for above in _folders_above(each)}
                yield index
    for folder, names in logs.items():
        with _parsing(storage.uri(log := folder + DELTA_LOG)):
            files = {folder + k: v for k, v in delta.live_files(storage, log, names).items()}
        yield _Index(storage.uri(log), folder, "parquet", files, _PARQUET)


def _json_index(storage: Storage, key: str, folder: str, present: set[str]) -> _Index | None:
    """None if it is some other program's file of that name."""
    content, uri = storage.read_bytes(key), storage.uri(key)
    if not re.search(rb'"(raw_data|chunk_size|_data_files)"', content):
        return None
    document, files = json.loads(content), {}

    def key_of(name: str) -> str:
        return posixpath.normpath(folder + name)

    if shards := document.get("shards"):
        for shard in shards:
            forms = list(filter(None, (shard.get("zip_data"), shard["raw_data"])))
            # A loader unpacks shards beside the packed ones, which are what the storage serves.
            form = next((f for f in forms if key_of(f["basename"]) in present), forms[0])
            files[key_of(form["basename"])] = Entry(int(shard["samples"]), int(form["bytes"]))
        return _Index(uri, folder, _MOSAIC_FORMATS[shards[0]["format"]], files, _MOSAIC_SHARD)
    if chunks := document.get("chunks"):
        files = {key_of(each["filename"]): Entry(int(each["chunk_size"])) for each in chunks}
        if chunks[0]["filename"].endswith(".parquet"):
            return _Index(uri, folder, "parquet", files, _PARQUET)
        if document["config"].get("item_loader") == "TokensLoader":
            files = {key_of(each["filename"]): Entry(tokens=int(each["dim"])) for each in chunks}
            item_bytes = min(each["chunk_bytes"] // each["dim"] for each in chunks if each["dim"])
            settings = {"record_element_type": _TOKEN_TYPES.get(item_bytes, "uint8")}
            return _Index(uri, folder, "litdata", files, _LITDATA_CHUNK, settings)
        return _Index(uri, folder, "litdata", files, _LITDATA_CHUNK)
    files = {key_of(each["filename"]): Entry() for each in document.get("_data_files", ())}
    return _Index(uri, folder, "arrow", files, _SAVED_ARROW) if files else None


def _megatron(catalog: Catalog, present: set[str]) -> Iterator[_Index]:
    storage, markers = catalog.storage, set(catalog.markers)
    keys = sorted(key for key in present if key.endswith(".bin"))
    if len(keys) > 1:  # One file may have been named, and then nothing was listed.
        keys = [key for key in keys if f"{key[:-4]}.idx" in markers]
    types = {_token_type(storage, keys[at]): keys[at] for at in spaced(len(keys), SAMPLE_FILES)}
    types.pop(None, None)
    if len(types) > 1:
        found = " and ".join(f"{key} has {name}" for name, key in types.items())
        raise DatasetError(
            f"the tokens in {storage.root} are of several types: {found}",
            "Give a glob or a subfolder that has one type.",
        )
    for name in types:
        files = dict.fromkeys(keys, Entry())
        yield _Index(storage.root, "", "tokens", files, "", {"record_element_type": name})


def _token_type(storage: Storage, key: str) -> str | None:
    """By Megatron's index, if the file has one. That must end where the file does."""
    index_key, head_bytes = f"{key[:-4]}.idx", _MEGATRON_HEADER.size
    with contextlib.suppress(NotFoundError), storage.open(index_key, Lane(head_bytes)) as index:
        head = bytes(index.read(0, min(index.size, head_bytes))) if index.size else b""
        magic, _, code, count, _ = _MEGATRON_HEADER.unpack(head.ljust(head_bytes))
        if magic != _MEGATRON_MAGIC:
            return None
        if code not in _MEGATRON_TYPES or index.size < head_bytes + 12 * count:
            raise index.damaged("is no whole index of Megatron's tokens")
        name, stated_bytes = _MEGATRON_TYPES[code], 0
        if count:  # The sequences' lengths take 4 bytes each, and then their offsets 8.
            tokens = int.from_bytes(index.read(head_bytes + 4 * count - 4, 4), "little")
            start = int.from_bytes(index.read(head_bytes + 12 * count - 8, 8), "little")
            stated_bytes = start + tokens * np.dtype(name).itemsize
        with storage.open(key, index.lane) as source:
            if source.size != stated_bytes:
                problem = f"has {source.size:,} bytes, and {index_key} says {stated_bytes:,}"
                raise source.damaged(problem)
        return name
    return None


def _look_above(
    root: str, open_storage: Callable[[str], Storage], indexes: list[_Index], tables: dict[str, str]
) -> None:
    """The folder may be a partition of a table, or its `data/`."""
    table, below = root.rstrip("/"), ""
    while re.search(r"[^/]/([^/]+=[^/]*|data)$", table) and not below.startswith("data/"):
        table, _, name = table.rpartition("/")
        storage, below = open_storage(table), f"{name}/{below}"
        if names := [posixpath.basename(key) for key in storage.list(DELTA_LOG)]:
            if name == "data":  # Delta keeps no such folder.
                return
            with _parsing(uri := storage.uri(DELTA_LOG)):
                live = delta.live_files(storage, DELTA_LOG, names).items()
            files = {key.removeprefix(below): each for key, each in live if key.startswith(below)}
            indexes.append(_Index(uri, "", "parquet", files, _PARQUET))
            return
        for folder in ("metadata", "_versions") if name == "data" else (".hoodie",):
            keys = islice(storage.list(folder), _LOOKED_AT_ABOVE)
            tables.update(("", sort) for above, sort in _tables_marked(keys) if not above)


@contextlib.contextmanager
def _parsing(uri: str) -> Iterator[None]:
    try:
        yield
    except (ValueError, LookupError, TypeError, AttributeError, OSError, RecursionError) as error:
        raise DatasetError(f"{uri}: this index cannot be read: {error!r}", RESTORE) from None
