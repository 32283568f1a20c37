"""Public request traces: the JSON lines of Mooncake and Qwen-Bailian, and the CSV files of Azure
and BurstGPT."""

from __future__ import annotations

import csv
import json
import math
import re
from array import array
from collections.abc import Iterator
from datetime import UTC, datetime
from itertools import chain, dropwhile
from typing import NamedTuple

from raydlio.config.locations import PathLike
from raydlio.config.textfile import read_lines
from raydlio.errors import ConfigError, SettingError
from raydlio.kinds.kvcache.assumed_reuse import DEFAULT_SHARE, with_reuse
from raydlio.kinds.kvcache.requests import Request, Schedule, extend, schedule_of

BLOCK_TOKENS = 512
"""Mooncake gives one hash id to each block of this many tokens."""
_QWEN_BLOCK_TOKENS = 16
_MAX_TOKENS = 10_000_000
_FORMATS = (
    "A trace is the JSON lines of Mooncake or Qwen-Bailian (timestamp, input_length, hash_ids), "
    "Azure's CSV (TIMESTAMP, ContextTokens) or BurstGPT's (Timestamp, Request tokens)."
)


class _Row(NamedTuple):
    at_s: float
    tokens: int
    blocks: list[int]
    block_tokens: int = 0
    """0 in a trace that does not say which prompts repeat."""


def read_trace(
    path: PathLike,
    speedup: float,
    duration_s: float | None,
    chunk_tokens: int,
    reuse: float | None = None,
    seed: int = 0,
) -> Schedule:
    """The requests that arrive within the duration, after the speed-up. The first is at 0."""
    seen: set[int] = set()
    blocks, block_tokens, goes_on = 0, 0, False

    def requests() -> Iterator[Request]:
        nonlocal blocks, block_tokens, goes_on
        origin_s = None
        for row in _rows(path):
            origin_s = row.at_s if origin_s is None else origin_s
            at_s, block_tokens = (row.at_s - origin_s) / speedup, row.block_tokens
            if duration_s is not None and at_s >= duration_s:
                goes_on = True
                return
            if block_tokens == BLOCK_TOKENS:  # Only there does an id stand for the whole prefix.
                seen.update(row.blocks)
                blocks += len(row.blocks)
            yield Request(at_s, row.tokens, _chunks(row, chunk_tokens))

    schedule = schedule_of(requests())
    if not schedule.requests:
        raise ConfigError(f"{path} has no requests", _FORMATS)
    if (early_s := schedule.requests[0].at_s) < 0:  # Rows need not be in order.
        schedule.requests = [r._replace(at_s=r.at_s - early_s) for r in schedule.requests]
    if not block_tokens:
        reuse = DEFAULT_SHARE if reuse is None else reuse
        schedule = schedule_of(with_reuse(schedule.requests, reuse, seed, chunk_tokens, speedup))
    elif reuse is not None:
        raise SettingError("reuse", f"{path} says which prompts repeat", "Leave out --reuse.")
    schedule.reuse, schedule.repeated_blocks = reuse, blocks - len(seen) if blocks else None
    schedule.duration_s = max(schedule.requests[-1].at_s, goes_on * (duration_s or 0.0))
    return schedule


