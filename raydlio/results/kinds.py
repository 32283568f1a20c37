"""The kinds of result, each found by the `kind` in its JSON file.

A kind is named under the entry-point group `raydlio.kinds` of its package, as raydlio's own are in
`pyproject.toml`, or is handed to `register`.
"""

from __future__ import annotations

import functools
import logging
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import EntryPoint, entry_points
from itertools import chain
from typing import Any, Generic, TypeVar

from raydlio.config.host_plan import HostPlan
from raydlio.config.parsing.keys import flatten
from raydlio.errors import UsageError
from raydlio.metrics.health import named
from raydlio.results.base import (
    Diagnosis,
    Outcome,
    Record,
    ResultWarning,
    RunResult,
    WorkloadResult,
)
from raydlio.results.files import Saved
from raydlio.results.sizing import Sizing
from raydlio.results.view import Chart, Table, Verdict, View
from raydlio.units import counted, format_rate, format_seconds

ResultT = TypeVar("ResultT", bound=Outcome)
KindT = TypeVar("KindT", bound="Kind[Any]")

GROUP = "raydlio.kinds"
"""Kinds of benchmark: raydlio's own and those of other packages."""
_OTHER_RESULTS = "raydlio.results"
"""Results that no kind's verb gives, such as a study's or another tool's."""
_LISTED_RANKS = 8


@dataclass(frozen=True)
class Kind(Generic[ResultT]):
    """How results of one `kind` are opened and shown. A `Benchmark` can also be run."""

    name: str
    result_type: type[ResultT]
    view: Callable[[ResultT], View]
    read: Callable[[Saved, dict[str, Any], bool], ResultT] | None = None
    """For another tool's files: reads a result from its main document, with or without tables."""
    mere_names: tuple[str, ...] = ()
    """Settings that only name a thing, and so may differ under the same load."""
    same_requests: tuple[str, ...] = ()
    """Settings that decide the requests. Where two results differ in one, neither wins."""
    sizing: Sizing | None = None
    """What its results tell `raydlio size`."""


_registered: dict[str, Kind[Any]] = {}


def register(kind: KindT) -> KindT:
    _registered[kind.name] = kind
    return kind


def find_kind(name: str) -> Kind[Any] | None:
    if name not in _registered and (entry := _entries(GROUP, _OTHER_RESULTS).get(name)):
        try:
            kind: Kind[Any] = entry.load()
            return register(kind)
        except (Exception, SystemExit) as error:  # Whatever another package raises on import.
            raise UsageError(
                f"the kind {name} cannot be loaded from {entry.value}: {error!r}",
                "Install the package that has it again, or remove that package.",
            ) from error
    return _registered.get(name)


def all_kinds() -> list[Kind[Any]]:
    """By name. A plug-in that cannot be loaded is left out, so that the others still work."""
    for name in _entries(GROUP):
        try:
            find_kind(name)
        except UsageError as error:
            warn_once(error.message)
    return [_registered[name] for name in sorted(_registered)]


@functools.cache
def warn_once(text: str) -> None:
    logging.getLogger("raydlio").warning("warning: %s", text)


@functools.cache
def _entries(*groups: str) -> dict[str, EntryPoint]:
    """No plug-in replaces a kind of raydlio's own."""
    entries = (entry for group in groups for entry in entry_points(group=group))
    found: dict[str, EntryPoint] = {}
    for entry in sorted(entries, key=lambda entry: not entry.value.startswith("raydlio.")):
        if found.setdefault(entry.name, entry).value != entry.value:
            warn_once(f"{entry.value} is left out, since another kind is named {entry.name}")
    return found


def view_of(result: Outcome) -> View:
    """The kind's own view, and what all results share. An unfinished one never shows figures."""
    if not (kind := find_kind(result.kind)):
        raise LookupError(f"the kind {result.kind!r} is not registered")
    view = kind.view(result)
    view = replace(view, answer=view.answer or view.verdict.headline)
    view = replace(view, charts=filter(_has_marks, view.charts))
    if isinstance(result, WorkloadResult):
        view = _with_workload(view, result)
    if isinstance(result, RunResult):
        view = _with_run(view, result)
    if isinstance(result, Record):
        view = _with_record(view, result)
    if result.status != "completed":
        says_so = view.summaries and view.verdict.tone == "broken"  # And what is left to do.
        verdict = view.verdict if says_so else _unfinished(result)
        return replace(view, verdict=verdict, figures=(), more_figures=(), diagnosis=None)
    return replace(view, verdict=_explained(view.verdict, view.diagnosis))


def with_warnings(verdict: Verdict, warnings: Sequence[ResultWarning]) -> Verdict:
    """A figure with warnings must not look like a clean pass."""
    if not warnings or verdict.tone == "poor":
        return verdict
    headline = f"{verdict.headline}, with {counted(len(warnings), 'warning')}"
    return replace(verdict, tone="plain", headline=headline)


