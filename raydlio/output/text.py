"""Plain text for a terminal or a log."""

from __future__ import annotations

import io
import re
import textwrap
from collections.abc import Iterable, Sequence
from typing import IO, Any

from raydlio.config.host_plan import HostPlan

_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\ud800-\udfff]")
_MAX_HOSTS = 8


def printable(text: str) -> str:
    """A name from a user's file must not be able to steer the terminal."""
    return _CONTROL.sub(lambda match: ascii(match[0])[1:-1], text)


def table(rows: Sequence[Sequence[str]], indent: str = "") -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    lines = ("  ".join(map(str.ljust, row, widths)).rstrip() for row in rows)
    return "\n".join(indent + line for line in lines)


def wrapped(text: str, width: int) -> str:
    """Breaks lines between words. The rest of a table's last cell stays in its column."""

    def fold(line: str) -> str:
        cells = re.match(r".*  (?=\S)", line)
        indent = cells.end() if cells and cells.end() <= width * 2 // 3 else 4
        return textwrap.fill(
            line,
            width,
            subsequent_indent=" " * indent,
            break_long_words=False,
            break_on_hyphens=False,
        )

    return "\n".join(line if len(line) <= width else fold(line) for line in text.split("\n"))


def plan_text(title: str, hosts: Sequence[HostPlan], rows: Iterable[Sequence[str]]) -> str:
    return f"{title}\n{table([('Hosts', host_list(hosts)), *rows], '  ')}"


def host_list(hosts: Sequence[HostPlan]) -> str:
    shown = ", ".join(f"{host.name}:{host.ranks}" for host in hosts[:_MAX_HOSTS])
    return shown + (f" and {len(hosts) - _MAX_HOSTS:,} more" if len(hosts) > _MAX_HOSTS else "")


def write_bytes(stream: IO[Any], data: bytes) -> None:
    stream.flush()
    target = getattr(stream, "buffer", stream)
    if isinstance(target, io.TextIOBase):  # As in a notebook, which takes only text.
        target.write(data.decode(errors="replace"))
    else:
        left = memoryview(data)
        while left:  # Under `python -u` the stream is raw, and may take only a part.
            left = left[target.write(left) or 0 :]
    target.flush()
