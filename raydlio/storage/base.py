"""What every storage offers. A key is a `/`-separated name under the storage's root."""

from __future__ import annotations

import contextlib
import functools
import mmap
import re
import secrets
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from time import perf_counter
from typing import Literal, NamedTuple, Protocol, Self

from raydlio.errors import DatasetError, NotFoundError, StorageError

# O_DIRECT wants offsets, lengths and addresses on block boundaries, and sometimes on whole pages.
ALIGNMENT = mmap.PAGESIZE
_HUGE_PAGES_FROM_BYTES = 8 << 20  # They spare a large buffer most of its faults and TLB misses.
_SMALL_BYTES = 2 << 20
KEPT_OF_FILE_BYTES = 1 << 20
KEPT_OF_OBJECT_BYTES = 128 << 10
"""The least `Storage.kept_bytes` of a filesystem, and of an object store."""
RESTORE = "Restore the file, and check that no other program changes it."
ONE_WRITER = "Let the other job end, or give each job a folder of its own."

Chunk = bytes | bytearray | memoryview
Span = tuple[int, int] | tuple[int, int, int, int]
"""A start and a stop. With a width and a step, only so many bytes at each step between them."""

# Whether the kernel's per-process byte counter shows what really came from this storage.
Caching = Literal["counted", "memory", "uncached", "unknown"]

_LFS_POINTER = b"version https://git-lfs.github.com/spec/"
_LFS_POINTER_BYTES = 1024
_PARTIAL = re.compile(r"\.raydlio-[0-9a-f]{16}\.partial")


class WriteRaceError(StorageError):
    """Another process is writing this file, or finished it first."""


class ReplacedError(StorageError):
    """The file was replaced or deleted while it was open here."""


def byte_view(chunk: Chunk) -> memoryview:
    view = memoryview(chunk)
    return view.cast("B") if view.nbytes else memoryview(b"")  # An empty array cannot be cast.


def join_key(root: str, key: str) -> str:
    return f"{root.removesuffix('/')}/{key}"


def partial_name() -> str:
    """A fresh name for a probe or an unfinished file, which listings leave out."""
    return f".raydlio-{secrets.token_hex(8)}.partial"


def is_partial(key: str) -> bool:
    return key.endswith(".partial") and bool(_PARTIAL.fullmatch(key.rpartition("/")[2]))


@dataclass(frozen=True, kw_only=True)
class Dropping:
    """How an object store reads large answers whose bytes nobody parses."""

    budget_bytes: int
    """For answers that are held whole. The bytes of all others are dropped as they arrive."""
    ranges_at_once: int = 0
    """If set, a whole object is read as s3dlio does by default: its size is asked first, and a
    large one comes in ranges, so many at once."""


@dataclass(frozen=True, kw_only=True)
class StorageOptions:
    direct: bool = False
    """Bypass the page cache with O_DIRECT."""
    rank: int = 0
    """Picks this rank's endpoint where there are several."""
    deadline_s: float = 60.0
    """The longest that one operation may take, retries included."""
    whole_reads: bool = False
    """Files are expected to fit one request: an object store reads each with one plain GET."""
    dropping: Dropping | None = None
    large_writes: bool = False
    """The process writes large files.

    A filesystem then gets them while they are written, not after. An object store's client for
    uploads in parts starts at once, not within the first write.
    """
    shared_names: bool = False
    """Other processes may write the same files, with the same bytes, at the same time.

    A write that would have to delete theirs raises `WriteRaceError` instead.
    """
    direct_writes: bool = False
    """Write with O_DIRECT too."""
    drops_written: bool = False
    """Large files leave the page cache once they are written, for no reader to find there."""
    drops_small_files: bool = False
    """With `drops_written`, small files do too."""
    timed_writes: bool = False
    """Writes are measured, and the caller has its own way to tell a finished file.

    On a FUSE mount, whose rename may be a copy, they go straight to the file's final name.
    """
    plain_writes: bool = False
    """Write files as a plain program does: under their names, and with no sync of the folder."""
    largest_file_bytes: int = 0
    """The largest file to be written, if known. It decides the part size of uploads."""
    cores: int | None = None
    """This process's share of its host, for a client library's threads."""


class FileStatus(NamedTuple):
    size_bytes: int
    modified_at: float | None = None
    """Unix time, by the storage's own clock, if it keeps one."""
    is_regular: bool = True
    """False of a link, a pipe or a device."""


