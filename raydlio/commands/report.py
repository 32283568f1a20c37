"""`report` and `load_result`: saved results, as a page, a spreadsheet, a trace or objects."""

from __future__ import annotations

import os
import re
import shlex
from collections import Counter
from collections.abc import Container, Iterable, Iterator
from dataclasses import dataclass, field, replace
from itertools import chain
from typing import overload

from raydlio.commands.evidence import evidence_sections
from raydlio.config.locations import PathLike, normalize_location
from raydlio.errors import UsageError
from raydlio.output import destination
from raydlio.output.html import page
from raydlio.output.html.overview import overview_section
from raydlio.output.spreadsheet import csv_text
from raydlio.output.text import table
from raydlio.output.trace import Trace
from raydlio.results.base import Outcome
from raydlio.results.files import Saved, find_saved
from raydlio.results.kinds import ResultT, view_of
from raydlio.results.loading import Variables, load, load_to_show, open_store
from raydlio.results.storage_process import StorageProcess
from raydlio.results.view import View
from raydlio.studies.repeat import Runs
from raydlio.units import counted


@dataclass(frozen=True, kw_only=True)
class Report:
    html_path: str
    csv_path: str | None
    trace_path: str | None
    results: tuple[str, ...]
    """The `results_path` of each result in it."""
    notes: tuple[str, ...]
    """What was left out, and why."""
    listing: str = field(default="", repr=False, metadata={"json": False})
    """The results as a tree, for the terminal. Empty for a single run."""


@dataclass(frozen=True)
class _ListedResult:
    """A result without its tables, so that only one result's are in memory at a time."""

    result: Outcome
    saved: Saved | None = None
    parts: list[_ListedResult] = field(default_factory=list)

    def view(self) -> View:
        return view_of(self.result)

    def whole(self) -> View:
        return view_of(load(self.saved) if self.saved else self.result)


@overload
def load_result(
    path: PathLike, *, expect: type[ResultT], env: Variables = (), env_file: PathLike | None = None
) -> ResultT: ...
@overload
def load_result(
    path: PathLike, *, env: Variables = (), env_file: PathLike | None = None
) -> Outcome: ...
def load_result(
    path: PathLike,
    *,
    expect: type[Outcome] = Outcome,
    env: Variables = (),
    env_file: PathLike | None = None,
) -> Outcome:
    """What `run`, `checkpoint`, `find_max` or `sweep` returned, or a `DlioResult`.

    `path` is a result's folder or its JSON file, here or in an object store. `env` and `env_file`
    hold the store's credentials, as for a run. `expect`, such as `raydlio.Result`, refuses any
    other kind, and tells an editor the result's fields.
    """
    if isinstance(expect, str):
        raise UsageError(f"expect is {expect!r}", "Give a result's class, such as raydlio.Result.")
    with open_store(env, env_file) as store:
        result = load(only_result(path, store))
    if not isinstance(result, expect):
        raise UsageError(
            f"{path} holds a {result.kind} result, which is no {expect.__name__}",
            f"Name another result, or expect {type(result).__name__}.",
        )
    return result


def report(
    *results: PathLike | Outcome | Iterable[PathLike | Outcome],
    output: PathLike | None = None,
    csv: PathLike | None = None,
    trace: PathLike | None = None,
    label: str | None = None,
    kind: str | None = None,
    env: Variables = (),
    env_file: PathLike | None = None,
) -> Report:
    """Write one HTML file of results or their paths. A folder stands for all results below it.

    `label`, in which `*` is any text, and `kind` choose among them, in any letter case.
    """
    given = list(_flat(results))
    if not given:
        raise UsageError("no result is given", "Name a result's folder, or a folder of results.")
    locations = [
        each.results_path if isinstance(each, Outcome) else normalize_location(each)
        for each in given
    ]
    notes: list[str] = []
    with open_store(env, env_file) as store:
        found = [entry for each in given for entry in _entries(each, store, notes)]
        notes[:] = dict.fromkeys(notes)
        entries = list({entry.result.results_path: entry for entry in found}.values())
        if label is not None or kind is not None:
            entries = _chosen(entries, label, kind)
        wanted = {"--output": output or destination.default_page(locations), "--csv": csv}
        paths = destination.checked(wanted | {"--trace": trace}, locations)
        runs = [run for entry in entries for run in _with_parts(entry) if not run.parts]
        flags = {"--label": label, "--kind": kind} | paths
        words = (word for pair in flags.items() if pair[1] is not None for word in pair)
        command = shlex.join(["raydlio", "report", *locations, *map(str, words)])
        first, others = _sections(entries, store, notes)
        again = page.Command("To make this page again", command)
        first = replace(first, commands=[*first.commands, again])
        texts = {"--output": page.page(first, others, notes, destination.subject_of(locations))}
        if "--csv" in paths:
            rows = [row.view() for entry in entries for row in _with_parts(entry)]
            listed = (run for v in rows if isinstance(v.result, Runs) for run in v.result.runs)
            texts["--csv"] = csv_text(rows, {run.results_path: run.name for run in listed})
        if "--trace" in paths:
            texts["--trace"] = _trace(runs, notes)
        for flag, text in texts.items():
            destination.write_text(paths[flag], text, store)
    return Report(
        html_path=paths["--output"],
        csv_path=paths.get("--csv"),
        trace_path=paths.get("--trace"),
        results=tuple(entry.result.results_path for entry in entries),
        notes=tuple(notes),
        listing=_listing(entries) if len(entries) > 1 or entries[0].parts else "",
    )


