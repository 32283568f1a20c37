"""On each host's first rank: keeps a loader's files out of the page cache, between its epochs.

To evict a file is to open it, which warms its metadata. So only the files that were opened anyway
are evicted, and all of them only if a small sample shows the need, or nothing can tell.
"""

from __future__ import annotations

import contextlib
import heapq
import itertools
import os
import posixpath
import zlib
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor

from raydlio.dataset.own.catalog import listed
from raydlio.dataset.own.globs import matcher
from raydlio.errors import UsageError
from raydlio.kinds.training.user_loader.opened_files import MOST_FOLDERS, OpenedFiles
from raydlio.rank.context import RankContext
from raydlio.rank.storage import FLUSH_PATIENCE, flush_storage
from raydlio.storage.base import Lane

_FIRST_FILES, _SCATTERED_FILES = 8, 32  # A short job that does not shuffle reads only the first.
_WARM_SHARE = 0.05
_THREADS, _KEYS_AT_ONCE = 16, 1024
_PHASE = "evicting the loader's files"


class _Files:
    def __init__(self, context: RankContext, location: str, pattern: str | None) -> None:
        if os.path.isfile(location):
            location, pattern = os.path.split(location)
        self._context, self._pattern = context, pattern
        self.storage = context.open_storage(location)
        folders, first, scattered = set[str](), list[str](), list[str]()
        for keys in _in_chunks(self.all_keys()):
            first = heapq.nsmallest(_FIRST_FILES, first + keys)
            scattered = heapq.nsmallest(_SCATTERED_FILES, scattered + keys, key=_checksum)
            if len(folders) <= MOST_FOLDERS:
                folders.update(map(posixpath.dirname, keys))
        self.sample = sorted({*first, *scattered})
        # Opening a link shows only in the folder of its target.
        has_links = any(os.path.islink(os.path.join(location, key)) for key in self.sample)
        self._folders = None if has_links or len(folders) > MOST_FOLDERS else folders
        self._opened: OpenedFiles | None = None

    def watch(self) -> None:
        if self._folders is not None:
            self._opened = OpenedFiles(self.storage.root, self._folders)

    def stop_watching(self) -> None:
        if self._opened:
            self._opened.close()

    def all_keys(self) -> Iterator[str]:
        """As far as they can be listed. The loader or the comparison names what is wrong."""
        with contextlib.suppress(UsageError):
            yield from listed(self.storage, self._pattern, self._context.activity)

    def opened_keys(self) -> Iterable[str] | None:
        keys = self._opened.keys() if self._opened else None
        return filter(matcher(self._pattern), keys) if keys and self._pattern else keys

    def is_warm(self) -> bool | None:
        """By the sample's files or by its bytes. None if the kernel does not tell."""
        seen: list[tuple[float | None, int]] = []
        for key in self.sample:
            with contextlib.suppress(UsageError), self.storage.open(key, Lane(0)) as source:
                seen += [(source.cached_share(), source.size)] if source.size else []
            self._context.activity.done += 1
        known = [(share, size) for share, size in seen if share is not None]
        if len(known) < len(seen):
            return None
        by_files = sum(share for share, _ in known) > _WARM_SHARE * len(known)
        return by_files or sum((share - _WARM_SHARE) * size for share, size in known) > 0

    def evict(self, keys: Iterable[str]) -> int:
        """Returns how many there were. It shows no lanes, whose requests would count as timed."""
        activity, count = self._context.activity, 0
        with ThreadPoolExecutor(_THREADS, "evicting") as pool:
            for chunk in _in_chunks(keys):
                activity.rest(FLUSH_PATIENCE * self._context.stall_timeout_s)
                count += len(list(pool.map(self._evict, chunk)))
                activity.done += len(chunk)
        return count

    def _evict(self, key: str) -> None:
        with contextlib.suppress(UsageError):  # It is empty or gone, or not this user's to read.
            self.storage.evict(key, Lane(0))


def begin(context: RankContext, location: str, pattern: str | None) -> int:
    """Before the loader is imported. Returns the number of files, if all had to be opened."""
    context.activity.begin(_PHASE, root=location)
    files = context.state[_Files] = _Files(context, location, pattern)
    opened = 0
    if files.is_warm() is False:
        files.evict(files.sample)
    else:
        with contextlib.suppress(UsageError):  # Files that were just written cannot be evicted.
            flush_storage(context, files.storage)
        context.activity.begin(_PHASE, root=location)
        opened = files.evict(files.all_keys())
    files.watch()
    return opened


def evict_read(context: RankContext) -> int:
    """After an epoch. Returns as `begin` does."""
    files: _Files = context.state[_Files]
    context.activity.begin(_PHASE, root=files.storage.root)
    if (keys := files.opened_keys()) is None:
        return files.evict(files.all_keys())
    files.evict(keys)
    return 0


def end(context: RankContext) -> int:
    """After a run. Returns as `begin` does."""
    opened = evict_read(context)
    context.state.pop(_Files).stop_watching()
    return opened


def _in_chunks(keys: Iterable[str]) -> Iterator[list[str]]:
    pending = iter(keys)
    while chunk := list(itertools.islice(pending, _KEYS_AT_ONCE)):
        yield chunk


def _checksum(key: str) -> int:
    return zlib.crc32(os.fsencode(key))
