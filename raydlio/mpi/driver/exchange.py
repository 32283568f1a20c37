"""The driver's part in PMI and PMIx: it joins the hosts' keys, once for each fence."""

from __future__ import annotations

from collections import defaultdict, deque
from collections.abc import Iterator

from raydlio.mpi.host.messages import Fence, Lookup, World

_Key = tuple[str, tuple[int, ...] | None]


class KeyExchange:
    def __init__(self, world: World) -> None:
        self._world = world
        self._arrived: dict[_Key, dict[int, deque[bytes]]] = {}
        self._outboxes: dict[int, list[Fence | Lookup]] = defaultdict(list)
        self.completed = 0
        """How many fences have completed."""

    def add(self, host: int, message: Fence | Lookup) -> None:
        if isinstance(message, Lookup):
            owner = self._world.host_of_rank[message.rank]
            self._outboxes[owner if message.data is None else message.asking_host].append(message)
            return
        key = (message.protocol, message.ranks)
        if key not in self._arrived:
            hosts = {self._world.host_of_rank[rank] for rank in self._ranks(key)}
            self._arrived[key] = {each: deque() for each in sorted(hosts)}
        queues = self._arrived[key]
        queues[host].append(message.data)
        if all(queues.values()):
            joined = Fence(*key, b"".join(queue.popleft() for queue in queues.values()))
            for each in queues:
                self._outboxes[each].append(joined)
            self.completed += 1
            if not any(queues.values()):
                del self._arrived[key]

    def take(self, host: int) -> list[Fence | Lookup]:
        return self._outboxes.pop(host, [])

    def ranks_in_open_fences(self) -> Iterator[tuple[int, bool]]:
        """Each rank of an unfinished fence, and whether its host has arrived."""
        for key, queues in self._arrived.items():
            for rank in self._ranks(key):
                yield rank, bool(queues[self._world.host_of_rank[rank]])

    def _ranks(self, key: _Key) -> tuple[int, ...] | range:
        return key[1] or range(self._world.size)
