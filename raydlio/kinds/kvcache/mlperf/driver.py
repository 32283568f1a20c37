"""Each option's trials in turn, on one set of ranks."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

from raydlio.config.locations import PathLike
from raydlio.errors import UsageError
from raydlio.kinds.kvcache.folder import CacheFolder
from raydlio.kinds.kvcache.mlperf.pattern import LONGEST_TOKENS, MlperfOption
from raydlio.kinds.kvcache.mlperf.rank import RankTrial, pause, run_trial
from raydlio.kinds.kvcache.mlperf.result import MlperfKvCacheResult, OptionFigures, option_figures
from raydlio.kinds.kvcache.mlperf.tiers import PIECE_BYTES
from raydlio.kinds.kvcache.plan import MARKER_BYTES
from raydlio.kinds.kvcache.settings import cache_location
from raydlio.metrics.progress import Progress
from raydlio.metrics.usage import MAX_CACHED_SHARE
from raydlio.results.base import Common, ResultWarning
from raydlio.results.rules import RuleFinding, verdict_of
from raydlio.runner.job import Job
from raydlio.runner.storage import require_room
from raydlio.units import format_bytes, format_rate

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_FREE_SHARE = 0.95
_OVERSTATED = 1.1


class MlperfKvCache(Job[MlperfKvCacheResult]):
    command = "kvcache"

    def __init__(
        self,
        cache_dir: PathLike,
        ranks: int,
        options: Sequence[MlperfOption],
        *,
        trials: int = 1,
        delay_s: float = 0.0,
        capacity_bytes: int | None = None,
        findings: Sequence[RuleFinding] = (),
    ) -> None:
        """`findings` are the ways in which the command departs from MLPerf's rules."""
        super().__init__("kvcache", ranks)
        self.location, self.options, self.trials = cache_location(cache_dir), options, trials
        self.delay_s, self._capacity_bytes, self._findings = delay_s, capacity_bytes, findings
        longest_bytes = LONGEST_TOKENS * max(option.token_bytes for option in options)
        self.least_bytes = MARKER_BYTES + ranks * longest_bytes
        if capacity_bytes is not None and capacity_bytes < self.least_bytes:
            raise UsageError(
                f"--capacity is {format_bytes(capacity_bytes)}, too little for each rank's longest "
                "entry",
                f"Give over {format_bytes(self.least_bytes)}.",
            )
        self._folder: CacheFolder | None = None
        self._parts: list[RankTrial] = []

    def locations(self) -> list[str]:
        return [self.location]

    def prepare(self, group: RankGroup) -> None:
        place = self._new_folder(group)
        needed_bytes = self._capacity_bytes or self.least_bytes
        need = f"the cache needs {format_bytes(needed_bytes)}"
        for leader in group.leaders:
            require_room(
                group,
                place,
                needed_bytes,
                lambda free: f"{need}, and {self.location} has {free} free",
                "Free some space, or use fewer ranks or a lower --capacity.",
                rank=leader,
            )
        assert self._folder
        default_bytes = max(self._folder.default_capacity(group, _FREE_SHARE), self.least_bytes)
        self._capacity_bytes = self._capacity_bytes or default_bytes

    def measure(self, group: RankGroup) -> None:
        room_bytes = ((self._capacity_bytes or self.least_bytes) - MARKER_BYTES) // self.ranks
        for option in self.options:
            for _ in range(math.ceil(self.delay_s) if self._parts else 0):  # Short, for Ctrl-C.
                step_s = self.delay_s / math.ceil(self.delay_s)
                group.all(pause, step_s, ranks=[0], stage=Progress("resting between options"))
            for trial in range(self.trials):
                assert self._folder
                place = self._new_folder(group) if self._parts else self._folder.path
                label = f"option {option.number}, trial {trial + 1}/{self.trials}"
                stage = Progress(label, total=int(option.duration_s), unit="s")
                self._parts += group.all(
                    run_trial, place, option, trial, room_bytes, stage=stage, in_step=True
                )

    def clean_up(self, group: RankGroup) -> None:
        if self._folder:
            self._folder.remove(group)

    def result(self, group: RankGroup | None, common: Common) -> MlperfKvCacheResult:
        figures = tuple(
            option_figures(option, parts)
            for option in self.options
            if (parts := [part for part in self._parts if part.option == option.number])
        )
        findings = list(self._findings)
        if common["status"] != "completed":
            findings.append(("INVALID", "the run did not complete"))
        for each in figures:
            if len(each.memory_only_ranks) == self.ranks:
                findings.append(("OPEN", f"option {each.option.number} never left memory"))
        return MlperfKvCacheResult(
            **common,
            cache_dir=self.location,
            ranks=self.ranks,
            trials_per_option=self.trials,
            capacity_bytes=self._capacity_bytes,
            options=figures,
            rank_trials=tuple(self._parts),
            rules=verdict_of(findings or [("CLOSED", "the options ran as MLPerf defines them")]),
            warnings=tuple(self._warnings(figures)),
        )

    def _new_folder(self, group: RankGroup) -> str:
        """Replaces the last trial's folder, so that no host has any of it cached."""
        self.clean_up(group)
        self._folder = CacheFolder(self.workspace, self.location)
        self._folder.claim(group, PIECE_BYTES)
        return self._folder.path

    def _warnings(self, figures: Sequence[OptionFigures]) -> Iterator[ResultWarning]:
        for each in figures:
            name = f"Option {each.option.number}"
            counted = each.read_bytes_per_s + each.write_bytes_per_s
            if len(each.memory_only_ranks) == self.ranks:
                text = f"{name} kept every entry in memory, so it says nothing of the storage."
                yield ResultWarning("memory_only", f"{text} Lower --cpu-mem-gb.")
            elif counted > _OVERSTATED * each.real_bytes_per_s:
                yield ResultWarning(
                    "late_io",
                    f"{name} has {format_rate(counted)} by MLPerf's count, which includes I/O "
                    f"after the end. The storage moved {format_rate(each.real_bytes_per_s)}.",
                )
        known = [part for part in self._parts if part.bytes_from_storage is not None]
        read = sum(part.counts.get("storage_bytes_read", 0) for part in known)
        if sum(part.bytes_from_storage or 0 for part in known) < (1 - MAX_CACHED_SHARE) * read:
            text = "Part of the reads came from the clients' memory. Use a real device."
            yield ResultWarning("page_cache", text, flatters=True)
