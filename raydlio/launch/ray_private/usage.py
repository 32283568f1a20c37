"""What Ray's tasks, actors and placement groups hold on each node.

Ray's public API has only the sum for the cluster. These functions are marked for developers, but
lie in a private module. Where they fail, as over ray://, nothing is known to be held.
"""

from __future__ import annotations

import json
from collections.abc import Mapping
from importlib import import_module
from typing import NamedTuple

from raydlio.launch.jobs.outbox import submission_id

_GROUP = "bundle_group_"
_ENTRYPOINT = {"CPU": "num_cpus", "GPU": "num_gpus", "memory": "memory"}


class Usage(NamedTuple):
    held: Mapping[str, float]
    """By resource."""
    group_ids: frozenset[str]
    """The placement groups that have a bundle there."""


def usage_by_node() -> dict[str, Usage] | None:
    """Two requests, for any number of nodes."""
    try:
        state = import_module("ray._private.state")
        totals, left = state.total_resources_per_node(), state.available_resources_per_node()
    except Exception:
        return None
    return {node: _usage(total, left[node]) for node, total in totals.items() if node in left}


def held_for_driver() -> dict[str, dict[str, float]]:
    """By node: what its job's supervisor holds, or the task or actor that it runs in."""
    import ray

    try:
        context = ray.get_runtime_context()
        if context.worker.mode == ray.WORKER_MODE:
            return {context.get_node_id(): dict(context.get_assigned_resources())}
        if not (job := submission_id()):
            return {}
        read = import_module("ray.experimental.internal_kv")._internal_kv_get
        record = json.loads(read(f"_ray_internal_job_info_{job}", namespace="job"))
        held = {name: record.get(f"entrypoint_{key}") or 0 for name, key in _ENTRYPOINT.items()}
        return {record["driver_node_id"]: held | (record.get("entrypoint_resources") or {})}
    except Exception:
        return {}


def _usage(total: Mapping[str, float], left: Mapping[str, float]) -> Usage:
    """A group's resources are counted once, under their plain names. Objects are no work."""
    held = {
        name: amount - left.get(name, 0)
        for name, amount in total.items()
        if not (name.startswith("node:") or "_group_" in name or name == "object_store_memory")
    }
    groups = (name.rpartition("_")[2] for name in total if name.startswith(_GROUP))
    return Usage(held, frozenset(groups))
