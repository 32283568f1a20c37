"""How a search and a sweep are shown, for a kind that has no record of its own for them."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from raydlio.config.settings import Option
from raydlio.config.spelling import spelt
from raydlio.output.html import plotting as plot
from raydlio.output.trials import trials_view, unconfirmed, with_answer
from raydlio.results.figures import Figure, Quantity, quantity_of
from raydlio.results.kinds import Kind, find_kind
from raydlio.results.search import FigureTrial, LoadSearch, SettingSweep
from raydlio.results.view import Chart, View
from raydlio.runner.benchmark import Benchmark
from raydlio.units import three_digits

MAX_LOAD = Quantity("max_load", "Highest load", three_digits, axis=("", 1), noise=0.16)
_MOST_COLUMNS = 3


def search_view(search: LoadSearch) -> View:
    view, most = _shared(search, [search.setting], "find-max"), search.max_load
    held = f"{search.setting}={most or 0:,.6g}{' or more' * search.is_lower_bound}"
    settings = {key: value for key, value in search.settings.items() if key != search.setting}
    loads = [trial.settings[search.setting] for trial in search.trials]
    view = with_answer(view, search, MAX_LOAD, most, loads)
    least = f" with {search.setting}={min(loads, default=1):,.6g}"
    answer = f"Holds {search.bar} with {held}" if most else f"Cannot hold {search.bar}{least}"
    return replace(
        view,
        answer=answer + unconfirmed(view),
        settings={**settings, "bar": search.bar},
    )


def sweep_view(sweep: SettingSweep) -> View:
    view = _shared(sweep, sweep.keys, f"sweep of {', '.join(sweep.keys)}")
    if sweep.best is None:
        return view
    best = sweep.trials[sweep.best]
    return replace(
        view,
        figures=[Figure(quantity_of(key), value) for key, value in best.figures.items()],
        settings={**sweep.settings, **best.settings},
        settings_caption="The settings are those of the best trial.",
    )


FIND_MAX_LOAD = Kind("find-max-load", LoadSearch, search_view)
SETTING_SWEEP = Kind("setting-sweep", SettingSweep, sweep_view)


def _shared(search: LoadSearch | SettingSweep, keys: Sequence[str], what: str) -> View:
    kind = find_kind(search.of)  # Its module defines the figures' quantities.
    options = kind.settings.options() if isinstance(kind, Benchmark) else {}
    trials = search.trials
    quantities = [quantity_of(key) for key in dict.fromkeys(k for t in trials for k in t.figures)]
    shown = quantities[:_MOST_COLUMNS]
    cells = (
        (
            *(_value_text(key, trial.settings[key], options) for key in keys),
            *(q.show(trial.figures[q.key]) if q.key in trial.figures else "-" for q in shown),
        )
        for trial in trials
    )
    return replace(
        trials_view(search, f"{search.of}, {what}", (*keys, *(q.label for q in shown)), cells),
        place=search.place,
        charts=_charts(trials, quantities, keys, options),
        series=f"{search.of} {what}",
    )


def _value_text(key: str, value: object, options: Mapping[str, Option]) -> str:
    return spelt(key, float(f"{value:.6g}") if isinstance(value, float) else value, options)


def _charts(
    trials: Sequence[FigureTrial],
    quantities: Sequence[Quantity],
    keys: Sequence[str],
    options: Mapping[str, Option],
) -> Iterator[Chart]:
    names = [
        ", ".join(_value_text(*each, options) for each in trial.settings.items())
        for trial in trials
    ]
    along = plot.axis(plot.label(", ".join(keys)), **plot.named_axis(names or [""]))
    for quantity in quantities:
        if axis := quantity.axis:
            values = plot.numbers((trial.figures.get(quantity.key) for trial in trials), axis[1])
            data = [
                plot.bars(plot.label(quantity.label), list(range(len(names))), values, plot.BLUE)
            ]
            yield plot.chart(quantity.label, "", data, along, plot.rate_axis(axis[0]))
