"""What a result of an earlier release lacks, filled in from what it has."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

_FLATTERING = (
    *("page_cache", "null_storage", "metadata_warmed", "unsynced"),
    *("oversleep", "fsync_ignored", "no_reads"),
)
"""The codes that flattered the storage in the releases whose warnings did not say so."""


def migrated(document: dict[str, Any]) -> dict[str, Any]:
    """Changes `document`. Whatever is damaged is left for the validation to name."""
    for record in (
        document,
        *_objects([document.get("summary")]),
        *_objects(document.get("parts")),
    ):
        for warning in _objects(record.get("warnings")):
            warning.setdefault("flatters", warning.get("code") in _FLATTERING)
        if record.get("limited_by") not in ("storage", None):
            for score in _objects(record.get("scores")):
                score.setdefault("bound", "at least")
    return document


def _objects(value: object) -> Iterator[dict[str, Any]]:
    return (each for each in (value if isinstance(value, list) else ()) if isinstance(each, dict))
