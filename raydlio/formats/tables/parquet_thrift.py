"""Thrift's compact encoding, in which Parquet's page headers and footer are written."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from raydlio.formats.noise import varint

_TRUE, _FALSE, _BYTE, _I32, _I64, _BINARY, _LIST, _STRUCT = 1, 2, 3, 5, 6, 8, 9, 12


class Blank(NamedTuple):
    """A placeholder for an integer that is filled in later, with a tag that identifies it."""

    size_bytes: int
    note: int = 0


class Value(NamedTuple):
    kind: int
    parts: Sequence[bytes | Blank]


class Stencil(NamedTuple):
    """Encoded bytes, with zeros in place of the blanks."""

    content: bytes
    blanks_at: list[int]
    notes: list[int]


def integers(numbers: ArrayLike, size_bytes: int) -> NDArray[np.uint8]:
    """What fills a blank of this size, in a row for each number. Short ones get leading zeros."""
    signed = np.asarray(numbers, np.int64)[:, None]
    digits = (signed << 1 ^ signed >> 63) >> 7 * np.arange(size_bytes) & 0x7F
    digits[:, :-1] |= 0x80
    return digits.astype(np.uint8)


def boolean(value: bool) -> Value:
    return Value(_TRUE if value else _FALSE, ())


def byte(number: int) -> Value:
    return Value(_BYTE, [bytes([number])])


def i32(number: int | Blank) -> Value:
    return Value(_I32, i64(number).parts)


def i64(number: int | Blank) -> Value:
    """The number is not negative."""
    return Value(_I64, [number if isinstance(number, Blank) else varint(2 * number)])


def binary(content: bytes | str) -> Value:
    content = content.encode() if isinstance(content, str) else content
    return Value(_BINARY, [varint(len(content)) + content])


def list_of(*items: Value, length: int | None = None) -> Value:
    """With a `length` and no items, the head of a list of structs that are written after it."""
    length, kind = length or len(items), items[0].kind if items else _STRUCT
    head = bytes([min(length, 15) << 4 | kind]) + (varint(length) if length >= 15 else b"")
    return Value(_LIST, [head, *(part for item in items for part in item.parts)])


def struct(fields: dict[int, Value]) -> Value:
    """A struct of these fields, which are given by id in ascending order."""
    parts: list[bytes | Blank] = []
    last = 0
    for number, value in fields.items():
        parts += [bytes([number - last << 4 | value.kind]), *value.parts]
        last = number
    return Value(_STRUCT, [*parts, b"\0"])


def stencil(value: Value) -> Stencil:
    content, blanks_at, notes = bytearray(), [], []
    for part in value.parts:
        if isinstance(part, Blank):
            blanks_at.append(len(content))
            notes.append(part.note)
        content += bytes(part.size_bytes) if isinstance(part, Blank) else part
    return Stencil(bytes(content), blanks_at, notes)
