"""The views of `find-max` and of a sweep, for training."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace

from raydlio.config.parsing.keys import flatten
from raydlio.config.spelling import spelt
from raydlio.kinds.training.search_result import MaxSearch, Sweep, TrainingSearch, TrainingTrial
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.kinds.training.sizing import sizing
from raydlio.kinds.training.user_loader.arguments import as_settings
from raydlio.kinds.training.view.summary import model_title, subject_of
from raydlio.output.html.overview import Point, scaling_charts
from raydlio.output.trials import trials_view, unconfirmed, with_answer
from raydlio.results.figures import (
    AU,
    BUSY,
    ESTIMATED,
    MAX_ACCELERATORS,
    PEAK_RATE,
    READ_RATE,
    SAMPLES,
    THROUGHPUT,
    Figure,
)
from raydlio.results.kinds import Kind
from raydlio.results.view import View
from raydlio.units import counted, format_rate

ACCELERATORS = "num_accelerators"
_SHARE = "the share of what it needs for the bar that one accelerator got"


def find_max_view(search: MaxSearch) -> View:
    loads = [trial.accelerators for trial in search.trials]
    view = _shared(search, "find-max")
    view = with_answer(view, search, MAX_ACCELERATORS, search.max_accelerators, loads)
    subject = subject_of(search.workload, search.accelerator_type)
    figures = [figure._replace(subject=subject) for figure in view.figures]
    if share := _share_of_one(search):
        figures = [figure._replace(value=share, slack=ESTIMATED) for figure in figures]
    peak = PEAK_RATE.of(
        max(filter(None, (t.read_bytes_per_s for t in search.trials)), default=None)
    )
    if search.is_lower_bound:
        peak = [figure._replace(bound="at least") for figure in peak]
    answer = _answer(search) + unconfirmed(view)
    footer = [("Accelerators fed", f"{figures[0].text()}: {_SHARE}")] if share else view.footer
    return replace(view, figures=figures, more_figures=peak, answer=answer, footer=footer)


def _share_of_one(search: MaxSearch) -> float | None:
    return None if search.max_accelerators else search.accelerators_fed


def _answer(search: MaxSearch) -> str:
    name = f"{search.accelerator_type.upper()} " if search.accelerator_type else ""
    if most := search.max_accelerators:
        return f"Feeds {'at least ' * search.is_lower_bound}{counted(most, f'{name}accelerator')}"
    if share := _share_of_one(search):
        amount = f"{'at least ' * search.is_lower_bound}{MAX_ACCELERATORS.show(share)}"
        return f"Feeds {amount} of one {name}accelerator"
    if search.limited_by == "time":
        fewest = counted(min(trial.accelerators for trial in search.trials), f"{name}accelerator")
        return f"Cannot feed {fewest}; there was no time to try fewer"
    one = next((each.busy_percent for each in search.trials[::-1] if each.accelerators == 1), None)
    return f"Cannot feed one {name}accelerator" + (f" (busy {one:.0f}% of the time)" if one else "")


def sweep_view(sweep: Sweep) -> View:
    view = _shared(sweep, f"sweep of {', '.join(sweep.keys)}", sweep.keys)
    if sweep.best is None:
        return view
    best = sweep.trials[sweep.best]
    swept = {key: value for key, value in best.settings.items() if key != ACCELERATORS}
    return replace(
        view,
        figures=_figures(best),
        settings={**view.settings, **swept, "ranks": best.accelerators},
        settings_caption="The settings are those of the best trial.",
    )


FIND_MAX = Kind(
    "find-max", MaxSearch, find_max_view, sizing=sizing, same_requests=("accelerator_type",)
)
SWEEP = Kind("sweep", Sweep, sweep_view)


def _shared(search: TrainingSearch, what: str, keys: Sequence[str] = ()) -> View:
    accelerator, points = search.accelerator_type, list(map(_point, search.trials))
    model = model_title(search.workload, accelerator)
    words, others = (
        list(filter(None, (model, accelerator, what))),
        [k for k in keys if k != ACCELERATORS],
    )
    head = (*others, "Accelerators", "AU", "Busy", "Throughput")
    return replace(
        trials_view(search, ", ".join(words), head, (_cells(t, others) for t in search.trials)),
        settings={"accelerator_type": accelerator, "data_dir": search.data_dir}
        | as_settings(search.loader_arguments)
        | flatten(search.workload),
        place=search.data_dir,
        heading=f"{model} on {accelerator}" if accelerator else model,
        charts=scaling_charts(points, search.au_bar_percent, ", ".join(keys) or None),
        method=search.method,
        series=" ".join(words),
    )


def _cells(trial: TrainingTrial, keys: Sequence[str]) -> tuple[str, ...]:
    return (
        *(_text(key, trial.settings.get(key)) for key in keys),
        f"{trial.accelerators:,}",
        "-" if trial.au_percent is None else f"{trial.au_percent:.2f}%",
        "-" if trial.busy_percent is None else BUSY.show(trial.busy_percent),
        _throughput(trial),
    )


def _text(key: str, value: object) -> str:
    return spelt(key, value, TrainingSettings.options())


def _throughput(trial: TrainingTrial) -> str:
    if trial.read_bytes_per_s is not None:
        return format_rate(trial.read_bytes_per_s)
    return "-" if trial.bytes_per_s is None else f"{format_rate(trial.bytes_per_s)} (DLIO's)"


def _figures(trial: TrainingTrial) -> list[Figure]:
    rates = SAMPLES.of(trial.samples_per_s) + THROUGHPUT.of(trial.bytes_per_s)
    shares = AU.of(trial.au_percent) + BUSY.of(trial.busy_percent)
    return shares + READ_RATE.of(trial.read_bytes_per_s or None) + rates


def _point(trial: TrainingTrial) -> Point:
    """Trials share a curve only if they differ in nothing but their size."""
    others = (
        f"{key.rpartition('.')[2]}={_text(key, value)}"
        for key, value in trial.settings.items()
        if key != ACCELERATORS
    )
    name = ", ".join(_text(*each) for each in trial.settings.items()) or str(trial.accelerators)
    figures = {figure.quantity: figure.value for figure in _figures(trial)}
    return Point(", ".join(others) or "Trials", trial.accelerators, name, figures)
