"""The socket tree as a backend of `ray.util.collective`. Only ranks import this."""

from __future__ import annotations

from typing import Any, NoReturn

import ray.util.collective as collective
from ray.util.collective.backend_registry import register_collective_backend
from ray.util.collective.collective_group.base_collective_group import BaseGroup

from raydlio.collective.topology import Listener
from raydlio.collective.tree import Membership, SocketTree

BACKEND = "RAYDLIO"


class TreeGroup(BaseGroup):
    """Ray builds a group from its size, rank and name alone, so `connect` follows."""

    tree: SocketTree

    @classmethod
    def backend(cls) -> str:
        return BACKEND

    @classmethod
    def check_backend_availability(cls) -> bool:
        return True

    def connect(self, membership: Membership, listener: Listener, timeout_s: float) -> None:
        self.tree = SocketTree(membership, listener, connect_timeout_s=timeout_s)

    def barrier(self, barrier_options: Any = None) -> None:
        self.tree.barrier()

    def destroy_group(self) -> None:
        self.tree.close()

    def _carries_no_data(self, *args: Any, **kwargs: Any) -> NoReturn:
        raise NotImplementedError(f"the {BACKEND} backend offers only a barrier")

    allreduce = reduce = allgather = broadcast = reducescatter = send = recv = _carries_no_data


register_collective_backend(BACKEND, TreeGroup)


def join_group(
    name: str, ranks: int, membership: Membership, listener: Listener, timeout_s: float
) -> TreeGroup:
    collective.init_collective_group(ranks, membership.me.rank, BACKEND, name)  # type: ignore[arg-type]
    group: TreeGroup = collective.get_group_handle(name)
    group.connect(membership, listener, timeout_s)
    return group
