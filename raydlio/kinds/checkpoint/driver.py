"""The driver's side of the checkpointing benchmark."""

from __future__ import annotations

import time
from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from functools import partial
from statistics import fmean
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
from raydlio.kinds.checkpoint import loader, warnings
from raydlio.kinds.checkpoint import rank as tasks
from raydlio.kinds.checkpoint.choice import layout_of
from raydlio.kinds.checkpoint.content import BLOCK_BYTES
from raydlio.kinds.checkpoint.figures import CheckpointFigures, transfer, transfer_figures
from raydlio.kinds.checkpoint.folder import CheckpointFolder, Loadable
from raydlio.kinds.checkpoint.folder_tasks import flush
from raydlio.kinds.checkpoint.layout import FileRead, Layout, checkpoint_name
from raydlio.kinds.checkpoint.original import refusal_of, require_apart
from raydlio.kinds.checkpoint.plan import plan_checkpoint, plan_loading
from raydlio.kinds.checkpoint.restore import Restore, places
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.checkpoint.rules import judge_checkpoint
from raydlio.metrics.operations import Round
from raydlio.metrics.probe import Probe
from raydlio.metrics.progress import Progress
from raydlio.metrics.reads import ReadCounters
from raydlio.metrics.transfers import Operation, RankTransfer, transfers_table
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.rank.bulk_reading import ByteRange
from raydlio.results.base import Common, Diagnosis, ResultWarning
from raydlio.results.outside import DataRead
from raydlio.runner.hosts import require_memory
from raydlio.runner.job import Claim, Job
from raydlio.runner.probe import Checks, at_ranges, at_writes
from raydlio.runner.transfers import deeper_by, transfer_case
from raydlio.storage.base import StorageOptions
from raydlio.units import MIB, counted, format_bytes, format_rate, format_seconds

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_WORTH_A_PROBE_S = 2.0
"""Of the saves or the loads, whichever took less time."""
_LARGEST_READ_BYTES = 256 * MIB
"""PyTorch reads a tensor with one call, which a filesystem cuts far smaller than this anyway."""
_PROBE_BUFFERS_BYTES = 512 * MIB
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
        layout: Layout | None = None,
        restore_ranks: int | None = None,
    ) -> None:
        """By default all the hosts' ranks save the workload's own layout, and all restore it."""
        super().__init__(workload.model.name, sum(host.ranks for host in hosts))
        self.workload, self._probes = workload, probes
        self._layout = layout or layout_of(workload, self.ranks)
        self.plan = plan_checkpoint(workload, hosts, self._layout, restore_ranks)
        self._restore_ranks = restore_ranks or self._layout.ranks
        self._folder = CheckpointFolder(self._layout, location, self.workspace)
        self._restore: Restore
        self._copies_s: list[float] = []
        self._as_torch = bool(self._layout.indexes) and not (location.is_object or location.direct)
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
        if self._layout.source:
            require_apart(self._layout.source, self.location)

    def locations(self) -> list[str]:
        return [self.location]

    def data_read(self) -> list[DataRead]:
        own = DataRead(self.location, lambda folder: folder.startswith("global_epoch"))
        return [own, *map(DataRead, filter(None, [self._layout.source]))]

    def claims(self) -> list[Claim]:
        return [Claim("checkpoints", self.location, bool(self.plan.num_checkpoints_write))]

    def prepare(self, group: RankGroup) -> None:
        self.plan = plan = plan_checkpoint(
            self.workload, group.hosts, self._layout, self._restore_ranks
        )
        if plan.like:  # Again where the ranks are: a host has its own links and mounts.
            for refusal in filter(
                None, group.all(refusal_of, plan.like, self.location, ranks=group.leaders)
            ):
                raise refusal
        writes, reads = plan.num_checkpoints_write, self._reads
        if reads and self.workload.checkpoint.recovery_rank_shift and not plan.rank_shift:
            group.observer.note("note: checkpoint.recovery_rank_shift does nothing on one host")
        if reads:
            threads, request_bytes, _ = self._load_depth(1)
            buffer_bytes = min(threads * request_bytes, plan.checkpoint_bytes)
            hint = "Use more hosts, or lower reader.read_threads or reader.transfer_size."
            require_memory(group, buffer_bytes, hint)
            self._restore = Restore(
                self._layout, self._restore_ranks, plan.rank_shift, group.host_index
            )
        self._folder.open(group, plan, writing=bool(writes), loading=bool(reads))
        if writes:
            shared = ""
            if reads and self._restore.share_saved_elsewhere():
                shared = "only save, with --num-checkpoints-read 0"
                if plan.rank_shift:
                    shared = "turn off checkpoint.recovery_rank_shift"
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
                aim = at_ranges(self.location, StorageOptions(direct=self._direct), self._ranges_of)
            elif self._layout.ranks < group.ranks:  # The probe's writers would be too many.
                continue
            if not place or case.elapsed_s >= _WORTH_A_PROBE_S:
                self._probed[operation] = self._checks.probe(group, case, aim)

    def result(self, group: RankGroup | None, common: Common) -> CheckpointResult:
        completed, plan = common["status"] == "completed", self.plan
        records = self._as_the_jobs_ranks()
        figures = transfer_figures(records, completed)
        stall_s = fmean(self._copies_s) if self._copies_s else figures.get("save_duration_s")
        return CheckpointResult(
            **common,
            accelerator_type=self.workload.accelerator,
            workload=self.workload.to_dict(),
            checkpoint_folder=self.location,
            plan=plan,
            checkpoint=CheckpointFigures(
                bytes=plan.checkpoint_bytes,
                scale=plan.scale,
                stall_s=stall_s if completed else None,
                **figures,
            ),
            warnings=tuple(self._warnings()),
            diagnosis=self._diagnosis(group) if completed and group else None,
            rules=judge_checkpoint(
                self.workload,
                plan.ranks,
                location=self.location,
                completed=completed,
                restores_as_dlio=self._layout.restores_as_dlio,
            ),
            retries=sum(record.retries for record in self._records),
            transfers=transfers_table(records),
        )

    def _save(self, group: RankGroup, count: int) -> None:
        settings, savers = self.workload.checkpoint, places(self._layout.ranks, group.ranks)
        after_s, background = settings.time_between_checkpoints, settings.background
        for number in range(1, count + 1):
            stage = Progress(f"saving checkpoint {number}/{count}")
            try:
                saved = group.all(tasks.save, number, after_s, background, stage=stage)
            except StorageError as error:
                error.hint += (
                    f" The next run in {self.location} removes what this one left of "
                    f"{checkpoint_name(1, number)}."
                )
                raise
            self._record(group, stage, [saved[rank].records[0] for rank in savers])
            if background:
                self._copies_s.append(max(each.pause_s for each in saved))

    def _as_the_jobs_ranks(self) -> list[RankTransfer]:
        """The records, with the numbers that the saving and the restoring job give their ranks."""
        counts = {"save": self._layout.ranks, "load": self._restore_ranks}
        numbers = {
            operation: {place: rank for rank, place in enumerate(places(count, self.ranks))}
            for operation, count in counts.items()
        }
        return [replace(each, rank=numbers[each.operation][each.rank]) for each in self._records]

    @property
    def _reads(self) -> int:
        return 0 if self.location == NULL else self.plan.num_checkpoints_read

    @property
    def _evicts(self) -> bool:
        return self.workload.reader.evict and self._folder.traits.has_cache

    def _prepare_loads(self, group: RankGroup) -> None:
        self._found = self._folder.find(group, _names(self._reads), self._restore)
        if self._evicts and not (self.plan.num_checkpoints_write and self.plan.fsync):
            group.all(flush, ranks=group.leaders, stage=Progress("flushing the checkpoints"))

    def _load(self, group: RankGroup) -> None:
        workload, count, depth = self.workload, self._reads, self._load_depth(1)
        for number, (name, loadable) in enumerate(zip(_names(count), self._found, strict=True), 1):
            order = loader.Load(
                number=number,
                name=name,
                seed=loadable.seed,
                threads=depth.in_flight,
                request_bytes=depth.request_bytes,
                as_torch=self._as_torch,
                indexes=len(self._layout.indexes),
                after_s=workload.checkpoint.time_between_checkpoints,
            )
            stage = Progress(f"loading checkpoint {number}/{count}")
            own = partial(self._load_arguments, loadable)
            loaded = group.all(loader.load, order, per_rank_args=own, stage=stage)
            self._record(group, stage, [loaded[rank] for rank in self._restore.places])

    def _load_arguments(self, loadable: Loadable, rank: int) -> tuple[list[FileRead], list[str]]:
        reads = [r._replace(size_bytes=loadable.sizes[r.name]) for r in self._restore.reads[rank]]
        return reads, list(self._restore.tended[rank]) if self._evicts else []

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
        return [
            each for name in _names(self._reads) for each in self._restore.probed_by(rank, name)
        ]

    def _parts(self, operation: Operation) -> list[RankTransfer]:
        """As the judge and the warnings are to see them."""
        parts = [record for record in self._records if record.operation == operation]
        return self._restore.without_sharing(parts) if parts and operation == "load" else parts

    def _cases(self, group: RankGroup) -> list[tuple[Operation, Case]]:
        """The one that took longer first."""
        cases = []
        for operation, requests in self._requests.items():
            deeper: Callable[[int], Depth | None] = self._load_depth
            depth = self._load_depth(1)
            if operation == "save" or self._as_torch:  # One at a time, whatever the settings.
                depth = Depth(1, BLOCK_BYTES)
                deeper = deeper_by(depth, lambda _: None, _FILES_AT_ONCE * BLOCK_BYTES)
            probe = self._probed.get(operation)
            case = transfer_case(group, self._parts(operation), requests, depth, deeper, probe)
            is_alike = case.requests_are_alike and not self._layout.indexes
            cases.append((operation, replace(case, requests_are_alike=is_alike)))
        return sorted(cases, key=lambda each: -each[1].elapsed_s)

    def _load_depth(self, factor: int) -> Depth:
        if self._as_torch:
            return Depth(1, _LARGEST_READ_BYTES)
        objects = is_object_location(self.location)
        depth = Depth(*plan_loading(self.workload, objects=objects))
        if factor == 1:
            return depth
        most = max(depth.in_flight, _PROBE_BUFFERS_BYTES // depth.request_bytes)
        threads = min(factor * depth.in_flight, MOST_IN_FLIGHT, most)
        return Depth(threads, depth.request_bytes, Advice.params({"reader.read_threads": threads}))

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
        loads, evicts = self._parts("load"), self.workload.reader.evict
        is_shifted = bool(loads and self.plan.rank_shift)
        from_other_hosts = (
            is_shifted and self._restore.share_saved_elsewhere() > 1 - MAX_CACHED_SHARE
        )
        loading = warnings.of_loads(loads, from_other_hosts, evicts)
        yield from {warning.code: warning for warning in (*loading, *saving)}.values()
        if any(each.seed is None for each in self._found):
            yield warnings.UNCHECKED
        if self.location != NULL:
            yield from warnings.of_clients(self._records)
        yield from self._checks.warnings


def _names(count: int) -> list[str]:
    return [checkpoint_name(1, number) for number in range(1, count + 1)]
