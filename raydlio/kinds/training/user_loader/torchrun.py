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
    """Any that the user sent keeps that value."""
    shared = group.first(_reserve_master) | {
        "GROUP_WORLD_SIZE": str(len(group.hosts)),
        "ROLE_NAME": "default",
        "TORCHELASTIC_RUN_ID": secrets.token_hex(8),
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",  # There is no agent, so rank 0 serves the store.
    }
    sent = frozenset(group.environment.values)
    group.all(_set, shared, sent, per_rank_args=lambda rank: [group.host_index[rank]])


def _reserve_master(context: RankContext) -> dict[str, str]:
    holder = context.state[socket.socket] = reserve_port(context.address)
    return master_variables(context.address, holder.getsockname()[1])


def _set(context: RankContext, shared: Mapping[str, str], sent: frozenset[str], host: int) -> None:
    variables = {
        **shared,
        **rank_variables(context.rank, context.ranks, context.local_rank, context.local_ranks),
        "ROLE_RANK": str(context.rank),
        "ROLE_WORLD_SIZE": str(context.ranks),
        "GROUP_RANK": str(host),
        "NODE_RANK": str(host),
    }
    os.environ.update({name: value for name, value in variables.items() if name not in sent})
