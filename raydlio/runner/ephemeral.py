"""Paths that will be gone when the Ray job is."""

from __future__ import annotations

import os

from raydlio.config import origin
from raydlio.launch.jobs.outbox import JOB_CONFIG
from raydlio.results.base import ResultWarning
from raydlio.storage.mounts import filesystem_of

_RAYS_CACHE = "/runtime_resources/working_dir_files/"


def ephemeral_results(location: str) -> ResultWarning | None:
    """`raydlio fetch` gets a job's results from the head, unless that goes with the job too."""
    if not (_in_job_on_kubernetes() and _on_containers_own_disk(location)) or origin.mirror:
        return None
    return ResultWarning(
        "fleeting_results",
        f"The results go to {location}, in this pod's own filesystem. `raydlio fetch` gets them "
        "only while the cluster's head lives. To keep them, give --results-dir an object URI, such "
        "as s3://bucket/results, or a shared mount.",
    )


def ephemeral_data(location: str) -> ResultWarning | None:
    """The driver's own mounts say nothing here: the ranks' hosts may have others."""
    if not _in_rays_cache(location):
        return None
    return ResultWarning(
        "fleeting_data",
        f"{location} is in Ray's copy of the job's working directory, on each node's own disk, "
        "and will be deleted with it. Give the absolute path or URI of the storage under test.",
    )


def _in_rays_cache(location: str) -> bool:
    return os.path.isabs(location) and _RAYS_CACHE in location


def _in_job_on_kubernetes() -> bool:
    return JOB_CONFIG in os.environ and "KUBERNETES_SERVICE_HOST" in os.environ


def _on_containers_own_disk(location: str) -> bool:
    return os.path.isabs(location) and filesystem_of(location) in ("overlay", "tmpfs")
