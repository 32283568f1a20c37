"""One load by so many replicas at once: who takes part, and what the storage gave them."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

from raydlio.analysis.warnings import cached_share
from raydlio.kinds.model_load.plan import ModelLoadPlan
from raydlio.kinds.model_load.rank import Loaded, Place
from raydlio.kinds.model_load.result import Round
from raydlio.kinds.model_load.strategies import CACHED
from raydlio.metrics.transfers import RankTransfer


def places(host_of_rank: Sequence[int], tensor_parallel: int) -> list[Place]:
    """A replica is so many consecutive ranks."""
    found = []
    for first in range(0, len(host_of_rank), tensor_parallel):
        hosts = list(host_of_rank[first : first + tensor_parallel])
        found += [Place(n, n - hosts.index(h), hosts.count(h)) for n, h in enumerate(hosts)]
    return found


@dataclass(frozen=True)
class TimedRound:
    plan: ModelLoadPlan
    """With this round's strategy."""
    loads: Sequence[Loaded]
    """Of the ranks that took part, which are the first."""
    host_of_rank: Sequence[int]

    @cached_property
    def parts(self) -> list[RankTransfer]:
        """Through the page cache, a host needs each byte once, however many ranks read it."""
        parts = [each.transfer for each in self.loads]
        if self.plan.strategy not in CACHED:
            return parts
        by_host: dict[int, list[RankTransfer]] = defaultdict(list)
        for part in parts:
            by_host[self.host_of_rank[part.rank]].append(part)
        return [part for own in by_host.values() for part in self._shared_out(own)]

    @property
    def ready_s(self) -> float:
        return max(part.own_s for part in self.parts)

    @property
    def figures(self) -> Round:
        size_bytes = sum(part.bytes for part in self.parts)
        return Round(
            replicas=len(self.loads) // self.plan.tensor_parallel,
            ready_s=self.ready_s,
            bytes_read=size_bytes,
            bytes_per_s=size_bytes / self.ready_s,
        )

    @property
    def replica_ready_s(self) -> tuple[float, ...]:
        times, size = [part.own_s for part in self.parts], self.plan.tensor_parallel
        return tuple(max(times[first : first + size]) for first in range(0, len(times), size))

    @property
    def cached_share(self) -> float | None:
        return cached_share((part.bytes, part.bytes_from_storage) for part in self.parts)

    @property
    def opening_share(self) -> float:
        return sum(each.opening_s for each in self.loads) / sum(p.own_s for p in self.parts)

    @property
    def hosts_if_shared(self) -> int | None:
        """The number of hosts, if replicas shared a page cache and so their reads."""
        hosts = self.host_of_rank[: len(self.loads)]
        pairs = {(host, rank // self.plan.tensor_parallel) for rank, host in enumerate(hosts)}
        is_shared = self.plan.strategy in CACHED and len(pairs) > len(set(hosts))
        return len(set(hosts)) if is_shared else None

    def _shared_out(self, parts: Sequence[RankTransfer]) -> list[RankTransfer]:
        """Evenly, since the kernel charges a page to whichever rank asked for it first."""
        needed = min(self.plan.model_bytes or 0, sum(part.bytes for part in parts))
        counts = [part.bytes_from_storage for part in parts]
        fetched = None if None in counts else sum(filter(None, counts)) // len(parts)
        each, rest = divmod(needed, len(parts))
        return [
            replace(part, bytes=each + (index < rest), bytes_from_storage=fetched)
            for index, part in enumerate(parts)
        ]
