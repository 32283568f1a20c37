"""A FUSE view of a folder, with the faults that a `Behaviour` sets.

with slow_filesystem(folder, Behaviour(latency_s=0.01)) as storage:
    [mount_point] = storage.addresses
    storage.behave(Behaviour(outage=Spell(at_s=2, for_s=3)))
    storage.requests()

As on a network filesystem, the kernel caches pages and names, and reads ahead. Each mount starts
cold, and is read-only unless `writable`. A test calls `require_fuse()` first.
"""

import contextlib
import os
import shutil
import stat
import subprocess
import tempfile
import threading
from pathlib import Path

import psutil

from tests.support.delays import Delays, answer, served
from tests.support.fuse_views import Passthrough, attributes
from tests.support.processes import descends_from, raise_priority

MISSING = "FUSE is not usable: install fuse3, and allow this user to open /dev/fuse"
_IN_FLIGHT = 1024  # The defaults of libfuse and of the kernel allow only about ten.
_FOREVER_S = 86_400
_WRITABLE_CACHE_S = 1  # So that a lost file is soon seen to be gone.
_STAT_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_blocks")


def fuse_is_usable():
    return bool(shutil.which("fusermount3")) and os.access("/dev/fuse", os.R_OK | os.W_OK)


def require_fuse():
    import pytest

    if not fuse_is_usable():
        (pytest.fail if os.environ.get("CI") else pytest.skip)(MISSING)


@contextlib.contextmanager
def slow_filesystem(folder, behaviour, *, writable=False, remote=False, at=None):
    """A `remote` server runs at high priority, so that busy clients do not slow it."""
    mount_point = os.path.abspath(at) if at else tempfile.mkdtemp(prefix="slow-")
    try:
        folder = Path(folder).absolute()
        with served(_serve, folder, mount_point, behaviour, writable, remote) as storage:
            yield storage
    finally:
        unmount(mount_point)
        if not at:
            os.rmdir(mount_point)


def unmount(mount_point):
    subprocess.run(["fusermount3", "-u", "-z", "-q", mount_point], check=False)


def _serve(pipe, folder, mount_point, behaviour, writable, remote):
    os.environ["FUSE_LIBRARY_NAME"] = "fuse3"
    import mfusepy

    def control():
        answer(pipe, [mount_point], operations)
        unmount(mount_point)

    if remote:
        raise_priority()
    kind, cache_s = (_Writable, _WRITABLE_CACHE_S) if writable else (_Operations, _FOREVER_S)
    operations = kind(folder, behaviour, control, mfusepy.fuse_get_context)
    mfusepy.FUSE(
        operations,
        mount_point,
        raw_fi=True,
        foreground=True,
        ro=not writable,
        fsname="slow",
        max_threads=_IN_FLIGHT,
        max_idle_threads=_IN_FLIGHT,
        entry_timeout=cache_s,
        attr_timeout=cache_s,
    )


class _Operations:
    use_ns = True

    def __init__(self, folder, behaviour, control, context):
        self._folder, self._control, self._context = folder, control, context
        self._delays = Delays(behaviour)
        self.requests, self.harm = self._delays.requests, self._delays.harm
        self.behave = self._delays.behave
        self._open, self._cached = {}, set()

    def forget(self):
        self._delays.forget(keep={key for key, *_ in list(self._open.values())})
        self._cached.clear()

    def init_with_config(self, connection, config):
        connection.max_background = connection.congestion_threshold = _IN_FLIGHT
        threading.Thread(target=self._control, daemon=True).start()

    def getattr(self, path, handle=None):
        found = os.stat(f"{self._folder}{path}")
        if stat.S_ISREG(found.st_mode):
            self._delays.look_up("stat", path[1:])
        return {name: getattr(found, name) for name in _STAT_FIELDS}

    def readdir(self, path, handle):
        with os.scandir(f"{self._folder}{path}") as entries:
            # With each entry's type, or a listing would have to look every file up.
            return [(each.name, {"st_mode": each.stat().st_mode}, 0) for each in entries]

    def open(self, path, info):
        key, behaviour, thread_id = path[1:], self._delays.behaviour, self._context()[2]
        client = _client(thread_id) if behaviour.slow_client_s else 0
        self._delays.look_up("open", key)
        info.keep_cache = key in self._cached
        if info.flags & os.O_ACCMODE == os.O_RDONLY:
            self._cached.add(key)
        info.fh = os.open(f"{self._folder}{path}", info.flags & ~os.O_DIRECT, 0o644)
        self._open[info.fh] = key, client, descends_from(thread_id, behaviour.slow_host_pid)
        return 0

    def read(self, path, size, offset, info):
        key, *client = self._open[info.fh]
        data = os.pread(info.fh, size, offset)
        self._delays.read(key, offset, len(data), *client)
        return self._delays.damager.as_read(key, offset, data, os.fstat(info.fh).st_size)

    def release(self, path, info):
        del self._open[info.fh]
        os.close(info.fh)
        return 0


class _Writable(_Operations, Passthrough):
    """A hidden name is a temporary one: such a file is lost only once it has been renamed."""

    def __init__(self, folder, *arguments):
        super().__init__(folder, *arguments)
        self.folder = str(folder)
        self._losses = {}
        """By path, for files that are being written: `gone`, `zeros` or None."""

    def getattr(self, path, handle=None):
        if not handle and not os.path.isdir(self.folder + path):
            self._delays.look_up("stat", path[1:])
        return attributes(self.folder + path)

    def readdir(self, path, handle):
        with os.scandir(self.folder + path) as entries:
            kinds = {True: stat.S_IFDIR, False: stat.S_IFREG}
            return [(each.name, {"st_mode": kinds[each.is_dir()]}, 0) for each in entries]

    def truncate(self, path, length, handle=None):
        os.truncate(self.folder + path, length)

    def write(self, path, data, offset, info):
        key, *client = self._open[info.fh]
        self._delays.write(key, offset, len(data), *client)
        damager = self._delays.damager
        if path not in self._losses and damager.counts(len(data)):
            self._losses[path] = damager.loss()
        is_dropped = self._losses.get(path)
        return os.pwrite(info.fh, bytes(len(data)) if is_dropped else data, offset)

    def release(self, path, info):
        if path and not os.path.basename(path).startswith("."):
            self._settle(path, self._losses.pop(path, None))
        return super().release(path, info)

    def mkdir(self, path, mode):
        self._delays.look_up("mkdir", path[1:])
        super().mkdir(path, mode)

    def fsync(self, path, data_only, info):
        self._delays.look_up("sync", self._open[info.fh][0])

    def rename(self, old, new):
        self._delays.look_up("rename", new[1:])
        super().rename(old, new)
        self._cached.discard(new[1:])
        self._settle(new, self._losses.pop(old, None))

    def _settle(self, path, loss):
        if loss:
            self._delays.damager.note(path[1:])
        if loss == "gone":
            os.unlink(self.folder + path)


def _client(thread_id):
    """The thread's process. A DataLoader's worker counts as the process that it works for."""
    status = Path(f"/proc/{thread_id}/status").read_text()
    process = psutil.Process(int(status.partition("Tgid:")[2].split()[0]))
    return process.ppid() if process.name() == "pt_data_worker" else process.pid
