"""What a host's supervisor offers an MPI library: PMI-1, PMIx or both, on its one event loop."""

from __future__ import annotations

import contextlib
import glob
import math
import os
import queue
import select
import signal
import socket
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Mapping
from functools import partial

from raydlio.mpi.host.messages import Channel, Event, Fault, Fence, HostJob, Joined, Lookup
from raydlio.mpi.host.variables import open_mpi_defaults
from raydlio.mpi.pmi import pmi
from raydlio.mpi.pmi.singletons import SingletonWatch
from raydlio.units import KIB

_START_S = 45.0


class MpiServices:
    """For a job without MPI, each method does nothing."""

    def __init__(
        self,
        job: HostJob,
        folder: str,
        emit: Callable[[Event], None],
        watch: Callable[[int, Callable[[], object]], None],
        forget: Callable[[int], None],
    ) -> None:
        self._job, self._folder, self._emit_to_supervisor = job, folder, emit
        self._watch, self._forget = watch, forget
        self._ranks = job.world.ranks_by_host()[job.host]
        self._sockets: dict[int, socket.socket] = {}
        self._pmi = pmi.PmiServer(job.world, self._ranks, self._reply, self._emit)
        self._pmix: Channel | None = None
        self._pmix_pid = 0
        self._pmix_variables: dict[int, dict[str, str]] = {}
        self._for_pmix: queue.SimpleQueue[Fence | Lookup] = queue.SimpleQueue()
        is_watched = job.has_mpi and job.world.size > 1
        self._singletons = SingletonWatch(job, folder) if is_watched else None
        self._defaults = open_mpi_defaults(job, folder) if job.libpmix else {}
        if job.libpmix and job.pmi:
            self._defaults["MPIR_CVAR_PMI_VERSION"] = "1"  # MPICH 5 will not choose by itself.
        self._unanswered = 0

    @property
    def is_waiting(self) -> bool:
        """Whether ranks here wait for something that the driver will bring."""
        return self._unanswered > 0

    @property
    def at_barrier(self) -> list[int]:
        return sorted(self._pmi.at_barrier)

    def start(self) -> None:
        if not self._job.libpmix:
            return
        ours, theirs = socket.socketpair()
        self._pmix_pid = os.fork()
        if not self._pmix_pid:
            self._run_pmix_server(theirs)
        theirs.close()
        channel = Channel(ours)
        ours.settimeout(_START_S)
        try:
            answer = channel.receive()
        except (EOFError, TimeoutError):
            answer = "its server crashed or hung"
        ours.settimeout(None)
        if isinstance(answer, str):
            raise OSError(f"{self._job.libpmix}: {answer}")
        self._pmix, self._pmix_variables = channel, answer
        self._watch(ours.fileno(), self._on_pmix)
        threading.Thread(target=self._feed_pmix, args=[channel], daemon=True).start()

    @contextlib.contextmanager
    def connection(
        self, rank: int, given: Mapping[str, str]
    ) -> Iterator[tuple[dict[str, str], list[int]]]:
        """The variables and the open files with which to start this rank."""
        marker = self._singletons.variables(rank) if self._singletons else {}
        if not marker.keys().isdisjoint(given):
            marker = {}  # The user wants to see Open MPI's parameters.
        variables = {**self._defaults, **marker, **given, **self._pmix_variables.get(rank, {})}
        if not self._job.pmi:
            yield variables, []
            return
        self._sockets[rank], theirs = socket.socketpair()
        self._sockets[rank].setblocking(False)
        self._watch(self._sockets[rank].fileno(), partial(self._on_pmi, rank))
        with theirs:
            yield variables | {"PMI_FD": str(theirs.fileno())}, [theirs.fileno()]

    def started(self, rank: int, pid: int) -> None:
        if self._singletons:
            self._singletons.started(rank, pid)

    def poll(self) -> float:
        """Check for a rank that runs outside the job. Returns when to call this again."""
        if not self._singletons:
            return math.inf
        if time.monotonic() >= self._singletons.due_at:
            self._drain_pmix()
            if fault := self._singletons.poll():
                self._singletons = None
                self._emit(fault)
                return math.inf
        return self._singletons.due_at

    def ended(self, rank: int) -> None:
        """Handle a rank's last requests, such as an abort, before its exit is reported."""
        while rank in self._sockets and self._on_pmi(rank):
            pass
        self._drain_pmix()
        if self._singletons and (fault := self._singletons.check_marker(rank)):
            self._emit(fault)

    def deliver(self, message: Fence | Lookup) -> None:
        self._unanswered -= message.data is not None
        if isinstance(message, Fence) and message.protocol == pmi.PROTOCOL:
            self._pmi.release(message)
        else:
            self._for_pmix.put(message)

    def stop(self) -> None:
        if self._pmix:
            self._forget(self._pmix.socket.fileno())
            self._pmix = None
        if self._pmix_pid:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self._pmix_pid, signal.SIGKILL)
            self._pmix_pid = 0

    def remove_segments(self) -> None:
        """MPICH leaves its shared memory behind when a job fails. It names that by the FNV-1a hash
        of the job's name, and the host's number."""
        digest = 0x811C9DC5
        for byte in self._job.world.name.encode():
            digest = (digest ^ byte) * 0x01000193 % 2**32
        for path in glob.glob(f"/dev/shm/mpich_*shm_{digest:x}_{self._job.host}"):
            with contextlib.suppress(OSError):
                os.unlink(path)

    def _emit(self, event: Event) -> None:
        if isinstance(event, Joined) and self._singletons:
            self._singletons.joined(event.rank)
        is_question = isinstance(event, Lookup) and event.data is None
        self._unanswered += is_question or isinstance(event, Fence)
        self._emit_to_supervisor(event)

    def _on_pmi(self, rank: int) -> bool:
        try:
            data = self._sockets[rank].recv(64 * KIB)
        except BlockingIOError:
            return False
        except ConnectionError:
            data = b""
        if data:
            self._pmi.feed(rank, data)
        else:
            self._hang_up(rank)
        return bool(data)

    def _reply(self, rank: int, line: bytes) -> None:
        if rank in self._sockets:
            try:
                self._sockets[rank].sendall(line)
            except OSError:  # It has ended, or it asks without reading the answers.
                self._hang_up(rank)

    def _hang_up(self, rank: int) -> None:
        self._forget(self._sockets[rank].fileno())
        self._sockets.pop(rank).close()

    def _drain_pmix(self) -> None:
        while self._pmix and select.select([self._pmix.socket], [], [], 0)[0]:
            self._on_pmix()

    def _on_pmix(self) -> None:
        if not self._pmix or not select.select([self._pmix.socket], [], [], 0)[0]:
            return
        try:
            self._emit(self._pmix.receive())
        except EOFError:
            self._pmix_pid = 0
            self.stop()
            hint = f"{self._job.libpmix} crashed or was killed. Look in that host's `dmesg`."
            self._emit(Fault(self._ranks[0], 1, "lost its host's PMIx server", hint))

    def _feed_pmix(self, channel: Channel) -> None:
        """On a thread, so that a server that hangs cannot block the supervisor."""
        with contextlib.suppress(ConnectionError):
            while True:
                channel.send(self._for_pmix.get())

    def _run_pmix_server(self, end: socket.socket) -> None:
        try:
            from raydlio.mpi.pmi import pmix

            signal.set_wakeup_fd(-1)
            os.closerange(3, end.fileno())
            os.closerange(end.fileno() + 1, os.sysconf("SC_OPEN_MAX"))
            pmix.serve(self._job, self._folder, Channel(end))
        except Exception:
            traceback.print_exc()
        finally:
            os._exit(0)
