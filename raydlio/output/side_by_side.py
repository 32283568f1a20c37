"""Paired results in words: as terminal text, and as the first section of a page."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from string import ascii_uppercase

from raydlio.output.html.page import Section, started, system_rows
from raydlio.output.pairing import Contrast, Pairing
from raydlio.output.scorecard import Line, card_of, score_charts
from raydlio.output.text import table
from raydlio.results.view import Table, Verdict, View, setting_text
from raydlio.units import counted

MAX_SYSTEMS = len(ascii_uppercase)
METHOD = (
    "A figure with ± is the mean of several runs, and its 95% interval. A difference is real "
    "only if the intervals lie apart and it exceeds the tolerance of {:g}%. One run each shows no "
    "noise, so no difference can then be called real: use --repeat, or a longer suite."
)
_FINDINGS = {
    "better": "better, beyond the noise",
    "worse": "worse, beyond the noise",
    "within_noise": "within the noise",
    "noise_unknown": "noise unknown",
    "lower_bound": "inconclusive: something other than the storage limited the lower one",
    "not_judged": "",
}


def system_names(views: Sequence[View]) -> list[str]:
    """The labels where they tell the results apart, and else letters."""
    labels = [view.label for view in views]
    taken = [label or letter for letter, label in zip(ascii_uppercase, labels, strict=False)]
    return [
        label if label and taken.count(label) == 1 else " ".join(filter(None, (letter, label)))
        for letter, label in zip(ascii_uppercase, labels, strict=False)
    ]


def conclusion(pairings: Sequence[Pairing], names: Sequence[str]) -> str:
    sentences = []
    for system, name in list(enumerate(names))[1:]:
        found: dict[str, list[str]] = {"better": [], "worse": [], "mixed": []}
        own = [
            (p, [c for c in p.contrasts if (c.baseline, c.system) == (0, system)]) for p in pairings
        ]
        for pairing, contrasts in own:
            if real := {c.finding for c in contrasts} & {"better", "worse"}:
                found["mixed" if len(real) > 1 else real.pop()].append(pairing.name)
        if parts := [f"{word} at {', '.join(each)}" for word, each in found.items() if each]:
            sentences.append(f"Against {names[0]}, {name} is {'; '.join(parts)}.")
        elif any(contrasts for _, contrasts in own):
            sentences.append(f"No difference between {names[0]} and {name} is shown to be real.")
        else:
            sentences.append(f"{names[0]} and {name} completed no workload in common.")
    return " ".join(sentences)


def notes(pairings: Sequence[Pairing], names: Sequence[str]) -> Iterator[str]:
    for pairing in pairings:
        if len({each.method for each in pairing.summaries if each and each.method}) > 1:
            yield f"Warning: {pairing.name} was measured by different methods, which can move it."
        for name, summary in zip(names, pairing.summaries, strict=True):
            if summary and summary.status != "completed":
                yield f"{name} did not complete {pairing.name}: {summary.answer.splitlines()[0]}"
            elif summary and summary.warnings:
                codes = ", ".join(warning.code for warning in summary.warnings)
                yield f"{name} warns in {pairing.name}: {codes}."


def tables(pairings: Sequence[Pairing], names: Sequence[str]) -> list[Table]:
    settings = [
        (pairing.name, key, *("-" if value is None else setting_text(value) for value in values))
        for pairing in pairings
        for key, values in pairing.settings.items()
    ]
    figures = [row for pairing in pairings for row in _figure_rows(pairing, names)]
    return [
        Table("Figures", ("Workload", "Figure", *names, "Difference"), figures),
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
        verdict=Verdict("broken" if is_broken else "plain", summary),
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
            f"{names[c.system]}: " * (len(names) > 2) + _change(c)
            for c in pairing.contrasts
            if c.figure == key
        )
        cells = (score.text() if score else "-" for score in own)
        yield (pairing.name, any_score.quantity.label, *cells, "; ".join(changes))


def _change(contrast: Contrast) -> str:
    percent = contrast.change_percent
    parts = ("" if percent is None else f"{percent:+,.0f}%", _FINDINGS[contrast.finding])
    return ", ".join(filter(None, parts))


def _is_headline(pairing: Pairing, contrast: Contrast) -> bool:
    score = pairing.score(contrast.baseline, contrast.figure)
    return bool(score and score.quantity.axis and contrast.change_percent is not None)


def _sentence(pairing: Pairing, contrast: Contrast, names: Sequence[str]) -> str:
    score = pairing.score(contrast.baseline, contrast.figure)
    assert score
    return f"{score.quantity.label} of {names[contrast.system]}: {_change(contrast)}."
