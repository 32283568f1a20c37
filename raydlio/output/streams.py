"""The command's standard output and error, whether each is a terminal, a pipe or a file."""

from __future__ import annotations

import io
import os
import sys
from typing import TextIO

from raydlio.errors import RaydlioError

_reserved: list[TextIO] = []


def prepare() -> None:
    """Comes before `reserve_stdout`, after which a stream that was a file may be none."""
    if isinstance(sys.stdout, io.TextIOWrapper):  # A name may not fit the locale's encoding.
        sys.stdout.reconfigure(errors="backslashreplace")


def reserve_stdout() -> None:
    """From now on, whatever Ray or a native library prints goes to standard error."""
    _reserved.append(os.fdopen(os.dup(1), "w"))
    os.dup2(2, 1)


def stdout() -> TextIO:
    """The standard output that the user gave."""
    return _reserved[0] if _reserved else sys.stdout


def write(text: str, stream: TextIO) -> None:
    """Only standard output raises: a lost log must not cost the command its answer."""
    try:
        stream.write(text)
        stream.flush()
    except OSError as error:
        # What the stream still holds would fail again as Python exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), stream.fileno())
        if stream is not stdout():
            return
        if isinstance(error, BrokenPipeError):
            raise
        raise RaydlioError(
            f"cannot write to standard output: {error.strerror}",
            "Send it elsewhere. A run's result is also in its results folder.",
        ) from None


def flush() -> None:
    write("", sys.stderr)
    write("", sys.stdout)
