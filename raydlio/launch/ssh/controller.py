"""The process that holds a cluster started over ssh: its head, and a connection to each host.

It reads a `ClusterSpec`, answers with the address or an error, and removes the cluster when its
input closes, unless it was told to keep it. It is not the driver, so that the hosts go on hearing
from it while the driver is busy or suspended, and so that it can outlive `raydlio cluster up`.
"""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import socket
import time
from collections.abc import Awaitable, Iterable
from dataclasses import asdict, dataclass, field, replace
from typing import TypeVar

from raydlio.errors import RaydlioError
from raydlio.launch.cluster.node_spec import NodeSpec
from raydlio.launch.ssh import messages as messages
from raydlio.launch.ssh import state as ssh_state
from raydlio.launch.ssh.addresses import Machine, choose_addresses
from raydlio.launch.ssh.agent import Agent
from raydlio.launch.ssh.link import SshLink
from raydlio.launch.ssh.state import Kept, KeptHost, node_name
from raydlio.metrics.health import HostCheck
from raydlio.rank.limits import raise_open_files

Value = TypeVar("Value")

HEAD_NAME = "raydlio-head"
_LOGINS_AT_ONCE = 64
_MAX_CAUSES = 8


@dataclass(frozen=True, kw_only=True)
class ClusterSpec:
    token: str = field(repr=False)
    hosts: list[str]
    ports: dict[str, int]
    here: str | None
    """The one of them, if any, that is this machine: it needs no ssh."""
    interface: str | None
    timeout_s: float


class Controller:
    def __init__(self, spec: ClusterSpec) -> None:
        self._spec = spec
        self._head = Agent()
        self._links = {h: SshLink(h, spec.ports.get(h)) for h in spec.hosts if h != spec.here}
        self._met: dict[str, Machine] = {}

    async def start(self) -> Kept:
        spec, logins = self._spec, asyncio.Semaphore(_LOGINS_AT_ONCE)

        async def meet(link: SshLink) -> Machine:
            async with logins:
                await link.log_in(spec.timeout_s)
            told = await link.ask({"describe": spec.interface})
            machine = Machine(name=link.host, ask=link.ask, preferred=[link.server_address], **told)
            self._met[link.host] = machine
            return machine

        machines = {each.name: each for each in await _all(map(meet, self._links.values()))}
        head = await self._meet_head()
        hosts = [machines.get(host, head) for host in spec.hosts]
        ips = await choose_addresses(head, hosts)

        async def start_node(machine: Machine, node: NodeSpec) -> str:
            request = {"start": asdict(node), "timeout_s": spec.timeout_s, "where": machine.name}
            return str((await machine.ask(request))["address"])

        node = NodeSpec(token=spec.token, ip=ips[head], name=spec.here)
        # A node without CPUs gets no ranks.
        address = await start_node(
            head, node if spec.here else replace(node, name=HEAD_NAME, cpus=0)
        )
        await _all(
            start_node(
                each, replace(node, ip=ips[each], name=node_name(name), head_address=address)
            )
            for name, each in machines.items()
        )
        return Kept(
            address=address,
            token=spec.token,
            hosts=tuple(KeptHost(n, ips[each]) for n, each in zip(spec.hosts, hosts, strict=True)),
            pid=os.getpid(),
            birth=ssh_state.birth(os.getpid()),
        )

    async def examine(self) -> list[HostCheck]:
        """After a start that failed: what each host that still answers says of itself."""
        if self._spec.here:
            with contextlib.suppress(RaydlioError):
                self._met[self._spec.here] = await self._meet_head()
        machines = [self._met[host] for host in self._spec.hosts if host in self._met]
        return [each for each in await asyncio.gather(*map(_examine, machines)) if each]

    async def keep(self, kept: Kept) -> None:
        """Until the head dies, with the state file saying which hosts are lost."""
        while not self._head.has_died():
            lost = {host for host, link in self._links.items() if link.has_died()}
            hosts = tuple(replace(host, up=host.name not in lost) for host in kept.hosts)
            if hosts != kept.hosts:
                kept = replace(kept, hosts=hosts)
                await asyncio.to_thread(ssh_state.save, kept)
            # In a thread, since a home that hangs must not stop the beats.
            if not await asyncio.to_thread(ssh_state.is_recorded, kept):
                return  # Nobody could find this cluster again, or end it.
            await asyncio.sleep(messages.BEAT_S)

    async def stop(self) -> None:
        await asyncio.gather(self._head.stop(), *(link.stop() for link in self._links.values()))

    async def _meet_head(self) -> Machine:
        try:
            told = await self._head.ask({"describe": self._spec.interface})
        except RaydlioError:
            if self._spec.here:
                raise
            # It runs no ranks, so it need not be on the barrier's network.
            told = await self._head.ask({"describe": None})
        return Machine(
            name=self._spec.here or f"this machine ({socket.gethostname()})",
            ask=self._head.ask,
            preferred=[link.client_address for link in self._links.values()],
            **told,
        )


