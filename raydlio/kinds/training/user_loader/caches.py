"""The driver's side of keeping a loader's data out of the clients' caches, and its warnings."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from raydlio.config.locations import NULL, Location
from raydlio.config.workload import Workload
from raydlio.kinds.training.user_loader import eviction
from raydlio.metrics.progress import Progress
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import ResultWarning
from raydlio.runner.storage import describe_storage
from raydlio.storage.mounts import caching_of

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_EVICTING = Progress("evicting the loader's files", unit="files")


class ClientCaches:
    def __init__(self, workload: Workload, data: Location | None) -> None:
        self._workload, self._data = workload, data
        self._cachings: set[str] = set()
        self._evicts, self._files_opened = False, 0

    def begin(self, group: RankGroup) -> None:
        if not (data := self._data) or data.is_object or data.uri == NULL:
            return
        self._cachings = {caching_of(f.filesystem) for f in describe_storage(group, [data.uri])}
        self._evicts = self._workload.reader.evict and self._cachings != {"memory"}
        pattern = self._workload.dataset.file_pattern
        self._files_opened = self._on_each_host(group, eviction.begin, data.uri, pattern)

    def between_epochs(self, group: RankGroup) -> None:
        self._files_opened = max(self._files_opened, self._on_each_host(group, eviction.evict_read))

    def end(self, group: RankGroup, is_trial: bool) -> None:
        """After a trial, others will read the same files."""
        opened = self._on_each_host(group, eviction.end)
        self._files_opened = max(self._files_opened, opened * is_trial)

    def warnings(self, read_bytes: int, fetched_bytes: int) -> Iterator[ResultWarning]:
        if self._files_opened:
            yield ResultWarning(
                "metadata_warmed",
                f"All {self._files_opened:,} files were opened outside the timing, to evict them "
                "from the clients' memory, so looking them up may have cost less than in a real "
                "job.",
                flatters=True,
            )
        cached = 1 - fetched_bytes / read_bytes if read_bytes else 1
        if cached <= MAX_CACHED_SHARE or (self._data and self._data.is_object):
            return
        if read_bytes and self._cachings and self._cachings <= {"counted", "memory"}:
            text = f"{cached:.0%} of the loader's bytes came from the clients' memory."
            yield ResultWarning("page_cache", f"{text} {self._remedy()}", flatters=True)
        else:
            text = "raydlio cannot tell if the clients' memory served this loader."
            yield ResultWarning("cache_unknown", f"{text} {self._remedy()}")

    def _remedy(self) -> str:
        if self._evicts:
            return (
                "Its files were evicted before each epoch. That misses what it reads twice in one, "
                "keeps mapped, or reads outside --data-dir."
            )
        if not self._cachings:
            return "With --data-dir, its files are evicted before each epoch or trial."
        if "memory" in self._cachings:
            return "Keep the data on a real device."
        return "Add --params reader.evict=true."

    def _on_each_host(self, group: RankGroup, task: Callable[..., int], *arguments: object) -> int:
        if not self._evicts:
            return 0
        return max(group.all(task, *arguments, ranks=group.leaders, stage=_EVICTING))
