"""raydlio in a Ray job that it did not submit: `ray job submit`, a RayJob, or a script in one."""

from __future__ import annotations

import contextlib
import functools
import json
import os
import re
import shlex
from collections.abc import Iterator
from pathlib import Path

from raydlio.config import origin
from raydlio.config.environment import Environment
from raydlio.errors import ClusterError
from raydlio.launch.jobs.outbox import Outbox, job_config
from raydlio.metrics.progress import Observer

_HEAD = "node:__internal_head__"
_COPY_S = 60.0
_LOG_HEAD_BYTES = 200_000


class PlainJob:
    """Keeps a copy of each result, since the job's own folder may go with the job."""

    def __init__(self, outbox: Outbox) -> None:
        self._outbox, self._copies = outbox, dict[str, Path]()
        self._has_announced = self._has_news = False

    def announce(self, environment: Environment, observer: Observer) -> None:
        if not self._has_announced and (names := self._recorded(environment)):
            self._has_announced = True
            observer.note(
                "warning: Ray keeps this job's command and runtime_env, with the value of "
                f"{', '.join(names)}, and shows them to all who may list jobs. If that is a "
                "secret, replace it. Then set it on the head and give only its name, as in -x "
                f"{names[0]}; or run raydlio with --address http://HEAD:8265, which seals it."
            )

    def keep(self, parent: str, path: str, content: bytes | None) -> None:
        """`parent` holds the result's folder. None is for a file that was deleted."""
        root = next((each for each in self._copies if path.startswith(f"{each}/")), parent)
        with contextlib.suppress(OSError):  # The result itself is saved all the same.
            if root not in self._copies:
                self._copies[root] = self._outbox.new_output(os.path.basename(root), root)
            self._has_news = True
            copy = self._copies[root] / os.path.relpath(path, root)
            if content is None:
                copy.unlink()
            else:
                copy.parent.mkdir(parents=True, exist_ok=True)
                copy.write_bytes(content)

    def close(self, observer: Observer) -> None:
        if self._has_news:
            self._has_news = False
            command = f"raydlio fetch {shlex.quote(self._outbox.job)} --address http://HEAD:8265"
            observer.note(f"note: to bring the results to your machine: {command}")
            self._copy_to_head(observer)

    def _copy_to_head(self, observer: Observer) -> None:
        """A driver that asked for resources runs on a worker, which an autoscaler may remove."""
        import ray

        from raydlio.launch.cluster.monitor import ask_ray
        from raydlio.launch.supply import node
        from raydlio.launch.supply.installing import Nodes

        if not ray.is_initialized():
            return
        try:
            head = next(n["NodeID"] for n in ask_ray(ray.nodes) if _HEAD in n["Resources"])
            if head != ray.get_runtime_context().get_node_id():
                logs, paths = self._outbox.logs, self._outbox.folder.rglob("*")
                files = {str(p.relative_to(logs)): p.read_bytes() for p in paths if p.is_file()}
                nodes = Nodes({head: "the head"}, observer, _COPY_S)
                nodes.run(node.store_in_logs, {head: (files,)}, "copying the results to the head")
        except (ClusterError, OSError, StopIteration):
            observer.note("warning: `raydlio fetch` gets the results only while this node lives")

    def _recorded(self, environment: Environment) -> list[str]:
        record = json.dumps(job_config().get("runtime_env"))
        log = self._outbox.logs / f"job-driver-{self._outbox.job}.log"
        with contextlib.suppress(OSError), log.open(errors="replace") as file:
            record += "".join(re.findall("Running entrypoint.*", file.read(_LOG_HEAD_BYTES))[:1])
        return [
            name
            for name, value in environment.values.items()
            if Environment({name: value}).redact(value) != value
            and re.search(rf"""(=|": )['"]?{re.escape(value)}""", record)
        ]


@contextlib.contextmanager
def attended(environment: Environment, observer: Observer) -> Iterator[None]:
    """Around a verb's work, while its cluster lasts. Outside such a job it does nothing."""
    if job := plain_job():
        job.announce(environment, observer)
    try:
        yield
    finally:
        if job:
            job.close(observer)


@functools.cache
def plain_job() -> PlainJob | None:
    if origin.mirror or not (outbox := Outbox.of_this_job()):
        return None
    origin.result_watchers.append((job := PlainJob(outbox)).keep)
    return job
