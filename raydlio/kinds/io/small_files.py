"""The metadata test on a rank: a round of small files, and each operation on them.

Each of the peer's files is looked at only once, by `stat` or by `open`, since a second look would
be answered from this host's cache.
"""

from __future__ import annotations

import functools
import itertools
import operator
import os
from collections.abc import Callable, Iterator, Sequence
from time import perf_counter

from raydlio.errors import NotFoundError, StorageError, WrongBytesError
from raydlio.kinds.io.bench import Bench
from raydlio.kinds.io.layout import SMALL_BYTES
from raydlio.kinds.io.names import ON_OBJECTS
from raydlio.rank.burst import Load, Window
from raydlio.rank.pool import for_each
from raydlio.storage.base import Lane
from raydlio.storage.posix import PosixStorage

_PREFIXES, _BATCH = 4, 64
_UNTIMED_THREADS = 16

Call = Callable[[str], object]


class Round:
    """The files that a rank makes and deletes again, and how far each operation has got."""

    def __init__(self, bench: Bench, number: int, depth: int) -> None:
        """There is a folder for each thread: the kernel lets only one at a time change a folder."""
        self.bench, self._number = bench, number
        self.on_files = isinstance(bench.storage, PosixStorage)
        # An odd number, so that every second file is still spread over all.
        self._folders = depth | 1 if self.on_files else _PREFIXES
        self.taken = dict.fromkeys(ON_OBJECTS, 0)
        self._latest: tuple[str, int, Iterator[str]] | None = None

    def make_folders(self) -> None:
        self._untimed("making folders", self.bench.storage.make_folder, self._own_folders())

    def keys(self, operation: str, peer_files: int, most: int) -> Iterator[str]:
        """The next ones. Threads may share the iterator."""
        self.count_taken()
        bench, first = self.bench, self.taken[operation]
        owner = bench.context.rank if operation in ("create", "delete") else bench.peer
        folder, folders = bench.layout.small_folder(owner, self._number), self._folders
        indexes = {
            "create": range(first + most),
            "stat": range(0, peer_files, 2),
            "open": range(peer_files > 1, peer_files, 2),
            "list": range(min(folders, peer_files)),
            "delete": range(self.taken["create"]),
        }[operation][first : first + most]
        if operation == "list":
            keys = [f"{folder}/{index}" for index in indexes]
        else:
            keys = [f"{folder}/{index % folders}/{index}" for index in indexes]
        self._latest = operation, first + len(keys), iter(keys)
        return self._latest[2]

    def count_taken(self) -> None:
        if self._latest:
            operation, stop, pending = self._latest
            self.taken[operation] = stop - operator.length_hint(pending)

    def remove(self) -> None:
        """What `delete` has left. This rank has just made these names, in the run's own folder."""
        storage, layout = self.bench.storage, self.bench.layout
        self.count_taken()
        left = self.keys("delete", 0, self.taken["create"])
        self._untimed("removing files", storage.delete, left)
        self._untimed("removing files", storage.remove_folder, self._own_folders())
        storage.remove_folder(layout.small_folder(self.bench.context.rank, self._number))

    def _own_folders(self) -> Iterator[str]:
        folder = self.bench.layout.small_folder(self.bench.context.rank, self._number)
        return (f"{folder}/{index}" for index in range(self._folders * self.on_files))

    def _untimed(self, phase: str, call: Call, keys: Iterator[str]) -> None:
        def work(key: str, lane: Lane) -> None:
            lane.key, lane.busy_since = key, perf_counter()
            call(key)
            lane.finish(0)

        activity = self.bench.context.activity
        activity.begin(
            phase, 0, [Lane(0) for _ in range(_UNTIMED_THREADS)], self.bench.storage.root
        )
        for_each(keys, work, activity)


