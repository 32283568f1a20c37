"""The workloads that ship with raydlio: one file a model, in `workloads/`."""

import functools
import re
from dataclasses import dataclass, replace
from importlib.resources import files
from typing import Any, Literal

from raydlio.config.parsing.layers import WorkloadT, apply
from raydlio.config.yamltext import parse_yaml
from raydlio.errors import ConfigError
from raydlio.units import natural_order

USUAL_ACCELERATOR = "h100"


@dataclass(frozen=True)
class Preset:
    model: str
    accelerator: str | None
    """None for a checkpoint model."""
    kind: Literal["training", "checkpoint"]
    source: str
    """The commit of mlcommons/storage that the figures come from, or else the projects."""
    mlperf: bool = True
    """Whether MLPerf Storage publishes it."""


def presets() -> list[Preset]:
    """Training presets first."""
    found = []
    for model, document in _documents().items():
        for accelerator, variant in document.get("accelerators", {}).items():
            found.append(
                Preset(model, accelerator, "training", variant["source"], is_mlperf(model))
            )
        if "accelerators" not in document:
            found.append(Preset(model, None, "checkpoint", document["source"]))
    return sorted(found, key=lambda preset: preset.kind != "training")


def is_mlperf(model: str) -> bool:
    return bool(_documents()[model].get("mlperf") != "false")  # Scalars are parsed as text.


def load_preset(base: WorkloadT, model: str, accelerator: str | None) -> WorkloadT:
    name = _model_name(model)
    document = _documents()[name]
    workload = apply(replace(base, preset_name=name), document["workload"])
    variants = document.get("accelerators")
    if not variants:
        notes = (f"{name} only saves and loads checkpoints, so the accelerator plays no part.",)
        return replace(workload, notes=notes if accelerator else ())
    choices = ", ".join(variants)
    if accelerator is None:
        accelerator = USUAL_ACCELERATOR if USUAL_ACCELERATOR in variants else next(iter(variants))
        note = f"No accelerator type was given, so {name} runs as {accelerator} (of {choices})."
        workload = replace(workload, notes=(note,))
    chosen = accelerator.strip().lower()
    if chosen not in variants:
        raise ConfigError(
            f"{name} has no preset for the accelerator {accelerator!r}",
            f"Choose one of {choices}; train.computation_time then sets any other step time.",
        )
    return apply(replace(workload, accelerator=chosen), variants[chosen]["workload"])


def is_preset(model: str) -> bool:
    return _folded(model) in map(_folded, _documents())


def _folded(text: str) -> str:
    return re.sub(r"[-_\s]", "", str(text).lower()).replace("llama3", "llama")


def _model_name(model: str) -> str:
    for name in _documents():
        if _folded(name) == _folded(model):
            return name
    if "/" in model or model.lower().endswith(".json"):
        raise ConfigError(
            f"{model} is no preset of a workload, and a config.json does not describe training",
            "It serves `checkpoint`, `kvcache` and `model-load`; give `plan` one of those as "
            "--kind. For a workload file, use --config.",
        )
    raise ConfigError(
        f"No preset has the model {model!r}",
        f"Choose one of {', '.join(_documents())}, or give a workload file with --config.",
    )


@functools.cache
def _documents() -> dict[str, Any]:
    def natural(name: str) -> list[int | str]:
        return natural_order(name.replace("t.yaml", "000b.yaml"))

    found = {file.name: file for file in (files(__package__) / "workloads").iterdir()}
    return {
        name.removesuffix(".yaml"): parse_yaml(found[name].read_text("utf-8"), name)
        for name in sorted(found, key=natural)
        if name.endswith(".yaml")
    }
