"""`compare`: how results differ, and whether by more than noise."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace
from itertools import chain

from raydlio.analysis.comparison import Comparison, compare_results
from raydlio.commands.evidence import evidence_sections
from raydlio.commands.published import beside_published, published_table
from raydlio.commands.report import only_result
from raydlio.config.locations import PathLike
from raydlio.errors import UsageError
from raydlio.output import destination, side_by_side
from raydlio.output.html import page
from raydlio.output.html.page import Command
from raydlio.output.spreadsheet import comparison_csv
from raydlio.results.base import Outcome
from raydlio.results.kinds import view_of
from raydlio.results.loading import Variables, load, load_to_show, open_store
from raydlio.results.summary import summaries_of
from raydlio.units import counted

TOLERANCE_PERCENT = 5.0


def compare(
    a: PathLike | Outcome,
    b: PathLike | Outcome | None = None,
    *others: PathLike | Outcome,
    tolerance: float = TOLERANCE_PERCENT,
    html: PathLike | None = None,
    csv: PathLike | None = None,
    published: PathLike | None = None,
    env: Variables = (),
    env_file: PathLike | None = None,
) -> Comparison:
    """Results, or their paths, against the baseline `a`. `tolerance` is in percent of A.

    `html` is a page to write, and `csv` a table of the page's rows.
    `published` is a folder of MLPerf Storage results to set beside them.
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
        found_at = [
            each if isinstance(each, Outcome) else only_result(each, store) for each in given
        ]
        views = [view_of(r if isinstance(r, Outcome) else load_to_show(r)) for r in found_at]
        inputs = [view.result.results_path for view in views]
        paths = destination.checked({"--html": html, "--csv": csv}, inputs)
        found = compare_results(views, tolerance)
        card = side_by_side.scorecard_of(found, views)
        found = side_by_side.in_words(found, views, card)
        names, tables = side_by_side.system_names(views), []
        notes: list[str] = []
        if published is not None:
            ours = [
                (n, s) for n, view in zip(names, views, strict=True) for s in summaries_of(view)
            ]
            entries = beside_published(published, ours, notes)
            tables = [published_table(entries)]
            parts = [found.text, side_by_side.as_text(tables[0]), *notes]
            text = "\n\n".join(filter(None, parts))
            found = replace(found, published=entries, notes=(*found.notes, *notes), text=text)
        if html_path := paths.get("--html"):
            first = side_by_side.side_by_side_section(found, views, card, tables)
            again = Command(
                "To make this page again", _command(inputs, tolerance, published, paths)
            )
            first = replace(first, commands=[*first.commands, again])
            whole = [view_of(r if isinstance(r, Outcome) else load(r)) for r in found_at]
            parts_of = side_by_side.parts_of(found)
            evidence = list(evidence_sections(parts_of, whole, card.short_names, store, notes))
            text = page.page(first, evidence, notes, destination.subject_of(inputs))
            destination.write_text(html_path, text, store)
        if csv_path := paths.get("--csv"):
            destination.write_text(csv_path, comparison_csv(card, names), store)
    return replace(found, html_path=html_path, csv_path=csv_path)


def _command(
    inputs: Sequence[str], tolerance: float, published: PathLike | None, paths: Mapping[str, str]
) -> str:
    flags = {"--tolerance": f"{tolerance:g}"} if tolerance != TOLERANCE_PERCENT else {}
    flags |= {} if published is None else {"--published": os.fspath(published)}
    return shlex.join(["raydlio", "compare", *inputs, *chain(*(flags | dict(paths)).items())])