def _has_marks(chart: Chart) -> bool:
    """A reference line is no mark, nor is a bar or a line that never leaves 0."""

    def has_marks(trace: dict[str, Any]) -> bool:
        if "z" in trace:
            return any(value is not None for row in trace["z"] for value in row)
        if not {"x", "y"} <= trace.keys():  # A plug-in's own type of chart.
            return True
        points = [p for p in zip(trace["x"], trace["y"], strict=False) if None not in p]
        if trace.get("mode") == "markers":
            return bool(points)
        return any(x if trace.get("orientation") == "h" else y for x, y in points)

    traces = (each for each in chart.figure["data"] if each.get("hoverinfo") != "skip")
    return any(map(has_marks, traces))


def _with_record(view: View, result: Record) -> View:
    def labelled(text: str) -> str:
        return f"{result.label}: {text}" if result.label and text else text

    title, heading = labelled(view.title), labelled(view.heading)
    view = replace(view, commands=view.commands or [result.command] * bool(result.command))
    return replace(view, title=title, heading=heading, label=result.label, meta=result.meta)


def _with_workload(view: View, result: WorkloadResult) -> View:
    rules, chosen = result.rules, {"accelerator_type": result.accelerator_type}
    title, reasons = f"MLPerf rules: {rules.category}", [(reason,) for reason in rules.reasons]
    table = Table(title, ("Reason",), reasons, caption=f"{rules.disclaimer}.", folded=True)
    view = replace(view, settings={**chosen, **view.settings, **flatten(result.workload)})
    if not (rules.is_of_mlperf and view.is_as_published):
        return view
    footer = [*view.footer, ("MLPerf rules", str(rules))]
    return replace(view, footer=footer, tables=chain(view.tables, [table]))


def _with_run(view: View, result: RunResult) -> View:
    hosts = view.hosts or [HostPlan(host.name, host.ranks) for host in result.hosts]
    ranks, names = sum(h.ranks for h in hosts), ", ".join(f"{h.name}:{h.ranks}" for h in hosts)
    beside = flatten({"environment": result.environment, "versions": result.versions})
    view = _with_incidents(view, result)
    return replace(
        view,
        verdict=with_warnings(view.verdict, result.warnings),
        settings={"ranks": ranks, "num_hosts": len(hosts), "hosts": names, **view.settings}
        | beside,
        diagnosis=result.diagnosis,
        hosts=hosts,
        ranks=ranks,
        num_hosts=len(hosts),
    )


def _with_incidents(view: View, result: RunResult) -> View:
    """Only a bar that the run met in spite of them lets a run with an outage pass."""
    outages = [outage for outage in result.outages if not outage.clients_paused]
    failed, pauses = result.failed_requests, len(result.outages) - len(outages)
    said = [counted(failed.count, "failed request")] if failed else []
    if outages:
        total = format_seconds(sum(outage.duration_s for outage in outages))
        said.append(
            f"{'an outage' if len(outages) == 1 else counted(len(outages), 'outage')} of {total}"
        )
    said += [f"{counted(pauses, 'pause')} of the clients"] * bool(pauses)
    said += [counted(len(result.slowdowns), "slowdown")] * bool(result.slowdowns)
    if not said:
        return view
    text, verdict = f"after {' and '.join(said)}", view.verdict
    falls_short = failed or (outages and view.au_bar_percent is None)
    rows = [
        (
            each.at[:19].replace("T", " "),
            *map(format_seconds, (each.start_s, each.duration_s)),
            what,
            named(each.hosts),
        )
        for each, what in sorted(
            [
                *(
                    (o, "The clients paused" if o.clients_paused else "No data")
                    for o in result.outages
                ),
                *((slow, f"Only {format_rate(slow.bytes_per_s)}") for slow in result.slowdowns),
            ],
            key=lambda pair: pair[0].start_s,
        )
    ]
    table = Table(
        "Outages and slowdowns",
        ("Time of day", "Into the run", "Lasted", "What", "Hosts"),
        rows,
        (1, 2),
    )
    return replace(
        view,
        verdict=replace(
            verdict,
            tone="poor" if falls_short else verdict.tone,
            headline=f"{verdict.headline}, {text}",
        ),
        answer=f"{view.answer}, {text}",
        tables=chain([table], view.tables),
    )


def _explained(verdict: Verdict, diagnosis: Diagnosis | None) -> Verdict:
    if not diagnosis:
        return verdict
    next_step = diagnosis.next_step and f"Next: {diagnosis.next_step}"
    paragraphs = [*verdict.paragraphs, diagnosis.summary, next_step]
    return replace(verdict, paragraphs=paragraphs, evidence=diagnosis.evidence)


def _unfinished(result: Outcome) -> Verdict:
    headline = f"{result.status.upper()}: this is not a result"
    partial = "What follows is only what was recorded until then."
    if not (error := result.error):
        return Verdict("broken", headline, [partial])
    ranks = [
        ", ".join(f"{key} {value}" for key, value in rank.items() if value not in (None, ""))
        for rank in error.ranks[:_LISTED_RANKS]
    ]
    if len(error.ranks) > _LISTED_RANKS:
        ranks.append(f"and {len(error.ranks) - _LISTED_RANKS:,} more ranks")
    return Verdict("broken", headline, [error.message, error.hint, partial], ranks)
