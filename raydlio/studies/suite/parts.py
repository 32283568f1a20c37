"""How each kind of job is fitted to its share of a suite's time and space."""

from __future__ import annotations

import inspect
import math
import time
from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from raydlio.config.host_plan import HostPlan
from raydlio.config.workload import Workload
from raydlio.dataset.datagen import datagen
from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.checkpoint.plan import full_ranks, plan_checkpoint
from raydlio.kinds.kvcache.plan import plan_kvcache, size_in_bytes
from raydlio.kinds.model_load.presets import preset_shards
from raydlio.kinds.training.trial import least_steps
from raydlio.launch.options import Launch
from raydlio.results.base import ResultWarning
from raydlio.studies.job_file import JobSpec
from raydlio.units import KIB, MIB, format_bytes

MODEST_BYTES_PER_S = 100e6
"""What any storage is expected to write. Only this, and not a measured rate, may change a training
workload, so that two systems given the same budgets run the same one."""
_GENERATING_SHARE = 0.25
_SPACE_MARGIN = 0.95
_FILE_OVERHEAD_BYTES = 8 * KIB  # Headers, an index file, and whole blocks.
_SMALLEST_SAMPLE_BYTES = 4 * KIB
_SMALLEST_PART_BYTES = 8 * MIB
_LEAST_CHUNKS = 64
_KV_SETTINGS = inspect.signature(plan_kvcache).parameters


@dataclass
class Room:
    """What a part may use."""

    location: str
    seconds: float
    space_bytes: int
    write_bytes_per_s: float | None = None
    """The best that the suite has seen so far."""

    def writable_bytes(self, share: float) -> float:
        """In this share of the time."""
        rate = self.write_bytes_per_s or MODEST_BYTES_PER_S
        return min(_SPACE_MARGIN * self.space_bytes, rate * self.seconds * share)


class Part:
    place_key: ClassVar[str]
    unscored: ClassVar[tuple[str, ...]] = ()
    """Figures that depend on the size or the load that the suite chose."""
    data_bytes = 0.0

    def __init__(self, job: JobSpec, room: Room) -> None:
        """Raises if the room is too small. `room` is that of the plan."""
        self.job, self.space_bytes = job, room.space_bytes
        self.warnings: list[ResultWarning] = []
        if self.place_key in job.arguments:
            raise ConfigError(
                f"{job.where}: the suite chooses {self.place_key} itself, below --data-dir",
                "Remove that key.",
            )
        try:
            self.fit(room)
        except UsageError as error:
            raise ConfigError(f"{job.where}: {error.message}", error.hint) from None

    def fit(self, room: Room) -> None:
        """Choose the sizes, and set `data_bytes`."""

    def prepare(self, room: Room, options: dict[str, Any]) -> None:
        """Just before the first run."""
        self.fit(room)

    def sized(self, room: Room, seconds_left: float) -> JobSpec:
        """The job for the next run."""
        raise NotImplementedError

    def describe(self) -> str:
        raise NotImplementedError

    def _count(self, key: str, default: int) -> int:
        return self.job.placement.ranks(self.job.arguments.get(key), key, default)

    def _require(self, needed_bytes: float, room: Room) -> None:
        if needed_bytes > room.space_bytes:
            raise ConfigError(
                f"{self.job.name} needs {format_bytes(needed_bytes)}, and the suite may use "
                f"{format_bytes(room.space_bytes)}",
                "Raise --space-budget, free some space, or make that job smaller.",
            )


