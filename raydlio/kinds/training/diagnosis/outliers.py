"""Whether a few very slow reads cost the AU, and how much read-ahead would hide them."""

from __future__ import annotations

import math

from raydlio.analysis.case import Advice, Tail
from raydlio.analysis.storage_limits import OUTLIERS_SHARE, TIMES_THE_MEDIAN
from raydlio.config.workload import Workload
from raydlio.errors import ConfigError
from raydlio.kinds.training.diagnosis.evidence import Loss, Outliers
from raydlio.kinds.training.figures import Figures
from raydlio.kinds.training.plan import Plan
from raydlio.kinds.training.read_plan import Reading, replan
from raydlio.metrics.latency import Histogram, Latency
from raydlio.units import counted, format_seconds

_EXPLAINED_SHARE = 0.7
_MARGIN = 1.5  # One outlier may follow another before the loader has caught up.
_MOST_BUSY = 0.6  # Readers that are busier than this catch up too slowly.


def find_outliers(
    workload: Workload, plan: Plan, train: Figures, loss: Loss, histogram: Histogram
) -> Outliers | None:
    """None unless they explain the waits for data, and the other reads would keep up."""
    latency, step_s = histogram.latency(), workload.train.computation_time.mean_s
    if not (latency and step_s and train.epochs) or train.meets_bar:
        return None
    reading = plan.reading
    covered_s = reading.read_ahead_samples / plan.batch_size * step_s
    from_s = max(TIMES_THE_MEDIAN * latency.p50_s, covered_s / 2)
    reads, slow_s = histogram.beyond(from_s)
    waited_s = sum(epoch.duration_s for epoch in train.epochs) * loss.data_percent / 100
    # Of tf.data's threads, only those in the cycle read on through a file.
    streams = reading.fetching == "interleave" and workload.dataset.num_samples_per_file > 1
    depth = reading.workers if streams else reading.requests_in_flight
    available_s = depth * step_s * sum(train.steps_by_rank)
    keeps_up = (histogram.total_s - slow_s) * workload.metric.au <= available_s
    # Where headers and data are read in turn, all the data is slower than the median read.
    if (
        not 0 < reads <= OUTLIERS_SHARE * latency.reads
        or slow_s < _EXPLAINED_SHARE * waited_s
        or not keeps_up
    ):
        return None
    batches = math.ceil(_MARGIN * latency.max_s / step_s) + reading.workers
    return Outliers(
        reads=reads,
        from_s=from_s,
        read_ahead_s=covered_s,
        batches_needed=batches,
        setting=_setting(workload, plan, batches, histogram.total_s / available_s),
    )


def tail_of(outliers: Outliers | None, latency: Latency | None) -> Tail | None:
    if not (outliers and latency):
        return None
    fact = (
        f"{counted(outliers.reads, 'read')} of {latency.reads:,} took over "
        f"{format_seconds(outliers.from_s)}, and up to {format_seconds(latency.max_s)}. The "
        f"read-ahead covers {format_seconds(outliers.read_ahead_s)}."
    )
    step = f"A read-ahead of {outliers.batches_needed:,} batches would hide them"
    if not outliers.setting:
        return Tail(fact, f"{step}, which this loader cannot have.")
    pairs = (pair.partition("=") for pair in outliers.setting.split())
    advice = Advice.params({key: int(value) for key, _, value in pairs})
    return Tail(fact, f"{step}: {advice.flags}.", advice)


def _setting(workload: Workload, plan: Plan, batches: int, busy: float) -> str | None:
    """The `key=value` pairs that give this read-ahead, and readers enough to refill it."""
    reading, reader = plan.reading, workload.reader
    keys: dict[str, int] = {}
    if busy > _MOST_BUSY or not reader.read_threads:
        keys["reader.read_threads"] = math.ceil(reading.workers * max(1, busy / _MOST_BUSY))
    key, value = _read_ahead_key(reading, reader.prefetch_size)
    for _ in range(64):
        value = math.ceil(1.25 * max(value, 1))
        try:
            changed = workload.override(keys | {key: value})
        except ConfigError:
            break
        if replan(changed, reading).read_ahead_samples >= batches * plan.batch_size:
            return " ".join(f"{name}={each}" for name, each in (keys | {key: value}).items())
    return None


def _read_ahead_key(reading: Reading, prefetch_size: int) -> tuple[str, int]:
    if reading.loader == "parquet-s3dlio":
        return "storage.storage_options.prefetch_workers", reading.window
    if reading.loader in ("pytorch-s3dlio", "pytorch-chunked", "parquet-row-groups"):
        return "storage.storage_options.prefetch_window", reading.window
    return "reader.prefetch_size", prefetch_size
