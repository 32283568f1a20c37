"""What every kind asks of its storage: what it is and can do, its room, and who shares it."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from raydlio.errors import StorageError
from raydlio.metrics.hosts import StorageFacts
from raydlio.rank import storage as tasks
from raydlio.rank.storage import fingerprint, leave_probe, remove_probe
from raydlio.storage.base import partial_name
from raydlio.units import format_bytes

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_OR_SKIP = "If the mount understates its free space, add --skip-space-check."


def describe_storage(group: RankGroup, locations: Iterable[str]) -> tuple[StorageFacts, ...]:
    """One entry for each location, or several where hosts mount it differently."""
    distinct: list[StorageFacts] = []
    names: list[list[str]] = []
    seen = group.all(tasks.describe, list(dict.fromkeys(locations)), ranks=group.leaders)
    for host, each in zip(group.hosts, seen, strict=True):
        for facts in each:
            if facts not in distinct:
                distinct.append(facts)
                names.append([])
            names[distinct.index(facts)].append(host.name)
    return tuple(replace(f, hosts=tuple(hosts)) for f, hosts in zip(distinct, names, strict=True))


def share_capabilities(group: RankGroup, location: str) -> None:
    """Call this once each host's first rank has run `Storage.check(writing=True)`.

    Every other rank would otherwise probe the folder itself, inside its first timed write.
    """
    found = group.all(tasks.probed, location, ranks=group.leaders)
    if not all(each.delete for each in found if each):
        group.observer.note(
            f"note: {location} does not allow deleting, so small test files named "
            ".raydlio-*.partial stay there"
        )
    group.all(tasks.adopt, location, per_rank_args=lambda rank: [found[group.host_index[rank]]])


def free_room(group: RankGroup, location: str, rank: int = 0) -> tuple[int | None, int | None]:
    """The free bytes and inodes that this rank sees. None if unknown, or not to be checked."""
    if group.launch.skip_space_check:
        return None, None
    return group.all(tasks.room, location, ranks=[rank])[0]


def require_room(
    group: RankGroup,
    location: str,
    needed_bytes: int,
    problem: Callable[[str], str],
    advice: str,
    *,
    files: int = 0,
    freed_bytes: int = 0,
    rank: int = 0,
) -> None:
    """Refuse to write more than fits. `problem` words the refusal, given the room as text.

    `files` is the number of new files, and `freed_bytes` what the job will delete first.
    """
    free_bytes, free_files = free_room(group, location, rank)
    if free_bytes is not None and needed_bytes > free_bytes + freed_bytes:
        raise StorageError(problem(format_bytes(free_bytes + freed_bytes)), f"{advice} {_OR_SKIP}")
    if free_files is not None and files > free_files:
        raise StorageError(
            f"{files:,} more files are to be written in {location}, "
            f"which has {free_files:,} inodes free",
            f"{advice} {_OR_SKIP}",
        )


def hosts_apart(group: RankGroup, location: str, keys: Sequence[str]) -> list[str]:
    """The hosts on which these files are not what they are on the first host."""
    if len(group.hosts) == 1:
        return []
    for afresh in (False, True):  # A host may remember an earlier file of the same name.
        seen = group.all(fingerprint, location, keys, afresh, ranks=group.leaders)
        if all(each == seen[0] for each in seen):
            break
    return [host.name for host, each in zip(group.hosts, seen, strict=True) if each != seen[0]]


def hosts_not_sharing(group: RankGroup, location: str) -> list[str]:
    """The hosts that do not see what the first host writes.

    The test file has a new name, so no host can answer from its attribute cache.
    """
    if len(group.hosts) == 1:
        return []
    key = partial_name()
    group.first(leave_probe, location, key)
    apart = hosts_apart(group, location, [key])
    group.first(remove_probe, location, key)
    return apart
