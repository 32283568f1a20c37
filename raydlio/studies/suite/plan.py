"""A suite's parts, each with its share of the budgets. Planning writes nothing."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any

from raydlio.config.locations import PathLike
from raydlio.config.presets import USUAL_ACCELERATOR, presets
from raydlio.errors import ConfigError, SettingError, UsageError
from raydlio.output.text import table
from raydlio.results.base import Document
from raydlio.runner.fitting import FAST_BYTES_PER_S, SLOW_BYTES_PER_S, Part, Room, Speed
from raydlio.runner.run import Work
from raydlio.storage.base import join_key
from raydlio.studies.job_file import JobSpec, folder_of, read_jobs
from raydlio.studies.search.find_max import FindMax
from raydlio.studies.suite.settings import SuiteKeys, SuiteSettings
from raydlio.units import GIB, MIB, format_bytes, format_seconds

SuiteJob = JobSpec[SuiteKeys]

_SPACE_BYTES = 500 * GIB
_LEAST_BYTES = 32 * MIB
_LEAST_PART_S = 8
_SHORT_PART_S = 300
CACHE_FACTOR = 5
"""MLPerf's rule: the data must be this many times a cache that could hold it."""


@dataclass(frozen=True, kw_only=True)
class PlannedPart:
    name: str
    kind: str
    description: str
    seconds: float
    estimated_bytes: int
    """What it writes."""
    only_reads: bool = False
    """Whether it runs on the user's own data."""


@dataclass(frozen=True, kw_only=True)
class SuitePlan(Document):
    data_dir: str
    time_budget_s: float
    space_budget_bytes: int
    parts: tuple[PlannedPart, ...]
    cautions: tuple[str, ...]
    """What these budgets cost in confidence."""


def read_suite(file: PathLike | None, accelerator_type: str | None = None) -> list[SuiteJob]:
    path = str(files(__package__) / "default.yaml") if file is None else file
    jobs = read_jobs(path, "suite file", SuiteKeys)
    for job in jobs:
        if reads_own_data(job) and ("model" in job.given or not job.benchmark.part.own_data):
            place = job.benchmark.place
            raise ConfigError(
                f"{job.lines[place]}: the suite chooses {place} itself, below --data-dir",
                "Remove that key. Only a training job with no `model` can read your own data.",
            )
    if accelerator_type is None and file is not None:
        return jobs
    return list(_of_one_type(jobs, accelerator_type or USUAL_ACCELERATOR, file is None))


def _of_one_type(jobs: Sequence[SuiteJob], spelt: str, may_leave_out: bool) -> Iterator[SuiteJob]:
    known = [(each.model, each.accelerator) for each in presets() if each.accelerator]
    if (chosen := spelt.strip().lower()) not in (types := sorted({each for _, each in known})):
        problem = f"no preset is for the accelerator {spelt[:40]!r}"
        raise SettingError("accelerator_type", problem, f"Choose one of {', '.join(types)}.")
    for job in jobs:
        model, own = job.given.get("model"), str(job.given.get("accelerator_type", chosen))
        if not (job.benchmark.is_default and model):
            yield job
        elif own.strip().lower() != chosen:
            raise ConfigError(
                f"{job.lines['accelerator_type']}: the job {job.name} is for {own[:40]}, and "
                f"--accelerator-type is {chosen}",
                "Leave out one of the two.",
            )
        elif (model, chosen) in known or not may_leave_out:
            yield replace(job, given={**job.given, "accelerator_type": chosen})


def reads_own_data(job: SuiteJob) -> bool:
    return job.benchmark.place in job.given


def space_for(budget_bytes: int | None, free_bytes: int | None) -> int:
    """Unasked, a suite takes at most half of the free space."""
    wanted, share = (_SPACE_BYTES, 0.5) if budget_bytes is None else (budget_bytes, 0.9)
    return wanted if free_bytes is None else min(wanted, int(share * free_bytes))


def space_of_a_part(space_bytes: int, jobs: Sequence[SuiteJob], settings: SuiteSettings) -> int:
    """Kept data adds up."""
    writing = sum(not reads_own_data(job) for job in jobs)
    return space_bytes // max(1, writing) if settings.keep_data else space_bytes