class Upload(NamedTuple):
    """An object's upload in parts that has not ended. The store keeps, and bills, its parts."""

    key: str
    id: str
    began_at: float
    """Unix time, by the storage's own clock."""


@dataclass(frozen=True, kw_only=True)
class Capabilities:
    """What a location that is written to can do."""

    rename: bool = False
    overwrite: bool = True
    delete: bool = True
    fsync: bool = True
    """Whether a write can wait until its bytes are on stable storage."""
    direct: bool = False
    """O_DIRECT."""
    free_space: bool = False
    listing: bool = True
    atomic_writes: bool = True
    """Whether a file appears whole or not at all, even if its writer is killed."""

    @property
    def replaces(self) -> bool:
        """Whether a name can be written a second time."""
        return self.overwrite or self.delete


PROBED: dict[str, Capabilities] = {}
"""By location. One rank on each host finds them, and the runner hands them to the others."""


class Lane:
    """One read in flight: a reused buffer, and the counters of the one thread that owns it."""

    __slots__ = (
        "_buffer",
        "_log",
        "_number",
        "before_waiting",
        "busy_s",
        "busy_since",
        "bytes_read",
        "key",
        "lookups",
        "opened_at",
        "patience_s",
        "request_bytes",
        "requests",
        "tells_of_waits",
        "unsynced_bytes",
    )

    def __init__(self, request_bytes: int, number: int = 0) -> None:
        self.request_bytes = request_bytes
        self._number = number
        self._buffer = memoryview(b"")
        self.reset()

    def reset(self, log: Callable[[tuple[object, ...]], None] | None = None) -> None:
        """Start new counters, with the same buffer. `log` is given a row for each request."""
        self._log = log
        self.opened_at = 0.0
        """If set, the next request is logged from then on, so that opening a file counts."""
        self.key = ""
        self.busy_since = 0.0
        """When the operation now under way began, or 0."""
        self.busy_s = 0.0
        """The time of all its requests so far."""
        self.unsynced_bytes = 0
        """While it waits for a file's sync or the end of its upload, that file's size."""
        self.patience_s = 0.0
        """How much longer than the stall timeout the operation under way may take."""
        self.bytes_read = 0
        self.requests = 0
        self.lookups = 0
        """Operations that move no data: opening a file, or asking an object's size."""
        self.before_waiting: Callable[[], None] | None = None
        self.tells_of_waits = False
        """Whether the open file calls `before_waiting` ahead of each read that is not cached."""

    def buffer(self, size_bytes: int) -> memoryview:
        """A page-aligned buffer of at least this size. Only the pages that get used take memory."""
        if len(self._buffer) < size_bytes:
            usual_bytes = self.request_bytes
            if size_bytes <= _SMALL_BYTES:  # Hundreds of lanes may never need a huge page.
                usual_bytes = min(usual_bytes, _SMALL_BYTES)
            size_bytes = max(size_bytes, usual_bytes + 2 * ALIGNMENT)
            memory = mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE)
            if usual_bytes >= _HUGE_PAGES_FROM_BYTES:
                with contextlib.suppress(OSError):
                    memory.madvise(mmap.MADV_HUGEPAGE)
            self._buffer = memoryview(memory)
        return self._buffer

    def finish(self, size_bytes: int, counted_bytes: int = 0) -> None:
        """Count the request that began at `busy_since`. Some bytes may be counted already."""
        asked, ended = self.busy_since, perf_counter()
        began = self.opened_at or asked or ended
        self.busy_since = self.opened_at = 0.0
        self.busy_s += ended - began
        self.bytes_read += size_bytes - counted_bytes
        self.requests += 1
        if log := self._log:
            log((began, asked, ended, size_bytes, self._number, self.key))


class Witness(Protocol):
    """Is shown the bytes of each request once it has been timed, or as they are dropped."""

    needs_whole_reads: bool
    """If not, a filesystem may keep only a few pages of a large read."""

    def see(self, key: str, offset: int, view: memoryview) -> None: ...

    def see_pages(self, key: str, offset: int, pages: memoryview, step_bytes: int) -> None:
        """Of a read from `offset`, only these pages were kept: one every `step_bytes`."""


