"""Paired results in words: as terminal text, and as the first section of a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from string import ascii_uppercase

from raydlio.analysis.comparison import Comparison, is_pair
from raydlio.analysis.pairing import Pairing
from raydlio.output import findings
from raydlio.output.html.page import Command, Section, started, system_rows
from raydlio.output.plain_words import label_of, setting_shown
from raydlio.output.scorecard import Part, Scorecard, scorecard
from raydlio.output.scorecard_text import rows_text
from raydlio.output.text import table
from raydlio.results.view import Table, Verdict, View
from raydlio.units import counted

MAX_SYSTEMS = len(ascii_uppercase)
_METHOD = (
    "Each figure is the mean of its runs. Its range is a 95% interval from those runs, or from a "
    "single run's epochs or checkpoints, with an allowance for the noise that few runs cannot "
    "show. A system wins a row if its whole range is better than the runner-up's by more than "
    "{:g}%. Two figures are the same if their ranges keep them within that much of each other."
)
_LONGEST_VALUE = 60


def parts_of(found: Comparison) -> list[Part]:
    return [(pairing.name, pairing.summaries) for pairing in found.workloads]


def scorecard_of(found: Comparison, views: Sequence[View]) -> Scorecard:
    return scorecard(parts_of(found), system_names(views), found.tolerance_percent)


def in_words(found: Comparison, views: Sequence[View], card: Scorecard) -> Comparison:
    """With its summary, its notes and its text for the terminal."""
    names, short, pairings = system_names(views), card.short_names, found.workloads
    is_two = is_pair(views)
    alarm = "REGRESSION: " * (found.regressed and is_two)
    headline = card.headline if len(views) > 1 else views[0].verdict.headline
    loads = [] if is_two else list(findings.unequal_loads(pairings))
    said = [
        *findings.breakdowns(pairings, views, names),
        *[f"{headline}."] * (not is_two),
        *findings.against_first(pairings, views, names),
        *loads,
    ]
    standings = list(findings.against_first(pairings, views, short))
    if not is_two:  # The rows say enough, unless `--strict` needs a reason.
        is_reason = found.regressed or found.may_have_regressed
        standings = ["By all figures, also those that have no row:", *standings] * is_reason
    caveats = [
        *(each.text for each in card.caveats),
        *loads,
        *findings.notes(pairings, views, short),
    ]
    differing = [
        (each.key, _short(each.key, each.a), _short(each.key, each.b)) for each in found.config
    ]
    texts = (
        "\n".join([*findings.breakdowns(pairings, views, short), headline]),
        rows_text(card),
        alarm + "\n".join(standings or [f"{short[-1]} did not complete."] * bool(alarm)),
        as_text(Table("", ("Setting", *short), differing)) if is_two else "",
        "\n".join(f"note: {text}" for text in caveats),
        table([(n, v.result.results_path) for n, v in zip(card.names, views, strict=True)]),
    )
    return replace(
        found,
        summary=alarm + " ".join(said),
        notes=(*findings.remarks(pairings, views, names), *findings.notes(pairings, views, names)),
        text="\n\n".join(filter(None, texts)),
    )


def system_names(views: Sequence[View]) -> list[str]:
    """The labels where they tell the results apart, and else letters."""
    labels = [view.label for view in views]
    taken = [label or letter for letter, label in zip(ascii_uppercase, labels, strict=False)]
    return [
        label if label and taken.count(label) == 1 else " ".join(filter(None, (letter, label)))
        for letter, label in zip(ascii_uppercase, labels, strict=False)
    ]


def as_text(each: Table) -> str:
    return table([tuple(each.head), *each.rows]) if each.rows else ""


def side_by_side_section(
    found: Comparison, views: Sequence[View], card: Scorecard, more_tables: Sequence[Table]
) -> Section:
    names, pairings = card.short_names, found.workloads
    described = [
        {"Name": name, "Result": view.name, "Started": started(view), **dict(system_rows(view))}
        for name, view in zip(system_names(views), views, strict=True)
    ]
    facts = dict.fromkeys(key for each in described for key in each)
    settings = [
        (pairing.name, key, *("-" if v is None else setting_shown(key, v) for v in values))
        for pairing in pairings
        for key, values in pairing.settings.items()
    ]
    figures = [row for pairing in pairings for row in _figure_rows(pairing)]
    method = [(_METHOD.format(found.tolerance_percent),)]
    return Section(
        title="Storage comparison" if len(views) > 1 else views[0].title,
        facts=list(dict.fromkeys(started(view)[:10] for view in views)),
        alerts=list(findings.breakdowns(pairings, views, names)),
        verdict=Verdict("plain", card.headline if len(views) > 1 else views[0].verdict.headline),
        scorecard=card,
        systems=list(map(_in_brief, views)),
        notes=[*findings.unequal_loads(pairings), *findings.notes(pairings, views, names)],
        tables=[
            *more_tables,
            Table(
                "Systems", ("", *names), [(k, *(d.get(k, "") for d in described)) for k in facts]
            ),
            Table("All figures", ("Workload", "Figure", *names), figures, folded=True),
            Table("Settings that differ", ("Workload", "Setting", *names), settings, folded=True),
            Table("How figures are judged", ("",), method, folded=True),
        ],
        commands=[
            Command(f"To measure {name} again", line)
            for name, view in zip(names, views, strict=True)
            for line in view.commands
        ],
    )


def _in_brief(view: View) -> str:
    hosts = counted(view.num_hosts, "client host") if view.num_hosts else ""
    return " · ".join(filter(None, (*view.meta.values(), view.place, hosts)))


def _figure_rows(pairing: Pairing) -> Iterator[tuple[str, ...]]:
    scores = {s.key: s for each in pairing.summaries if each for s in each.scores}
    for key, any_score in scores.items():
        own = (pairing.score(system, key) for system in range(len(pairing.summaries)))
        cells = (s.text_with_range() + ", projected" * s.projected if s else "-" for s in own)
        yield (pairing.name, label_of(any_score.quantity), *cells)


def _short(key: str, value: object) -> str:
    text = "unset" if value is None else setting_shown(key, value)
    if len(text) <= _LONGEST_VALUE:
        return text
    return f"{text[: _LONGEST_VALUE // 2]}…{text[-_LONGEST_VALUE // 2 :]}"
