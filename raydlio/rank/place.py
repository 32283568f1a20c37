"""The variables by which a user's code learns its place in the job, as torchrun names them."""

from __future__ import annotations

import socket


def rank_variables(rank: int, ranks: int, local_rank: int, local_ranks: int) -> dict[str, str]:
    values = {
        "RANK": rank,
        "WORLD_SIZE": ranks,
        "LOCAL_RANK": local_rank,
        "LOCAL_WORLD_SIZE": local_ranks,
    }
    return {name: str(value) for name, value in values.items()}


def master_variables(address: str, port: int) -> dict[str, str]:
    return {"MASTER_ADDR": address, "MASTER_PORT": str(port)}


def reserve_port(address: str) -> socket.socket:
    """While it is open, the kernel gives its port only to a server that asks for that one."""
    holder = socket.socket(socket.AF_INET6 if ":" in address else socket.AF_INET)
    holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
    holder.bind(("", 0))
    return holder
