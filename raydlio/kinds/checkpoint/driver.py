"""The driver's side of the checkpointing benchmark."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.analysis.case import Advice, Case, Depth
from raydlio.analysis.incidents import Incidents
from raydlio.analysis.judge import incident_cause, judge
from raydlio.analysis.probing import MOST_IN_FLIGHT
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
from raydlio.kinds.checkpoint.content import BLOCK_BYTES
from raydlio.kinds.checkpoint.figures import CheckpointFigures, transfer, transfer_figures
from raydlio.kinds.checkpoint.folder import CheckpointFolder, Loadable
from raydlio.kinds.checkpoint.folder_tasks import flush
from raydlio.kinds.checkpoint.plan import checkpoint_name, plan_checkpoint, plan_loading
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.checkpoint.rules import judge_checkpoint
from raydlio.metrics.operations import Round
from raydlio.metrics.probe import Probe
from raydlio.metrics.progress import Progress
from raydlio.metrics.reads import ReadCounters
from raydlio.metrics.transfers import Operation, RankTransfer, transfers_table
from raydlio.rank.bulk_reading import ByteRange
from raydlio.results.base import Common, Diagnosis, ResultWarning
from raydlio.results.outside import DataRead
from raydlio.runner.job import Claim, Job
from raydlio.runner.probe import Checks, at_ranges, at_writes
from raydlio.runner.transfers import deeper_by, transfer_case
from raydlio.units import counted, format_bytes, format_rate, format_seconds

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_WORTH_A_PROBE_S = 2.0
"""Of the saves or the loads, whichever took less time."""
_FILES_AT_ONCE = 16
_DOING = {"save": "Saving", "load": "Loading"}


class Checkpointing(Job[CheckpointResult]):
    workload: Workload
    command = "checkpoint"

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
        self._direct_writes, self._checks = location.direct_writes, Checks()
        self._requests: dict[Operation, list[ReadCounters]] = {}
        self._probed: dict[Operation, Probe | None] = {}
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
        for operation in dict.fromkeys(record.operation for record in self._records):
            self._requests[operation] = group.all(tasks.requests_of, operation)

    def verify(self, group: RankGroup) -> None:
        self._folder.check_saves(group)

    def follow_up(self, group: RankGroup) -> None:
        if not self._probes or self.location == NULL:
            return
        for place, (operation, case) in enumerate(self._cases(group)):
            aim = at_writes(self.location, checkpoint_name(1, 1), self._direct_writes)
            if operation == "load":
                aim = at_ranges(self.location, self._direct, self._ranges_of)
            if not place or case.elapsed_s >= _WORTH_A_PROBE_S:
                self._probed[operation] = self._checks.probe(group, case, aim)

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
            diagnosis=self._diagnosis(group) if completed and group else None,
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
        done, record = transfer(0, parts), group.operations
        end_s, phase = time.time() - record.began_at, f"checkpoint {parts[0].operation}"
        record.rounds.append(Round(phase, end_s - done.duration_s, end_s, done.bytes))
        group.observer.note(
            f"{stage.label}: {format_bytes(done.bytes)} in {format_seconds(done.duration_s)}, "
            f"{format_rate(done.bytes_per_s)}"
        )

    def _ranges_of(self, rank: int) -> list[ByteRange]:
        sizes = (each for found in self._found for each in found.sizes_by_rank[rank].items())
        return [ByteRange(key, 0, stop) for key, stop in sizes]

    def _cases(self, group: RankGroup) -> list[tuple[Operation, Case]]:
        """The one that took longer first."""
        cases = []
        for operation, requests in self._requests.items():
            deeper: Callable[[int], Depth | None] = self._load_depth
            depth = self._load_depth(1)
            if operation == "save":  # A rank writes one file at a time, whatever the settings.
                depth = Depth(1, BLOCK_BYTES)
                deeper = deeper_by(depth, lambda _: None, _FILES_AT_ONCE * BLOCK_BYTES)
            parts = [record for record in self._records if record.operation == operation]
            probe = self._probed.get(operation)
            cases.append((operation, transfer_case(group, parts, requests, depth, deeper, probe)))
        return sorted(cases, key=lambda each: -each[1].elapsed_s)

    def _load_depth(self, factor: int) -> Depth:
        objects = is_object_location(self.location)
        depth = Depth(*plan_loading(self.workload, objects=objects))
        if factor == 1:
            return depth
        keys = {"reader.read_threads": min(factor * depth.in_flight, MOST_IN_FLIGHT)}
        deeper = plan_loading(self.workload.override(keys), objects=objects)
        return Depth(*deeper, Advice.params(keys))

    def _diagnosis(self, group: RankGroup) -> Diagnosis:
        """Of the saves or of the loads, whichever took longer. The other's is in the evidence."""
        if self.location == NULL:
            return Diagnosis("client_cpu", (), "null:// measures the clients.", "Use real storage.")
        cases = self._cases(group)
        if found := incident_cause(cases[0][1]):  # It may have befallen either.
            return found
        judged = [(_DOING[op], judge(replace(case, incidents=Incidents()))) for op, case in cases]
        first, *others = (replace(d, summary=f"{doing}: {d.summary}") for doing, d in judged)
        facts = (each.summary for each in others if each.bottleneck != "unknown")
        return replace(first, evidence=(*first.evidence, *facts))

    def _warnings(self) -> Iterator[ResultWarning]:
        yield from warnings.of_plan(self.plan)
        saving = self._folder.save_warnings(self.plan) if self.plan.num_checkpoints_write else ()
        # A host with over half of the ranks loads some of its own files, despite the shift.
        from_other_hosts = 0 < 2 * self.plan.rank_shift <= self.ranks
        loading = warnings.of_loads(self._records, from_other_hosts, self.workload.reader.evict)
        yield from {warning.code: warning for warning in (*loading, *saving)}.values()
        if any(each.seed is None for each in self._found):
            yield warnings.UNCHECKED
        if self.location != NULL:
            yield from warnings.of_clients(self._records)
        yield from self._checks.warnings


def _names(count: int) -> list[str]:
    return [checkpoint_name(1, number) for number in range(1, count + 1)]
