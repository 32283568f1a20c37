"""Folders on any mounted filesystem, through the page cache or with O_DIRECT."""

from __future__ import annotations

import contextlib
import ctypes
import errno
import functools
import mmap
import os
import shutil
import stat
import threading
from collections.abc import Callable, Iterable, Iterator
from itertools import starmap
from time import perf_counter

from raydlio.errors import FullError, NotFoundError, StorageError
from raydlio.storage import page_cache
from raydlio.storage.base import (
    ALIGNMENT,
    KEPT_OF_FILE_BYTES,
    ONE_WRITER,
    PROBED,
    RESTORE,
    Caching,
    Capabilities,
    Chunk,
    FileStatus,
    Lane,
    ReplacedError,
    Source,
    Span,
    Storage,
    StorageOptions,
    Witness,
    WriteRaceError,
    byte_view,
    is_partial,
    partial_name,
)
from raydlio.storage.cached_opens import CachedOpens
from raydlio.storage.folders import UNSUPPORTED, look_again, make_folders, probe
from raydlio.storage.memory_file import memory_file
from raydlio.storage.mounts import COPYING, caching_of, filesystem_of, mount_of
from raydlio.units import KIB, MIB

_FOLD_BYTES = 256 * KIB
_FOLD_FROM_BYTES = 2 * _FOLD_BYTES
_FAULT_AROUND_BYTES = 2 * MIB  # The most that one fault maps, on a boundary of this size.
_MAX_PARTS = 1000  # One call takes 1,024 buffers.
_ONLY_IF_CACHED = getattr(os, "RWF_NOWAIT", 0)  # A Python built on an old libc lacks it.
_WRITE_ONCE = (
    "This mount does not allow deleting. Use a new folder, or mount it again with that allowed "
    "(Mountpoint for S3: --allow-delete)."
)
_HINTS = {
    errno.ENOSPC: "Free some space, or use a larger filesystem.",
    errno.EDQUOT: "Free some space, or have the quota raised.",
    errno.EACCES: "Give the user that runs Ray on this host access, or use another folder.",
    errno.EROFS: "Use a folder that is mounted for writing.",
    errno.EMFILE: "Raise the open-file limit (`ulimit -n`), or lower reader.read_threads.",
    errno.ENOTDIR: "Name a folder, not a file.",
    errno.EEXIST: "Name a folder, not a file.",
}

# Only root may list the first. The others show old copies of the files: on NetApp, Isilon and
# VAST; on GPFS and Weka; on CephFS; and on ZFS.
NEVER_ENTERED = frozenset(("lost+found", ".snapshot", ".snapshots", ".snap", ".zfs"))
_ABSENT = (FileNotFoundError, NotADirectoryError)

_probing = threading.Lock()


