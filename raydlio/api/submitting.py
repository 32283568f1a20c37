"""A script's call of a verb, made here or, with a dashboard's address, in a Ray job."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from raydlio.config import origin
from raydlio.launch.jobs.needed import JobNeeded

_STAY_HERE = ("cancel", "stdout", "stderr")


def call_anywhere(
    public: Callable[..., Any],
    verb: Callable[..., Any],
    arguments: Sequence[Any],
    keywords: Mapping[str, Any],
) -> Any:
    """`public` is what the job calls: the function of `raydlio` that stands for the verb."""
    with origin.noting() as used:
        try:
            return verb(*arguments, **keywords)
        except JobNeeded as raised:
            needed = raised

    from raydlio.launch.jobs.order import Call
    from raydlio.runner.remote import Submitted, run_as_job

    sent = {name: value for name, value in keywords.items() if name not in _STAY_HERE}
    if "progress" in sent:
        sent["progress"] = True
    if sent.get("stdin") is not None and not isinstance(sent["stdin"], bytes):
        sent["stdin"] = used.stdin = sent["stdin"].read()
    name = public.__name__.replace("_", "-")
    ended = run_as_job(Call(public, arguments, sent), name, needed, used, keywords)
    if isinstance(ended, Submitted):
        return ended
    if ended.error:
        raise ended.error
    return ended.value
