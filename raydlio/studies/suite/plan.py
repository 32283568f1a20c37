"""A suite's parts, each with its share of the budgets. Planning starts nothing."""

from __future__ import annotations

import contextlib
import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from importlib.resources import files
from typing import TypeVar

from raydlio.config.locations import PathLike
from raydlio.config.parsing.values import BadValue, convert
from raydlio.errors import ConfigError, UsageError
from raydlio.output.text import table
from raydlio.results.base import Document
from raydlio.studies.job_file import JobSpec, missing_arguments, read_jobs
from raydlio.studies.suite.parts import MODEST_BYTES_PER_S, PARTS, Part, Room
from raydlio.units import GIB, format_bytes, format_rate, format_seconds

Number = TypeVar("Number", int, float)

TIME_BUDGET = "30m"
_SPACE_BYTES = 500 * GIB
_LEAST_PART_S = 10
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


@dataclass(frozen=True, kw_only=True)
class SuitePlan(Document):
    data_dir: str
    time_budget_s: float
    space_budget_bytes: int
    parts: tuple[PlannedPart, ...]
    cautions: tuple[str, ...]
    """What these budgets cost in confidence."""


def read_suite(file: PathLike | None) -> list[JobSpec]:
    path = str(files(__package__) / "default.yaml") if file is None else file
    jobs = read_jobs(path, "suite file", PARTS, extra=["share"])
    for job in jobs:
        share_of(job)
        if missing := set(missing_arguments(job)) - {PARTS[job.kind].place_key}:
            raise ConfigError(f"{job.where}: the job {job.name} lacks {', '.join(sorted(missing))}")
    return jobs


def share_of(job: JobSpec) -> float:
    if job.extra.get("share") is None:
        return 1.0
    with contextlib.suppress(BadValue):
        if 0 < (share := convert(float, job.extra["share"])) < math.inf:
            return float(share)
    raise ConfigError(f"{job.where}: share is not a number above 0", "Write such as `share: 2`.")


def parse_budget(flag: str, parse: Callable[[str | float], Number], text: str | float) -> Number:
    try:
        return parse(text)
    except ValueError as error:
        raise UsageError(f"{flag} {error}") from None


def space_for(budget_bytes: int | None, free_bytes: int | None) -> int:
    """Unasked, a suite takes at most half of the free space."""
    wanted, share = (_SPACE_BYTES, 0.5) if budget_bytes is None else (budget_bytes, 0.9)
    return wanted if free_bytes is None else min(wanted, int(share * free_bytes))


def plan_parts(
    jobs: Sequence[JobSpec], location: str, seconds: float, space_bytes: int, keeps_data: bool
) -> tuple[SuitePlan, list[Part]]:
    each_bytes = space_bytes // len(jobs) if keeps_data else space_bytes  # Kept data adds up.
    if seconds < (least_s := _LEAST_PART_S * len(jobs)):
        raise UsageError(
            f"--time-budget {format_seconds(seconds)} is too short for {len(jobs)} parts",
            f"Give at least {least_s}s, or a --file with fewer jobs.",
        )
    times = [seconds * share_of(job) / sum(map(share_of, jobs)) for job in jobs]
    parts = [
        PARTS[job.kind](job, Room(location, own_s, each_bytes))
        for job, own_s in zip(jobs, times, strict=True)
    ]
    planned = (
        PlannedPart(
            name=part.job.name,
            kind=part.job.kind,
            description=part.describe(),
            seconds=own_s,
            estimated_bytes=round(part.data_bytes),
        )
        for part, own_s in zip(parts, times, strict=True)
    )
    cautions = [
        f"No part holds more than {format_bytes(each_bytes)}, nor more than it can write in a "
        "quarter of its time. raydlio empties the clients' caches, but cannot empty the storage's "
        f"own: if that is over 1/{CACHE_FACTOR} of a part's data, the part may measure the cache.",
        *(f"{part.job.name}: {warning.message}" for part in parts for warning in part.warnings),
    ]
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


def plan_summary(plan: SuitePlan) -> str:
    rows = [
        (
            each.name,
            format_seconds(each.seconds),
            format_bytes(each.estimated_bytes),
            each.description,
        )
        for each in plan.parts
    ]
    return "\n".join(
        [
            f"A suite on {plan.data_dir}: about {format_seconds(plan.time_budget_s)}, and at most "
            f"{format_bytes(plan.space_budget_bytes)} at a time",
            table([("PART", "TIME", "DATA", ""), *rows], "  "),
            f"The data is an estimate for storage that writes {format_rate(MODEST_BYTES_PER_S)}. "
            "Faster storage gets more.",
            *(f"caution: {text}" for text in plan.cautions),
        ]
    )
