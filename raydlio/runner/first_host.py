"""One rank on a run's first host, to look at storage that the driver's host may not have."""

from __future__ import annotations

import contextlib
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.config.workload import Workload
from raydlio.launch.cluster.discovery import cluster
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Observer
from raydlio.runner.session import session

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


@contextlib.contextmanager
def on_first_host(
    launch: Launch, workload: Workload, keep_cluster: contextlib.ExitStack | None
) -> Iterator[RankGroup]:
    """A cluster that is started for it stays up until `keep_cluster` is closed."""
    with session(launch, workload) as current:
        current.connect()
        if keep_cluster:
            keep_cluster.enter_context(cluster(launch, Observer()))
        first = [host.login for host in launch.named_hosts[:1]] or None
        current.launch = replace(
            launch, hosts=first, hostfile=None, num_client_hosts=None, accelerators_per_host=None
        )
        with current.start_ranks(1, checked=False, with_barrier=False) as group:
            yield group
