"""Paired results in words: as terminal text, and as the first section of a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from string import ascii_uppercase

from raydlio.analysis.comparison import Comparison, is_pair
from raydlio.analysis.pairing import Pairing, SystemRatio
from raydlio.output import findings
from raydlio.output.html.page import Section, started, system_rows
from raydlio.output.scorecard import Line, card_of, score_charts
from raydlio.output.text import table
from raydlio.results.view import Table, Verdict, View, setting_text
from raydlio.units import counted

MAX_SYSTEMS = len(ascii_uppercase)
METHOD = (
    "A figure with ± is the mean of several runs, and its 95% interval. A ratio's interval comes "
    "from each side's own runs, or a single run's epochs or checkpoints, with an allowance for the "
    "noise that few runs cannot show. Two figures are the same if that interval lies inside the "
    "tolerance of {:g}%, and differ if it lies outside. All else is inconclusive."
)
_LONGEST_VALUE = 60


def in_words(found: Comparison, views: Sequence[View]) -> Comparison:
    """With its summary, its notes and its text for the terminal."""
    names, pairings = system_names(views), found.workloads
    summary = findings.summary(found, views, names) or views[0].verdict.headline
    notes = tuple(findings.notes(pairings, views, names))
    listed = table([(n, v.title, v.result.results_path) for n, v in zip(names, views, strict=True)])
    figures, settings = tables(pairings, names)
    texts = [as_text(figures), as_text(settings)]
    if is_pair(views):
        rows = [(each.key, _short(each.a), _short(each.b)) for each in found.config]
        texts = [
            as_text(Table("", figures.head[1:], [row[1:] for row in figures.rows])),
            as_text(Table("", ("Setting", *names), rows)) or "No setting differs.",
        ]
    noted = "\n".join(f"note: {text}" for text in notes)
    text = "\n\n".join(filter(None, (summary, listed, *texts, noted)))
    return replace(found, summary=summary, notes=notes, text=text)


def system_names(views: Sequence[View]) -> list[str]:
    """The labels where they tell the results apart, and else letters."""
    labels = [view.label for view in views]
    taken = [label or letter for letter, label in zip(ascii_uppercase, labels, strict=False)]
    return [
        label if label and taken.count(label) == 1 else " ".join(filter(None, (letter, label)))
        for letter, label in zip(ascii_uppercase, labels, strict=False)
    ]


def tables(pairings: Sequence[Pairing], names: Sequence[str]) -> list[Table]:
    settings = [
        (pairing.name, key, *("-" if value is None else setting_text(value) for value in values))
        for pairing in pairings
        for key, values in pairing.settings.items()
    ]
    figures = [row for pairing in pairings for row in _figure_rows(pairing, names)]
    return [
        Table("Figures", ("Workload", "Figure", *names, f"Ratio to {names[0]}"), figures),
        Table("Settings that differ", ("Workload", "Setting", *names), settings),
    ]


def as_text(each: Table) -> str:
    return table([tuple(each.head), *each.rows]) if each.rows else ""


def side_by_side_section(
    views: Sequence[View],
    pairings: Sequence[Pairing],
    summary: str,
    tolerance_percent: float,
    more_tables: Sequence[Table],
) -> Section:
    names = system_names(views)
    described = [
        {"Result": view.name, "Started": started(view), **dict(system_rows(view))} for view in views
    ]
    facts = dict.fromkeys(key for each in described for key in each)
    is_broken = any(view.result.status != "completed" for view in views)
    headline, stop, rest = summary.partition(". ")
    lines = [
        Line(
            pairing.name,
            next(each.workload for each in pairing.summaries if each),
            list(zip(names, map(card_of, pairing.summaries), strict=True)),
            [_sentence(pairing, c, names) for c in pairing.contrasts if _is_headline(pairing, c)],
        )
        for pairing in pairings
    ]
    return Section(
        title=" · ".join(names) if any(v.label for v in views) else counted(len(views), "result"),
        verdict=Verdict("broken" if is_broken else "plain", headline + stop.strip(), [rest]),
        scorecard=lines,
        charts=list(
            score_charts([(n, [p.summaries[i] for p in pairings]) for i, n in enumerate(names)])
        ),
        tables=[
            *more_tables,
            *tables(pairings, names),
            Table(
                "Systems", ("", *names), [(k, *(d.get(k, "") for d in described)) for k in facts]
            ),
            Table("Method", ("",), [(METHOD.format(tolerance_percent),)]),
        ],
        commands=[command for view in views for command in view.commands],
    )


def _figure_rows(pairing: Pairing, names: Sequence[str]) -> Iterator[tuple[str, ...]]:
    scores = {s.key: s for each in pairing.summaries if each for s in each.scores}
    for key, any_score in scores.items():
        own = (pairing.score(system, key) for system in range(len(names)))
        changes = (
            f"{names[c.system]}: " * (len(names) > 2) + findings.cell(c)
            for c in pairing.contrasts
            if c.figure == key
        )
        cells = (score.text() if score else "-" for score in own)
        yield (pairing.name, any_score.quantity.label, *cells, "; ".join(changes))


def _is_headline(pairing: Pairing, ratio: SystemRatio) -> bool:
    score = pairing.score(ratio.baseline, ratio.figure)
    return bool(score and (score.quantity.axis or ratio.finding in ("better", "worse")))


def _sentence(pairing: Pairing, ratio: SystemRatio, names: Sequence[str]) -> str:
    score = pairing.score(ratio.baseline, ratio.figure)
    assert score
    return f"{score.quantity.label} of {names[ratio.system]}: {findings.cell(ratio)}."


def _short(value: object) -> str:
    text = "unset" if value is None else setting_text(value)
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[: _LONGEST_VALUE // 2]}…{text[-_LONGEST_VALUE // 2 :]}"
