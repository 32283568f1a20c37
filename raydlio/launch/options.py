"""Where and how ranks are started: the keyword arguments that every job takes."""

from __future__ import annotations

import os
import threading
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from typing import TypedDict

from raydlio.config.hosts import HostSlots, parse_hosts, read_hostfile
from raydlio.config.masking import has_userinfo
from raydlio.config.ranges import positive_seconds, whole_number
from raydlio.errors import UsageError
from raydlio.launch.selector import Selector, parse_selector
from raydlio.metrics.progress import Observer
from raydlio.units import counted

_LONGEST_TEXT = 1000
_MOST_OF_HOSTS = 100_000  # Hosts, or ranks on one. A plan lists each host.
BINDINGS = ("none", "core", "numa")


class LaunchOptions(TypedDict, total=False):
    """The fields of `Launch`, as the keyword arguments of every verb that starts ranks."""

    address: str | None
    hosts: str | Sequence[str] | None
    hostfile: str | os.PathLike[str] | None
    num_client_hosts: int | None
    accelerators_per_host: int | None
    node_selector: Selector | None
    retries: int
    env: Sequence[str] | Mapping[str, str]
    env_file: str | os.PathLike[str] | None
    interface: str | None
    bind_to: str
    stall_timeout: float
    startup_timeout: float
    skip_space_check: bool
    progress: bool | Observer
    cancel: threading.Event
    label: str | None
    meta: Sequence[str] | Mapping[str, str]


