"""`compare`: how results differ, and whether by more than noise."""

from __future__ import annotations

from dataclasses import replace

from raydlio.analysis.comparison import Comparison, compare_results
from raydlio.commands.published import beside_published, published_table
from raydlio.commands.report import only_result
from raydlio.config.locations import PathLike
from raydlio.errors import UsageError
from raydlio.output import destination, side_by_side
from raydlio.output.html import page
from raydlio.results.base import Outcome
from raydlio.results.kinds import view_of
from raydlio.results.loading import Variables, load_to_show, open_store
from raydlio.results.summary import summaries_of
from raydlio.units import counted

TOLERANCE_PERCENT = 5.0


def compare(
    a: PathLike | Outcome,
    b: PathLike | Outcome | None = None,
    *others: PathLike | Outcome,
    tolerance: float = TOLERANCE_PERCENT,
    html: PathLike | None = None,
    published: PathLike | None = None,
    env: Variables = (),
    env_file: PathLike | None = None,
) -> Comparison:
    """Results, or their paths, against the baseline `a`. `tolerance` is in percent of A.

    `html` is a page to write. `published` is a folder of MLPerf Storage results to set beside them.
    """
    if not (isinstance(tolerance, int | float) and 0 <= tolerance <= 100):
        raise UsageError(f"--tolerance is {tolerance!r}", "Give a percentage from 0 to 100.")
    given = [each for each in (a, b, *others) if each is not None]
    if not len(given) + (published is not None) >= 2 or len(given) > side_by_side.MAX_SYSTEMS:
        raise UsageError(
            f"compare was given {counted(len(given), 'result')}",
            f"Give 2 to {side_by_side.MAX_SYSTEMS}, or one and --published FOLDER.",
        )
    with open_store(env, env_file) as store:
        views = [
            view_of(r if isinstance(r, Outcome) else load_to_show(only_result(r, store)))
            for r in given
        ]
        inputs = [view.result.results_path for view in views]
        html_path = destination.checked({"--html": html}, inputs).get("--html")
        found = side_by_side.in_words(compare_results(views, tolerance), views)
        names, tables = side_by_side.system_names(views), []
        if published is not None:
            notes: list[str] = []
            ours = [
                (n, s) for n, view in zip(names, views, strict=True) for s in summaries_of(view)
            ]
            entries = beside_published(published, ours, notes)
            tables = [published_table(entries)]
            parts = [found.text, side_by_side.as_text(tables[0]), *notes]
            text = "\n\n".join(filter(None, parts))
            found = replace(found, published=entries, notes=(*found.notes, *notes), text=text)
        if html_path:
            first = side_by_side.side_by_side_section(
                views, found.workloads, found.summary, tolerance, tables
            )
            parts_of = [(n, page.section(view)) for n, view in enumerate(views, 1)]
            text = page.page(first, parts_of, found.notes, destination.subject_of(inputs))
            destination.write_text(html_path, text, store)
    return replace(found, html_path=html_path)
