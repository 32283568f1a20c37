"""The types of value that a setting or a workload key can hold, with their ranges and units."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Annotated, Generic, Literal, TypeVar

from raydlio.units import GIB, LONGEST_S, parse_bytes, parse_seconds, spell_bytes, spell_seconds


@dataclass(frozen=True, kw_only=True)
class Range:
    ge: float | None = None
    gt: float | None = None
    le: float | None = None


@dataclass(frozen=True)
class Means:
    """One of DLIO's special values, and the plain value that stands for it."""

    given: float
    stored: float


@dataclass(frozen=True)
class Text:
    """Text that must match `pattern`; `described` completes the words "must be"."""

    pattern: str
    described: str
    lower: bool = False


@dataclass(frozen=True)
class Unit:
    """Marks a number that may be written with a unit; `described` follows the words "a number"."""

    parse: Callable[[str], float]
    described: str
    metavar: str
    spell: Callable[[float], str]


Bytes = Unit(parse_bytes, "of bytes, or a size such as 4MiB", "SIZE", spell_bytes)
PerSecond = Unit(
    lambda text: parse_bytes(text.strip().lower().removesuffix("/s")),
    "of bytes a second, or a rate such as 10GiB/s",
    "RATE",
    lambda rate: f"{spell_bytes(rate)}/s",
)
Time = Unit(parse_seconds, "of seconds, or a time such as 90s, 30m or 2h", "TIME", spell_seconds)
InGib = Unit(
    lambda text: parse_bytes(text) / GIB,
    "of GiB, or a size such as 64GiB",
    "G",
    lambda size: spell_bytes(size * GIB),
)

Parsed = TypeVar("Parsed")

if TYPE_CHECKING:

    class WithUnit(Generic[Parsed]):
        """For type checkers: a setting that is given as a number or as text, and is a number."""

        def __get__(self, instance: object, owner: type) -> Parsed: ...
        def __set__(self, instance: object, value: Parsed | str) -> None: ...

else:

    class WithUnit:
        def __class_getitem__(cls, parsed):
            return parsed


class Secret:
    """Marks a value that is never shown."""


# Counts end up in int64 arrays.
LARGEST = 2**63 - 1

Count = Annotated[int, Range(ge=0, le=LARGEST)]
Positive = Annotated[int, Range(ge=1, le=LARGEST)]
CountOrUnset = Annotated[int, Range(ge=-1, le=LARGEST)]
Threads = Annotated[int, Range(ge=0, le=4096)]
Amount = Annotated[float, Range(ge=0, le=LARGEST)]
Seconds = Annotated[float, Range(ge=0, le=LONGEST_S)]
Size = Annotated[Count, Bytes]
ByteRate = Annotated[Positive, PerSecond]
Fraction = Annotated[float, Range(gt=0, le=1)]
HowMany = Annotated[int, Range(ge=1, le=10**9)]
"""Of ranks, steps, runs and the like."""
NoneOrMore = Annotated[int, Range(ge=0, le=10**9)]
Factor = Annotated[float, Range(gt=0, le=10**9)]
Duration = Annotated[float, Range(gt=0, le=LONGEST_S), Time]
Delay = Annotated[Seconds, Time]
Gibibytes = Annotated[Factor, InGib]
InFlight = Annotated[int, Range(ge=1, le=256)]
Word = Annotated[
    str, Text(r"[a-z0-9]+([_.+-]+[a-z0-9]+)*", "a name of letters and digits", lower=True)
]
FileName = Annotated[str, Text(r"(?!\.\.?$)[^/\\\x00-\x1f]+", "a name with no slash in it")]
Place = Annotated[str, Text(r"[^\x00-\x1f]+", "a path or a URI, with credentials kept in the .env")]
Credential = Annotated[str, Secret]

Shuffle = Literal["off", "seed", "random"]
Precision = Literal["int8", "uint8", "fp16", "bf16", "fp32", "fp64"]

ELEMENT_BYTES = {
    "bool": 1,
    **{f"{kind}{bits}": bits // 8 for kind in ("int", "uint") for bits in (8, 16, 32, 64)},
    **{f"float{bits}": bits // 8 for bits in (16, 32, 64)},
    **{f"complex{bits}": bits // 8 for bits in (64, 128)},
}
ElementType = Annotated[str, Text("|".join(ELEMENT_BYTES), "a numpy type such as uint8", True)]
