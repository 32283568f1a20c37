"""A result as terminal text."""

from __future__ import annotations

from raydlio.output.text import table
from raydlio.results.base import Outcome
from raydlio.results.kinds import view_of


def status_text(status: str) -> str:
    """Anything but success stands out."""
    return status if status == "completed" else status.upper()


def summary(result: Outcome) -> str:
    view = view_of(result)
    figures = () if view.preface else view.figures
    rows = list(view.rows or ((figure.quantity.label, figure.text()) for figure in figures))
    if diagnosis := view.diagnosis:
        causes = ", and ".join((diagnosis.bottleneck, *diagnosis.also))
        rows.append(("Bottleneck", f"{causes}. {diagnosis.summary}"))
        rows += (("" if i else "Evidence", fact) for i, fact in enumerate(diagnosis.evidence))
        if diagnosis.next_step:
            rows.append(("Try next", diagnosis.next_step))
    lines = [
        f"{view.heading or view.title}: {status_text(result.status)}",
        f"{view.verdict.headline}\n" if result.status == "completed" or view.summaries else "",
        view.preface,
        table([*rows, *view.footer, ("Results", result.results_path)], "  "),
        *(f"warning [{warning.code}]: {warning.message}" for warning in result.warnings),
    ]
    return "\n".join(filter(None, lines))
