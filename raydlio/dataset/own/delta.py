"""The live files of a Delta table: its last checkpoint, and the commits after that.

The log is read through raydlio's own storage, so that it needs no credentials of its own.
"""

from __future__ import annotations

import io
import json
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any
from urllib.parse import unquote

from raydlio.dataset.own.catalog import Entry
from raydlio.errors import DatasetError
from raydlio.storage.base import RESTORE, Storage

_COMMIT = re.compile(r"(\d{20})\.json")
_CHECKPOINT = re.compile(
    r"(\d{20})\.checkpoint(?:\.\d{10}\.(\d{10})|(\.[\w-]+))?\.(?:parquet|json)"
)
_COLUMNS = ("add.path", "add.size", "add.stats", "add.deletionVector", "sidecar.path")


def live_files(storage: Storage, log: str, names: Iterable[str]) -> dict[str, Entry]:
    """By their paths below the table. `names` are those of the files in its folder `log`."""
    live: dict[str, Entry] = {}
    for name in _replayed(storage.uri(log), names):
        actions = list(_actions(storage, log, name))
        # A commit that deletes rows removes a file and adds it again, in either order.
        for action in filter(None, (each.get("remove") for each in actions)):
            live.pop(unquote(action["path"]), None)
        for action in filter(None, (each.get("add") for each in actions)):
            rows = json.loads(action.get("stats") or "{}").get("numRecords")
            deleted = (action.get("deletionVector") or {}).get("cardinality") or 0
            live[unquote(action["path"])] = Entry(rows and rows - deleted, action["size"])
    if elsewhere := next((path for path in live if re.match(r"\w+:/|/", path)), None):
        raise DatasetError(
            f"{storage.uri(log)} names files outside the table, such as {elsewhere}",
            "Point at the table that it was cloned from, or read it with --loader.",
        )
    return live


def _replayed(place: str, names: Iterable[str]) -> list[str]:
    commits: dict[int, str] = {}
    checkpoints: dict[tuple[int, int, str], list[str]] = defaultdict(list)
    for name in names:
        if match := _COMMIT.fullmatch(name):
            commits[int(match[1])] = name
        elif match := _CHECKPOINT.fullmatch(name):
            checkpoints[int(match[1]), int(match[2] or 1), match[3] or ""].append(name)
    whole = ((version, names) for (version, n, _), names in checkpoints.items() if len(names) == n)
    last, parts = max(whole, default=(-1, []))
    later = range(last + 1, max(commits, default=0) + 1)
    if (
        missing := next((version for version in later if version not in commits), None)
    ) is not None:
        raise DatasetError(f"{place} lacks the commit {missing:020}.json", RESTORE)
    return [*parts, *(commits[version] for version in later)]


def _actions(storage: Storage, log: str, name: str) -> Iterator[dict[str, Any]]:
    content = storage.read_bytes(f"{log}/{name}")
    if name.endswith(".json"):
        actions = [json.loads(line) for line in content.splitlines() if line.strip()]
    else:
        import pyarrow.parquet as pq

        actions = pq.ParquetFile(io.BytesIO(content)).read(list(_COLUMNS)).to_pylist()
    for action in actions:
        if sidecar := action.get("sidecar"):
            yield from _actions(storage, log, f"_sidecars/{sidecar['path'].rpartition('/')[2]}")
        yield action
