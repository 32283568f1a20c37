"""`--on-error continue` on a rank: the storage's errors are counted, and the work goes on."""

from __future__ import annotations

from time import perf_counter, sleep

from raydlio.errors import StorageError
from raydlio.rank.context import RankContext
from raydlio.storage.base import Lane

PATIENCE = 15
"""In stall timeouts: for how long a run that goes on past stalls waits, before it fails."""
_PAUSE_S = 0.25
"""Before a request that failed is made again."""


class Patience:
    """Threads may share one."""

    def __init__(self, context: RankContext) -> None:
        self._context = context
        self.failing_since: float | None = None
        """A request that works sets this to None."""

    def count(self, error: StorageError, skipped_samples: int = 0) -> None:
        """Raises it once no request at all has worked for as long as a stall may last."""
        context, now = self._context, perf_counter()
        self.failing_since = since = self.failing_since or now
        recorder = context.recorder
        if now - since > context.stall_timeout_s or not (recorder and recorder.is_on):
            raise error
        recorder.failed(error.message.splitlines()[0], skipped_samples)

    def pause_after(self, error: StorageError, lane: Lane) -> None:
        """Counts it. The caller then tries again."""
        self.count(error)
        lane.busy_since = lane.busy_since or perf_counter()  # It still waits for the storage.
        sleep(_PAUSE_S)
