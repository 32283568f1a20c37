"""`--on-error continue`: a reader that counts the storage's errors, and tries again."""

from __future__ import annotations

import contextlib
from collections.abc import Generator, Sequence
from time import perf_counter

from raydlio.config.workload import Workload
from raydlio.dataset.shards import Piece
from raydlio.errors import NotFoundError, StorageError
from raydlio.formats.base import Format
from raydlio.kinds.training.loaders.reader import PieceReader
from raydlio.rank.context import RankContext
from raydlio.rank.patience import Patience
from raydlio.storage.base import Lane, Storage

_TRYING_S = 5.0
"""After failing for this long, a file is skipped, so that one bad file does not end the run."""


class PatientReader(PieceReader):
    """Damaged files and wrong bytes still end the run: no failover explains those."""

    def __init__(
        self,
        context: RankContext,
        workload: Workload,
        storage: Storage,
        file_format: Format | None = None,
    ) -> None:
        super().__init__(context, workload, storage, file_format)
        self._patience = Patience(context)
        self._good_key = ""

    def fetch(self, piece: Piece, lane: Lane) -> Generator[int]:
        given, skip_at = 0, None
        while True:
            try:
                read = 0
                for samples in super().fetch(piece, lane):
                    self._patience.failing_since, self._good_key = None, piece.key
                    if (read := read + samples) > given:
                        new, given = read - given, read
                        yield new
                return
            except StorageError as error:
                skip_at = skip_at or perf_counter() + _TRYING_S
                is_skipped = perf_counter() >= skip_at or self._is_deleted(error)
                self._go_past(error, lane, (piece.samples - given) * is_skipped)
                if is_skipped:
                    yield from [piece.samples - given] * (given < piece.samples)
                    return

    def block_starts(self, piece: Piece, lane: Lane, fresh: bool) -> Sequence[int]:
        skip_at = perf_counter() + _TRYING_S
        while perf_counter() < skip_at:
            try:
                return super().block_starts(piece, lane, fresh)
            except StorageError as error:
                self._go_past(error, lane, 0)
        return (0,)

    def _is_deleted(self, error: StorageError) -> bool:
        """A mount that has gone lacks every file. One missing file will not come back."""
        with contextlib.suppress(StorageError):
            is_missing = isinstance(error, NotFoundError) and bool(self._good_key)
            return is_missing and self.storage.exists(self._good_key)
        return False

    def _go_past(self, error: StorageError, lane: Lane, skipped_samples: int) -> None:
        if skipped_samples:
            self._patience.count(error, skipped_samples)
            lane.busy_since = lane.opened_at = 0.0
        else:
            self._patience.pause_after(error, lane)
