"""A `.json` file may hold JSON lines, as Spark and `datasets` write them, or one document."""

from __future__ import annotations

import codecs
import contextlib
import json
from typing import Literal

from raydlio.dataset.own.catalog import Catalog, Group
from raydlio.dataset.own.naming import pattern_of
from raydlio.errors import NotFoundError
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane
from raydlio.units import MIB

Content = Literal["lines", "at most one line", "document"]


def find_json_lines(catalog: Catalog) -> None:
    """Gives those that hold lines the format jsonl, by a look at a small sample."""
    for group in [
        g for g in catalog.groups if g.ending == "json" and not (g.describes or g.format)
    ]:
        contents = _contents(catalog, group)
        series = {pattern_of(key) for key, content in contents.items() if content == "lines"}
        if not series:
            continue
        others = {
            key
            for key, content in contents.items()
            if content == "document" or pattern_of(key) not in series
        }
        lines = [key for key in group.keys.to_pylist() if key not in others]
        catalog.groups.remove(group)
        catalog.groups += group.of(lines, format="jsonl") + group.of(sorted(others))


def _contents(catalog: Catalog, group: Group) -> dict[str, Content]:
    contents: dict[str, Content] = {}

    def look(key: str, lane: Lane) -> None:
        with contextlib.suppress(NotFoundError), catalog.storage.open(key, lane) as source:
            head = bytes(source.read(0, min(source.size, MIB))) if source.size else b""
            contents[key] = _content(head)
            source.release()

    for_each(group.sample(), look, catalog.activity)
    return contents


def _content(head: bytes) -> Content:
    first, _, rest = head.removeprefix(codecs.BOM_UTF8).lstrip().partition(b"\n")
    if not rest.strip():
        return "at most one line"
    with contextlib.suppress(ValueError, RecursionError):
        if isinstance(json.loads(first, parse_int=str), dict):
            return "lines"
    return "document"
