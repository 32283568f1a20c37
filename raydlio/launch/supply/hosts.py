"""Readies the hosts of a run."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from raydlio.launch.cluster.placement import Node
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Observer


def supply_hosts(
    nodes: Sequence[Node], launch: Launch, observer: Observer
) -> list[dict[str, Any] | None]:
    """The runtime_env that each node's ranks need, if any."""
    return [None] * len(nodes)
