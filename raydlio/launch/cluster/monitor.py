"""Watches Ray itself: its GCS, the raylets in use, and the supervisor of raydlio's own cluster.

When one of these dies or is stopped, Ray's calls block, and a minute later Ray aborts the process.
So a thread probes their ports, and every call that may block waits in `ask_ray`, which gives up as
soon as the probes do. A process has one Ray connection, and so one monitor.
"""

from __future__ import annotations

import atexit
import contextlib
import socket
import threading
import time
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass
from typing import TypeVar

from raydlio.errors import ClusterError
from raydlio.launch.cluster.supervisor import Supervisor
from raydlio.launch.waits import driver_wait

Value = TypeVar("Value")

_ROUND_S = 2.0
_ROUNDS = 6  # Of silence, which are counted, not timed: the driver itself may have been paused.
_PROBES_A_ROUND = 64  # Raylets take turns beyond this, but a silent one is probed each round.
CALL_TIMEOUT_S = 120.0
_WAIT_S = 0.3  # Longer than the ranks' polls, each of which would otherwise wake the caller twice.
_PATIENT_WAITS = 10
_TEARDOWN_S = 5.0
# Any gRPC server answers these opening bytes of HTTP/2, or hangs up on them if it wants TLS.
GREETING = b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + bytes.fromhex("000000040000000000")
HINT = (
    "Look for an out-of-memory kill in that host's kernel log (`dmesg`), and for whatever else "
    "ends or stops processes there."
)


@dataclass
class Service:
    name: str
    host: str
    port: int
    silent_rounds: int = 0
    fault: str = ""
    silent_since: float = 0.0

    def probe(self) -> str:
        """Returns what is wrong this time. `fault` is set once that has lasted."""
        problem = ""
        if not self.silent_rounds:
            self.silent_since = time.monotonic()
        try:
            with socket.create_connection((self.host, self.port), _ROUND_S) as connection:
                connection.sendall(GREETING)
                connection.recv(1)
        except ConnectionRefusedError:
            self.silent_rounds += _ROUNDS // 2
            problem = "is no longer running"
        except ConnectionError:
            self.silent_rounds = 0
        except OSError:
            self.silent_rounds += 1
            problem = f"has not answered for {_ROUNDS * _ROUND_S:g} s: it is stopped, or cut off"
        else:
            self.silent_rounds = 0
        self.fault = f"{self.name} {problem}" if self.silent_rounds >= _ROUNDS else ""
        return problem


class _Monitor:
    def __init__(self, address: str, supervisor: Supervisor | None) -> None:
        host, _, port = address.removeprefix("ray://").rpartition(":")
        what = "client server" if address.startswith("ray://") else "GCS (gcs_server)"
        self.head = Service(f"Ray's {what} at {address}", host.strip("[]"), int(port or 0))
        self.raylets: list[Service] = []
        self.supervisor = supervisor
        self.over = threading.Event()
        self.fault = ""

    def run(self) -> None:
        turn = 0
        with ThreadPoolExecutor(_PROBES_A_ROUND, "Ray monitor") as pool:
            while not self.over.wait(0 if self.is_suspicious() else _ROUND_S):
                began, raylets = time.monotonic(), self.raylets
                turn = turn + _PROBES_A_ROUND if turn + _PROBES_A_ROUND < len(raylets) else 0
                due = [
                    raylet
                    for place, raylet in enumerate(raylets)
                    if raylet.silent_rounds or 0 <= place - turn < _PROBES_A_ROUND
                ]
                with contextlib.suppress(RuntimeError):  # The interpreter is ending.
                    list(pool.map(Service.probe, [self.head, *due]))
                if self.is_suspicious():
                    self.over.wait(began + _ROUND_S - time.monotonic())

    def is_suspicious(self) -> bool:
        return any(each.silent_rounds for each in (self.head, *self.raylets))

    def head_fault(self) -> str:
        self.fault = self.fault or (self.supervisor and self.supervisor.fault()) or self.head.fault
        return self.fault


_current: _Monitor | None = None
_shutdowns: list[Future[object]] = []