@dataclass(frozen=True, kw_only=True)
class Launch:
    address: str | None = None
    """A running Ray cluster. By default RAY_ADDRESS, unless Ray is connected already."""
    hosts: str | Sequence[str] | None = None
    """`a,b` or `a:5,b:4`: Ray nodes by name, address or label."""
    hostfile: str | os.PathLike[str] | None = None
    num_client_hosts: int | None = None
    """Use this many hosts: the first of `hosts`, or of the cluster, which may have to grow."""
    accelerators_per_host: int | None = None
    """Fill each host with this many ranks, and use as many hosts as that takes."""
    node_selector: Selector | None = None
    """`key=value,key!=value`: the labels of the Ray nodes that may run ranks."""
    retries: int = 0
    """How often to repeat a whole timed run that has lost a rank or a node."""
    env: Sequence[str] | Mapping[str, str] = field(default=(), repr=False)
    """More variables for the ranks: `NAME`, `NAME=VALUE` or a mapping."""
    env_file: str | os.PathLike[str] | None = None
    interface: str | None = None
    """The network interface, or the subnet, for the barrier."""
    bind_to: str = "none"
    stall_timeout: float = 60.0
    """Seconds without progress after which a rank counts as stalled."""
    startup_timeout: float = 120.0
    """Seconds to wait for the cluster, for its hosts, and for each next rank to start."""
    skip_space_check: bool = False
    """Write even where the storage reports too little free space."""
    progress: bool | Observer = True
    """True shows progress on standard error."""
    cancel: threading.Event = field(default_factory=threading.Event)
    """Setting it, from any thread, interrupts the job."""
    label: str | None = None
    """A name for the system under test. It goes into the result and its folder's name."""
    meta: Sequence[str] | Mapping[str, str] = ()
    """A description of that system: `KEY=VALUE` words, or a mapping."""

    def __post_init__(self) -> None:
        for name in ("stall_timeout", "startup_timeout", "retries"):
            if getattr(self, name) is None:  # As a script passes on a flag that it was not given.
                object.__setattr__(self, name, getattr(Launch, name))
        for name in ("stall_timeout", "startup_timeout"):
            positive_seconds(getattr(self, name), f"--{name.replace('_', '-')}")
        for name in ("num_client_hosts", "accelerators_per_host"):
            if (value := getattr(self, name)) is not None:
                whole_number(value, f"--{name.replace('_', '-')}", most=_MOST_OF_HOSTS)
        whole_number(self.retries, "--retries", 0)
        parse_selector(self.node_selector)
        for text in (self.label or "", *chain.from_iterable(self.meta_pairs.items())):
            if not isinstance(text, str) or len(text) > _LONGEST_TEXT or has_userinfo(text):
                raise UsageError(
                    "--label or --meta is too long, or has a URL with a password in it",
                    f"Give text of up to {_LONGEST_TEXT:,} characters. It is shown on every page.",
                )
        if self.bind_to not in BINDINGS:
            raise UsageError(f"--bind-to is {self.bind_to!r}", f"Use {', '.join(BINDINGS)}.")
        if self.hosts and self.hostfile:
            raise UsageError("both --hosts and --hostfile are given", "Use one of them.")

    @cached_property
    def named_hosts(self) -> tuple[HostSlots, ...]:
        """Empty if the user named none."""
        if self.hostfile:
            hosts = read_hostfile(self.hostfile)
        else:
            hosts = parse_hosts(self.hosts) if self.hosts else ()
        wanted = self.num_client_hosts
        if wanted and 0 < len(hosts) < wanted and not any(host.is_label for host in hosts):
            raise UsageError(
                f"--num-client-hosts is {wanted}, but only {counted(len(hosts), 'host')} named",
                "Name more hosts, or leave --num-client-hosts out.",
            )
        each = self.accelerators_per_host
        return tuple(replace(host, slots=host.slots or each) for host in hosts[:wanted])

    @property
    def meta_pairs(self) -> dict[str, str]:
        if isinstance(self.meta, Mapping):
            return {str(key): str(value) for key, value in self.meta.items()}
        words = [self.meta] if isinstance(self.meta, str) else self.meta
        if not all("=" in word and word.partition("=")[0].strip() for word in words):
            raise UsageError(
                "a --meta is not KEY=VALUE", 'Write, for example, --meta "drives=24 NVMe".'
            )
        return {word.partition("=")[0].strip(): word.partition("=")[2].strip() for word in words}

    def folder_name(self, job: str) -> str:
        return f"{self.label[:28]}_{job}" if self.label else job

    @property
    def has_labels(self) -> bool:
        return any(host.is_label for host in self.named_hosts)

    @property
    def names_each_host(self) -> bool:
        """Whether the hosts are known without asking the cluster."""
        return bool(self.named_hosts) and not self.has_labels

    def hosts_wanted(self, ranks: int) -> int | None:
        """How many unnamed hosts these ranks need. None leaves it to the cluster's size."""
        each, count = self.accelerators_per_host, self.num_client_hosts
        if each and count and ranks > each * count:
            raise UsageError(
                f"{counted(ranks, 'rank')} do not fit on {counted(count, 'host')} of {each:,} each",
                "Raise --num-client-hosts or --accelerators-per-host, or leave one of them out.",
            )
        if each and ranks > each * _MOST_OF_HOSTS:
            raise UsageError(
                f"{counted(ranks, 'rank')} need over {_MOST_OF_HOSTS:,} hosts of {each:,} each",
                "Raise --accelerators-per-host, or ask for fewer ranks.",
            )
        return -(-ranks // each) if each else count and min(count, ranks)

    def ranks(self, asked: int | None, flag: str, default: int | None = None) -> int:
        """The number asked for, or else the sum of the hosts' counts, or else the default."""
        slots = [host.slots for host in self.named_hosts] or [self.accelerators_per_host]
        if self.num_client_hosts and len(set(slots)) == 1:  # A label may stand for many of them.
            slots = slots[:1] * self.num_client_hosts
        elif not self.named_hosts:
            slots = []
        if asked is None:
            asked = sum(filter(None, slots)) if slots and None not in slots else default
        if asked is None:
            raise UsageError(f"{flag} is missing", f"Add {flag} N, or give each host a count.")
        return whole_number(asked, flag)
