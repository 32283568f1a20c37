"""What an edition of MLPerf Storage asks of a run, beyond the rules that all editions share.

The numbers in the messages are those of v3's Rules.md. v2's guidelines number their rules
otherwise, so its messages cite none.
"""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from raydlio.config.locations import data_location
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.choice import full_ranks
from raydlio.kinds.checkpoint.plan import CheckpointPlan
from raydlio.kinds.checkpoint.rules import checkpoint_counts
from raydlio.kinds.training.plan import MEMORY_MULTIPLE, Plan, min_num_files_train
from raydlio.results.rules import RuleFinding, is_counted
from raydlio.storage.deadline import call_within
from raydlio.units import format_bytes

ACCELERATORS = {2: ("a100", "h100"), 3: ("b200", "mi355")}
TRAINING_MODELS = {2: ("unet3d", "resnet50", "cosmoflow"), 3: ("unet3d", "retinanet")}
CHECKPOINT_GB = {"llama3-8b": 105, "llama3-70b": 912, "llama3-405b": 5290, "llama3-1t": 18000}
JUDGED_BY_V3 = "the run is judged by the rules of v3"

_ACCELERATOR_GB = {"b200": 180, "mi355": 288, "h100": 80, "a100": 80}
_LOOKUP_TIMEOUT_S = 10  # A mount may hang.
_SUBSET_MODEL, _SUBSET_RANKS = "llama3-8b", 8
_MIN_RANKS_PER_HOST = 4  # In OPEN. CLOSED takes more than this.
# Keys that both the shared rules and v3's checker ignore.
_UNCOUNTED_IN_V3 = (
    "workflow.",
    "dataset.skip_listing",
    "dataset.listing_validation_interval",
    "dataset.total_disk_bytes",
    "storage.s3_force_path_style",
    "storage.storage_options.storage_library",
    "storage.storage_options.uri_scheme",
)
_CLOSED_SINCE_V3 = "storage.storage_options.prefetch_window"


