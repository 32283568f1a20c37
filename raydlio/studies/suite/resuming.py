"""Going on with an unfinished suite."""

from __future__ import annotations

import glob
import hashlib
import json
from collections.abc import Mapping, Sequence
from dataclasses import replace

from raydlio.config import origin
from raydlio.config.command_line import command_line
from raydlio.config.locations import PathLike, normalize_location
from raydlio.config.workload_settings import WorkloadSettings
from raydlio.errors import UsageError
from raydlio.metrics.progress import Observer
from raydlio.results.files import find_saved
from raydlio.results.loading import load, open_store
from raydlio.results.summary import Summary
from raydlio.studies.suite.plan import SuiteJob, SuitePlan
from raydlio.studies.suite.result import Suite
from raydlio.studies.suite.settings import SuiteSettings

_SHAPING = (
    *("data_dir", "time_budget", "space_budget", "accelerator_type", "keep_data", "label", "meta"),
    *("hosts", "hostfile", "num_client_hosts", "accelerators_per_host", "interface", "bind_to"),
    *("node_selector", "env"),
)


def earlier_suite(settings: SuiteSettings, root: PathLike, jobs: Sequence[SuiteJob]) -> Suite:
    resume, data_dir = settings.resume, settings.location()
    where = root if isinstance(resume, bool) else resume
    if "://" not in (where := normalize_location(where)):
        where = origin.output_path(where)
    with open_store(settings.env, settings.env_file) as store:
        found = (
            load(saved, tables=False)
            for saved in find_saved(where, store)
            if "suite_" in saved.folder.rpartition("/")[2] or not isinstance(resume, bool)
        )
        suites = [each for each in found if isinstance(each, Suite) and each.data_dir == data_dir]
    if not (unfinished := [each for each in suites if each.status != "completed"]):
        raise UsageError(
            f"{where} holds no unfinished suite on {data_dir}",
            "Give the --data-dir and --results-dir of that suite, or leave out --resume.",
        )
    latest = max(unfinished, key=lambda each: each.started_at)
    if [(p.name, p.kind) for p in latest.plan.parts] != [(job.name, job.kind) for job in jobs]:
        hint = f"It began as: {latest.command}. If an earlier release began it, leave out --resume."
        raise UsageError(f"{latest.results_path} has other parts", hint)
    if "://" not in where:
        origin.used().continued += glob.glob(f"{glob.escape(latest.results_path)}/*.*")
    return latest


def digests_of(
    jobs: Sequence[SuiteJob], plan: SuitePlan, settings: SuiteSettings
) -> dict[str, str]:
    """For each part, a digest of what it runs, within which budgets, where and under what label."""
    others = settings.options().keys() - set(_SHAPING)
    shared = command_line("suite", replace(settings, data_dir=plan.data_dir), without=others)
    # The command has only the names of variables, and an endpoint tells two systems apart.
    shared += "".join(word for word in settings.env if "ENDPOINT" in word.partition("=")[0])

    def digest(job: SuiteJob, seconds: float) -> str:
        own = job.settings(settings, **{job.benchmark.place: plan.data_dir, **job.given})
        workload = own.chosen.to_dict() if isinstance(own, WorkloadSettings) else None
        keys = {key: getattr(own, key) for key in job.given if key != "params"}
        text = json.dumps([shared, seconds, job.kind, workload, keys], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    return {job.name: digest(job, part.seconds) for job, part in zip(jobs, plan.parts, strict=True)}


def parts_to_keep(earlier: Suite, digests: Mapping[str, str], observer: Observer) -> list[Summary]:
    """The earlier suite's parts whose figures hold under today's settings."""
    done = [part for part in earlier.parts if part.status == "completed"]
    kept = [part for part in done if earlier.part_settings.get(part.name) == digests[part.name]]
    if changed := [part.name for part in done if part not in kept]:
        observer.note(
            f"note: running {', '.join(changed)} again, since the suite's file or flags "
            f"have changed. It began as: {earlier.command}"
        )
    return kept
