"""The plan of a job's checkpoints: their sizes, when they are saved and how they are read."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from raydlio.config.host_plan import HostPlan
from raydlio.config.workload import Workload
from raydlio.kinds.checkpoint.choice import layout_of
from raydlio.kinds.checkpoint.layout import Layout
from raydlio.units import KIB, MIB

_BLOCK_BYTES = 4 * KIB  # What O_DIRECT aligns to.


@dataclass(frozen=True, kw_only=True)
class CheckpointPlan:
    ranks: int
    """Those that save."""
    hosts: tuple[HostPlan, ...]
    """With all ranks that run, also those that only restore."""
    checkpoint_bytes: int
    """Of one checkpoint, over the ranks that run."""
    model_bytes: int
    optimizer_bytes: int
    files: int
    largest_rank_bytes: int
    parameters: int
    """Of the whole model; 0 if it has no layers."""
    tensor: int
    pipeline: int
    data: int
    zero_stage: int
    full_ranks: int
    subset: bool
    """Whether the ranks are only the first of the `full_ranks`."""
    scale: float
    num_checkpoints_write: int
    num_checkpoints_read: int
    fsync: bool
    rank_shift: int
    """Rank r loads what rank r plus this many saved."""
    layout: str = "deepspeed"
    """Or `dcp`, or `like`."""
    like: str | None = None
    """The user's checkpoint whose files these are like."""
    restore_ranks: int | None = None
    restore_bytes: int | None = None
    """What those ranks read in one load. Both are None in the results of earlier releases."""
    skips_rereads: bool = False
    """Whether replicas load only what they saved, as in DLIO, and so less than real ones do."""
    copy_bytes: int | None = None
    copy_bytes_per_s: int | None = None
    """For background saves: the most that a rank copies off its accelerator, and how fast."""


def plan_checkpoint(
    workload: Workload,
    hosts: Sequence[HostPlan],
    layout: Layout | None = None,
    restore_ranks: int | None = None,
) -> CheckpointPlan:
    """By default all the hosts' ranks save the workload's own layout, and all restore it."""
    ranks, settings = sum(host.ranks for host in hosts), workload.checkpoint
    layout = layout or layout_of(workload, ranks)
    totals, restore_ranks = layout.totals(), restore_ranks or layout.ranks
    split, has_replicas = layout.split, layout.ranks > layout.model_ranks
    on_a_host = -(-max(host.ranks for host in hosts) * restore_ranks // ranks)
    return CheckpointPlan(
        ranks=layout.ranks,
        hosts=tuple(hosts),
        checkpoint_bytes=totals.size_bytes,
        model_bytes=totals.model_bytes,
        optimizer_bytes=totals.optimizer_bytes,
        files=totals.files,
        largest_rank_bytes=totals.largest_rank_bytes,
        parameters=layout.parameters,
        **vars(split),
        full_ranks=layout.full_ranks,
        subset=layout.ranks < layout.full_ranks,
        scale=settings.scale,
        num_checkpoints_write=max(0, settings.num_checkpoints_write),
        num_checkpoints_read=max(0, settings.num_checkpoints_read),
        fsync=settings.fsync,
        rank_shift=on_a_host % restore_ranks if settings.recovery_rank_shift else 0,
        layout=layout.name,
        like=layout.source,
        restore_ranks=restore_ranks,
        restore_bytes=layout.restore_bytes(restore_ranks),
        skips_rereads=layout.restores_as_dlio and split.zero_stage < 3 and has_replicas,
        copy_bytes=layout.most_held_bytes() if settings.background else None,
        copy_bytes_per_s=settings.copy_bytes_per_s if settings.background else None,
    )


def plan_loading(workload: Workload, *, objects: bool) -> tuple[int, int]:
    """The reads that a rank keeps in flight while it loads, and the bytes of each."""
    reader = workload.reader
    threads = reader.read_threads if reader.read_threads > 1 else 8 if objects else 4
    request_bytes = reader.transfer_size or (8 if objects else 4) * MIB
    return threads, max(1, request_bytes // _BLOCK_BYTES) * _BLOCK_BYTES


def plan_saves(workload: Workload, epoch: int, steps: int) -> tuple[range, int | None]:
    """When training saves in an epoch of so many steps: after which steps, and under which
    step's name after the epoch."""
    settings = workload.checkpoint
    if (interval := settings.steps_between_checkpoints) > 0:
        return range(interval, steps + 1, interval), None
    since = epoch - settings.checkpoint_after_epoch
    is_due = since >= 0 and since % settings.epochs_between_checkpoints == 0
    return range(0), steps + 1 if is_due else None
