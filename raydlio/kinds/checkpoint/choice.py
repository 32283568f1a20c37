"""From a workload to the layout of its checkpoints. It refuses what cannot be laid out."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import replace

from raydlio.config.models.description import Model
from raydlio.config.models.presets import preset_named
from raydlio.config.models.settings import ModelSettings
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError
from raydlio.kinds.checkpoint import tensors
from raydlio.kinds.checkpoint.dcp import DcpLayout
from raydlio.kinds.checkpoint.deepspeed import DeepSpeedLayout
from raydlio.kinds.checkpoint.layout import Layout
from raydlio.units import counted

MOST_RANKS = 100_000
"""Where each rank's part is worked out by itself."""
_DTYPES = {"bf16": "BF16", "fp16": "F16", "fp32": "F32"}


def full_ranks(workload: Workload) -> int | None:
    """The size of the full job, if the workload states it."""
    split = workload.model.parallelism
    return split.tensor * split.pipeline * split.data if split.data > 0 else None


def _model_name(workload: Workload) -> str | None:
    """Where its real tensors are described, if anywhere. In DeepSpeed's layout a preset keeps
    DLIO's arithmetic, on which MLPerf's published sizes depend."""
    if workload.model.config or not workload.preset_name or workload.checkpoint.layout != "dcp":
        return workload.model.config
    published = Workload.preset(workload.preset_name, workload.accelerator).model
    same_split = replace(published, name="", parallelism=workload.model.parallelism)
    is_unchanged = same_split == replace(workload.model, name="")
    return preset_named(workload.preset_name) if is_unchanged else None


def layout_of(
    workload: Workload,
    ranks: int,
    *,
    rereads: bool = False,
    describe: Callable[[str], Model] | None = None,
) -> Layout:
    """With `rereads`, replicas read what real ones do even where DLIO's would not."""
    section, settings = workload.model, workload.checkpoint
    model, split = _model_of(workload, describe or ModelSettings().described), section.parallelism
    if model or rereads or settings.layout == "dcp":
        require_workable(ranks)
    if split.zero_stage == 3 and split.pipeline > 1 and settings.layout == "deepspeed":
        raise ConfigError(
            f"ZeRO stage 3 cannot go with {split.pipeline} pipeline stages",
            "Set model.parallelism.pipeline=1, or model.parallelism.zero_stage below 3.",
        )
    if 0 < (layers := model.layers if model else section.num_layers) < split.pipeline:
        raise ConfigError(
            f"{counted(layers, 'layer')} cannot fill {split.pipeline} stages",
            "Lower model.parallelism.pipeline. To shrink a model, use checkpoint.scale.",
        )
    split = replace(split, data=_data_parallelism(workload, ranks))
    layout: Layout | None = None
    if settings.layout == "deepspeed":
        if settings.shard_group:
            hint = "Add --layout dcp, or leave it out."
            raise ConfigError("checkpoint.shard_group applies only to DCP's layout", hint)
        layout = DeepSpeedLayout(
            section=section,
            model=model,
            ranks=ranks,
            split=split,
            scale=settings.scale,
            rereads=rereads or bool(model),
        )
    elif weights := tensors.weights_of(model) if model else tensors.weights_of_section(section):
        _require_whole_groups(settings.shard_group, split.data)
        layout = DcpLayout(
            tensors=tensors.with_optimizer(weights, section),
            ranks=ranks,
            split=split,
            scale=settings.scale,
            shard_group=settings.shard_group,
        )
    if not (layout and layout.totals().size_bytes):
        raise ConfigError(
            "this model's checkpoint is empty",
            "Set model.num_layers for a transformer, or else model.model_size_bytes.",
        )
    return layout


def require_workable(ranks: int) -> None:
    if ranks > MOST_RANKS:
        raise ConfigError(
            f"such a checkpoint is worked out for at most {MOST_RANKS:,} ranks", "Use fewer."
        )


def _model_of(workload: Workload, describe: Callable[[str], Model]) -> Model | None:
    if not (name := _model_name(workload)):
        return None
    if workload.base_dir and "model.config" not in workload.overrides and not preset_named(name):
        name = os.path.join(workload.base_dir, os.path.expanduser(name))
    model, precision = describe(name), workload.model.model_datatype
    if "model.model_datatype" not in workload.given_keys:
        return model
    if precision not in _DTYPES:
        problem = f"the weights of a config.json cannot be saved as {precision}"
        raise ConfigError(problem, f"Set model.model_datatype to one of {', '.join(_DTYPES)}.")
    return replace(model, dtype=_DTYPES[precision])


def _require_whole_groups(shard_group: int, copies: int) -> None:
    if shard_group and copies % shard_group:
        raise ConfigError(
            f"the job's {copies:,} data-parallel ranks cannot form groups of {shard_group:,}",
            f"Set checkpoint.shard_group to a number that divides {copies:,}.",
        )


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
