"""A command as a Ray job, and `fetch`."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING

from raydlio.cli.command import Task, add_settings, command
from raydlio.config.flags import given_flags
from raydlio.config.parser import Handler, Parser, verb_first
from raydlio.output.printing import note, show

if TYPE_CHECKING:
    from raydlio.config.origin import Used
    from raydlio.launch.jobs.needed import JobNeeded
    from raydlio.launch.jobs.parcel import Ended


def submit(
    run: Callable[[Sequence[str]], int],
    words: Sequence[str],
    needed: JobNeeded,
    used: Used,
    as_json: bool,
) -> int:
    """`run(words)` in a Ray job. Returns its exit status."""
    from raydlio.launch.jobs.order import Call
    from raydlio.runner.remote import Submitted, run_as_job

    ended = run_as_job(Call(run, (words,), is_command=True), verb_first(words)[0], needed, used)
    if not isinstance(ended, Submitted):
        return _conclude(ended, as_json)
    text = f"Submitted the Ray job {ended.job}. To follow it and get its results:"
    show(ended, f"{text}\n{ended.fetch_command}", as_json)
    return 0


@command("fetch", "follow a Ray job, and bring its results here", Task.HOSTS)
def _fetch(parser: Parser) -> Handler:
    from raydlio.commands.fetch import FetchSettings, fetched

    add_settings(parser, FetchSettings)

    def follow(arguments: Namespace) -> int:
        ended = fetched(FetchSettings.among(given_flags(arguments, FetchSettings)))
        if not ended.shown and not ended.error:
            status = "failed" if ended.value else "completed"
            text = f"the job {arguments.job} has {status}"
            document = {"status": status, "job": arguments.job}
            show(document, text, True) if arguments.json else note(text)
        return _conclude(ended, arguments.json)

    return follow


def _conclude(ended: Ended, as_json: bool) -> int:
    """With `--json`, the last answer is the one document."""
    for number, (value, text) in enumerate(ended.shown, 1):
        if as_json and number < len(ended.shown):
            note(text)
        else:
            show(value, text, as_json)
    if ended.error:
        if ended.shown:  # Its document has been printed.
            vars(ended.error)["result"] = ended.shown[-1][0]
        raise ended.error
    return int(ended.value or 0) if ended.is_command else 0
