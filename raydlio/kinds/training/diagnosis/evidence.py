"""What a run shows beside its figures. These fields are the keys of `evidence` in result.json.

Nothing here grows with the number of hosts: what is kept by host is in the result's tables.
"""

from __future__ import annotations

from dataclasses import dataclass

from raydlio.metrics.latency import Latency
from raydlio.metrics.probe import Probe
from raydlio.metrics.usage import CpuUse


@dataclass(frozen=True, kw_only=True)
class SlowRead:
    rank: int
    host: str
    file: str
    """Its name below the result's `data_dir`."""
    start_s: float
    duration_s: float
    bytes: int


@dataclass(frozen=True, kw_only=True)
class Loss:
    """Why the accelerators idled, going by the rank that reached each barrier last.

    In points of AU: with AU, the three add up to 100.
    """

    data_percent: float
    """That rank had waited for data."""
    uneven_compute_percent: float
    """That rank had slept longer than the others."""
    barrier_percent: float
    """The barrier's own time."""


@dataclass(frozen=True, kw_only=True)
class HostEvidence:
    """A row of the `host_figures` table, where `latency` and `cpu` are flattened."""

    host: str
    ranks: int
    bytes_read: int
    bytes_from_storage: int | None
    latency: Latency | None
    wait_percent: float
    """The share of its ranks' time that they waited for data."""
    held_up_percent: float
    """The share of the run's idle time in which one of its ranks reached the barrier last."""
    cpu: CpuUse
    cpu_percent: float | None
    """Of the whole host, other programs included, like the fields below."""
    network_in_bytes_per_s: float | None
    network_out_bytes_per_s: float | None
    memory_available_bytes: int | None
    """The least that was seen."""
    rank_memory_bytes: int
    """The peak resident size of its largest rank."""


@dataclass(frozen=True, kw_only=True)
class Operations:
    """What the ranks asked of the storage, and where a file's time went."""

    per_s: float
    """Reads, opens and requests for an object's size, of all ranks together."""
    reads_per_s: float
    files_per_s: float
    """A file that is opened again for another part counts again."""
    open: Latency | None
    """Until a file can be read. An object needs no opening, unless its size is asked first."""
    first_byte: Latency | None
    """From there until the loader has its first bytes: the whole of the file's first request."""
    transfer: Latency | None
    """Each of its further requests. None where every file took one."""


@dataclass(frozen=True, kw_only=True)
class EndpointEvidence:
    endpoint: str
    ranks: int
    bytes_per_s: float
    latency: Latency | None
    operations: Operations


@dataclass(frozen=True, kw_only=True)
class SlowRank:
    """Of the ranks whose typical read is far slower than the others', the one most waited for."""

    rank: int
    host: str
    endpoint: str
    typical_s: float
    """Its mean read, without the slowest 5%."""
    median_rank_s: float
    slow_ranks: int
    held_up_percent: float
    """The share of the run's idle time in which one of those ranks reached the barrier last."""


@dataclass(frozen=True, kw_only=True)
class Outliers:
    """A few reads that explain the waits for data, where the others would keep up."""

    reads: int
    from_s: float
    """Reads that took longer count as outliers."""
    read_ahead_s: float
    """The compute time that the run's read-ahead covers."""
    batches_needed: int
    """The read-ahead that would hide the slowest."""
    setting: str | None
    """The `key=value` pairs that give it, if the loader has such a key."""


@dataclass(frozen=True, kw_only=True)
class Calibration:
    """A brief repeat on null://: what these clients reach with perfect storage."""

    au_percent: float
    samples_per_s: float
    steps: int


@dataclass(frozen=True, kw_only=True)
class Evidence:
    """Of the training epochs that every rank finished. Evaluation is left out."""

    loss: Loss
    sustained_percent: float | None
    """The rate at which samples arrived, of the rate that an AU of 100% needs, and at most 100.
    None without reads or compute time. No verdict rests on it: see `train.busy_percent`."""
    latency: Latency | None
    """None if nothing was read, as on null://."""
    open_percent: float | None
    """The share of the reads' time that went into opening files."""
    mean_request_bytes: float | None
    mean_reads_in_flight: float
    """On each rank."""
    slowest_reads: tuple[SlowRead, ...]
    """The slowest first."""
    bytes_from_storage: int | None
    """By the kernel's own counters. None where the filesystem does not tell."""
    cached_percent: float | None
    """A lower bound: the kernel's counters miss hits that read-ahead makes up for, and so the
    larger of their figure and that of a sample of the files is taken."""
    late_wake_mean_s: float
    """How long after it was due a sleep ended."""
    late_wake_max_s: float
    oversleep_percent: float
    """By how much the sleeps' sum exceeds the configured compute time."""
    cpu: CpuUse
    worst_hosts: tuple[HostEvidence, ...]
    """The few that held the run up most, the worst first."""
    probe: Probe | None = None
    operations: Operations | None = None
    """None if nothing was read."""
    endpoints: tuple[EndpointEvidence, ...] = ()
    """Of an S3 store."""
    slow_rank: SlowRank | None = None
    outliers: Outliers | None = None
