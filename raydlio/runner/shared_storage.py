"""Whether a location is the same storage on every host."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

from raydlio.rank.fingerprint import fingerprint, leave_probe, remove_probe
from raydlio.storage.base import partial_name

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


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
