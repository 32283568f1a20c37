"""Which interfaces an MPI library will use on a host, and whether the other hosts reach them.

That is checked before any rank starts: a library that meets a dead interface retries in silence, at
full CPU.
"""

from __future__ import annotations

import asyncio
import contextlib
import ipaddress
import os
import re
import secrets
import select
import socket
import threading
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path

import psutil

from raydlio.errors import ClusterError, UsageError
from raydlio.metrics.health import named
from raydlio.mpi.pmi.library import MPICH, OPEN_MPI, MpiLibrary

_CONNECT_S = 2.5  # Long enough for one lost packet.
_TOKEN_WAIT_S = 20.0  # The kernel accepts at once, but a busy host may send the token late.
_TOKEN_BYTES = 16
_INCLUDE, _EXCLUDE = "OMPI_MCA_btl_tcp_if_include", "OMPI_MCA_btl_tcp_if_exclude"
_MPICH_CHOICES = (
    "FI_TCP_IFACE",
    "FI_SOCKETS_IFACE",
    "UCX_NET_DEVICES",
    "MPIR_CVAR_NEMESIS_TCP_NETWORK_IFACE",
)

MAX_PEERS = 64
"""Each host tries to reach this many of the hosts that follow it."""

_HINT = (
    "Choose an interface that joins all hosts with --interface NAME, or open the firewall between "
    "them: MPI listens on any port."
)


@dataclass(frozen=True)
class Interface:
    name: str
    address: ipaddress.IPv4Interface

    def __str__(self) -> str:
        return f"{self.name} ({self.address.ip})"


@dataclass(frozen=True)
class InterfaceChoice:
    interfaces: Sequence[Interface]
    """Empty if the library is set to use something other than TCP over IPv4."""
    setting: str | None = None
    """The flag or parameter that chose them. None if the library would try all."""


@dataclass(frozen=True)
class Target:
    interface: Interface
    port: int
    token: bytes


def chosen_interfaces(
    flag: str | None, library: MpiLibrary | None, variables: Mapping[str, str]
) -> InterfaceChoice:
    if flag:
        return _named("--interface", flag)
    family = library.family if library and not library.is_guess else None
    if library and library.family == OPEN_MPI:
        variables = {**_parameter_files(library), **variables}
    if family != MPICH:
        if not _uses_tcp(variables):
            return InterfaceChoice(())
        if names := variables.get(_INCLUDE):
            return _named("btl_tcp_if_include", names)
        if names := variables.get(_EXCLUDE):
            left = [each for each in _interfaces() if not _matches(each, names)]
            return InterfaceChoice(left, f"btl_tcp_if_exclude {names}")
    if family != OPEN_MPI:
        for name in _MPICH_CHOICES:
            if (names := variables.get(name, "all")) != "all":
                return InterfaceChoice(()) if re.search("[:^]", names) else _named(name, names)
        if variables.get("FI_PROVIDER", "tcp").partition(";")[0] not in ("tcp", "sockets"):
            return InterfaceChoice(())
    return InterfaceChoice([each for each in _interfaces() if not each.address.is_loopback])


def on_interfaces(variables: Mapping[str, str], names: Sequence[str]) -> dict[str, str]:
    """Adds what keeps any MPI library's TCP traffic on these interfaces, if there are any."""
    if not names:
        return dict(variables)
    chosen = {_INCLUDE: ",".join(names)} | dict.fromkeys(_MPICH_CHOICES, names[0])
    if any(Path("/sys/class/infiniband").glob("*")):
        del chosen["UCX_NET_DEVICES"]  # It would also turn RDMA off.
    return {name: value for name, value in variables.items() if name != _EXCLUDE} | chosen


def network_identity() -> str:
    """The same for Ray nodes that share one network stack."""
    return f"{machine_identity()} {os.stat('/proc/self/ns/net').st_ino}"


def machine_identity() -> str:
    return Path("/proc/sys/kernel/random/boot_id").read_text().strip()


class TokenServer:
    """Listens on each interface, and sends a token. A connection alone proves nothing, since
    many hosts have the same one on a bridge such as docker0."""

    def __init__(self, interfaces: Sequence[Interface]) -> None:
        self._token = secrets.token_bytes(_TOKEN_BYTES)
        self._servers = [
            socket.create_server((str(each.address.ip), 0), backlog=256) for each in interfaces
        ]
        self.targets = [
            Target(each, server.getsockname()[1], self._token)
            for each, server in zip(interfaces, self._servers, strict=True)
        ]
        self._closing, self._close = socket.socketpair()
        threading.Thread(target=self._serve, daemon=True).start()

    def close(self) -> None:
        self._close.close()

    def _serve(self) -> None:
        watched = [self._closing, *self._servers]
        while self._closing not in (ready := select.select(watched, [], [])[0]):
            for server in ready:
                with contextlib.suppress(OSError), server.accept()[0] as client:
                    client.sendall(self._token)
        for each in watched:
            each.close()


