"""Reasons not to take a figure at face value. Each is a pure function, with a stable code."""

from __future__ import annotations

from collections.abc import Sequence

from raydlio.analysis import warnings as shared
from raydlio.kinds.training.figures import Figures
from raydlio.metrics.records import EpochCounters
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import ResultWarning
from raydlio.storage.mounts import WHERE_DIRECT_IS_UNCACHED
from raydlio.units import counted, format_bytes, format_seconds

MAX_OVERSLEEP_SHARE = 0.01
_OVERSLEEP_FLOOR_S = 0.002  # An epoch's last late wake-up has no next sleep to be carried into.
_SIZE_TOLERANCE = 0.25
_MIN_RUN_S = 10.0
_MOST_REPEATED_SHARE = 0.05
_TIMES_MEMORY = 5  # MLPerf Storage's rule for a dataset that no client cache can hold.
_MIN_RUN_STEPS = 20


def cached_share(counters: Sequence[EpochCounters]) -> float | None:
    """At least this share of the bytes was not fetched. None if nothing tells.

    The kernel's counter also counts whole pages and read-ahead, which can cancel out the hits. A
    sample of the files sees those, but no cache other than the page cache.
    """
    bytes_read = sum(counter.bytes_read for counter in counters)
    counted_bytes = sum(
        counter.bytes_read - counter.bytes_from_storage
        for counter in counters
        if counter.bytes_from_storage is not None
    )
    sampled_bytes = sum((counter.cached_share or 0) * counter.bytes_read for counter in counters)
    share = max(counted_bytes, sampled_bytes) / bytes_read if bytes_read else None
    is_counted = all(counter.bytes_from_storage is not None for counter in counters)
    return share if is_counted or (share or 0) > MAX_CACHED_SHARE else None


def page_cache(
    counters: Sequence[EpochCounters], direct: bool, evicts: bool
) -> ResultWarning | None:
    advice = "Keep the dataset on a real device."
    if direct:
        advice = "Despite O_DIRECT no device gave them: the files may be sparse, or in memory."
    elif not evicts:
        advice = "Keep the dataset on a real device, and add --params reader.evict=true."
    return shared.page_cache(cached_share(counters), advice)


def cache_unknown(
    counters: Sequence[EpochCounters], epoch_bytes: int, memory_bytes: int
) -> ResultWarning | None:
    """What counts is the bytes that an epoch touches, which may be few of the dataset's."""
    is_counted = all(counter.bytes_from_storage is not None for counter in counters)
    if is_counted or epoch_bytes >= _TIMES_MEMORY * memory_bytes:
        return None
    return shared.cache_unknown(
        f"An epoch reads only {format_bytes(epoch_bytes)}. To rule that out, read at least five "
        f"times their memory: {format_bytes(_TIMES_MEMORY * memory_bytes)}. On "
        f"{WHERE_DIRECT_IS_UNCACHED}, reader.odirect=true does as well."
    )


def samples_repeated(
    counters: Sequence[EpochCounters], train: Figures, batch_size: int
) -> ResultWarning | None:
    repeated = sum(counter.repeated_samples for counter in counters)
    if (share := repeated / (sum(train.steps_by_rank) * batch_size)) <= _MOST_REPEATED_SHARE:
        return None
    return ResultWarning(
        "samples_repeated",
        f"Some ranks' files held fewer samples than was estimated, so {min(share, 1):.0%} of the "
        "samples were read a second time, perhaps from the storage's cache. Lower --steps by that.",
        flatters=True,
    )


def sample_count(miscounted: tuple[str, int] | None, stated: int) -> ResultWarning | None:
    if not miscounted:
        return None
    return ResultWarning(
        "sample_count",
        f"dataset.num_samples_per_file is {stated:,}, but no array of {miscounted[0]} has that "
        f"many rows, so it counts as {miscounted[1]:,}. The steps follow the files' own counts.",
    )


def loader_not_modelled(asked: str | None, modelled: str) -> ResultWarning | None:
    if not asked:
        return None
    return ResultWarning(
        "loader_not_modelled",
        f"raydlio has no model of reader.data_loader={asked}, and read as {modelled} does. The "
        "real loader's AU may differ.",
    )


def oversleep(planned_s: float, slept_s: float, epochs: int) -> ResultWarning | None:
    """All three are summed over the ranks."""
    allowed_s = max(MAX_OVERSLEEP_SHARE * planned_s, _OVERSLEEP_FLOOR_S * epochs)
    if not planned_s or slept_s - planned_s <= allowed_s:
        return None
    return ResultWarning(
        "oversleep",
        f"The ranks slept {slept_s / planned_s - 1:.1%} longer than the compute time, which "
        "flatters AU. Their hosts' CPUs are too busy.",
        flatters=True,
    )


def short_run(train: Figures, steps_an_epoch: int) -> ResultWarning | None:
    """`steps_an_epoch` counts those inside the metric window."""
    steps, run_s = steps_an_epoch * len(train.epochs), sum(e.duration_s for e in train.epochs)
    if steps >= _MIN_RUN_STEPS and run_s >= _MIN_RUN_S:
        return None
    return ResultWarning(
        "short_run",
        f"Only {counted(steps, 'step')} in {format_seconds(run_s)} counted, which is too little "
        "to show what the storage keeps up. Use more files or more epochs.",
    )


def sample_size(
    bytes_read: int, samples: int, sample_bytes: float, stdev: float
) -> ResultWarning | None:
    """Headers make small samples look large, so only clear differences count."""
    mean_bytes = bytes_read / samples
    slack_bytes = _SIZE_TOLERANCE * sample_bytes + 3 * stdev / samples**0.5
    if -slack_bytes <= mean_bytes - sample_bytes <= slack_bytes + 1024:
        return None
    return ResultWarning(
        "sample_size",
        f"The ranks read {format_bytes(mean_bytes)} a sample, but the workload says "
        f"{format_bytes(sample_bytes)}, and DLIO's throughput is computed from that. Go by the "
        "bytes really read, or correct dataset.record_length_bytes.",
    )


NULL_STORAGE = ResultWarning(
    "null_storage", "null:// reads nothing: these figures measure the clients.", flatters=True
)
NO_COMPUTE = ResultWarning(
    "no_compute", "train.computation_time is 0, so AU says nothing. Go by the throughput."
)
EMPTY_EVAL_WINDOW = ResultWarning(
    "empty_eval_window",
    "Evaluation has no step inside the metric window, so it has no AU. "
    "Raise dataset.num_files_eval.",
)
