"""The settings of `model-load`, and of a search for the most replicas."""

from __future__ import annotations

from typing import ClassVar

from raydlio.config.locations import PathLike
from raydlio.config.settings import option
from raydlio.config.value_types import Duration, Fraction, HowMany, InFlight, WithUnit
from raydlio.errors import SettingError
from raydlio.kinds.model_load.plan import Strategy
from raydlio.runner.settings import RunSettings, SearchSettings, probe_option


class ModelLoadSettings(RunSettings, group="model loading"):
    model_dir: PathLike = option("the folder or prefix of the model's safetensors", metavar="D")
    replicas: HowMany = option("how many start at once", default=1, metavar="R")
    tensor_parallel: HowMany = option("the ranks of a replica", default=1, metavar="T")
    strategy: Strategy = option("what each of those ranks reads", default="slices")
    concurrency: InFlight | None = option(
        "reads in flight on each rank (default: 16, or 8 on an object store)", default=None
    )
    model: str | None = option(
        "first generate this preset there, such as llama3-8b", default=None, flags="--* -m"
    )
    scale: Fraction = option("shrink the generated model", default=1.0, metavar="SHARE")
    keep: bool = option("leave the generated model there", default=False)
    scaling: bool = option("do not also time 1, 2, 4 ... replicas", default=True)
    probe: bool = probe_option()

    def check(self) -> None:
        super().check()
        if self.scale != 1 and not self.model:
            hint = "Add --model, or leave it out."
            raise SettingError("scale", "--scale shrinks a generated model", hint)


class ReplicaSearchSettings(ModelLoadSettings, SearchSettings, group="model loading"):
    ready_within: WithUnit[Duration] = option("the bar for the time until all replicas are ready")

    left_out: ClassVar = {
        "replicas": "It searches for that number. Bound it with --max-load.",
        "trial_seconds": "Each trial loads the whole model. Leave it out.",
        "scaling": "Each trial times one number of replicas. Leave it out.",
        "keep": "Generate it with `raydlio model-load --keep`, and search without --model.",
    }
