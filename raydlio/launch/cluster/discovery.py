"""Finding or starting the Ray cluster. raydlio stops what it started, and nothing else."""

from __future__ import annotations

import contextlib
import os
import secrets
import socket
import sys
import threading
from collections.abc import Iterator, Sequence
from typing import TYPE_CHECKING

import psutil

from raydlio.errors import ClusterError, UsageError
from raydlio.launch.cluster import monitor
from raydlio.launch.cluster.connection import connection
from raydlio.launch.cluster.local_node import LocalNode
from raydlio.launch.cluster.node_spec import LOOPBACK, NodeSpec
from raydlio.launch.options import Launch
from raydlio.launch.ssh import state as ssh_state
from raydlio.launch.ssh.state import Kept, node_name
from raydlio.launch.waits import telling, waiting_for
from raydlio.metrics.health import named
from raydlio.metrics.progress import Observer, Progress

if TYPE_CHECKING:
    from raydlio.launch.ssh.cluster import SshCluster


class _Shared:
    """A process has one Ray connection, so jobs side by side share it and the last one ends it."""

    lock = threading.Lock()
    users = 0
    address: str | None = None
    owned = contextlib.ExitStack()
    stays_connected = False


def stay_connected() -> None:
    """For a process that ends with its job: leaving a running cluster in good order takes Ray a
    quarter of a second, and exiting does the same. A cluster that raydlio started still stops."""
    _Shared.stays_connected = True


@contextlib.contextmanager
def cluster(launch: Launch, observer: Observer) -> Iterator[None]:
    with _Shared.lock, contextlib.ExitStack() as stack:
        is_first = not _Shared.users
        with waiting_for(observer, "Ray to close its last connection"):
            monitor.await_disconnection(launch.startup_timeout)
        if "ray" in sys.modules and sys.modules["ray"].is_initialized():
            _require_same_cluster(launch.ray_address)
        else:
            _find_or_start(launch, observer, stack)
            _Shared.address = launch.ray_address
        if not monitor.is_watching() and not is_ray_client():  # `auto`, or the script's own.
            stack.enter_context(monitor.watching(_gcs_address()))
        _Shared.owned.push(stack.pop_all())
        _Shared.users += 1
    try:
        with telling(observer, monitor.silence) if is_first else contextlib.nullcontext():
            yield
    finally:
        with _Shared.lock:
            _Shared.users -= 1
            if not _Shared.users:
                _Shared.address = None
                with waiting_for(observer, "Ray to stop"):
                    _Shared.owned.close()


def is_ray_client() -> bool:
    """Whether this process reaches Ray through a ray:// address, and so is on no node."""
    return bool(sys.modules["ray"].util.client.ray.is_connected())


def _gcs_address() -> str:
    return str(sys.modules["ray"].get_runtime_context().gcs_address)


def _require_same_cluster(address: str | None) -> None:
    if address in (None, "", "auto", _Shared.address):
        return
    assert address
    connected = _Shared.address or _gcs_address()
    if is_ray_client():  # Ray does not tell which address a script gave it.
        is_same = address.startswith("ray://") and not _Shared.address
    elif address == "local":
        is_same = is_this_machine(_gcs_address().rpartition(":")[0])
    else:
        is_same = _endpoint(address) == _endpoint(_gcs_address())
    if not is_same:
        raise UsageError(
            f"this process is connected to the Ray cluster at {connected}, not to {address}",
            "Ray allows one connection a process. Wait for the other jobs and call "
            "ray.shutdown(), or use another process.",
        )


def _endpoint(address: str) -> tuple[str, str]:
    host, _, port = address.rpartition(":")
    with contextlib.suppress(OSError, UnicodeError):
        host = str(socket.getaddrinfo(host.strip("[]"), None)[0][4][0])
    return "localhost" if is_this_machine(host) else host, port


def is_this_machine(name: str) -> bool:
    hostname = socket.gethostname().lower()
    if name.lower() in ("localhost", "127.0.0.1", "::1", hostname, hostname.partition(".")[0]):
        return True
    is_address = ":" in name or name.replace(".", "").isdecimal()
    entries = psutil.net_if_addrs().values() if is_address else ()
    return any(name == entry.address for each in entries for entry in each)


def start_over_ssh(launch: Launch, observer: Observer) -> SshCluster:
    from raydlio.launch.ssh.cluster import SshCluster

    here = next((host.name for host in launch.named_hosts if is_this_machine(host.name)), None)
    return SshCluster(launch, here, observer)


def _find_or_start(launch: Launch, observer: Observer, stack: contextlib.ExitStack) -> None:
    address = launch.ray_address or os.environ.get("RAY_ADDRESS")
    names = [host.name for host in launch.named_hosts]
    only_here = all(map(is_this_machine, names))
    token = None
    if not address and not (names and only_here) and (kept := _kept_for(names, observer)):
        address, token = kept.address, kept.token
    if address and address != "local":
        observer.progress(Progress("connecting to Ray"))
        with waiting_for(observer, f"the Ray cluster at {address}"):
            stack.enter_context(_joined(address, launch, token))
    elif only_here:
        observer.progress(Progress("starting Ray"))
        with waiting_for(observer, "Ray to start on this machine"):
            stack.enter_context(_embedded(launch))
    else:
        stack.enter_context(_over_ssh(launch, observer))


