"""The driver's side of the checkpointing benchmark."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import (
    NULL,
    Location,
    is_object_location,
)
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError, StorageError
from raydlio.kinds.checkpoint import rank as tasks
from raydlio.kinds.checkpoint import warnings
from raydlio.kinds.checkpoint.figures import CheckpointFigures, transfer, transfer_figures
from raydlio.kinds.checkpoint.folder import CheckpointFolder, Loadable
from raydlio.kinds.checkpoint.folder_tasks import flush
from raydlio.kinds.checkpoint.plan import checkpoint_name, plan_checkpoint, plan_loading
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.checkpoint.rules import judge_checkpoint
from raydlio.metrics.hosts import HostFacts
from raydlio.metrics.progress import Progress
from raydlio.metrics.transfers import RankTransfer, transfers_table
from raydlio.rank.bulk_reading import BulkRead, ByteRange
from raydlio.results.base import Common, Diagnosis, ResultWarning
from raydlio.results.outside import DataRead
from raydlio.runner import transfer_diagnosis
from raydlio.runner.job import Claim, Job
from raydlio.runner.transfer_diagnosis import DepthProbe
from raydlio.units import counted, format_bytes, format_rate, format_seconds

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


class Checkpointing(Job[CheckpointResult]):
    workload: Workload
    command = "checkpoint"
    _probe: DepthProbe | None = None

    def __init__(
        self,
        workload: Workload,
        hosts: Sequence[HostPlan],
        location: Location,
        *,
        probes: bool = True,
    ) -> None:
        super().__init__(workload.model.name, sum(host.ranks for host in hosts))
        self.workload, self._probes = workload, probes
        self.plan = plan_checkpoint(workload, hosts)
        self._folder = CheckpointFolder(workload, self.ranks, location, self.workspace)
        self.location, self._direct = location.uri, location.direct
        self._records: list[RankTransfer] = []
        self._found: list[Loadable] = []
        writes, reads = self.plan.num_checkpoints_write, self.plan.num_checkpoints_read
        if not writes and not reads:
            raise ConfigError(
                "this workload neither saves nor loads a checkpoint",
                "Add --num-checkpoints-write N, --num-checkpoints-read N, or both.",
            )
        if 0 < writes < reads:
            raise ConfigError(
                f"cannot load {counted(reads, 'checkpoint')} after saving {writes:,}",
                "Lower --num-checkpoints-read. To load those of an earlier run, save 0.",
            )
        if not writes and self.location == NULL:
            raise ConfigError("null:// keeps no checkpoint to load", "Use a real storage.")

    def locations(self) -> list[str]:
        return [self.location]

    def data_read(self) -> list[DataRead]:
        return [DataRead(self.location, lambda folder: folder.startswith("global_epoch"))]

    def claims(self) -> list[Claim]:
        return [Claim("checkpoints", self.location, bool(self.plan.num_checkpoints_write))]

    def prepare(self, group: RankGroup) -> None:
        self.plan = plan = plan_checkpoint(self.workload, group.hosts)
        writes, reads = plan.num_checkpoints_write, self._reads
        if reads and self.workload.checkpoint.recovery_rank_shift and not plan.rank_shift:
            group.observer.note("note: checkpoint.recovery_rank_shift does nothing on one host")
        self._folder.open(group, plan, writing=bool(writes), loading=bool(reads))
        if writes:
            shared = bool(reads and plan.rank_shift)
            self._folder.prepare_saves(group, plan, _names(writes), shared=shared)
        else:
            self._prepare_loads(group)

    def measure(self, group: RankGroup) -> None:
        if self.plan.num_checkpoints_write:
            self._save(group, self.plan.num_checkpoints_write)
            if self._reads:
                self._prepare_loads(group)
        self._load(group)

    def follow_up(self, group: RankGroup) -> None:
        self._folder.check_saves(group)
        loads = self._parts("load")
        if self._probes and transfer_diagnosis.wants_probe(loads, group.facts):
            sizes = self._found[-1].sizes_by_rank
            threads, size = plan_loading(self.workload, objects=is_object_location(self.location))
            order = BulkRead(
                location=self.location, direct=self._direct, threads=threads, request_bytes=size
            )
            self._probe = transfer_diagnosis.probe_depths(
                group,
                order,
                lambda rank: [ByteRange(key, 0, stop) for key, stop in sizes[rank].items()],
            )

    def result(self, group: RankGroup | None, common: Common) -> CheckpointResult:
        completed, plan = common["status"] == "completed", self.plan
        return CheckpointResult(
            **common,
            accelerator_type=self.workload.accelerator,
            workload=self.workload.to_dict(),
            checkpoint_folder=self.location,
            plan=plan,
            checkpoint=CheckpointFigures(
                bytes=plan.checkpoint_bytes,
                scale=plan.scale,
                **transfer_figures(self._records, completed),
            ),
            warnings=tuple(self._warnings()),
            diagnosis=self._diagnosis(common["hosts"]) if completed else None,
            rules=judge_checkpoint(
                self.workload, self.ranks, location=self.location, completed=completed
            ),
            retries=sum(record.retries for record in self._records),
            transfers=transfers_table(self._records),
        )

    def _save(self, group: RankGroup, count: int) -> None:
        after_s = self.workload.checkpoint.time_between_checkpoints
        for number in range(1, count + 1):
            stage = Progress(f"saving checkpoint {number}/{count}")
            try:
                saved = group.all(tasks.save, number, after_s, stage=stage)
            except StorageError as error:
                error.hint += (
                    f" The next run in {self.location} removes what this one left of "
                    f"{checkpoint_name(1, number)}."
                )
                raise
            self._record(group, stage, [each.records[0] for each in saved])

    @property
    def _reads(self) -> int:
        return 0 if self.location == NULL else self.plan.num_checkpoints_read

    @property
    def _evicts(self) -> bool:
        return self.workload.reader.evict and self._folder.traits.has_cache

    def _prepare_loads(self, group: RankGroup) -> None:
        self._found = self._folder.find(group, _names(self._reads), self.plan.rank_shift)
        if self._evicts and not (self.plan.num_checkpoints_write and self.plan.fsync):
            group.all(flush, ranks=group.leaders, stage=Progress("flushing the checkpoints"))

    def _load(self, group: RankGroup) -> None:
        workload, count = self.workload, self._reads
        threads, request_bytes = plan_loading(workload, objects=is_object_location(self.location))
        for number, (name, loadable) in enumerate(zip(_names(count), self._found, strict=True), 1):
            order = tasks.Load(
                number=number,
                name=name,
                seed=loadable.seed,
                threads=threads,
                request_bytes=request_bytes,
                evict=self._evicts,
                after_s=workload.checkpoint.time_between_checkpoints,
            )
            stage = Progress(f"loading checkpoint {number}/{count}")
            own = [[sizes] for sizes in loadable.sizes_by_rank].__getitem__
            self._record(group, stage, group.all(tasks.load, order, per_rank_args=own, stage=stage))

    def _record(self, group: RankGroup, stage: Progress, parts: Sequence[RankTransfer]) -> None:
        self._records += parts
        done = transfer(0, parts)
        group.observer.note(
            f"{stage.label}: {format_bytes(done.bytes)} in {format_seconds(done.duration_s)}, "
            f"{format_rate(done.bytes_per_s)}"
        )

    def _parts(self, operation: str) -> list[RankTransfer]:
        return [record for record in self._records if record.operation == operation]

    def _diagnosis(self, hosts: Sequence[HostFacts]) -> Diagnosis:
        """Of the saves, which hold training up, unless only the loads show a cause."""
        if self.location == NULL:
            return Diagnosis("client_cpu", (), "null:// measures the clients.", "Use real storage.")
        deeper = "Keep more reads in flight, with --params reader.read_threads=32."
        found = [
            transfer_diagnosis.diagnose_transfers(parts, hosts, probe, deeper)
            for parts, probe in ((self._parts("save"), None), (self._parts("load"), self._probe))
            if parts
        ]
        first, *others = sorted(found, key=lambda each: each.bottleneck == "unknown")
        return replace(first, evidence=(*first.evidence, *(other.summary for other in others)))

    def _warnings(self) -> Iterator[ResultWarning]:
        yield from warnings.of_plan(self.plan)
        saving = self._folder.save_warnings(self.plan) if self.plan.num_checkpoints_write else ()
        # A host with over half of the ranks loads some of its own files, despite the shift.
        from_other_hosts = 0 < 2 * self.plan.rank_shift <= self.ranks
        loading = warnings.of_loads(self._records, from_other_hosts)
        yield from {warning.code: warning for warning in (*loading, *saving)}.values()
        if any(each.seed is None for each in self._found):
            yield warnings.UNCHECKED
        if self.location != NULL:
            yield from warnings.of_clients(self._records)


def _names(count: int) -> list[str]:
    return [checkpoint_name(1, number) for number in range(1, count + 1)]
