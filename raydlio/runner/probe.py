"""The driver's side of the one probe that serves all kinds. It counts towards no figure."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING, TypeVar

from raydlio.analysis import probing
from raydlio.analysis.case import Case, Depth
from raydlio.analysis.judge import wants_probe
from raydlio.analysis.warnings import cached_share
from raydlio.errors import RaydlioError
from raydlio.metrics.latency import Histogram
from raydlio.metrics.probe import Lookups, Probe, ProbePoint
from raydlio.metrics.progress import Progress
from raydlio.metrics.usage import cpu_use
from raydlio.rank import probe as tasks
from raydlio.rank.bulk_reading import ByteRange
from raydlio.results.base import ResultWarning
from raydlio.storage.base import StorageOptions
from raydlio.units import KIB, MIB

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

Finding = TypeVar("Finding")
Aim = Callable[["RankGroup", Case], object]
"""Gives each rank its `Target`. False if there can be no probe."""

PROBING = Progress("probing the storage")
_BURST_S = (1.0, 4.0)
_OUTLIERS_A_BURST, _LONGEST_BURST_S = 3, 10.0
_LONGEST_REQUEST_S = 20.0
_MOST_CACHED_SHARE = 0.2
_MOST_FILES = 2**20
_FILE_S = 0.3  # What one written file takes at the run's rate.
_FILE_BYTES = (64 * KIB, 128 * MIB)


class Checks:
    """Runs untimed checks. Whatever goes wrong in one must not cost the run its figures."""

    def __init__(self) -> None:
        self.warnings: list[ResultWarning] = []

    def run(self, name: str, check: Callable[[], Finding]) -> Finding | None:
        if self.warnings:  # The ranks may not be usable.
            return None
        try:
            return check()
        except RaydlioError as error:
            cause = error.message.splitlines()[0]
            message = f"The run completed, but the {name} after it failed: {cause}"
            self.warnings.append(ResultWarning(f"{name}_failed", message))
        return None

    def probe(self, group: RankGroup, case: Case, aim: Aim) -> Probe | None:
        """None where a probe is not needed, cannot be made, or would not be believed."""
        return self.run("probe", lambda: _probe(group, case, aim)) if wants_probe(case) else None


def at_ranges(
    location: str, options: StorageOptions, ranges_of: Callable[[int], Sequence[ByteRange]]
) -> Aim:
    def aim(group: RankGroup, case: Case) -> None:
        order = (location, options)
        group.all(
            tasks.aim_at_ranges, *order, per_rank_args=lambda r: [ranges_of(r)], stage=PROBING
        )

    return aim


def at_writes(
    location: str,
    folder: str,
    direct: bool,
    file_bytes: int = 0,
    room_bytes: int | None = None,
    writers: Sequence[int] | None = None,
) -> Aim:
    """By default the files are like the run's, but brief, since a sync cannot be cut short.

    Together they stay within `room_bytes`. `writers` are the ranks that write, if not all do.
    """

    def aim(group: RankGroup, case: Case) -> bool:
        mean_file_bytes = case.bytes_per_s * case.elapsed_s / int(case.histogram.counts.sum())
        fitting = round(min(_FILE_S * case.bytes_per_s / case.ranks, mean_file_bytes))
        size_bytes = file_bytes or min(max(_FILE_BYTES[0], fitting), _FILE_BYTES[1])
        files = _MOST_FILES if room_bytes is None else room_bytes // (case.ranks * size_bytes)
        if files < 2 * probing.FACTOR * case.depth.in_flight:
            return False

        def own_files(rank: int) -> list[int]:
            return [files if writers is None or rank in writers else 0]

        order = (location, folder, direct, size_bytes)
        return all(group.all(tasks.aim_at_writes, *order, per_rank_args=own_files, stage=PROBING))

    return aim


def _probe(group: RankGroup, case: Case, aim: Aim) -> Probe | None:
    if aim(group, case) is False:
        return None
    seconds, longest_s = _burst_s(case), min(_LONGEST_REQUEST_S, group.launch.stall_timeout / 2)
    points: list[ProbePoint] = []
    deepest = case.depth
    while depth := probing.next_depth(case, points, longest_s):
        if not (point := _point(group, depth, seconds)):
            return None
        points = sorted([*points, point], key=lambda each: each.reads_in_flight)
        deepest = max(deepest, depth, key=lambda each: each.in_flight)
    if len(points) < 2:
        return None
    probe = Probe(
        shallower=tuple(points[:-2]),
        narrow=points[-2],
        wide=points[-1],
        setting=deepest.advice and deepest.advice.flags.removeprefix("--params "),
    )
    if probing.wants_lookups(case, probe):
        return replace(probe, lookups=_lookups(group, deepest))
    return probe


def _burst_s(case: Case) -> float:
    """Long enough that the ramps at both ends hardly count, and that no outlier fills it."""
    latency = case.histogram.latency()
    assert latency
    seconds = min(max(_BURST_S[0], latency.p50_s), _BURST_S[1])
    if case.tail:
        return max(seconds, min(_OUTLIERS_A_BURST * latency.max_s, _LONGEST_BURST_S))
    return seconds


def _point(group: RankGroup, depth: Depth, seconds: float) -> ProbePoint | None:
    stage = Progress(f"{PROBING.label} with {depth.in_flight} in flight a rank")
    order = (depth.in_flight, depth.request_bytes, seconds, True)
    bursts, reread = zip(*group.all(tasks.burst, *order, stage=stage), strict=True)
    cached = cached_share((burst.bytes, burst.bytes_from_storage) for burst in bursts)
    requests = Histogram.merged(burst.histogram for burst in bursts)
    if not (latency := requests.latency()) or (cached or 0) > _MOST_CACHED_SHARE:
        return None
    size_bytes = sum(burst.bytes for burst in bursts)
    duration_s = max(burst.cpu.duration_s for burst in bursts)
    return ProbePoint(
        reads_in_flight=depth.in_flight,
        bytes_per_s=size_bytes / duration_s,
        bytes_read=size_bytes,
        cpu=cpu_use([burst.cpu for burst in bursts]),
        files_per_s=sum(burst.tasks for burst in bursts) / duration_s,
        reread=any(reread),
        median_s=latency.p50_s,
    )


def _lookups(group: RankGroup, depth: Depth) -> Lookups | None:
    stage = Progress(f"{PROBING.label}'s metadata")
    order = (depth.in_flight, depth.request_bytes, _BURST_S[0] / 2, False)
    bursts = [burst for burst, _ in group.all(tasks.burst, *order, stage=stage)]
    if not (files := sum(burst.tasks for burst in bursts)):
        return None
    files_per_s = files / max(burst.cpu.duration_s for burst in bursts)
    ranks = sum(burst.tasks > 0 for burst in bursts)
    return Lookups(files_per_s=files_per_s, mean_s=ranks * depth.in_flight / files_per_s)
