"""Published MLPerf Storage results in a user's folder, set beside results of the same models."""

from __future__ import annotations

import os
import re
import statistics
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from raydlio.config.locations import PathLike
from raydlio.config.presets import presets
from raydlio.config.workload import Workload
from raydlio.errors import UsageError
from raydlio.output.plain_words import caveat_text, in_sentence
from raydlio.results.base import ResultWarning
from raydlio.results.figures import (
    AU,
    LOAD_RATE,
    MAX_ACCELERATORS,
    PEAK_RATE,
    SAVE_RATE,
    THROUGHPUT,
)
from raydlio.results.files import Saved
from raydlio.results.kinds import view_of
from raydlio.results.loading import load
from raydlio.results.summary import Summary, summarize
from raydlio.results.view import Table

_SHOWN = (AU, THROUGHPUT, SAVE_RATE, LOAD_RATE)
_TIMESTAMP = re.compile(r"[\d_-]{8,}|run[\d_-]*", re.IGNORECASE)
_CAPTION = (
    "Only the published rows were reviewed by MLCommons, and they follow its rules on dataset size "
    "and run length. Their throughput is DLIO's figure; a search's is what its best trial read."
)


@dataclass(frozen=True, kw_only=True)
class Submission:
    model: str
    system: str
    """For a published entry, its place in the folder."""
    is_published: bool
    accelerator_type: str | None
    accelerators: int | None
    hosts: int | None
    runs: int
    figures: dict[str, float]
    warnings: tuple[str, ...] = ()
    """The warning codes of an unpublished entry."""


def beside_published(
    folder: PathLike, ours: Sequence[tuple[str, Summary]], notes: list[str]
) -> tuple[Submission, ...]:
    """By model, the fastest first. `ours` are each system's name and summaries."""
    own = [_entry(name, [summary], "") for name, summary in ours if summary.scores]
    models = {_key(entry.model) for entry in own if entry.model}
    groups: dict[str, list[Summary]] = {}
    for place, summary in _read(Path(folder).expanduser(), notes):
        groups.setdefault(place, []).append(summary)
    theirs = [_entry(place, summaries, place) for place, summaries in groups.items()]
    if not (matching := [entry for entry in theirs if _key(entry.model) in models]):
        found = ", ".join(sorted({entry.model or "an unnamed model" for entry in theirs}))
        notes.append(f"No published result is of the same model. {folder} has {found}.")
    shared = {_key(entry.model) for entry in matching}
    entries = [*(entry for entry in own if _key(entry.model) in shared), *matching]
    return tuple(
        sorted(entries, key=lambda e: (_key(e.model), -max(e.figures.values(), default=0)))
    )


def published_table(entries: Sequence[Submission]) -> Table:
    shown = [q for q in _SHOWN if any(q.key in entry.figures for entry in entries)]
    rows = [
        (
            entry.model,
            entry.system if entry.is_published else f"► {entry.system} ({_remarks(entry)})",
            f"{entry.accelerators:,} {entry.accelerator_type or ''}"
            if entry.accelerators
            else "under 1",
            f"{entry.hosts:,}" if entry.hosts else "",
            *(q.show(entry.figures[q.key]) if q.key in entry.figures else "" for q in shown),
        )
        for entry in entries
    ]
    head = ("Model", "System", "Ranks", "Hosts", *(quantity.label for quantity in shown))
    return Table(
        "Beside published MLPerf Storage results", head, rows, range(3, len(head)), _CAPTION
    )


def _remarks(entry: Submission) -> str:
    said = (in_sentence(caveat_text(ResultWarning(c, c.replace("_", " ")))) for c in entry.warnings)
    return "; ".join(["not reviewed", *said])


def _read(root: Path, notes: list[str]) -> Iterator[tuple[str, Summary]]:
    """Each run's summary, with a path that all runs of one submission share."""
    paths = sorted(root.rglob("*summary.json"))
    if not paths:
        raise UsageError(
            f"--published {root} holds no summary.json",
            "Give a folder of MLPerf Storage results, such as a clone of MLCommons' repository.",
        )
    unread = []
    for path in paths:
        try:
            summary = summarize([view_of(load(Saved(str(path.parent), path.name), tables=False))])
        except UsageError as error:
            unread.append(error.message)
            continue
        *folders, name = path.relative_to(root).parts
        words = [word for word in folders if not _TIMESTAMP.fullmatch(word) and word != "results"]
        stem = name.removesuffix("summary.json").strip("_-")
        yield os.path.join(*words, stem).rstrip("/") or root.name, summary
    if unread:
        notes.append(f"{len(unread):,} published files were left out, such as: {unread[0]}.")


def _entry(system: str, runs: Sequence[Summary], place: str) -> Submission:
    """`place` names the model and the accelerator where DLIO's config is not there."""
    # Runs of one place may differ in size. A submission's score is its largest.
    most = max(run.ranks or 0 for run in runs)
    runs = [run for run in runs if (run.ranks or 0) == most]
    settings, values = runs[0].settings, dict[str, list[float]]()
    for score in (score for run in runs for score in run.scores):
        values.setdefault(score.key, []).append(score.mean)
    means = {key: statistics.fmean(each) for key, each in values.items()}
    if PEAK_RATE.key in means:
        means[THROUGHPUT.key] = means[PEAK_RATE.key]
    named = _key(str(settings.get("model.name") or place))
    known = [preset for preset in presets() if _key(preset.model) in named]
    step_s = settings.get("train.computation_time")
    accelerators = (
        preset.accelerator
        for preset in known
        if preset.accelerator
        and (
            preset.accelerator in place.lower()
            or _step_s(preset.model, preset.accelerator) == step_s
        )
    )
    is_training = AU.key in means or MAX_ACCELERATORS.key in means
    return Submission(
        model=known[0].model if known else str(settings.get("model.name", "")),
        system=system,
        is_published=bool(place),
        accelerator_type=settings.get("accelerator_type") or next(accelerators, None),
        accelerators=int(means.get(MAX_ACCELERATORS.key, most)),
        hosts=runs[0].num_hosts,
        runs=sum(run.runs for run in runs),
        warnings=() if place else tuple(warning.code for warning in runs[0].warnings),
        figures={
            q.key: means[q.key]
            for q in (_SHOWN[:2] if is_training else _SHOWN[2:])
            if q.key in means
        },
    )


def _step_s(model: str, accelerator: str) -> object:
    return Workload.preset(model, accelerator).to_dict()["train"]["computation_time"]


def _key(model: str) -> str:
    """DLIO calls llama3-8b llama_8b."""
    return re.sub(r"llama3[-_]|llama[-_]", "llama", model.lower()).replace("-", "").replace("_", "")
