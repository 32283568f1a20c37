"""Directs the ranks through each test: the trials that find its depth, and then the test itself."""

from __future__ import annotations

import itertools
import time
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

from raydlio.kinds.io import rank as tasks
from raydlio.kinds.io.depth import Found, find_depth
from raydlio.kinds.io.hosts import with_curve
from raydlio.kinds.io.measured import Measured
from raydlio.kinds.io.names import ON_OBJECTS, READS
from raydlio.kinds.io.plan import IoPlan
from raydlio.kinds.io.result import IoTest
from raydlio.metrics.latency import Histogram
from raydlio.metrics.progress import Progress
from raydlio.units import counted

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_TRIAL_S, _WARM_UP_S, _HOSTS_TRIAL_S = 1.0, 0.25, 2.0
_LONGEST_REQUEST_S = 8.0
_REQUESTS_A_TRIAL = 5  # One after another, where they are slow.
_STAGGER = (0.25, 0.05)  # The least of these shares of a request's time and of the burst's.
_CREATING_SHARE, _LONGEST_CREATING_S = 0.35, 10.0  # The other operations take the rest of a round.
_TRIALS = 4  # The most of one metadata operation, which share its files.
_FILES_A_THREAD = 4
_MORE_FILES_S = 2.0
_LONGEST_REPEAT_S = 60.0
_READ_BACK_BLOCKS, _READ_BACK_S = 256, 2.0
_FILLING = "writing the files to read"


