"""The small file that describes a generated dataset. It is no proof of who wrote the files."""

from __future__ import annotations

import json
from collections.abc import Iterator
from dataclasses import asdict, dataclass, replace
from itertools import islice
from typing import Any

from raydlio.config.schema import file_extension
from raydlio.config.workload import Workload
from raydlio.dataset.names import Names, Split
from raydlio.storage.base import Storage
from raydlio.storage.documents import load_document

KEY = "raydlio-manifest.json"
COMPLETE_KEY = "raydlio-manifest.complete"  # Holds the id, where a name can be written only once.
FORMAT_VERSION = 1
COUNTS = ("num_files_train", "num_files_eval")
_LAYOUT = (
    "format",
    "file_prefix",
    "num_samples_per_file",
    "record_length_bytes",
    "record_length_bytes_stdev",
    "record_dims",
    "record_element_type",
    "num_subfolders_train",
    "num_subfolders_eval",
    "compression",
)


@dataclass(frozen=True, kw_only=True)
class Manifest:
    format_version: int = FORMAT_VERSION
    id: str
    """Random, so that hosts can tell whether they see the same dataset."""
    complete: bool
    dataset: dict[str, Any]

    def names(self, split: Split) -> Names:
        kind, dataset = "train" if split == "train" else "eval", self.dataset
        count, subfolders = dataset[f"num_files_{kind}"], dataset[f"num_subfolders_{kind}"]
        extension = file_extension(dataset["format"], dataset.get("compression", "none"))
        return Names(split, dataset["file_prefix"], count, subfolders, extension)

    def differences(self, workload: Workload, *, ignoring: tuple[str, ...] = ()) -> list[str]:
        return [
            difference
            for key, wanted in parameters(workload).items()
            if key not in ignoring
            for difference in _differences(f"dataset.{key}", self.dataset.get(key, wanted), wanted)
        ]

    def save(self, storage: Storage) -> None:
        if not storage.capabilities().replaces and (old := load_manifest(storage)):
            if old == self:
                return
            if replace(old, complete=True) == self:
                storage.write(COMPLETE_KEY, [self.id.encode()], sync=True)
                return
        storage.write(KEY, [self.text()], sync=True)

    def text(self) -> bytes:
        return json.dumps(asdict(self), indent=2).encode() + b"\n"


def _differences(key: str, there: Any, here: Any) -> Iterator[str]:
    if isinstance(there, dict) and isinstance(here, dict):
        for name, wanted in here.items():
            yield from _differences(f"{key}.{name}", there.get(name, wanted), wanted)
    elif key.endswith(".columns") and isinstance(there, list):  # There may be hundreds.
        if len(there) != len(here):
            yield f"{key} has {len(there):,} there and {len(here):,} here"
        else:
            pairs = enumerate(zip(there, here, strict=True))
            yield from islice((d for i, p in pairs for d in _differences(f"{key}[{i}]", *p)), 3)
    elif there != here:
        yield f"{key} is {there} there and {here} here"


def parameters(workload: Workload) -> dict[str, Any]:
    """The settings that decide a dataset's names and bytes."""
    dataset = workload.to_dict()["dataset"]
    for column in dataset["parquet"]["columns"]:
        del column["read"]  # Each run makes its own choice among the same files' columns.
    own_section = (dataset["format"],) if dataset["format"] in dataset else ()
    return {key: dataset[key] for key in (*_LAYOUT, *own_section, *COUNTS)}


def load_manifest(storage: Storage) -> Manifest | None:
    hint = "Delete that one file. raydlio then lists the dataset instead."
    manifest = load_document(storage, KEY, FORMAT_VERSION, parse_manifest, hint)
    if manifest and not manifest.complete and storage.exists(COMPLETE_KEY):
        return replace(manifest, complete=storage.read_bytes(COMPLETE_KEY) == manifest.id.encode())
    return manifest


def parse_manifest(content: dict[str, Any]) -> Manifest:
    manifest = Manifest(**content)
    for split in ("train", "valid"):
        manifest.names(split).key(0)
    return manifest
