"""The small file that appears in a checkpoint's folder once every rank has saved its part."""

from __future__ import annotations

import json
from dataclasses import asdict, dataclass
from typing import Any

from raydlio.kinds.checkpoint.plan import Layout
from raydlio.storage.base import Storage
from raydlio.storage.documents import load_document

NAME = "raydlio-checkpoint.json"
FORMAT_VERSION = 1


@dataclass(frozen=True, kw_only=True)
class Marker:
    format_version: int = FORMAT_VERSION
    written_by: str
    hosts: list[str]
    run_started_at: str
    seed: str
    """Random for each run. With a file's key, it decides the file's bytes."""
    files: int
    bytes: int
    fsync: bool
    layout: dict[str, Any]

    def differences(self, layout: Layout) -> list[str]:
        return [
            f"{key} is {self.layout.get(key)} there and {wanted} here"
            for key, wanted in describe(layout).items()
            if self.layout.get(key) != wanted
        ]

    def save(self, storage: Storage, checkpoint: str) -> None:
        storage.write(f"{checkpoint}/{NAME}", [self.text().encode()], sync=self.fsync)

    def text(self) -> str:
        return json.dumps(asdict(self), indent=2) + "\n"


def describe(layout: Layout) -> dict[str, Any]:
    """The settings that decide the files' names and sizes, as JSON gives them back."""
    model = json.loads(json.dumps(asdict(layout.model)))
    model["parallelism"]["data"] = layout.data
    del model["name"]
    for section in ("parallelism", "transformer"):
        model |= {f"{section}.{key}": value for key, value in model.pop(section).items()}
    keys = {f"model.{key}": value for key, value in model.items()}
    return {"ranks": layout.ranks, "checkpoint.scale": layout.scale, **keys}


def load_marker(storage: Storage, checkpoint: str) -> Marker | None:
    hint = "Delete that one file, and save the checkpoint again."
    return load_document(storage, f"{checkpoint}/{NAME}", FORMAT_VERSION, parse_marker, hint)


def parse_marker(content: dict[str, Any]) -> Marker:
    content["layout"] = dict(content["layout"])
    return Marker(**content)
