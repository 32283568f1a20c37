"""The report: one HTML file that needs no network."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import Any, NamedTuple

import raydlio
from raydlio.output.html.bars import bar_of
from raydlio.output.plain_words import label_of, setting_shown
from raydlio.output.scorecard import Scorecard, scorecard_of_one
from raydlio.results.base import ResultWarning
from raydlio.results.view import Chart, Row, Table, Tile, Verdict, View
from raydlio.units import counted

MAX_SECTIONS = 24
"""Each has a bounded size, so the page has one too."""


class Command(NamedTuple):
    purpose: str
    line: str


@dataclass(frozen=True, kw_only=True)
class Section:
    title: str
    anchor: str = ""
    """Set for the evidence to which a scorecard's bar links."""
    facts: Sequence[str] = ()
    alerts: Sequence[str] = ()
    """What broke. It is said before the verdict."""
    verdict: Verdict
    scorecard: Scorecard | None = None
    systems: Sequence[str] = ()
    """A few words on each system of the scorecard."""
    notes: Sequence[str] = ()
    """These follow the scorecard's caveats."""
    warnings: Sequence[ResultWarning] = ()
    tiles: Sequence[Tile] = ()
    charts: Sequence[Chart] = ()
    tables: Sequence[Table] = ()
    commands: Sequence[Command] = ()


def section(view: View) -> Section:
    hosts = counted(view.num_hosts, "host") if view.num_hosts else ""
    plain_tiles = (Tile(label_of(figure.quantity), figure.text()) for figure in view.figures)
    parts = [each for each in view.summaries if each.name]
    return Section(
        title=view.title,
        facts=[hosts, view.place, started(view), view.name],
        verdict=view.verdict,
        warnings=view.result.warnings,
        tiles=list(plain_tiles if view.tiles is None else view.tiles),
        charts=list(view.charts),
        tables=[
            Table("System", ("", ""), system_rows(view)),
            *view.tables,
            config_table(view.settings, view.settings_caption),
        ],
        scorecard=scorecard_of_one(parts, view.label) if parts else None,
        commands=[Command("To measure it again", line) for line in view.commands],
    )


def config_table(settings: Mapping[str, Any], caption: str = "") -> Table:
    rows = [(key, setting_shown(key, each)) for key, each in settings.items() if each is not None]
    return Table("Config", ("Key", "Value"), rows, caption=caption, folded=True)


def anchor(part: int, system: int) -> str:
    return f"evidence-{part + 1}-{system + 1}"


def system_rows(view: View) -> list[Row]:
    return [*view.meta.items(), *view.system]


def started(view: View) -> str:
    return view.result.started_at[:19].replace("T", " ")


def page(first: Section, others: Sequence[Section], notes: Sequence[str], subject: str) -> str:
    """`others` are folded. `subject` tells what the page is a report of."""
    import jinja2

    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("raydlio.output.html"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
    )
    environment.policies["json.dumps_kwargs"] = {"separators": (",", ":"), "allow_nan": False}
    environment.tests["about_au"] = lambda text: bool(re.search(r"(?<!utilization \()\bAU\b", text))
    has_charts = any(each.charts for each in (first, *others))
    plotly = files("plotly").joinpath("package_data/plotly.min.js")
    return environment.get_template("report.html.j2").render(
        first=first,
        others=others,
        notes=notes,
        subject=subject,
        version=raydlio.__version__,
        anchors={each.anchor for each in others},
        anchor=anchor,
        bar_of=bar_of,
        plotly=plotly.read_text("utf-8") if has_charts else "",
    )
