"""Training in a suite: on a dataset as large as the budgets allow, or on the user's own."""

from __future__ import annotations

import math
import time
from collections.abc import Sequence
from dataclasses import replace

from raydlio.config.feeding import accelerators_fed
from raydlio.config.workload import Workload
from raydlio.dataset.datagen import datagen
from raydlio.errors import UsageError
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.search_result import MaxSearch
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.kinds.training.trial import least_steps
from raydlio.kinds.training.user_loader.sources import loader_name
from raydlio.kinds.training.view.summary import subject_of
from raydlio.launch.options import Launch
from raydlio.results.base import Record, ResultWarning
from raydlio.results.view import View
from raydlio.runner.fitting import SPACE_MARGIN, Part, Room, Speed
from raydlio.runner.settings import SearchSettings
from raydlio.units import KIB, MIB

_GENERATING_SHARE, _SLOWEST_SHARE = 0.2, 0.5  # Of a part's time.
_LEAST_GROWTH, _GROWTH = 1.5, 3.0  # Of a dataset. For less, it is not worth writing again.
_FILE_OVERHEAD_BYTES = 8 * KIB  # Headers, an index file, and whole blocks.
_SMALLEST_SAMPLE_BYTES = 4 * KIB
_READING_SHARE = 0.25  # Of a part's time, in compute. Slow storage and a comparison take longer.
_SIZE_UNKNOWN = ResultWarning(
    "unsized", "Only its loader knows how large the data is, which may fit in the storage's cache."
)


class OwnDataPart(Part[TrainingSettings]):
    """The user's data stays as it is, so only the run's length is fitted."""

    def fit(self, room: Room) -> None:
        written, whole = self.written, self.written.chosen
        if whole.workflow.generate_data or whole.workflow.checkpoint:
            raise UsageError(
                "a suite only reads a job's own data_dir, and this job would write",
                "Set workflow.generate_data and workflow.checkpoint to false under `params`.",
            )
        self.settings = written.with_workload(whole.override({"dataset.read_only": True}))
        dataset = whole.dataset
        samples = dataset.num_files_train * dataset.num_samples_per_file
        self.data_bytes = 0 if written.loader else samples * dataset.sample_bytes
        if isinstance(written, SearchSettings):
            self.warnings = [_SIZE_UNKNOWN] if written.loader else []
            return
        ranks, seconds = (
            written.ranks(written.num_accelerators, "", 1),
            _READING_SHARE * room.seconds,
        )
        steps = samples // (ranks * whole.reader.batch_size) * whole.train.epochs
        is_long = written.loader or steps * whole.train.computation_time.mean_s > seconds
        is_bounded = whole.train.total_training_steps > 0 or "train.epochs" in whole.overrides
        duration = written.duration or (seconds if is_long and not is_bounded else None)
        self.settings = replace(self.settings, num_accelerators=ranks, duration=duration)

    def most_bytes(self, room: Room) -> float:
        return 0

    def review(self, results: Sequence[Record]) -> None:
        """A cache need hold only what one epoch read."""
        runs = (each for each in results if isinstance(each, Result))
        read = max((epoch.bytes_read for run in runs for epoch in run.train.epochs), default=0)
        self.data_bytes = min(filter(None, (self.data_bytes, read)), default=0)

    def describe(self) -> str:
        written = self.written
        loader = f" with {loader_name(written.loader)}" if written.loader else ""
        return f"your data in {written.data.uri}{loader}, {_goal(written)}"


