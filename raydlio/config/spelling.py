"""A setting's value as a user would write it, which reads back as exactly that value."""

from __future__ import annotations

import json
import os
from collections.abc import Mapping
from typing import Annotated, Any, get_args, get_origin

from raydlio.config.parsing.keys import KINDS
from raydlio.config.parsing.scalars import base_and_marks, plain
from raydlio.config.settings import Option
from raydlio.config.value_types import Unit


def spelt(key: str, value: Any, options: Mapping[str, Option]) -> str:
    """`key` is one of the `options`, or a workload key. 4194304 bytes are `4MiB`."""
    if isinstance(value, str | os.PathLike):
        return str(os.fspath(value))
    value = plain(value)
    if type(value) not in (int, float):
        return json.dumps(value, ensure_ascii=False, default=str)
    hint = options[key].hint if key in options else KINDS.get(key)
    for member in (hint,) if get_origin(hint) is Annotated else get_args(hint):
        for unit in (mark for mark in base_and_marks(member)[1] if isinstance(mark, Unit)):
            if value > 0 and _reads_as(unit, text := unit.spell(value), value):
                return text
    return repr(value).removesuffix(".0")


def _reads_as(unit: Unit, text: str, value: float) -> bool:
    try:
        return unit.parse(text) == value
    except ValueError:
        return False
