"""How many hosts a job has, for the jobs whose number of ranks follows from that."""

from dataclasses import replace

from raydlio.jobs.session import Session
from raydlio.launch.options import Launch


def with_ranks_per_host(launch: Launch, ranks: int) -> Launch:
    """In place of any counts that the hosts were given."""
    names = [host.name for host in launch.named_hosts]
    return replace(launch, hosts=names or None, hostfile=None, accelerators_per_host=ranks)


def host_count(current: Session) -> int:
    launch = current.launch
    if launch.num_client_hosts:
        return launch.num_client_hosts
    if launch.named_hosts and not any("=" in host.name for host in launch.named_hosts):
        return len(launch.named_hosts)
    current.connect()
    from raydlio.launch.placement import match_hosts, usable_nodes

    nodes = usable_nodes(launch)
    return len(match_hosts(launch.named_hosts, nodes) if launch.named_hosts else nodes) or 1
