"""Runs a host's ranks, serves them PMI, and lets nothing that they start outlive the job.

Run as `python -m raydlio.mpi.host.supervisor`, with a socket to the host's actor for standard
input. It takes a `HostJob`, answers with the ranks' process ids, and then answers each `Order` with
a `HostReport`. The driver pulls, so a rank that floods waits on its pipe and nothing piles up.
When the socket closes, as it also does when the actor or the driver is killed, the ranks are ended.
"""

from __future__ import annotations

import contextlib
import math
import os
import select
import shutil
import signal
import socket
import sys
import time
import traceback
from collections.abc import Callable, Iterator
from functools import partial

from raydlio.mpi.host.child import Child, InputStream, OutputStream, shell_status
from raydlio.mpi.host.messages import (
    Channel,
    Ended,
    Event,
    Fault,
    HostJob,
    HostReport,
    Joined,
    Logged,
    Order,
)
from raydlio.mpi.host.variables import place_variables
from raydlio.mpi.pmi.services import MpiServices
from raydlio.rank.descendants import adopt_orphans, end_descendants
from raydlio.rank.scratch import new_folder
from raydlio.units import KIB

GRACE_S = 2.0
"""From SIGTERM to SIGKILL."""

_FLUSH_S = 0.5  # For a rank's children to finish their output, as in `command > >(tee log)`.
_AWAITING_S = 0.005  # The length of a round while ranks here wait for other hosts.
_TICK_S = 0.25


class ProgramSupervisor:
    def __init__(self, job: HostJob, channel: Channel, wakeups: int, folder: str) -> None:
        self._job, self._channel = job, channel
        self._poll = select.poll()
        self._handlers: dict[int, Callable[[], object]] = {}
        self._children: dict[int, Child] = {}
        self._running: dict[int, Child] = {}
        self._events: list[Event] = []
        self._input = None
        self._order: Order | None = None
        self._ordered_at = 0.0
        self._is_urgent, self._is_connected = False, True
        self._room_bytes = 64 * KIB
        self._paused: list[OutputStream] = []
        self._leftovers: dict[Child, float] = {}
        self._kill_at = math.inf
        self._is_ending = self._is_over = False
        self._mpi = MpiServices(job, folder, self._emit, self._watch, self._forget)
        self._watch(wakeups, partial(self._on_signals, wakeups))
        self._watch(channel.socket.fileno(), self._on_order)
        self._ranks = job.world.ranks_by_host()[job.host]
        if job.input_rank in self._ranks:
            self._input = InputStream()

    def run(self) -> None:
        try:
            self._mpi.start()
            self._start_ranks()
        except OSError as error:
            hint = "Check the host's limits on processes and open files, and the MPI library."
            self._emit(Fault(self._ranks[0], 1, f"could not be started: {error}", hint))
            self._end()
        self._send({rank: child.pid for rank, child in self._children.items()})
        while self._is_connected or not self._is_over:
            self._clean_up()
            due_at = min(self._answer(), self._mpi.poll(), self._kill_at, *self._leftovers.values())
            if self._is_over and not self._is_connected:
                return
            self._serve(min(max(0.0, due_at - time.monotonic()), _TICK_S))

    def _start_ranks(self) -> None:
        job = self._job
        for local_rank, rank in enumerate(self._ranks):
            command = job.commands[job.world.program_of_rank[rank]]
            place = place_variables(job, rank, local_rank, len(self._ranks))
            child = Child(rank, terminal=job.has_mpi, whole_lines=job.whole_lines)
            stdin = self._input if rank == job.input_rank else None
            with self._mpi.connection(rank, command.variables) as (variables, fds):
                failure = child.start(command, variables | place, job.cpus.get(rank), stdin, fds)
            self._children[rank] = child
            for stream in child.streams:
                self._watch(stream.fd, partial(self._on_output, stream))
            if failure:
                self._emit(Ended(rank, failure))
            else:
                self._running[child.pid] = child
                self._mpi.started(rank, child.pid)
                self._mpi.poll()  # A short program may end before all ranks have started.

    def _serve(self, timeout_s: float) -> None:
        for fd, _ in self._poll.poll(timeout_s * 1000):
            if handler := self._handlers.get(fd):
                handler()

    def _watch(self, fd: int, handler: Callable[[], object], mask: int = select.POLLIN) -> None:
        self._handlers[fd] = handler
        self._poll.register(fd, mask)

    def _forget(self, fd: int) -> None:
        if self._handlers.pop(fd, None):
            self._poll.unregister(fd)

    def _emit(self, event: Event) -> None:
        if isinstance(event, Logged):
            self._children.get(event.rank, self._children[self._ranks[0]]).streams[1].add(
                event.text
            )
            return
        self._events.append(event)
        is_routine = isinstance(event, Joined) or (isinstance(event, Ended) and not event.status)
        self._is_urgent |= not is_routine

    def _on_output(self, stream: OutputStream) -> None:
        if self._room_bytes > 0:
            self._room_bytes -= stream.read()
        if self._room_bytes <= 0 or not stream.is_open:
            self._forget(stream.fd)
            self._paused += [stream] if stream.is_open else []

    def _on_input(self, stream: InputStream) -> None:
        self._forget(stream.fd)
        stream.write()
        if stream.held:
            self._watch(stream.fd, partial(self._on_input, stream), select.POLLOUT)

    def _on_order(self) -> None:
        try:
            order: Order = self._channel.receive()
        except EOFError:
            self._disconnect()
            return
        self._order, self._ordered_at = order, time.monotonic()
        self._room_bytes = order.limit_bytes
        while self._paused:
            stream = self._paused.pop(0)
            self._watch(stream.fd, partial(self._on_output, stream))
        for delivery in order.deliveries:
            self._mpi.deliver(delivery)
        if order.input is not None and self._input and self._input.is_open:
            self._input.add(order.input)
            self._on_input(self._input)
        if order.end:
            self._end()

    def _on_signals(self, wakeups: int) -> None:
        if signal.SIGTERM in os.read(wakeups, 4096):
            self._end()
        for pid, status in _reaped():
            if child := self._running.pop(pid, None):
                self._mpi.ended(child.rank)
                self._emit(Ended(child.rank, status))
                if child.signal(0):
                    self._leftovers[child] = time.monotonic() + (0 if status else _FLUSH_S)

    def _end(self) -> None:
        if not self._is_ending:
            self._is_ending = True
            self._kill_at = min(self._kill_at, time.monotonic() + GRACE_S)
            for child in self._running.values():
                child.signal(signal.SIGTERM)
                child.signal(signal.SIGCONT)

    def _disconnect(self) -> None:
        self._forget(self._channel.socket.fileno())
        self._is_connected, self._order = False, None
        self._end()

    def _clean_up(self) -> None:
        now = time.monotonic()
        for child in [child for child, due_at in self._leftovers.items() if due_at <= now]:
            del self._leftovers[child]
            child.signal(signal.SIGTERM)
        if self._is_over or (self._running and now < self._kill_at):
            return
        # Another host may still ask for the keys of a rank that has ended here, but never after
        # MPI_Finalize, which is a fence.
        self._mpi.stop()
        self._kill_at = min(self._kill_at, now + 2 * _FLUSH_S)
        if now >= self._kill_at or not _has_children():
            end_descendants()
            self._mpi.remove_segments()
            self._is_over, self._kill_at = True, math.inf
            self._leftovers.clear()

    def _answer(self) -> float:
        """Sends the report if it is due. Returns when to look again."""
        if not (order := self._order):
            return math.inf
        wait_s = min(order.wait_s, _AWAITING_S) if self._mpi.is_waiting else order.wait_s
        is_due = self._is_urgent or self._is_over or self._room_bytes <= 0
        if not is_due and time.monotonic() < self._ordered_at + wait_s:
            return self._ordered_at + wait_s
        children = self._children.values()
        if self._is_over:  # Nothing writes any more, so what is left fits in the pipes.
            for stream in (stream for child in children for stream in child.streams):
                while stream.is_open and stream.read():
                    pass
        output = [child.take_output(self._is_over) for child in children]
        report = HostReport(
            output=[entry for entry in output if entry[1] or entry[2]],
            events=self._events,
            at_barrier=self._mpi.at_barrier,
            wants_input=bool(self._input and self._input.wants_more),
            done=self._is_over,
        )
        self._events, self._order, self._is_urgent = [], None, False
        self._send(report)
        return math.inf

    def _send(self, message: object) -> None:
        try:
            self._channel.send(message)
        except ConnectionError:
            self._disconnect()