@dataclass(frozen=True, kw_only=True)
class Edition:
    """The version of the rules that a command names, and the flags that those rules check."""

    version: int
    accelerator: str | None
    typed_keys: tuple[str, ...] = ()
    """The keys of --params, as they were typed."""
    declares_subset: bool = False
    stated_memory_bytes: float = 0
    """Of every host that the command names, whether or not it gets a rank."""
    skips_filesystem_gate: bool = False
    tested_folder: str | None = None
    """--data-dir or --checkpoint-folder, as it was typed."""
    results_folder: str | None = None

    def findings(
        self, workload: Workload, plan: Plan | CheckpointPlan, real_memory_bytes: int = 0
    ) -> Iterator[RuleFinding]:
        if isinstance(plan, Plan):
            yield from self._training(workload, plan, real_memory_bytes)
            if self.version == 2:
                yield from self._training_in_v2(workload)
        else:
            yield from self._checkpoint_hosts(plan)
            if self.version == 2:
                for _, text in checkpoint_counts(workload):
                    yield "INVALID", f"{text}, as does v2's OPEN"
            else:
                yield from self._checkpoint_job(workload, plan)
                yield from self._checkpoint_accelerator(workload, plan)
        if self.version == 3:
            yield "CLOSED", JUDGED_BY_V3
            yield from self._folders(is_training=isinstance(plan, Plan))
            for key in self.typed_keys:
                if not is_counted(key) and not key.startswith(_UNCOUNTED_IN_V3):
                    yield "INVALID", f"v3 allows no override of {key}"

    def filesystem_findings(
        self, place: str, results: str, *, is_made_here: bool = False
    ) -> Iterator[RuleFinding]:
        """A `place` that is missing here is on other hosts, unless a local rank will create it."""
        if self.version != 3 or "://" in place + results:
            return
        try:
            is_shared = call_within(_LOOKUP_TIMEOUT_S, _same_device, place, results, is_made_here)
        except TimeoutError:
            yield "INVALID", f"{place} or {results} did not answer, so the two cannot be compared"
            return
        if is_shared:
            yield (
                "INVALID",
                f"the results are on the same filesystem as {place} (rule 3.4.2, 4.4.2)",
            )

    def _cite(self, rule: str) -> str:
        return f" (rule {rule})" if self.version == 3 else ""

    def _folders(self, *, is_training: bool) -> Iterator[RuleFinding]:
        flag, rule = ("--data-dir", "3.4.1") if is_training else ("--checkpoint-folder", "4.4.1")
        if not self.tested_folder:
            yield "INVALID", f"{flag} is not given (rule {rule})"
        elif self.tested_folder == self.results_folder:
            yield "INVALID", f"{flag} and --results-dir are the same (rule {rule})"

    def _training(
        self, workload: Workload, plan: Plan, real_memory_bytes: int
    ) -> Iterator[RuleFinding]:
        models, accelerators = TRAINING_MODELS[self.version], ACCELERATORS[self.version]
        if workload.preset_name not in models or self.accelerator not in accelerators:
            takes = f"{', '.join(models)} on {' or '.join(accelerators)}"
            has = f"{workload.preset_name} on {self.accelerator}"
            yield "INVALID", f"v{self.version}'s commands take {takes}, not {has}"
        counts = sorted({host.ranks for host in plan.hosts})
        if len(counts) > 1:
            spread = f"the hosts run {counts[0]} to {counts[-1]} accelerators"
            yield "INVALID", f"{spread}, and each must run the same number{self._cite('3.3.6')}"
        # v3 asks the hosts, so an understated figure does not lower the size.
        memory_bytes = max(self.stated_memory_bytes, real_memory_bytes if self.version == 3 else 0)
        needed = min_num_files_train(workload, plan.ranks, memory_bytes)
        already = plan.min_num_files_train or min_num_files_train(workload, plan.ranks, 0)
        if max(plan.num_files_train, already) < needed:
            rule = f"{MEMORY_MULTIPLE} x the {format_bytes(memory_bytes)} of all the hosts"
            yield "INVALID", f"mlpstorage asks for {needed:,} files, for {rule}"

    def _training_in_v2(self, workload: Workload) -> Iterator[RuleFinding]:
        if workload.preset_name != "unet3d":
            if data_location(workload).direct and not workload.reader.odirect:
                yield "INVALID", "v2 allows O_DIRECT only for unet3d"
        elif workload.overrides.get("workflow.checkpoint") is False:
            yield "INVALID", "v2 does not allow unet3d's checkpoint to be turned off"
        elif not workload.workflow.checkpoint:
            remedy = "give --checkpoint-folder and keep its 5 epochs"
            yield "INVALID", f"v2's unet3d must save a checkpoint: {remedy}"
        for key in self.typed_keys:
            if key == _CLOSED_SINCE_V3 or not (is_counted(key) or key.startswith("workflow.")):
                yield "INVALID", f"v2 allows no override of {key}"

    def _checkpoint_job(self, workload: Workload, plan: CheckpointPlan) -> Iterator[RuleFinding]:
        model = str(workload.preset_name)
        if self.declares_subset and (model, plan.ranks) != (_SUBSET_MODEL, _SUBSET_RANKS):
            yield "INVALID", f"a subset run is {_SUBSET_MODEL} on 8 processes (rule 4.3.5)"
        if plan.ranks != (full := full_ranks(Workload.preset(model))):
            if plan.ranks % (plan.tensor * plan.pipeline):
                copy = f"{plan.tensor * plan.pipeline} processes"
                yield "INVALID", f"{model} takes a multiple of {copy} (rule 4.6.4)"
            else:
                yield "OPEN", f"v3's CLOSED takes {model} only on {full} processes (rule 4.6.1)"

    def _checkpoint_hosts(self, plan: CheckpointPlan) -> Iterator[RuleFinding]:
        fewest = min(host.ranks for host in plan.hosts)
        if fewest <= _MIN_RANKS_PER_HOST:
            yield (
                "OPEN" if fewest == _MIN_RANKS_PER_HOST else "INVALID",
                f"a host runs {fewest} of the processes; CLOSED takes more than "
                f"{_MIN_RANKS_PER_HOST} on each, and OPEN at least that many{self._cite('4.6.2')}",
            )

    def _checkpoint_accelerator(
        self, workload: Workload, plan: CheckpointPlan
    ) -> Iterator[RuleFinding]:
        if self.accelerator not in ACCELERATORS[3]:
            yield "INVALID", f"v3 takes {' or '.join(ACCELERATORS[3])}, not {self.accelerator}"
        size_gb = CHECKPOINT_GB[str(workload.preset_name)]
        each_gb = _ACCELERATOR_GB.get(str(self.accelerator))
        if each_gb and each_gb * plan.ranks < size_gb:
            held = f"{plan.ranks} x {self.accelerator} hold {each_gb * plan.ranks:,} GB"
            yield "INVALID", f"{held}, less than the checkpoint's {size_gb:,} GB (rule 4.3.4)"


def _same_device(place: str, results: str, is_made_here: bool) -> bool:
    return (is_made_here or os.path.isdir(place)) and device_of(place) == device_of(results)


def device_of(path: str) -> int:
    """A folder that does not exist yet has the device of its nearest ancestor."""
    folders = (Path(path), *Path(path).parents)
    return next(each for each in folders if os.path.exists(each)).stat().st_dev