def plan_parts(
    jobs: Sequence[SuiteJob],
    settings: SuiteSettings,
    space_bytes: int,
    work_dir: str = "",
    own: Mapping[str, Any] = {},
) -> tuple[SuitePlan, list[Part[Any]]]:
    """Each part gets a folder in `work_dir`, the suite's own, unless `own` has its settings."""
    location, seconds = settings.location(), settings.time_budget
    each_bytes = space_of_a_part(space_bytes, jobs, settings)
    if seconds < (least_s := _LEAST_PART_S * len(jobs)):
        raise UsageError(
            f"--time-budget {format_seconds(seconds)} is too short for {len(jobs)} parts",
            f"Give at least {least_s}s, or a --file with fewer jobs.",
        )
    if settings.file is None and space_bytes < _LEAST_BYTES:
        raise UsageError(
            f"the suite needs {format_bytes(_LEAST_BYTES)}, and has {format_bytes(space_bytes)}",
            "Give --space-budget with its unit, as in 20GiB, or free some space.",
        )
    times = [seconds * job.keys.share / sum(each.keys.share for each in jobs) for job in jobs]
    parts, planned = [], []
    for job, own_s in zip(jobs, times, strict=True):
        kind, place = job.benchmark, join_key(work_dir or location, folder_of(job.name))
        if only_reads := job.name in own:
            part = (kind.part.own_data or Part)(own[job.name], job.given)
        else:
            part = kind.part(job.settings(settings, **{kind.place: place}), job.given)
        parts.append(part)
        with job.located():
            part.fit(Room(own_s, each_bytes, Speed()))
            work_of(job, part.settings)  # Refuses what it can before any part has run.
        planned.append(
            PlannedPart(
                name=job.name,
                kind=job.kind,
                description=part.describe() or kind.summary,
                seconds=own_s,
                estimated_bytes=0 if only_reads else round(part.data_bytes),
                only_reads=only_reads,
            )
        )
    cautions = [
        "raydlio empties the clients' caches, but cannot empty the storage's own: if that is over "
        f"1/{CACHE_FACTOR} of a part's data, the part may measure the cache.",
        *(f"{name} only reads your data, and measures the storage that holds it." for name in own),
        *(
            f"{job.name}: {warning.message}"
            for job, part in zip(jobs, parts, strict=True)
            for warning in part.warnings
        ),
    ]
    if space_bytes < (settings.space_budget or 0):
        cautions.append(
            f"The free space allows only {format_bytes(space_bytes)} of --space-budget, which may "
            "give this system other work than another."
        )
    if max(times) < _SHORT_PART_S:
        cautions.append(
            "Each part has under five minutes. Trials are short, a search may end early with a "
            "lower bound, and there may be no second run to show the noise."
        )
    plan = SuitePlan(
        data_dir=location,
        time_budget_s=seconds,
        space_budget_bytes=space_bytes,
        parts=tuple(planned),
        cautions=tuple(cautions),
    )
    return plan, parts


def work_of(job: SuiteJob, settings: Any, grace_s: float = 0) -> Work[Any]:
    if job.is_search:
        return FindMax(job.benchmark, settings, grace_s)
    return job.benchmark.new_run(settings)


def _written(part: PlannedPart) -> str:
    if part.only_reads:
        return "only read"
    return format_bytes(part.estimated_bytes) if part.estimated_bytes else "unknown"


def plan_summary(plan: SuitePlan) -> str:
    rows = [
        (
            each.name,
            format_seconds(each.seconds),
            _written(each),
            each.description,
        )
        for each in plan.parts
    ]
    writes = not all(each.only_reads for each in plan.parts)
    space = f"at most {format_bytes(plan.space_budget_bytes)} at a time" if writes else "no writes"
    estimate = (
        f"Any storage of {SLOW_BYTES_PER_S / 1e6:.0f} to {FAST_BYTES_PER_S / 1e6:.0f} MB/s gets "
        "this same work. A faster one gets more of it, and a slower one less."
    )
    return "\n".join(
        [
            f"A suite on {plan.data_dir}: about {format_seconds(plan.time_budget_s)}, and {space}",
            table([("PART", "TIME", "DATA", ""), *rows], "  "),
            *[estimate] * writes,
            *(f"caution: {text}" for text in plan.cautions),
        ]
    )
