"""What `model_load` returns. Its fields, except the tables, are the keys of `result.json`."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Any, Literal

from raydlio.kinds.model_load.plan import ModelLoadPlan
from raydlio.kinds.model_load.strategies import Strategy
from raydlio.metrics.latency import Latency
from raydlio.results.base import RunResult, table_field


@dataclass(frozen=True, kw_only=True)
class Round:
    """So many replicas, started at once."""

    replicas: int
    ready_s: float
    """Until the last was ready."""
    bytes_read: int
    bytes_per_s: float


@dataclass(frozen=True, kw_only=True)
class StrategyTime:
    strategy: Strategy
    engine_flags: str
    """Those with which vLLM reads in this way."""
    ready_s: float
    bytes_read: int


@dataclass(frozen=True, kw_only=True)
class ModelLoadFigures:
    """Of all the replicas that were asked for. The times are None unless the run completed."""

    bytes_read: int
    ready_s: float | None = None
    """Until the last replica had read its last byte."""
    bytes_per_s: float | None = None
    replica_ready_s: tuple[float, ...] = ()
    latency: Latency | None = None
    cached_percent: float | None = None
    """Of the bytes, from the clients' memory. None where the filesystem does not tell."""
    scaling: tuple[Round, ...] = ()
    """By the number of replicas, up to all."""
    strategies: tuple[StrategyTime, ...] = ()
    """With `--strategy best`, all that were tried, the quickest first."""


@dataclass(frozen=True, kw_only=True)
class ModelLoadResult(RunResult):
    kind: Literal["model-load"] = "model-load"
    model: str
    """The generated model's name, or the folder's."""
    model_dir: str
    plan: ModelLoadPlan
    model_load: ModelLoadFigures
    retries: int
    transfers: Any = table_field("rank name own_s bytes")
    """A row for each rank in each round."""
    reads: Any = table_field("rank lane start_s duration_s bytes file")
    """A random sample of the reads of all replicas together."""
