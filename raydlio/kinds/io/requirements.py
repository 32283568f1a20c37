"""`--require`: the rates that a cluster must reach to be accepted."""

from __future__ import annotations

import re
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from raydlio.config.settings import nearest
from raydlio.config.value_types import PerSecond
from raydlio.errors import SettingError
from raydlio.kinds.io.names import IN_BYTES, ON_FILES, ON_OBJECTS, TESTS, test_of
from raydlio.units import format_rate, three_digits

Required = str | Sequence[str] | Mapping[str, str | float]

_NAMES = tuple(dict.fromkeys((*TESTS, *ON_OBJECTS, *ON_FILES)))
_OPERATIONS = re.compile(r"(\d{1,15}(?:\.\d+)?) *([km]?) *(iops|ops)?(?:/s)?")
_BITS = re.compile(r"(?:[KMGT]b|(?i:bits?))(?:/s)?$|(?i:bps)$")
_FORM = "Write, for example, --require read=40GiB/s,write=20GiB/s,randread=500k."


@dataclass(frozen=True, kw_only=True)
class Requirement:
    name: str
    """Of a test, or of an operation of the metadata test."""
    per_s: float
    in_bytes: bool
    """Otherwise in operations."""
    measured_per_s: float | None = None
    met: bool = False

    def show(self, per_s: float) -> str:
        return format_rate(per_s) if self.in_bytes else f"{three_digits(per_s)} operations/s"


def parse_requirements(given: Required, tests: Sequence[str]) -> tuple[Requirement, ...]:
    found: dict[tuple[str, bool], Requirement] = {}
    for name, rate in _pairs(given):
        if name not in _NAMES:
            raise _refusal(f"names no test: {name[:40]!r}", nearest(name, _NAMES))
        if (test := test_of(name)) not in tests:
            raise _refusal(f"has {name}, but --tests leaves out {test}", f"Add {test} to --tests.")
        each = _requirement(name, rate)
        if found.setdefault((ON_FILES.get(name, name), each.in_bytes), each) is not each:
            raise _refusal(f"has {name} twice", "Give it once.")
    if not found:
        raise _refusal("is empty", _FORM)
    return tuple(found.values())


def _pairs(given: Required) -> Iterator[tuple[str, str]]:
    if isinstance(given, Mapping):
        given = [f"{name}={rate}" for name, rate in given.items()]
    for word in ",".join([given] if isinstance(given, str) else given).split(","):
        name, equals, rate = word.partition("=")
        if equals:
            yield name.strip().lower(), rate.strip()
        elif word.strip():
            raise _refusal(f"has {word.strip()[:40]!r}, which is not TEST=RATE", _FORM)


def _requirement(name: str, rate: str) -> Requirement:
    """A number with no unit would let any storage pass a test that is counted in bytes."""
    what, count = f"has {name}={rate[:40]}", _OPERATIONS.fullmatch(rate.lower())
    if _BITS.search(rate):
        raise _refusal(f"{what}, which may mean bits", "Give bytes a second, such as 5GB/s.")
    if count and (count[3] or name not in IN_BYTES):
        per_s, in_bytes = float(count[1]) * {"": 1, "k": 1e3, "m": 1e6}[count[2]], False
    elif test_of(name) == "metadata":
        raise _refusal(what, f"Give operations a second, such as {name}=50k.")
    elif count and not count[2]:
        raise _refusal(f"{what}, with no unit", f"Write {count[1]}GiB/s, or {count[1]}iops.")
    else:
        try:
            per_s, in_bytes = PerSecond.parse(rate), True
        except ValueError:
            raise _refusal(f"{what}, which is no rate", _FORM) from None
    if not per_s:
        raise _refusal(f"{what}, which any storage meets", "Give a rate above 0.")
    return Requirement(name=name, per_s=per_s, in_bytes=in_bytes)


def _refusal(problem: str, hint: str) -> SettingError:
    return SettingError("require", f"--require {problem}", hint)
