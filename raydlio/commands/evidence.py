"""Finds the run behind each bar of a scorecard, in the folders of the results."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace

from raydlio.errors import UsageError
from raydlio.output.html.evidence import evidence_section
from raydlio.output.html.page import Section
from raydlio.output.scorecard import Part
from raydlio.results.files import Saved, find_saved
from raydlio.results.kinds import view_of
from raydlio.results.loading import load, load_to_show
from raydlio.results.storage_process import StorageProcess
from raydlio.results.summary import Summary, deciding
from raydlio.results.view import View
from raydlio.studies.repeat import Runs

_DETAIL_BYTES = 3_000_000  # With plotly.js and the markup, that keeps a page under 10 MB.


def evidence_sections(
    parts: Sequence[Part],
    views: Sequence[View],
    names: Sequence[str],
    store: StorageProcess,
    notes: list[str],
) -> Iterator[Section]:
    """One for each part of each system. `views` that stand for one run must have their tables."""
    used_bytes = left_out = 0
    for number, (name, summaries) in enumerate(parts):
        for system, summary in enumerate(summaries):
            if not summary:
                continue
            title = " · ".join(filter(None, (name, names[system])))
            run = _deciding_run(views[system], summary, store)
            section = evidence_section(title, number, system, summary, run)
            used_bytes += len(repr((section.charts, section.tables)))
            if used_bytes > _DETAIL_BYTES:
                section, left_out = replace(section, charts=(), tables=()), left_out + 1
            yield section
    if left_out:
        notes.append(
            f"To keep the page small, the last {left_out:,} sections of evidence have no charts or "
            "tables. Report on a result by itself to see them."
        )


def _deciding_run(view: View, summary: Summary, store: StorageProcess) -> View | None:
    """None if the result was saved or copied without its runs."""
    if not isinstance(view.result, Runs):
        return view
    paths = view.result.paths_of(summary.name)
    try:
        saved = [each for path in paths if (each := _saved_at(path, store))]
        if not saved or len(saved) < len(paths):
            return None
        views = [view_of(load_to_show(each)) for each in saved]
        chosen = deciding(views) if summary.status == "completed" else len(views) - 1
        return view_of(load(saved[chosen]))
    except UsageError:
        return None


def _saved_at(path: str, store: StorageProcess) -> Saved | None:
    return min(find_saved(path, store), key=lambda saved: len(saved.folder), default=None)
