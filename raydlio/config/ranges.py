"""The ranges of the numbers that flags and keywords give. A workload's keys have their own."""

from numbers import Real

from raydlio.errors import UsageError
from raydlio.units import LONGEST_S

LARGEST_COUNT = 10**9


def whole_number(value: int, flag: str, least: int = 1, most: int = LARGEST_COUNT) -> int:
    if isinstance(value, bool) or not hasattr(value, "__index__") or value < least:
        raise UsageError(f"{flag} is {value!r}", f"Give a whole number, {least} or more.")
    if value > most:
        raise UsageError(f"{flag} is {value!r}", f"Give at most {most:,}.")
    return int(value)


def positive(value: float, flag: str, most: float = LARGEST_COUNT) -> float:
    if isinstance(value, bool) or not isinstance(value, Real) or not 0 < value <= most:
        raise UsageError(f"{flag} is {value!r}", f"Give a number above 0, and at most {most:,}.")
    return float(value)


def positive_seconds(value: float, flag: str) -> float:
    return positive(value, flag, LONGEST_S)
