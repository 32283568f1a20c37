"""The command that repeats a job, from its settings. It is safe to paste, and holds no secret."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

from raydlio.config.environment import secrets_of_argument
from raydlio.config.masking import Hidden, has_secret_url
from raydlio.config.parsing.scalars import base_and_marks
from raydlio.config.settings import Option, Settings
from raydlio.config.spelling import spelt
from raydlio.config.value_types import Secret
from raydlio.errors import UsageError

_NOT_OF_THE_JOB = ("results_dir", "progress", "cancel")
_SHOWN_ANYWAY = ("label", "meta")


class _OnlyPythonError(Exception):
    """The value cannot be written on a command line."""


def command_line(
    verb: str, settings: Settings, *more: str | Hidden, without: Collection[str] = ()
) -> str:
    """`raydlio VERB`, with the settings that are not at their defaults, and then `more` words.

    It is empty if only Python can give one of them, such as a function with no name.
    """
    words: list[str | Hidden] = ["raydlio", *verb.split()]
    try:
        values, options = settings.for_command(), settings.options()
        for name in sorted(options, key=lambda name: not options[name].is_positional):
            if name not in (*_NOT_OF_THE_JOB, *without):
                words += _words(options[name], values[name], options)
    except (_OnlyPythonError, UsageError, OSError):  # The job itself refuses what is wrong.
        return ""
    return " ".join(map(_quoted, (*words, *more)))


def is_secret_value(each: Option, value: Any) -> bool:
    """By the setting's type or its name, or by a URL in the value."""
    if any(Secret in base_and_marks(member)[1] for member in each.types):
        return True
    if not isinstance(value, str) or each.name in _SHOWN_ANYWAY:
        return False
    is_named_so = not each.is_place and value in secrets_of_argument(each.name, value)
    return is_named_so or has_secret_url(value)


def _words(each: Option, value: Any, options: Mapping[str, Option]) -> Iterator[str | Hidden]:
    default = each.default() if callable(each.default) else each.default
    is_list = isinstance(value, list | tuple)
    if value is None or (is_list and not value) or _is_same(value, default):
        return
    if not each.flags:
        raise _OnlyPythonError
    if isinstance(value, bool):
        yield each.label
        return
    if isinstance(value, Mapping):
        value, is_list = [f"{key}={item}" for key, item in value.items()], True
    items = [_item(each, item, options) for item in (value if is_list else [value])]
    takes_several = each.argparse.get("nargs") in ("+", "*")
    if len(items) > 1 and not (takes_several or each.argparse.get("action") == "append"):
        raise _OnlyPythonError
    if each.is_positional:
        yield from items
    elif takes_several and not any(map(_looks_like_a_flag, items)):
        yield from (each.label, *items)
    else:
        for item in items:
            yield from [f"{each.label}={item}"] if _looks_like_a_flag(item) else (each.label, item)


def _item(each: Option, value: Any, options: Mapping[str, Option]) -> str | Hidden:
    if isinstance(value, Hidden):
        return value
    if not isinstance(value, str | os.PathLike | int | float):
        raise _OnlyPythonError
    return Hidden(each.name) if is_secret_value(each, value) else spelt(each.name, value, options)


def _is_same(value: Any, default: Any) -> bool:
    return isinstance(value, str | int | float | Sequence | Mapping) and value == default


def _looks_like_a_flag(item: str | Hidden) -> bool:
    return isinstance(item, str) and item.startswith("-")


def _quoted(word: str | Hidden) -> str:
    if isinstance(word, str):
        return shlex.quote(word)
    variable = re.sub(r"\W", "_", word.name, flags=re.ASCII).upper()
    # With `:?` the shell stops, and names the variable, unless the user has set it.
    return f'{word.before and shlex.quote(word.before)}"${{RAYDLIO_{variable}:?}}"'
