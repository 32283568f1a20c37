"""What `workload=NAME` means: a file of the user's, a job of DLIO's, or one of MLPerf's presets."""

from __future__ import annotations

import os
import re
from dataclasses import replace
from importlib.resources import files
from typing import Any

from raydlio.config.parsing.layers import apply
from raydlio.config.presets import presets
from raydlio.config.workload import Workload
from raydlio.config.yamltext import parse_yaml
from raydlio.errors import ConfigError
from raydlio.output.printing import note

# DLIO's names for MLPerf's checkpoint models. Its files leave the number of copies to the ranks.
_SIZED_BY_RANKS = ("llama_8b_zero3", "llama_70b_zero3", "llama_405b", "llama_1t")


def named_workload(name: str, config_dir: str | None, ranks: int) -> Workload:
    name = re.sub(r"\.ya?ml$", "", name)
    stem = os.path.join(os.path.expanduser(config_dir or ""), "workload", name)
    for path in (f"{stem}.yaml", f"{stem}.yml") if config_dir else ():
        if os.path.exists(path):
            # DLIO takes relative folders from the working directory, not from the file's.
            return replace(Workload.from_file(path), base_dir=None)
    text = (files(__package__) / "workloads.yaml").read_text("utf-8")
    jobs = {key.lower(): job for key, job in parse_yaml(text, "workloads.yaml").items()}
    spelt = name.lower().replace("-", "_")
    workload = _job(jobs, spelt) if spelt in jobs else _preset(spelt, ranks)
    if workload is None:
        where = f"{stem}.yaml does not exist, and " if config_dir else ""
        raise ConfigError(
            f"{where}no preset is named {name}",
            f"Give the folder that holds workload/{name}.yaml with --config-dir, or choose one of "
            f"{', '.join(sorted([*_preset_names(), *_SIZED_BY_RANKS, *jobs]))}.",
        )
    if config_dir:
        note(f"{stem}.yaml does not exist, so raydlio's own preset {spelt} is used.")
    return workload


def _job(jobs: dict[str, Any], name: str) -> Workload:
    settings = dict(jobs[name])
    like = settings.pop("like", None)
    return apply(_job(jobs, like) if like else Workload(), settings)


def _preset(name: str, ranks: int) -> Workload | None:
    found = _preset_names().get(name.replace("llama_", "llama3_").removesuffix("_zero3"))
    if found is None:
        return None
    workload = Workload.preset(*found)
    split = workload.model.parallelism
    if name in _SIZED_BY_RANKS and ranks % (split.tensor * split.pipeline) == 0:
        return workload.override({"model.parallelism.data": -1})
    if name.endswith("_datagen"):
        return workload.override({"workflow.generate_data": True, "workflow.train": False})
    return workload


def _preset_names() -> dict[str, tuple[str, str | None]]:
    names = {}
    for preset in (each for each in presets() if each.mlperf):
        model, both = preset.model.replace("-", "_"), (preset.model, preset.accelerator)
        names["_".join(filter(None, [model, preset.accelerator]))] = both
        if preset.accelerator:
            names.setdefault(f"{model}_datagen", both)
    return names
