"""The commands about hosts: `doctor`, `cluster`, and the launcher of programs."""

from __future__ import annotations

from argparse import Namespace

from raydlio.cli.command import Task, add_settings, command
from raydlio.config.flags import given_flags
from raydlio.config.parser import Handler, Parser
from raydlio.output.printing import show


@command("doctor", "check the hosts, their network and storage", Task.HOSTS)
def _doctor(parser: Parser) -> Handler:
    from raydlio.commands.doctor.checks import DoctorSettings, doctor, health_summary

    add_settings(parser, DoctorSettings)

    def examine(arguments: Namespace) -> int:
        health = doctor(**given_flags(arguments, DoctorSettings))
        show(health, health_summary(health), arguments.json)
        return int(health.status == "failed")

    return examine


@command("cluster", "keep a cluster over ssh for several runs", Task.HOSTS)
def _cluster(parser: Parser) -> Handler:
    from raydlio.commands.cluster import cluster_down, cluster_status, cluster_summary, cluster_up
    from raydlio.launch.options import Launch

    parser.add_argument("action", choices=("up", "status", "down"), help="what to do")
    add_settings(parser, Launch)

    def manage(arguments: Namespace) -> int:
        if arguments.action == "up":
            state = cluster_up(**given_flags(arguments, Launch))
        else:
            state = cluster_down() if arguments.action == "down" else cluster_status()
        show(state, cluster_summary(state), arguments.json)
        return int(state.status != "up" and arguments.action != "down")

    return manage


@command("mpiexec", "the same as mpirun", Task.HOSTS)
@command("mpirun", "start an MPI program on the hosts", Task.HOSTS)
def _mpirun(parser: Parser) -> Handler:
    from raydlio.mpi.cli.command import build

    return build(parser, with_mpi=True)


@command("exec", "run any command on the hosts, with no MPI", Task.HOSTS)
def _exec(parser: Parser) -> Handler:
    from raydlio.mpi.cli.command import build

    return build(parser, with_mpi=False)
