"""Finds every folder with raydlio's data below a location, takes their leases, and empties them.

It runs wherever the storage can be reached. Its memory does not grow with a dataset's files.
"""

from __future__ import annotations

import contextlib
import posixpath
import time
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass, field

from raydlio.errors import DatasetError, FullError, RaydlioError, StorageError, UsageError
from raydlio.metrics.progress import Progress
from raydlio.rank.context import RankContext
from raydlio.rank.workspace import removal
from raydlio.storage.base import Storage, is_partial
from raydlio.workspace.lease import Lease, in_use, rivals_of
from raydlio.workspace.proof import Proof, recover
from raydlio.workspace.recipe import Recipe
from raydlio.workspace.record import (
    ALL,
    FOLDER,
    TERM_S,
    Holder,
    LeaseRecord,
    folder_of_record,
    load_records,
)
from raydlio.workspace.removal import Tally

REMOVING = Progress("removing raydlio's files", unit="files checked")
SUITES_DATA = "suite's data"

Clues = dict[type[Recipe], set[str]]


@dataclass
class Findings:
    recipes: Sequence[type[Recipe]]
    folders: dict[str, Clues] = field(default_factory=dict)
    """Those that have a record, or may hold data with none."""
    recorded: set[str] = field(default_factory=set)
    partials: list[str] = field(default_factory=list)
    files: int = 0
    """All but records and partial files."""


@dataclass
class Swept:
    tallies: dict[str, Tally] = field(default_factory=dict)
    """By folder, below the location."""
    other_files: int = 0
    in_use: list[str] = field(default_factory=list)
    """Filled only by a trial. A real sweep is refused."""
    failures: list[RaydlioError] = field(default_factory=list)


def find(
    context: RankContext,
    location: str,
    recipes: Sequence[type[Recipe]],
    skipping: Collection[str] = (),
) -> None:
    """`skipping` are folders at the top, or "" for the location's own files."""
    context.activity.begin("listing", root=location)
    found = context.state[Findings] = Findings(recipes)
    for key, _ in context.open_storage(location).walk():
        context.activity.done += 1
        if (folder := folder_of_record(key)) is not None:
            found.recorded.add(folder)
            found.folders.setdefault(folder, defaultdict(set))
        if is_partial(key):
            found.partials.append(key)
        elif folder is None:
            found.files += 1
            for kind in recipes:
                if clue := kind.clue(key):
                    found.folders.setdefault(clue[0], defaultdict(set))[kind].add(clue[1])
    found.folders = {f: c for f, c in found.folders.items() if f.partition("/")[0] not in skipping}


def sweep(context: RankContext, holder: Holder, location: str, what_if: bool) -> Swept:
    """After `find`. Removes nothing unless it gets every lease, except to make room for one."""
    found: Findings = context.state.pop(Findings)
    root, swept = context.open_storage(location), Swept()
    own = LeaseRecord(what=ALL, use="writes", holder=holder)
    context.activity.begin("taking the leases", root=location)
    busy = list(_suites_above(context, location, own))
    work: list[tuple[str, Storage, list[LeaseRecord], Lease | None]] = []
    made_room: dict[str, Tally] = {}
    with contextlib.ExitStack() as stack:
        for folder in sorted(found.folders, reverse=True):  # One may lie in another.
            storage, clues = context.open_storage(root.uri(folder)), found.folders[folder]
            context.activity.ticks += 1
            with _noting_failure(swept):
                records = load_records(storage) if folder in found.recorded else []
                if rivals := rivals_of(own, records) if what_if or busy else []:
                    busy.append(in_use(storage.root, rivals[0]))
                records = [record for record in records if record.recipe is not None]
                records += (recovered := recover(storage, records, clues))
                if what_if:
                    work.append((folder, storage, records, None))
                elif (recovered or folder in found.recorded) and not busy:
                    try:
                        lease = Lease(storage, holder, ALL, "writes")
                    except FullError:
                        made_room[folder] = _make_room(
                            context, storage, own, found.recipes, records
                        )
                        lease = Lease(storage, holder, ALL, "writes")
                    stack.callback(_release, lease)
                    work.append((folder, storage, recovered, lease))
        if busy and not what_if:
            raise busy[0]
        for folder, storage, records, held in work:
            with _noting_failure(swept):
                swept.tallies[folder] = _empty(context, storage, found.recipes, records, held)
    for folder, early in made_room.items():
        swept.tallies.setdefault(folder, Tally()).removed += early.removed
    if not what_if:
        with _noting_failure(swept):
            _remove_strays(context, root, found.partials, swept.tallies)
        for folder, *_ in work:
            root.remove_empty_folders(folder, swept.tallies.__contains__)
    swept.in_use = [error.message for error in busy]
    swept.failures += filter(None, (tally.failure for tally in swept.tallies.values()))
    known = (t.removed.total() + t.failed_files for t in swept.tallies.values())
    swept.other_files = max(0, found.files - sum(known))
    return swept


def _make_room(
    context: RankContext,
    storage: Storage,
    own: LeaseRecord,
    recipes: Sequence[type[Recipe]],
    records: list[LeaseRecord],
) -> Tally:
    """With no lease. While the storage is full, no other job can take one either."""
    if rivals := rivals_of(own, load_records(storage)):
        raise in_use(storage.root, rivals[0])
    removing = removal(context, Proof(storage, records, recipes), None)
    removing.make_room()
    return removing.tally


def _empty(
    context: RankContext,
    storage: Storage,
    recipes: Sequence[type[Recipe]],
    records: list[LeaseRecord],
    lease: Lease | None,
) -> Tally:
    """With a lease, `records` are those that it does not know yet. Without, nothing is removed."""
    if lease:
        lease.adopt(records)
        records = lease.records()
    proof = Proof(storage, records, recipes)
    removing = removal(context, proof, lease, what_if=not lease)
    removing.remove_all()
    if lease:
        if not removing.tally.failure:
            lease.forget([record for _, record in proof.entries])
        _release(lease)
    return removing.tally


def _remove_strays(
    context: RankContext, root: Storage, partials: list[str], emptied: Collection[str]
) -> None:
    """Probes and pieces of manifests or results. Outside an emptied folder, a fresh one may be
    that of a job that has yet to take its lease."""
    for key in partials:
        context.activity.ticks += 1
        if status := root.status(key):
            is_old = time.time() - (status.modified_at or 0) > TERM_S
            folder = posixpath.dirname(key).removesuffix(FOLDER).rstrip("/")
            if is_old or folder in emptied:
                root.delete(key)
                root.remove_folder(posixpath.join(folder, FOLDER))


def _suites_above(context: RankContext, location: str, own: LeaseRecord) -> Iterator[UsageError]:
    """Between its runs, a part of a suite holds no lease of its own."""
    parent = location.rpartition("/")[0]
    with contextlib.suppress(UsageError):  # There may be none, or it may be closed to this user.
        for rival in rivals_of(own, load_records(context.open_storage(parent or "/"))):
            if rival.what == SUITES_DATA:
                yield in_use(parent, rival)


def _release(lease: Lease) -> None:
    with contextlib.suppress(StorageError):
        lease.release(finished=True)


@contextlib.contextmanager
def _noting_failure(swept: Swept) -> Iterator[None]:
    """One folder's trouble does not keep the others from being emptied."""
    try:
        yield
    except (StorageError, DatasetError) as error:
        swept.failures.append(error)
