"""The settings of `checkpoint`."""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import replace
from functools import cached_property
from typing import Annotated, Literal

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import PathLike
from raydlio.config.models.presets import PRESETS, preset_named
from raydlio.config.models.settings import ModelSettings, is_model_path
from raydlio.config.presets import is_preset, presets
from raydlio.config.schema import Parallelism
from raydlio.config.settings import option
from raydlio.config.value_types import ByteRate, Fraction, HowMany, Range, WithUnit
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import WorkloadSettings
from raydlio.errors import SettingError, UsageError
from raydlio.kinds.checkpoint.choice import MOST_RANKS, full_ranks, layout_of, require_workable
from raydlio.kinds.checkpoint.layout import Layout
from raydlio.kinds.checkpoint.like import LikeLayout, ranks_that_saved
from raydlio.kinds.checkpoint.original import Original, find_original
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.settings import RunSettings, probe_option

_WRITES, _READS = "checkpoint.num_checkpoints_write", "checkpoint.num_checkpoints_read"
_OWN_JOB = {"workflow.train": False, "workflow.checkpoint": True, _WRITES: 3, _READS: 3}
_USUAL_RANKS = 8

Transfers = Annotated[int, Range(ge=-1, le=10**9)]
"""As in DLIO, -1 means none."""
Restorers = Annotated[int, Range(ge=1, le=MOST_RANKS)]


