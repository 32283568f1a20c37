"""The figures by which results are compared, charted and exported."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raydlio.units import MIB, format_rate, format_seconds, three_digits

KNOWN: dict[str, Quantity] = {}
"""Every quantity that has been defined so far, by its key."""
Bound = Literal["", "at least", "at most", "fewer than"]
Question = Literal["Raw speed", "Training", "Checkpoints", "Inference"]
"""What a buyer asks of a storage system, in the order of a page."""
_BRIEF_S = 0.8
TAIL_NOISE = 0.55
"""The `noise` of a high percentile, which a few requests decide."""
ESTIMATED = 0.05
"""The `slack` of a figure that was worked out from another."""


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
    """No smaller difference counts, such as one accelerator or a millisecond."""
    noise: float = 0.24
    """How far one run is taken to lie from the mean of many, as a natural logarithm. A comparison
    allows this much to a run that has no spread of its own, and less as the runs add up."""
    most: float = math.inf
    """What it cannot exceed."""
    is_secondary: bool = False
    """Whether it also improves when the storage is asked for less, as latency does."""
    grows_with: str = ""
    """The setting that holds the size of the work, for a time that grows with that."""
    chosen_by: tuple[str, str] | None = None
    """A setting that lists what to run, and the item without which this is not measured."""
    question: Question | None = None
    """The one that it answers on the first screen of a suite or a comparison."""

    def __post_init__(self) -> None:
        KNOWN.setdefault(self.key, self)

    def of(
        self,
        value: float | None,
        stdev: float | None = None,
        *,
        values: Iterable[float | None] = (),
        noise: float | None = None,
    ) -> list[Figure]:
        """No figure if it was not measured."""
        if value is None or not math.isfinite(value):
            return []
        known = tuple(each for each in values if each is not None and math.isfinite(each))
        return [Figure(self, value, stdev, known, noise)]


class Figure(NamedTuple):
    quantity: Quantity
    value: float
    stdev: float | None = None
    """Over the epochs or the checkpoints. None if there was only one, which shows no spread."""
    values: tuple[float, ...] = ()
    """Those of the epochs or the checkpoints."""
    noise: float | None = None
    """In place of the quantity's, where the run tells more."""
    bound: Bound = ""
    """Set if the true value was not found, and lies on this side of `value`."""
    confirmed: bool = True
    """False for a search's answer that passed only a short trial."""
    below: float | None = None
    """For "at least", a load that the storage failed, if one was tried."""
    subject: str = ""
    """What it is a figure of, such as "unet3d on H100" or "llama3-8b, 104.7 GiB"."""
    projected: bool = False
    """Whether it was worked out from smaller work than `subject`."""
    slack: float = 0.0
    """An error that all runs may share, which more runs do not narrow. A natural logarithm."""
    note: str = ""
    """What must be read with the number. It takes the place of a 0."""

    @property
    def is_exact(self) -> bool:
        return self.confirmed and not self.bound

    def times(self, factor: float, subject: str) -> Figure:
        """Projected to work that is so many times as large."""
        if math.isclose(factor, 1):
            return self._replace(subject=subject)
        return self._replace(
            value=factor * self.value,
            stdev=self.stdev and factor * self.stdev,
            values=tuple(factor * each for each in self.values),
            subject=subject,
            projected=True,
            slack=ESTIMATED,
        )

    def text(self) -> str:
        show = self.quantity.show
        is_spread = self.stdev is not None and not self.bound
        return self.qualified(show(self.value) + f" ± {show(self.stdev or 0)}" * is_spread)

    def qualified(self, number: str) -> str:
        if self.bound == "at least" and not self.value:
            return self.note or "none found"
        if self.note and not self.value:
            return self.note
        marks = ("not confirmed" * (not self.confirmed), self.note)
        return ", ".join(filter(None, (f"{self.bound} {number}".lstrip(), *marks)))


class _Unknown(Quantity):
    def __post_init__(self) -> None:
        """It must not take the key from a kind that is loaded later."""


def quantity_of(key: str) -> Quantity:
    """A saved figure's quantity. It is a plain number if its kind is not installed."""
    return KNOWN.get(key) or _Unknown(key, key, three_digits, None)


def transfer_noise(duration_s: float | None) -> float:
    """The `noise` of a transfer's rate or time. A brief one is at the mercy of the scheduler."""
    return Quantity.noise * min(3.0, max(1.0, _BRIEF_S / (duration_s or _BRIEF_S)))


PERCENT, RATE = ("%", 1.0), ("MiB/s", float(MIB))

MAX_ACCELERATORS = Quantity(
    "max_accelerators",
    "Accelerators fed",
    lambda count: f"{round(count, 1):,g}" if count >= 1 else f"{count:.2g}",
    axis=("", 1),
    step=1,
    noise=0.12,
    question="Training",
)
"""Whole accelerators, or the share of its need that a single one got."""
PEAK_RATE = Quantity("peak_read_bytes_per_s", "Peak throughput", format_rate, axis=RATE)
"""Of the trial of a search that read the fastest."""
AU = Quantity("au_percent", "AU", "{:.2f}%".format, axis=PERCENT, noise=0.1, most=100)
BUSY = Quantity(
    "busy_percent", "Busy", AU.show, axis=PERCENT, noise=0.1, most=100, question="Training"
)
"""Compute time over elapsed time, for the whole run."""
HEADROOM = Quantity(
    "headroom", "Headroom", lambda times: f"{three_digits(times)}x", is_secondary=True
)
"""How many times as long the reads could take before the loader has none left to start."""
SAMPLES = Quantity("samples_per_s", "Samples/s", three_digits)
READ_RATE = Quantity("read_bytes_per_s", "Throughput", format_rate, axis=RATE)
"""The bytes really read, over the epochs' whole duration."""
THROUGHPUT = Quantity("bytes_per_s", "DLIO's throughput", format_rate, axis=RATE)
"""Samples a second times the configured size, which can exceed what any storage gave."""
OPERATIONS = Quantity("operations_per_s", "Operations/s", three_digits, better=None)
EVAL_AU = Quantity("eval_au_percent", "Eval AU", AU.show, noise=0.1, most=100)
EVAL_SAMPLES = Quantity("eval_samples_per_s", "Eval samples/s", SAMPLES.show)
SAVE_RATE = Quantity("save_bytes_per_s", "Checkpoint save", format_rate, axis=RATE)
LOAD_RATE = Quantity("load_bytes_per_s", "Checkpoint load", format_rate, axis=RATE)
READ_P50 = Quantity(
    "read_p50_s", "Read latency p50", format_seconds, "lower", step=0.002, is_secondary=True
)
READ_P99 = Quantity(
    "read_p99_s",
    "Read latency p99",
    format_seconds,
    "lower",
    step=0.04,
    noise=TAIL_NOISE,
    is_secondary=True,
)
HITS = Quantity(
    "hit_percent", "Cache hits", "{:.1f}%".format, axis=PERCENT, step=1, noise=0.06, most=100
)
"""A miss spares the storage a read, so a side with fewer hits wins no other figure."""

STANDARD = (
    *(MAX_ACCELERATORS, AU, BUSY, READ_RATE, SAMPLES, THROUGHPUT, EVAL_AU, EVAL_SAMPLES),
    *(SAVE_RATE, LOAD_RATE, READ_P50, READ_P99, OPERATIONS),
)
"""Every CSV has a column for these, whatever its results. A kind may define more."""
