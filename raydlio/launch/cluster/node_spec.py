"""How raydlio's own Ray nodes are set up, whichever way they are started."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from importlib.metadata import version

from raydlio.units import MIB

LOOPBACK = "127.0.0.1"
LOOPBACK_ONLY = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}  # Ray's switch for that.
OBJECT_STORE_BYTES = 256 * MIB  # Ray's default is 30% of memory; only records pass through it.

OWN_HEAD_LABEL = "raydlio/head"
"""On the head of a cluster that raydlio started, which has no autoscaler."""
FALLBACK_LABEL = "raydlio/ray-start"
"""On a node that had to be started with `ray start`."""
_OF_ANOTHER_CLUSTER = (
    "RAY_ADDRESS",
    "RAY_AUTH_TOKEN_PATH",
    "RAY_GCS_SERVER_PORT",
    "RAY_JOB_CONFIG_JSON_ENV_VAR",
    "RAY_REDIS_ADDRESS",
)
_GUARDS_METRICS = (2, 61)  # 2.56 serves them on every interface, and asks for no token.
_NO_METRICS = {"RAY_enable_metrics_collection": "0"}
NO_TASK_EVENTS = {"RAY_task_events_report_interval_ms": "0"}
"""For the driver too, which would send them to the GCS every second."""

SETTINGS = {
    "RAY_AUTH_MODE": "token",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_ENABLE_UV_RUN_RUNTIME_ENV": "0",
    "RAY_worker_niceness": "0",
    "RAY_gcs_server_port_wait_time_s": "86400",  # --startup-timeout is the limit.
    # Only the ranks' own deaths should end a run, not Ray's guess at memory pressure.
    "RAY_memory_monitor_refresh_ms": "0",
    **NO_TASK_EVENTS,
    "RAY_event_stats": "0",
    # A forked worker starts at once, so none need wait, one for each core, in case it is wanted.
    "RAY_enable_worker_prestart": "0",
    "RAY_prestart_worker_first_driver": "0",
    "RAY_worker_maximum_startup_concurrency": "8",
    # Chores that Ray does up to ten times a second, on the cores that the ranks need.
    "RAY_raylet_check_gc_period_milliseconds": "5000",
    "RAY_object_manager_timer_freq_ms": "1000",
    "RAY_kill_idle_workers_interval_ms": "2000",
    "RAY_local_fs_monitor_interval_ms": "5000",
    "RAY_io_context_monitor_probe_interval_ms": "5000",
    "RAY_raylet_report_resources_period_milliseconds": "250",
    "RAY_gcs_pull_resource_loads_period_milliseconds": "30000",  # Only an autoscaler needs them.
    "RAY_debug_dump_period_milliseconds": "60000",
    "RAY_free_objects_period_milliseconds": "5000",
    "RAY_DASHBOARD_AGENT_CHECK_PARENT_INTERVAL_S": "3",
    "RAY_DASHBOARD_AGGREGATOR_AGENT_PUBLISH_EVENTS_TO_EXTERNAL_HTTP_SERVICE": "0",
    "EVENT_AGENT_REPORT_INTERVAL_SECONDS": "60",
    "SCAN_EVENT_DIR_INTERVAL_SECONDS": "60",
    "REPORTER_UPDATE_INTERVAL_MS": "30000",
    "OMP_NUM_THREADS": "1",
    "OPENBLAS_NUM_THREADS": "1",
}


class RayletEnded(RuntimeError):
    """While its node was starting. Another attempt may succeed."""


@dataclass(frozen=True, kw_only=True)
class NodeSpec:
    token: str = field(repr=False)
    ip: str = LOOPBACK
    head_address: str | None = None
    """None makes this node the head."""
    name: str | None = None
    cpus: int | None = None
    labels: dict[str, str] = field(default_factory=dict)

    @property
    def all_labels(self) -> dict[str, str]:
        return self.labels | ({} if self.head_address else {OWN_HEAD_LABEL: "true"})


def apply_settings(spec: NodeSpec) -> None:
    """Before Ray is imported."""
    for name in _OF_ANOTHER_CLUSTER:
        os.environ.pop(name, None)
    os.environ.update(SETTINGS, RAY_AUTH_TOKEN=spec.token, **amd_gpu_variables())
    if spec.ip == LOOPBACK:
        os.environ.update(LOOPBACK_ONLY)
    elif ray_version() < _GUARDS_METRICS:
        os.environ.update(_NO_METRICS)


def ray_version() -> tuple[int, ...]:
    return tuple(map(int, version("ray").split(".")[:2]))


def amd_gpu_variables() -> dict[str, str]:
    """Ray refuses ROCR_VISIBLE_DEVICES without HIP's variable. HIP numbers the devices that ROCR
    leaves from 0, so this value hides none of them."""
    visible = os.environ.get("ROCR_VISIBLE_DEVICES")
    if visible is None or "HIP_VISIBLE_DEVICES" in os.environ:
        return {}
    count = len(visible.replace(",", " ").split())
    return {"HIP_VISIBLE_DEVICES": ",".join(map(str, range(count)))}