class Source(ABC):
    """An open file. A view that it returns is valid until its lane's next read."""

    __slots__ = ("key", "lane", "storage", "witness")

    def __init__(self, storage: Storage, key: str, lane: Lane) -> None:
        self.storage = storage
        self.key = lane.key = key
        self.lane = lane
        self.witness: Witness | None = None

    @property
    def uri(self) -> str:
        return self.storage.uri_prefix + self.key

    @property
    @abstractmethod
    def size(self) -> int:
        """On an object store this may cost a request, unless the file has been read whole."""

    @abstractmethod
    def _fetch(self, offset: int, length: int) -> memoryview:
        """One request. Returns fewer bytes only where the file ends."""

    @abstractmethod
    def close(self) -> None: ...

    def read(self, offset: int, length: int) -> memoryview:
        """Exactly these bytes, in one request."""
        lane = self.lane
        lane.busy_since = perf_counter()
        view = self._fetch(offset, length)
        lane.finish(len(view))
        if len(view) != length:
            raise self.damaged(f"read {len(view):,} of {length:,} bytes at offset {offset:,}")
        if self.witness:
            self.witness.see(self.key, offset, view)
        return view

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        """These bytes, by default the whole file, in order and in requests of the lane's size."""
        for offset, length in self._requests(start, self.size if stop is None else stop):
            yield self.read(offset, length)

    def _requests(self, start: int, stop: int) -> Iterator[tuple[int, int]]:
        """The offset and the length of each."""
        request_bytes = self.lane.request_bytes
        while start < stop:
            length = stop - start
            if length > request_bytes:
                # End on a block boundary, so that O_DIRECT fetches no block twice.
                length = request_bytes - start % ALIGNMENT % request_bytes
            yield start, length
            start += length

    def skimmed(self, start: int = 0) -> Iterator[memoryview]:
        """As `chunks`, for a caller that looks only at the first and last 4 KiB of each."""
        return self.chunks(start)

    def drained(self, start: int, stop: int) -> Iterator[int]:
        """As `chunks`, for a caller that wants only the length of each."""
        return map(len, self.chunks(start, stop))

    def touch(self, spans: Iterable[Span]) -> Iterator[None]:
        """Read each span, and yield after it. A filesystem does so by page faults."""
        for start, stop, *_ in spans:
            deque(self.chunks(start, stop), maxlen=0)
            yield

    def expect_sequential(self) -> None:  # noqa: B027
        """Tell a filesystem to read further ahead."""

    def read_in_blocks(self) -> None:  # noqa: B027
        """From now on, read as Python's `open` does: whole blocks, then one more for the rest."""

    def evict(self) -> None:
        """Drop the file from this host's cache, just before it is read."""
        self.storage.evict(self.key, self.lane)

    def release(self) -> None:  # noqa: B027
        """The file has been read, and this host's cache may let go of it."""

    def cached_share(self) -> float | None:
        """How much of the file is in this host's cache, if the host tells."""
        return None

    def damaged(self, problem: str) -> DatasetError:
        return self.pointer_error() or DatasetError(f"{self.uri}: {problem}", RESTORE)

    def pointer_error(self, head: Chunk | None = None) -> DatasetError | None:
        """If the file is only Git LFS's stand-in. Without its `head`, this may make a request."""
        if head is None:
            with contextlib.suppress(StorageError):
                is_small = len(_LFS_POINTER) < self.size < _LFS_POINTER_BYTES
                head = self._fetch(0, len(_LFS_POINTER)) if is_small else None
        if head is None or head[: len(_LFS_POINTER)] != _LFS_POINTER:
            return None
        return DatasetError(
            f"{self.uri}: is a Git LFS pointer, not the data",
            "Fetch the data with `git lfs pull`, or download the dataset again.",
        )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


