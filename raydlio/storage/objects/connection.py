"""One HTTP/1.1 connection on an event loop, which receives into a buffer that all of them share.

Client libraries keep about a megabyte for each busy connection, and cross between threads for each
piece. With a thousand connections that takes gigabytes, and five times the CPU time.
"""

from __future__ import annotations

import asyncio
import socket
import ssl
from collections.abc import AsyncIterator, Callable
from typing import TypeVar

from raydlio.units import KIB, MIB

T = TypeVar("T")

_MOST_HEAD_BYTES = 64 * KIB
_TURN_BYTES = 4 * MIB  # Then the other connections get theirs.
_NOT_YET = (BlockingIOError, ssl.SSLWantReadError, ssl.SSLWantWriteError)


class Connection:
    def __init__(self, link: socket.socket, scratch: memoryview) -> None:
        self._link, self._scratch = link, scratch
        self._early = b""
        """Received together with a line, and not used yet."""

    @classmethod
    async def open(
        cls, host: str, port: int, tls: ssl.SSLContext | None, scratch: memoryview
    ) -> Connection:
        loop, failure = asyncio.get_running_loop(), OSError(f"{host} has no address")
        for family, kind, _, _, address in await loop.getaddrinfo(
            host, port, type=socket.SOCK_STREAM
        ):
            connection = cls(link := socket.socket(family, kind), scratch)
            try:
                link.setblocking(False)
                link.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
                await loop.sock_connect(link, address)
                if tls:
                    connection._link = secure = tls.wrap_socket(
                        link, server_hostname=host, do_handshake_on_connect=False
                    )
                    await connection._when_ready(secure.do_handshake)
            except BaseException as error:
                connection.close()
                if not isinstance(error, OSError):
                    raise
                failure = error
            else:
                return connection
        raise failure

    def close(self) -> None:
        self._link.close()

    def is_usable(self) -> bool:
        """Of an idle connection, which the server may have closed."""
        try:
            self._link.recv(1)
        except OSError as error:
            return isinstance(error, _NOT_YET) and not self._early
        return False

    async def ask(self, request: bytes) -> tuple[int, dict[str, str]]:
        """The answer's status, and its headers by their names in lower case."""
        while request:
            sent = await self._when_ready(self._link.send, request, writes=True)
            request = request[sent:]
        first, *lines = (await self._until(b"\r\n\r\n")).decode("latin-1").split("\r\n")
        fields = (line.partition(":") for line in lines)
        headers = {name.lower(): value.strip() for name, _, value in fields}
        version, _, status = first.partition(" ")
        if version != "HTTP/1.1":
            headers["connection"] = "close"
        return int(status[:3]), headers

    def body(self, headers: dict[str, str]) -> AsyncIterator[memoryview]:
        """A piece is valid only until the task next waits."""
        if "chunked" in headers.get("transfer-encoding", "").lower():
            return self._chunked()
        length = headers.get("content-length")
        return self._pieces(None if length is None else int(length))

    async def _chunked(self) -> AsyncIterator[memoryview]:
        while length := int((await self._until(b"\r\n")).partition(b";")[0], 16):
            async for piece in self._pieces(length):
                yield piece
            await self._until(b"\r\n")
        while await self._until(b"\r\n"):  # Trailers.
            pass

    async def _pieces(self, length: int | None) -> AsyncIterator[memoryview]:
        """With no length, up to the connection's end."""
        early = self._early[:length]
        self._early, done, turn_ends = self._early[len(early) :], len(early), _TURN_BYTES
        if early:
            yield memoryview(early)
        while length is None or done < length:
            room = self._scratch[: None if length is None else length - done]
            if not (got := await self._when_ready(self._fill, room)):
                if length is None:
                    return
                raise ConnectionError(f"it ended after {done:,} of {length:,} bytes")
            yield room[:got]
            if (done := done + got) > turn_ends:
                turn_ends += _TURN_BYTES
                await asyncio.sleep(0)

    def _fill(self, room: memoryview) -> int:
        got = more = self._link.recv_into(room)
        if isinstance(self._link, ssl.SSLSocket):  # It gives one record of 16 KiB at a time.
            try:
                while more and got < len(room):
                    got += (more := self._link.recv_into(room[got:]))
            except _NOT_YET:
                pass
        return got

    async def _until(self, end: bytes) -> bytes:
        while end not in self._early:
            if len(self._early) > _MOST_HEAD_BYTES:
                raise ValueError("the answer is not HTTP")
            if not (more := await self._when_ready(self._link.recv, 4 * KIB)):
                raise ConnectionError("the server closed the connection")
            self._early += more
        text, _, self._early = self._early.partition(end)
        return text

    async def _when_ready(
        self, call: Callable[..., T], *arguments: object, writes: bool = False
    ) -> T:
        while True:
            try:
                return call(*arguments)
            except _NOT_YET as error:
                needs_room = writes if isinstance(error, BlockingIOError) else False
                needs_room = needs_room or isinstance(error, ssl.SSLWantWriteError)
            loop, ready, fd = asyncio.get_running_loop(), asyncio.Event(), self._link.fileno()
            (loop.add_writer if needs_room else loop.add_reader)(fd, ready.set)
            try:
                await ready.wait()
            finally:
                (loop.remove_writer if needs_room else loop.remove_reader)(fd)
