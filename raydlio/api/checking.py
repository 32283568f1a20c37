"""Checks a script's call of a verb, as the parser checks a command line."""

from __future__ import annotations

import difflib
import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any

from raydlio.api.submitting import call_anywhere
from raydlio.errors import UsageError
from raydlio.launch.keywords import LaunchKeywords

_plug_ins: dict[str, tuple[object, Callable[..., Any]]] = {}
"""Each one's kind and function. pickle needs the same function each time."""


@functools.cache
def checked(verb: Callable[..., Any]) -> Callable[..., Any]:
    """The verb, with a wrong call refused in its own name and before it starts anything."""
    has_settings = "__signature__" in vars(verb)  # They do that.

    @functools.wraps(verb)
    def call(*arguments: Any, **keywords: Any) -> Any:
        if not has_settings:
            _check(verb, arguments, keywords)
        return call_anywhere(call, verb, arguments, keywords)

    # Where pickle finds this very function, as for a process pool or a Ray job.
    call.__module__, call.__qualname__ = "raydlio", verb.__name__
    return call


def verb_of_plug_in(name: str) -> Callable[..., Any] | None:
    from raydlio.runner.benchmark import find_benchmark

    kind = find_benchmark(name)
    if not kind or kind.command != name.replace("_", "-"):
        return None
    known = _plug_ins.get(name)
    if not known or known[0] is not kind:
        known = _plug_ins[name] = kind, checked(kind.function())
    return known[1]


def require_function(verb: object, caller: str) -> None:
    if not callable(verb):
        raise UsageError(f"{caller}() needs a function", "Give one such as raydlio.kvcache.")


def _check(verb: Callable[..., Any], arguments: Collection[Any], keywords: Collection[str]) -> None:
    name, signature = verb.__name__, inspect.signature(verb)
    hint, known = f"See help(raydlio.{name}).", _keywords_of(verb)
    for keyword in () if known is None else sorted(set(keywords) - known):
        if near := difflib.get_close_matches(keyword, known or (), 1):
            hint = f"Did you mean {near[0]}?"
        raise UsageError(f"{name}() has no setting {keyword}", hint)
    try:
        signature.bind(*arguments, **dict.fromkeys(keywords))
    except TypeError as error:
        raise UsageError(f"{name}(): {error}", hint) from None


@functools.cache
def _keywords_of(verb: Callable[..., Any]) -> set[str] | None:
    """None if it takes any, for a kind's settings to check."""
    known = set()
    for parameter in inspect.signature(verb).parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            known.add(parameter.name)
        elif parameter.annotation == "Unpack[LaunchKeywords]":
            known |= LaunchKeywords.__optional_keys__
        else:
            return None
    return known