def _chunks(row: _Row, chunk_tokens: int) -> array[int]:
    chunks = array("Q")
    if size := row.block_tokens:
        for end in range(chunk_tokens, row.tokens + 1, chunk_tokens):
            extend(chunks, row.blocks[(end - chunk_tokens) // size : -(-end // size)], 1)
    return chunks


def _rows(path: PathLike) -> Iterator[_Row]:
    number = 0

    def filled() -> Iterator[str]:
        nonlocal number
        for number, line in enumerate(read_lines(path, "trace"), 1):  # noqa: B007
            if line.strip(" \t\n,;"):
                yield line.strip(" \n")

    lines = dropwhile(lambda line: line.startswith(("#", "//")), filled())
    try:
        if first := next(lines, None):
            if first.lstrip().startswith("["):
                raise ValueError("a JSON array, not one request on each line")
            if first.startswith("```"):
                raise ValueError("a Markdown fence")
            is_json = first.lstrip().startswith("{")
            yield from _json_lines(chain([first], lines)) if is_json else _table(first, lines)
    except (ValueError, csv.Error, RecursionError, OverflowError) as error:
        raise ConfigError(f"{path}, line {number}: {error}", _FORMATS) from None


def _json_lines(lines: Iterator[str]) -> Iterator[_Row]:
    """Mooncake's have an id for each 512 tokens and times in ms; Qwen-Bailian's, for each 16 and
    in seconds. Their keys are the same, so the first prompt of over 16 tokens tells them apart."""
    size, held = 0, []
    for line in lines:
        held.append(row := _json_row(line))
        if not size and row.tokens > _QWEN_BLOCK_TOKENS:
            is_qwen = len(row.blocks) == -(-row.tokens // _QWEN_BLOCK_TOKENS)
            size = _QWEN_BLOCK_TOKENS if is_qwen else BLOCK_TOKENS
        if len(row.blocks) != (due := -(-row.tokens // (size or BLOCK_TOKENS))):
            raise ValueError(
                f"{row.tokens:,} tokens need {due:,} hash_ids, not {len(row.blocks):,}"
            )
        if size:
            yield from (_in_units(each, size) for each in held)
            held.clear()
    yield from (_in_units(each, BLOCK_TOKENS) for each in held)


def _in_units(row: _Row, block_tokens: int) -> _Row:
    at_s = row.at_s / 1000 if block_tokens == BLOCK_TOKENS else row.at_s
    return row._replace(at_s=at_s, block_tokens=block_tokens)


def _json_row(line: str) -> _Row:
    try:
        parsed = json.loads(line)
    except json.JSONDecodeError as error:
        raise ValueError(f"not JSON at column {error.colno}: {error.msg}") from None
    row = {_plain(key): value for key, value in parsed.items()} if isinstance(parsed, dict) else {}
    for name in ("timestamp", "input_length", "hash_ids"):
        if _plain(name) not in row:
            raise ValueError(f"{name} is missing")
    tokens, blocks = _tokens(row["inputlength"], "input_length"), row["hashids"]
    if not isinstance(blocks, list) or any(type(block) is not int for block in blocks):
        raise ValueError("hash_ids is not a list of whole numbers")
    return _Row(_number(row["timestamp"], "timestamp"), tokens, blocks)


def _table(header: str, lines: Iterator[str]) -> Iterator[_Row]:
    if header.lower().startswith("sep="):  # Excel's note of the delimiter.
        header = next(lines, "")
    rows = csv.reader(
        chain([header], lines), delimiter=max(",;\t", key=header.count), skipinitialspace=True
    )
    names = [_plain(name) for name in next(rows)]
    size = next((name for name in ("contexttokens", "requesttokens") if name in names), None)
    if not size or "timestamp" not in names:
        raise ValueError("no header with a column of times and one of input tokens")
    for name in (size, "timestamp"):
        if names.count(name) > 1:
            raise ValueError(f"two columns are named {name}")
    needed = max(place for place, name in enumerate(names) if name) + 1
    for cells in rows:
        if [_plain(cell) for cell in cells[:2]] == names[:2]:  # Files that were joined.
            continue
        if len(cells) < needed or any(cell.strip() for cell in cells[len(names) :]):
            raise ValueError(f"{len(cells)} columns, where the header has {needed}")
        row = dict(zip(names, cells, strict=False))
        at_s = _moment(row["timestamp"].strip())
        tokens = _tokens(row[size], "the number of input tokens")
        # BurstGPT marks a failed request with an empty response.
        if tokens and _tokens(row.get("responsetokens", 1), "Response tokens"):
            yield _Row(at_s, tokens, [])


def _plain(name: str) -> str:
    return re.sub(r"[\s_]", "", name).lower()


def _number(value: object, name: str) -> float:
    try:
        number = float(str(value))
    except ValueError:
        number = math.nan
    if not 0 <= number < math.inf:
        raise ValueError(f"{name} is {str(value)[:40]!r}, not a number of 0 or more")
    return number


def _tokens(value: object, name: str) -> int:
    if not (number := _number(value, name)).is_integer() or number > _MAX_TOKENS:
        raise ValueError(f"{name} is {number:g}, not a whole number up to {_MAX_TOKENS:,}")
    return int(number)


def _moment(text: str) -> float:
    if ":" not in text:
        return _number(text, "the timestamp")
    try:
        moment = datetime.fromisoformat(text.upper())
    except ValueError:
        raise ValueError(f"the timestamp is {text[:40]!r}, not as 2023-11-16 18:15:46.68") from None
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
