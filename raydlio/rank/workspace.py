"""A rank's part in a job's leases, and in proving and removing its files."""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Collection, Iterable, Sequence

from raydlio.errors import DatasetError, StorageError
from raydlio.rank.context import RankContext
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane
from raydlio.storage.deadline import call_within
from raydlio.storage.objects.requests import RequestError
from raydlio.workspace.lease import Lease, in_use, rivals_of
from raydlio.workspace.proof import Proof, recover
from raydlio.workspace.recipe import Recipe
from raydlio.workspace.record import Holder, LeaseRecord, load_records
from raydlio.workspace.removal import Removal, Tally

_THREADS = 16


def leases(context: RankContext) -> dict[tuple[str, str], Lease]:
    """The leases that this rank holds, by location and by the kind of data."""
    held: dict[tuple[str, str], Lease] = context.state.setdefault(Lease, {})
    return held


def claim(
    context: RankContext, holder: Holder, location: str, kind: type[Recipe], clues: Collection[str]
) -> list[LeaseRecord]:
    """Take the lease for writing, and clear up after killed jobs. Returns the records there."""
    context.activity.begin("taking the lease", root=location)
    storage = context.open_storage(location)
    if shared := leases(context).pop((location, kind.what), None):
        shared.release(finished=True)
    lease = leases(context)[location, kind.what] = Lease(storage, holder, kind.what, "writes")
    lease.adopt(recover(storage, lease.earlier, {kind: clues}) if clues else ())
    if lease.earlier:
        removal(context, Proof(storage, lease.earlier, [kind]), lease).remove_unfinished()
    return list(lease.earlier)


def share(
    context: RankContext, holder: Holder, location: str, kind: type[Recipe], clues: Collection[str]
) -> list[LeaseRecord]:
    """Take a lease for reading, and return the records there.

    A user's own data gets no lease: raydlio writes nothing beside it, and never removes it.
    """
    context.activity.begin("taking the lease", root=location)
    if held := leases(context).get((location, kind.what)):
        return held.records()
    storage = context.open_storage(location)
    try:
        found = load_records(storage)
        records = [each for each in found if each.what == kind.what and each.recipe is not None]
        records += recover(storage, records, {kind: clues})
    except (StorageError, DatasetError) as error:
        if isinstance(error, RequestError) and error.cause.transient:
            raise  # Or the job's own checks would wait for the store as long again.
        return []  # The job's own checks give a better message.
    if records and all(record.deletes for record in records):
        with contextlib.suppress(StorageError):  # This user may only read.
            leases(context)[location, kind.what] = Lease(storage, holder, kind.what, "reads")
            return records
    if rivals := rivals_of(LeaseRecord(what=kind.what, use="reads", holder=holder), found):
        raise in_use(location, rivals[0])
    return records


def declare(context: RankContext, location: str, recipe: Recipe, found_files: int) -> LeaseRecord:
    lease = leases(context)[location, recipe.what]
    lease.declare(recipe, found_files)
    return lease.record


def forget(
    context: RankContext, location: str, kind: type[Recipe], gone: Sequence[LeaseRecord]
) -> None:
    leases(context)[location, kind.what].forget(gone)


def remove_files(
    context: RankContext,
    location: str,
    kind: type[Recipe],
    records: Sequence[LeaseRecord],
    keys: Iterable[str],
    what_if: bool = False,
) -> Tally:
    """Remove those of these files that raydlio wrote. Another rank may hold the lease."""
    proof = Proof(context.open_storage(location), records, [kind])
    removing = removal(context, proof, leases(context).get((location, kind.what)), what_if)
    removing.remove(keys)
    if failure := removing.tally.failure:
        raise failure
    return removing.tally


def remove_all(
    context: RankContext, holder: Holder, location: str, kind: type[Recipe], with_folder: bool
) -> Tally:
    """Remove all of raydlio's files of this kind, and then their records."""
    if (location, kind.what) not in leases(context):  # The rank that held it is gone.
        claim(context, holder, location, kind, ())
    lease = leases(context)[location, kind.what]
    lease.renew()
    removing = removal(context, Proof(lease.storage, lease.records(), [kind]), lease)
    removing.remove_all()
    if failure := removing.tally.failure:
        raise failure
    lease.forget(lease.records())
    if with_folder:
        leases(context).pop((location, kind.what)).release(finished=True)
        lease.storage.remove_folder("")
    return removing.tally


def release(context: RankContext, finished: bool, wait_s: float) -> None:
    """Release all leases. One that takes longer than `wait_s` expires by itself."""
    while leases(context):
        _, lease = leases(context).popitem()
        with contextlib.suppress(StorageError, TimeoutError):
            call_within(wait_s, functools.partial(lease.release, finished=finished))


def removal(
    context: RankContext, proof: Proof, lease: Lease | None, what_if: bool = False
) -> Removal:
    phase = "checking whose the files are" if what_if else "removing files"
    done = context.activity.done  # One task may empty many folders.
    context.activity.begin(phase, 0, [Lane(0) for _ in range(_THREADS)], proof.storage.root)
    context.activity.done = done
    each = functools.partial(for_each, activity=context.activity)
    return Removal(proof, each, what_if=what_if, confirm=lease.confirm if lease else lambda: None)
