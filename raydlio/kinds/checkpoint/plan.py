"""Which bytes each rank saves in a checkpoint, under DLIO's names and by its arithmetic."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Literal, NamedTuple

from raydlio.config.host_plan import HostPlan
from raydlio.config.schema import ModelSection
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError
from raydlio.units import KIB, MIB, counted

_PRECISION_BYTES = {"int8": 1, "uint8": 1, "fp16": 2, "bf16": 2, "fp32": 4, "fp64": 8}
_BLOCK_BYTES = 4 * KIB  # What O_DIRECT aligns to.


class CheckpointFile(NamedTuple):
    name: str
    size_bytes: int
    part: Literal["model", "optimizer"]


@dataclass(frozen=True, kw_only=True)
class CheckpointPlan:
    ranks: int
    hosts: tuple[HostPlan, ...]
    checkpoint_bytes: int
    """Of one checkpoint, over the ranks that run."""
    model_bytes: int
    optimizer_bytes: int
    files: int
    largest_rank_bytes: int
    parameters: int
    """Of the whole model; 0 if it has no layers."""
    tensor: int
    pipeline: int
    data: int
    zero_stage: int
    full_ranks: int
    subset: bool
    """Whether the ranks are only the first of the `full_ranks`."""
    scale: float
    num_checkpoints_write: int
    num_checkpoints_read: int
    fsync: bool
    rank_shift: int
    """Rank r loads what rank r plus this many saved."""


@dataclass(frozen=True, kw_only=True)
class Layout:
    """All that decides the names and sizes of a checkpoint's files."""

    model: ModelSection
    ranks: int
    data: int
    """Copies of the model in the full job."""
    scale: float

    @classmethod
    def of(cls, workload: Workload, ranks: int) -> Layout:
        model, split = workload.model, workload.model.parallelism
        if split.zero_stage == 3 and split.pipeline > 1:
            raise ConfigError(
                f"ZeRO stage 3 cannot go with {split.pipeline} pipeline stages",
                "Set model.parallelism.pipeline=1, or model.parallelism.zero_stage below 3.",
            )
        if 0 < model.num_layers < split.pipeline:
            raise ConfigError(
                f"{counted(model.num_layers, 'layer')} cannot fill {split.pipeline} stages",
                "Lower model.parallelism.pipeline. To shrink a model, use checkpoint.scale.",
            )
        data = _data_parallelism(workload, ranks)
        layout = cls(model=model, ranks=ranks, data=data, scale=workload.checkpoint.scale)
        if not any(layout.kinds_of_rank()):
            raise ConfigError(
                "this model's checkpoint is empty",
                "Set model.num_layers for a transformer, or else model.model_size_bytes.",
            )
        return layout

    @property
    def model_ranks(self) -> int:
        """The ranks that hold one copy of the model."""
        return self.model.parallelism.tensor * self.model.parallelism.pipeline

    @property
    def parameters(self) -> int:
        if self.model.num_layers <= 0:
            return 0
        shape = self.model.transformer
        layer = 2 * shape.hidden_size + sum(self._matrices())
        return (2 * shape.vocab_size + 1) * shape.hidden_size + self.model.num_layers * layer

    def files(self, rank: int) -> list[CheckpointFile]:
        """What this rank saves, in order."""
        return [
            file._replace(size_bytes=max(1, round(file.size_bytes * self.scale)))
            if self.scale < 1
            else file
            for file in self._full_files(rank)
            if file.size_bytes
        ]

    def kinds_of_rank(self) -> Iterator[tuple[int, list[CheckpointFile]]]:
        """Groups of ranks with equal file sizes: each group's size, and one member's files."""
        tensor, whole = self.model.parallelism.tensor, self.model_ranks
        copies, rest = divmod(self.ranks, whole)
        for first in range(0, min(whole, self.ranks), tensor):
            in_stage = copies * tensor + min(max(rest - first, 0), tensor)
            in_first_copy = min(tensor, self.ranks - first)
            for count, rank in ((in_first_copy, first), (in_stage - in_first_copy, first + whole)):
                if count and (files := self.files(rank)):
                    yield count, files

    def _full_files(self, rank: int) -> Iterator[CheckpointFile]:
        model, split = self.model, self.model.parallelism
        copy, place = divmod(rank, self.model_ranks)
        if copy and split.zero_stage == 0:
            return
        if model.type != "transformer":
            yield CheckpointFile(f"model_states-{rank}.pt", model.model_size_bytes, "model")
        stem = f"zero_pp_rank_{copy}_mp_rank_{place}"
        layers = self._layers(place // split.tensor)
        stage_bytes = sum(len(indexes) * size for indexes, size in layers)
        if split.zero_stage in (0, 3):
            yield CheckpointFile(f"{stem}_model_states.pt", stage_bytes, "model")
        elif not copy and split.pipeline == 1:
            yield CheckpointFile(f"model_{place}_model_states.pt", stage_bytes, "model")
        elif not copy:
            for indexes, size in layers:
                for i in indexes:
                    yield CheckpointFile(f"layer_{i}-model_{place}_model_states.pt", size, "model")
        yield CheckpointFile(f"{stem}_optim_states.pt", self._optimizer_bytes(), "optimizer")

    def _layers(self, stage: int) -> list[tuple[range, int]]:
        """A stage's layers, in runs of one size: their indexes, and one rank's bytes of each."""
        model, split, count = self.model, self.model.parallelism, self.model.num_layers
        if count <= 0:
            return []
        each, longer = divmod(count, split.pipeline)
        first = 1 + stage * each + min(stage, longer)
        own = range(first, first + each + (stage < longer))
        if model.layer_parameters:
            return [(own, sum(size // split.tensor for size in model.layer_parameters))]
        shards = self.data if split.zero_stage == 3 else 1
        item_bytes, shape = _PRECISION_BYTES[model.model_datatype], model.transformer
        norm = shape.hidden_size // shards * item_bytes
        table = shape.vocab_size * shape.hidden_size // split.tensor // shards * item_bytes
        matrices = sum(size // split.tensor // shards for size in self._matrices()) * item_bytes
        layers = [(range(1), table)] if stage == 0 else []
        layers.append((own, 2 * norm + matrices))
        if stage == split.pipeline - 1:
            layers += [(range(count + 1, count + 2), table), (range(count + 2, count + 3), norm)]
        return layers

    def _matrices(self) -> tuple[int, ...]:
        """The elements of a layer's attention, projection and two feed-forward weights."""
        shape = self.model.transformer
        hidden, inner = shape.hidden_size, shape.ffn_hidden_size
        keys = hidden // shape.num_attention_heads * shape.num_kv_heads
        return hidden * (hidden + 2 * keys), hidden * hidden, 2 * hidden * inner, hidden * inner

    def _optimizer_bytes(self) -> int:
        model = self.model
        if model.optimization_groups:
            return 3 * sum(model.optimization_groups)
        sharers = self.model_ranks * (self.data if model.parallelism.zero_stage else 1)
        if not (share := self.parameters // sharers):
            return 0
        elements = 3 * (share + 5 * model.transformer.hidden_size)
        return elements * _PRECISION_BYTES[model.optimizer_datatype]


def checkpoint_name(epoch: int, step: int) -> str:
    """A checkpoint's folder. Those of a run without training are steps of epoch 1."""
    return f"global_epoch{epoch}_step{step}"


def full_ranks(workload: Workload) -> int | None:
    """The size of the full job, if the workload states it."""
    split = workload.model.parallelism
    return split.tensor * split.pipeline * split.data if split.data > 0 else None


def plan_checkpoint(workload: Workload, hosts: Sequence[HostPlan]) -> CheckpointPlan:
    ranks = sum(host.ranks for host in hosts)
    layout, settings = Layout.of(workload, ranks), workload.checkpoint
    kinds = list(layout.kinds_of_rank())
    sizes = {"model": 0, "optimizer": 0}
    for count, files in kinds:
        for file in files:
            sizes[file.part] += count * file.size_bytes
    split = workload.model.parallelism
    shift = max(host.ranks for host in hosts) % ranks if settings.recovery_rank_shift else 0
    return CheckpointPlan(
        ranks=ranks,
        hosts=tuple(hosts),
        checkpoint_bytes=sum(sizes.values()),
        model_bytes=sizes["model"],
        optimizer_bytes=sizes["optimizer"],
        files=sum(count * len(files) for count, files in kinds),
        largest_rank_bytes=max(sum(file.size_bytes for file in files) for _, files in kinds),
        parameters=layout.parameters,
        tensor=split.tensor,
        pipeline=split.pipeline,
        data=layout.data,
        zero_stage=split.zero_stage,
        full_ranks=layout.data * layout.model_ranks,
        subset=ranks < layout.data * layout.model_ranks,
        scale=settings.scale,
        num_checkpoints_write=max(0, settings.num_checkpoints_write),
        num_checkpoints_read=max(0, settings.num_checkpoints_read),
        fsync=settings.fsync,
        rank_shift=shift,
    )


def plan_loading(workload: Workload, *, objects: bool) -> tuple[int, int]:
    """The reads that a rank keeps in flight while it loads, and the bytes of each."""
    reader = workload.reader
    threads = reader.read_threads if reader.read_threads > 1 else 8 if objects else 4
    wanted_bytes = reader.transfer_size or (8 if objects else 4) * MIB
    request_bytes = min(wanted_bytes, reader.buffer_budget_bytes // threads)
    return threads, max(1, request_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def plan_saves(workload: Workload, epoch: int, steps: int) -> tuple[range, int | None]:
    """When training saves in an epoch of so many steps: after which steps, and under which
    step's name after the epoch."""
    settings = workload.checkpoint
    if (interval := settings.steps_between_checkpoints) > 0:
        return range(interval, steps + 1, interval), None
    since = epoch - settings.checkpoint_after_epoch
    is_due = since >= 0 and since % settings.epochs_between_checkpoints == 0
    return range(0), steps + 1 if is_due else None


def _data_parallelism(workload: Workload, ranks: int) -> int:
    split, full = workload.model.parallelism, full_ranks(workload)
    if full and ranks <= full:
        return split.data
    if workload.checkpoint.mode == "subset":
        if full:
            raise ConfigError(
                f"{counted(ranks, 'rank')} are no subset of a job of {full:,}",
                "Use fewer ranks, or leave subset mode out.",
            )
        raise ConfigError(
            "subset mode needs the size of the full job", "Set model.parallelism.data."
        )
    whole = split.tensor * split.pipeline
    if ranks % whole:
        raise ConfigError(
            f"{counted(ranks, 'rank')} cannot hold whole copies of a model that takes {whole:,} "
            f"(tensor {split.tensor} x pipeline {split.pipeline})",
            f"Use a multiple of {whole:,}, or set model.parallelism.data to that of a larger job "
            "to run a subset of it.",
        )
    return ranks // whole
