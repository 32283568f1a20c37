"""The driver's side: checks the storage and its room, runs the tests, and removes their files."""

from __future__ import annotations

import contextlib
import secrets
from collections.abc import Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.analysis.incidents import find_incidents
from raydlio.config.locations import NULL, is_object_location, normalize_location
from raydlio.errors import RaydlioError, SettingError, StorageError, UsageError
from raydlio.kinds.io import rank as tasks
from raydlio.kinds.io.diagnosis import checked, diagnose, from_memory, is_cached, warnings_of
from raydlio.kinds.io.feeding import feeds
from raydlio.kinds.io.hosts import peers, slow_hosts
from raydlio.kinds.io.layout import Layout
from raydlio.kinds.io.plan import MOST_RANKS_A_HOST, plan_io
from raydlio.kinds.io.result import IoFigures, IoResult, IoTest
from raydlio.kinds.io.settings import IoSettings
from raydlio.kinds.io.tester import Tester
from raydlio.metrics.health import named
from raydlio.metrics.progress import Progress
from raydlio.rank import burst
from raydlio.results.base import Common
from raydlio.runner.hosts import a_rank_a_core, planned_hosts, require_memory
from raydlio.runner.job import Claim, Job
from raydlio.runner.patience import patiently
from raydlio.runner.storage import free_room, require_room, share_capabilities
from raydlio.runner.workspace import Sites, sites_of
from raydlio.storage.registry import storage_class
from raydlio.units import counted, format_bytes
from raydlio.workspace.record import LeaseRecord

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup
    from raydlio.runner.session import Session


