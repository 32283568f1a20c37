"""The keywords for a loader's function: reading, checking and showing them."""

from __future__ import annotations

import contextlib
import inspect
import json
import math
import os
import re
import shlex
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence, Sized
from typing import Any

from raydlio.config.environment import Environment, secrets_of_argument
from raydlio.config.masking import MASK, Hidden
from raydlio.config.parsing.scalars import plain
from raydlio.config.yamltext import LocatedMap
from raydlio.errors import SettingError, UsageError
from raydlio.results.view import setting_text

SETTING = "loader_args"
PREFIX = "loader."
"""Begins an argument's key in a sweep, and among a result's settings."""

_MOST_SHOWN = 32
_WORDS = {"true": True, "false": False, "none": None, "null": None}
_WHOLE = re.compile(r"[+-]?(0|[1-9]\d{0,17})", re.A)  # 007 is a name.
_FRACTION = re.compile(r"[+-]?((0|[1-9]\d*)?\.\d+(e[+-]?\d\d?)?|[1-9]\d*e[+-]?\d\d?)", re.A | re.I)
_POSITIONAL = (inspect.Parameter.POSITIONAL_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD)
_BY_NAME = (inspect.Parameter.POSITIONAL_OR_KEYWORD, inspect.Parameter.KEYWORD_ONLY)


def read_arguments(given: Mapping[str, Any] | Sequence[str]) -> dict[str, Any]:
    """A command line and a file have only text, which is typed here. A script's values stay."""
    if isinstance(given, Mapping):
        read = typed if isinstance(given, LocatedMap) else lambda value: value
        return {argument_name(name): read(value) for name, value in given.items()}
    arguments = {}
    for position, word in enumerate([given] if isinstance(given, str) else given, 1):
        name, has_value, text = word.partition("=")
        if not has_value:  # The word is not shown: it may be a secret.
            raise SettingError(
                SETTING,
                f"--loader-arg number {position} is not NAME=VALUE",
                "Write, for example, --loader-arg num_workers=8, once for each argument.",
            )
        arguments[argument_name(name)] = typed(text)
    return arguments


def argument_name(spelt: str) -> str:
    if not (name := str(spelt).strip().removeprefix(PREFIX).replace("-", "_")).isidentifier():
        raise SettingError(
            SETTING,
            "--loader-arg has a name that no Python argument can have",
            "Use letters, digits and _, as in --loader-arg num_workers=8.",
        )
    return name


def typed(value: Any) -> Any:
    """Text as a number, a switch, None, a list or a JSON map, if it reads as one."""
    if isinstance(value, LocatedMap):
        return {key: typed(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(typed, value))
    if not isinstance(value := plain(value), str):
        return value
    if value.lower() in _WORDS:
        return _WORDS[value.lower()]
    if _WHOLE.fullmatch(value):
        return int(value)
    if _FRACTION.fullmatch(value):
        return float(value)
    if re.fullmatch(r"'[^']*'|\"[^\"]*\"", value):
        return value[1:-1]
    if value.startswith(("[", "{")):
        with contextlib.suppress(ValueError):
            return json.loads(value)
    if items := re.fullmatch(r"\[([^\[\]{}]*)\]", value):
        return [typed(each) for each in items[1].split(",") if each.strip()]
    return value


def flag_of(name: str, value: Any) -> str:
    """The words that give the function this value again."""
    return f"--loader-arg {shlex.quote(f'{name}={_text(value)}')}"


def argument_word(name: str, value: Any) -> Any:
    """What follows `--loader-arg` in a command, or else a map if no text gives it."""
    value = os.fspath(value) if isinstance(value, os.PathLike) else value
    value = plain(value) if getattr(value, "ndim", None) == 0 else value
    if secrets_in({name: value}):
        return Hidden(name, before=f"{name}=")
    with contextlib.suppress(TypeError, ValueError):
        if json.dumps(typed(text := _text(value))) == json.dumps(value):
            return f"{name}={text}"
    return {name: value}


def _text(value: Any) -> str:
    text = "none" if value is None else setting_text(value)
    quote = "'" if '"' in text else '"'
    return f"{quote}{text}{quote}" if isinstance(value, str) and typed(text) != value else text


def secrets_in(arguments: Mapping[str, Any]) -> frozenset[str]:
    def found(name: str, value: Any) -> Iterator[str]:
        if isinstance(value, Mapping):
            for key, each in value.items():
                yield from found(f"{name}.{key}", each)
        elif isinstance(value, list | tuple):
            for each in value:
                yield from found(name, each)
        elif isinstance(value, str | int | float | os.PathLike) and not isinstance(value, bool):
            yield from secrets_of_argument(name, str(value))

    return frozenset(secret for name, value in arguments.items() for secret in found(name, value))


def shown(arguments: Mapping[str, Any]) -> dict[str, Any]:
    """As plain data with no secret in it. An object shows only its type."""

    def show(name: str, value: Any) -> Any:
        value = plain(value) if getattr(value, "ndim", None) == 0 else value  # A numpy number.
        if isinstance(value, Mapping):
            return _short({str(key): show(f"{name}.{key}", each) for key, each in value.items()})
        if isinstance(value, list | tuple):
            return _short([show(name, each) for each in value])
        if value is None or isinstance(value, bool):
            return value
        if not isinstance(value, str | int | float | os.PathLike):
            return f"<{getattr(value, '__name__', type(value).__name__)}>"
        if secrets := secrets_in({name: value}):
            hidden = Environment(withheld=secrets).redact(str(value))
            return MASK if hidden == str(value) else hidden
        return value if isinstance(value, int | float) and math.isfinite(value) else str(value)

    return {name: show(name, value) for name, value in arguments.items()}


def _short(values: Sized) -> Any:
    if len(values) <= _MOST_SHOWN:
        return values
    return f"<{len(values):,} values, CRC {zlib.crc32(json.dumps(values).encode()):08x}>"


def as_settings(arguments: Mapping[str, Any]) -> dict[str, Any]:
    return {PREFIX + name: value for name, value in arguments.items()}


def signature_of(function: Callable[..., Any]) -> inspect.Signature | None:
    try:
        return inspect.signature(function)
    except (TypeError, ValueError):
        return None


def keywords_of(signature: inspect.Signature) -> dict[str, Any]:
    """Those after the rank, the world size and the epoch, with their defaults."""
    parameters = signature.parameters.values()
    first = [each.name for each in parameters if each.kind in _POSITIONAL][:3]
    return {e.name: e.default for e in parameters if e.kind in _BY_NAME and e.name not in first}


def require_taken(loader: str, signature: inspect.Signature, names: Sequence[str]) -> None:
    """Refuses a call that the function would refuse."""
    keywords = keywords_of(signature)
    takes_any = any(each.kind is each.VAR_KEYWORD for each in signature.parameters.values())
    for name in names:
        if name not in keywords and (name in signature.parameters or not takes_any):
            hint = f"It takes: {', '.join(keywords)}." if keywords else "It takes none. Add one."
            raise UsageError(f"{loader} takes no argument {name}", hint)
    for name, default in keywords.items():
        if default is inspect.Parameter.empty and name not in names:
            hint = f"Add --loader-arg {name}=VALUE."
            raise UsageError(f"{loader} needs the argument {name}", hint)
    try:
        signature.bind(0, 1, 0, **dict.fromkeys(names))
    except TypeError:
        raise UsageError(
            f"{loader} cannot be called with a rank, a world size and an epoch",
            "Define it as function(rank, world_size, epoch), with any further keywords.",
        ) from None