class Storage(ABC):
    """A root that holds files. Threads may share one. Failures raise `StorageError`."""

    retries = 0
    """Requests that had to be repeated so far: a lower bound where a library repeats some."""
    evicts = False
    """Whether `evict` has anything to do."""
    endpoint = ""
    """The server that this process talks to, where there is a choice."""

    def __init__(self, root: str, options: StorageOptions) -> None:
        self.root = root
        self.uri_prefix = join_key(root, "")
        self.options = options

    def uri(self, key: str = "") -> str:
        return self.uri_prefix + key if key else self.root

    @abstractmethod
    def open(self, key: str, lane: Lane) -> Source:
        """A missing file raises `NotFoundError`, here or at the first read."""

    @abstractmethod
    def write(self, key: str, chunks: Iterable[Chunk], *, sync: bool = False) -> int:
        """Store the whole file under its key, or nothing, and return its size.

        A chunk may be overwritten once the next is asked for. With `sync`, the bytes are on
        stable storage on return. Without `Capabilities.atomic_writes`, a write that fails also
        loses the file that it was to replace, and a killed one may leave a short file.
        """

    @abstractmethod
    def size(self, key: str) -> int | None:
        """None only if the storage answers that there is no such file."""

    @abstractmethod
    def list(self, folder: str = "") -> Iterator[str]:
        """The keys of all files below this folder, in any order. A missing folder has none."""

    @abstractmethod
    def delete(self, key: str) -> None:
        """Deleting a missing file is no error."""

    def rename(self, key: str, new_key: str) -> None:
        """Only where `Capabilities.rename` says so. It may replace a file of the new name."""
        raise StorageError(f"cannot rename {self.uri(key)}: this storage has no renaming")

    def buffer_bytes(self) -> int:
        """The size of the buffer that Python's `open` gives a file here."""
        return ALIGNMENT

    def status(self, key: str) -> FileStatus | None:
        """As `size`, but of a link itself and not of what it leads to."""
        return None if (size_bytes := self.size(key)) is None else FileStatus(size_bytes)

    def walk(self, folder: str = "") -> Iterator[tuple[str, FileStatus | None]]:
        """All that lies in and below this folder, in bounded memory. Unlike `list`, it has the
        partial files and follows no link. A status comes along where the listing gives it."""
        return ((key, None) for key in self.list(folder))

    def uploads(self, folder: str = "") -> Iterator[Upload]:
        """All unfinished uploads below this folder, if the storage lists them."""
        return iter(())

    def abort(self, upload: Upload) -> None:  # noqa: B027
        """Discard its parts. An upload that has ended is no error."""

    def check(self, *, writing: bool) -> None:  # noqa: B027
        """Raise, with the cause, unless this host can read (or write) under the root."""

    def capabilities(self) -> Capabilities:
        """The first call may write a small file to find out."""
        return Capabilities()

    @functools.cached_property
    def writes_in_place(self) -> bool:
        """Whether a file has its name from its first byte on."""
        return not self.capabilities().atomic_writes

    def tell_of_waits(self) -> bool:
        """Whether, from now on, a lane's `before_waiting` is also called ahead of each open and
        close that may wait. A root that has been replaced needs a new call."""
        return False

    def evict(self, key: str, lane: Lane) -> None:  # noqa: B027
        """Drop this file from this host's cache, if there is one."""

    def look_again(self, folder: str) -> None:  # noqa: B027
        """Refresh this host's cached listing of the folder, if it has one."""

    def make_folder(self, folder: str) -> None:  # noqa: B027
        """Create this folder, where the storage has folders."""

    def remove_folder(self, folder: str) -> None:  # noqa: B027
        """Remove this folder if it is empty, where the storage has folders."""

    def remove_empty_folders(self, folder: str, may_go: Callable[[str], bool]) -> None:  # noqa: B027
        """Remove empty folders from here down, except the root. Enters only those that `may_go`."""

    def settle(self) -> None:  # noqa: B027
        """Return once the cache has let go of the files that were released."""

    def flush(self) -> None:  # noqa: B027
        """Return once everything written so far is on stable storage."""

    def free_bytes(self) -> int | None:
        """None where the storage does not tell."""
        return None

    def free_files(self) -> int | None:
        """How many more files fit. None where the storage does not tell."""
        return None

    def kept_bytes(self) -> int | None:
        """About what `Source.drained` holds of a request of any size. None if it holds all."""
        return None

    def caching(self) -> Caching:
        return "unknown"

    def exists(self, key: str) -> bool:
        """Unlike `size`, this opens the file, which makes an NFS client ask its server."""
        try:
            with self.open(key, Lane(0)) as source:
                return source.size >= 0
        except NotFoundError:
            return False

    def read_bytes(self, key: str) -> bytes:
        """A whole small file, such as an index or a manifest, outside any lane's counters."""
        with self.open(key, Lane(1 << 20)) as source:
            return b"".join(bytes(chunk) for chunk in source.chunks())
