"""Ways to read a source, and to cache its metadata, that several formats share."""

from __future__ import annotations

import contextlib
import io
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any, Generic, Protocol, TypeVar

from raydlio.errors import RaydlioError
from raydlio.storage.base import ALIGNMENT, Chunk, Source
from raydlio.units import MIB

HEAD_BYTES = ALIGNMENT  # `Source.skimmed` keeps this much of each end.
TAIL_BYTES = 512

_ENTRY_BYTES = 1024  # Python's own share of an entry.


def skim(chunks: Iterator[Chunk]) -> tuple[bytes, bytes, int]:
    """Go through a whole file, and keep its first bytes, its last bytes and its size."""
    # Files of one chunk come in very large numbers, and adding copies faster than `bytes` does.
    first = next(chunks, b"")
    head, tail, size = b"" + first[:HEAD_BYTES], b"" + first[-TAIL_BYTES:], len(first)
    for chunk in chunks:
        if size < HEAD_BYTES:
            head += chunk[: HEAD_BYTES - size]
        tail = (tail + chunk[-TAIL_BYTES:])[-TAIL_BYTES:]
        size += len(chunk)
    return head, tail, size


def peek(source: Source) -> bytes:
    """The file's first bytes, as `skim` keeps them."""
    size = source.size
    return bytes(source.read(0, min(size, HEAD_BYTES))) if size else b""


def read_span(
    source: Source, start: int, stop: int, done_at: Callable[[int], int]
) -> Iterator[int]:
    """Read these bytes, and yield by how much `done_at(offset)` grows with each request."""
    done = 0
    if start == stop and (now := done_at(stop)):
        yield now
    for length in source.drained(start, stop):
        start += length
        if (now := done_at(start)) > done:
            yield now - done
            done = now


def read_evenly(source: Source, start: int, count: int, sample_bytes: int) -> Iterator[int]:
    """Read samples of one size that lie back to back."""
    stop = start + count * sample_bytes
    return read_span(
        source, start, stop, lambda at: (at - start) // sample_bytes if sample_bytes else count
    )


class ChunkStream(io.RawIOBase):
    """Chunks as a file that is read from front to back."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = filter(None, chunks)
        self._rest = memoryview(b"")

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")
        got = 0
        while got < len(into):
            if not self._rest:
                self._rest = memoryview(next(self._chunks, b""))
                if not self._rest:
                    break
            piece, self._rest = self._rest[: len(into) - got], self._rest[len(into) - got :]
            into[got : got + len(piece)] = piece
            got += len(piece)
        return got


class SourceFile(io.RawIOBase):
    """A source as a seekable file. While it is in use, nothing else may read on the lane."""

    def __init__(self, source: Source, head: bytes = b"", ahead_bytes: int = HEAD_BYTES) -> None:
        """`head` is what has been read already. A request has at least `ahead_bytes`."""
        self.failure: RaydlioError | None = None
        self._source = source
        self._size = source.size
        self._ahead_bytes = ahead_bytes
        self.head = memoryview(head)
        self._window, self._window_at = self.head, 0
        self._at = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        offset += (0, self._at, self._size)[whence]
        if offset < 0:
            raise OSError("an offset lies before the start of the file")
        self._at = offset
        return offset

    def read(self, size: int = -1) -> bytes:
        # A damaged file can ask for more than memory holds.
        rest = max(0, self._size - self._at)
        buffer = bytearray(rest if size < 0 else min(size, rest))
        self.readinto(buffer)
        return bytes(buffer)

    def readinto(self, buffer: Any) -> int:
        into = memoryview(buffer).cast("B")[: max(0, self._size - self._at)]
        got = 0
        while got < len(into):
            piece = self._available(len(into) - got)[: len(into) - got]
            into[got : got + len(piece)] = piece
            got += len(piece)
            self._at += len(piece)
        return got

    def views(self, start: int, stop: int) -> Iterator[memoryview]:
        """These bytes without a copy. Each view is valid until the next."""
        self._at, stop = start, min(stop, self._size)
        while self._at < stop:
            view = self._available(stop - self._at)[: stop - self._at]
            self._at += len(view)
            yield view

    def _available(self, wanted: int) -> memoryview:
        at = self._at
        if at < len(self.head):
            return self.head[at:]
        if not 0 <= at - self._window_at < len(self._window):
            length = max(min(wanted, self._source.lane.request_bytes), self._ahead_bytes)
            try:
                self._window = self._source.read(at, min(length, self._size - at))
            except RaydlioError as error:
                self.failure = error
                raise
            self._window_at = at
        return self._window[at - self._window_at :]


@contextlib.contextmanager
def parsing(source: Source, kind: str, file: SourceFile | None = None) -> Iterator[None]:
    """Report whatever a format's library raises as damage to this file."""
    try:
        yield
    except RaydlioError:
        raise
    except Exception as error:
        if file is not None and file.failure:  # The library wrapped a failure of the storage.
            raise file.failure from None
        raise source.damaged(f"cannot be read as {kind}: {error or repr(error)}") from None


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


T = TypeVar("T", bound=_Sized)


class Cache(Generic[T]):
    """Of files' metadata, such as footers: shared by a rank's threads, and bounded.

    It drops the least recently used entries, but never the newest.
    """

    def __init__(self, budget_bytes: int = 64 * MIB) -> None:
        self._room_bytes = budget_bytes
        self._entries: OrderedDict[Hashable, T] = OrderedDict()
        self._loading: set[Hashable] = set()
        self._changed = threading.Condition()

    def discard(self, key: Hashable) -> None:
        with self._changed:
            if key in self._entries:
                self._room_bytes += self._entries.pop(key).nbytes + _ENTRY_BYTES

    def get(self, key: Hashable, load: Callable[[], T]) -> T:
        """Of the threads that miss the same key, one loads it and the others wait."""
        with self._changed:
            while key in self._loading:
                self._changed.wait()
            if key in self._entries:
                self._entries.move_to_end(key)
                return self._entries[key]
            self._loading.add(key)
        try:
            value = load()
            with self._changed:
                self._entries[key] = value
                self._room_bytes -= value.nbytes + _ENTRY_BYTES
                while self._room_bytes < 0 and len(self._entries) > 1:
                    self._room_bytes += self._entries.popitem(last=False)[1].nbytes + _ENTRY_BYTES
            return value
        finally:
            with self._changed:
                self._loading.remove(key)
                self._changed.notify_all()
