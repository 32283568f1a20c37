"""What a load will do."""

from __future__ import annotations

from dataclasses import dataclass

from raydlio.config.host_plan import HostPlan
from raydlio.kinds.model_load.strategies import Strategy


@dataclass(frozen=True, kw_only=True)
class ModelLoadPlan:
    ranks: int
    hosts: tuple[HostPlan, ...]
    replicas: int
    tensor_parallel: int
    strategy: Strategy
    """Of several that are tried, the one to use, once that is known."""
    concurrency: int
    """Reads in flight on each rank. With `prefetch`, the threads that read ahead."""
    request_bytes: int
    files: int | None = None
    """None, like the sizes, until a user's own files have been found."""
    model_bytes: int | None = None
    direct: bool = False
    """Whether the ranks read with O_DIRECT."""
    engine_flags: str = ""
    """Those with which vLLM reads in this way."""
    default_strategy: Strategy | None = None
    """What vLLM does on this storage without any."""
    tries: tuple[Strategy, ...] = ()
    """With `--strategy best`."""
    read_ahead_bytes: int | None = None
    """The kernel's setting for the mount, on the first host."""
    left_out: tuple[str, ...] = ()
    """Other safetensors files in the folder, and the parts of a model that are not generated."""


def smaller_counts(replicas: int) -> list[int]:
    """The numbers of replicas that show how the time grows: 1, 2, 4 and so on."""
    return [2**power for power in range((replicas - 1).bit_length())]