class TrainingPart(Part[TrainingSettings]):
    own_data, has_input = OwnDataPart, True

    def fit(self, room: Room) -> None:
        written, is_search = self.written, isinstance(self.written, SearchSettings)
        if written.loader or (written.chosen.workflow.checkpoint and not is_search):
            raise UsageError(
                "a suite cannot keep a loader, or checkpoints during training, within its budget",
                "Give the loader its `data_dir`, or add `params: {workflow.checkpoint: false}` and "
                "a checkpoint job.",
            )
        whole = written.required_workload()
        self._ranks = 1 if is_search else written.ranks(written.num_accelerators, "", 1)
        self._is_fixed = "dataset.num_files_train" in whole.overrides
        self._workload = whole.override({"workflow.evaluation": False, "dataset.num_files_eval": 0})
        self._least = whole.dataset.num_files_train if self._is_fixed else self._least_files(whole)
        modest_bytes, divisor = room.modest_bytes(_GENERATING_SHARE), 1
        is_shaped = whole.dataset.record_dims or whole.dataset.parquet.columns  # They set the size.
        while (
            not (self._is_fixed or is_shaped)
            and self._bytes(self._least) > modest_bytes
            and whole.dataset.record_length_bytes >= 2 * divisor * _SMALLEST_SAMPLE_BYTES
        ):
            divisor *= 2
            self._workload = self._workload.override(shrunk_keys(whole, divisor))
        room.require(self._bytes(self._least))
        self._readable_files = math.inf if is_search else self._files_read_in(room.seconds)
        self.warnings = [shrunk_warning(divisor)] if divisor > 1 else []
        self._use_files(self._most_files(modest_bytes))
        self.data_bytes, self._is_generated = self._bytes(self._files), False
        self._fitting_files = self._most_files(SPACE_MARGIN * room.space_bytes)

    def most_bytes(self, room: Room) -> float:
        if self._is_generated or self._is_fixed:
            return self.growth * self.data_bytes
        rate = room.speed.write_bytes_per_s or math.inf
        grown = min(SPACE_MARGIN * room.space_bytes, rate * _GENERATING_SHARE * room.seconds)
        return max(self.data_bytes, grown)

    def prepare(self, room: Room) -> None:
        """The first dataset shows how fast this one is written, and so how large it can be."""
        began, most_bytes, was_generated = (
            time.monotonic(),
            self.most_bytes(room),
            self._is_generated,
        )
        files = round(self.growth * self._files) if was_generated else self._affordable_files(room)
        rate = self._generate(files, room.speed)
        wanted = self._least * (int(self.expected_load(room.speed) or 0) + 1)
        if not was_generated and (room.is_fast or self._files < wanted):
            left_s = _GENERATING_SHARE * room.seconds - 1.5 * (time.monotonic() - began)
            if (
                files := self._most_files(min(most_bytes, rate * left_s))
            ) > _LEAST_GROWTH * self._files:
                self._generate(files, room.speed)

    def review(self, results: Sequence[Record]) -> None:
        """A search that used up its dataset gets a larger one next, if the space allows."""
        if results and isinstance(last := results[-1], MaxSearch) and last.limited_by == "dataset":
            growth = min(_GROWTH, self._fitting_files / self._files)
            self.growth = growth if growth >= _LEAST_GROWTH else 1.0

    def expected_load(self, speed: Speed) -> float | None:
        if not (speed.read_bytes_per_s and isinstance(self.written, SearchSettings)):
            return None
        return min(accelerators_fed(self._workload, speed.read_bytes_per_s, speed.reads_per_s))

    def scored(self, view: View) -> View:
        """Shrunk samples stand for the workload as it was written, and have their own warning."""
        subject = subject_of(self.written.chosen.to_dict(), self._workload.accelerator)
        return replace(
            view, figures=[f._replace(subject=f.subject and subject) for f in view.figures]
        )

    def describe(self) -> str:
        name = f"{self._workload.model.name} {self._workload.accelerator or ''}"
        return f"{name.strip()}, {_goal(self.written)}"

    def _affordable_files(self, room: Room) -> int:
        """As planned, or a half or a quarter of that and so on if a tenth is written too slowly.
        The ceiling tells that of large files, but not of small ones."""
        files, first = self._files, max(self._least, self._files // 10)
        is_known = room.speed.write_bytes_per_s and self._bytes(files) / files >= MIB
        if is_known or files <= _LEAST_GROWTH * first:
            return files
        rate = self._generate(first, room.speed)
        file_s = self.data_bytes / first / rate
        while files > first and files * file_s > _SLOWEST_SHARE * room.seconds:
            files = max(first, files // 2)
        return files

    def _use_files(self, files: int) -> None:
        self._files = files
        self._workload = self._workload.override({"dataset.num_files_train": files})
        self.settings = replace(
            self.written.with_workload(self._workload), num_accelerators=self._ranks
        )

    def _generate(self, files: int, speed: Speed) -> float:
        self._use_files(files)
        cluster = Launch.among(self.written.as_keywords()).as_keywords()
        done = datagen(self._workload, data_dir=self.written.data_dir, overwrite=True, **cluster)
        self.data_bytes, self._is_generated, self.growth = done.bytes_written, True, 1.0
        speed.generated_bytes_per_s = max(speed.generated_bytes_per_s or 0, done.bytes_per_s)
        return done.bytes_per_s

    def _least_files(self, workload: Workload) -> int:
        samples = self._ranks * least_steps(workload) * workload.reader.batch_size
        return math.ceil(samples / workload.dataset.num_samples_per_file)

    def _files_read_in(self, part_s: float) -> float:
        """A run that nothing else ends reads its whole dataset, in every epoch."""
        workload, train = self._workload, self._workload.train
        step_s = train.computation_time.mean_s
        if self.written.duration or train.total_training_steps > 0 or not step_s:
            return math.inf
        samples = _READING_SHARE * part_s / step_s * self._ranks * workload.reader.batch_size
        return samples / train.epochs / workload.dataset.num_samples_per_file

    def _most_files(self, size_bytes: float) -> int:
        fitting = min(self._readable_files, size_bytes / self._bytes(1000) * 1000)
        files = self._least if self._is_fixed else int(fitting)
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


def _goal(settings: TrainingSettings) -> str:
    return "to its most accelerators" if isinstance(settings, SearchSettings) else "training"


def shrunk_warning(divisor: int) -> ResultWarning:
    """`sizing.py` reads the divisor back from this message."""
    return ResultWarning(
        "shrunk",
        f"To fit the budget, samples and steps are 1/{divisor} of their size. An "
        "accelerator asks for the same bandwidth, in more and smaller reads.",
    )


def shrunk_keys(workload: Workload, divisor: int) -> dict[str, float]:
    dataset = workload.dataset
    return {
        "dataset.record_length_bytes": dataset.record_length_bytes // divisor,
        "dataset.record_length_bytes_stdev": dataset.record_length_bytes_stdev // divisor,
        "train.computation_time": workload.train.computation_time.mean_s / divisor,
    }
