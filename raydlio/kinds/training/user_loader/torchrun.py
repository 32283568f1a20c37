"""Gives a loader's ranks the variables that torchrun would."""

from __future__ import annotations

import os
import secrets
import socket
from collections.abc import Mapping
from typing import TYPE_CHECKING

from raydlio.rank.context import RankContext
from raydlio.rank.place import master_variables, rank_variables, reserve_port

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


def set_variables(group: RankGroup) -> None:
    """A `MASTER_ADDR` or `MASTER_PORT` that the user sent stays."""
    master, sent = group.first(_reserve_master), group.environment.values
    shared = {name: sent.get(name, value) for name, value in master.items()} | {
        "GROUP_WORLD_SIZE": str(len(group.hosts)),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": secrets.token_hex(8),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # There is no agent, so rank 0 serves the store.
    }
    group.all(_set, shared, per_rank_args=lambda rank: [group.host_index[rank]])


def _reserve_master(context: RankContext) -> dict[str, str]:
    holder = context.state[socket.socket] = reserve_port(context.address)
    return master_variables(context.address, holder.getsockname()[1])


def _set(context: RankContext, shared: Mapping[str, str], host: int) -> None:
    os.environ.update(
        {
            **shared,
            **rank_variables(context.rank, context.ranks, context.local_rank, context.local_ranks),
            "ROLE_RANK": str(context.rank),
            "ROLE_WORLD_SIZE": str(context.ranks),
            "GROUP_RANK": str(host),
            "NODE_RANK": str(host),
        }
    )