def _chosen(
    entries: list[_ListedResult], label: str | None, kind: str | None
) -> list[_ListedResult]:
    """Where a suite or a search does not match, its runs still may."""
    pattern = re.compile(".*".join(map(re.escape, (label or "*").split("*"))), re.I | re.S)

    def matching(entry: _ListedResult) -> Iterator[_ListedResult]:
        view = entry.view()
        if pattern.fullmatch(view.label or "") and (kind or "").lower() in ("", view.result.kind):
            yield entry
        else:
            yield from (found for part in entry.parts for found in matching(part))

    if not (chosen := [found for entry in entries for found in matching(entry)]):
        views = [each.view() for entry in entries for each in _with_parts(entry)]
        labels = ", ".join(sorted({view.label for view in views if view.label})) or "none"
        kinds = ", ".join(sorted({view.result.kind for view in views}))
        raise UsageError("no result has that label and kind", f"Labels: {labels}. Kinds: {kinds}.")
    return chosen


def _with_parts(entry: _ListedResult) -> Iterator[_ListedResult]:
    yield entry
    for part in entry.parts:
        yield from _with_parts(part)


def _listing(entries: list[_ListedResult]) -> str:
    rows = [("RESULT", "KIND", "LABEL", "")]
    for entry in entries:
        for each in (entry, *entry.parts):
            view, path = each.view(), each.result.results_path
            below = "  " + path.removeprefix(f"{entry.result.results_path}/")
            name = view.name if each is entry else below
            rows.append((name, view.result.kind, view.label or "", view.verdict.headline))
    return table(rows)


def only_result(path: PathLike, store: StorageProcess) -> Saved:
    """A suite, say, is one result with all those below it."""
    found = find_saved(path, store)
    folders = {saved.folder for saved in found}
    first, *others = (saved for saved in found if not _owner(saved.folder, folders))
    if others:
        raise UsageError(
            f"{path} holds {len(others) + 1:,} results", f"Name one, such as {others[-1].folder}."
        )
    return first


def _owner(path: str, folders: Container[str]) -> str | None:
    """The nearest of these folders that lies above the path."""
    while path := path.rpartition("/")[0]:
        if path in folders:
            return path
    return None


def _flat(given: Iterable[object]) -> Iterator[PathLike | Outcome]:
    for each in given:
        if isinstance(each, str | os.PathLike | Outcome):
            yield each
        elif isinstance(each, list | tuple | set | Iterator):
            yield from _flat(each)
        else:
            kind = type(each).__name__
            raise UsageError(f"cannot report on a {kind}", "Give results, or their paths.")


def _entries(
    given: PathLike | Outcome, store: StorageProcess, notes: list[str]
) -> list[_ListedResult]:
    """One unreadable result among many is left out, with a note."""
    entries, errors = [], []
    if isinstance(given, Outcome):
        entries.append(_ListedResult(given))
    else:
        for saved in find_saved(given, store):
            try:
                entries.append(_ListedResult(load_to_show(saved), saved))
            except UsageError as error:
                errors.append(error)
        if not entries:
            raise errors[0]
        entries = list(_outermost(entries, notes))
    for entry in entries:
        for path in entry.view().parts:
            try:
                entry.parts.extend(_entries(path, store, notes))
            except UsageError as error:
                errors.append(error)
    notes += (f"Left out: {error.message}." for error in errors)
    return entries


def _outermost(entries: list[_ListedResult], notes: list[str]) -> Iterator[_ListedResult]:
    """A suite's folder also has the runs that it stopped, and those from before a `--resume`."""
    parts = {entry.result.results_path: entry.view().parts for entry in entries}
    owned, owners = set(chain(*parts.values())), {path for path in parts if parts[path]}
    unused: Counter[str] = Counter()
    for entry in entries:
        if (path := entry.result.results_path) in owned:
            continue
        if owner := _owner(path, owners):
            unused[owner] += 1
        else:
            yield entry
    notes += (
        f"Left out: {counted(count, 'result')} below {owner} that it does not count, such as a "
        "stopped run or an earlier attempt."
        for owner, count in unused.items()
    )


def _sections(
    entries: list[_ListedResult], store: StorageProcess, notes: list[str]
) -> tuple[page.Section, list[page.Section]]:
    """A page's first section, and its folded ones."""
    if len(entries) == 1:
        view, below = entries[0].whole(), entries[0].parts
        if (first := page.section(view)).scorecard:
            parts = [(each.name, [each]) for each in view.summaries]
            return first, list(evidence_sections(parts, [view], [""], store, notes))
    else:
        first, below = overview_section([entry.view() for entry in entries]), entries
    shown = list(enumerate(below, 1))[-page.MAX_SECTIONS :]
    if len(shown) < len(below):
        notes.append(
            f"Only the last {len(shown)} of {len(below):,} results are shown in detail. "
            "Report on another by itself."
        )
    others = ((number, page.section(entry.whole())) for number, entry in shown)
    return first, [replace(each, title=f"{number}. {each.title}") for number, each in others]


def _trace(runs: list[_ListedResult], notes: list[str]) -> str:
    shown = runs[-page.MAX_SECTIONS :]
    trace = Trace(len(shown))
    for run in shown:
        trace.add(run.whole())
    if not trace:
        raise UsageError(
            "there is nothing to trace: no result has steps with their times",
            "Leave out --trace. It needs raydlio's own Parquet tables beside result.json.",
        )
    if len(shown) < len(runs):
        trace.notes.append(f"The trace has the last {len(shown)} of {len(runs):,} runs.")
    notes += trace.notes
    return trace.text()
