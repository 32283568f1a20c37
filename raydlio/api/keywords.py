"""The settings of all kinds, and then of all verbs, as keywords for type checkers.

Written by scripts/generate.py. Change the source, and run that again.
"""

# ruff: noqa
# fmt: off
from collections.abc import Callable
from collections.abc import Iterable
from collections.abc import Mapping
from collections.abc import Sequence
from os import PathLike
from raydlio.metrics.progress import Observer
from threading import Event
from typing import Any
from typing import Literal
from typing import TypedDict


class Keywords(TypedDict, total=False):
    accelerator_type: str | None
    accelerators_per_host: int | None
    active_experts: int | None
    address: str | None
    background: bool | None
    batch_size: int | None
    bind_to: Literal["none", "core", "numa"] | None
    block_size: int | str | None
    cache_dir: str | PathLike[str] | None
    calibrate: bool | None
    cancel: Event | None
    capacity: int | str | None
    checkpoint_folder: str | PathLike[str] | None
    chunk_tokens: int | None
    client_host_memory_in_gb: float | str | None
    concurrency: int | None
    config: str | PathLike[str] | None
    copy_rate: int | str | None
    data_dir: str | PathLike[str] | None
    depth: int | None
    detach: bool | None
    dtype: Literal["bf16", "fp16", "fp32", "fp8", "mxfp4"] | None
    duration: float | str | None
    env: Sequence[str] | Mapping[str, str] | None
    env_file: str | PathLike[str] | None
    expected_load: float | None
    expert_size: int | None
    experts: int | None
    ffn_size: int | None
    file_size: int | str | None
    head_size: int | None
    heads: int | None
    hidden_size: int | None
    hostfile: str | PathLike[str] | None
    hosts: str | Sequence[str] | None
    interface: str | None
    keep: bool | None
    keep_all_steps: bool | None
    kv_dtype: Literal["bf16", "fp16", "fp8"] | None
    kv_heads: int | None
    label: str | None
    layers: int | None
    layout: Literal["deepspeed", "dcp"] | Literal["lmcache", "vllm"] | None
    like: str | PathLike[str] | None
    loader: str | Callable[..., Iterable[Any]] | None
    loader_args: Mapping[str, Any] | Sequence[str] | None
    max_accelerators: int | None
    max_load: float | None
    max_seconds: float | str | None
    max_space: int | str | None
    memory: int | str | None
    meta: Sequence[str] | Mapping[str, str] | None
    model: str | PathLike[str] | None
    model_dir: str | PathLike[str] | None
    node_selector: str | Sequence[str] | Mapping[str, str] | None
    num_accelerators: int | None
    num_checkpoints_read: int | None
    num_checkpoints_write: int | None
    num_client_hosts: int | None
    num_processes: int | None
    o_direct: bool | None
    on_error: Literal["stop", "continue"] | None
    params: Mapping[str, Any] | Sequence[str] | None
    prefill_rate: float | None
    probe: bool | None
    progress: bool | Observer | None
    queue_timeout: float | str | None
    rate: float | None
    ready_within: float | str | None
    replicas: int | None
    require: str | Sequence[str] | Mapping[str, str | float] | None
    restore_processes: int | None
    results_dir: str | PathLike[str] | None
    retries: int | None
    reuse: float | None
    scale: float | None
    scaling: bool | None
    seed: int | None
    share_hosts: bool | None
    shared_file: bool | None
    skip_space_check: bool | None
    speedup: float | None
    stall_timeout: float | str | None
    startup_timeout: float | str | None
    step_time: float | str | None
    steps: int | None
    strategy: Literal["mmap", "eager", "prefetch", "all", "spans", "slices", "files", "best"] | None
    subset: bool | None
    tensor_parallel: int | None
    tests: str | Sequence[str] | None
    trace: str | PathLike[str] | None
    trial_seconds: float | str | None
    ttft: float | str | None
    vocab_size: int | None
    wheels: str | PathLike[str] | None
    write_share: float | None


class VerbKeywords(Keywords, total=False):
    file: str | PathLike[str] | None
    keep_data: bool | None
    overwrite: bool | None
    resume: str | PathLike[str] | bool | None
    save: str | PathLike[str] | None
    space_budget: int | str | None
    time_budget: float | str | None
    what_if: bool | None
