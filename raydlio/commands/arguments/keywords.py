"""Checks a script's call of a verb, as the parser checks a command line."""

from __future__ import annotations

import difflib
import functools
import inspect
import typing
from collections.abc import Callable, Collection
from typing import Any

from raydlio.errors import UsageError

_OF_A_WORKLOAD = ("model", "accelerator_type", "config", "params")


@functools.cache
def checked(verb: Callable[..., Any]) -> Callable[..., Any]:
    """The verb, with a wrong call refused in its own name and before it starts anything."""

    @functools.wraps(verb)
    def call(*arguments: Any, **keywords: Any) -> Any:
        _check(verb, arguments, keywords)
        return verb(*arguments, **keywords)

    call.__module__ = "raydlio"  # Where pickle finds this very function, as for a process pool.
    return call


def _check(verb: Callable[..., Any], arguments: Collection[Any], keywords: Collection[str]) -> None:
    name, signature = verb.__name__, inspect.signature(verb)
    hint, known = f"See help(raydlio.{name}).", _keywords_of(verb)
    for keyword in () if known is None else sorted(set(keywords) - known):
        if keyword in _OF_A_WORKLOAD and "workload" in signature.parameters:
            hint = "Pass a workload: raydlio.Workload.preset(MODEL, ACCELERATOR).override(PARAMS)."
        elif near := difflib.get_close_matches(keyword, known or (), 1):
            hint = f"Did you mean {near[0]}?"
        raise UsageError(f"{name}() has no keyword {keyword}", hint)
    try:
        signature.bind(*arguments, **dict.fromkeys(keywords))
    except TypeError as error:
        raise UsageError(f"{name}(): {error}", hint) from None


@functools.cache
def _keywords_of(verb: Callable[..., Any]) -> set[str] | None:
    """None if it takes any, to pass them on."""
    known = set()
    for parameter in inspect.signature(verb).parameters.values():
        if parameter.kind is not parameter.VAR_KEYWORD:
            known.add(parameter.name)
        elif str(parameter.annotation).startswith("Unpack["):
            (options,) = typing.get_args(typing.get_type_hints(verb)[parameter.name])
            known |= options.__optional_keys__
        else:
            return None
    return known
