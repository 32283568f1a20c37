"""After a run that waited for the storage: would more reads in flight have brought more?

A run holds its reads in flight constant, and at any one depth a slow storage and a saturated one
look alike. So the ranks read at full speed, untimed, at two depths.
"""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.config.workload import Workload
from raydlio.dataset.shards import Files
from raydlio.errors import ConfigError
from raydlio.kinds.training.diagnosis.case import Case
from raydlio.kinds.training.diagnosis.evidence import Lookups, Probe, ProbePoint
from raydlio.kinds.training.diagnosis.probe_reads import (
    begin_probe,
    look_up_flat_out,
    read_flat_out,
)
from raydlio.kinds.training.plan import shuffle_seed
from raydlio.kinds.training.read_plan import Reading, replan
from raydlio.metrics.progress import Progress
from raydlio.metrics.usage import cpu_use

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_FACTOR = 4
_MIN_WAITED_S = 1.0  # Less is noise, and not worth adding reads to the storage's own logs.
_BURST_S = (1.0, 4.0)
_OUTLIERS_A_BURST, _LONGEST_BURST_S = 3, 10.0
_DEEP_ENOUGH = 256  # With more threads than this, a probe would measure Python.
_MAX_READ_S = 20.0
_MIN_FETCHED_SHARE = 0.8


def probe(group: RankGroup, case: Case, files: Files) -> Probe | None:
    """None where a probe cannot be made, or would not be believed."""
    workload, latency = case.workload, case.evidence.latency
    run_s = sum(epoch.duration_s for epoch in case.train.epochs)
    idle_percent = max(100 - case.au_percent, 100 - (case.evidence.sustained_percent or 100))
    # A trial is short on purpose, and the one that ends a search fails only narrowly.
    if not latency or (run_s * idle_percent / 100 < _MIN_WAITED_S and not case.must_sustain):
        return None
    narrow = case.plan.reading
    setting, wide = _deeper(workload, narrow)
    # On saturated storage, a deeper queue makes each read wait that much longer.
    if not setting or _FACTOR * latency.p90_s > min(_MAX_READ_S, group.launch.stall_timeout / 2):
        setting, wide = None, narrow
        narrow = replace(narrow, reads_in_flight=max(1, narrow.reads_in_flight // _FACTOR))
    if narrow.reads_in_flight == wide.reads_in_flight:
        return None
    # Enough reads in a row that the ramps at both ends hardly count.
    seconds = min(max(_BURST_S[0], 2 * latency.mean_s), _BURST_S[1])
    if case.evidence.outliers:  # A burst that is mostly one freeze would look like a ceiling.
        seconds = max(seconds, min(_OUTLIERS_A_BURST * latency.max_s, _LONGEST_BURST_S))

    shard = files.deal(files.samples // group.ranks, shuffle_seed(workload, case.plan.epochs + 1))
    stage = Progress("probing the storage")
    dataset = workload.dataset
    has_records = dataset.format == "tfrecord" and dataset.compression == "none"
    can_cut = has_records or narrow.fetching in ("samples", "row-groups", "mapped")
    parts = narrow.reads_in_flight + wide.reads_in_flight if can_cut else 1
    group.all(begin_probe, parts, per_rank_args=lambda rank: [shard(rank)], stage=stage)

    def point(reading: Reading) -> ProbePoint | None:
        stage = Progress(f"probing the storage with {reading.reads_in_flight} in flight a rank")
        bursts = group.all(read_flat_out, reading, seconds, stage=stage)
        bytes_read = sum(burst.bytes_read for burst in bursts)
        fetched = sum(
            burst.bytes_read if burst.bytes_from_storage is None else burst.bytes_from_storage
            for burst in bursts
        )
        if fetched <= _MIN_FETCHED_SHARE * bytes_read:
            return None
        duration_s = max(burst.cpu.duration_s for burst in bursts)
        return ProbePoint(
            reads_in_flight=reading.reads_in_flight,
            bytes_per_s=bytes_read / duration_s,
            bytes_read=bytes_read,
            cpu=cpu_use([burst.cpu for burst in bursts]),
            files_per_s=sum(burst.files for burst in bursts) / duration_s,
            reread=any(burst.reread for burst in bursts),
        )

    if not (first := point(narrow)) or not (second := point(wide)):
        return None
    falls_short = max(first.bytes_per_s, second.bytes_per_s) < case.needed_bytes_per_s
    lookups = _lookups(group, wide, seconds) if falls_short else None
    return Probe(narrow=first, wide=second, setting=setting, lookups=lookups)


def _lookups(group: RankGroup, reading: Reading, seconds: float) -> Lookups | None:
    """A limit on operations and a limit on bytes look alike, until there are no bytes to move."""
    stage = Progress("probing the storage's metadata")
    bursts = group.all(look_up_flat_out, reading, seconds, stage=stage)
    files = sum(burst.files for burst in bursts)
    if not files:
        return None
    files_per_s = files / max(burst.cpu.duration_s for burst in bursts)
    return Lookups(
        files_per_s=files_per_s, mean_s=group.ranks * reading.reads_in_flight / files_per_s
    )


def _deeper(workload: Workload, reading: Reading) -> tuple[str | None, Reading]:
    """A setting that a user could try, with what it does. It keeps to the buffer budget."""
    if reading.reads_in_flight >= _DEEP_ENOUGH:
        return None, reading
    for key, value in (
        ("reader.read_threads", _FACTOR * max(workload.reader.read_threads, 1)),
        ("storage.storage_options.prefetch_window", _FACTOR * reading.reads_in_flight),
    ):
        try:
            changed = workload.override({key: value})
        except ConfigError:
            continue
        deeper = replan(changed, reading)
        if 2 * reading.reads_in_flight <= deeper.reads_in_flight:
            return f"{key}={value}", deeper
    return None, reading
