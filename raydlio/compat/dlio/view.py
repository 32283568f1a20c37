"""The view of a result that DLIO itself wrote."""

from __future__ import annotations

from collections.abc import Iterator
from dataclasses import replace
from itertools import chain

from raydlio.compat.dlio.result import DlioResult, load_dlio
from raydlio.config.parsing.keys import flatten
from raydlio.kinds.checkpoint import view as checkpoints
from raydlio.kinds.training.view import binning, phases, step_charts
from raydlio.kinds.training.view.summary import heading
from raydlio.output.html import plotting as plot
from raydlio.results.kinds import Kind, with_warnings
from raydlio.results.view import Chart, View
from raydlio.units import MIB

_NO_DIAGNOSIS = "These are DLIO's own figures. It records too little for a diagnosis."


def view(result: DlioResult) -> View:
    settings, train, saves = flatten(result.workload), result.train, result.checkpoint
    model = str(settings.get("model.name", ""))
    figures = phases.headline_figures(train, result.eval) + checkpoints.checkpoint_figures(saves)
    if train and train.au_percent is not None:
        verdict, series = phases.au_verdict(train), ("DLIO", model)
    else:
        verdict, series = checkpoints.checkpoint_verdict(saves), ("DLIO", f"{model} checkpoints")
    return View(
        result=result,
        title=heading(f"DLIO's {model or 'result'}", None, result.ranks),
        verdict=replace(with_warnings(verdict, result.warnings), paragraphs=[_NO_DIAGNOSIS]),
        figures=figures,
        settings={"ranks": result.ranks, "num_hosts": result.num_hosts, **settings},
        settings_are_partial=True,
        settings_caption="Only the settings that DLIO's files state are known.",
        ranks=result.ranks,
        num_hosts=result.num_hosts,
        tiles=chain(
            phases.phase_tiles(figures), checkpoints.checkpoint_tiles(saves) if saves else ()
        ),
        charts=_charts(result),
        tables=phases.epoch_tables(train, result.eval),
        series=" ".join(" ".join(series).split()),
        au_bar_percent=train.au_bar_percent if train else None,
        method="DLIO itself" if train else "",
    )


DLIO = Kind("dlio", DlioResult, view, load_dlio)


def _charts(result: DlioResult) -> Iterator[Chart]:
    if result.train:
        yield from step_charts.epoch_charts(result.train)
    if steps := step_charts.training_steps(result.steps):
        bins = binning.by_step(steps, result.ranks)
        yield step_charts.step_split(bins, " DLIO does not record the barrier.")
        yield step_charts.heat_map(bins, result.host_by_rank)
    if not (saves := result.checkpoint):
        return
    if saves.saves_bytes_per_s or saves.loads_bytes_per_s:
        yield from checkpoints.rate_charts(saves.saves_bytes_per_s, saves.loads_bytes_per_s)
    else:  # A summary alone has only the means.
        means = plot.numbers([saves.save_bytes_per_s, saves.load_bytes_per_s], MIB)
        data = [plot.bars("Mean", ["Save", "Load"], means, [plot.GREEN, plot.BLUE])]
        yield plot.chart("Checkpoints", "The mean over all.", data, {}, plot.rate_axis())
