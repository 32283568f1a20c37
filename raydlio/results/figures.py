"""The figures by which results are compared, charted and exported."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raydlio.units import MIB, format_rate, format_seconds

KNOWN: dict[str, Quantity] = {}
"""Every quantity that has been defined so far, by its key."""


@dataclass(frozen=True)
class Quantity:
    key: str
    """Its name in a comparison's JSON, and its column in the CSV."""
    label: str
    show: Callable[[float], str]
    better: Literal["higher", "lower"] | None = "higher"
    """None for a figure that only explains the others, and so cannot regress."""
    axis: tuple[str, float] | None = None
    """Set for a headline figure, which an overview of several results lists and charts: the unit
    on the chart's axis, and the value of one such unit."""
    step: float = 0.0
    """The smallest difference that a measurement can show, such as one accelerator."""

    def __post_init__(self) -> None:
        KNOWN.setdefault(self.key, self)

    def of(self, value: float | None, stdev: float | None = None) -> list[Figure]:
        """No figure if it was not measured."""
        return [] if value is None or not math.isfinite(value) else [Figure(self, value, stdev)]


class Figure(NamedTuple):
    quantity: Quantity
    value: float
    stdev: float | None = None
    """Over the epochs or the checkpoints. None if there was only one, which shows no spread."""

    def text(self) -> str:
        show = self.quantity.show
        return show(self.value) + ("" if self.stdev is None else f" ± {show(self.stdev)}")


def quantity_of(key: str) -> Quantity:
    """A saved figure's quantity. It is a plain number if its kind is not installed."""
    return KNOWN.get(key) or Quantity(key, key, "{:,.4g}".format, None)


def _three_digits(value: float) -> str:
    return f"{value:,.0f}" if value >= 100 else f"{value:.3g}"


PERCENT, RATE = ("%", 1.0), ("MiB/s", float(MIB))

MAX_ACCELERATORS = Quantity(
    "max_accelerators", "Most accelerators", lambda n: f"{round(n, 1):,g}", axis=("", 1), step=1
)
PEAK_RATE = Quantity("peak_read_bytes_per_s", "Peak throughput", format_rate, axis=RATE)
"""Of the trial of a search that read the fastest."""
AU = Quantity("au_percent", "AU", "{:.2f}%".format, axis=PERCENT)
BUSY = Quantity("busy_percent", "Busy", AU.show, axis=PERCENT)
"""Compute time over elapsed time, for the whole run."""
HEADROOM = Quantity("headroom", "Headroom", lambda times: f"{_three_digits(times)}x")
"""How many times as long the reads could take before the loader has none left to start."""
SAMPLES = Quantity("samples_per_s", "Samples/s", "{:,.1f}".format)
READ_RATE = Quantity("read_bytes_per_s", "Throughput", format_rate, axis=RATE)
"""The bytes really read, over the epochs' whole duration."""
THROUGHPUT = Quantity("bytes_per_s", "DLIO's throughput", format_rate, axis=RATE)
"""Samples a second times the configured size, which can exceed what any storage gave."""
OPERATIONS = Quantity("operations_per_s", "Operations/s", _three_digits, better=None)
EVAL_AU = Quantity("eval_au_percent", "Eval AU", AU.show)
EVAL_SAMPLES = Quantity("eval_samples_per_s", "Eval samples/s", SAMPLES.show)
SAVE_RATE = Quantity("save_bytes_per_s", "Checkpoint save", format_rate, axis=RATE)
LOAD_RATE = Quantity("load_bytes_per_s", "Checkpoint load", format_rate, axis=RATE)
READ_P50 = Quantity("read_p50_s", "Read latency p50", format_seconds, better=None)
READ_P99 = Quantity("read_p99_s", "Read latency p99", format_seconds, better=None)

STANDARD = (
    *(MAX_ACCELERATORS, AU, SAMPLES, THROUGHPUT, EVAL_AU, EVAL_SAMPLES),
    *(SAVE_RATE, LOAD_RATE, READ_P50, READ_P99, READ_RATE, OPERATIONS),
)
"""Every CSV has a column for these, whatever its results. A kind may define more."""
