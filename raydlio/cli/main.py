"""The `raydlio` command: parse, run one verb, and turn its outcome into output and a status."""

from __future__ import annotations

import contextlib
import gc
import os
import signal
import sys
from collections.abc import Iterator, Sequence

from raydlio.cli import jobs
from raydlio.cli.parser import build_parser
from raydlio.config import origin
from raydlio.config.parser import verb_first
from raydlio.errors import Interrupted, RaydlioError
from raydlio.launch.cluster import monitor
from raydlio.launch.jobs.needed import JobNeeded
from raydlio.output import printing
from raydlio.output.printing import print_ending


def main(argv: Sequence[str] | None = None) -> int:
    status = _run(argv)
    if argv is None and monitor.is_stuck():  # Ray's native code would hang or abort at exit.
        os._exit(status)
    return status


def _run(argv: Sequence[str] | None) -> int:
    words = list(sys.argv[1:] if argv is None else argv)
    as_json = "--json" in words[: words.index("--") if "--" in words else None]
    printing.escape_unencodable()
    try:
        with contextlib.ExitStack() as until_exit:
            until_exit.callback(printing.flush)  # Also after --help, which exits by itself.
            with _without_collection() if argv is None else contextlib.nullcontext():
                parser = build_parser(next(iter(verb_first(words)), ""))
            arguments = parser.parse_words(words)
            if not hasattr(arguments, "handler"):
                parser.print_help(sys.stderr)
                return 2
            # The word may belong to a command to execute. Other tools' flags are parsed later.
            as_json = getattr(arguments, "json", as_json)
            if as_json and argv is None:
                printing.reserve_stdout()
            arguments.owns_process = argv is None
            with origin.noting() as used:
                try:
                    return int(arguments.handler(arguments) or 0)
                except JobNeeded as raised:
                    needed = raised
            return jobs.submit(_in_job, words, needed, used, as_json)
    except (RaydlioError, Interrupted) as error:
        print_ending(error, as_json)
        return error.exit_status
    except KeyboardInterrupt:
        print_ending(Interrupted(), as_json)
        return Interrupted.exit_status
    except BrokenPipeError:  # As in `raydlio presets | head`.
        return 128 + signal.SIGPIPE


def _in_job(words: Sequence[str]) -> int:
    arguments = build_parser(verb_first(words)[0]).parse_words(words)
    arguments.owns_process = False
    return int(arguments.handler(arguments) or 0)


@contextlib.contextmanager
def _without_collection() -> Iterator[None]:
    """For imports. What they create stays, so searching it for garbage only slows the start."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
