"""The driver's side of a job's leases. Ranks hold them, since the driver may lack the mount."""

from __future__ import annotations

import contextlib
from collections.abc import Collection, Iterator, Sequence
from typing import TYPE_CHECKING

from raydlio.config.locations import NULL
from raydlio.errors import RaydlioError
from raydlio.launch.ranks.failures import LostError
from raydlio.metrics.progress import Progress
from raydlio.rank import workspace as tasks
from raydlio.runner.storage import hosts_not_sharing
from raydlio.units import counted
from raydlio.workspace.recipe import Recipe
from raydlio.workspace.record import Holder, LeaseRecord
from raydlio.workspace.removal import Tally

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_RELEASE_S = 2.0  # After a failure, when the storage may hang.
_STAND_INS = 2

Sites = Sequence[Sequence[int]]
"""Ranks that see the same storage at a location. The first of each holds its lease."""


class Workspace:
    def __init__(self, command: str) -> None:
        self._holder = Holder(command=command)
        self._sites: dict[tuple[str, str], Sites] = {}
        self._holding: set[int] = set()

    def claim(
        self,
        group: RankGroup,
        location: str,
        kind: type[Recipe],
        *,
        sites: Sites | None = None,
        clues: Collection[str] = (),
    ) -> list[LeaseRecord]:
        """Before writing. Raises `InUseError`, or returns the records of earlier jobs' files.

        `clues` are files that would show data with no record, as in `Recipe.recover`.
        """
        sites = self._sites[location, kind.what] = sites or [_leaders_first(group)]
        self._holding |= {site[0] for site in sites}
        holders = self._lease_holders(location, kind)
        found = group.all(tasks.claim, self._holder, location, kind, clues, ranks=holders)
        return [record for records in found for record in records]

    def share(
        self, group: RankGroup, location: str, kind: type[Recipe], clues: Collection[str] = ()
    ) -> list[LeaseRecord]:
        """Before reading. As `claim`, but other readers are no obstacle."""
        self._holding.add(0)
        return group.first(tasks.share, self._holder, location, kind, clues)

    def declare(
        self, group: RankGroup, location: str, recipe: Recipe, found_files: int = 0
    ) -> list[LeaseRecord]:
        """After `claim`, and before the first of the recipe's files is written."""
        holders = self._lease_holders(location, type(recipe))
        return group.all(tasks.declare, location, recipe, found_files, ranks=holders)

    def forget(
        self, group: RankGroup, location: str, kind: type[Recipe], gone: Sequence[LeaseRecord]
    ) -> None:
        """Drop the records of files that have been removed."""
        group.all(tasks.forget, location, kind, gone, ranks=self._lease_holders(location, kind))

    def remove(
        self, group: RankGroup, location: str, kind: type[Recipe], *, with_folder: bool = False
    ) -> None:
        """All of raydlio's files that the lease covers, if the job has claimed one."""
        stage = Progress(f"removing the {kind.what}", unit="files")
        order = (tasks.remove_all, self._holder, location, kind, with_folder)
        lost: LostError | None = None
        for site in self._sites.get((location, kind.what), ()):
            for rank in site[: 1 + _STAND_INS]:
                self._holding.add(rank)
                try:
                    (tally,) = group.all(*order, ranks=[rank], stage=stage)
                except LostError as error:
                    failure = error
                    continue
                if tally.spared_files:
                    group.observer.note(f"note: {spared_text(tally)}")
                break
            else:
                lost = failure
        if with_folder:
            self._sites.pop((location, kind.what), None)
        if lost:
            raise lost

    def release(self, group: RankGroup, *, finished: bool) -> None:
        ranks, self._holding, self._sites = sorted(self._holding), set(), {}
        wait_s = group.launch.stall_timeout / 2 if finished else _RELEASE_S
        with contextlib.suppress(RaydlioError):  # A lease lapses with its rank.
            group.all(tasks.release, finished, wait_s, ranks=ranks)

    @contextlib.contextmanager
    def releasing(self, group: RankGroup) -> Iterator[Workspace]:
        """For work outside a run. The runner releases a job's own."""
        finished = False
        try:
            yield self
            finished = True
        finally:
            with group.uncancelled():
                self.release(group, finished=finished)

    def _lease_holders(self, location: str, kind: type[Recipe]) -> list[int]:
        return [] if location == NULL else [site[0] for site in self._sites[location, kind.what]]


def sites_of(group: RankGroup, location: str) -> list[list[int]]:
    """The ranks that see rank 0's folder, and then those of each host that does not."""
    apart = hosts_not_sharing(group, location)
    own = [[r for r in range(group.ranks) if group.host_of(r) == name] for name in apart]
    return [[rank for rank in _leaders_first(group) if group.host_of(rank) not in apart], *own]


def spared_text(tally: Tally) -> str:
    example = f"{tally.spared[0]}{' and others' * (tally.spared_files > 1)}"
    return (
        f"spared {counted(tally.spared_files, 'file')} whose bytes raydlio did not write: {example}"
    )


def _leaders_first(group: RankGroup) -> list[int]:
    """So that a rank that stands in for a lost one is on another host."""
    return list(dict.fromkeys((*group.leaders, *range(group.ranks))))
