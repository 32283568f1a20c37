"""The storage for s3://, az:// and gs://. It knows the client libraries only as a `Client`."""

from __future__ import annotations

import builtins
import contextlib
import mmap
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from time import perf_counter
from typing import TypeVar

from raydlio.errors import ConfigError, NotFoundError, StorageError
from raydlio.storage.base import (
    ALIGNMENT,
    PROBED,
    Caching,
    Capabilities,
    Chunk,
    FileStatus,
    Lane,
    Source,
    Storage,
    StorageOptions,
    Upload,
    is_partial,
    partial_name,
)
from raydlio.storage.objects.client import Lister, ListingPage
from raydlio.storage.objects.connect import connect
from raydlio.storage.objects.errors import DENIED, MISSING, NO_UPLOAD, PAST_THE_END
from raydlio.storage.objects.ranges import DROPPED_FROM_BYTES, RANGES_FROM_BYTES, ranges_of
from raydlio.storage.objects.requests import RequestError, require_within_range
from raydlio.storage.objects.transfers import Get, Sink, Transfers
from raydlio.storage.objects.upload import part_settings, write_object

T = TypeVar("T")

_LIST_THREADS = 16
_MOST_SIZES = 100_000


class ObjectSource(Source):
    __slots__ = ("_size",)
    storage: ObjectStorage

    def __init__(self, storage: ObjectStorage, key: str, lane: Lane) -> None:
        super().__init__(storage, key, lane)
        self._size: int | None = None

    @property
    def size(self) -> int:
        if self._size is None:
            self.lane.lookups += 1
            self.lane.busy_since = perf_counter()
            self._size = self.storage.head(self.uri)
            self.lane.busy_since = 0.0
        return self._size

    def chunks(self, start: int = 0, stop: int | None = None) -> Iterator[memoryview]:
        lane, whole = self.lane, self.storage.options.whole_reads
        if start == 0 and stop is None and (whole or self._size is None):
            # Read before asking the size: for an object that fits, the answer tells it.
            lane.busy_since = perf_counter()
            view = self.storage.get(self.uri) if whole else self._fetch(0, lane.request_bytes)
            start = len(view)
            lane.finish(start)
            if whole or start < lane.request_bytes:
                if self._size not in (None, start):
                    raise self.damaged(f"read {start:,} of {self._size:,} bytes")
                self._size = start
            if start:
                if self.witness:
                    self.witness.see(self.key, 0, view)
                yield view
            del view
        if start != self._size or stop is not None:
            yield from super().chunks(start, stop)

    def skimmed(self, start: int = 0) -> Iterator[memoryview]:
        """Where bytes are dropped, the whole object is one chunk, with zeros between its ends."""
        options = self.storage.options
        dropping = options.dropping
        if start or not (dropping and (options.whole_reads or dropping.ranges_at_once)):
            return self.chunks(start)
        gets, at_once = [Get(0, None)], 1
        if dropping.ranges_at_once:
            if self._size is None:
                self._size = self.storage.sizes.get(self.key)
            if (size := self.size) >= RANGES_FROM_BYTES:
                step, at_once = ranges_of(size, dropping.ranges_at_once)
                gets = [Get(at, min(step, size - at)) for at in range(0, size, step)]
        ends = _Ends(self._size)
        size = self._transfer(gets, at_once, ends.see)
        if self._size not in (None, size):
            raise self.damaged(f"read {size:,} of {self._size:,} bytes")
        self._size = size
        if dropping.ranges_at_once and len(self.storage.sizes) < _MOST_SIZES:
            self.storage.sizes[self.key] = size
        return iter((ends.view(size),) if size else ())

    def drained(self, start: int, stop: int) -> Iterator[int]:
        for offset, length in self._requests(start, stop):
            if not self.storage.options.dropping or length <= DROPPED_FROM_BYTES:
                self.read(offset, length)
            elif (got := self._transfer([Get(offset, length)], 1, None)) != length:
                raise self.damaged(f"read {got:,} of {length:,} bytes at offset {offset:,}")
            yield length

    def _transfer(self, gets: Sequence[Get], at_once: int, sink: Sink | None) -> int:
        def see(offset: int, piece: memoryview) -> None:
            if sink:
                sink(offset, piece)
            if self.witness:
                self.witness.see(self.key, offset, piece)

        return self.storage.transfer(self.uri, gets, at_once, self.lane, see)

    def _fetch(self, offset: int, length: int) -> memoryview:
        return self.storage.get_range(self.uri, offset, length)

    def close(self) -> None:
        pass


