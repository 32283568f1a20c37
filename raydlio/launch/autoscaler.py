"""What Ray tells of the nodes that have yet to come."""

from __future__ import annotations

import os
import textwrap
import time

import ray
from ray.experimental import internal_kv


def may_grow(patience_s: float = 0.0) -> bool:
    """False for a cluster without a monitor, such as one that raydlio started.

    `ray start --head` always has one, and nodes may still be joining it, as under Slurm. KubeRay's
    runs in a container of its own, which may be slower to start than the job.
    """
    if "RAY_USAGE_STATS_KUBERAY_IN_USE" in os.environ:
        return True
    deadline = time.monotonic() + patience_s
    while not internal_kv._internal_kv_get(b"AutoscalerMetricsAddress"):
        if time.monotonic() >= deadline:
            return False
        time.sleep(0.25)
    return True


def launches() -> str:
    """The autoscaler's own account, as a sentence. Empty if it gives none, as version 1 does."""
    try:
        from ray.autoscaler.v2.sdk import get_cluster_status

        status = get_cluster_status(str(ray.get_runtime_context().gcs_address), timeout=3)
    except Exception:  # Not a stable part of Ray, and only a detail of another error.
        return ""
    if failed := status.failed_launches:
        cause = textwrap.shorten(failed[0].details or "no cause given", 300).rstrip(".")
        return f"The autoscaler could not launch {failed[0].ray_node_type_name}: {cause}. "
    coming = len(status.pending_nodes) + sum(each.count for each in status.pending_launches)
    return f"The autoscaler is still starting {coming:,} more. " if coming else ""
