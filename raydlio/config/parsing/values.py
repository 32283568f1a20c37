"""Checks a user's value against its key's type.

pydantic walks through lists, unions and records. This module adds the spellings that shells, Hydra
and YAML bring, such as `3, 4`, and words the complaints without showing a secret.
"""

import functools
import numbers
import os
import re
from collections.abc import Mapping, Sequence
from dataclasses import is_dataclass
from functools import partial
from types import NoneType, UnionType
from typing import Annotated, Any, Union, get_args, get_origin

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
from raydlio.config.parsing.scalars import base_and_marks, is_scalar, plain, read_scalar, shown
from raydlio.config.value_types import Secret, Text
from raydlio.config.yamltext import parse_inline
from raydlio.errors import ConfigError

_MUST_BE = {"model_type": "a map", "value_error": "{error}"}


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


@functools.cache
def _adapter(value_type: Any) -> TypeAdapter[Any]:
    return TypeAdapter(_lenient(value_type))


def _lenient(hint: Any) -> Any:
    """The type, with a validator for users' spellings in front of each of its parts."""
    origin, args = get_origin(hint), get_args(hint)
    base, marks = base_and_marks(hint)
    if origin in (Union, UnionType):
        union = Union[tuple(map(_lenient, args))]  # type: ignore[valid-type]  # noqa: UP007
        if NoneType in args:
            return Annotated[union, BeforeValidator(_unset)]
        return Annotated[union, Field(union_mode="left_to_right")]
    if origin is tuple:
        return Annotated[tuple[_lenient(args[0]), ...], BeforeValidator(_items)]  # type: ignore[misc]
    if is_scalar(hint):
        # Typed Any, so that a whole number stays an int: a dataset's bytes depend on its JSON.
        return Annotated[Any, BeforeValidator(partial(read_scalar, hint))]
    if isinstance(hint, type) and is_dataclass(hint):
        fields: Any = {key: (_lenient(t), getattr(hint, key)) for key, t in declared_keys(hint)}
        model = create_model(hint.__name__, __config__={"extra": "forbid"}, **fields)
        built = AfterValidator(lambda checked: hint(**vars(checked)))
        return Annotated[model, BeforeValidator(_record), built]
    if base is str:
        return Annotated[Any, BeforeValidator(partial(_text, marks))]
    return base


def _unset(value: Any) -> Any:
    is_unset = isinstance(value, str) and value.strip().lower() in ("", "null", "none", "~")
    return None if is_unset else value


def _items(value: Any) -> Any:
    if isinstance(value := plain(value), str):
        text = value[1:-1] if value[:1] + value[-1:] in ("[]", "()") else value
        try:
            return parse_inline(f"[{text}]")
        except ConfigError:
            raise ValueError("a list such as [1,2]") from None
    return [] if value is None else value if isinstance(value, list | tuple) else [value]


def _record(value: Any) -> Any:
    value = vars(value) if is_dataclass(value) else value
    if isinstance(value, Mapping):
        return {str(key).strip().lower(): item for key, item in value.items()}
    return value


def _text(marks: Sequence[Any], value: Any) -> str | None:
    if isinstance(value, bool) or not isinstance(value, str | numbers.Real | os.PathLike):
        raise ValueError("text")
    text = str(os.fspath(value) if isinstance(value, os.PathLike) else value).strip()
    for mark in (mark for mark in marks if isinstance(mark, Text)):
        text = text.lower().removeprefix(".") if mark.lower else text
        if not re.fullmatch(mark.pattern, text) or has_userinfo(text):
            raise ValueError(mark.described)
    # A saved workload has the mask where the secret was.
    return None if Secret in marks and text == MASK else text
