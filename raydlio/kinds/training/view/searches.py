"""The views of `find-max` and of a sweep, for training."""

from __future__ import annotations

from dataclasses import replace

from raydlio.config.parsing.keys import flatten
from raydlio.kinds.training.search_result import MaxSearch, Sweep, TrainingSearch, TrainingTrial
from raydlio.kinds.training.view.summary import model_title
from raydlio.output.html.overview import Point, scaling_charts
from raydlio.output.text import table
from raydlio.results.figures import (
    AU,
    MAX_ACCELERATORS,
    PEAK_RATE,
    READ_RATE,
    SAMPLES,
    THROUGHPUT,
    Figure,
)
from raydlio.results.kinds import Kind
from raydlio.results.view import Table, Verdict, View, setting_text
from raydlio.runner.trials import describe_settings
from raydlio.units import counted, format_rate

ACCELERATORS = "num_accelerators"
NOT_CONFIRMED = "Only a short trial passed. Raise --trial-seconds."


def find_max_view(search: MaxSearch) -> View:
    view = _shared(search, "find-max", None)
    is_unconfirmed = bool(search.max_accelerators) and not search.confirmed
    rates = [trial.read_bytes_per_s for trial in search.trials]
    caveats = [f"Not confirmed. {NOT_CONFIRMED}"] * is_unconfirmed
    return replace(
        view,
        verdict=Verdict("plain" if search.max_accelerators else "poor", search.summary, caveats),
        figures=MAX_ACCELERATORS.of(search.max_accelerators),
        more_figures=PEAK_RATE.of(max(filter(None, rates), default=None)),
        answer=_answer(search),
        diagnosis=search.diagnosis,
        footer=[("Not confirmed", NOT_CONFIRMED)] * is_unconfirmed,
        limited_by=search.limited_by,
        is_lower_bound=search.is_lower_bound,
    )


def _answer(search: MaxSearch) -> str:
    name = f"{search.accelerator_type.upper()} " if search.accelerator_type else ""
    if most := search.max_accelerators:
        return f"Feeds {'at least ' * search.is_lower_bound}{counted(most, f'{name}accelerator')}"
    if search.limited_by == "time":
        fewest = counted(min(trial.accelerators for trial in search.trials), f"{name}accelerator")
        return f"Cannot feed {fewest}; there was no time to try fewer"
    one = next((each.busy_percent for each in search.trials[::-1] if each.accelerators == 1), None)
    return f"Cannot feed one {name}accelerator" + (f" (busy {one:.0f}% of the time)" if one else "")


def sweep_view(sweep: Sweep) -> View:
    keys = ", ".join(sweep.keys)
    view = _shared(sweep, f"sweep of {keys}", keys)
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


FIND_MAX = Kind("find-max", MaxSearch, find_max_view)
SWEEP = Kind("sweep", Sweep, sweep_view)


def _shared(search: TrainingSearch, what: str, swept: str | None) -> View:
    accelerator = search.accelerator_type
    model = model_title(search.workload, accelerator)
    chosen = {"accelerator_type": accelerator, "data_dir": search.data_dir}
    head = ("Accelerators", "AU", "Sustained", "Throughput")
    on_page, printed = [], [("TRIAL", *map(str.upper, head), "BOTTLENECK", "")]
    for number, trial in enumerate(search.trials, 1):
        cells, bottleneck = (str(number), *_cells(trial)), trial.diagnosis.bottleneck
        values = ", ".join(f"{key}={setting_text(v)}" for key, v in trial.settings.items())
        on_page.append((*cells, trial.outcome, bottleneck, values))
        remark = "confirming" if trial.confirming else describe_settings(trial.settings)
        printed.append((*cells, bottleneck, remark))
    return View(
        result=search,
        title=", ".join(filter(None, (model, accelerator, what))),
        verdict=Verdict(
            "plain" if any(t.passed for t in search.trials) else "poor", search.summary
        ),
        settings=chosen | flatten(search.workload),
        place=search.data_dir,
        heading=f"{model} on {accelerator}" if accelerator else model,
        preface=f"{table(printed, '  ')}\n" if search.trials else "",
        tiles=(),
        charts=scaling_charts(list(map(_point, search.trials)), search.au_bar_percent, swept),
        tables=[Table("Trials", ("", *head, "Outcome", "Bottleneck", ""), on_page, range(1, 5))],
        method=search.method,
        series=" ".join(filter(None, (model, accelerator, what))),
        parts=[trial.results_path for trial in search.trials],
    )


def _cells(trial: TrainingTrial) -> tuple[str, ...]:
    return (
        f"{trial.accelerators:,}",
        "-" if trial.au_percent is None else f"{trial.au_percent:.2f}%",
        "-" if trial.sustained_percent is None else f"{trial.sustained_percent:.1f}%",
        _throughput(trial),
    )


def _throughput(trial: TrainingTrial) -> str:
    if trial.read_bytes_per_s is not None:
        return format_rate(trial.read_bytes_per_s)
    return "-" if trial.bytes_per_s is None else f"{format_rate(trial.bytes_per_s)} (DLIO's)"


def _figures(trial: TrainingTrial) -> list[Figure]:
    rates = SAMPLES.of(trial.samples_per_s) + THROUGHPUT.of(trial.bytes_per_s)
    return AU.of(trial.au_percent) + READ_RATE.of(trial.read_bytes_per_s or None) + rates


def _point(trial: TrainingTrial) -> Point:
    """Trials share a curve only if they differ in nothing but their size."""
    others = (
        f"{key.rpartition('.')[2]}={setting_text(value)}"
        for key, value in trial.settings.items()
        if key != ACCELERATORS
    )
    name = ", ".join(map(setting_text, trial.settings.values())) or str(trial.accelerators)
    figures = {figure.quantity: figure.value for figure in _figures(trial)}
    return Point(", ".join(others) or "Trials", trial.accelerators, name, figures)
