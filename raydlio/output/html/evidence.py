"""The section behind a scorecard's bar: the limit, what to try next, and the deciding run."""

from __future__ import annotations

from dataclasses import replace

from raydlio.output.html.page import Section, anchor, config_table, section
from raydlio.output.plain_words import in_sentence, label_of, limit_of
from raydlio.output.scorecard import headline_scores
from raydlio.results.summary import Score, Summary
from raydlio.results.troubles import describe, troubles
from raydlio.results.view import Table, Tile, Tone, Verdict, View
from raydlio.units import counted, format_bytes


def evidence_section(
    title: str, part: int, system: int, summary: Summary, run: View | None
) -> Section:
    """The figures are the summary's, as in the row. `run` adds its charts and tables."""
    shown = section(run) if run else None
    verdict = _verdict(summary)
    chosen = ""
    if shown and summary.runs > 1:
        which = "worst" if summary.short_runs else "middle"
        chosen = f"charts of the {which if summary.status == 'completed' else 'last'} one"
    elif run and run.parts:  # How a search came to its answer.
        verdict = replace(verdict, evidence=[run.verdict.headline, *verdict.evidence])
    elif not shown and summary.runs:
        gone = "There are no charts, since the folders of its runs were not found."
        verdict = replace(verdict, paragraphs=[*verdict.paragraphs, gone])
    data = f"{format_bytes(summary.data_bytes)} of data" if summary.data_bytes else ""
    runs = counted(summary.runs, "run") if summary.runs else ""
    facts = [summary.title, data, runs, chosen, *(shown.facts if shown else ())]
    first = headline_scores(summary.scores)
    return Section(
        title=title,
        anchor=anchor(part, system),
        facts=[fact for fact in facts if not (run and run.place and run.place in fact)],
        verdict=verdict,
        warnings=[each for each in summary.warnings if each not in troubles(summary.warnings)],
        tiles=[Tile(label_of(score.quantity), score.text(), _note(score)) for score in first],
        charts=shown.charts if shown else (),
        tables=[
            _other_figures([score for score in summary.scores if score not in first]),
            *(shown.tables if shown else [config_table(summary.settings)]),
        ],
        commands=shown.commands if shown and not summary.name else (),
    )


def _verdict(summary: Summary) -> Verdict:
    happened = [warning.message for warning in troubles(summary.warnings)]
    if summary.status != "completed":
        return Verdict("broken", summary.status.capitalize(), [summary.answer, *happened])
    limit, found = limit_of(summary), summary.diagnosis
    headline = f"Limit: {in_sentence(limit)}" if limit else "No limit was named"
    if happened:
        headline = f"Had {describe(summary.warnings)}. {headline}"
    tone: Tone = "poor" if happened else "plain"
    said = [*happened, summary.shortfall and f"{summary.shortfall}."]
    if not found:
        return Verdict(tone, headline, said)
    said += [found.summary, found.next_step and f"Try next: {found.next_step}"]
    return Verdict(tone, headline, list(dict.fromkeys(said)), found.evidence)


def _note(score: Score) -> str:
    span = score.range_text() and f"range {score.range_text()}"
    return "; ".join(filter(None, (span, "projected" * score.projected, score.subject)))


def _other_figures(scores: list[Score]) -> Table:
    rows = [(label_of(score.quantity), score.text(), score.range_text()) for score in scores]
    return Table("Other figures", ("Figure", "Value", "Range"), rows, (1, 2))
