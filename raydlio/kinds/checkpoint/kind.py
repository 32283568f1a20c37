"""The checkpointing benchmark, as the verbs and the studies know it."""

from __future__ import annotations

import contextlib
from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from raydlio.config.locations import checkpoint_location
from raydlio.config.presets import presets
from raydlio.config.settings import verb
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import WorkloadSettings
from raydlio.errors import ConfigError, UsageError
from raydlio.kinds.checkpoint.driver import Checkpointing
from raydlio.kinds.checkpoint.fitting import CheckpointPart
from raydlio.kinds.checkpoint.original import Original, require_apart
from raydlio.kinds.checkpoint.plan import plan_checkpoint
from raydlio.kinds.checkpoint.recipe import CheckpointRecipe
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from raydlio.kinds.checkpoint.sizing import sizing
from raydlio.kinds.checkpoint.view import RESTART, STALL, checkpoint_plan_summary, during, view
from raydlio.results.figures import LOAD_RATE
from raydlio.runner.benchmark import Benchmark, Planned
from raydlio.runner.trials import Sweeper

_CHANGE_THE_STALL = {
    *("layout", "background", "copy_rate"),
    *("checkpoint.layout", "checkpoint.background", "checkpoint.copy_bytes_per_s"),
}


def _job(settings: CheckpointSettings) -> Checkpointing:
    workload = settings.required_workload()
    _require_checkpoint_model(workload)
    location = checkpoint_location(workload, settings.checkpoint_folder)
    if isinstance(settings.like, Original):
        workload = replace(workload, notes=(*workload.notes, *settings.like.notes))
    return Checkpointing(
        workload,
        settings.planned_hosts(),
        location,
        probes=settings.probe,
        layout=settings.chosen_layout,
        restore_ranks=settings.restore_processes,
    )


def _require_checkpoint_model(workload: Workload) -> None:
    settings = workload.checkpoint
    is_asked = max(settings.num_checkpoints_write, settings.num_checkpoints_read) > 0
    if workload.preset_name and workload.workflow.train and not is_asked:
        models = ", ".join(each.model for each in presets() if each.kind == "checkpoint")
        raise ConfigError(
            f"{workload.preset_name} is a training model, not a checkpoint model",
            f"Choose one of {models}. To save while training, use `raydlio run` with "
            "--params workflow.checkpoint=true.",
        )


def _plan(settings: CheckpointSettings) -> Planned:
    workload, hosts = settings.required_workload(), settings.planned_hosts()
    plan = plan_checkpoint(workload, hosts, settings.chosen_layout, settings.restore_processes)
    notes = workload.notes
    if isinstance(original := settings.like, Original):
        require_apart(
            original.location, checkpoint_location(workload, settings.checkpoint_folder).uri
        )
        notes += original.notes
    return Planned(plan, checkpoint_plan_summary(workload, plan), notes)


def _recognises(given: Mapping[str, Any]) -> bool:
    if "layout" in given:  # Other kinds have layouts too.
        return str(given["layout"]).strip().lower() in ("deepspeed", "dcp")
    with contextlib.suppress(UsageError):
        if (named := WorkloadSettings.among(given)).names_workload:
            return named.chosen.only_checkpoints
    return not given.keys().isdisjoint(("like", "restore_processes", "num_processes")) or (
        "checkpoint_folder" in given and "model" in given
    )


class _CheckpointSweeper(Sweeper[CheckpointSettings, CheckpointResult]):
    def scores(self, keys: Sequence[str], figure: str) -> bool:
        """The reader's keys change only the loads. Where the bytes or the waiting differ from trial
        to trial, the seconds decide."""
        if "restore_processes" in keys:
            return figure == RESTART.key
        if not _CHANGE_THE_STALL.isdisjoint(keys):
            return figure in (STALL.key, RESTART.key)
        return figure == LOAD_RATE.key or not all(key.startswith("reader.") for key in keys)


CHECKPOINT = Benchmark(
    "checkpoint",
    CheckpointResult,
    view,
    summary="save and load a model's checkpoints",
    settings=CheckpointSettings,
    job=_job,
    place="checkpoint_folder",
    plan=_plan,
    sweeper=_CheckpointSweeper,
    part=CheckpointPart,
    recipes=[CheckpointRecipe],
    during=during,
    sizing=sizing,
    mere_names=("model.config", "like"),
    recognises=_recognises,
    complete=CheckpointSettings.completed,
)


@verb(CheckpointSettings)
def checkpoint(settings: CheckpointSettings) -> CheckpointResult:
    """Save checkpoints, load them, and save the result. Raises as `run` does."""
    return CHECKPOINT.run(settings)
