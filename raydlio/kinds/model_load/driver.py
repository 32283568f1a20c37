"""The driver's side: replicas of a served model start at once, and read its safetensors files."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.analysis.case import Case
from raydlio.analysis.warnings import cache_unknown, page_cache
from raydlio.config.locations import NULL, is_object_location, normalize_location
from raydlio.dataset.own.read_only import no_advice_to_write
from raydlio.errors import DatasetError, RunError, UsageError
from raydlio.kinds.model_load import generating, strategies
from raydlio.kinds.model_load.choice import storage_cache, strategy_to_use
from raydlio.kinds.model_load.diagnosis import case_of, diagnose
from raydlio.kinds.model_load.files import (
    FoundModel,
    ModelFile,
    find_model,
    model_keys,
    mount_facts,
)
from raydlio.kinds.model_load.generating import ModelRecipe
from raydlio.kinds.model_load.originals import originals_of
from raydlio.kinds.model_load.plan import ModelLoadPlan, smaller_counts
from raydlio.kinds.model_load.rank import Load, load
from raydlio.kinds.model_load.result import ModelLoadFigures, ModelLoadResult, StrategyTime
from raydlio.kinds.model_load.rounds import TimedRound, places
from raydlio.kinds.model_load.settings import ModelLoadSettings
from raydlio.kinds.model_load.shares import ranges_of
from raydlio.kinds.model_load.strategies import CACHED, Strategy
from raydlio.metrics.latency import Histogram
from raydlio.metrics.probe import Probe
from raydlio.metrics.progress import Progress
from raydlio.metrics.reads import reads_table
from raydlio.metrics.transfers import transfers_table
from raydlio.rank.bulk_reading import ByteRange, drop_from_cache
from raydlio.results.base import Common, ResultWarning
from raydlio.results.outside import DataRead
from raydlio.runner.hosts import planned_hosts, require_memory
from raydlio.runner.job import Claim, Job
from raydlio.runner.probe import Checks, at_ranges
from raydlio.runner.storage import hosts_apart, require_room
from raydlio.runner.wrong_bytes import require_right_bytes, sample_bytes
from raydlio.storage.base import Dropping, StorageOptions
from raydlio.storage.mounts import WHERE_DIRECT_IS_UNCACHED, filesystem_of
from raydlio.storage.registry import storage_class
from raydlio.units import MIB, counted, format_bytes, format_rate, format_seconds, three_digits
from raydlio.workspace.file_list import NAME as FILE_LIST

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_SAMPLED_READS = 50_000
_HELD_BYTES = 256 * MIB  # Of an object store's answers. Further ones are dropped as they arrive.


class ModelLoad(Job[ModelLoadResult]):
    command = "model-load"

    def __init__(self, settings: ModelLoadSettings) -> None:
        self._settings, self.location = settings, normalize_location(settings.model_dir)
        storage_class(self.location)
        if self.location == NULL:
            raise UsageError("null:// keeps no model to load", "Use a real storage.")
        ranks = settings.ranks(settings.replicas * settings.tensor_parallel, "the number of ranks")
        self.model = settings.model_name or self.location.rstrip("/").rpartition("/")[2]
        super().__init__(f"{self.model[:40]}-load", ranks)
        if described := settings.generated:
            described.require_heads_split(settings.tensor_parallel)
        self._shards = generating.shards_of(described, settings.scale) if described else []
        self._on_objects, self._allows_direct = is_object_location(self.location), False
        self.plan = ModelLoadPlan(
            ranks=ranks,
            hosts=planned_hosts(settings, ranks),
            replicas=settings.replicas,
            tensor_parallel=settings.tensor_parallel,
            strategy="all",
            concurrency=1,
            request_bytes=1,
            files=len(self._shards) or None,
            model_bytes=sum(shard.size_bytes for shard in self._shards) or None,
            left_out=("its encoders of images or sound",)
            * bool(described and described.is_text_part),
        )
        # Until a rank has looked, this machine's view of the folder stands in.
        self._choose(None if self._on_objects else filesystem_of(self.location), sys.maxsize)
        self._removes = False
        self._files: list[ModelFile] = []
        self._timed: list[TimedRound] = []
        self._by_strategy: dict[Strategy, TimedRound] = {}
        self._scaling: list[TimedRound] = []
        self._storage_cache: ResultWarning | None = None
        self._probe: Probe | None = None
        self._checks = Checks()

    @property
    def buffer_bytes(self) -> int:
        """The most that a rank's reads in flight take."""
        plans = map(self._planned, self.plan.tries or [self.plan.strategy])
        in_flight_bytes = max(each.concurrency * each.request_bytes for each in plans)
        in_flight_bytes = min(in_flight_bytes, self.plan.model_bytes or in_flight_bytes)
        return min(in_flight_bytes, _HELD_BYTES) if self._on_objects else in_flight_bytes

    def locations(self) -> list[str]:
        return [self.location]

    def data_read(self) -> list[DataRead]:
        return [DataRead(self.location)]

    def claims(self) -> list[Claim]:
        return [Claim("model", self.location, bool(self._shards))]

    def prepare(self, group: RankGroup) -> None:
        location = self.location
        if self._shards:
            self._generate(group)
        records = self.workspace.share(group, location, ModelRecipe, [FILE_LIST])
        with no_advice_to_write(instead="Check --model-dir, and that every host can read it."):
            found, others, self._lookup_s = self._find(group)
        if apart := hosts_apart(group, location, [found[0].key, found[-1].key]):
            raise DatasetError(
                f"{apart[0]} and {group.host_of(0)} do not see the same model in {location}",
                "Mount the same storage at that path on every host.",
            )
        self._files, self._originals = found, originals_of(location, self._shards, records, found)
        sample_bytes(group, self._originals)
        mounts = group.all(mount_facts, location, found[0].key, ranks=group.leaders)
        self._allows_direct = all(mount.allows_direct for mount in mounts)
        self.plan = replace(
            self.plan,
            hosts=tuple(group.hosts),
            files=len(found),
            model_bytes=sum(file.size_bytes for file in found),
            read_ahead_bytes=mounts[0].read_ahead_bytes,
            left_out=(*self.plan.left_out, *others),
        )
        filesystem = None if self._on_objects else mounts[0].filesystem
        self._choose(filesystem, min(mount.available_bytes for mount in mounts))
        require_memory(group, self.buffer_bytes, "Use more hosts, or lower --concurrency.")
        group.all(generating.flush, location, ranks=group.leaders, stage=Progress("flushing"))
        self._evict(group)

    def measure(self, group: RankGroup) -> None:
        plan, timed = self.plan, self._by_strategy
        first, *others = plan.tries or [plan.strategy]
        timed[first] = self._round(group, first, plan.replicas)
        if not (others and plan.default_strategy):
            return
        for strategy in others:
            timed[strategy] = self._round(group, strategy, plan.replicas)
        again = self._round(group, first, plan.replicas, " again")
        self._storage_cache = storage_cache(first, timed[first].ready_s, again.ready_s)
        if self._storage_cache:
            timed[first] = again
        times = {strategy: each.ready_s for strategy, each in timed.items()}
        self.plan = timed[strategy_to_use(times, plan.default_strategy)].plan

    def verify(self, group: RankGroup) -> None:
        require_right_bytes(group, self._originals)

    def follow_up(self, group: RankGroup) -> None:
        """Fewer replicas come after all of them, so that the main figure meets no warm cache."""
        plan = self.plan
        for replicas in smaller_counts(plan.replicas) if self._settings.scaling else ():
            self._scaling.append(self._round(group, plan.strategy, replicas))
        if self._settings.probe:
            aim = at_ranges(self.location, self._options(self._allows_direct), self._probed_ranges)
            self._probe = self._checks.probe(group, self._case(group), aim)

    def clean_up(self, group: RankGroup) -> None:
        if self._removes:
            self.workspace.remove(group, self.location, ModelRecipe)

    def result(self, group: RankGroup | None, common: Common) -> ModelLoadResult:
        main = self._by_strategy.get(self.plan.strategy)
        reads = [each.reads for each in main.loads] if main else []
        figures = ModelLoadFigures(bytes_read=main.figures.bytes_read if main else 0)
        diagnosis, warnings = None, list[ResultWarning]()
        if (scale := self._settings.scale) < 1:
            share = three_digits(scale)
            text = f"--scale shrank the model to {share} of its size, and its time with it."
            warnings.append(ResultWarning("scaled", text))
        if main and group and common["status"] == "completed":
            figures = replace(
                figures,
                ready_s=main.ready_s,
                bytes_per_s=main.figures.bytes_per_s,
                replica_ready_s=main.replica_ready_s,
                latency=Histogram.merged(each.histogram for each in reads).latency(),
                cached_percent=None if main.cached_share is None else 100 * main.cached_share,
                scaling=tuple(each.figures for each in (*self._scaling, main)),
                strategies=tuple(self._strategy_times()) if self.plan.tries else (),
            )
            diagnosis = diagnose(self._case(group), self.plan)
            warnings += self._cache_warnings(main)
        records = [part for each in self._timed for part in each.parts]
        return ModelLoadResult(
            **common,
            model=self.model,
            model_dir=self.location,
            plan=self.plan,
            model_load=figures,
            diagnosis=diagnosis,
            warnings=(*warnings, *self._checks.warnings),
            retries=sum(part.retries for part in records),
            transfers=transfers_table(records),
            reads=reads_table([(r, read) for r, own in enumerate(reads) for read in own.sample]),
        )

    def _choose(self, filesystem: str | None, available_bytes: int) -> None:
        plan, asked = self.plan, self._settings.asked_strategy
        default = strategies.unconfigured(filesystem, plan.model_bytes or 0, available_bytes)
        tries = strategies.candidates(self._on_objects, plan.tensor_parallel)
        self.plan = replace(plan, default_strategy=default, tries=tuple(tries) * (asked == "best"))
        self.plan = self._planned(default if asked is None or asked == "best" else asked)

    def _planned(self, strategy: Strategy) -> ModelLoadPlan:
        together = min(self.plan.tensor_parallel, self.plan.hosts[0].ranks)
        how = (strategy, self._settings.concurrency, self._on_objects, together)
        return replace(
            self.plan,
            strategy=strategy,
            **strategies.reading(*how)._asdict(),
            direct=self._allows_direct and strategy not in CACHED,
            engine_flags=strategies.vllm_flags(*how),
        )

    def _options(self, direct: bool) -> StorageOptions:
        dropping = Dropping(budget_bytes=_HELD_BYTES) if self._on_objects else None
        return StorageOptions(direct=direct, dropping=dropping)

    def _strategy_times(self) -> Iterator[StrategyTime]:
        for each in sorted(self._by_strategy.values(), key=lambda each: each.ready_s):
            yield StrategyTime(
                strategy=each.plan.strategy,
                engine_flags=each.plan.engine_flags,
                ready_s=each.ready_s,
                bytes_read=each.figures.bytes_read,
            )

    def _case(self, group: RankGroup) -> Case:
        return case_of(group, self._by_strategy[self.plan.strategy], self._probe)

    def _probed_ranges(self, rank: int) -> list[ByteRange]:
        plan = self.plan
        # The ranks of a host divide the reading between them when they share its page cache.
        strategy = "spans" if plan.strategy in CACHED else plan.strategy
        place = (rank % plan.tensor_parallel, plan.tensor_parallel)
        return ranges_of(self._files, strategy, *place, max(plan.request_bytes, 8 * MIB))

    def _find(self, group: RankGroup) -> FoundModel:
        try:
            return group.first(find_model, self.location, stage="checking the model")
        except DatasetError as error:
            if not self._shards:
                raise
            hint = "raydlio has just written this model, so the storage lost or changed its bytes."
            raise RunError(error.message, hint) from None

    def _generate(self, group: RankGroup) -> None:
        location, shards = self.location, self._shards
        group.first(generating.check_folder, location, stage="checking the folder")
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
        records = self.workspace.declare(group, location, generating.recipe_of(shards))
        stage = Progress("generating the model", total=len(shards), unit="files")
        group.all(generating.write_shards, location, records, shards, stage=stage)
        group.first(generating.write_index, location, records, shards)
        if self._settings.keep:  # From now on it only reads, and others may too.
            self._removes = False
            self.workspace.release(group, finished=True)

    def _evict(self, group: RankGroup) -> None:
        keys = [file.key for file in self._files]
        group.all(drop_from_cache, self.location, keys, ranks=group.leaders)

    def _round(
        self, group: RankGroup, strategy: Strategy, replicas: int, suffix: str = ""
    ) -> TimedRound:
        plan = self._planned(strategy)
        name = f"loading {counted(replicas, 'replica')}{f' by {strategy}' * bool(plan.tries)}"
        name += suffix
        if self._timed:
            self._evict(group)
        order = Load(
            name=name,
            location=self.location,
            files=self._files,
            lookup_s=self._lookup_s,
            strategy=strategy,
            tensor_parallel=plan.tensor_parallel,
            concurrency=plan.concurrency,
            request_bytes=plan.request_bytes,
            options=self._options(plan.direct),
            sampled=_SAMPLED_READS // self.ranks,
        )
        busy = places(group.host_index, plan.tensor_parallel)[: replicas * plan.tensor_parallel]
        loads = group.all(
            load,
            order,
            per_rank_args=lambda rank: [busy[rank] if rank < len(busy) else None],
            stage=Progress(name),
        )
        self._timed.append(done := TimedRound(plan, loads[: len(busy)], group.host_index))
        group.observer.note(
            f"{name}: {format_seconds(done.ready_s)}, {format_rate(done.figures.bytes_per_s)}"
        )
        return done

    def _cache_warnings(self, main: TimedRound) -> Iterator[ResultWarning]:
        if hosts := main.hosts_if_shared:
            text = (
                f"{counted(self.plan.replicas, 'replica')} ran on {counted(hosts, 'host')}, and "
                "those on one host shared its page cache, so the storage served them once. To "
                "stand for separate servers, give each replica a host, or use --strategy all."
            )
            yield ResultWarning("shared_cache", text, flatters=True)
        advice = "Keep the model on a real device, and stop other programs that have it mapped."
        if cached := page_cache(main.cached_share, advice):
            yield cached
        elif main.cached_share is None:
            advice = f"On {WHERE_DIRECT_IS_UNCACHED}, --strategy all rules that out. "
            yield cache_unknown(
                f"{advice * (not self.plan.direct)}If it is a mounted bucket, give the bucket's "
                "URI instead."
            )
        if self._storage_cache:
            yield self._storage_cache
