"""A run's own folder of results. Two runs never share one."""

from __future__ import annotations

import contextlib
import dataclasses
import itertools
import json
import os
import re
from datetime import datetime
from typing import Any

from raydlio.config.locations import normalize_location
from raydlio.errors import UsageError
from raydlio.report.result import BaseResult, to_plain
from raydlio.storage.base import Chunk
from raydlio.storage.registry import open_storage

RESULT_FILE = "result.json"


class ResultsFolder:
    """Claimed before the run, so that a folder that cannot be written costs no run."""

    def __init__(self, results_dir: str | os.PathLike[str], name: str) -> None:
        parent = normalize_location(results_dir)
        if not os.path.isabs(parent):
            raise UsageError(f"--results-dir is {parent}", "Give a folder on this machine.")
        stem = f"{re.sub(r'[^A-Za-z0-9-]+', '_', name)[:60]}_{datetime.now():%Y%m%d_%H%M%S}"
        stem = stem.lstrip("_-")
        try:
            os.makedirs(parent, exist_ok=True)
            for attempt in itertools.count(1):
                self.path = os.path.join(parent, stem if attempt == 1 else f"{stem}_{attempt}")
                with contextlib.suppress(FileExistsError):
                    os.mkdir(self.path)
                    break
        except OSError as error:
            raise UsageError(
                f"cannot write results in {parent}: {error.strerror}",
                "Name a folder that you can write with --results-dir.",
            ) from None

    def write(self, name: str, content: Chunk) -> None:
        open_storage(self.path).write(name, [content])

    def save(self, result: BaseResult) -> None:
        """Each table goes to a Parquet file of its name. `result.json` comes last."""
        import pyarrow as pa
        import pyarrow.parquet as pq

        for field in dataclasses.fields(result):
            if isinstance(table := getattr(result, field.name), pa.Table):
                sink = pa.BufferOutputStream()
                pq.write_table(table, sink, compression="zstd")
                self.write(f"{field.name}.parquet", memoryview(sink.getvalue()))
        self.write(RESULT_FILE, to_json(result).encode())

    def discard(self) -> None:
        """For a run that was refused, and so has written nothing."""
        with contextlib.suppress(OSError):
            os.rmdir(self.path)


def to_json(value: Any) -> str:
    return json.dumps(to_plain(value), indent=2, allow_nan=False) + "\n"
