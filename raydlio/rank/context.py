"""A rank's identity and state. Every task takes it as its first argument."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field, replace
from typing import Any

from raydlio.metrics.records import StepLog
from raydlio.rank import limits
from raydlio.rank.activity import AT_BARRIER, Activity
from raydlio.rank.recorder import OperationRecorder
from raydlio.storage.base import Storage, StorageOptions
from raydlio.storage.registry import open_storage

_DEADLINE_SHARE = 0.8  # A request gives up, and says why, before the watchdog calls it a stall.


@dataclass(kw_only=True)
class RankContext:
    rank: int = 0
    ranks: int = 1
    local_rank: int = 0
    local_ranks: int = 1
    host: str = "localhost"
    address: str = "127.0.0.1"
    stall_timeout_s: float = 60.0
    spin_s: float = 0.0
    barrier: Callable[[], None] = lambda: None
    warm_barrier: Callable[[], None] = lambda: None
    """Warms the barrier's code in the CPU cache, and lets other threads run."""
    save_checkpoint: Callable[[int, int], None] = lambda epoch, step: None
    activity: Activity = field(default_factory=Activity)
    steps: StepLog = field(default_factory=StepLog)
    recorder: OperationRecorder | None = None
    """Of its operations, from the start of the timing."""
    state: dict[type, Any] = field(default_factory=dict)
    """What one task leaves for the next, by its class."""

    def open_storage(self, location: str, options: StorageOptions | None = None) -> Storage:
        if not self.activity.lanes:  # So that a stall names the storage, whatever the task.
            self.activity.root = location
        deadline_s = _DEADLINE_SHARE * self.stall_timeout_s
        cores = limits.cores_per_rank(self.local_ranks)
        options = replace(
            options or StorageOptions(), rank=self.rank, deadline_s=deadline_s, cores=cores
        )
        return open_storage(location, options)

    def meet(self) -> None:
        """Wait for every other rank."""
        self.activity.state = AT_BARRIER
        self.barrier()
        self.activity.state = ""