def _joined(
    address: str, launch: Launch, token: str | None = None
) -> contextlib.AbstractContextManager[None]:
    found = _answering(address, launch.startup_timeout)
    _Shared.users += _Shared.stays_connected and not found.startswith("ray://")
    host, _, port = found.rpartition(":")
    # Ray would swap loopback for this machine's outer address, where such a head does not listen.
    loopback_only = host == LOOPBACK and LOOPBACK in _listening_addresses(int(port))
    return connection(
        lambda: found, timeout_s=launch.startup_timeout, loopback_only=loopback_only, token=token
    )


def _kept_for(names: Sequence[str], observer: Observer) -> Kept | None:
    """The kept cluster, if it has these hosts. No names stand for all of its hosts."""
    if not (kept := ssh_state.load()):
        return None
    known = {_identity(host.name): host for host in kept.hosts}
    wanted = [known.get(_identity(name)) for name in names] or list(kept.hosts)
    hosts = [host for host in wanted if host]
    if len(hosts) < len(wanted):
        observer.note("note: the cluster kept by `raydlio cluster up` lacks some of these hosts")
        return None
    lost = [host.name for host in hosts if not host.up]
    if lost or not kept.is_running():
        state = f"has lost {named(lost)}" if kept.is_running() else "is no longer running"
        raise ClusterError(
            f"the cluster kept by `raydlio cluster up` {state}",
            "Remove it with `raydlio cluster down`, then try again.",
        )
    observer.note(f"using the cluster kept on {named([host.name for host in kept.hosts])}")
    return kept


def _identity(name: str) -> str:
    return "localhost" if is_this_machine(name) else node_name(name).lower()


@contextlib.contextmanager
def _over_ssh(launch: Launch, observer: Observer) -> Iterator[None]:
    started = start_over_ssh(launch, observer)
    try:
        with connection(
            started.address,
            timeout_s=launch.startup_timeout,
            token=started.token,
            supervisor=started.controller,
        ):
            yield
    finally:
        started.stop()


@contextlib.contextmanager
def _embedded(launch: Launch) -> Iterator[None]:
    """One node that listens on loopback only, and admits only those who know a fresh token."""
    token = secrets.token_hex(32)
    node = LocalNode(NodeSpec(token=token))
    try:
        with connection(
            lambda: node.address(launch.startup_timeout),
            timeout_s=launch.startup_timeout,
            loopback_only=True,
            token=token,
            supervisor=node.supervisor,
        ):
            yield
    finally:
        node.stop()


def _answering(address: str, timeout_s: float) -> str:
    """Ray itself would retry a dead address for minutes, in silence."""
    if address == "auto":
        return address
    host, _, port = address.removeprefix("ray://").rpartition(":")
    if not host or not port.isdecimal() or "/" in host or int(port) > 65535 or port == "8265":
        raise UsageError(
            f"{address} is not the address of a Ray head",
            "From anywhere, use its dashboard: http://HEAD:8265. On one of its nodes, use `auto` "
            "or HOST:6379.",
        )
    hosts = [host]
    if host in ("localhost", LOOPBACK):  # Ray also takes these for this machine's outer address.
        hosts = [LOOPBACK, *_listening_addresses(int(port))]
    for candidate in hosts:
        try:
            place = candidate.strip("[]"), int(port)
            with socket.create_connection(place, min(timeout_s, 10)) as server:
                is_web_server = _speaks_http(server)
        except OSError as error:
            cause = error.strerror or str(error)
        else:
            if is_web_server:
                raise UsageError(
                    f"{address} is a web server, and no Ray head",
                    f"If it is Ray's dashboard, use --address http://{host}:{port}.",
                )
            return address.replace(host, candidate, 1)
    raise ClusterError(
        f"no Ray cluster answers at {address}: {cause}",
        "Check --address and RAY_ADDRESS, or leave both out to run on this machine.",
    )


def _speaks_http(server: socket.socket) -> bool:
    """Ray's own ports answer in HTTP/2, or hang up."""
    with contextlib.suppress(OSError):
        server.settimeout(2)
        server.sendall(monitor.GREETING)
        return server.recv(7).startswith((b"HTTP/1", b"<"))
    return False


def _listening_addresses(port: int) -> list[str]:
    sockets = (each for each in psutil.net_connections("tcp") if each.status == "LISTEN")
    addresses = (each.laddr.ip for each in sockets if each.laddr and each.laddr.port == port)
    return [ip.removeprefix("::ffff:") for ip in addresses if ip not in ("0.0.0.0", "::")]
