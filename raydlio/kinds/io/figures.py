"""The figures by which results of `io` are compared."""

from __future__ import annotations

import math

import numpy as np

from raydlio.kinds.io.names import IN_BYTES, ON_FILES, ON_OBJECTS
from raydlio.kinds.io.result import IoFigures, IoResult, IoTest
from raydlio.metrics.intervals import Intervals, seconds_inside
from raydlio.results.figures import RATE, Bound, Figure, Quantity, Question
from raydlio.units import format_rate, three_digits

_MOST_AT_ENDS_S = 0.5  # More than this is how the storage behaves, and no error of the test.


def _in_bytes(name: str) -> Quantity:
    question: Question | None = "Raw speed" if name in ("read", "write") else None
    key, label = f"io_{name}_bytes_per_s", name.capitalize()
    return Quantity(
        key, label, format_rate, axis=RATE, noise=0.12, question=question, chosen_by=("tests", name)
    )


def _in_operations(name: str, label: str, is_headline: bool = False) -> Quantity:
    axis = ("operations/s", 1) if is_headline else None
    question: Question | None = "Raw speed" if name == "randread" else None
    key = f"io_{name}_operations_per_s"
    test = name if is_headline else "metadata"
    return Quantity(
        key, label, three_digits, axis=axis, question=question, chosen_by=("tests", test)
    )


_QUANTITIES = {
    **{name: _in_bytes(name) for name in IN_BYTES},
    "randread": _in_operations("randread", "Random reads/s", True),
    "metadata": _in_operations("metadata", "Metadata operations/s", True),
    **{name: _in_operations(name, f"Metadata: {name}/s") for name in ON_OBJECTS if name != "list"},
    # It depends on how many files there was time to make.
    "list": Quantity("io_list_operations_per_s", "Metadata: names listed/s", three_digits, None),
}
"""A sweep picks its best trial by the first that was measured."""


def quantity_of_test(name: str) -> Quantity:
    return _QUANTITIES[name]


def rate_text(test: IoTest, operations_per_s: float | None = None) -> str:
    """In the unit that people give this test's rate in. By default the test's own."""
    per_s = test.operations_per_s if operations_per_s is None else operations_per_s
    if test.name in IN_BYTES:
        return format_rate(per_s * test.block_bytes)
    return f"{three_digits(per_s)} operations/s"


def figures_of(found: IoFigures, duration_s: float) -> list[Figure]:
    figures: list[Figure] = []
    for name, quantity in _QUANTITIES.items():
        if test := found.test(name):
            rate = quantity.of(test.bytes_per_s if name in IN_BYTES else test.operations_per_s)
            bound: Bound = "at least" if test.is_lower_bound else ""
            figures += (f._replace(bound=bound, slack=_slack(test, duration_s)) for f in rate)
    return figures


def _slack(test: IoTest, duration_s: float) -> float:
    """What a test's two ends may add or cost in every run alike.

    Storage that serves in turns, as under a rate limit, gives one turn at once, and the slowest
    request shows how long a turn is. The last sync costs a short test more than a long one.
    """
    if not (test.block_bytes and test.latency and test.operations and test.operations_per_s):
        return 0.0
    took_s = test.operations / test.operations_per_s
    ends_s = test.latency.max_s + max(0.0, took_s - duration_s)
    return math.log1p(min(ends_s, _MOST_AT_ENDS_S) / took_s)


def during(result: IoResult, intervals: Intervals) -> list[Figure]:
    """The rate of each test that ran then."""
    if not (rows := result.intervals):
        return []
    start_s, duration_s = rows["start_s"].to_numpy(), rows["duration_s"].to_numpy()
    inside_s = seconds_inside(start_s, start_s + duration_s, intervals)
    names = np.array([ON_FILES.get(name, name) for name in rows["test"].to_pylist()])
    figures: list[Figure] = []
    for name, quantity in _QUANTITIES.items():
        if total_s := float((own_s := inside_s * (names == name)).sum()):
            amounts = rows["bytes" if name in IN_BYTES else "operations"].to_numpy()
            figures += quantity.of(float(amounts / duration_s @ own_s) / total_s)
    return figures