class Tester:
    def __init__(
        self, group: RankGroup, plan: IoPlan, peers: Mapping[int, int], on_objects: bool
    ) -> None:
        self._group, self._plan, self._peers = group, plan, peers
        self._names = ON_OBJECTS if on_objects else {}
        self.ranks = {
            host.name: range(first, first + host.ranks)
            for host, first in zip(group.hosts, group.leaders, strict=True)
        }
        self._memory_bytes = min(facts.memory_bytes / facts.ranks for facts in group.facts)
        self._longest_s = min(_LONGEST_REQUEST_S, group.launch.stall_timeout / 4)
        self._blocks, self._files = [0] * group.ranks, [0] * group.ranks
        self._measured: dict[str, Measured] = {}
        self._medians_s: dict[str, dict[int, float]] = defaultdict(dict)
        self.intervals: list[dict[str, Any]] = []
        self.retries = 0

    @property
    def stored_bytes(self) -> int:
        return sum(self._blocks) * self._plan.block_bytes

    def fill(self) -> None:
        """Something to read, where `write` is not among the tests."""
        plan = self._plan
        write = partial(self._burst, "write", _FILLING, seconds=min(_WARM_UP_S, plan.duration_s))
        depth = find_depth(write, plan.deepest("write", self._memory_bytes), self._longest_s).depth
        self._burst("fill", _FILLING, depth, plan.duration_s)

    def data(self, name: str) -> IoTest:
        plan, stored_bytes = self._plan, self.stored_bytes
        trial, deepest = (
            partial(self._trial, name, _TRIAL_S),
            plan.deepest(name, self._memory_bytes),
        )
        if plan.depth:
            self._burst(name, f"{name}, warming up", 1, min(_WARM_UP_S, plan.duration_s))
        found = Found(plan.depth) if plan.depth else find_depth(trial, deepest, self._longest_s)
        measured = self._burst(name, name, found.depth, plan.duration_s)
        if found.was_misled(measured):
            found = find_depth(trial, deepest, self._longest_s)
            if found.outdoes(measured) and plan.duration_s <= _LONGEST_REPEAT_S:
                measured = self._burst(name, f"{name}, again", found.depth, plan.duration_s)
            elif found.outdoes(measured):
                found = replace(found, limit="depth")
        self._measured[name] = measured
        test = self._test(measured, found)
        return replace(test, passes=measured.bytes / stored_bytes if name in READS else None)

    def with_curve(self, test: IoTest) -> IoTest:
        plan, measured = self._plan, self._measured[test.name]

        def rate_of(hosts: Sequence[str]) -> float:
            """Fewer hosts keep as many requests in flight as all did, where they can."""
            ranks = {rank for host in hosts for rank in self.ranks[host]}
            times = min(
                plan.ranks / len(ranks), self._longest_s / 4 / measured.slowest_median_s(hosts)
            )
            deepest = plan.deepest(test.name, self._memory_bytes)
            depth = plan.depth or min(deepest, round(measured.depth * max(1, times)))
            who = counted(len(hosts), "host") if hosts[1:] else f"{hosts[0]} alone"
            seconds = self._brief(test.name, measured.depth, _HOSTS_TRIAL_S)
            return self._burst(test.name, f"{test.name} on {who}", depth, seconds, ranks).rate

        return with_curve(test, measured, self.ranks, rate_of)

    def read_back(self) -> None:
        """Untimed: a sample of what the ranks wrote, to catch a storage that loses writes."""
        group, plan = self._group, self._plan
        samples = group.all(tasks.sample_written, _READ_BACK_BLOCKS)
        group.all(tasks.expect, per_rank_args=lambda rank: [samples[self._peers[rank]]])
        depths = (each.depth for name, each in self._measured.items() if name != "randread")
        seconds = min(_READ_BACK_S, plan.duration_s)
        self._burst("check", "reading back a sample", max(depths, default=1), seconds)

    def metadata(self) -> IoTest:
        """In rounds, each of which makes new files and deletes them, until the time is up."""
        plan = self._plan
        found = dict.fromkeys(ON_OBJECTS, Found(plan.depth)) if plan.depth else self._find_depths()
        measured = [Measured(name, found[name].depth) for name in ON_OBJECTS]
        seconds = min(_CREATING_SHARE * plan.duration_s, _LONGEST_CREATING_S)
        began = time.monotonic()
        for number in itertools.count(1):
            self._begin_round(number, max(each.depth for each in found.values()))
            for each in measured:
                phase = self._names.get(each.name, each.name)
                self._add_burst(each, phase, seconds, most_files=plan.small_files)
            self._end_round()
            if (time.monotonic() - began) * (1 + 0.5 / number) >= plan.duration_s:
                break
        parts = tuple(self._test(each, found[each.name]) for each in measured)
        single = [part for part in parts if part.name != "list"]
        return IoTest(
            name="metadata",
            bytes_per_s=0.0,
            operations_per_s=len(single) / sum(1 / part.operations_per_s for part in single),
            latency=Histogram.merged(m.histogram for m in measured if m.name != "list").latency(),
            operations=sum(part.operations for part in single),
            limit=min(single, key=lambda part: part.operations_per_s).limit,
            parts=parts,
        )

    def _find_depths(self) -> dict[str, Found]:
        """In a round of its own. Too few files for a deep queue leave the depth of `create`."""
        plan = self._plan
        deepest = plan.deepest("metadata", self._memory_bytes)

        def search(name: str, files: int, deepest: int) -> Found:
            trial = partial(self._trial, name, _TRIAL_S / 2, most_files=max(1, files // _TRIALS))
            return find_depth(trial, deepest, self._longest_s)

        self._begin_round(0, deepest)
        found = {"create": search("create", plan.small_files, deepest)}
        least = found["create"].depth
        if (lacking := 2 * _TRIALS * _FILES_A_THREAD * deepest - min(self._files)) > 0:
            seconds, most = (
                min(_MORE_FILES_S, plan.duration_s),
                min(lacking, plan.small_files - max(self._files)),
            )
            self._burst("create", "making files for the trials", least, seconds, most_files=most)
        for name, share in (("stat", 0.5), ("open", 0.5), ("delete", 1)):
            files = int(share * min(self._files))
            fitting = min(deepest, files // _TRIALS // _FILES_A_THREAD)
            found[name] = search(name, files, fitting) if fitting >= max(4, least) else Found(least)
        self._end_round()
        return found | {"list": Found(found["stat"].depth)}

    def _begin_round(self, number: int, depth: int) -> None:
        self._group.all(tasks.begin_round, number, depth, stage=Progress("making folders"))

    def _end_round(self) -> None:
        self._group.all(tasks.end_round, stage=Progress("removing small files", unit="files"))

    def _test(self, measured: Measured, found: Found) -> IoTest:
        name = self._names.get(measured.name, measured.name)
        self.intervals += ({"test": name, **row} for row in measured.intervals)
        return measured.as_test(name, found.limit, found.trials)

    def _trial(self, name: str, seconds: float, depth: int, most_files: int = 0) -> Measured:
        phase = f"{self._names.get(name, name)}, trying a depth of {depth}"
        is_first = not self._medians_s[name]
        done = self._burst(name, phase, depth, self._brief(name, depth, seconds), None, most_files)
        if is_first and not most_files and self._brief(name, depth, seconds) > seconds:
            return self._trial(name, seconds, depth)  # Too brief, and not staggered, for these.
        return done

    def _brief(self, name: str, depth: int, seconds: float) -> float:
        wanted_s = max(seconds, _REQUESTS_A_TRIAL * self._request_s(name, depth))
        return min(wanted_s, self._plan.duration_s)

    def _request_s(self, name: str, depth: int) -> float:
        """As it was on all ranks, at the nearest depth that is no deeper. 0 before any."""
        known = self._medians_s[name]
        return known.get(max((each for each in known if each <= depth), default=0), 0.0)

    def _burst(
        self,
        name: str,
        phase: str,
        depth: int,
        seconds: float,
        ranks: Collection[int] | None = None,
        most_files: int = 0,
    ) -> Measured:
        self._add_burst(measured := Measured(name, depth), phase, seconds, ranks, most_files)
        return measured

    def _add_burst(
        self,
        measured: Measured,
        phase: str,
        seconds: float,
        ranks: Collection[int] | None = None,
        most_files: int = 0,
    ) -> None:
        name, depth = measured.name, measured.depth
        stored = self._files if name in ON_OBJECTS else self._blocks
        order = tasks.Order(
            name=name,
            phase=phase,
            depth=depth,
            seconds=seconds,
            stagger_s=min(_STAGGER[0] * self._request_s(name, depth), _STAGGER[1] * seconds),
            request_bytes=0 if name in ON_OBJECTS else self._plan.request_bytes(name),
            write_share=self._plan.write_share,
            most_files=most_files,
        )

        def of_peer(rank: int) -> list[int | None]:
            return [stored[self._peers[rank]] if ranks is None or rank in ranks else None]

        answers = self._group.all(tasks.burst, order, per_rank_args=of_peer, stage=Progress(phase))
        by_rank = {rank: done for rank, done in enumerate(answers) if done}
        for rank, done in by_rank.items():
            stored[rank] = done.stored
            self.retries += done.retries
        measured.add(by_rank, self.ranks)
        if ranks is None:
            self._medians_s[name][depth] = measured.histogram.median_s()
