"""The settings of `run`, and of a search for the most accelerators."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, ClassVar

from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location, PathLike, data_location
from raydlio.config.settings import option
from raydlio.config.value_types import Duration, Gibibytes, HowMany, WithUnit
from raydlio.config.workload import Workload
from raydlio.config.workload_settings import StepSettings
from raydlio.dataset.own.inspection import with_glob
from raydlio.dataset.settings import DatasetSettings
from raydlio.errors import SettingError, UsageError
from raydlio.kinds.training.user_loader.arguments import argument_word, read_arguments
from raydlio.kinds.training.user_loader.sources import LoaderFunction, named_on_command_line
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.patience import OnError, on_error_option
from raydlio.runner.settings import RunSettings, SearchSettings, probe_option


class TrainingSettings(DatasetSettings, StepSettings, RunSettings, group="training"):
    num_accelerators: HowMany | None = option(
        "simulated accelerators in all", default=None, flags="--* -na"
    )
    client_host_memory_in_gb: WithUnit[Gibibytes | None] = option(
        "each host's memory in GiB, for MLPerf's sizing rule", default=None, flags="--* -cm"
    )
    steps: HowMany | None = option(
        "steps an epoch (default: all)", default=None, key="train.total_training_steps", metavar="K"
    )
    checkpoint_folder: PathLike | None = option(
        "where a workload with workflow.checkpoint=true saves",
        default=None,
        flags="--* -cf",
        metavar="D",
    )
    loader: str | LoaderFunction | None = option(
        "take batches from function(rank, world_size, epoch), in place of raydlio's readers",
        default=None,
        metavar="MODULE:FUNCTION",
    )
    loader_args: Mapping[str, Any] | Sequence[str] = option(
        "a keyword for the loader's function, such as num_workers=8",
        default=(),
        flags="--loader-arg --*",
        action="append",
        metavar="NAME=VALUE",
    )
    duration: WithUnit[Duration | None] = option(
        "run epochs for about this long, such as 8h, in place of a number of them", default=None
    )
    on_error: OnError = on_error_option()
    calibrate: bool = option(
        "then repeat briefly on null://, for the AU of these clients with perfect storage",
        default=False,
    )
    keep_all_steps: bool = option(
        "save a record of every step, also above 2 million; takes 250 MiB a million",
        default=False,
        key="output.max_step_records=0",
    )
    probe: bool = probe_option()

    def check(self) -> None:
        super().check()
        if self.loader is not None and (self.calibrate or self.checkpoint_folder):
            raise UsageError("--loader neither calibrates nor saves checkpoints", "Leave that out.")
        if self.loader_arguments and self.loader is None:
            hint = "Add --loader MODULE:FUNCTION. raydlio's own readers are set with --params."
            raise SettingError("loader_args", "--loader-arg is given, and no loader", hint)
        if self.duration and "train.epochs" in self.given_params:
            raise UsageError("--duration and train.epochs both set the run's length", "Give one.")

    def for_command(self) -> dict[str, Any]:
        arguments = [argument_word(*each) for each in self.loader_arguments.items()]
        loader = self.loader and named_on_command_line(self.loader)
        return super().for_command() | {"loader": loader, "loader_args": arguments}

    @property
    def loader_arguments(self) -> dict[str, Any]:
        return read_arguments(self.loader_args)

    @property
    def loader_data(self) -> Location | None:
        return None if self.data_dir is None else self.data

    @cached_property
    def chosen(self) -> Workload:
        workload = with_glob(super().chosen, self.data_dir)
        if type(batch_size := self.loader_arguments.get("batch_size")) is int and batch_size > 0:
            workload = workload.override({"reader.batch_size": batch_size})
        if self.checkpoint_folder is not None and not workload.workflow.checkpoint:
            idle = "--checkpoint-folder does nothing without --params workflow.checkpoint=true."
            return replace(workload, notes=(*workload.notes, idle))
        return workload

    @property
    def data(self) -> Location:
        return data_location(self.chosen, self.data_dir)

    def planned_hosts(self) -> tuple[HostPlan, ...]:
        return planned_hosts(self, self.ranks(self.num_accelerators, "--num-accelerators"))


class TrainingSearchSettings(TrainingSettings, SearchSettings, group="training"):
    max_accelerators: HowMany | None = option("try no more than this", default=None)

    left_out: ClassVar = {
        "num_accelerators": "It searches for that number. Bound it with --max-accelerators.",
        "max_load": "Bound it with --max-accelerators.",
        "duration": "Set the length of a trial with --trial-seconds.",
        "on_error": "A trial with a failed request falls short anyway. Leave it out.",
        "checkpoint_folder": "Trials only train. Leave it out.",
    }
