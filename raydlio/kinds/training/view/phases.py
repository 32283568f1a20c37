"""The verdict, figures, tiles and tables of training and evaluation, raydlio's or DLIO's."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from statistics import pstdev

from raydlio.kinds.training.figures import DlioFigures, Figures
from raydlio.output.plain_words import AU_IN_FULL, label_of
from raydlio.results.figures import (
    AU,
    EVAL_AU,
    EVAL_SAMPLES,
    READ_RATE,
    SAMPLES,
    THROUGHPUT,
    Figure,
)
from raydlio.results.view import Table, Tile, Verdict
from raydlio.units import format_seconds, three_digits

_LISTED_EPOCHS = 100
_LEAST_NOISE = 0.03
_READ_NOISE = 0.03  # The rate of reading also counts the wait for each epoch's first batch.


def au_verdict(train: DlioFigures) -> Verdict:
    if train.au_percent is None:
        return Verdict("broken", "The result has no accelerator utilization (AU)")
    headline = f"{AU_IN_FULL} {train.au_percent:.2f}%"
    if train.meets_au_bar is None:
        return Verdict("plain", headline)
    bar = "" if train.au_bar_percent is None else f" of {train.au_bar_percent:g}%"
    if train.meets_au_bar:
        return Verdict("good", f"{headline} meets the bar{bar}")
    return Verdict("poor", f"{headline} is below the bar{bar}")


def headline_figures(train: DlioFigures | None, evaluation: DlioFigures | None) -> list[Figure]:
    found: list[Figure] = []
    for phase, au, samples in ((train, AU, SAMPLES), (evaluation, EVAL_AU, EVAL_SAMPLES)):
        if not phase:
            continue
        epochs, noise = phase.epochs, paced_noise(phase)
        several, rates = len(epochs) > 1, [epoch.samples_per_s for epoch in epochs]
        rate, stdev = phase.samples_per_s, phase.samples_per_s_stdev if several else None
        au_stdev, shares = (
            phase.au_stdev_percent if several else None,
            [e.au_percent for e in epochs],
        )
        found += au.of(phase.au_percent, au_stdev, values=shares, noise=noise)
        if phase is train and isinstance(phase, Figures) and phase.bytes_read:
            read = [epoch.bytes_read / epoch.duration_s for epoch in phase.epochs]
            spread = pstdev(read) if several else None
            found += READ_RATE.of(
                phase.read_bytes_per_s, spread, values=read, noise=_READ_NOISE + noise
            )
        found += samples.of(rate, stdev, values=rates, noise=noise)
        if phase is train and rate and phase.bytes_per_s is not None:
            size = phase.bytes_per_s / rate
            sized = (each and each * size for each in rates)
            found += THROUGHPUT.of(
                phase.bytes_per_s, stdev and stdev * size, values=sized, noise=noise
            )
    return found


def paced_noise(phase: DlioFigures) -> float:
    """The compute time is the same in every run, so only the rest of the time is noisy."""
    waiting = 1 - (phase.au_percent or 0) / 100
    return _LEAST_NOISE + waiting * (READ_RATE.noise - _LEAST_NOISE)


def phase_tiles(figures: Sequence[Figure]) -> Iterator[Tile]:
    was_read = any(figure.quantity is READ_RATE for figure in figures)
    for wanted in (AU, READ_RATE if was_read else THROUGHPUT, SAMPLES, EVAL_AU):
        for quantity, value, stdev, *_ in figures:
            if quantity is wanted:
                note = "of one epoch" if stdev is None else f"± {quantity.show(stdev)} by epoch"
                yield Tile(label_of(quantity), quantity.show(value), note)


def epoch_tables(train: DlioFigures | None, evaluation: DlioFigures | None) -> Iterator[Table]:
    for title, phase in (("Epochs", train), ("Evaluations", evaluation)):
        if not phase:
            continue
        rows = [
            (
                str(epoch.epoch),
                "" if epoch.au_percent is None else f"{epoch.au_percent:.2f}%",
                "" if epoch.samples_per_s is None else three_digits(epoch.samples_per_s),
                "" if epoch.duration_s is None else format_seconds(epoch.duration_s),
            )
            for epoch in phase.epochs[:_LISTED_EPOCHS]
        ]
        is_cut = len(phase.epochs) > _LISTED_EPOCHS
        caption = f"The first {_LISTED_EPOCHS} of {len(phase.epochs):,}." if is_cut else ""
        yield Table(title, ("", "AU", "Samples/s", "Took"), rows, (1, 2, 3), caption, folded=True)