class _Ends:
    """An object's first and last page, from pieces that come in order unless its size is known."""

    def __init__(self, size_bytes: int | None) -> None:
        self._tail_from = size_bytes - ALIGNMENT if size_bytes else 0
        self._head, self._lock = bytearray(ALIGNMENT), threading.Lock()
        self._last: dict[int, bytes] = {}
        """The ends of the latest pieces, by their offsets."""

    def see(self, offset: int, piece: memoryview) -> None:
        if offset < ALIGNMENT:
            start = piece[: ALIGNMENT - offset]
            self._head[offset : offset + len(start)] = start
        if (stop := offset + len(piece)) > self._tail_from:
            with self._lock:
                last = self._last.items()
                self._last = {at: end for at, end in last if at + len(end) > stop - ALIGNMENT}
                self._last[max(offset, stop - ALIGNMENT)] = bytes(piece[-ALIGNMENT:])

    def view(self, size_bytes: int) -> memoryview:
        """Only the pages that are written take memory."""
        view = memoryview(mmap.mmap(-1, size_bytes, flags=mmap.MAP_PRIVATE))
        for at, end in ((0, bytes(self._head)), *self._last.items()):
            view[at : at + len(end)] = end[: max(0, size_bytes - at)]
        return view


class ObjectStorage(Storage):
    def __init__(self, root: str, options: StorageOptions) -> None:
        super().__init__(root, options)
        self._prefix = _root_prefix(root)
        self._parts = part_settings(options.largest_file_bytes)
        self._client, self._requests = connect(root, options, self._parts, self._count_retry)
        self.endpoint = self._client.endpoint
        self._objects, self._bucket = self._client.objects, self._client.bucket
        self._send = self._requests.send
        self._delete = self._objects.delete
        self._lists: bool | None = None
        self.sizes: dict[str, int] = {}
        """Of objects that have been read. s3dlio too asks for a size only once."""
        if options.dropping:
            self._transfers = Transfers(self._client, self._requests, options.dropping.budget_bytes)

    def open(self, key: str, lane: Lane) -> Source:
        return ObjectSource(self, key, lane)

    def get(self, uri: str) -> memoryview:
        return self._request("read", self._objects.get, uri)

    def get_range(self, uri: str, offset: int, length: int) -> memoryview:
        try:
            view = self._request("read", self._objects.get_range, uri, offset, length)
        except RequestError as error:
            if error.cause is PAST_THE_END:
                return memoryview(b"")
            raise
        require_within_range(uri, length, len(view))
        return view

    def read_bytes(self, key: str) -> bytes:
        if self.options.whole_reads:
            return bytes(self.get(self.uri(key)))
        return super().read_bytes(key)

    def transfer(self, uri: str, gets: Sequence[Get], at_once: int, lane: Lane, sink: Sink) -> int:
        """Returns the bytes received: none if the object ends before one of the ranges."""
        try:
            return self._transfers.run(uri, gets, at_once, lane, sink)
        except RequestError as error:
            if error.cause is PAST_THE_END:
                return 0
            raise self._explained(error, uri) from None

    def kept_bytes(self) -> int | None:
        return self._client.pieces.kept_bytes if self._client.pieces else None

    def head(self, uri: str) -> int:
        return self._request("look up", self._objects.size, uri)

    def write(self, key: str, chunks: Iterable[Chunk], *, sync: bool = False) -> int:
        # `sync` changes nothing: a store answers only once the object is durable.
        return write_object(self._client, self._requests, self._parts, self.uri(key), chunks)

    def size(self, key: str) -> int | None:
        try:
            return self.head(self.uri(key))
        except NotFoundError:
            return None

    def status(self, key: str) -> FileStatus | None:
        try:
            return self._request("look up", self._objects.status, self.uri(key))
        except NotFoundError:
            return None

    def walk(self, folder: str = "") -> Iterator[tuple[str, FileStatus | None]]:
        for page in self._pages(self._client.statuses, self._folder_uri(folder), recursive=True):
            for uri, status in page.objects:
                key = self._key(uri)
                may_be_folder = page.may_hold_folders and status and not status.size_bytes
                if not may_be_folder or self.size(key) == 0:
                    yield key, status

    def uploads(self, folder: str = "") -> Iterator[Upload]:
        uri, marker = self._folder_uri(folder), None
        while self._bucket:  # Azure discards unused blocks by itself.
            try:
                found, marker = self._send("list", uri, self._bucket.uploads, uri, marker)
            except NotFoundError:
                return
            except RequestError as error:
                if error.cause.transient:
                    raise
                return
            for upload in found:
                if upload.key.startswith(uri):  # Not every store heeds the prefix.
                    yield upload._replace(key=self._key(upload.key))
            if marker is None:
                return

    def abort(self, upload: Upload) -> None:
        uri = self.uri(upload.key)
        try:
            if self._bucket:
                self._send("abort the upload of", uri, self._bucket.abort, uri, upload.id)
        except RequestError as error:
            if error.cause is not NO_UPLOAD:
                raise

    def list(self, folder: str = "") -> Iterator[str]:
        folders = [self._folder_uri(folder)]
        pool = ThreadPoolExecutor(_LIST_THREADS, "object-list")
        try:
            while folders:
                # Go down a level at a time until there is a folder for each thread.
                recursive = len(folders) >= _LIST_THREADS or not self._bucket
                listings = pool.map(self._list, folders, [recursive] * len(folders))
                folders = []
                for keys, subfolders in listings:
                    folders += subfolders
                    yield from keys
        finally:
            pool.shutdown(wait=False, cancel_futures=True)

    def delete(self, key: str) -> None:
        uri = self.uri(key)
        with contextlib.suppress(NotFoundError):
            try:
                self._send("delete", uri, self._delete, uri)
            except RequestError as error:
                refused = not error.cause.transient and error.cause is not DENIED
                if not (refused and self._bucket):
                    raise
                self._send("delete", uri, self._bucket.delete, uri)
                self._delete = self._bucket.delete

    def check(self, *, writing: bool) -> None:
        # Listing comes first: a HEAD's answer has no body to say what is wrong, and some servers
        # create a missing bucket at a PUT. Keys that may not list are tried on real files later.
        self._lists = None
        if self._may_list() and not writing and self._is_empty():
            raise NotFoundError(f"{self.root}: no object has this prefix", MISSING.hint)
        if writing:
            probe = partial_name()
            self._send("write in", self.root, self._objects.put, self.uri(probe), b"")
            deletes = True
            try:
                self.delete(probe)
            except RequestError as error:
                if error.cause.transient:
                    raise
                deletes = False  # A job that has to delete says so when it tries.
            PROBED[self.root] = Capabilities(delete=deletes, listing=self._may_list())

    def capabilities(self) -> Capabilities:
        return PROBED.get(self.root, Capabilities())

    def caching(self) -> Caching:
        return "uncached"

    def _may_list(self) -> bool:
        if self._lists is None:
            try:
                unused_folder = f"{self.uri(partial_name())}/"
                self._send("list", self.root, self._client.try_listing, unused_folder)
                self._lists = True
            except RequestError as error:
                if error.cause is not DENIED:
                    raise
                self._lists = False
        return self._lists

    def _is_empty(self) -> bool:
        """False if that cannot be told: reading the first file then finds out."""
        if self._bucket:
            with contextlib.suppress(StorageError):
                ask = self._bucket.has_objects
                return not self._send("list", self.root, ask, self._prefix, attempts=1)
        return False

    def _request(self, action: str, function: Callable[..., T], uri: str, *arguments: int) -> T:
        """A request about one object."""
        try:
            return self._send(action, uri, function, uri, *arguments)
        except RequestError as error:
            raise self._explained(error, uri) from None

    def _explained(self, error: RequestError, uri: str) -> StorageError:
        if error.cause is DENIED and not self._may_list():
            return NotFoundError(
                f"{uri}: the object is missing, or access is denied: keys that may not list "
                "get the same answer for both",
                f"{MISSING.hint} {DENIED.hint}",
            )
        return error

    def _list(self, folder: str, recursive: bool) -> tuple[builtins.list[str], builtins.list[str]]:
        """The keys in this folder, and the URIs of the subfolders that remain to be listed."""
        keys, subfolders = [], []
        for page in self._pages(self._client.names, folder, recursive):
            keys += [self._key(uri) for uri, _ in page.objects]
            subfolders += page.folders
        if any("*" in subfolder for subfolder in subfolders):  # A client may take it for a glob.
            return self._list(folder, True)
        return [key for key in keys if not is_partial(key)], subfolders

    def _pages(self, lister: Lister, folder: str, recursive: bool) -> Iterator[ListingPage]:
        limits = {"attempts": lister.page_attempts, "deadlines": lister.page_deadlines}
        marker = None
        while True:
            try:
                page = self._send("list", folder, lister.page, folder, recursive, marker, **limits)
            except NotFoundError:  # An empty folder is a success, so this 404 is something else.
                raise StorageError(
                    f"cannot list {folder}: the server answered 404",
                    "Check the bucket's name, and the path of AWS_ENDPOINT_URL.",
                ) from None
            yield page
            if (marker := page.next) is None:
                return

    def _folder_uri(self, folder: str) -> str:
        folder = folder.strip("/")
        return f"{self._prefix}{folder}/" if folder else self._prefix

    def _key(self, uri: str) -> str:
        return uri[len(self._prefix) :]

    def _count_retry(self) -> None:
        self.retries += 1


def _root_prefix(root: str) -> str:
    scheme, _, path = root.partition("://")
    names = path.removesuffix("/").split("/")
    form = "az://account/container/prefix" if scheme == "az" else f"{scheme}://bucket/prefix"
    # A client may sign an S3 path with its dots and send it without, which reads as a wrong key.
    unusable = {"", ".", ".."} if scheme == "s3" else {""}
    if len(names) < form.count("/") - 2 or ":" in names[0] or unusable & {*names} or "*" in path:
        shown = f"{scheme}://{path.rpartition('@')[2]}"  # What precedes an `@` may be a password.
        raise ConfigError(
            f"{shown} does not have the form {form}",
            "Use no `*`, `//`, `/./` or `/../`. The server's address belongs in AWS_ENDPOINT_URL.",
        )
    return f"{root.removesuffix('/')}/"
