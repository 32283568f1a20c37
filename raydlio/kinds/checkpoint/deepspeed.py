"""DeepSpeed's files, under DLIO's names and by its arithmetic."""

from __future__ import annotations

import json
from collections import Counter
from collections.abc import Iterator
from dataclasses import asdict, dataclass
from functools import cached_property
from typing import Any, NamedTuple

from raydlio.config.models.description import Model
from raydlio.config.schema import ModelSection, Parallelism
from raydlio.errors import ConfigError
from raydlio.kinds.checkpoint.layout import (
    CheckpointFile,
    FileRead,
    Layout,
    Part,
    Totals,
    overlapping,
    stage_layers,
)
from raydlio.kinds.checkpoint.tensors import PRECISION_BYTES
from raydlio.units import counted


class _File(NamedTuple):
    name: str
    size_bytes: int
    part: Part


@dataclass(frozen=True, kw_only=True)
class DeepSpeedLayout(Layout):
    name = "deepspeed"
    section: ModelSection
    model: Model | None
    """If given, its tensors take the place of the section's shape."""
    ranks: int
    split: Parallelism
    scale: float
    rereads: bool
    """If not, each rank loads only what it saved, as in DLIO."""

    @property
    def parameters(self) -> int:
        if self.model:
            return self.model.parameters
        if self.section.num_layers <= 0:
            return 0
        shape = self.section.transformer
        layer = 2 * shape.hidden_size + sum(self._matrices())
        return (2 * shape.vocab_size + 1) * shape.hidden_size + self.section.num_layers * layer

    @property
    def restores_as_dlio(self) -> bool:
        return not self.rereads

    def files(self, rank: int) -> list[CheckpointFile]:
        return [CheckpointFile(file.name, file.size_bytes) for file in self._files(rank)]

    def reads(self, rank: int, ranks: int) -> list[FileRead]:
        """`torch.load` reads a file whole, however little of it is needed."""
        if not self.rereads:
            return [FileRead(file.name, file.size_bytes) for file in self._files(rank)]
        if self.ranks % self.model_ranks or (
            self.ranks < self.full_ranks and ranks % self.model_ranks
        ):
            savers = overlapping(rank, ranks, self.ranks)  # A subset stands for no whole copies.
        else:
            self._require_whole_copies(ranks)
            copy, place = divmod(rank, unit := self.model_ranks)
            copies = overlapping(copy, ranks // unit, self.ranks // unit)
            savers = range(copies.start * unit + place, copies.stop * unit, unit)
        found = (file for saver in savers for file in self._needed_by(saver))
        return list(dict.fromkeys(FileRead(file.name, file.size_bytes) for file in found))

    def describe(self) -> dict[str, Any]:
        model = json.loads(json.dumps(asdict(self.section)))
        model["parallelism"]["data"] = self.split.data
        del model["name"], model["config"]
        for section in ("parallelism", "transformer"):
            model |= {f"{section}.{key}": value for key, value in model.pop(section).items()}
        keys = {f"model.{key}": value for key, value in model.items()}
        if self.model:
            keys |= {"parameters": self.parameters, "bytes of weights": self.model.size_bytes}
        return {"ranks": self.ranks, "checkpoint.scale": self.scale, **keys}

    def totals(self) -> Totals:
        kinds, parts = list(self._kinds_of_rank()), Counter[Part]()
        for count, files in kinds:
            for file in files:
                parts[file.part] += count * file.size_bytes
        return Totals(
            size_bytes=parts.total(),
            files=sum(count * len(files) for count, files in kinds),
            largest_rank_bytes=max((sum(f.size_bytes for f in fs) for _, fs in kinds), default=0),
            model_bytes=parts["model"],
            optimizer_bytes=parts["optimizer"],
        )

    def most_held_bytes(self) -> int:
        return self.totals().largest_rank_bytes

    def restore_bytes(self, ranks: int) -> int:
        return super().restore_bytes(ranks) if self.rereads else self.totals().size_bytes

    def _require_whole_copies(self, ranks: int) -> None:
        if ranks % self.model_ranks:
            raise ConfigError(
                f"DeepSpeed's files cannot be restored on {counted(ranks, 'rank')}: a copy of the "
                f"model takes {self.model_ranks:,} (tensor {self.split.tensor} x pipeline "
                f"{self.split.pipeline})",
                f"Restore on a multiple of {self.model_ranks:,}, or add --layout dcp.",
            )

    def _needed_by(self, saver: int) -> list[_File]:
        """The files with this rank's state. What all copies share, only the first has saved."""
        first = self._files(saver % self.model_ranks)
        if self.split.zero_stage == 0:
            return first
        own = self._files(saver)
        shared = (file for file in first if file.name.startswith(("layer_", "model_")))
        return [*(file for file in shared if not file.name.startswith("model_states-")), *own]

    def _files(self, rank: int) -> list[_File]:
        files = (file for file in self._full_files(rank) if file.size_bytes)
        return [file._replace(size_bytes=self.scaled(file.size_bytes)) for file in files]

    def _kinds_of_rank(self) -> Iterator[tuple[int, list[_File]]]:
        """Groups of ranks with equal file sizes: each group's size, and one member's files."""
        tensor, whole = self.split.tensor, self.model_ranks
        copies, rest = divmod(self.ranks, whole)
        for first in range(0, min(whole, self.ranks), tensor):
            in_stage = copies * tensor + min(max(rest - first, 0), tensor)
            in_first_copy = min(tensor, self.ranks - first)
            for count, rank in ((in_first_copy, first), (in_stage - in_first_copy, first + whole)):
                if count and (files := self._files(rank)):
                    yield count, files

    def _full_files(self, rank: int) -> Iterator[_File]:
        section, split = self.section, self.split
        copy, place = divmod(rank, self.model_ranks)
        if copy and split.zero_stage == 0:
            return
        if section.type != "transformer" and not self.model:
            yield _File(f"model_states-{rank}.pt", section.model_size_bytes, "model")
        stem = f"zero_pp_rank_{copy}_mp_rank_{place}"
        layers = self._layers(place // split.tensor)
        stage_bytes = sum(len(indexes) * size for indexes, size in layers)
        if split.zero_stage in (0, 3):
            yield _File(f"{stem}_model_states.pt", stage_bytes, "model")
        elif not copy and split.pipeline == 1:
            yield _File(f"model_{place}_model_states.pt", stage_bytes, "model")
        elif not copy:
            for indexes, size in layers:
                for i in indexes:
                    yield _File(f"layer_{i}-model_{place}_model_states.pt", size, "model")
        yield _File(f"{stem}_optim_states.pt", self._optimizer_bytes(), "optimizer")

    def _layers(self, stage: int) -> list[tuple[range, int]]:
        """A stage's layers, in runs of one size: their indexes, and one rank's bytes of each.

        The embeddings have index 0, and the output and the last norm follow the last layer.
        """
        section, split = self.section, self.split
        if (count := self.model.layers if self.model else section.num_layers) <= 0:
            return []
        own = stage_layers(count, split.pipeline, stage)
        own = range(own.start + 1, own.stop + 1)
        is_first, is_last = stage == 0, stage == split.pipeline - 1
        if self.model:
            indexes = range(own.start - is_first, own.stop + 2 * is_last)
            return [(range(i, i + 1), self._bytes_by_layer[i]) for i in indexes]
        if section.layer_parameters:
            return [(own, sum(size // split.tensor for size in section.layer_parameters))]
        shards, shape = self._shards, section.transformer
        item_bytes = PRECISION_BYTES[section.model_datatype]
        norm = shape.hidden_size // shards * item_bytes
        table = shape.vocab_size * shape.hidden_size // split.tensor // shards * item_bytes
        matrices = sum(size // split.tensor // shards for size in self._matrices()) * item_bytes
        layers = [(range(1), table)] if is_first else []
        layers.append((own, 2 * norm + matrices))
        if is_last:
            layers += [(range(count + 1, count + 2), table), (range(count + 2, count + 3), norm)]
        return layers

    @property
    def _shards(self) -> int:
        return self.split.data if self.split.zero_stage == 3 else 1

    @cached_property
    def _bytes_by_layer(self) -> Counter[int]:
        assert self.model
        sizes, last = Counter[int](), self.model.layers
        for weight in self.model.weights():
            if weight.layer is not None:
                index = weight.layer + 1
            else:
                index = 0 if not sizes else last + 1 if len(weight.shape) > 1 else last + 2
            parts = self._shards * (1 if weight.split is None else self.split.tensor)
            sizes[index] += -(-weight.size_bytes // parts)
        return sizes

    def _matrices(self) -> tuple[int, ...]:
        """The elements of a layer's attention, projection and two feed-forward weights."""
        shape = self.section.transformer
        hidden, inner = shape.hidden_size, shape.ffn_hidden_size
        keys = hidden // shape.num_attention_heads * shape.num_kv_heads
        return hidden * (hidden + 2 * keys), hidden * hidden, 2 * hidden * inner, hidden * inner

    def _optimizer_bytes(self) -> int:
        section = self.section
        if section.optimization_groups:
            return 3 * sum(section.optimization_groups)
        sharers = self.model_ranks * (self.split.data if self.split.zero_stage else 1)
        if not (share := self.parameters // sharers):
            return 0
        extra = 0 if self.model else 5 * section.transformer.hidden_size
        return 3 * (share + extra) * PRECISION_BYTES[section.optimizer_datatype]
