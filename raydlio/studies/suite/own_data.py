"""The jobs of a suite that only read the user's own data."""

from __future__ import annotations

from collections.abc import Sequence
from contextlib import ExitStack
from dataclasses import replace
from typing import Any

from raydlio.errors import UsageError
from raydlio.results.loading import open_store
from raydlio.results.outside import DataRead, lies_in
from raydlio.runner.fitting import Part
from raydlio.studies.job_file import completed_settings
from raydlio.studies.suite.plan import SuiteJob, plan_parts, reads_own_data, space_for, work_of
from raydlio.studies.suite.settings import SuiteSettings


def look_at_own_data(
    jobs: Sequence[SuiteJob], settings: SuiteSettings, stack: ExitStack
) -> dict[str, Any]:
    """The completed settings of each such job, by its name. A cluster goes on the stack."""

    def plan_the_others(own: dict[str, Any]) -> None:
        if others := [job for job in jobs if job.name in own or not reads_own_data(job)]:
            plan_parts(others, settings, space_for(settings.space_budget, None), own=own)

    return completed_settings(list(filter(reads_own_data, jobs)), settings, stack, plan_the_others)


def with_place(settings: SuiteSettings, jobs: Sequence[SuiteJob]) -> SuiteSettings:
    """A suite that writes nothing needs no --data-dir, and goes by its first job's."""
    if settings.data_dir is None and all(map(reads_own_data, jobs)):
        return replace(settings, data_dir=jobs[0].given[jobs[0].benchmark.place])
    return settings


def data_read(
    jobs: Sequence[SuiteJob], parts: Sequence[Part[Any]], settings: SuiteSettings
) -> list[DataRead]:
    """The user's data. Refuses a suite whose other parts would write there."""
    read = [
        (job, data)
        for job, part in zip(jobs, parts, strict=True)
        if reads_own_data(job)
        for data in work_of(job, part.settings).data_read()
    ]
    if read and not all(map(reads_own_data, jobs)):
        with open_store(settings.env, settings.env_file) as store:
            for job, data in read:
                if lies_in(settings.location(), data, store):
                    raise UsageError(
                        f"the suite would write in {settings.location()}, inside the data that "
                        f"{job.name} reads",
                        "raydlio only reads that data. Give a --data-dir outside it.",
                    )
    return [data for _, data in read]