class PosixSource(Source):
    __slots__ = (
        "_block_bytes",
        "_close_may_wait",
        "_fd",
        "_folded_bytes",
        "_mapping",
        "_size",
        "_skims",
    )
    storage: PosixStorage

    def __init__(self, storage: PosixStorage, key: str, lane: Lane) -> None:
        self.storage, self.lane = storage, lane
        self.key = lane.key = key
        self._skims, self._block_bytes, self.witness = False, 0, None
        self._mapping: mmap.mmap | None = None
        lane.lookups += 1
        lane.busy_since = perf_counter()
        opens = storage.cached_opens if lane.before_waiting else None
        if opens and (opened := opens.open(key)):
            (self._fd, self._size), self._close_may_wait = opened, False
        else:
            self._close_may_wait = opens is not None
            if opens:
                self._may_wait()
            try:
                self._fd = fd = os.open(storage.prefix + key, storage.read_flags)
            except OSError as error:
                raise storage.explain(error, key, "open") from None
            try:
                # A seek costs Python far less, but with O_DIRECT makes NFS ask its server again.
                self._size = (
                    os.fstat(fd).st_size if storage.direct else os.lseek(fd, 0, os.SEEK_END)
                )
            except OSError as error:
                self.close()
                raise storage.explain(error, key, "open") from None
        lane.busy_since = 0.0
        if lane.before_waiting:
            lane.tells_of_waits = bool(_ONLY_IF_CACHED) and not storage.direct

    @property
    def size(self) -> int:
        return self._size

    def skimmed(self, start: int = 0) -> Iterator[memoryview]:
        size = self._size
        if not start and 0 < size <= _FOLD_FROM_BYTES and size <= self.lane.request_bytes:
            return iter((self.read(0, size),))  # Spares each small file a generator.
        if self.witness and self.witness.needs_whole_reads:
            return self.chunks(start)
        folds = self.storage.copies(self._fd, self.key)
        return self._folded_chunks(start) if folds else self.chunks(start)

    def drained(self, start: int, stop: int) -> Iterator[int]:
        is_large = min(stop - start, self.lane.request_bytes) > _FOLD_FROM_BYTES
        is_seen_whole = self.witness and self.witness.needs_whole_reads
        if is_large and not is_seen_whole and self.storage.copies(self._fd, self.key):
            return starmap(self._drain, self._requests(start, stop))
        return super().drained(start, stop)

    def _drain(self, offset: int, length: int) -> int:
        """One request, of which only the first page of each part is kept."""
        whole = length - length % (self._block_bytes or 1)
        part = _part_bytes(whole)
        room = memoryview(bytearray((whole // part + 1) * ALIGNMENT + part))
        parts = [
            room[number * ALIGNMENT :][: min(part, whole - at)]
            for number, at in enumerate(range(0, whole, part))
        ]
        self.lane.busy_since = perf_counter()
        self._may_wait()
        with self.storage._explained(self.key, "read"):
            got = kept = os.preadv(self._fd, parts, offset) if parts else 0
            size = self._block_bytes or part
            while got < length and (more := len(os.pread(self._fd, size, offset + got))):
                got = min(length, got + more)
        self.lane.finish(got)
        if got != length:
            raise self.damaged(f"read {got:,} of {length:,} bytes at offset {offset:,}")
        if self.witness:
            self.witness.see_pages(self.key, offset, room[: kept // part * ALIGNMENT], part)
        return length

    def _folded_chunks(self, start: int) -> Iterator[memoryview]:
        witness, self.witness = self.witness, None
        self._skims, self._folded_bytes = True, 0
        try:
            for view in self.chunks(start):
                if witness:
                    self._show_kept(witness, start, view)
                start += len(view)
                yield view
        finally:
            self.witness, self._skims = witness, False

    def _show_kept(self, witness: Witness, offset: int, view: memoryview) -> None:
        folded_bytes, self._folded_bytes = self._folded_bytes, 0
        if not folded_bytes:
            witness.see(self.key, offset, view)
        elif folded_bytes == len(view):  # The rest of a short read may land on the pages kept.
            part = _part_bytes(len(view))
            parts, rest = divmod(len(view) - ALIGNMENT, part)
            pages = view[: (parts + (rest >= ALIGNMENT)) * ALIGNMENT]
            witness.see_pages(self.key, offset, pages, part)

    def _fetch(self, offset: int, length: int) -> memoryview:
        skip, span = 0, length
        if self.storage.direct:
            skip = offset % ALIGNMENT
            span = -(-(skip + length) // ALIGNMENT) * ALIGNMENT
            offset -= skip
        view = self.lane.buffer(span)[:span]
        try:
            if self._block_bytes:
                return self._fetch_blocks(view, offset)
            got = more = self._fetch_cached(view, offset) if self.lane.tells_of_waits else 0
            if not got and offset < self._size:
                if self._skims and span > _FOLD_FROM_BYTES:
                    got = more = self._fetch_folded(view, offset)
                else:
                    got = more = os.preadv(self._fd, (view,), offset)
            # Linux moves under 2 GiB in one call, and some filesystems less.
            while got < skip + length and more and offset + got < self._size:
                got += (more := os.preadv(self._fd, (view[got:],), offset + got))
        except OSError as error:
            raise self.storage.explain(error, self.key, "read") from None
        return view if got == span == length else view[skip : min(got, skip + length)]

    def _fetch_folded(self, view: memoryview, offset: int) -> int:
        """Returns how many bytes were read."""
        self._folded_bytes = os.preadv(self._fd, _folded(view), offset)
        return self._folded_bytes

    def _fetch_cached(self, view: memoryview, offset: int) -> int:
        """Read the leading bytes that are cached, without blocking. Returns how many."""
        lane, got = self.lane, 0
        try:
            got = os.preadv(self._fd, (view,), offset, _ONLY_IF_CACHED)
        except OSError as error:
            lane.tells_of_waits = error.errno == errno.EAGAIN  # FUSE, for one, cannot tell.
        if got < len(view):
            self._may_wait()
        return got

    def _may_wait(self) -> None:
        if self.lane.before_waiting:
            self.lane.before_waiting()

    def _fetch_blocks(self, view: memoryview, offset: int) -> memoryview:
        got, whole = 0, len(view) - len(view) % self._block_bytes
        while got < whole and (more := os.preadv(self._fd, (view[got:whole],), offset + got)):
            got += more
        while got < len(view) and (block := os.pread(self._fd, self._block_bytes, offset + got)):
            rest = block[: len(view) - got]
            view[got : got + len(rest)] = rest
            got += len(rest)
        return view[:got]

    def touch(self, spans: Iterable[Span]) -> Iterator[None]:
        if self.storage.direct or not self._size:
            yield from super().touch(spans)
            return
        with (
            self.storage._explained(self.key, "read"),
            open(memory_file("raydlio"), "wb", buffering=0) as scratch,
        ):
            if (mapping := self._mapping) is None:
                mapping = self._mapping = mmap.mmap(self._fd, 0, mmap.MAP_PRIVATE, mmap.PROT_READ)
            for start, stop, *strides in spans:
                if stop > self._size:
                    raise self.damaged(f"has {self._size:,} bytes, but should have {stop:,}")
                self.lane.busy_since = perf_counter()
                width, step = strides or (stop - start, stop - start or 1)
                rows = range(start, stop, step)
                _fault_in(mapping, rows, width, scratch.fileno())
                self.lane.finish(len(rows) * width)
                if self.witness:  # Any other bytes would be faults of its own.
                    with memoryview(mapping)[start : start + width] as view:
                        self.witness.see(self.key, start, view)
                # The pages stay cached, but add nothing to this process, and can be evicted.
                low = start - start % _FAULT_AROUND_BYTES
                mapping.madvise(mmap.MADV_DONTNEED, low, stop - low + -stop % _FAULT_AROUND_BYTES)
                yield

    def expect_sequential(self) -> None:
        with self.storage._explained(self.key, "read"):
            os.posix_fadvise(self._fd, 0, 0, os.POSIX_FADV_SEQUENTIAL)

    def read_in_blocks(self) -> None:
        if not self.storage.direct:
            with self.storage._explained(self.key, "open"):
                self._block_bytes = os.fstat(self._fd).st_blksize

    def evict(self) -> None:
        self.lane.busy_since = perf_counter()
        try:
            page_cache.drop(self._fd)
        except OSError as error:
            raise self.storage.explain(error, self.key, "evict") from None
        self.lane.busy_since = 0.0

    def release(self) -> None:
        if not self.storage.direct:
            page_cache.DROPPER.drop(self._fd, self._size)

    def cached_share(self) -> float | None:
        return page_cache.cached_share(self._fd, self._size)

    def close(self) -> None:
        if self._mapping is not None:
            self._mapping.close()
        if self._close_may_wait:
            self._may_wait()
        os.close(self._fd)


class PosixStorage(Storage):
    evicts = True

    def __init__(self, root: str, options: StorageOptions) -> None:
        super().__init__(root, options)
        self.prefix = os.path.join(root, "")
        self.direct = options.direct
        self._copying: dict[int, bool] = {}
        self.cached_opens: CachedOpens | None = None
        self.read_flags = os.O_RDONLY | (os.O_DIRECT if options.direct else 0)

    def open(self, key: str, lane: Lane) -> Source:
        return PosixSource(self, key, lane)

    def tell_of_waits(self) -> bool:
        if _ONLY_IF_CACHED and not self.direct:
            self.cached_opens = CachedOpens.below(self.root)
        return self.cached_opens is not None

    def copies(self, fd: int, key: str) -> bool:
        """Whether reads of this file are plain copies by the CPU. A link may lead to any mount."""
        if self.direct:
            return False
        with self._explained(key, "read"):
            device = os.fstat(fd).st_dev
        if device not in self._copying:
            self._copying[device] = filesystem_of(self.prefix + key) in COPYING
        return self._copying[device]

    def capabilities(self) -> Capabilities:
        with _probing:
            if self.root not in PROBED:
                with self._explained("", "write in"):
                    PROBED[self.root] = probe(self.root)
        return PROBED[self.root]

    @functools.cached_property
    def writes_in_place(self) -> bool:
        may_time_a_copy = self.options.timed_writes and mount_of(self.root).is_fuse
        return self.options.plain_writes or may_time_a_copy or not self.capabilities().atomic_writes

    def write(self, key: str, chunks: Iterable[Chunk], *, sync: bool = False) -> int:
        path, in_place = self.prefix + key, self.writes_in_place
        folder = os.path.dirname(path)
        written_path = path if in_place else f"{folder}/{partial_name()}"
        sync = sync and self.capabilities().fsync
        with self._explained(key, "write"):
            fd = self._create(written_path)
            try:
                try:
                    size_bytes = self._write_chunks(fd, chunks, sync)
                finally:
                    os.close(fd)
                if not in_place:
                    self._rename(written_path, path)
            except BaseException:
                with contextlib.suppress(OSError):
                    os.unlink(written_path)
                raise
            if sync and not self.options.plain_writes:
                _sync_folder(folder)
        return size_bytes

    def rename(self, key: str, new_key: str) -> None:
        with self._explained(key, "rename"):
            os.rename(self.prefix + key, self.prefix + new_key)

    def buffer_bytes(self) -> int:
        with self._explained("", "look up"):
            return max(ALIGNMENT, os.stat(self.root).st_blksize)

    def _create(self, path: str) -> int:
        flags = os.O_WRONLY | os.O_CREAT | (os.O_DIRECT if self.options.direct_writes else 0)
        try:
            try:
                return os.open(path, flags | os.O_EXCL, 0o666)
            except FileNotFoundError:
                make_folders(os.path.dirname(path))
                return os.open(path, flags | os.O_EXCL, 0o666)
        except FileExistsError:
            self._clear_name(path)
        return os.open(path, flags | os.O_TRUNC, 0o666)

    def _rename(self, written_path: str, path: str) -> None:
        try:
            os.rename(written_path, path)
        except FileExistsError:  # Not every filesystem's rename replaces.
            self._clear_name(path)
            try:
                os.rename(written_path, path)
            except FileExistsError:
                raise _lost_race(path) from None

    def _clear_name(self, path: str) -> None:
        if self.options.shared_names:
            raise _lost_race(path) from None
        if not self.capabilities().replaces:
            raise StorageError(f"cannot replace {path}: it exists", _WRITE_ONCE) from None
        # Deleting first also rids this host of a cached entry for a file that is gone.
        if self.capabilities().delete:
            with contextlib.suppress(FileNotFoundError):
                os.unlink(path)

    def _write_chunks(self, fd: int, chunks: Iterable[Chunk], sync: bool) -> int:
        """Writes strictly in order, and nothing after the fsync: some mounts allow no more."""
        if direct := self.options.direct_writes:
            from raydlio.storage.direct_writes import aligned

            chunks = aligned(fd, chunks)
        size_bytes, behind = 0, page_cache.WriteBehind(fd)
        for chunk in chunks:
            size_bytes += _write_all(fd, chunk)
            if self.options.large_writes and not direct:
                behind.written(size_bytes)
        if sync:
            os.fsync(fd)
        # The dropper keeps the file open, and an object store's mount may upload it only then.
        if self.options.drops_written and not self.writes_in_place:
            small_too = self.options.drops_small_files
            page_cache.DROPPER.drop(fd, size_bytes, written=True, small_too=small_too)
        return size_bytes

    def size(self, key: str) -> int | None:
        with self._explained(key, "look up"), contextlib.suppress(FileNotFoundError):
            return os.stat(self.prefix + key).st_size
        return None

    def status(self, key: str) -> FileStatus | None:
        with self._explained(key, "look up"), contextlib.suppress(*_ABSENT):
            found = os.lstat(self.prefix + key)
            return FileStatus(found.st_size, found.st_mtime or None, stat.S_ISREG(found.st_mode))
        return None

    def list(self, folder: str = "") -> Iterator[str]:
        return (key for key in self._walk(folder, as_reader=True) if not is_partial(key))

    def walk(self, folder: str = "") -> Iterator[tuple[str, FileStatus | None]]:
        if not (folder and os.path.islink(self.prefix + folder)):
            yield from ((key, None) for key in self._walk(folder, as_reader=False))

    def delete(self, key: str) -> None:
        with self._explained(key, "delete"), contextlib.suppress(FileNotFoundError):
            os.unlink(self.prefix + key)

    def check(self, *, writing: bool) -> None:
        if writing:
            PROBED.pop(self.root, None)
            self.capabilities()
        elif not os.path.exists(self.root):
            raise NotFoundError(
                f"{self.root}: no such folder",
                "Check the path and that this host mounts it, or run `raydlio datagen` first.",
            )
        else:
            with self._explained("", "list"):
                os.scandir(self.root).close()

    def evict(self, key: str, lane: Lane) -> None:
        with PosixSource(self, key, lane) as source:
            if not source.size:
                raise source.damaged("the file is empty")
            source.evict()

    def settle(self) -> None:
        with self._explained("", "flush"):
            page_cache.DROPPER.wait()

    def look_again(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            look_again(self.prefix + folder)

    def make_folder(self, folder: str) -> None:
        with self._explained(folder, "make"):
            make_folders(self.prefix + folder)

    def remove_folder(self, folder: str) -> None:
        with contextlib.suppress(OSError):
            os.rmdir(self.prefix + folder)

    def remove_empty_folders(self, folder: str, may_go: Callable[[str], bool]) -> None:
        if folder and (not may_go(folder) or os.path.islink(self.prefix + folder)):
            return
        with contextlib.suppress(OSError), os.scandir(self.prefix + folder) as entries:
            for name in [entry.name for entry in entries if entry.is_dir()]:
                if name not in NEVER_ENTERED:
                    self.remove_empty_folders(os.path.join(folder, name), may_go)
        if folder:
            self.remove_folder(folder)

    def flush(self) -> None:
        self.settle()
        with self._explained("", "flush"), _opened(self.root) as fd:
            if ctypes.CDLL(None, use_errno=True).syncfs(fd):
                raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))

    def free_bytes(self) -> int | None:
        with self._explained("", "ask the free space of"):
            usage = shutil.disk_usage(self.root)
        return usage.free if usage.total else None  # Some FUSE mounts report no size at all.

    def free_files(self) -> int | None:
        with self._explained("", "ask the free space of"):
            status = os.statvfs(self.root)
        # CephFS has no limit, and gives -1. FUSE mounts make the figure up: rclone's is 0.
        is_known = 0 <= status.f_favail <= status.f_files and status.f_files
        return status.f_favail if is_known and not mount_of(self.root).is_fuse else None

    def kept_bytes(self) -> int | None:
        folds = not self.direct and filesystem_of(self.root) in COPYING
        return KEPT_OF_FILE_BYTES if folds else None

    def caching(self) -> Caching:
        return caching_of(filesystem_of(self.root), self.direct)

    def explain(self, error: OSError, key: str, action: str) -> StorageError:
        uri = self.uri(key)
        if error.errno == errno.ENOENT and action == "open":
            return NotFoundError(f"{uri}: the file is missing", RESTORE)
        if error.errno == errno.EINVAL and self.options.direct_writes and action == "write":
            return StorageError(
                f"{uri}: its filesystem ({filesystem_of(self.root)}) refuses O_DIRECT",
                "Leave out --o-direct, direct_fs or direct://, or use another filesystem.",
            )
        if error.errno == errno.EINVAL and self.direct and action in ("open", "read"):
            return StorageError(
                f"{uri}: its filesystem ({filesystem_of(self.root)}) refuses O_DIRECT",
                "Set reader.odirect=false, or use a filesystem that supports direct I/O.",
            )
        if action == "delete" and not PROBED.get(self.root, Capabilities()).delete:
            return StorageError(f"cannot delete {uri}: {error.strerror}", _WRITE_ONCE)
        # Mountpoint for S3 bars a file until its writer closes it, and may bar all deleting.
        barred = ("open", "write", "delete") if self.root in PROBED else ("open",)
        if error.errno == errno.EPERM and action in barred and mount_of(self.root).is_mountpoint:
            return WriteRaceError(f"cannot {action} {uri}: it is still being written", ONE_WRITER)
        if error.errno == errno.ESTALE and action in ("open", "evict", "read"):
            return ReplacedError(
                f"cannot {action} {uri}: {error.strerror}",
                "Another host may have replaced or deleted it. If none did, check the mount.",
            )
        hint = _HINTS.get(error.errno or 0, "Check the mount and the kernel log on this host.")
        kind = FullError if error.errno in (errno.ENOSPC, errno.EDQUOT) else StorageError
        return kind(f"cannot {action} {uri}: {error.strerror or error}", hint)

    @contextlib.contextmanager
    def _explained(self, key: str, action: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise self.explain(error, key, action) from None

    def _walk(self, folder: str, *, as_reader: bool) -> Iterator[str]:
        """With `as_reader`, follow links to folders (but not loops), and fail on a folder that this
        user may not list. Without, follow no link and skip such folders."""
        pending = [folder.strip("/")]
        seen: set[tuple[int, int]] = set()
        passed_over = (FileNotFoundError,) if as_reader else (*_ABSENT, PermissionError)
        while pending:
            folder = pending.pop()
            with self._explained(folder, "list"), contextlib.suppress(*passed_over):
                if as_reader:
                    status = os.stat(self.prefix + folder)
                    if (status.st_dev, status.st_ino) in seen:
                        continue
                    seen.add((status.st_dev, status.st_ino))
                with os.scandir(self.prefix + folder) as entries:
                    for entry in entries:
                        key = f"{folder}/{entry.name}" if folder else entry.name
                        if not entry.is_dir(follow_symlinks=as_reader):
                            yield key
                        elif entry.name not in NEVER_ENTERED:
                            pending.append(key)


def _fault_in(mapping: mmap.mmap, rows: range, width: int, scratch_fd: int) -> None:
    """Copies so many bytes from each of these offsets, in order.

    A fault inside a system call frees the GIL, and fails with an error, not SIGBUS.
    """
    copied, parts = 0, list[memoryview]()
    with memoryview(mapping) as whole:
        try:
            while copied < len(rows) * width:
                done, within = divmod(copied, width)
                parts = [whole[at : at + width] for at in rows[done : done + _MAX_PARTS]]
                parts[0] = parts[0][within:]
                copied += os.pwritev(scratch_fd, parts, 0)
        except OSError as error:  # A page that cannot be read is a "bad address".
            number = errno.EIO if error.errno == errno.EFAULT else error.errno or errno.EIO
            raise OSError(number, os.strerror(number)) from None
        finally:
            parts.clear()  # An error's traceback would keep them, and so the mapping, open.


def _folded(view: memoryview) -> list[memoryview]:
    """Buffers for one `preadv` that keep the read's last page, and the first page of each part.

    Each part lands one page after the one before it, and so overwrites the rest of that. The kernel
    still copies each byte, but into the CPU's cache, which takes a third less time.
    """
    part = _part_bytes(len(view))
    parts, rest = divmod(len(view) - ALIGNMENT, part)
    last = parts * ALIGNMENT
    whole_parts = [view[at : at + part] for at in range(0, last, ALIGNMENT)]
    return [*whole_parts, view[last : last + rest], view[-ALIGNMENT:]]


def _part_bytes(read_bytes: int) -> int:
    return max(_FOLD_BYTES, -(-read_bytes // _MAX_PARTS))


def _lost_race(path: str) -> WriteRaceError:
    return WriteRaceError(f"cannot write {path}: another writer was there first", ONE_WRITER)


def _sync_folder(folder: str) -> None:
    try:
        with _opened(folder) as fd:
            os.fsync(fd)
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise


def _write_all(fd: int, chunk: Chunk) -> int:
    view = byte_view(chunk)
    done = 0
    while done < len(view):
        done += os.write(fd, view[done:])
    return done


@contextlib.contextmanager
def _opened(folder: str) -> Iterator[int]:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        yield fd
    finally:
        os.close(fd)