@contextlib.contextmanager
def watching(address: str, supervisor: Supervisor | None = None) -> Iterator[None]:
    """An `address` of `auto` names nothing to probe: watch again once Ray has resolved it."""
    global _current
    outer = _current
    _current = monitor = _Monitor(address if ":" in address else ":0", supervisor)
    if monitor.head.port:
        threading.Thread(target=monitor.run, name="Ray monitor", daemon=True).start()
    try:
        yield
    finally:
        monitor.over.set()
        _current = outer


def is_watching() -> bool:
    return bool(_current and _current.head.port)


@contextlib.contextmanager
def watching_raylets(raylets: Iterable[Service]) -> Iterator[None]:
    monitor, mine = _current, list(raylets)
    if monitor:
        monitor.raylets = [*monitor.raylets, *mine]
    try:
        yield
    finally:
        if monitor:
            gone = set(map(id, mine))
            monitor.raylets = [each for each in monitor.raylets if id(each) not in gone]


def head_fault() -> str:
    return _current.head_fault() if _current else ""


def silence() -> str:
    """Names a part of Ray that has not answered for a while, before that counts as a fault."""
    monitor = _current
    services = (monitor.head, *monitor.raylets) if monitor else ()
    waits = (driver_wait(each.silent_since, each.name) for each in services if each.silent_rounds)
    return next(filter(None, waits), "")


def ask_ray(call: Callable[[], Value], timeout_s: float = CALL_TIMEOUT_S) -> Value:
    """Raises `ClusterError` if Ray's head is found dead or stopped, and leaves the call behind."""
    if fault := head_fault():
        raise ClusterError(fault, HINT)
    future = _in_background(call)
    for waits in range(max(1, round(timeout_s / _WAIT_S))):
        if wait([future], _WAIT_S).done and not (future.exception() and head_fault()):
            return future.result()
        # A call that goes on blocking while a raylet is silent is waiting for that raylet.
        if fault := head_fault() or (_raylet_fault() if waits > _PATIENT_WAITS else ""):
            raise ClusterError(fault, HINT)
    raise ClusterError(f"Ray has not answered a request in {timeout_s:g} s", "See `ray status`.")


def tell_ray(call: Callable[[], object]) -> None:
    """For teardown: what Ray does not do in a few seconds, it does when this driver ends."""
    with contextlib.suppress(Exception):
        ask_ray(call, _TEARDOWN_S)


def while_connected(items: Iterable[Value]) -> Iterator[Value]:
    """For a series of calls that `ask_ray` may leave behind. One that came after the connection
    had closed would make Ray start a cluster."""
    import ray

    for item in items:
        if not ray.is_initialized():
            raise ClusterError("the connection to Ray was closed during the job")
        yield item


def disconnect() -> None:
    """Also after a fault, since Ray aborts a process that stays connected to a dead GCS."""
    import ray

    if _current and _current.supervisor and (head_fault() or _raylet_fault()):
        _current.supervisor.stop(_TEARDOWN_S)  # Ray gives up sooner on a dead cluster.
    _shutdowns[:] = [_in_background(ray.shutdown)]
    if wait(_shutdowns, _TEARDOWN_S).not_done:
        atexit.unregister(ray.shutdown)


def await_disconnection(timeout_s: float) -> None:
    """A job must not use a connection that is closing: Ray would then start a cluster unasked."""
    if wait(_shutdowns, timeout_s).not_done:
        raise ClusterError(
            "this process is still leaving an earlier Ray cluster, which does not answer",
            "Run the job from a new process.",
        )


def is_stuck() -> bool:
    """Whether Ray's own shutdown is still waiting for a cluster that does not answer."""
    return not all(each.done() for each in _shutdowns)


def _raylet_fault() -> str:
    return next((each.fault for each in (_current.raylets if _current else ()) if each.fault), "")


def _in_background(call: Callable[[], Value]) -> Future[Value]:
    future: Future[Value] = Future()

    def run() -> None:
        try:
            future.set_result(call())
        except BaseException as error:
            future.set_exception(error)

    threading.Thread(target=run, name="Ray call", daemon=True).start()
    return future
