"""Reads one number, switch or choice as people write it, and checks its range.

Flags, keywords, job files and workload keys all come through here. It needs no pydantic, which
`mpirun` cannot afford to import.
"""

import re
from collections.abc import Mapping, Sequence
from decimal import Decimal
from typing import Annotated, Any, Literal, get_args, get_origin

from raydlio.config.value_types import Means, Range, Unit

_NUMBER = re.compile(r"[+-]?(\d+(_\d+)*\.?(\d+(_\d+)*)?|\.\d+)(e[+-]?\d{1,3})?", re.I | re.A)
_SWITCHES = dict.fromkeys(("true", "yes", "on", "1", "t", "y"), True)
_SWITCHES |= dict.fromkeys(("false", "no", "off", "0", "f", "n"), False)


def base_and_marks(hint: Any) -> tuple[Any, Sequence[Any]]:
    base, *marks = get_args(hint) if get_origin(hint) is Annotated else (hint,)
    return base, marks


def is_scalar(hint: Any) -> bool:
    return get_origin(hint) is Literal or base_and_marks(hint)[0] in (int, float, bool)


def read_scalar(hint: Any, value: Any) -> Any:
    """A whole number comes back as an int. The text of a `ValueError` completes "must be"."""
    base, marks = base_and_marks(hint)
    if get_origin(hint) is Literal:
        return _choice(get_args(hint), value)
    text = str(plain(value))
    if base is bool:
        if text.lower() not in _SWITCHES:
            raise ValueError("true or false")
        return _SWITCHES[text.lower()]
    number = _number(base, marks, text)
    for mark in marks:
        if isinstance(mark, Range):
            _require_within(mark, number)
    return number


def plain(value: Any) -> Any:
    """Scripts that sweep a key pass numpy's scalars and arrays."""
    value = value.tolist() if hasattr(value, "tolist") else value
    return value.strip() if isinstance(value, str) else value


def shown(value: Any) -> str:
    """A refused value, as a message may show it."""
    if value is None:
        return "nothing"
    if isinstance(value, Mapping | list | tuple):
        return "a map" if isinstance(value, Mapping) else "a list"
    text = value if isinstance(value, str) and _NUMBER.fullmatch(value) else repr(value)
    if "://" in text and "@" in text:
        return "a URI with a user or password"
    return text if len(text) <= 80 else f"{text[:77]}..."


def _choice(choices: tuple[str, ...], value: Any) -> str:
    word = str(value).strip().lower()
    if word in ("false", "no", "off", "none"):
        word = "off" if "off" in choices else "none"
    if word not in choices:
        raise ValueError(f"one of {', '.join(choices)}")
    return word


def _number(base: type, marks: Sequence[Any], text: str) -> float:
    noun = "a whole number" if base is int else "a number"
    if len(text) > 100 or not _NUMBER.fullmatch(text):
        for unit in (mark for mark in marks if isinstance(mark, Unit)):
            try:
                return unit.parse(text)
            except ValueError:
                noun += f" {unit.described}"
        raise ValueError(f"{noun} with no comma (10_000, 0.5)" if "," in text else noun)
    exact = Decimal(text)  # Keeps 1e18 and 19-digit counts exact.
    for mark in marks:
        if isinstance(mark, Means) and exact == Decimal(mark.given):
            return int(mark.stored) if base is int else float(mark.stored)
    if exact == exact.to_integral_value():
        return int(exact)
    if base is int:
        raise ValueError(noun)
    return float(exact)


def _require_within(limits: Range, number: float) -> None:
    if limits.gt is not None and number <= limits.gt:
        raise ValueError(f"above {limits.gt:,.0f}")
    if limits.ge is not None and number < limits.ge:
        raise ValueError(f"at least {limits.ge:,.0f}")
    if limits.le is not None and number > limits.le:
        raise ValueError(f"at most {limits.le:,}")