class Io(Job[IoResult]):
    command = "io"

    def __init__(self, settings: IoSettings) -> None:
        self._settings, self.location = settings, normalize_location(settings.data_dir)
        storage_class(self.location)
        if self.location == NULL:
            raise UsageError("null:// has no ceiling to measure", "Use a real storage.")
        hosts = settings.num_client_hosts or len(settings.named_hosts) or 1
        counts = sum(host.slots or 1 for host in settings.named_hosts)
        has_counts = settings.names_each_host and all(host.slots for host in settings.named_hosts)
        self.knows_ranks = bool(settings.num_processes or has_counts)
        """Otherwise `ranks` is the least that there will be."""
        ranks = settings.ranks(settings.num_processes, "--num-processes", max(hosts, counts))
        if ranks < hosts:
            raise SettingError(
                "num_processes",
                f"{counted(ranks, 'rank')} cannot test {hosts:,} hosts",
                "Raise --num-processes, or leave it out.",
            )
        super().__init__("io", ranks)
        self._on_objects = is_object_location(self.location)
        self.plan = plan_io(settings, planned_hosts(settings, ranks), self._on_objects)
        self._tester: Tester | None = None
        self._tests: list[IoTest] = []
        self._records: list[LeaseRecord] = []
        self._made_folders: tuple[str, ...] = ()
        self._has_lease, self._stored_bytes = False, 0

    def locations(self) -> list[str]:
        return [self.location]

    def claims(self) -> list[Claim]:
        return [Claim(Layout.what, self.location, True)]

    def size_to(self, current: Session) -> None:
        if not self.knows_ranks:
            self.ranks = a_rank_a_core(current, MOST_RANKS_A_HOST)

    def prepare(self, group: RankGroup) -> None:
        location, goes_on = self.location, self._settings.on_error == "continue"
        stage = Progress("checking the storage")
        seen = group.all(tasks.look_at, location, ranks=group.leaders, stage=stage)
        self._traits, self._made_folders = seen[0], max((s.made_folders for s in seen), key=len)
        if self._made_folders and (mount := seen[0].mount):
            where = f"{mount.filesystem} at {mount.point}"
            group.observer.note(f"note: {location} did not exist, and is made on {where}")
        if not all(each.capabilities.delete for each in seen):
            hint = "Allow deleting there, or use another --data-dir."
            raise StorageError(f"{location} does not allow deleting, so the files would stay", hint)
        share_capabilities(group, location)
        sites = self._sites(group)
        earlier, self._has_lease = self.workspace.claim(group, location, Layout, sites=sites), True
        if earlier:
            self.workspace.remove(group, location, Layout)  # What killed runs left.
        self._fit(group, sites, seen)
        plan, reads_of = self.plan, peers(sites, group.host_of)
        sizes = (plan.file_bytes, plan.block_bytes, plan.whole_files, plan.shared_file)
        self._layout = Layout(secrets.randbits(48), *sizes)
        self._records = self.workspace.declare(group, location, self._layout)
        group.all(
            tasks.set_up,
            *(location, self._layout, plan.direct, goes_on),
            per_rank_args=lambda rank: [reads_of[rank], group.host_of(reads_of[rank])],
        )
        self._tester = Tester(group, plan, reads_of, self._on_objects)
        if plan.has_large_files and not plan.whole_files:
            group.all(tasks.create_file, ranks=[0] if plan.shared_file else None)
        if plan.has_large_files and "write" not in plan.tests:
            self._tester.fill()

    def measure(self, group: RankGroup) -> None:
        assert self._tester
        tester, tests = self._tester, self._tests
        with patiently(group, self._settings.on_error == "continue"):
            for name in self.plan.tests:
                tests.append(tester.metadata() if name == "metadata" else tester.data(name))
                self._stored_bytes = tester.stored_bytes
            # Fewer hosts come last, so that they warm no cache for the main figures.
            moving = [place for place, test in enumerate(tests) if not test.parts]
            both_ways = [place for place in moving if tests[place].name in ("write", "read")]
            for place in (both_ways or moving[:1]) if len(group.hosts) > 1 else ():
                tests[place] = tester.with_curve(tests[place])

    def verify(self, group: RankGroup) -> None:
        if self._tester and self.plan.times_writes:
            self._tester.read_back()

    def clean_up(self, group: RankGroup) -> None:
        if self._tester:
            with contextlib.suppress(RaydlioError):  # A rank may be lost. The lease covers all.
                self._remove_on_all_ranks(group)
        if self._has_lease:
            made = bool(self._made_folders)
            self.workspace.remove(group, self.location, Layout, with_folder=made)
        if self._made_folders:
            group.all(tasks.remove_folders, self._made_folders, ranks=group.leaders)

    def result(self, group: RankGroup | None, common: Common) -> IoResult:
        import pyarrow as pa

        tester, diagnosis, warnings = self._tester, None, []
        is_memory = bool(tester) and self._traits.caching == "memory"
        tests = map(from_memory, self._tests) if is_memory else self._tests
        figures = IoFigures(tests=tuple(tests), stored_bytes=self._stored_bytes)
        if group and tester and common["status"] == "completed":
            incidents, read = find_incidents(group.operations), figures.test("read")
            required, opens = (
                tuple(checked(self._settings.requirements, figures)),
                figures.test("open"),
            )
            is_sound = not incidents.failed_requests and all(
                outage.clients_paused for outage in incidents.outages
            )
            figures = replace(
                figures,
                slow_hosts=slow_hosts(self._tests, tester.ranks),
                requirements=required,
                meets_requirements=is_sound and all(r.met for r in required) if required else None,
            )
            if read and not is_cached(read):
                fed = feeds(read.bytes_per_s, opens.operations_per_s if opens else None)
                figures = replace(figures, feeds=tuple(fed))
            diagnosis = diagnose(self.plan, figures, incidents, group.operations.cpu)
            warnings = list(warnings_of(self.plan, figures, self._traits))
        return IoResult(
            **common,
            data_dir=self.location,
            plan=self.plan,
            io=figures,
            diagnosis=diagnosis,
            warnings=tuple(warnings),
            retries=tester.retries if tester else 0,
            intervals=pa.Table.from_pylist(tester.intervals)
            if tester and tester.intervals
            else None,
        )

    def _sites(self, group: RankGroup) -> Sites:
        sites = sites_of(group, self.location)
        if apart := [group.host_of(site[0]) for site in sites[1:]]:
            problem = f"{named(apart)} and {group.host_of(0)} do not see the same {self.location}"
            if self._settings.shared_file:
                hint = "Mount the same storage there on every host, or leave out --shared-file."
                raise StorageError(problem, hint)
            group.observer.note(f"note: {problem}, so the rates add up separate storages")
        return sites

    def _fit(self, group: RankGroup, sites: Sites, seen: list[tasks.Traits]) -> None:
        """Plans again, for the storage as it is, and refuses what does not fit."""
        rooms = [(free_room(group, self.location, site[0]), len(site)) for site in sites]
        free_bytes, free_files = (
            min(
                (free / ranks for room, ranks in rooms if (free := room[of]) is not None),
                default=None,
            )
            for of in range(2)
        )
        whole_files = not all(each.writes_in_place for each in seen)
        self.plan = plan = replace(
            plan_io(self._settings, tuple(group.hosts), whole_files, free_bytes, free_files),
            direct=all(each.capabilities.direct for each in seen),
            crosses_hosts=all(len({*map(group.host_of, site)}) > 1 for site in sites),
            separate_storages=len(sites) > 1,
        )
        for site in sites:
            self._require_room(group, site)
        held_bytes = (plan.depth or 1) * plan.block_bytes * (3 if whole_files else 1)
        require_memory(group, held_bytes, "Lower --depth, --block-size or --num-processes.")

    def _require_room(self, group: RankGroup, site: Sequence[int]) -> None:
        plan = self.plan
        needed_bytes = len(site) * plan.file_bytes * plan.has_large_files
        need = f"the files of {counted(len(site), 'rank')} need {format_bytes(needed_bytes)}"
        require_room(
            group,
            self.location,
            needed_bytes,
            lambda room: f"{need}, and {self.location} has {room} free",
            "Free some space, or lower --file-size or --num-processes.",
            files=len(site) * plan.small_files * ("metadata" in plan.tests),
            rank=site[0],
        )

    def _remove_on_all_ranks(self, group: RankGroup) -> None:
        """Objects and small files are too many for the one rank that holds the lease. And on a
        storage that has filled up, that rank could not renew it."""
        stage = Progress("removing the test's files", unit="files")
        group.all(burst.stop)
        group.all(tasks.end_round, stage=stage)
        group.all(tasks.remove_own, self._records, stage=stage)
