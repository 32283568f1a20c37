"""The commands about hosts: `doctor` and `cluster`."""

from __future__ import annotations

from argparse import Namespace
from typing import TYPE_CHECKING

from raydlio.commands.arguments import flags
from raydlio.commands.cluster import cluster_down, cluster_status, cluster_up
from raydlio.commands.doctor.health import health_summary
from raydlio.config.parser import add_command
from raydlio.output.printing import show
from raydlio.output.text import table
from raydlio.units import counted

if TYPE_CHECKING:
    from raydlio.commands.cluster import ClusterStatus
    from raydlio.config.parser import Commands

_STATES = {
    "up": "The cluster is up. Commands use it until `raydlio cluster down`.",
    "degraded": "The cluster has lost hosts. Run `raydlio cluster down`, then `cluster up` again.",
    "dead": "The cluster is no longer running. Forget it with `raydlio cluster down`.",
    "down": "No cluster is kept.",
}


def add_commands(commands: Commands) -> None:
    parser = add_command(commands, "doctor", _doctor, "check the hosts, their network and storage")
    flags.add_workload(parser)
    flags.add_data_dir(parser, "the workload's, or none")
    flags.add_launch(parser)

    parser = add_command(commands, "cluster", _cluster, "keep a cluster over ssh for several runs")
    parser.add_argument("action", choices=("up", "status", "down"))
    flags.add_launch(parser)


def _doctor(arguments: Namespace) -> int:
    from raydlio.commands.doctor.checks import doctor

    described = (arguments.model, arguments.config, arguments.accelerator_type, arguments.params)
    health = doctor(
        flags.workload_from(arguments) if any(described) else None,
        data_dir=arguments.data_dir,
        **flags.launch_options(arguments),
    )
    show(health, health_summary(health), arguments.json)
    return int(health.status == "failed")


def _cluster(arguments: Namespace) -> int:
    if arguments.action == "down":
        state = cluster_down()
        removed = f"Removed the cluster from {counted(len(state.hosts), 'host')}."
        show(state, removed if state.hosts else _STATES["down"], arguments.json)
        return 0
    is_up = arguments.action == "up"
    state = cluster_up(**flags.launch_options(arguments)) if is_up else cluster_status()
    show(state, _cluster_summary(state), arguments.json)
    return int(state.status != "up")


def _cluster_summary(state: ClusterStatus) -> str:
    rows = [(host.name, host.address, "up" if host.up else "lost") for host in state.hosts]
    parts = [table([("HOST", "ADDRESS", "STATE"), *rows])] if rows else []
    return "\n\n".join([*parts, _STATES[state.status]])