class CheckpointSettings(WorkloadSettings, ModelSettings, RunSettings, group="checkpoints"):
    model: str | None = option(
        "a preset, or your model's config.json or its folder", default=None, flags="--* -m"
    )
    like: PathLike | None = option(
        "in place of a model, a checkpoint of yours whose files and sizes to use; it is only read",
        default=None,
        metavar="FOLDER",
    )
    layout: Literal["deepspeed", "dcp"] | None = option(
        "dcp is torch.distributed.checkpoint (default: deepspeed)",
        default=None,
        key="checkpoint.layout",
    )
    num_processes: HowMany | None = option(
        f"ranks that save (default: the full job's, or {_USUAL_RANKS} for a config.json)",
        default=None,
        flags="--* -np",
    )
    restore_processes: Restorers | None = option(
        "ranks that restore (default: those that save)", default=None
    )
    checkpoint_folder: PathLike | None = option(
        "a folder, s3://bucket/prefix or null:// (default: the workload's)",
        default=None,
        flags="--* -cf",
        metavar="D",
    )
    num_checkpoints_write: Transfers | None = option(
        "saves; 0 only loads those of an earlier run", default=None, flags="--* -ncw", key=_WRITES
    )
    num_checkpoints_read: Transfers | None = option(
        "loads; 0 only saves", default=None, flags="--* -ncr", key=_READS
    )
    background: bool = option(
        "save in the background, so that training stalls only for the copy off the accelerators",
        default=False,
        key="checkpoint.background=true",
    )
    copy_rate: WithUnit[ByteRate | None] = option(
        "of that copy, for each accelerator (default: 10GiB/s)",
        default=None,
        key="checkpoint.copy_bytes_per_s",
    )
    subset: bool = option(
        "act as the first ranks of the full job (the default with fewer ranks than it has)",
        default=False,
        key="checkpoint.mode=subset",
    )
    scale: Fraction | None = option(
        "shrink every file, to try things out",
        default=None,
        key="checkpoint.scale",
        metavar="SHARE",
    )
    probe: bool = probe_option()

    def check(self) -> None:
        super().check()
        if self.like is not None and (self.model or self.config or self.subset):
            raise SettingError(
                "like",
                "--like takes the files from your checkpoint, so it goes with none of --model, "
                "--config and --subset",
                "Leave those out.",
            )

    @property
    def names_workload(self) -> bool:
        return super().names_workload or self.like is not None

    @cached_property
    def chosen(self) -> Workload:
        workload = super().chosen
        settings = workload.checkpoint
        if self.shape_flags and not workload.model.config:
            hint = (
                "Give --model a config.json. For a preset or a workload, set model.* with --params."
            )
            raise UsageError(f"{self.shape_flags[0]} has no config.json to change", hint)
        if self.copy_rate and not settings.background:
            problem = "--copy-rate applies only to saves in the background"
            raise SettingError("copy_rate", problem, "Add --background.")
        writes, reads = settings.num_checkpoints_write, settings.num_checkpoints_read
        if self.restore_processes and reads < 1:
            problem = "--restore-processes is given, and nothing is loaded"
            raise SettingError("restore_processes", problem, "Add --num-checkpoints-read 1.")
        # Whoever asks only for fewer saves does not mean to load more than there are.
        only_writes = _WRITES in workload.overrides and _READS not in workload.overrides
        return (
            workload.override({_READS: writes}) if only_writes and 0 < writes < reads else workload
        )

    def completed(self, stack: ExitStack) -> CheckpointSettings:
        if self.like is None or isinstance(self.like, Original):
            return self
        return replace(self, like=find_original(self.like, self, self.chosen, stack))

    @cached_property
    def saving_ranks(self) -> int:
        workload = self.required_workload()
        if isinstance(self.like, Original):
            default: int | None = ranks_that_saved(self.like)
        elif workload.model.config:
            split = workload.model.parallelism
            one_copy = split.tensor * split.pipeline
            default = full_ranks(workload) or -(-_USUAL_RANKS // one_copy) * one_copy
        else:
            default = full_ranks(workload)
        return self.ranks(self.num_processes, "--num-processes", default)

    @cached_property
    def chosen_layout(self) -> Layout:
        """Of completed settings."""
        workload, ranks = self.required_workload(), self.saving_ranks
        if not isinstance(self.like, Original):
            rereads = self.restore_processes is not None
            return layout_of(workload, ranks, rereads=rereads, describe=self.described)
        require_workable(ranks)
        is_dcp = any(name.endswith(".distcp") for name in self.like.sizes)
        if self.layout and (self.layout == "dcp") != is_dcp:
            problem = f"{self.like} is {'not ' * (not is_dcp)}a checkpoint of DCP's"
            raise SettingError("layout", problem, "Leave --layout out: --like has its own.")
        stages, savers = workload.model.parallelism.pipeline, ranks_that_saved(self.like)
        if savers % stages or ranks % stages:
            raise UsageError(
                f"{savers if savers % stages else ranks:,} ranks cannot form {stages:,} stages",
                "Give model.parallelism.pipeline as it was in the job that saved the checkpoint.",
            )
        split = Parallelism(pipeline=stages, data=ranks // stages)
        scale = workload.checkpoint.scale
        return LikeLayout(original=self.like, ranks=ranks, split=split, scale=scale)

    def planned_hosts(self) -> tuple[HostPlan, ...]:
        """With the ranks of the larger job, of those that run: the saving or the restoring."""
        saves = self.required_workload().checkpoint.num_checkpoints_write > 0
        restoring = self.restore_processes or self.saving_ranks
        return planned_hosts(self, max(saves * self.saving_ranks, restoring))

    def _named(self) -> Workload:
        if self.like is not None and self.workload is None:
            return Workload.from_dict({**_OWN_JOB, "model.name": "yours"})
        if self.model is None or is_preset(self.model):
            return super()._named()
        if not (is_model_path(self.model) or preset_named(self.model) or self.shape_flags):
            names = [each.model for each in presets() if each.kind == "checkpoint"]
            raise SettingError(
                "model",
                f"No preset has the model {self.model!r}",
                f"Choose one of {', '.join(dict.fromkeys((*names, *PRESETS)))}, or give the path "
                "of your model's config.json, or a workload file with --config.",
            )
        model = self.described(self.model)
        section = {
            "name": model.name,
            "type": "transformer",
            "config": self.model,
            "parallelism": {"zero_stage": 3},
        }
        note = f"Only the language model of {model.name} is counted, not its other encoders."
        workload = Workload.from_dict({**_OWN_JOB, "model": section})
        return replace(workload, notes=(note,) * model.is_text_part)

    def _saves(self, workload: Workload) -> bool:
        return True
