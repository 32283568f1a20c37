"""Finding or starting the Ray cluster. raydlio stops what it started, and nothing else."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator

import psutil

from raydlio.errors import ClusterError, UsageError
from raydlio.launch.connection import connection
from raydlio.launch.local_node import LocalNode
from raydlio.launch.node import LOOPBACK, NodeSpec
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Observer, Progress


class _Shared:
    """A process has one Ray connection, so jobs side by side share it and the last one ends it."""

    lock = threading.Lock()
    users = 0
    owned = contextlib.ExitStack()


@contextlib.contextmanager
def cluster(launch: Launch, observer: Observer) -> Iterator[None]:
    with _Shared.lock:
        if not ("ray" in sys.modules and sys.modules["ray"].is_initialized()):
            _Shared.owned.enter_context(_found_or_started(launch, observer))
        _Shared.users += 1
    try:
        yield
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users:
                _Shared.owned.close()


def is_this_machine(name: str) -> bool:
    hostname = socket.gethostname().lower()
    return name.lower() in ("localhost", "127.0.0.1", "::1", hostname, hostname.partition(".")[0])


def _found_or_started(
    launch: Launch, observer: Observer
) -> contextlib.AbstractContextManager[None]:
    address = launch.address or os.environ.get("RAY_ADDRESS")
    if address and address != "local":
        observer.progress(Progress("connecting to Ray"))
        return connection(_answering(address, launch.startup_timeout))
    if not all(is_this_machine(host.name) for host in launch.named_hosts):
        raise UsageError(
            "--hosts names other machines, but there is no Ray cluster",
            "Give the cluster's address with --address.",
        )
    observer.progress(Progress("starting Ray"))
    return _embedded(launch)


@contextlib.contextmanager
def _embedded(launch: Launch) -> Iterator[None]:
    """One node that listens on loopback only, and admits only those who know a fresh token."""
    token = secrets.token_hex(32)
    node = LocalNode(NodeSpec(token=token))
    try:
        import ray  # noqa: F401  (Slow, so it overlaps the node's start.)

        with connection(node.address(launch.startup_timeout), token):
            yield
    finally:
        node.stop()


def _answering(address: str, timeout_s: float) -> str:
    """Ray itself would retry a dead address for minutes, in silence."""
    if address == "auto":
        return address
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal() or "/" in host or int(port) > 65535:
        raise UsageError(
            f"{address} is not the address of a Ray head",
            "Use HOST:PORT (6379 by default), ray://HOST:10001 or `auto`. "
            "An http:// address is for `ray job submit`.",
        )
    hosts = [host]
    if host in ("localhost", LOOPBACK):  # Ray also takes these for this machine's outer address.
        hosts = [LOOPBACK, *_listening_addresses(int(port))]
    for candidate in hosts:
        try:
            socket.create_connection((candidate.strip("[]"), int(port)), min(timeout_s, 10)).close()
        except OSError as error:
            cause = error.strerror or str(error)
        else:
            return address.replace(host, candidate, 1)
    raise ClusterError(
        f"no Ray cluster answers at {address}: {cause}",
        "Check --address and RAY_ADDRESS, or leave both out to run on this machine.",
    )


def _listening_addresses(port: int) -> list[str]:
    sockets = (each for each in psutil.net_connections("tcp") if each.status == "LISTEN")
    addresses = (each.laddr.ip for each in sockets if each.laddr and each.laddr.port == port)
    return [ip.removeprefix("::ffff:") for ip in addresses if ip not in ("0.0.0.0", "::")]