def _reaped() -> Iterator[tuple[int, int]]:
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            yield ended[0], shell_status(os.waitstatus_to_exitcode(ended[1]))


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _supervise(channel: Channel, folder: str) -> None:
    adopt_orphans()
    wakeups, wake = os.pipe2(os.O_NONBLOCK | os.O_CLOEXEC)
    signal.set_wakeup_fd(wake, warn_on_full_buffer=False)
    # A handler, unlike an ignored or blocked signal of Ray's, is not handed down to the ranks.
    for each in (signal.SIGCHLD, signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT):
        signal.signal(each, lambda *_: None)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    with contextlib.suppress(EOFError, ConnectionError):  # This host got no ranks.
        job = channel.receive()
        channel.send(os.getpid())
        ProgramSupervisor(job, channel, wakeups, folder).run()


def main() -> int:
    channel = Channel(socket.socket(fileno=os.dup(0)))
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    folder = new_folder()
    adopt_orphans()
    try:
        # A Ray worker that ends kills its own children outright, so the supervisor is a grandchild.
        # Whichever of the two is killed, the other cleans up.
        if inner := os.fork():
            channel.socket.close()
            return shell_status(os.waitstatus_to_exitcode(os.waitpid(inner, 0)[1]))
        _supervise(channel, folder)
        return 0
    except Exception:
        traceback.print_exc()
        return 1
    finally:
        end_descendants()
        shutil.rmtree(folder, ignore_errors=True)


if __name__ == "__main__":
    status = main()
    sys.stderr.flush()
    os._exit(status)
