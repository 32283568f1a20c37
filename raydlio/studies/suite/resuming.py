"""Going on with an unfinished suite, and the command that repeats a finished one."""

from __future__ import annotations

import glob
import hashlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from raydlio.config import origin
from raydlio.config.locations import PathLike, normalize_location
from raydlio.config.workload_settings import WorkloadSettings
from raydlio.errors import UsageError
from raydlio.launch.selector import describe, parse_selector
from raydlio.metrics.progress import Observer
from raydlio.results.files import find_saved
from raydlio.results.loading import load, open_store
from raydlio.results.summary import Summary
from raydlio.studies.suite.plan import SuiteJob, SuitePlan
from raydlio.studies.suite.result import Suite
from raydlio.studies.suite.settings import SuiteSettings
from raydlio.units import spell_bytes, spell_seconds

_PLACEMENT = ("hostfile", "num_client_hosts", "accelerators_per_host", "interface")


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
    shared = command_line(replace(settings, file=None))

    def digest(job: SuiteJob, seconds: float) -> str:
        own = job.settings(settings, **{job.benchmark.place: plan.data_dir, **job.given})
        workload = own.chosen.to_dict() if isinstance(own, WorkloadSettings) else None
        keys = {key: getattr(own, key) for key in job.given if key != "params"}
        text = json.dumps([shared, seconds, job.kind, workload, keys], sort_keys=True, default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:16]

    return {job.name: digest(job, part.seconds) for job, part in zip(jobs, plan.parts, strict=True)}


def parts_to_keep(
    earlier: Suite, digests: Mapping[str, str], command: str, observer: Observer
) -> list[Summary]:
    """The earlier suite's parts whose figures hold under today's settings."""

    def holds(name: str) -> bool:
        if earlier.part_settings:
            return earlier.part_settings.get(name) == digests[name]
        return earlier.command == command and "--file" not in command  # As 0.2 saved it.

    done = [part for part in earlier.parts if part.status == "completed"]
    if changed := [part.name for part in done if not holds(part.name)]:
        observer.note(
            f"note: running {', '.join(changed)} again, since the suite's file or flags "
            f"have changed. It began as: {earlier.command}"
        )
    return [part for part in done if holds(part.name)]


def command_line(settings: SuiteSettings) -> str:
    flags: dict[str, object] = {
        "data_dir": settings.location(),
        "file": settings.file,
        "accelerator_type": settings.accelerator_type,
        "time_budget": spell_seconds(settings.time_budget),
        "space_budget": settings.space_budget and spell_bytes(settings.space_budget),
    }
    hosts = [settings.hosts] if isinstance(settings.hosts, str) else settings.hosts
    flags |= {"hosts": hosts and ",".join(hosts)} | {
        key: getattr(settings, key) for key in _PLACEMENT
    }
    flags |= {
        "bind_to": None if settings.bind_to == "none" else settings.bind_to,
        "node_selector": describe(parse_selector(settings.node_selector)),
        "label": settings.label,
    }
    pairs = [(f"--{key.replace('_', '-')}", value) for key, value in flags.items() if value]
    pairs += (("--meta", f"{key}={value}") for key, value in settings.meta_pairs.items())
    pairs += (("-x", word.partition("=")[0]) for word in settings.env)
    words = ["raydlio", "suite", *["--keep-data"] * settings.keep_data]  # It changes the sizes.
    for flag, value in pairs:
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(words)
