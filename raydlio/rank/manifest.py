"""The small file in which datagen says what it wrote."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from raydlio.config.workload import Workload
from raydlio.errors import DatasetError, NotFoundError
from raydlio.plan.names import Names, Split
from raydlio.storage.base import Storage

KEY = "raydlio-manifest.json"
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
        return Names(split, dataset["file_prefix"], count, subfolders, dataset["format"])

    def differences(self, workload: Workload, *, ignoring: tuple[str, ...] = ()) -> list[str]:
        return [
            f"dataset.{key} is {self.dataset[key]} there and {wanted} here"
            for key, wanted in parameters(workload).items()
            if key not in ignoring and self.dataset.get(key, wanted) != wanted
        ]

    def save(self, storage: Storage) -> None:
        storage.write(KEY, [json.dumps(asdict(self), indent=2).encode() + b"\n"], sync=True)


def parameters(workload: Workload) -> dict[str, Any]:
    """The settings that decide a dataset's names and bytes."""
    dataset = workload.to_dict()["dataset"]
    own_section = (dataset["format"],) if dataset["format"] in dataset else ()
    return {key: dataset[key] for key in (*_LAYOUT, *own_section, *COUNTS)}


def load_manifest(storage: Storage) -> Manifest | None:
    try:
        content = json.loads(storage.read_bytes(KEY))
        if content["format_version"] > FORMAT_VERSION:
            raise DatasetError(
                f"{storage.uri(KEY)} was written by a later raydlio", "Upgrade raydlio."
            )
        manifest = Manifest(**content)
        for split in ("train", "valid"):
            manifest.names(split).key(0)
    except NotFoundError:
        return None
    except (ValueError, KeyError, TypeError) as error:
        raise DatasetError(
            f"{storage.uri(KEY)} is damaged: {type(error).__name__}: {error}",
            "Delete that one file. raydlio then lists the dataset instead.",
        ) from None
    return manifest
