"""The types of value that a workload key can hold. `parsing.values` makes validators of them."""

from dataclasses import dataclass
from typing import Annotated, Literal

from raydlio.units import LONGEST_S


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


class Bytes:
    """Marks a size, which may be written with a unit."""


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
Fraction = Annotated[float, Range(gt=0, le=1)]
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
