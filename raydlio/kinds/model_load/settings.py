"""The settings of `model-load`, and of a search for the most replicas."""

from __future__ import annotations

import os
from functools import cached_property
from typing import ClassVar

from raydlio.config.locations import PathLike, is_object_location, normalize_location
from raydlio.config.models.description import Model
from raydlio.config.models.settings import ModelSettings, is_model_path
from raydlio.config.settings import option
from raydlio.config.value_types import Duration, Fraction, HowMany, InFlight, WithUnit
from raydlio.errors import SettingError
from raydlio.kinds.model_load.strategies import CACHED, Choice
from raydlio.runner.settings import RunSettings, SearchSettings, probe_option


class ModelLoadSettings(ModelSettings, RunSettings, group="model loading"):
    model_dir: PathLike = option("the folder or prefix of the model's safetensors", metavar="D")
    replicas: HowMany = option("how many start at once", default=1, metavar="R")
    tensor_parallel: HowMany = option("the ranks of a replica", default=1, metavar="T")
    strategy: Choice | None = option(
        "how they read; best tries each (default: as vLLM does on that storage)", default=None
    )
    concurrency: InFlight | None = option(
        "reads in flight on each rank; by itself it chooses --strategy all (default: the engine's)",
        default=None,
    )
    model: PathLike | None = option(
        "first generate this model there: a config.json, its folder, or a preset such as llama3-8b",
        default=None,
        flags="--* -m",
    )
    scale: Fraction = option("shrink the generated model", default=1.0, metavar="SHARE")
    keep: bool = option("leave the generated model there", default=False)
    scaling: bool = option("do not also time 1, 2, 4 ... replicas", default=True)
    probe: bool = probe_option()

    def check(self) -> None:
        super().check()
        if not self.model and (flags := [*["--scale"] * (self.scale != 1), *self.shape_flags]):
            does = "shrinks" if flags[0] == "--scale" else "shapes"
            hint = "Add --model, or leave it out."
            raise SettingError("scale", f"{flags[0]} {does} a generated model", hint)
        if self.strategy in CACHED and self._is_on_objects:
            raise SettingError(
                "strategy",
                f"--strategy {self.strategy} needs a filesystem, and engines stream from a bucket",
                "Use all, spans or best. If your servers mount the bucket, give that folder.",
            )
        if self.concurrency and self.strategy in ("mmap", "eager"):
            problem = f"--strategy {self.strategy} reads in one thread, so it has no --concurrency"
            raise SettingError("concurrency", problem, "Leave it out, or use prefetch or all.")

    @property
    def asked_strategy(self) -> Choice | None:
        return self.strategy or ("all" if self.concurrency else None)

    @property
    def shares_page_cache(self) -> bool:
        return self.asked_strategy in (*CACHED, None) and not self._is_on_objects

    @cached_property
    def generated(self) -> Model | None:
        return self.described(self.model) if self.model else None

    @property
    def model_name(self) -> str | None:
        """A preset goes by the user's own spelling."""
        if not (self.model and self.generated):
            return None
        return self.generated.name if is_model_path(self.model) else os.fspath(self.model)

    @property
    def _is_on_objects(self) -> bool:
        return is_object_location(normalize_location(self.model_dir))


class ReplicaSearchSettings(ModelLoadSettings, SearchSettings, group="model loading"):
    ready_within: WithUnit[Duration] = option("the bar for the time until all replicas are ready")

    left_out: ClassVar = {
        "replicas": "It searches for that number. Bound it with --max-load.",
        "trial_seconds": "Each trial loads the whole model. Leave it out.",
        "scaling": "Each trial times one number of replicas. Leave it out.",
        "keep": "Generate it with `raydlio model-load --keep`, and search without --model.",
    }

    def check(self) -> None:
        super().check()
        if self.strategy == "best":
            hint = "Find it with `raydlio model-load --strategy best`, and give that one here."
            raise SettingError("strategy", "a search keeps to one --strategy", hint)
