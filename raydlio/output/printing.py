"""The command's standard output and error, whether each is a terminal, a pipe or a file.

With `--json`, standard output holds one JSON document and all else goes to standard error.
"""

from __future__ import annotations

import contextlib
import io
import os
import sys
from collections.abc import Callable
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from raydlio.config.origin import is_news
from raydlio.errors import Interrupted, RaydlioError
from raydlio.output.text import printable, wrapped

if TYPE_CHECKING:
    from raydlio.results.base import Outcome

Value = TypeVar("Value", bound="Outcome")

BELOW_THE_BAR = 3
"""The exit status of a job that finished, but missed its target."""

_reserved: list[TextIO] = []
_diverted: list[Callable[[Any, str], None]] = []


def _print_document(value: Any) -> None:
    from raydlio.results.folder import to_json

    write(to_json(value), stdout())


def show(value: Any, text: str, as_json: bool) -> None:
    if _diverted:
        return _diverted[0](value, text)
    _print(text, sys.stderr if as_json else sys.stdout)
    if as_json:
        _print_document(value)
    return None


def divert(keep: Callable[[Any, str], None]) -> None:
    """In a Ray job, whose answers are shown on the machine that follows it."""
    _diverted[:] = [keep]


def note(text: str) -> None:
    if is_news(text):
        _print(f"note: {text}", sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    """Wraps lines only on a terminal, so that a log can be searched."""
    text = printable(text)
    text = wrapped(text, get_terminal_size().columns) if stream.isatty() else text
    write(f"{text}\n", stream)


def while_failing() -> contextlib.AbstractContextManager[None]:
    """Ignores a failed write, so that it does not hide the error that is being reported."""
    return contextlib.suppress(BrokenPipeError, RaydlioError)


def show_result(job: Callable[[], Value], as_json: bool) -> Value:
    """Also shows what a job that failed or was interrupted had recorded."""
    from raydlio.output.terminal import summary

    try:
        result = job()
    except (Exception, Interrupted) as ending:
        if (partial := getattr(ending, "result", None)) is not None:
            with while_failing():
                show(partial, summary(partial), as_json)
        raise
    show(result, summary(result), as_json)
    return result


def print_ending(ending: RaydlioError | Interrupted, as_json: bool) -> None:
    if isinstance(ending, Interrupted):
        status, message, hint = "interrupted", str(ending) or "interrupted", ""
        _print(message, sys.stderr)
    else:
        status, message, hint = "failed", ending.message, ending.hint
        _print(f"error: {ending}", sys.stderr)
        saved = getattr(getattr(ending, "result", None), "error", None)
        if saved and saved.stacks:
            _print("The result's JSON has the whole stacks, as error.stacks.", sys.stderr)
        elif ending.stacks:  # No result keeps them.
            _print(ending.stacks, sys.stderr)
    if as_json and getattr(ending, "result", None) is None:
        with while_failing():
            _print_document({"status": status, "error": {"message": message, "hint": hint}})


def escape_unencodable() -> None:
    """Call it before `reserve_stdout`, after which standard output may not be seekable."""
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
