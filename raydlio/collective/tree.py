"""The barrier itself.

A rank sends a neighbour one frame a step, as soon as it has heard from all its other neighbours.
The frame means "everybody on my side of this link has arrived", so a rank that has heard from all
its neighbours may pass. Parents and children differ only during setup: the release spreads from
whichever rank came last, with no detour by the root, and two ranks need a single hop.
"""

from __future__ import annotations

import select
import socket
import threading
from time import monotonic, perf_counter
from typing import NoReturn

from raydlio.collective.handshake import admit, dial
from raydlio.collective.link import (
    ARRIVED,
    ASLEEP,
    SIZE_BYTES,
    BarrierFailure,
    FailureCause,
    Link,
    arrival,
    is_arrival,
)
from raydlio.collective.topology import Listener, Membership, Peer
from raydlio.errors import BarrierError

__all__ = ["Membership", "Peer", "SocketTree"]

# A parent waits this much longer than its children, whose errors say more, so theirs come first.
_PARENT_GRACE_S = 1.0
# Python has no memory fence, so two ends might each miss what the other has just written.
_LOOK_AGAIN_MS = 100
_WHOLE_FRAME = int(socket.MSG_WAITALL)
_NO_SIGPIPE = int(socket.MSG_NOSIGNAL)


class SocketTree:
    """One rank's end of the barrier. All ranks build theirs at about the same time.

    The constructor returns once this rank's own neighbours are connected, and closes `listener`
    whether or not it succeeds. After any failure, every later `barrier()` raises the same error.
    """

    def __init__(
        self, membership: Membership, listener: Listener, *, connect_timeout_s: float
    ) -> None:
        self._me = membership.me
        self._spin_s = self._me.endpoint.spin_s
        self._links: dict[int, Link] = {}  # by file descriptor
        self._unheard: dict[int, Link] = {}
        self._sequence = 0
        self._failure: BarrierFailure | None = None
        self._stepping = threading.Lock()  # held by whoever may read the links
        self._ending = threading.RLock()  # reentrant, since a signal handler may abort
        self._readable: select.epoll | None = None
        self._relay: threading.Thread | None = None
        try:
            self._connect(membership, listener, connect_timeout_s)
            if len(self._links) > 1:
                self._watch_links()
            frames = select.poll()
            for fd in self._links:
                frames.register(fd, select.POLLIN)
            self._any_frame = frames.poll
            self._shared = {fd: link for fd, link in self._links.items() if link.is_shared}
        except BaseException as error:
            listener.close()
            self.close()
            if isinstance(error, OSError):
                raise BarrierError(
                    f"The barrier could not be set up for {self._me}: {error}",
                    "Check that host's open-file limit (ulimit -n) and its free memory.",
                ) from error
            raise

    def barrier(self) -> None:
        """Return once every rank has called this as often. It has no deadline: see `abort`."""
        with self._stepping:
            if self._failure:
                raise self._failure.error()
            self._sequence += 1
            self._unheard = self._links.copy()
            try:
                if self._spin_s:
                    self._step_polling(self._sequence, self._unheard)
                elif self._unheard:
                    self._step_blocking(arrival(self._sequence), self._unheard)
            except BaseException:
                self.abort()  # half a step cannot be resumed, and the others must not wait for it
                raise

    def warm_up(self) -> None:
        """Replay the last step locally, to bring the barrier's code into the CPU's caches.

        After a sleep it has left them, and the barrier would take three times as long.
        """
        with self._stepping:
            if self._failure:
                return
            self._any_frame(0)  # Also lets other threads have the interpreter.
            self._step_polling(self._sequence, self._shared.copy(), sends=False)

    # In both steps the I/O is written out in place: at this scale, calls are much of the cost.

    def _step_blocking(self, frame: bytes, unheard: dict[int, Link]) -> None:
        links, readable, last = self._links, self._readable, None
        try:
            if readable is None:
                (link,) = links.values()
                link.sock.send(frame, _NO_SIGPIPE)
                if (got := link.sock.recv(SIZE_BYTES, _WHOLE_FRAME)) != frame:
                    self._raise(link.explain_frame(got))
                unheard.clear()
                return
            while unheard:
                if last is None and len(unheard) == 1:
                    (last,) = unheard.values()
                    link = last
                    link.sock.send(frame, _NO_SIGPIPE)
                # Links already heard stay in the poll: only a failure makes them readable.
                for fd, _ in readable.poll(-1, len(links)):
                    link = links[fd]
                    got = link.sock.recv(SIZE_BYTES, _WHOLE_FRAME)
                    if got != frame or not unheard.pop(fd, None):
                        self._raise(link.explain_frame(got))
            for link in links.values():
                if link is not last:
                    link.sock.send(frame, _NO_SIGPIPE)
        except OSError as error:
            self._raise(link.explain_end(error))

    def _step_polling(self, step: int, unheard: dict[int, Link], sends: bool = True) -> None:
        links, last, until, asleep = self._links, None, 0.0, False
        try:
            while unheard:
                if last is None and len(unheard) == 1:
                    (last,) = unheard.values()
                    link = last
                    link.own[ARRIVED] = step
                    if link.theirs[ASLEEP] >= step and sends:
                        _send_or_wake(link, step)
                for fd, link in unheard.items():
                    if link.theirs[ARRIVED] >= step:
                        del unheard[fd]
                        break
                else:
                    timeout_ms = _LOOK_AGAIN_MS if asleep else 0
                    until = until or perf_counter() + self._spin_s
                    if not asleep and perf_counter() >= until:
                        asleep = True  # The counters get one more look before this blocks.
                        for link in unheard.values():
                            link.own[ASLEEP] = step
                    for fd, _ in self._any_frame(timeout_ms):
                        link = links[fd]
                        if fd in unheard and link.theirs[ARRIVED] >= step:
                            continue  # It may have passed and left since, which is no failure yet.
                        got = link.sock.recv(SIZE_BYTES, _WHOLE_FRAME)
                        if link.is_shared and is_arrival(got):
                            continue  # It was only to wake this rank, perhaps in an earlier step.
                        if got != arrival(step) or not unheard.pop(fd, None):
                            self._raise(link.explain_frame(got))
            for link in links.values():
                if link is not last:
                    link.own[ARRIVED] = step
                    if link.theirs[ASLEEP] >= step and sends:
                        _send_or_wake(link, step)
        except OSError as error:
            self._raise(link.explain_end(error))

    @property
    def waiting_for(self) -> tuple[int, ...]:
        """The neighbours that a blocked `barrier()` has yet to hear from; otherwise empty.

        Each is late itself or waits in turn, so following them leads to the late ranks.
        """
        if self._failure:
            return ()
        return tuple(sorted(link.peer.rank for link in self._unheard.copy().values()))

    def abort(self) -> None:
        """Make `barrier()` fail here and on every other rank. Safe from any thread."""
        self._fail(
            BarrierFailure(
                FailureCause.ABORTED, self._me.rank, f"The barrier was aborted by {self._me}."
            )
        )

    def close(self) -> None:
        """Leave. Steps that this rank has passed still complete on the others; later ones fail."""
        self._fail(
            BarrierFailure(
                FailureCause.GONE, self._me.rank, f"The barrier lost {self._me}: it left."
            )
        )
        if self._relay:
            self._relay.join()
        with self._stepping, self._ending:
            for link in self._links.values():
                link.close()
            if self._readable:
                self._readable.close()

    def _connect(self, membership: Membership, listener: Listener, timeout_s: float) -> None:
        # Children first. Every parent then accepts from the start, so a child that gets no
        # answer can rightly blame the network.
        me, parent = membership.me, membership.parent
        deadline = monotonic() + timeout_s
        missing = list(membership.children)
        for child, sock in admit(membership, listener, deadline + _PARENT_GRACE_S):
            self._links[sock.fileno()] = Link(me, child, sock, to_child=True)
            missing.remove(child)
        listener.close()
        if missing:
            others = f" (nor from {len(missing) - 1} more)" if missing[1:] else ""
            message = (
                f"The barrier did not form: {me}, listening at {me.endpoint}, had no connection "
                f"from {missing[0]}{others} within {timeout_s:g} s."
            )
            self._raise(BarrierFailure(FailureCause.UNREACHABLE, missing[0].rank, message))
        if parent is None:
            return
        try:
            sock = dial(membership, parent, deadline)
        except ConnectionError as reason:
            message = (
                f"The barrier did not form: {me} cannot reach {parent} at {parent.endpoint} "
                f"within {timeout_s:g} s: {reason}."
            )
            self._raise(BarrierFailure(FailureCause.UNREACHABLE, parent.rank, message))
        # The parent is released first, since most ranks usually lie beyond it.
        self._links = {sock.fileno(): Link(me, parent, sock, to_child=False), **self._links}

    def _watch_links(self) -> None:
        self._readable = select.epoll()
        for fd in self._links:
            self._readable.register(fd, select.EPOLLIN)
        relay = threading.Thread(target=self._relay_failure, name="barrier-relay", daemon=True)
        relay.start()
        self._relay = relay

    def _relay_failure(self) -> None:
        """Pass a failure on while this rank is busy elsewhere, perhaps stuck in a read."""
        ended = select.poll()
        for fd in self._links:
            ended.register(fd, select.POLLRDHUP)  # frames do not wake this thread
        fd, _ = ended.poll()[0]
        # A step under way sees the failure itself, or completes: the peer may have passed the
        # last step and left, and the ranks beyond this one are still owed their release.
        with self._stepping:
            self._fail(self._links[fd].explain_end())

    def _fail(self, failure: BarrierFailure) -> BarrierFailure:
        """End the barrier. The first failure stands: all later ones follow from it."""
        with self._ending:
            if self._failure is None:
                self._failure = failure
                for link in self._links.values():
                    link.end(failure)
            return self._failure

    def _raise(self, failure: BarrierFailure) -> NoReturn:
        raise self._fail(failure).error() from None


def _send_or_wake(link: Link, step: int) -> None:
    try:
        link.sock.send(arrival(step), _NO_SIGPIPE)
    except ConnectionError as error:
        # The peer may have seen the counter, passed and left. If it died, a later look tells.
        if not link.is_shared or link.explain_end(error).cause != FailureCause.GONE:
            raise
