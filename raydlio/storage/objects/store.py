"""Object stores (s3://, az://, gs://), through s3dlio or, where that cannot, obstore."""

from __future__ import annotations

import builtins
import contextlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from datetime import datetime
from time import perf_counter
from types import ModuleType
from typing import Any, TypeVar

from raydlio.errors import ConfigError, NotFoundError, StorageError
from raydlio.storage.base import (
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
from raydlio.storage.objects.client import connect
from raydlio.storage.objects.errors import DENIED, MISSING, NO_UPLOAD, PAST_THE_END
from raydlio.storage.objects.requests import RequestError, Requests
from raydlio.storage.objects.upload import Uploader
from raydlio.storage.objects.xml_api import ListingPage, Marker, XmlApi, unix_time

T = TypeVar("T")

_LIST_THREADS = 16
# s3dlio fetches all pages of a listing in one call, and gives each page its own timeout.
_LIST_ROUNDS = 120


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
                yield view
            del view
        if start != self._size or stop is not None:
            yield from super().chunks(start, stop)

    def _fetch(self, offset: int, length: int) -> memoryview:
        return self.storage.get_range(self.uri, offset, length)

    def close(self) -> None:
        pass


class ObjectStorage(Storage):
    def __init__(self, root: str, options: StorageOptions) -> None:
        super().__init__(root, options)
        self._is_s3 = root.startswith("s3://")
        self._prefix = _root_prefix(root)
        client = connect(root, options)
        self.endpoint = client.endpoint if self._is_s3 else ""
        self._s3dlio = client.s3dlio
        requests = Requests(client, options.deadline_s, self._count_retry)
        self._send = requests.send
        self._delete = client.s3dlio.delete
        is_azure = root.startswith("az://")
        self._xml = None if is_azure else XmlApi(root, client.endpoint, options.deadline_s)
        through_obstore = not isinstance(client.s3dlio, ModuleType)
        self._lister = self._xml if through_obstore else None
        """In the place of obstore, which gives a folder's placeholder as a file."""
        if through_obstore:
            requests.prepare("reach", root, client.s3dlio.connect)
        self._uploader = Uploader(client.s3dlio, self._xml, requests, root, options)
        self._lists: bool | None = None

    def open(self, key: str, lane: Lane) -> Source:
        return ObjectSource(self, key, lane)

    def get(self, uri: str) -> memoryview:
        return memoryview(self._ask("read", self._s3dlio.get, uri))

    def get_range(self, uri: str, offset: int, length: int) -> memoryview:
        try:
            view = memoryview(self._ask("read", self._s3dlio.get_range, uri, offset, length))
        except RequestError as error:
            if error.cause is PAST_THE_END:
                return memoryview(b"")
            raise
        if len(view) > length:
            raise StorageError(
                f"cannot read {uri}: asked for {length:,} bytes and got {len(view):,}",
                "The server, or a proxy in front of it, ignores the Range header.",
            )
        return view

    def head(self, uri: str) -> int:
        return int(self._ask("look up", self._s3dlio.stat, uri)["size"])

    def write(self, key: str, chunks: Iterable[Chunk], *, sync: bool = False) -> int:
        return self._uploader.write(self.uri(key), chunks)  # A store answers once it is durable.

    def size(self, key: str) -> int | None:
        try:
            return self.head(self.uri(key))
        except NotFoundError:
            return None

    def status(self, key: str) -> FileStatus | None:
        try:
            found = self._ask("look up", self._s3dlio.stat, self.uri(key))
        except NotFoundError:
            return None
        return FileStatus(int(found["size"]), _modified_at(found["last_modified"]))

    def walk(self, folder: str = "") -> Iterator[tuple[str, FileStatus | None]]:
        uri = self._folder_uri(folder)
        if not self._xml:
            yield from self._walk_azure(uri)
            return
        for page in self._pages(self._xml, uri, recursive=True):
            yield from ((self._key(each), status) for each, status in page.objects)

    def uploads(self, folder: str = "") -> Iterator[Upload]:
        uri = self._folder_uri(folder)
        marker: Marker | None = {}
        while self._xml and marker is not None:  # Azure discards unused blocks by itself.
            try:
                found, marker = self._send("list", uri, self._xml.uploads, uri, marker)
            except NotFoundError:
                return
            except RequestError as error:
                if error.cause.transient:
                    raise
                return
            for upload in found:
                if upload.key.startswith(uri):  # Not every store heeds the prefix.
                    yield upload._replace(key=self._key(upload.key))

    def abort(self, upload: Upload) -> None:
        uri = self.uri(upload.key)
        try:
            if self._xml:
                self._send("abort the upload of", uri, self._xml.abort, uri, upload.id)
        except RequestError as error:
            if error.cause is not NO_UPLOAD:
                raise

    def list(self, folder: str = "") -> Iterator[str]:
        folders = [self._folder_uri(folder)]
        pool = ThreadPoolExecutor(_LIST_THREADS, "object-list")
        try:
            while folders:
                # Go down a level at a time until there is a folder for each thread.
                recursive = len(folders) >= _LIST_THREADS or not self._xml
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
                if not (refused and self._xml):
                    raise
                self._send("delete", uri, self._xml.delete, uri)
                self._delete = self._xml.delete

    def check(self, *, writing: bool) -> None:
        # Listing comes first: a HEAD's answer has no body to say what is wrong, and some servers
        # create a missing bucket at a PUT. Keys that may not list are tried on real files later.
        self._lists = None
        if self._may_list() and not writing and self._is_empty():
            raise NotFoundError(f"{self.root}: no object has this prefix", MISSING.hint)
        if writing:
            probe = partial_name()
            self._send("write in", self.root, self._s3dlio.put_bytes, self.uri(probe), b"")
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
                ask = self._lister.has_objects if self._lister else self._s3dlio.list
                self._send("list", self.root, ask, f"{self.uri(partial_name())}/")
                self._lists = True
            except RequestError as error:
                if error.cause is not DENIED:
                    raise
                self._lists = False
        return self._lists

    def _is_empty(self) -> bool:
        """False if that cannot be told: reading the first file then finds out."""
        if self._xml:
            with contextlib.suppress(StorageError):
                ask = self._xml.has_objects
                return not self._send("list", self.root, ask, self._prefix, attempts=1)
        return False

    def _ask(self, action: str, function: Callable[..., Any], uri: str, *arguments: int) -> Any:
        """A request about one object."""
        try:
            return self._send(action, uri, function, uri, *arguments)
        except RequestError as error:
            if error.cause is DENIED and not self._may_list():
                raise NotFoundError(
                    f"{uri}: the object is missing, or access is denied: keys that may not list "
                    "get the same answer for both",
                    f"{MISSING.hint} {DENIED.hint}",
                ) from None
            raise

    def _list(self, folder: str, recursive: bool) -> tuple[builtins.list[str], builtins.list[str]]:
        """The keys in this folder, and the URIs of the subfolders that remain to be listed."""
        if self._lister:
            uris = []
            for page in self._pages(self._lister, folder, recursive):
                uris += [uri for uri, _ in page.objects] + page.folders
        else:
            uris = self._listing(folder, self._s3dlio.list, recursive, rounds=_LIST_ROUNDS)
        subfolders = [] if recursive else [u for u in uris if u.endswith("/") and u != folder]
        if any("*" in subfolder for subfolder in subfolders):  # s3dlio would take it for a glob.
            return self._list(folder, True)
        keys = [self._key(uri) for uri in uris if not uri.endswith("/")]
        return [key for key in keys if not is_partial(key)], subfolders

    def _pages(self, xml: XmlApi, folder: str, recursive: bool) -> Iterator[ListingPage]:
        marker: Marker | None = {}
        while marker is not None:
            yield (page := self._listing(folder, xml.page, recursive, marker))
            marker = page.next

    def _walk_azure(self, folder: str) -> Iterator[tuple[str, FileStatus | None]]:
        from raydlio.storage.objects.obstore_calls import azure_through_obstore

        if not (azure := azure_through_obstore(self.root, self.options)):
            uris = self._listing(folder, self._s3dlio.list, True, rounds=_LIST_ROUNDS)
            yield from ((self._key(uri), None) for uri in uris if not uri.endswith("/"))
            return
        pages = azure.pages(folder)
        # obstore repeats a page itself. Once it has given up, the listing cannot go on.
        while page := self._send("list", folder, next, pages, None, attempts=1):
            for uri, status in page:
                # A placeholder comes without its `/`, so under a name that no object has.
                if status.size_bytes or self.size(self._key(uri)) == 0:
                    yield self._key(uri), status

    def _listing(
        self, folder: str, function: Callable[..., T], *arguments: Any, rounds: int = 1
    ) -> T:
        try:
            return self._send("list", folder, function, folder, *arguments, rounds=rounds)
        except NotFoundError:  # An empty folder is a success, so this 404 is something else.
            raise StorageError(
                f"cannot list {folder}: the server answered 404",
                "Check the bucket's name, and the path of AWS_ENDPOINT_URL.",
            ) from None

    def _folder_uri(self, folder: str) -> str:
        folder = folder.strip("/")
        return f"{self._prefix}{folder}/" if folder else self._prefix

    def _key(self, uri: str) -> str:
        return uri[len(self._prefix) :]

    def _count_retry(self) -> None:
        self.retries += 1


def _modified_at(stamp: datetime | str | None) -> float | None:
    if isinstance(stamp, datetime):  # obstore's. It gives 1970 where the server gives nothing.
        return stamp.timestamp() or None
    if stamp and stamp.endswith(" +00:00:00"):  # s3dlio's on Azure, with an hour of one digit.
        return datetime.strptime(stamp, "%Y-%m-%d %H:%M:%S.%f %z").timestamp()
    return unix_time(stamp) if stamp else None


def _root_prefix(root: str) -> str:
    scheme, _, path = root.partition("://")
    names = path.removesuffix("/").split("/")
    form = "az://account/container/prefix" if scheme == "az" else f"{scheme}://bucket/prefix"
    # s3dlio signs an S3 path with its dots and sends it without, which reads as a wrong key.
    unusable = {"", ".", ".."} if scheme == "s3" else {""}
    if len(names) < form.count("/") - 2 or ":" in names[0] or unusable & {*names} or "*" in path:
        shown = f"{scheme}://{path.rpartition('@')[2]}"  # What precedes an `@` may be a password.
        raise ConfigError(
            f"{shown} does not have the form {form}",
            "Use no `*`, `//`, `/./` or `/../`. The server's address belongs in AWS_ENDPOINT_URL.",
        )
    return f"{root.removesuffix('/')}/"
