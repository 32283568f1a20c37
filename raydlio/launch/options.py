"""Where and how ranks are started: the settings that every job has."""

from __future__ import annotations

import threading
from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import cached_property
from itertools import chain
from typing import Annotated, Any, Literal

from raydlio.config.hosts import HostSlots, parse_hosts, read_hostfile
from raydlio.config.locations import PathLike
from raydlio.config.masking import has_userinfo
from raydlio.config.settings import Settings, option, read_value
from raydlio.config.value_types import Duration, HowMany, NoneOrMore, Range, WithUnit
from raydlio.errors import TooFewSlotsError, UsageError
from raydlio.launch.selector import Selector, parse_selector
from raydlio.metrics.progress import Observer
from raydlio.units import counted

_LONGEST_TEXT = 1000
_MOST_OF_HOSTS = 100_000  # Hosts, or ranks on one. A plan lists each host.

HostCount = Annotated[int, Range(ge=1, le=_MOST_OF_HOSTS)]
Binding = Literal["none", "core", "numa"]


def is_dashboard(address: str | None) -> bool:
    return (address or "").strip().lower().startswith(("http://", "https://"))


class Launch(Settings, group="cluster"):
    address: str | None = option(
        "a running Ray cluster: its dashboard, as http://HEAD:8265, or on one of its nodes `auto` "
        "(default: RAY_ADDRESS, or else start one)",
        default=None,
        shared=True,
    )
    detach: bool = option(
        "with a dashboard's address, leave the job to run; `raydlio fetch` brings its results",
        default=False,
        rare=True,
        shared=True,
    )
    wheels: PathLike | None = option(
        "a folder of wheels here, for Ray nodes that lack a library and reach no package index",
        default=None,
        rare=True,
        shared=True,
        metavar="DIR",
    )
    share_hosts: bool = option(
        "use hosts on which another driver's run is going on, and let later ones do so",
        default=False,
        rare=True,
        shared=True,
    )
    hosts: str | Sequence[str] | None = option(
        "the hosts, by name, address or label: a,b or, with their ranks, a:5,b:4",
        default=None,
        flags="--* -s",
        nargs="+",
        action="extend",
        metavar="H",
    )
    hostfile: PathLike | None = option(
        "a host a line, with Open MPI's slots=N", default=None, rare=True, metavar="FILE"
    )
    num_client_hosts: HostCount | None = option(
        "use this many hosts, or ask the autoscaler for them",
        default=None,
        flags="--* -nc",
        metavar="H",
    )
    accelerators_per_host: HostCount | None = option(
        "fill each host with this many ranks", default=None, rare=True, metavar="K"
    )
    node_selector: Selector | None = option(
        "use only Ray nodes with this label; KEY!=VALUE for those without",
        default=None,
        rare=True,
        action="append",
        metavar="KEY=VALUE",
    )
    retries: NoneOrMore = option("repeat a run that loses a rank or a node", default=0, rare=True)
    env: Sequence[str] | Mapping[str, str] = option(
        "send the ranks a variable",
        default=(),
        flags="-x",
        shared=True,
        action="append",
        metavar="NAME[=VALUE]",
    )
    env_file: PathLike | None = option(
        "send the ranks these variables (default: .env)", default=None, rare=True, metavar="FILE"
    )
    interface: str | None = option(
        "the network interface or subnet for the barrier", default=None, rare=True, metavar="NAME"
    )
    bind_to: Binding = option("pin each rank", default="none", rare=True)
    stall_timeout: WithUnit[Duration] = option(
        "how long to wait for a rank's progress", default=60.0, rare=True
    )
    startup_timeout: WithUnit[Duration] = option(
        "how long to wait for the cluster, its hosts, and each next rank", default=120.0, rare=True
    )
    queue_timeout: WithUnit[Duration] = option(
        "how long to wait for hosts that another driver's run holds", default=86_400.0, rare=True
    )
    label: str | None = option(
        "a name for the system under test, kept in the result",
        default=None,
        shared=True,
        metavar="TEXT",
    )
    meta: Sequence[str] | Mapping[str, str] = option(
        "a fact about that system, also kept",
        default=(),
        shared=True,
        action="append",
        metavar="KEY=VALUE",
    )
    skip_space_check: bool = option(
        "write even where the storage reports too little free space", default=False, rare=True
    )
    progress: bool | Observer = option(
        "False for silence, or an `Observer` that receives the progress",
        default=True,
        flags="",
        shared=True,
    )
    cancel: threading.Event = option(
        "an event that interrupts the job when any thread sets it",
        default_factory=threading.Event,
        flags="",
        shared=True,
    )

    def check(self) -> None:
        super().check()
        parse_selector(self.node_selector)
        for text in (self.label or "", *chain.from_iterable(self.meta_pairs.items())):
            if not isinstance(text, str) or len(text) > _LONGEST_TEXT or has_userinfo(text):
                raise UsageError(
                    "--label or --meta is too long, or has a URL with a password in it",
                    f"Give text of up to {_LONGEST_TEXT:,} characters. It is shown on every page.",
                )
        if self.hosts and self.hostfile:
            raise UsageError("both --hosts and --hostfile are given", "Use one of them.")

    def for_command(self) -> dict[str, Any]:
        """Variables are only named."""
        words = [self.env] if isinstance(self.env, str) else self.env
        return super().for_command() | {"env": [word.partition("=")[0] for word in words]}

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

    @property
    def ray_address(self) -> str | None:
        """What a driver connects to. In the job that a dashboard's address led to, Ray says it."""
        return None if is_dashboard(self.address) else self.address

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
            raise TooFewSlotsError(
                f"{counted(ranks, 'rank')} do not fit on {counted(count, 'host')} of {each:,} each",
                "Raise --num-client-hosts or --accelerators-per-host, or leave one of them out.",
                each,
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
        return int(read_value(HowMany, asked, flag))


def overridden(general: Mapping[str, Any], own: Mapping[str, Any]) -> dict[str, Any]:
    """Keywords with a job's own on top. Its hosts replace the others, however either is given."""
    places = dict.fromkeys(("hosts", "hostfile"))
    return {**general, **(places if places.keys() & own.keys() else {}), **own}
