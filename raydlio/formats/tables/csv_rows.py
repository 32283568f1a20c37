"""Counts the rows of CSV text with NumPy. A parser would hold the GIL, and delay the step loop."""

from __future__ import annotations

import re

import numpy as np
from numpy.typing import NDArray

LF, _CR, COMMA, _QUOTE, _PLAIN = b'\n\r,"x'
_BEFORE_A_QUOTE = b'\n,;\t|"'
_HEADER_BYTES = 4096
_NOT_A_NUMBER = re.compile(rb"[^-+\d.eE\s,;|]|(?<![\d.])[eE]")

Text = NDArray[np.uint8]


class Rows:
    """A line break inside quotes ends no row, and a blank line is none."""

    def __init__(self, may_have_header: bool) -> None:
        self.ended = 0
        """Rows so far, with the header."""
        self.first_commas = 0
        self.open_bytes = self.open_commas = 0
        """Of the row that has not ended yet."""
        self.is_quoted = False
        self._last_byte = LF
        self._start = b"" if may_have_header else None

    @property
    def count(self) -> int:
        """Without a header: a first row that holds anything but numbers."""
        first_row = (self._start or b"").lstrip().partition(b"\n")[0]
        return max(0, self.ended - bool(_NOT_A_NUMBER.search(first_row)))

    def scan(self, chunk: memoryview) -> None:
        if self._start is not None and len(self._start) < _HEADER_BYTES:
            self._start += chunk[:_HEADER_BYTES]
        text = np.frombuffer(chunk, np.uint8)
        was_quoted, quotes = self.is_quoted, self._quotes(text)

        def unquoted(byte: int, start: int = 0, stop: int | None = None) -> NDArray[np.intp]:
            found = np.flatnonzero(text[start:stop] == byte) + start
            return found.compress(quotes.searchsorted(found) % 2 == was_quoted)

        rest, ends = 0, unquoted(LF)
        if len(ends):
            lengths = np.diff(ends, prepend=-1) - 1
            lengths -= (lengths > 0) & (text[ends - 1] == _CR)
            lengths[0] += self.open_bytes
            filled = np.flatnonzero(lengths)
            if len(filled) and not self.ended:
                self.first_commas = self.open_commas + len(unquoted(COMMA, 0, ends[filled[0]]))
            self.ended += len(filled)
            self.open_bytes = self.open_commas = 0
            rest = int(ends[-1]) + 1
        if rest < len(text):
            self.open_bytes += len(text) - rest - int(text[-1] == _CR)
            self.open_commas += len(unquoted(COMMA, rest))

    def _quotes(self, text: Text) -> NDArray[np.intp]:
        """Those that open or close a field. One inside a bare field, as in 5" disk, is text."""
        quotes = np.flatnonzero(text == _QUOTE)
        before = np.where(quotes, text[quotes - 1], self._last_byte)
        if not np.isin(before[int(self.is_quoted) :: 2], list(_BEFORE_A_QUOTE)).all():
            kept: list[int] = []
            for at, byte in zip(quotes.tolist(), before.tolist(), strict=True):
                follows_text = byte == _QUOTE and at > 0 and kept[-1:] != [at - 1]
                is_inside = (len(kept) + self.is_quoted) % 2
                if is_inside or (byte in _BEFORE_A_QUOTE and not follows_text):
                    kept.append(at)
            quotes = np.array(kept, np.intp)
        self.is_quoted ^= bool(len(quotes) % 2)
        is_text = text[-1] == _QUOTE and len(text) - 1 not in quotes[-1:]
        self._last_byte = _PLAIN if is_text else int(text[-1])
        return quotes