async def _examine(machine: Machine) -> HostCheck | None:
    request = {"host": machine.name, "address": next(iter(machine.candidates()), "")}
    # The answer to a request that the failure cut short may come first, and has other keys.
    with contextlib.suppress(RaydlioError, TimeoutError, KeyError):
        # A busy host needs many seconds for the imports. A silent one is hung up on by then.
        async with asyncio.timeout(messages.LEASE_S):
            health = HostCheck(**(await machine.ask({"examine": request}))["health"])
            before = time.time()
            theirs = (await machine.ask({"clock": True}))["time"]
            return health.with_clock(theirs - time.time(), theirs - before)
    return None


async def _all(work: Iterable[Awaitable[Value]]) -> list[Value]:
    """One error names every host that failed, so that the user mends them in one go."""
    outcomes = await asyncio.gather(*work, return_exceptions=True)
    if errors := [each for each in outcomes if isinstance(each, RaydlioError)]:
        lines = [error.message for error in errors[:_MAX_CAUSES]]
        lines += [f"and {len(errors) - len(lines):,} more hosts"] * (len(errors) > len(lines))
        hints = dict.fromkeys(error.hint for error in errors[:_MAX_CAUSES])
        raise type(errors[0])("\n".join(lines), "\n".join(hints))
    values = []
    for outcome in outcomes:
        if isinstance(outcome, BaseException):
            raise outcome
        values.append(outcome)
    return values


async def _serve(controller: Controller, orders: asyncio.StreamReader) -> None:
    starting = asyncio.create_task(controller.start())
    order = asyncio.create_task(messages.receive(orders))
    try:
        await asyncio.wait([starting, order], return_when=asyncio.FIRST_COMPLETED)
        if not starting.done():
            return
        kept = starting.result()
        messages.send({"address": kept.address})
        if await order:
            ssh_state.claim(kept)
            messages.send({"kept": True})
            await controller.keep(kept)
    except RaydlioError as error:
        hosts = [asdict(host) for host in await controller.examine()]
        messages.send(messages.failure(error) | {"hosts": hosts})
    finally:
        starting.cancel()


async def main() -> None:
    raise_open_files()  # Each host takes several.
    orders = await messages.standard_input()
    if spec := await messages.receive(orders):
        controller = Controller(ClusterSpec(**spec))
        serving = asyncio.create_task(_serve(controller, orders))
        for ending in (signal.SIGTERM, signal.SIGHUP, signal.SIGINT):
            asyncio.get_running_loop().add_signal_handler(ending, serving.cancel)
        try:
            with contextlib.suppress(asyncio.CancelledError):
                await serving
        finally:
            await controller.stop()
    os._exit(0)  # A thread may still be waiting for the head's address.


if __name__ == "__main__":
    asyncio.run(main())
