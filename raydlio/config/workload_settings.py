"""The settings that name a workload, for every verb that takes one."""

from __future__ import annotations

import json
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from typing import Any, Self

from raydlio.config.locations import PathLike
from raydlio.config.overrides import parse_params
from raydlio.config.settings import Settings, option
from raydlio.config.value_types import Delay, HowMany, WithUnit
from raydlio.config.workload import Workload
from raydlio.errors import SettingError, UsageError


class ParamSettings(Settings, group="workload"):
    params: Mapping[str, Any] | Sequence[str] = option(
        "change workload keys, such as dataset.num_files_train=10000",
        default=(),
        flags="--* --param -p",
        nargs="+",
        action="extend",
        metavar="KEY=VALUE",
    )

    @property
    def given_params(self) -> Mapping[str, Any]:
        return self.params if isinstance(self.params, Mapping) else parse_params(self.params)

    def for_command(self) -> dict[str, Any]:
        from raydlio.config.workload_words import param_words

        return super().for_command() | {"params": param_words(self.given_params)}

    def changed(self, workload: Workload) -> Workload:
        """With `params`, and then the settings that are short for a key."""
        shorthands = {}
        for name, each in self.options().items():
            if each.key and (value := getattr(self, name)) is not each.default:
                key, _, fixed = each.key.partition("=")
                shorthands[key] = fixed or value
        for changes in filter(None, (self.given_params, shorthands)):
            workload = workload.override(changes)
        return workload


class StepSettings(ParamSettings, group="your own job, or changes to a workload"):
    batch_size: HowMany | None = option(
        "samples a step, on each accelerator", default=None, key="reader.batch_size", metavar="B"
    )
    step_time: WithUnit[Delay | None] = option(
        "an accelerator's compute time a step", default=None, key="train.computation_time"
    )


class WorkloadSettings(ParamSettings, group="workload"):
    workload: Workload | None = option(
        "a `Workload`, in place of model or config", default=None, kw_only=False, flags=""
    )
    model: str | None = option("a preset: see `raydlio presets`", default=None, flags="--* -m")
    config: PathLike | None = option(
        "a DLIO workload YAML file, or its keys as JSON", default=None, metavar="FILE"
    )
    accelerator_type: str | None = option(
        "the preset's accelerator, such as h100", default=None, flags="--* -g", metavar="TYPE"
    )

    def check(self) -> None:
        super().check()
        sources = {"a workload": self.workload, "--model": self.model, "--config": self.config}
        if len(given := [name for name, value in sources.items() if value is not None]) > 1:
            raise UsageError(f"both {given[0]} and {given[1]} are given", "Use one of them.")
        if self.accelerator_type and not self.model:
            raise SettingError(
                "accelerator_type",
                "--accelerator-type chooses among presets, and no preset is given",
                "Add --model NAME (see `raydlio presets`), or set the step's time with --params "
                "train.computation_time=SECONDS.",
            )

    @property
    def names_workload(self) -> bool:
        return any(each is not None for each in (self.workload, self.model, self.config))

    @cached_property
    def chosen(self) -> Workload:
        """The workload that was named, or else DLIO's defaults, with the changes in it."""
        workload = self.changed(self._named())
        return _synced_by_default(workload) if self._saves(workload) else workload

    def _named(self) -> Workload:
        if self.model is not None:
            return Workload.preset(self.model, self.accelerator_type)
        if self._has_json:
            return Workload.from_dict(_parsed(str(self.config)))
        if self.config is not None:
            return Workload.from_file(self.config)
        return self.workload or Workload()

    @property
    def _has_json(self) -> bool:
        return isinstance(self.config, str) and self.config.lstrip().startswith("{")

    def for_command(self) -> dict[str, Any]:
        from raydlio.config.workload_words import named_by_flags, param_words

        values = super().for_command()
        if self.workload is None and not self._has_json:
            return values
        flags, changes = named_by_flags(self._named().override(self.given_params))
        return values | flags | {"workload": None, "params": param_words(changes)}

    def _saves(self, workload: Workload) -> bool:
        return workload.workflow.checkpoint

    def with_workload(self, workload: Workload) -> Self:
        """In place of the one that was named, and of all changes to it."""
        shorthands = (name for name, each in self.options().items() if each.key)
        cleared: Any = dict.fromkeys((*WorkloadSettings.options(), *shorthands))
        return replace(self, **cleared | {"workload": workload})

    def required_workload(self) -> Workload:
        if not self.names_workload:
            raise UsageError(
                "no workload is given", "Add --model NAME (see `raydlio presets`) or --config FILE."
            )
        return self.chosen


def _parsed(text: str) -> Any:
    try:
        return json.loads(text)
    except (ValueError, RecursionError) as error:  # It names the place, and shows no text.
        hint = """Give a file, or keys such as '{"dataset.num_files_train": 100}'."""
        raise SettingError("config", f"--config is not valid JSON: {error}", hint) from None


def _synced_by_default(workload: Workload) -> Workload:
    """Real jobs sync their checkpoints. Only a preset in DLIO's layout keeps DLIO's default."""
    settings = workload.checkpoint
    is_as_in_dlio = workload.preset_name and settings.layout == "deepspeed"
    if "checkpoint.fsync" in workload.given_keys or (is_as_in_dlio and not workload.model.config):
        return workload
    return replace(workload, checkpoint=replace(settings, fsync=True))
