"""What raydlio makes of an mpirun line, without a cluster."""

import shlex

from raydlio.cli.main import build_parser
from raydlio.launch.options import Launch
from raydlio.mpi.cli.translation import CommandLine
from raydlio.mpi.driver.hosts import HostChoice
from raydlio.rank.topology import cpu_groups


def read(text, verb="mpirun"):
    arguments = build_parser().parse_words([verb, *shlex.split(text)])
    return CommandLine(arguments, with_mpi=verb != "exec")


def choice_of(text, verb="mpirun"):
    line = read(text, verb)
    return HostChoice(line.request, Launch(**line.options))


def hosts_of(text, verb="mpirun"):
    """The ranks' hosts, joined. Each host has this machine's CPUs."""
    choice = choice_of(text, verb)
    names = [host.name for host in choice.launch.named_hosts]
    topology = {level: cpu_groups(level) for level in choice.levels}
    return "".join(place.host for place in choice.layout(names, [topology] * len(names)).placed)
