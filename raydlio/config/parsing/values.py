"""Checks a user's value against its key's type.

pydantic does the checking. This module adds the spellings that shells, Hydra and YAML bring, such
as `1e4`, `3, 4` and `off`, and words pydantic's complaints without showing a secret.
"""

import contextlib
import functools
import numbers
import os
import re
from collections.abc import Mapping
from dataclasses import is_dataclass
from decimal import Decimal
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin

from pydantic import (
    AfterValidator,
    BeforeValidator,
    Field,
    TypeAdapter,
    ValidationError,
    create_model,
)

from raydlio.config.masking import MASK, has_userinfo
from raydlio.config.parsing.keys import declared_keys
from raydlio.config.value_types import Bytes, Means, Range, Secret, Text
from raydlio.config.yamltext import parse_inline
from raydlio.errors import ConfigError
from raydlio.units import parse_bytes

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?(\d+(_\d+)*)?|\.\d+)(e[+-]?\d{1,3})?", re.I | re.A)
_MUST_BE = {
    "bool_parsing": "true or false",
    "bool_type": "true or false",
    "greater_than": "above {gt:,.0f}",
    "greater_than_equal": "at least {ge:,.0f}",
    "less_than_equal": "at most {le:,}",
    "model_type": "a map",
    "value_error": "{error}",
}


class BadValue(ValueError):
    """Its text follows the key's name: "must be at least 1, not 0"."""


def convert(value_type: Any, value: Any) -> Any:
    try:
        return _adapter(value_type).validate_python(value)
    except ValidationError as error:
        problem = error.errors()[-1]
    # Of a record's field. The other parts of a location are indexes and the names of validators.
    field = next((n for n in problem["loc"] if isinstance(n, str) and "[" not in n), None)
    if problem["type"] == "extra_forbidden":
        raise BadValue(f"has the unknown key {shown(field)}")
    wanted = _MUST_BE.get(problem["type"], "valid").format(**problem.get("ctx", {}))
    given = "" if is_secret(value_type) else f", not {shown(problem['input'])}"
    raise BadValue(f"{f'has an entry whose {field} ' if field else ''}must be {wanted}{given}")


def is_secret(hint: Any) -> bool:
    return hint is Secret or any(is_secret(arg) for arg in get_args(hint))


def shown(value: Any) -> str:
    if value is None:
        return "nothing"
    if isinstance(value, Mapping | list | tuple):
        return "a map" if isinstance(value, Mapping) else "a list"
    text = repr(value)
    if "://" in text and "@" in text:
        return "a URI with a user or password"
    return text if len(text) <= 80 else f"{text[:77]}..."


@functools.cache
def _adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_lenient(value_type))


def _lenient(hint: Any) -> Any:
    """The type, with a validator for users' spellings in front of each of its parts."""
    origin, args = get_origin(hint), get_args(hint)
    base, *marks = args if origin is Annotated else (hint,)
    if origin in (Union, UnionType):
        union = Union[tuple(map(_lenient, args))]  # type: ignore[valid-type]  # noqa: UP007
        if NoneType in args:
            return Annotated[union, BeforeValidator(_unset)]
        return Annotated[union, Field(union_mode="left_to_right")]
    if origin is tuple:
        return Annotated[tuple[_lenient(args[0]), ...], BeforeValidator(_items)]  # type: ignore[misc]
    if origin is Literal:
        return Annotated[str, BeforeValidator(partial(_choice, args))]
    if isinstance(hint, type) and is_dataclass(hint):
        fields: Any = {key: (_lenient(t), getattr(hint, key)) for key, t in declared_keys(hint)}
        model = create_model(hint.__name__, __config__={"extra": "forbid"}, **fields)
        built = AfterValidator(lambda checked: hint(**vars(checked)))
        return Annotated[model, BeforeValidator(_record), built]
    if base is str:
        return Annotated[Any, BeforeValidator(partial(_text, marks))]
    if base in (int, float):
        limits = (Field(**vars(mark)) for mark in marks if isinstance(mark, Range))
        # Typed Any, so that a whole number stays an int: a dataset's bytes depend on its JSON.
        return Annotated[Any, *limits, BeforeValidator(partial(_number, base, marks))]
    return Annotated[base, BeforeValidator(_plain)] if base is bool else base


def _plain(value: Any) -> Any:
    """Scripts that sweep a key pass numpy's scalars and arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value.strip() if isinstance(value, str) else value


def _unset(value: Any) -> Any:
    is_unset = isinstance(value, str) and value.strip().lower() in ("", "null", "none", "~")
    return None if is_unset else value


def _items(value: Any) -> Any:
    if isinstance(value := _plain(value), str):
        text = value[1:-1] if value[:1] + value[-1:] in ("[]", "()") else value
        try:
            return parse_inline(f"[{text}]")
        except ConfigError:
            raise ValueError("a list such as [1,2]") from None
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _choice(choices: tuple[str, ...], value: Any) -> str:
    word = str(value).strip().lower()
    if word in ("false", "no", "off", "none"):
        word = "off" if "off" in choices else "none"
    if word not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return word


def _record(value: Any) -> Any:
    value = vars(value) if is_dataclass(value) else value
    if isinstance(value, Mapping):
        return {str(key).strip().lower(): item for key, item in value.items()}
    return value


def _text(marks: list[Any], value: Any) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real | os.PathLike):
        raise ValueError("text")
    text = str(os.fspath(value) if isinstance(value, os.PathLike) else value).strip()
    for mark in (mark for mark in marks if isinstance(mark, Text)):
        text = text.lower().removeprefix(".") if mark.lower else text
        if not re.fullmatch(mark.pattern, text) or has_userinfo(text):
            raise ValueError(mark.described)
    # A saved workload has the mask where the secret was.
    return None if Secret in marks and text == MASK else text


def _number(base: type, marks: list[Any], value: Any) -> Any:
    noun, text = "a whole number" if base is int else "a number", str(_plain(value))
    if Bytes in marks and not _NUMBER.fullmatch(text):
        with contextlib.suppress(ValueError):
            return parse_bytes(text)
        noun += " of bytes, or a size such as 4MiB"
    if len(text) > 100 or not _NUMBER.fullmatch(text):
        raise ValueError(f"{noun} with no comma (10_000, 0.5)" if "," in text else noun)
    exact = Decimal(text)  # Keeps 1e18 and 19-digit counts exact.
    for mark in marks:
        if isinstance(mark, Means) and exact == Decimal(mark.given):
            return base(mark.stored)
    if exact == exact.to_integral_value():
        return int(exact)
    if base is int:
        raise ValueError(noun)
    return float(exact)
