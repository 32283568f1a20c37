"""With `--json`, standard output holds one JSON document and all else goes to standard error."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Callable
from shutil import get_terminal_size
from typing import TYPE_CHECKING, Any, TextIO, TypeVar

from raydlio.errors import Interrupted, RaydlioError, RunError
from raydlio.output import streams
from raydlio.output.text import printable, wrapped

if TYPE_CHECKING:
    from raydlio.results.base import Outcome

Value = TypeVar("Value", bound="Outcome")

BELOW_THE_BAR = 3
"""The exit status of a job that finished, but fell short."""


def _print_document(value: Any) -> None:
    from raydlio.results.folder import to_json

    streams.write(to_json(value), streams.stdout())


def show(value: Any, text: str, as_json: bool) -> None:
    _print(text, sys.stderr if as_json else sys.stdout)
    if as_json:
        _print_document(value)


def note(text: str) -> None:
    _print(f"note: {text}", sys.stderr)


def _print(text: str, stream: TextIO) -> None:
    """Lines in a log stay whole, to be searched."""
    text = printable(text)
    text = wrapped(text, get_terminal_size().columns) if stream.isatty() else text
    streams.write(f"{text}\n", stream)


def while_failing() -> contextlib.AbstractContextManager[None]:
    """For output on the way to an error, which matters more than a failed standard output."""
    return contextlib.suppress(BrokenPipeError, RaydlioError)


def show_result(job: Callable[[], Value], as_json: bool) -> Value:
    """Also shows what a job that failed or was interrupted had recorded."""
    from raydlio.output.terminal import summary

    try:
        result = job()
    except (RunError, Interrupted) as ending:
        if ending.result is not None:
            with while_failing():
                show(ending.result, summary(ending.result), as_json)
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
    if as_json and getattr(ending, "result", None) is None:
        with while_failing():
            _print_document({"status": status, "error": {"message": message, "hint": hint}})