def try_targets(targets: Sequence[Target]) -> list[str | None]:
    """For each target, why it cannot be reached, or None if it can."""

    async def attempt(target: Target) -> str | None:
        try:
            opening = asyncio.open_connection(str(target.interface.address.ip), target.port)
            reader, writer = await asyncio.wait_for(opening, _CONNECT_S)
            with contextlib.closing(writer):
                token = await asyncio.wait_for(reader.read(_TOKEN_BYTES), _TOKEN_WAIT_S)
        except OSError as error:
            return os.strerror(error.errno).lower() if error.errno else "no answer"
        return None if token == target.token else "another machine answers"

    async def attempt_all() -> list[str | None]:
        return await asyncio.gather(*map(attempt, targets))

    return asyncio.run(attempt_all())


def _interfaces() -> list[Interface]:
    up = {name for name, stats in psutil.net_if_stats().items() if "up" in stats.flags.split(",")}
    return [
        Interface(name, ipaddress.IPv4Interface(f"{entry.address}/{entry.netmask or 32}"))
        for name, entries in psutil.net_if_addrs().items()
        for entry in entries
        if entry.family == socket.AF_INET and name.partition(":")[0] in up
    ]


def _named(setting: str, names: str) -> InterfaceChoice:
    present = _interfaces()
    if chosen := [each for each in present if _matches(each, names)]:
        return InterfaceChoice(chosen, f"{setting} {names}")
    entries = (entry for name in names.split(",") for entry in psutil.net_if_addrs().get(name, ()))
    if ":" in names or any(e.family == socket.AF_INET6 and "%" not in e.address for e in entries):
        return InterfaceChoice(())
    raise UsageError(
        f"{setting} is {names}, but this host has no such interface that is up",
        f"It has: {', '.join(map(str, present))}.",
    )


def _matches(interface: Interface, names: str) -> bool:
    for name in names.replace(" ", "").split(","):
        with contextlib.suppress(ValueError):
            if interface.address.ip in ipaddress.ip_network(name, strict=False):
                return True
        if name == interface.name:
            return True
    return False


def _uses_tcp(variables: Mapping[str, str]) -> bool:
    def allows(framework: str, component: str) -> bool:
        names = variables.get(f"OMPI_MCA_{framework}") or "^"
        return (component in names.removeprefix("^").split(",")) != names.startswith("^")

    return allows("pml", "ob1") and allows("btl", "tcp")


def _parameter_files(library: MpiLibrary) -> dict[str, str]:
    """Open MPI's files of parameters, as the variables that would mean the same."""
    prefix = Path(library.path).parents[1]
    etc = Path("/etc/openmpi") if library.path.startswith(("/usr/lib", "/lib")) else prefix / "etc"
    values: dict[str, str] = {}
    for path in (etc / "openmpi-mca-params.conf", Path.home() / ".openmpi/mca-params.conf"):
        with contextlib.suppress(OSError):
            pairs = re.findall(r"(?m)^\s*(\w+)\s*=\s*(\S+)", path.read_text(errors="replace"))
            values |= {f"OMPI_MCA_{name}": value.strip("\"'") for name, value in pairs}
    return values


@dataclass(frozen=True)
class ConnectionAttempt:
    source: str
    host: str
    interface: Interface
    failure: str | None

    def __str__(self) -> str:
        return f"{self.source} cannot reach {self.host} on {self.interface}: {self.failure}"


def peers_of(index: int, hosts: int) -> list[int]:
    return [(index + step) % hosts for step in range(1, min(hosts, MAX_PEERS + 1))]


def usable_interfaces(
    choices: Mapping[str, InterfaceChoice],
    attempts: Sequence[ConnectionAttempt],
    note: Callable[[str], None],
) -> dict[str, list[str]]:
    """The working interfaces of each host whose library would also try dead ones.

    Raises if the user's own choice is dead, or if a host has no interface that all others reach.
    """
    failed = [attempt for attempt in attempts if attempt.failure]
    reached = {(each.source, each.host) for each in attempts if not each.failure}
    dead = {(each.host, each.interface.name) for each in failed}
    working = {
        host: [each.name for each in choice.interfaces if (host, each.name) not in dead]
        for host, choice in choices.items()
    }

    def may_avoid(attempt: ConnectionAttempt) -> bool:
        # Excluding any interface lets loopback in, and Open MPI 4 then hangs on it.
        return not choices[attempt.host].setting or attempt.interface.address.is_loopback

    def is_fatal(attempt: ConnectionAttempt) -> bool:
        if may_avoid(attempt):
            return not working[attempt.host]
        # Of several chosen networks, a pair of hosts uses those that both are on.
        own = choices[attempt.source].interfaces
        is_shared = any(attempt.interface.address.ip in each.address.network for each in own)
        return is_shared or (attempt.source, attempt.host) not in reached

    if fatal := list(filter(is_fatal, failed)):
        setting = choices[fatal[0].host].setting
        lines = [*map(str, fatal[:8]), *([f"and {len(fatal) - 8:,} more"] if fatal[8:] else [])]
        where = f"on the interfaces of {setting}" if setting else "on any one interface"
        raise ClusterError(
            f"the hosts do not reach each other {where}:\n" + "\n".join(lines), _HINT
        )
    avoided = [each for each in failed if may_avoid(each)]
    if not avoided:
        return {}
    kept = {
        host: list(dict.fromkeys(names))
        for host, names in working.items()
        if names and (not choices[host].setting or any(each.host == host for each in avoided))
    }
    shown = named(sorted({name for names in kept.values() for name in names}))
    note(f"note: MPI's TCP traffic is kept to {shown}, since {avoided[0]}. --interface chooses.")
    return kept