class Training(Part):
    place_key = "data_dir"

    def fit(self, room: Room) -> None:
        assert self.job.workload
        given = self.job.arguments
        whole = self.job.workload.with_step(given.get("batch_size"), given.get("step_time"))
        if "loader" in given or (self.job.kind == "training" and whole.workflow.checkpoint):
            raise ConfigError(
                "a suite cannot keep a loader, or checkpoints during training, within its budget",
                "Remove `loader`, or add `params: {workflow.checkpoint: false}` and a checkpoint "
                "job.",
            )
        self._is_fixed = "dataset.num_files_train" in whole.overrides
        self._workload = whole.override({"workflow.evaluation": False, "dataset.num_files_eval": 0})
        self._least = whole.dataset.num_files_train if self._is_fixed else self._least_files(whole)
        affordable, divisor = replace(room, write_bytes_per_s=None), 1
        is_shaped = whole.dataset.record_dims or whole.dataset.parquet.columns  # They set the size.
        while (
            not (self._is_fixed or is_shaped)
            and self._bytes(self._least) > affordable.writable_bytes(_GENERATING_SHARE)
            and whole.dataset.record_length_bytes >= 2 * divisor * _SMALLEST_SAMPLE_BYTES
        ):
            divisor *= 2
            self._workload = self._workload.override(_shrunk(whole, divisor))
        self._require(self._bytes(self._least), room)
        self.data_bytes = self._bytes(self._most_files(room.writable_bytes(_GENERATING_SHARE)))
        self.warnings = list(self._shrinking_warnings(divisor))

    def prepare(self, room: Room, options: dict[str, Any]) -> None:
        """The least dataset shows how fast this one can be written, and so how large it can be."""
        began = time.monotonic()
        rate = self._generate(self._least, room, options)
        left_s = _GENERATING_SHARE * room.seconds - 1.5 * (time.monotonic() - began)
        files = self._most_files(min(_SPACE_MARGIN * room.space_bytes, rate * left_s))
        if files > 1.5 * self._least:
            self._generate(files, room, options)

    def sized(self, room: Room, seconds_left: float) -> JobSpec:
        job = replace(self.job, workload=self._workload).with_arguments(
            data_dir=room.location,
            step_time=None,  # It is in the workload, and shrunk with the samples.
        )
        if job.kind != "find-max":
            return job
        trial_s = job.arguments.get("trial_seconds", min(30, max(2, room.seconds / 50)))
        return job.with_arguments(trial_seconds=trial_s, max_seconds=max(1, seconds_left))

    def describe(self) -> str:
        goal = "to its most accelerators" if self.job.kind == "find-max" else "training"
        name = f"{self._workload.model.name} {self._workload.accelerator or ''}"
        return f"{name.strip()}, {goal}"

    def _generate(self, files: int, room: Room, options: dict[str, Any]) -> float:
        self._workload = self._workload.override({"dataset.num_files_train": files})
        done = datagen(self._workload, data_dir=room.location, overwrite=True, **options)
        self.data_bytes = done.bytes_written
        room.write_bytes_per_s = max(room.write_bytes_per_s or 0, done.bytes_per_s)
        return done.bytes_per_s

    def _least_files(self, workload: Workload) -> int:
        ranks = self._count("num_accelerators", 1) if self.job.kind == "training" else 1
        samples = ranks * least_steps(workload) * workload.reader.batch_size
        return math.ceil(samples / workload.dataset.num_samples_per_file)

    def _most_files(self, size_bytes: float) -> int:
        files = self._least if self._is_fixed else int(size_bytes / self._bytes(1000) * 1000)
        while files > self._least and self._bytes(files) > size_bytes:
            files -= max(1, files // 100)
        return max(files, self._least)

    def _bytes(self, files: int) -> float:
        """At most: the sizes are random."""
        dataset = self._workload.dataset
        each = (
            1.02 * dataset.sample_bytes * files
            + 4 * dataset.record_length_bytes_stdev * math.sqrt(files)
        )
        return each * dataset.num_samples_per_file + files * _FILE_OVERHEAD_BYTES

    def _shrinking_warnings(self, divisor: int) -> Iterator[ResultWarning]:
        if divisor > 1:
            yield ResultWarning(
                "shrunk",
                f"To fit the budget, samples and steps are 1/{divisor} of their size. An "
                "accelerator asks for the same bandwidth, in more and smaller reads.",
            )


def _shrunk(workload: Workload, divisor: int) -> dict[str, float]:
    dataset = workload.dataset
    return {
        "dataset.record_length_bytes": dataset.record_length_bytes // divisor,
        "dataset.record_length_bytes_stdev": dataset.record_length_bytes_stdev // divisor,
        "train.computation_time": workload.train.computation_time.mean_s / divisor,
    }


class Checkpoints(Part):
    place_key = "checkpoint_folder"

    def fit(self, room: Room) -> None:
        workload = self.job.workload
        assert workload
        self._saves = Launch().ranks(
            self.job.arguments.get("num_checkpoints_write"), "num_checkpoints_write", 2
        )
        ranks = self._count("num_processes", full_ranks(workload) or 1)
        scale = workload.checkpoint.scale
        given_bytes = (
            self._saves * plan_checkpoint(workload, [HostPlan("", ranks)]).checkpoint_bytes
        )
        if "checkpoint.scale" not in workload.overrides:
            wanted = max(_SMALLEST_PART_BYTES, room.writable_bytes(1 / 12))
            scale = _rounded_down(min(scale, scale * wanted / max(1, given_bytes)))
        self.data_bytes = given_bytes * scale / workload.checkpoint.scale
        self._require(self.data_bytes, room)
        self._workload = workload.override(
            {"checkpoint.scale": scale, "checkpoint.time_between_checkpoints": 0}
        )

    def sized(self, room: Room, seconds_left: float) -> JobSpec:
        return replace(self.job, workload=self._workload).with_arguments(
            checkpoint_folder=room.location, num_checkpoints_write=self._saves
        )

    def describe(self) -> str:
        return f"{self._workload.model.name}, saved and loaded {self._saves} times"


class ModelLoading(Part):
    place_key = "model_dir"
    unscored = ("ready_s",)

    def fit(self, room: Room) -> None:
        if not (model := self.job.arguments.get("model")):
            raise ConfigError(f"{self.job.name} lacks a model to generate")
        whole_bytes = sum(shard.size_bytes for shard in preset_shards(model, 1))
        wanted = max(_SMALLEST_PART_BYTES, room.writable_bytes(1 / 15))
        self._scale = self.job.arguments.get("scale", _rounded_down(min(1, wanted / whole_bytes)))
        self.data_bytes = sum(shard.size_bytes for shard in preset_shards(model, self._scale))
        self._require(self.data_bytes, room)

    def sized(self, room: Room, seconds_left: float) -> JobSpec:
        return self.job.with_arguments(model_dir=room.location, scale=self._scale, keep=False)

    def describe(self) -> str:
        return f"{self.job.arguments['model']}, loaded by its replicas at once"


class KvCache(Part):
    place_key = "cache_dir"
    unscored = (
        "cache_read_bytes_per_s",
        "cache_write_bytes_per_s",
        "requests_per_s",
        "hit_percent",
    )

    def fit(self, room: Room) -> None:
        given = self.job.arguments
        self._own = {
            "capacity": given.get("capacity", int(_SPACE_MARGIN * room.space_bytes)),
            "duration": given.get(
                "duration", None if "trace" in given else max(2, room.seconds / 4)
            ),
            "scale": given.get("scale", 1.0),
            "num_accelerators": self._count("num_accelerators", 1),
        }
        while True:
            settings = {k: v for k, v in {**given, **self._own}.items() if k in _KV_SETTINGS}
            del settings["capacity"]
            plan, _ = plan_kvcache(Launch(), objects=False, **settings)
            if "scale" in given or _LEAST_CHUNKS * plan.chunk_bytes <= room.space_bytes:
                break
            self._require(_SMALLEST_PART_BYTES, room)
            self._own["scale"] /= 2
        self.data_bytes = min(plan.distinct_bytes, size_in_bytes(self._own["capacity"], "capacity"))
        self._require(self.data_bytes, room)

    def sized(self, room: Room, seconds_left: float) -> JobSpec:
        return self.job.with_arguments(cache_dir=room.location, **self._own)

    def describe(self) -> str:
        return f"{self.job.arguments['model']}, serving conversations from a shared KV cache"


def _rounded_down(scale: float) -> float:
    """To two digits."""
    unit = 10.0 ** (math.floor(math.log10(scale)) - 1)
    return float(f"{math.floor(scale / unit + 1e-9) * unit:.2g}")


PARTS: dict[str, type[Part]] = {
    "find-max": Training,
    "training": Training,
    "checkpoint": Checkpoints,
    "kvcache": KvCache,
    "model-load": ModelLoading,
}
