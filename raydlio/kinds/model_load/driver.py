"""The driver's side: replicas of a served model start at once, and read its safetensors files."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING

from raydlio.analysis.case import Advice, Case, Depth
from raydlio.analysis.judge import judge
from raydlio.analysis.warnings import cache_unknown, cached_share, page_cache
from raydlio.config.locations import NULL, is_object_location, normalize_location
from raydlio.dataset.own.read_only import no_advice_to_write
from raydlio.errors import DatasetError, RunError, UsageError
from raydlio.kinds.model_load import presets
from raydlio.kinds.model_load.originals import originals_of
from raydlio.kinds.model_load.plan import (
    ModelLoadPlan,
    headers_of,
    ranges_of,
    smaller_counts,
)
from raydlio.kinds.model_load.presets import ModelRecipe
from raydlio.kinds.model_load.rank import ModelFile, allows_direct, find_model, load, model_keys
from raydlio.kinds.model_load.result import ModelLoadFigures, ModelLoadResult, Round
from raydlio.kinds.model_load.settings import ModelLoadSettings
from raydlio.metrics.latency import Histogram
from raydlio.metrics.probe import Probe
from raydlio.metrics.progress import Progress
from raydlio.metrics.reads import ReadCounters, reads_table
from raydlio.metrics.transfers import RankTransfer, transfers_table
from raydlio.rank.bulk_reading import BulkRead, ByteRange, drop_from_cache
from raydlio.results.base import Common, ResultWarning
from raydlio.results.outside import DataRead
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.job import Claim, Job
from raydlio.runner.probe import Checks, at_ranges
from raydlio.runner.storage import hosts_apart, require_room
from raydlio.runner.transfers import deeper_by, transfer_case
from raydlio.runner.wrong_bytes import require_right_bytes, sample_bytes
from raydlio.storage.mounts import WHERE_DIRECT_IS_UNCACHED
from raydlio.storage.registry import storage_class
from raydlio.units import MIB, counted, format_bytes, format_rate, format_seconds
from raydlio.workspace.file_list import NAME as FILE_LIST

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_SAMPLED_READS = 50_000
_PROBE_BUFFERS_BYTES = 512 * MIB


class ModelLoad(Job[ModelLoadResult]):
    command = "model-load"

    def __init__(self, settings: ModelLoadSettings) -> None:
        self._settings, self.location = settings, normalize_location(settings.model_dir)
        storage_class(self.location)
        if self.location == NULL:
            raise UsageError("null:// keeps no model to load", "Use a real storage.")
        ranks = settings.ranks(settings.replicas * settings.tensor_parallel, "the number of ranks")
        self.model = settings.model or self.location.rstrip("/").rpartition("/")[2]
        super().__init__(f"{self.model[:40]}-load", ranks)
        self._shards = presets.preset_shards(self.model, settings.scale) if settings.model else []
        # As Run:ai's Model Streamer, which vLLM can load with.
        threads, request_bytes = 8 if is_object_location(self.location) else 16, 8 * MIB
        self.plan = ModelLoadPlan(
            ranks=ranks,
            hosts=planned_hosts(settings, ranks),
            replicas=settings.replicas,
            tensor_parallel=settings.tensor_parallel,
            strategy=settings.strategy,
            concurrency=settings.concurrency or threads,
            request_bytes=request_bytes,
            files=len(self._shards) or None,
            model_bytes=sum(shard.size_bytes for shard in self._shards) or None,
        )
        self._removes = False
        self._files: list[ModelFile] = []
        self._ranges: list[list[ByteRange]] = []
        self._rounds: dict[int, list[RankTransfer]] = {}
        self._reads: list[ReadCounters] = []
        self._probe: Probe | None = None
        self._checks = Checks()

    def locations(self) -> list[str]:
        return [self.location]

    def data_read(self) -> list[DataRead]:
        return [DataRead(self.location)]

    def claims(self) -> list[Claim]:
        return [Claim("model", self.location, bool(self._shards))]

    def prepare(self, group: RankGroup) -> None:
        location, plan = self.location, self.plan
        if self._shards:
            self._generate(group)
        records = self.workspace.share(group, location, ModelRecipe, [FILE_LIST])
        with no_advice_to_write(instead="Check --model-dir, and that every host can read it."):
            found = self._files = self._find(group)
        if apart := hosts_apart(group, location, [found[0].key, found[-1].key]):
            raise DatasetError(
                f"{apart[0]} and {group.host_of(0)} do not see the same model in {location}",
                "Mount the same storage at that path on every host.",
            )
        self._originals = originals_of(location, self._shards, records, found)
        sample_bytes(group, self._originals)
        size = plan.tensor_parallel
        self._ranges = [
            ranges_of(found, plan.strategy, place, size, plan.request_bytes)
            for place in range(size)
        ]
        # The page cache has a part only where the ranks of one replica read the same bytes.
        # Replicas that share a host would share it too, as separate servers cannot.
        pairs = {(host, rank // size) for rank, host in enumerate(group.host_index)}
        shares_cache = plan.strategy == "all" and len(pairs) == len(group.hosts)
        direct = not shares_cache and all(
            group.all(allows_direct, location, found[0].key, ranks=group.leaders)
        )
        sizes = {"files": len(found), "model_bytes": sum(file.size_bytes for file in found)}
        self.plan = replace(plan, hosts=tuple(group.hosts), direct=direct, **sizes)  # type: ignore[arg-type]
        group.all(presets.flush, location, ranks=group.leaders, stage=Progress("flushing"))
        self._evict(group)

    def measure(self, group: RankGroup) -> None:
        self._reads = self._round(group, self.plan.replicas)

    def verify(self, group: RankGroup) -> None:
        require_right_bytes(group, self._originals)

    def follow_up(self, group: RankGroup) -> None:
        """Fewer replicas come after all of them, so that the main figure meets no warm cache."""
        for replicas in smaller_counts(self.plan.replicas) if self._settings.scaling else ():
            self._evict(group)
            self._round(group, replicas)
        if self._settings.probe:
            aim = at_ranges(self.location, self.plan.direct, self._ranges_of)
            self._probe = self._checks.probe(group, self._case(group), aim)

    def clean_up(self, group: RankGroup) -> None:
        if self._removes:
            self.workspace.remove(group, self.location, ModelRecipe)

    def result(self, group: RankGroup | None, common: Common) -> ModelLoadResult:
        parts, size = self._parts, self.plan.tensor_parallel
        figures, diagnosis = ModelLoadFigures(bytes_read=sum(part.bytes for part in parts)), None
        if parts and group and common["status"] == "completed":
            rounds = tuple(_round_of(count, self._rounds[count]) for count in sorted(self._rounds))
            cached = cached_share((part.bytes, part.bytes_from_storage) for part in parts)
            figures = replace(
                figures,
                ready_s=rounds[-1].ready_s,
                bytes_per_s=rounds[-1].bytes_per_s,
                replica_ready_s=tuple(
                    max(part.own_s for part in parts[first : first + size])
                    for first in range(0, len(parts), size)
                ),
                latency=Histogram.merged(reads.histogram for reads in self._reads).latency(),
                cached_percent=None if cached is None else 100 * cached,
                scaling=rounds,
            )
            diagnosis = judge(self._case(group))
        records = [part for each in self._rounds.values() for part in each]
        return ModelLoadResult(
            **common,
            model=self.model,
            model_dir=self.location,
            plan=self.plan,
            model_load=figures,
            diagnosis=diagnosis,
            warnings=tuple(self._warnings(figures)),
            retries=sum(part.retries for part in records),
            transfers=transfers_table(records),
            reads=reads_table(
                [(r, read) for r, own in enumerate(self._reads) for read in own.sample]
            ),
        )

    @property
    def _parts(self) -> list[RankTransfer]:
        return self._rounds.get(self.plan.replicas, [])

    def _case(self, group: RankGroup) -> Case:
        depth = Depth(self.plan.concurrency, self.plan.request_bytes)
        deeper = deeper_by(depth, partial(Advice.flag, "concurrency"), _PROBE_BUFFERS_BYTES)
        return transfer_case(group, self._parts, self._reads, depth, deeper, self._probe)

    def _find(self, group: RankGroup) -> list[ModelFile]:
        try:
            return group.first(find_model, self.location, stage="checking the model")
        except DatasetError as error:
            if not self._shards:
                raise
            hint = "raydlio has just written this model, so the storage lost or changed its bytes."
            raise RunError(error.message, hint) from None

    def _generate(self, group: RankGroup) -> None:
        location, shards = self.location, self._shards
        group.first(presets.check_folder, location, stage="checking the folder")
        earlier = self.workspace.claim(group, location, ModelRecipe)
        if earlier and not any(record.finished for record in earlier):  # Its job was killed.
            self.workspace.remove(group, location, ModelRecipe)
        if there := [key for key in group.first(model_keys, location) if "/" not in key]:
            raise DatasetError(
                f"{location} holds a model already, with {there[0]}",
                "Leave out --model and --scale to load that one, or use an empty folder.",
            )
        needed_bytes = self.plan.model_bytes or 0
        need = f"the model needs {format_bytes(needed_bytes)}"
        require_room(
            group,
            location,
            needed_bytes,
            lambda room: f"{need}, and {location} has {room} free",
            "Free some space, use another --model-dir, or shrink the model with --scale.",
        )
        self._removes = True
        records = self.workspace.declare(group, location, presets.recipe_of(shards))
        stage = Progress("generating the model", total=len(shards), unit="files")
        group.all(presets.write_shards, location, records, shards, stage=stage)
        group.first(presets.write_index, location, records, shards)
        if self._settings.keep:  # From now on it only reads, and others may too.
            self._removes = False
            self.workspace.release(group, finished=True)

    def _evict(self, group: RankGroup) -> None:
        keys = [file.key for file in self._files]
        group.all(drop_from_cache, self.location, keys, ranks=group.leaders)

    def _order(self, name: str) -> BulkRead:
        return BulkRead(
            location=self.location,
            direct=self.plan.direct,
            threads=self.plan.concurrency,
            request_bytes=self.plan.request_bytes,
            shares_requests=True,
            name=name,
        )

    def _ranges_of(self, rank: int) -> list[ByteRange]:
        return self._ranges[rank % self.plan.tensor_parallel]

    def _round(self, group: RankGroup, replicas: int) -> list[ReadCounters]:
        name, busy = f"loading {counted(replicas, 'replica')}", replicas * self.plan.tensor_parallel
        headers = headers_of(self._files)
        answers = group.all(
            load,
            self._order(name),
            _SAMPLED_READS // self.ranks,
            per_rank_args=lambda rank: (
                [headers, self._ranges_of(rank)] if rank < busy else [[], []]
            ),
            stage=Progress(name),
        )[:busy]
        self._rounds[replicas] = parts = [part for part, _ in answers]
        done = _round_of(replicas, parts)
        group.observer.note(
            f"{name}: {format_seconds(done.ready_s)}, {format_rate(done.bytes_per_s)}"
        )
        return [reads for _, reads in answers]

    def _warnings(self, figures: ModelLoadFigures) -> Iterator[ResultWarning]:
        if (scale := self._settings.scale) < 1:
            text = f"--scale shrank the model to {scale:g} of its size, and its time with it."
            yield ResultWarning("scaled", text)
        advice = "Keep the model on a real device, and give each replica a host."
        if cached := page_cache((figures.cached_percent or 0) / 100, advice):
            yield cached
        elif figures.ready_s and figures.cached_percent is None:
            advice = f"On {WHERE_DIRECT_IS_UNCACHED}, use a --strategy that reads with O_DIRECT. "
            yield cache_unknown(
                f"{advice * (not self.plan.direct)}If it is a mounted bucket, give the bucket's "
                "URI instead."
            )
        yield from self._checks.warnings


def _round_of(replicas: int, parts: Sequence[RankTransfer]) -> Round:
    ready_s, size_bytes = max(part.own_s for part in parts), sum(part.bytes for part in parts)
    return Round(
        replicas=replicas, ready_s=ready_s, bytes_read=size_bytes, bytes_per_s=size_bytes / ready_s
    )