class Operation(Load):
    is_read = False

    def __init__(self, files: Round, name: str, keys: Iterator[str]) -> None:
        super().__init__(files.bench.storage)
        self._bench, self._name, self._keys = files.bench, name, keys
        self._listed: list[int] = []
        self._call = (self._on_files() if files.on_files else self._on_objects())[name]
        self._bytes = SMALL_BYTES * (name in ("create", "open") and not files.on_files)

    def work(self, lane: Lane, window: Window) -> None:
        """`Lane.finish` is spelt out here, since a call to it costs a third of a `stat`."""
        call, add_end, add_duration = self._call, window.ends.append, window.durations.append
        size_bytes = self._bytes
        for key in self._keys:
            lane.key = key
            lane.busy_since = began = perf_counter()
            try:
                call(key)
            except (OSError, StorageError) as error:
                self._try_again(error, key, lane, window)
            add_end(now := perf_counter())
            add_duration(took_s := now - began)
            lane.busy_s += took_s
            lane.bytes_read += size_bytes
            lane.requests += 1
            if now > window.deadline:
                break
        lane.busy_since = 0.0

    def end(self, lanes: Sequence[Lane]) -> None:
        """A listing counts as the names that it gave."""
        done = sum(self._listed) if self._name == "list" else sum(lane.requests for lane in lanes)
        self._bench.context.activity.done = done

    def _try_again(self, error: Exception, key: str, lane: Lane, window: Window) -> None:
        for attempt in itertools.count():
            if isinstance(error, FileNotFoundError | NotFoundError) and self._name != "create":
                if attempt and self._name == "delete":  # The attempt that failed did delete it.
                    return
                raise self._bench.lost(self.storage.uri(key), is_own=self._name == "delete")
            if isinstance(error, OSError) and isinstance(self.storage, PosixStorage):
                error = self.storage.explain(error, key, self._name)
            assert isinstance(error, StorageError)
            self._bench.go_past(error, lane, window)
            try:
                self._call(key)
                return
            except (OSError, StorageError) as again:
                error = again

    def _on_files(self) -> dict[str, Call]:
        prefix, listed = os.path.join(self.storage.root, ""), self._listed
        creating, reading = os.O_WRONLY | os.O_CREAT, os.O_RDONLY
        return {
            "create": lambda key: os.close(os.open(prefix + key, creating, 0o666)),
            "stat": lambda key: os.stat(prefix + key),
            "open": lambda key: os.close(os.open(prefix + key, reading)),
            "list": lambda key: listed.append(len(os.listdir(prefix + key))),
            "delete": lambda key: os.unlink(prefix + key),
        }

    def _on_objects(self) -> dict[str, Call]:
        bench, storage, layout = self._bench, self.storage, self._bench.layout

        @functools.lru_cache(maxsize=4)
        def contents(owner: int, batch: int) -> bytes:
            """Of many objects at once, since each call to numpy hands the GIL over."""
            made = bytearray(_BATCH * SMALL_BYTES)
            layout.pattern.fill(memoryview(made), layout.small_position(owner, batch * _BATCH))
            return bytes(made)

        def content_of(owner: int, key: str) -> bytes:
            batch, place = divmod(int(key.rpartition("/")[2]), _BATCH)
            return contents(owner, batch)[place * SMALL_BYTES : (place + 1) * SMALL_BYTES]

        def head(key: str) -> None:
            if storage.size(key) is None:
                raise NotFoundError(key)

        def get(key: str) -> None:
            if storage.read_bytes(key) != content_of(bench.peer, key):
                raise WrongBytesError(
                    f"{storage.uri(key)}: {bench.context.host} read other bytes than "
                    f"{bench.peer_host} wrote there",
                    "The storage changed the object, or returned another. Look in its logs.",
                )

        return {
            "create": lambda key: storage.write(key, (content_of(bench.context.rank, key),)),
            "stat": head,
            "open": get,
            "list": lambda key: self._listed.append(sum(1 for _ in storage.list(key))),
            "delete": storage.delete,
        }
