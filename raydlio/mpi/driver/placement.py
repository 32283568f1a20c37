"""The hosts and the policy of a job, from its flags, its variables and its batch allocation."""

from __future__ import annotations

import contextlib
import os
import sys
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from itertools import groupby

from raydlio.config.hosts import HostEntry, file_entries, list_entries, merged
from raydlio.errors import UsageError
from raydlio.launch.ssh import state as ssh_state
from raydlio.mpi.driver.launcher_settings import SCHEDULERS, Setting, settings_by_priority
from raydlio.mpi.driver.policies import Policy, parse_policy


@dataclass(frozen=True, kw_only=True)
class PlacementOptions:
    """What the flags or keywords ask for. None leaves a choice to the launchers' settings."""

    hosts: str | Sequence[str] | None = None
    hostfile: str | os.PathLike[str] | None = None
    default_hosts: str | None = None
    default_hostfile: str | None = None
    default_slots: int | str | None = None
    """For a hostfile's hosts that have no count: a number, or the object to count."""
    schedulers: str | None = None
    """Those whose allocation counts, as `a,b`, or those whose does not, as `^a,b`."""
    address: str | None = None
    map_by: str | None = None
    rank_by: str | None = None
    bind_to: str | None = None
    per_host: int | None = None
    cpus_per_rank: int | None = None
    hwthreads: bool | None = None
    oversubscribe: bool | None = None
    as_hydra: bool = False


@dataclass(frozen=True, kw_only=True)
class RankPlacement:
    hosts: Sequence[HostEntry] = ()
    """In the order given, repeats included. With none, the job has all of the cluster's nodes."""
    policy: Policy = field(default_factory=Policy)
    notes: Sequence[str] = ()


def resolve_placement(
    asked: PlacementOptions, parameters: Mapping[str, str], with_mpi: bool = True
) -> RankPlacement:
    """`parameters` are those of `--mca`. Without MPI, a setting is noted rather than refused."""
    notes: list[str] = []
    asked, used = _with_settings(asked, parameters, None if with_mpi else notes)
    oversubscribe = asked.oversubscribe
    hosts = _named_hosts(asked, used, notes)
    runs = [name for name, _ in groupby(host.name.lower() for host in hosts)]
    if len(runs) > len(set(runs)) and not asked.as_hydra:
        notes.append(
            "note: as under Open MPI, a host that is named again only gains a slot. "
            "For Hydra's order of ranks, use -f FILE or -hostlist."
        )
    if not hosts and (hosts := _allocated_hosts(asked, notes)) and oversubscribe is None:
        oversubscribe = True  # A scheduler's counts are often those of its default: one task.
    if "default_slots" in used and not (asked.hostfile or asked.default_hostfile):
        notes.append(f"note: {used['default_slots']} has no effect without a hostfile")
    map_by = asked.map_by
    if asked.cpus_per_rank is not None:
        map_by = f"{map_by or ''}:PE={asked.cpus_per_rank}"
    if asked.hwthreads:
        map_by = f"{map_by or ''}:HWTCPUS"
    policy = parse_policy(
        map_by,
        asked.rank_by,
        asked.bind_to,
        per_host=asked.per_host,
        oversubscribe=oversubscribe,
    )
    return RankPlacement(hosts=hosts, policy=replace(policy, wraps=asked.as_hydra), notes=notes)


def with_logins(hosts: Sequence[HostEntry], known: Sequence[HostEntry]) -> tuple[HostEntry, ...]:
    """A host that is `known` keeps the user, the port and the limit that it has there."""
    by_name = {each.name.rpartition("@")[2].lower(): each for each in merged(known)}
    return tuple(
        replace(host, name=same.name, port=host.port or same.port, max_slots=same.max_slots)
        if (same := by_name.get(host.name.lower()))
        else host
        for host in hosts
    )


