"""Reasons not to take a checkpoint's figures at face value."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from raydlio.analysis.clients import MAX_OWN_SHARE
from raydlio.analysis.warnings import cache_unknown, cached_share, page_cache
from raydlio.kinds.checkpoint.plan import CheckpointPlan
from raydlio.metrics.transfers import RankTransfer
from raydlio.results.base import ResultWarning
from raydlio.storage.mounts import WHERE_DIRECT_IS_UNCACHED
from raydlio.units import three_digits

_MIN_JUDGED_S = 0.5  # In a shorter transfer, making the first block is much of the time.

NULL_STORAGE = ResultWarning(
    "null_storage",
    "null:// keeps nothing: the saves measure the clients, and there is nothing to load.",
    flatters=True,
)
FSYNC_IGNORED = ResultWarning(
    "fsync_ignored",
    "This mount does not promise that fsync waits for the storage, so a save may have ended "
    "while its bytes were still in this host's cache.",
    flatters=True,
)
UNSYNCED = ResultWarning(
    "unsynced",
    "The checkpoints were saved without fsync, so they may only have reached the clients' page "
    "cache. Set checkpoint.fsync=true.",
    flatters=True,
)
SAVED_TO_MEMORY = ResultWarning(
    "page_cache",
    "The checkpoint folder is in the clients' memory, not on storage. Use a real device.",
    flatters=True,
)
UNCHECKED = ResultWarning(
    "content_unchecked",
    "raydlio did not save these checkpoints, so only their sizes were checked, not their content.",
)
NO_CHECKPOINT = ResultWarning(
    "no_checkpoint",
    "No checkpoint falls within this run. Lower checkpoint.checkpoint_after_epoch or "
    "checkpoint.steps_between_checkpoints.",
)


def of_plan(plan: CheckpointPlan) -> Iterator[ResultWarning]:
    if plan.scale < 1:
        yield ResultWarning(
            "scaled",
            f"checkpoint.scale shrank every file to {three_digits(plan.scale)} of its size, so "
            "these are not the figures of the real model.",
        )


def of_loads(
    records: Sequence[RankTransfer], from_other_hosts: bool, evicts: bool = True
) -> Iterator[ResultWarning]:
    loads = [(r.bytes, r.bytes_from_storage) for r in records if r.operation == "load"]
    advice = ", and add --params reader.evict=true" * (not evicts)
    if cached := page_cache(cached_share(loads), f"Keep checkpoints on a real device{advice}."):
        yield cached
    if any(fetched is None for _, fetched in loads) and not from_other_hosts:
        yield cache_unknown(
            "Set checkpoint.recovery_rank_shift=true on two or more hosts with equal ranks. On "
            f"{WHERE_DIRECT_IS_UNCACHED}, reader.odirect=true does as well."
        )


def of_clients(records: Sequence[RankTransfer]) -> Iterator[ResultWarning]:
    for operation, work in (("save", "generating"), ("load", "checking")):
        judged = [r for r in records if r.operation == operation and r.own_s >= _MIN_JUDGED_S]
        client_s, own_s = sum(r.client_s for r in judged), sum(r.own_s for r in judged)
        if client_s > MAX_OWN_SHARE * own_s:
            yield ResultWarning(
                "client_bound",
                f"{client_s / own_s:.0%} of the time to {operation} went on {work} the bytes, so "
                "the storage may be faster. Give each rank more idle cores.",
            )
