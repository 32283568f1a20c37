"""MLPerf Storage's parameter and size rules for training."""

from __future__ import annotations

from collections.abc import Iterator

from raydlio.config.workload import Workload
from raydlio.kinds.training.plan import (
    MEMORY_MULTIPLE,
    MIN_STEPS_PER_EPOCH,
    Plan,
    au_bar_percent,
    min_num_files_train,
)
from raydlio.results.rules import (
    CLOSED_PLACES,
    RuleFinding,
    RulesVerdict,
    changed_keys,
    of_any_run,
    preset_of,
    verdict_of,
)
from raydlio.units import counted

_CLOSED_TRAINING = CLOSED_PLACES | {
    "dataset.num_files_train",
    "dataset.num_subfolders_train",
    "dataset.data_folder",
    "reader.read_threads",
    "reader.computation_threads",
    "reader.transfer_size",
    "reader.odirect",
    "reader.prefetch_size",
    "storage.storage_options.prefetch_window",
}


_OPEN_TRAINING = {
    "framework",
    "dataset.format",
    "dataset.num_samples_per_file",
    "reader.data_loader",
}


_V2_ACCELERATORS = ("a100", "h100")


def judge_training(
    workload: Workload,
    plan: Plan,
    *,
    location: str,
    direct: bool,
    completed: bool,
    meets_au_bar: bool | None,
) -> RulesVerdict:
    """To judge a run beforehand, pass `completed=True` and `meets_au_bar=None`."""
    found = list(of_any_run(workload, location, completed))
    if meets_au_bar is False:
        found.append(("INVALID", f"AU is below the bar of {au_bar_percent(workload):g}%"))
    if preset := preset_of(workload):
        if not preset.workflow.train:
            found.append(("INVALID", f"{preset.preset_name} is not a training model"))
        found.append(_size(workload, plan))
        found += changed_keys(workload, preset, _CLOSED_TRAINING, _OPEN_TRAINING)
        found += _by_model(workload, direct)
    return verdict_of(found)


def _size(workload: Workload, plan: Plan) -> RuleFinding:
    needed = plan.min_num_files_train
    rule = f"{MEMORY_MULTIPLE} x the hosts' memory and {MIN_STEPS_PER_EPOCH} steps an epoch"
    if needed is None:
        needed = min_num_files_train(workload, plan.ranks, 0)
        rule = f"{MIN_STEPS_PER_EPOCH} steps an epoch (the hosts' memory is not known)"
    files = counted(plan.num_files_train, "file")
    if plan.num_files_train < needed:
        return "INVALID", f"the dataset has {files}, and needs {needed:,} for {rule}"
    return "CLOSED", f"the dataset has {files}, and {needed:,} suffice for {rule}"


def _by_model(workload: Workload, direct: bool) -> Iterator[RuleFinding]:
    if workload.preset_name == "unet3d":
        if workload.accelerator in _V2_ACCELERATORS and not workload.workflow.checkpoint:
            yield "CLOSED", "no checkpoint is saved, as in v3; v2 wants one from unet3d"
    elif workload.reader.odirect:
        yield "INVALID", "reader.odirect is allowed only for unet3d"
    elif direct:
        yield "CLOSED", "O_DIRECT is used as by v3's --o-direct, which v2 lacks"