def _with_settings(
    asked: PlacementOptions, parameters: Mapping[str, str], notes: list[str] | None
) -> tuple[PlacementOptions, dict[str, Setting]]:
    used: dict[str, Setting] = {}
    for settings in settings_by_priority(parameters):
        above, found = asked, dict[str, Setting]()
        # Where both launchers' settings say the same, Open MPI's rules apply.
        for setting in sorted(settings, key=lambda each: (each.is_hydras, each.source)):
            if _is_outranked(setting, above):
                continue
            try:
                value = setting.value
            except UsageError as error:
                if notes is None:
                    raise
                notes.append(f"note: {error.message}, and goes on without it")
                continue
            if value is None:
                continue
            first = found.setdefault(setting.option, setting)
            if first.value != value:
                hint = "Remove one of them, or choose with a flag."
                raise UsageError(f"{first} and {setting} disagree", hint)
            asked = replace(asked, **{setting.option: value})
        used |= found
    source = used.get("default_hosts") or used.get("default_hostfile")
    as_hydra = any(each and each.is_hydras for each in (source, used.get("per_host")))
    return replace(asked, as_hydra=asked.as_hydra or as_hydra), used


def _is_outranked(setting: Setting, asked: PlacementOptions) -> bool:
    map_by = (asked.map_by or "").lower()
    if setting.option in ("default_hosts", "default_hostfile"):
        return any((asked.hosts, asked.hostfile, asked.default_hosts, asked.default_hostfile))
    if setting.option == "per_host" and map_by.startswith("ppr"):
        return True
    if setting.option == "map_by" and asked.per_host and setting.text.lower().startswith("ppr"):
        return True
    if setting.option == "cpus_per_rank" and "pe=" in map_by:
        return True
    return getattr(asked, setting.option, None) is not None


def _named_hosts(
    asked: PlacementOptions, used: Mapping[str, Setting], notes: list[str]
) -> tuple[HostEntry, ...]:
    """As under Open MPI, a list of hosts outranks a hostfile, and brings its own counts."""
    in_file: tuple[HostEntry, ...] = ()
    if (path := asked.hostfile or asked.default_hostfile) and path != "none":
        with _blaming(used.get("default_hostfile")):
            in_file = file_entries(path)
    names = asked.hosts or None
    if names is None and not asked.hostfile:
        names = asked.default_hosts
    with _blaming(used.get("default_hosts")):
        listed = () if names is None else list_entries(names)
    if not listed:
        return _with_default_slots(in_file, asked.default_slots)
    if asked.hostfile:
        notes.append(f"note: -H chooses the hosts and their counts, in place of those in {path}")
    return with_logins(listed, in_file)


def _with_default_slots(
    hosts: tuple[HostEntry, ...], slots: int | str | None
) -> tuple[HostEntry, ...]:
    """A host that is named more than once has a count already."""
    uncounted = {host.name for host in merged(hosts) if not (host.slots or host.slot_per)}
    count, level = (None, slots) if isinstance(slots, str) else (slots, None)
    return tuple(
        replace(host, slots=count, slot_per=level) if host.name in uncounted else host
        for host in hosts
    )


def _allocated_hosts(asked: PlacementOptions, notes: list[str]) -> tuple[HostEntry, ...]:
    """A Ray cluster that runs already was given its hosts when it was started."""
    chosen = asked.schedulers or "^"
    for variable, (scheduler, read) in SCHEDULERS.items():
        is_wanted = (scheduler in chosen.removeprefix("^").split(",")) != chosen.startswith("^")
        if (text := os.environ.get(variable)) and is_wanted and not _has_cluster(asked.address):
            notes.append(f"note: the hosts are those of the batch allocation in {variable}")
            with _blaming(variable):
                return read(text)
    return ()


def _has_cluster(address: str | None) -> bool:
    is_connected = "ray" in sys.modules and sys.modules["ray"].is_initialized()
    return bool(address or os.environ.get("RAY_ADDRESS") or is_connected or ssh_state.load())


@contextlib.contextmanager
def _blaming(source: Setting | str | None) -> Iterator[None]:
    """The user may not know that the variable is set."""
    try:
        yield
    except UsageError as error:
        if source is None:
            raise
        name = source if isinstance(source, str) else source.source
        raise type(error)(f"{error.message} (from {name})", error.hint) from None
