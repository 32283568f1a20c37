"""Gathers the facts in the given results, and puts the size together."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

from raydlio.commands.report import only_result
from raydlio.commands.size.result import Size
from raydlio.commands.size.scaling import (
    Job,
    checkpoint_size,
    deciding,
    range_of_all,
    workload_size,
)
from raydlio.commands.size.text import size_text
from raydlio.config.locations import PathLike
from raydlio.config.settings import read_value
from raydlio.config.value_types import HowMany
from raydlio.errors import UsageError
from raydlio.results.base import Outcome, RunResult
from raydlio.results.kinds import find_kind, view_of
from raydlio.results.loading import Variables, load_to_show, open_store
from raydlio.results.sizing import Checkpoints, Fact, ReadCeiling, Reads
from raydlio.results.storage_process import StorageProcess
from raydlio.results.summary import summaries_of
from raydlio.results.view import View
from raydlio.studies.repeat import Runs

_ENDINGS = {"failed": "failed", "interrupted": "was interrupted"}
_WHAT_SERVES = "Give a completed result of `suite`, `find-max`, `run` or `checkpoint`."


@dataclass
class _Evidence:
    facts: list[tuple[Job, Fact]] = field(default_factory=list)
    unfinished: list[str] = field(default_factory=list)
    """Jobs that might have needed more than the others."""
    unused: list[str] = field(default_factory=list)
    mounts: dict[tuple[str, ...], str] = field(default_factory=dict)
    """A location on each storage that was measured."""


def size(
    *results: PathLike | Outcome,
    num_accelerators: int,
    accelerators_per_host: int | None = None,
    env: Variables = (),
    env_file: PathLike | None = None,
) -> Size:
    """What so many accelerators need, from results of one storage system, or their paths.

    By default each client host gets as many accelerators as one was seen to feed.
    """
    accelerators = int(read_value(HowMany, num_accelerators, "--num-accelerators"))
    per_host = accelerators_per_host
    if per_host is not None:
        per_host = int(read_value(HowMany, per_host, "--accelerators-per-host"))
    if not results:
        raise UsageError("no result is given", _WHAT_SERVES)
    found = _Evidence()
    with open_store(env, env_file) as store:
        views = {v.result.results_path: v for v in (_view(each, store) for each in results)}
        if len(labels := {view.label for view in views.values() if view.label}) > 1:
            raise UsageError(
                f"these results are of different systems: {', '.join(sorted(labels))}",
                "Size each system by itself. `raydlio compare` sets them side by side.",
            )
        for view in views.values():
            _gather(view, store, accelerators, found)
    if all(isinstance(fact, ReadCeiling) for _, fact in found.facts):
        why = "; ".join([*found.unfinished, *found.unused]) or "`io` runs no workload"
        raise UsageError(f"nothing here gives a size: {why}", _WHAT_SERVES)
    doubts = [f"{each}, so this may lack a workload that needs more." for each in found.unfinished]
    if len(views) > 1 and len(found.mounts) > 1 and not all(v.label for v in views.values()):
        places = " and ".join(found.mounts.values())
        doubts.append(f"{places} may be different systems. If they are, size each by itself.")
    made = _size(found, accelerators, per_host, doubts)
    return replace(made, text=size_text(made))


def _view(given: PathLike | Outcome, store: StorageProcess) -> View:
    if not isinstance(given, str | os.PathLike | Outcome):
        hint = "Give results, or their paths."
        raise UsageError(f"cannot size from a {type(given).__name__}", hint)
    return view_of(given if isinstance(given, Outcome) else load_to_show(only_result(given, store)))


def _gather(view: View, store: StorageProcess, accelerators: int, found: _Evidence) -> None:
    result = view.result
    names_its_own = any(each.name and each.status != "completed" for each in view.summaries)
    if result.status != "completed" and not names_its_own:
        found.unfinished.append(f"{view.name} {_ENDINGS[result.status]}")
    for summary in summaries_of(view):
        job, kind = (
            Job(summary.name or view.name, result.results_path, summary),
            find_kind(summary.kind),
        )
        if not (kind and kind.sizing):
            found.unused.append(f"{job.name}, from which no size follows")
            continue
        if not summary.name and result.status != "completed":
            continue
        if summary.status != "completed":
            found.unfinished.append(f"{job.name} {_ENDINGS[summary.status]}")
            continue
        runs = list(_single_runs(result, summary.name, store))
        try:
            found.facts += [(job, fact) for fact in kind.sizing(summary, runs, accelerators)]
        except UsageError as error:
            found.unused.append(f"{job.name}, since {error.message}")
            continue
        for facts in (each for run in runs if isinstance(run, RunResult) for each in run.storage):
            mount = (facts.filesystem, facts.source, *facts.endpoints)
            found.mounts.setdefault(mount, view.place or facts.location)


def _single_runs(result: Outcome, part: str, store: StorageProcess) -> Iterator[Outcome]:
    """The completed runs behind a result, or behind one part of it. A copy may lack them."""
    paths: Sequence[str] = view_of(result).parts
    if isinstance(result, Runs):
        paths = result.paths_of(part)
    elif not paths and result.status == "completed":
        yield result
    for path in paths:
        with contextlib.suppress(UsageError):
            yield from _single_runs(load_to_show(only_result(path, store)), "", store)


def _size(found: _Evidence, accelerators: int, per_host: int | None, doubts: list[str]) -> Size:
    ceilings = (
        fact.bytes_per_s
        for job, fact in found.facts
        if isinstance(fact, ReadCeiling) and not job.unmeasured
    )
    ceiling = max(ceilings, key=lambda each: each.value, default=None)
    workloads = [
        workload_size(job, fact, accelerators, per_host, None if doubts else ceiling)
        for job, fact in found.facts
        if isinstance(fact, Reads)
    ]
    chosen = deciding(workloads)
    most = chosen[0] if chosen else None
    systems = most.systems if most else None
    bound = most.systems_bound if most else ""
    if not bound and any(each.systems_bound == "at least" for each in chosen):
        bound = "at least"
    return Size(
        num_accelerators=accelerators,
        workload=most.workload if most else None,
        required_bytes_per_s=most.required_bytes_per_s if most else None,
        required_operations_per_s=most.required_operations_per_s if most else None,
        measured_bytes_per_s=most.measured_bytes_per_s if most else None,
        systems=systems,
        systems_bound=bound,
        systems_range=range_of_all(chosen),
        client_hosts=most.client_hosts if most else None,
        client_hosts_bound=most.client_hosts_bound if most else "",
        confident=bool(systems) and not doubts and not any(each.doubts for each in chosen),
        doubts=tuple(doubts),
        workloads=tuple(workloads),
        checkpoints=tuple(
            checkpoint_size(job, fact, systems if systems and bound != "at most" else 1)
            for job, fact in found.facts
            if isinstance(fact, Checkpoints)
        ),
        ceiling_bytes_per_s=ceiling.value if ceiling else None,
        notes=tuple(f"Left out: {each}." for each in found.unused),
    )
