"""Going on with an unfinished suite, and the command that repeats a finished one."""

from __future__ import annotations

import hashlib
import json
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from raydlio.commands.report import open_store
from raydlio.config.locations import PathLike
from raydlio.errors import UsageError
from raydlio.launch.options import Launch
from raydlio.launch.selector import describe, parse_selector
from raydlio.metrics.progress import Observer
from raydlio.results.files import find_saved
from raydlio.results.loading import load
from raydlio.studies.job_file import JobSpec
from raydlio.studies.suite.plan import SuitePlan
from raydlio.studies.suite.result import Suite

_PLACEMENT = ("hostfile", "num_client_hosts", "accelerators_per_host", "interface")


def earlier_suite(
    resume: PathLike | bool, root: PathLike, data_dir: str, jobs: Sequence[JobSpec], launch: Launch
) -> Suite:
    where = root if isinstance(resume, bool) else resume
    with open_store(launch.env, launch.env_file) as store:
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
        raise UsageError(f"{latest.results_path} has other parts", "Give the same --file again.")
    return latest


def settings_of(
    jobs: Sequence[JobSpec],
    plan: SuitePlan,
    space_bytes: int | None,
    keeps_data: bool,
    launch: Launch,
) -> dict[str, str]:
    """For each part, a digest of what it runs, within which budgets, where and under what label."""
    shared = command_line(plan.data_dir, None, plan.time_budget_s, space_bytes, keeps_data, launch)

    def digest(job: JobSpec, seconds: float) -> str:
        own = [shared, seconds, job.kind, job.workload and job.workload.to_dict(), job.arguments]
        return hashlib.sha256(json.dumps(own, sort_keys=True, default=str).encode()).hexdigest()[
            :16
        ]

    return {job.name: digest(job, part.seconds) for job, part in zip(jobs, plan.parts, strict=True)}


def parts_to_keep(
    earlier: Suite, settings: Mapping[str, str], command: str, observer: Observer
) -> Suite:
    """The earlier suite with only the parts whose figures hold under today's settings."""

    def holds(name: str) -> bool:
        if earlier.part_settings:
            return earlier.part_settings.get(name) == settings[name]
        return earlier.command == command and "--file" not in command  # As 0.2 saved it.

    done = [part for part in earlier.parts if part.status == "completed"]
    if changed := [part.name for part in done if not holds(part.name)]:
        observer.note(
            f"note: running {', '.join(changed)} again, since the suite's file or flags "
            f"have changed. It began as: {earlier.command}"
        )
    return replace(earlier, parts=tuple(part for part in done if holds(part.name)))


def command_line(
    data_dir: str,
    file: PathLike | None,
    time: object,
    space: object | None,
    keeps_data: bool,
    launch: Launch,
) -> str:
    flags = {"data_dir": data_dir, "file": file, "time_budget": time, "space_budget": space}
    hosts = [launch.hosts] if isinstance(launch.hosts, str) else launch.hosts
    flags |= {"hosts": hosts and ",".join(hosts)} | {
        key: getattr(launch, key) for key in _PLACEMENT
    }
    flags |= {
        "bind_to": None if launch.bind_to == "none" else launch.bind_to,
        "node_selector": describe(parse_selector(launch.node_selector)),
        "label": launch.label,
    }
    pairs = [(f"--{key.replace('_', '-')}", value) for key, value in flags.items() if value]
    pairs += (("--meta", f"{key}={value}") for key, value in launch.meta_pairs.items())
    pairs += (("-x", word.partition("=")[0]) for word in launch.env)
    words = ["raydlio", "suite", *["--keep-data"] * keeps_data]  # It changes the sizes.
    for flag, value in pairs:
        text = os.fspath(value) if isinstance(value, os.PathLike) else str(value)
        words += [f"{flag}={text}"] if text.startswith("-") else [flag, text]
    return shlex.join(words)
