"""What the store asks of a client library. `connect` picks the libraries for a location.

Each call is one attempt: `Requests` gives it a deadline and repeats it. A call that fails raises
`RuntimeError`, `ValueError` or `OSError`, with a message that `errors.diagnose` understands.
"""

from __future__ import annotations

from collections.abc import AsyncGenerator, Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol

from raydlio.storage.base import Chunk, FileStatus, Upload

Marker = Any
"""Where a listing continues, in its library's own form. None asks for the first page."""


class ListingPage(NamedTuple):
    objects: list[tuple[str, FileStatus | None]]
    """By URI, with a status if the library gives one."""
    folders: list[str]
    """The URIs of the subfolders, unless the listing is recursive."""
    next: Marker = None
    """None on the last page."""
    may_hold_folders: bool = False
    """Whether an empty object may really be a folder's placeholder, without its final `/`."""


class Objects(Protocol):
    """Requests about one object."""

    def get(self, uri: str) -> memoryview: ...

    def get_range(self, uri: str, offset: int, length: int) -> memoryview: ...

    def size(self, uri: str) -> int: ...

    def status(self, uri: str) -> FileStatus: ...

    def put(self, uri: str, content: Chunk) -> None: ...

    def delete(self, uri: str) -> None: ...


class Bodies(Protocol):
    def body(self, uri: str, offset: int, length: int | None) -> AsyncGenerator[memoryview]:
        """One GET, of the whole object if there is no length. The answer may come in pieces,
        each of which is valid only until the task next waits."""


class Pieces(Bodies, Protocol):
    kept_bytes: int
    """About the most that it holds of each answer."""
    helpers: int
    """How many further event loops are to share its work."""


class Lister(Protocol):
    page_attempts: int
    """How often a page may be asked for."""
    page_deadlines: int
    """How many deadlines a page may take."""

    def page(self, folder: str, recursive: bool, marker: Marker) -> ListingPage: ...


class Bucket(Protocol):
    """Requests that S3 and Google Cloud Storage take, and Azure does not."""

    def has_objects(self, folder: str) -> bool: ...

    def uploads(self, folder: str, marker: Marker) -> tuple[list[Upload], Marker]:
        """A page of the unfinished uploads below this folder, by URI, and the next marker."""

    def abort(self, uri: str, upload_id: str) -> None: ...

    def delete(self, uri: str) -> None:
        """A plain DELETE, for a store that refuses the form that `Objects.delete` sends."""


class Multipart(Protocol):
    """One upload in parts, with its own retries. The object appears only at `finish`."""

    def add(self, part: bytearray) -> None:
        """Returns once there is room for another. The part must not be changed afterwards."""

    def finish(self) -> None: ...

    def abort(self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Client:
    endpoint: str
    """The S3 endpoint. Empty for Amazon's own, and for other stores."""
    objects: Objects
    bodies: Bodies
    """The cheapest way to get a large answer, which may hold all of it in memory."""
    pieces: Pieces | None
    """Holds only what has just arrived. None where no library can, or no read will need it."""
    names: Lister
    """The fastest way to list."""
    statuses: Lister
    """Lists in bounded memory, with sizes and times, where any library can."""
    try_listing: Callable[[str], object]
    """Lists a folder only to find out whether the credentials may."""
    bucket: Bucket | None
    begin_upload: Callable[[str], Multipart] | None
    """None where objects can only be written whole."""
