"""The driver's side: accelerators serve requests, and share their prompts' KV cache on storage."""

from __future__ import annotations

from dataclasses import replace
from itertools import islice
from typing import TYPE_CHECKING

from raydlio.config.locations import is_object_location
from raydlio.errors import StorageError
from raydlio.kinds.kvcache.diagnosis import case_of, diagnose, settled
from raydlio.kinds.kvcache.figures import figures_of, operations_table, requests_table
from raydlio.kinds.kvcache.folder import CacheFolder
from raydlio.kinds.kvcache.lost_writes import kept_chunks, require_all_kept
from raydlio.kinds.kvcache.order_of_use import Uses, uses_by_engine
from raydlio.kinds.kvcache.plan import MARKER_BYTES, plan_kvcache, prefill_of, require_whole_engines
from raydlio.kinds.kvcache.rank import RankRecord, serve
from raydlio.kinds.kvcache.result import KvCacheFigures, KvCacheResult
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.kinds.kvcache.shortfalls import warnings_of
from raydlio.metrics.probe import Probe
from raydlio.metrics.progress import Progress
from raydlio.rank.bulk_reading import ByteRange
from raydlio.results.base import Common
from raydlio.runner.hosts import require_memory
from raydlio.runner.job import Job
from raydlio.runner.probe import Checks, at_ranges, at_writes
from raydlio.runner.storage import require_room
from raydlio.storage.base import StorageOptions
from raydlio.units import format_bytes

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_PROBED_CHUNKS = 1024  # Of each engine.


class KvCache(Job[KvCacheResult]):
    command = "kvcache"

    def __init__(self, settings: KvCacheSettings) -> None:
        self.location = settings.location()
        self.plan, self._schedule = plan_kvcache(settings)
        super().__init__(f"{self.plan.model}-kvcache", self.plan.ranks)
        self._prefill, self._o_direct = prefill_of(settings), settings.o_direct
        self._is_bucket = is_object_location(self.location)
        self._uses: list[Uses] = []
        self._folder: CacheFolder | None = None
        self._records: list[RankRecord] = []
        self._probes, self._checks = settings.probe, Checks()
        self._probe: Probe | None = None

    def locations(self) -> list[str]:
        return [self.location]

    def prepare(self, group: RankGroup) -> None:
        require_whole_engines(group.hosts, self.plan.tensor_parallel)
        require_memory(
            group,
            self.plan.buffer_bytes // self.plan.tensor_parallel,
            "Use more hosts, or lower --concurrency, --chunk-tokens or --scale.",
        )
        self._folder = folder = CacheFolder(self.workspace, self.location)
        direct = folder.claim(group, self.plan.piece_bytes)
        if len(folder.sites) > 1:
            raise StorageError(
                f"{group.host_of(folder.sites[1][0])} does not see what {group.host_of(0)} writes "
                f"in {self.location}",
                "All hosts share the cache: mount the same storage at that path on each.",
            )
        if self._o_direct and not direct and not self._is_bucket:
            raise StorageError(f"{self.location} refuses O_DIRECT", "Leave out --o-direct.")
        direct &= self._o_direct or self.plan.layout == "vllm"
        self.plan = replace(self.plan, hosts=tuple(group.hosts), direct=direct)
        self._check_room(group, folder)
        plan = self.plan
        may_evict = plan.distinct_bytes // plan.chunk_bytes > (plan.files_per_engine or 0)
        none = [Uses.none()] * plan.engines
        self._uses = uses_by_engine(self._schedule, plan.engines) if may_evict else none

    def measure(self, group: RankGroup) -> None:
        assert self._folder
        plan, requests = self.plan, self._schedule.requests

        def share(rank: int) -> list[object]:
            engine, place = divmod(rank, plan.tensor_parallel)
            if place:
                return [(), Uses.none()]
            return [requests[engine :: plan.engines], self._uses[engine]]

        stage = Progress("serving", total=len(requests), unit="requests")
        records = group.all(
            serve, self._folder.path, plan, self._prefill, per_rank_args=share, stage=stage
        )
        self._records = [record for record in records if record]

    def verify(self, group: RankGroup) -> None:
        assert self._folder
        require_all_kept(group, self._folder.path, self.plan, self._records)

    def follow_up(self, group: RankGroup) -> None:
        assert self._folder
        if not self._probes:
            return
        plan, records, folder = self.plan, self._records, self._folder.path
        figures = figures_of(plan, self._schedule, records)
        case = case_of(group, plan, figures, records, None, self._is_bucket)
        if settled(plan, figures, case):
            return
        kept = kept_chunks(records)
        # The probe's files must not take the cache past its capacity.
        free_bytes = (plan.capacity_bytes or 0) - sum(map(len, kept)) * plan.chunk_bytes
        aim = at_writes(folder, "", bool(plan.direct), plan.chunk_bytes, free_bytes, plan.leaders)
        if case.operation == "read":
            chunks = islice({c for own in kept for c in own}, _PROBED_CHUNKS * plan.engines)
            ranges = [ByteRange(plan.key(chunk), 0, plan.chunk_bytes) for chunk in chunks]
            own = {rank: ranges[n :: plan.engines] for n, rank in enumerate(plan.leaders)}
            aim = at_ranges(
                folder, StorageOptions(direct=bool(plan.direct)), lambda rank: own.get(rank, [])
            )
        self._probe = self._checks.probe(group, case, aim)

    def clean_up(self, group: RankGroup) -> None:
        if self._folder:
            self._folder.remove(group)

    def result(self, group: RankGroup | None, common: Common) -> KvCacheResult:
        plan, records = self.plan, self._records
        figures, diagnosis = KvCacheFigures(), None
        if records and group and common["status"] == "completed":
            figures = figures_of(plan, self._schedule, records)
            case = case_of(group, plan, figures, records, self._probe, self._is_bucket)
            diagnosis = diagnose(plan, figures, case)
        return KvCacheResult(
            **common,
            model=plan.model,
            cache_dir=self.location,
            plan=plan,
            kvcache=figures,
            diagnosis=diagnosis,
            warnings=(*warnings_of(plan, figures), *self._checks.warnings),
            retries=sum(record.retries for record in records),
            requests=requests_table(plan, records) if records else None,
            operations=operations_table(plan, records) if records else None,
        )

    def _check_room(self, group: RankGroup, folder: CacheFolder) -> None:
        plan, location = self.plan, self.location
        if (capacity_bytes := plan.capacity_bytes) is None:
            capacity_bytes = max(folder.default_capacity(group, 0.5), plan.least_bytes)
            plan = self.plan = replace(plan, capacity_bytes=capacity_bytes)
        needed_bytes = min(plan.distinct_bytes + MARKER_BYTES, capacity_bytes)
        need = f"the cache needs {format_bytes(needed_bytes)}"
        require_room(
            group,
            folder.path,
            needed_bytes,
            lambda free: f"{need}, and {location} has {free} free",
            "Free some space, lower --capacity, or shrink the chunks with --scale.",
            files=needed_bytes // plan.chunk_bytes,
        )
