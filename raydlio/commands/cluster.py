"""Keeping a cluster that was started over ssh, so that several jobs share one start."""

from __future__ import annotations

import contextlib
import os
import signal
import time
from dataclasses import dataclass, replace
from typing import Literal

from raydlio.config.settings import verb
from raydlio.errors import ClusterError, Interrupted, UsageError
from raydlio.launch.cluster.discovery import is_this_machine, start_over_ssh
from raydlio.launch.options import Launch
from raydlio.launch.signals import interruptible
from raydlio.launch.ssh import state as ssh_state
from raydlio.launch.ssh.state import KeptHost
from raydlio.metrics.health import named
from raydlio.output.progress import showing
from raydlio.output.text import table
from raydlio.units import counted

_STATES = {
    "up": "The cluster is up. Commands use it until `raydlio cluster down`.",
    "degraded": "The cluster has lost hosts. Run `raydlio cluster down`, then `cluster up` again.",
    "dead": "The cluster is no longer running. Forget it with `raydlio cluster down`.",
    "down": "No cluster is kept.",
}


@dataclass(frozen=True, kw_only=True)
class ClusterStatus:
    status: Literal["up", "degraded", "dead", "down"]
    """`degraded` has lost a host; `dead` has lost its head; `down` means that none is kept."""
    address: str | None = None
    hosts: tuple[KeptHost, ...] = ()


@verb(Launch)
def cluster_up(launch: Launch) -> ClusterStatus:
    """Start Ray on `hosts` or those of `hostfile`."""
    names = [host.name for host in launch.named_hosts]
    if launch.address:
        raise UsageError("`cluster up` starts a cluster of its own", "Leave --address out.")
    if all(map(is_this_machine, names)):
        raise UsageError(
            "`cluster up` needs the names of other machines", "Add --hosts a,b or --hostfile FILE."
        )
    before = cluster_status()
    if before.status == "dead":
        ssh_state.forget()
    elif before.status == "up" and {host.name for host in before.hosts} == set(names):
        return before
    elif before.status != "down":
        raise UsageError(
            f"a cluster is kept already, on {named([host.name for host in before.hosts])}",
            "Remove it first with `raydlio cluster down`.",
        )
    try:
        with interruptible(), showing(launch.progress) as observer, contextlib.ExitStack() as undo:
            started = start_over_ssh(launch, observer)
            undo.callback(started.stop)
            started.address()
            started.keep()
            undo.pop_all()
    except KeyboardInterrupt:
        raise Interrupted from None
    return cluster_status()


def cluster_status() -> ClusterStatus:
    """Asks no host, so it never waits."""
    if not (kept := ssh_state.load()):
        return ClusterStatus(status="down")
    if not kept.is_running():
        hosts = tuple(replace(host, up=False) for host in kept.hosts)
        return ClusterStatus(status="dead", address=kept.address, hosts=hosts)
    whole = all(host.up for host in kept.hosts)
    return ClusterStatus(
        status="up" if whole else "degraded", address=kept.address, hosts=kept.hosts
    )


def cluster_down() -> ClusterStatus:
    """Remove the kept cluster, and with it any job that runs there. Returns the hosts it had."""
    from raydlio.launch.ssh.cluster import STOP_TIMEOUT_S

    try:
        kept = ssh_state.load()
    except ClusterError:  # A controller also ends when its record is gone.
        ssh_state.forget()
        kept = None
    if not kept:
        return ClusterStatus(status="down")
    for ending in (signal.SIGTERM, signal.SIGKILL):
        if kept.is_running():
            with contextlib.suppress(ProcessLookupError):
                os.kill(kept.pid, ending)
        deadline = time.monotonic() + STOP_TIMEOUT_S
        while kept.is_running() and time.monotonic() < deadline:
            time.sleep(0.05)
    ssh_state.forget()
    return ClusterStatus(status="down", hosts=tuple(replace(h, up=False) for h in kept.hosts))


def cluster_summary(state: ClusterStatus) -> str:
    if state.status == "down" and state.hosts:
        return f"Removed the cluster from {counted(len(state.hosts), 'host')}."
    rows = [(host.name, host.address, "up" if host.up else "lost") for host in state.hosts]
    parts = [table([("HOST", "ADDRESS", "STATE"), *rows])] if rows else []
    return "\n\n".join([*parts, _STATES[state.status]])
