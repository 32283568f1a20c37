"""The model-loading benchmark, as the verbs and the studies know it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from raydlio.config.settings import verb
from raydlio.errors import UsageError
from raydlio.kinds.model_load.driver import ModelLoad
from raydlio.kinds.model_load.generating import ModelRecipe, shards_of
from raydlio.kinds.model_load.result import ModelLoadResult
from raydlio.kinds.model_load.settings import ModelLoadSettings, ReplicaSearchSettings
from raydlio.kinds.model_load.view import during, plan_summary, view
from raydlio.results.view import View
from raydlio.runner.benchmark import Benchmark, Planned
from raydlio.runner.fitting import SMALLEST_PART_BYTES, Part, Room, Speed, projected, rounded_down
from raydlio.runner.session import Session
from raydlio.runner.trials import Ceiling, LoadAxis, Tried
from raydlio.units import counted, format_seconds

_GENERATING_SHARE = 1 / 8  # Of a part's time in a suite.


def _plan(settings: ModelLoadSettings) -> Planned:
    job = ModelLoad(settings)
    return Planned(job.plan, plan_summary(job.model, job.plan))


class _Replicas(LoadAxis[ReplicaSearchSettings, ModelLoadResult]):
    model = ReplicaSearchSettings
    setting = "replicas"

    def __init__(
        self, settings: ReplicaSearchSettings, new_job: Callable[[ReplicaSearchSettings], Any]
    ) -> None:
        # A second replica on a host would find the model in its page cache, and prove nothing.
        if settings.shares_page_cache and not settings.accelerators_per_host:
            settings = replace(settings, accelerators_per_host=settings.tensor_parallel)
        super().__init__(settings, new_job)

    def bar(self) -> str:
        return f"a time to ready of {format_seconds(self.settings.ready_within)}"

    def share_of_bar(self, result: ModelLoadResult) -> float:
        ready_s = result.model_load.ready_s
        return self.settings.ready_within / ready_s if ready_s else 0.0

    def job(self, load: float, length: int) -> ModelLoad:
        return ModelLoad(replace(self.settings, replicas=int(load), scaling=False))

    def describe(self, load: float) -> str:
        return counted(int(load), "replica")

    def ceiling(self, current: Session, done: Sequence[Tried[ModelLoadResult]]) -> Ceiling:
        found, settings = super().ceiling(current, done), self.settings
        has_one_a_host = settings.accelerators_per_host == settings.tensor_parallel
        if settings.shares_page_cache and has_one_a_host and found.reason.endswith("slots"):
            reason = (
                "the clients ran out: each replica needs a host with a page cache of its own "
                "(with --strategy all it does not)"
            )
            return found._replace(reason=reason)
        return found

    def rank_bytes(self) -> int:
        return super().rank_bytes() + self.job(1, 1).buffer_bytes


class _ModelPart(Part[ModelLoadSettings]):
    """The model is scaled down, and with it the bar of a search."""

    def fit(self, room: Room) -> None:
        written, scale = self.written, self.written.scale
        if not (model := written.generated):
            raise UsageError("it lacks a model to generate", "Add such as `model: llama3-8b`.")
        self._full_bytes = sum(shard.size_bytes for shard in shards_of(model, 1))
        if "scale" not in self.given and self._full_bytes > room.writable_bytes(_GENERATING_SHARE):
            wanted = max(SMALLEST_PART_BYTES, room.modest_bytes(_GENERATING_SHARE))
            scale = rounded_down(min(1, wanted / self._full_bytes))
        self.data_bytes = sum(shard.size_bytes for shard in shards_of(model, scale))
        room.require(self.data_bytes)
        if isinstance(written, ReplicaSearchSettings):
            written = replace(written, ready_within=written.ready_within * scale / written.scale)
        self.settings = replace(written, scale=scale, keep=False)

    def scored(self, view: View) -> View:
        if not isinstance(result := view.result, ModelLoadResult):
            return view
        subject = f"{counted(result.plan.replicas, 'replica')} of {result.model}"
        return projected(view, self._full_bytes / self.data_bytes, subject)

    def expected_load(self, speed: Speed) -> float | None:
        assert isinstance(self.settings, ReplicaSearchSettings)
        rate = speed.read_bytes_per_s
        return rate and rate * self.settings.ready_within / self.data_bytes

    def describe(self) -> str:
        goal = ", to find how many" * isinstance(self.written, ReplicaSearchSettings)
        return f"{self.written.model_name}, loaded by its replicas at once{goal}"


MODEL_LOAD = Benchmark(
    "model-load",
    ModelLoadResult,
    view,
    summary="time replicas of a served model until they are ready",
    settings=ModelLoadSettings,
    job=ModelLoad,
    place="model_dir",
    plan=_plan,
    load=_Replicas,
    part=_ModelPart,
    recipes=[ModelRecipe],
    during=during,
    mere_names=("model",),
)


@verb(ModelLoadSettings)
def model_load(settings: ModelLoadSettings) -> ModelLoadResult:
    """Time replicas of the model in `model_dir` until each has read its weights.

    A generated `model` is removed afterwards, unless `keep` is set. Raises as `run` does.
    """
    return MODEL_LOAD.run(settings)
