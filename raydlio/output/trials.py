"""What the views of all searches and sweeps share."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from dataclasses import replace

from raydlio.output.plain_words import cause_text
from raydlio.output.text import table
from raydlio.results.figures import Bound, Figure, Quantity
from raydlio.results.search import LimitSearch, Search
from raydlio.results.view import Table, Verdict, View

_NOT_CONFIRMED = "It passed one trial, and no confirming trial."


def trials_view(
    search: Search, title: str, head: Sequence[str], cells: Iterable[Sequence[str]]
) -> View:
    """`cells` has a row under `head` for each trial."""
    head = ("Trial", *head, "Outcome", "Bottleneck")
    rows = [
        (str(number), *own, trial.outcome, trial.diagnosis.bottleneck)
        for number, (trial, own) in enumerate(zip(search.trials, cells, strict=True), 1)
    ]
    return View(
        result=search,
        title=title,
        verdict=Verdict(
            "plain" if any(t.passed for t in search.trials) else "poor", search.summary
        ),
        preface=f"{table([tuple(map(str.upper, head)), *rows], '  ')}\n" if rows else "",
        tiles=(),
        tables=[
            Table(
                "Trials", head, [(*r[:-1], cause_text(r[-1])) for r in rows], range(len(head) - 2)
            )
        ],
        parts=[trial.results_path for trial in search.trials],
    )


def with_answer(
    view: View, search: LimitSearch, quantity: Quantity, most: float | None, loads: Sequence[float]
) -> View:
    """`most` is the highest load that the search found, and `loads` are those of its trials."""
    caveats = [_NOT_CONFIRMED] if most and not search.confirmed else []
    said = [f"Not confirmed. {caveat}" for caveat in caveats]
    headline = search.summary_without_answer() if most == 0 else search.summary
    return replace(
        view,
        verdict=Verdict("plain" if most else "poor", headline, said),
        figures=[] if most is None else [_answer(search, quantity, most, loads)],
        diagnosis=search.diagnosis,
        footer=[("Not confirmed", caveat) for caveat in caveats],
        limited_by=search.limited_by,
        is_lower_bound=search.is_lower_bound,
    )


def unconfirmed(view: View) -> str:
    """What ends the answer of a search that `with_answer` has described."""
    return ", not confirmed" * any(not figure.confirmed for figure in view.figures)


def _answer(search: LimitSearch, quantity: Quantity, most: float, loads: Sequence[float]) -> Figure:
    smallest = min(loads, default=1)
    if not most and (smallest != 1 or search.limited_by == "time"):
        return Figure(quantity, smallest, bound="fewer than")
    bound: Bound = "at least" if search.is_lower_bound else ""
    too_high = (
        load
        for load, trial in zip(loads, search.trials, strict=True)
        if bound and load > most and not trial.passed and trial.diagnosis.blames_storage
    )
    confirmed = search.confirmed or not most
    return Figure(
        quantity, most, bound=bound, confirmed=confirmed, below=min(too_high, default=None)
    )
