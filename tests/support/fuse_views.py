"""Writable FUSE views of a folder: `python -m tests.support.fuse_views KIND FOLDER MOUNT_POINT`.

- `caching` keeps names and attributes, and the absence of names, for a minute, as an NFS client
  does. Mount one folder twice to get two clients.
- `mountpoint` has the limits that Mountpoint for Amazon S3 documents, with `--allow-delete`.
- `write-once` has those of its default flags.
- `hanging` stops for good at the first deletion of a data file.
- `capped-N` moves N MB/s, reads and writes together.
"""

import errno
import os
import sys
import tempfile
import time

_CACHE_S = 60
_STAT_FIELDS = ("st_mode", "st_nlink", "st_size", "st_uid", "st_gid", "st_blocks")
_STATVFS_FIELDS = ("f_bsize", "f_frsize", "f_blocks", "f_bfree", "f_bavail")


def refuse(number):
    raise OSError(number, os.strerror(number))


def attributes(path):
    found = os.stat(path)
    return {name: getattr(found, name) for name in _STAT_FIELDS} | {"st_mtime": found.st_mtime_ns}


class Passthrough:
    use_ns = True

    def __init__(self, folder):
        self.folder = folder

    def getattr(self, path, handle=None):
        return attributes(self.folder + path)

    def statfs(self, path):
        return {name: getattr(os.statvfs(self.folder), name) for name in _STATVFS_FIELDS}

    def readdir(self, path, handle):
        return os.listdir(self.folder + path)

    def mkdir(self, path, mode):
        os.mkdir(self.folder + path)

    def rmdir(self, path):
        os.rmdir(self.folder + path)

    def unlink(self, path):
        os.unlink(self.folder + path)

    def rename(self, old, new):
        os.rename(self.folder + old, self.folder + new)

    def create(self, path, mode, info):
        return self.open(path, info)

    def open(self, path, info):
        info.fh = os.open(self.folder + path, info.flags & ~os.O_DIRECT, 0o644)
        return 0

    def read(self, path, size, offset, info):
        return os.pread(info.fh, size, offset)

    def write(self, path, data, offset, info):
        return os.pwrite(info.fh, data, offset)

    def release(self, path, info):
        os.close(info.fh)


class Capped(Passthrough):
    def __init__(self, folder, bytes_per_s):
        super().__init__(folder)
        self._bytes_per_s, self._free_at = bytes_per_s, 0.0

    def read(self, path, size, offset, info):
        self._pass(len(data := super().read(path, size, offset, info)))
        return data

    def write(self, path, data, offset, info):
        self._pass(len(data))
        return super().write(path, data, offset, info)

    def _pass(self, size_bytes):
        """A moment's credit keeps this process's own work from lowering the cap."""
        now = time.monotonic()
        self._free_at = max(self._free_at, now - 0.02) + size_bytes / self._bytes_per_s
        time.sleep(max(0.0, self._free_at - now))


class Hanging(Passthrough):
    def unlink(self, path):
        if path.endswith((".npy", ".pt")):
            time.sleep(86_400)
        super().unlink(path)


class Mountpoint(Passthrough):
    """New files only, written in order. One appears in the folder at its fsync or close."""

    def __init__(self, folder, deletes):
        super().__init__(folder)
        self._deletes = deletes
        self._uploads = {}

    def getattr(self, path, handle=None):
        if upload := self._uploads.get(path):
            return attributes(upload)
        return super().getattr(path)

    def statfs(self, path):
        return {}

    def rename(self, old, new):
        refuse(errno.ENOSYS)

    def unlink(self, path):
        if path in self._uploads or not self._deletes:
            refuse(errno.EPERM)
        super().unlink(path)

    def create(self, path, mode, info):
        info.fh, self._uploads[path] = tempfile.mkstemp(dir=os.path.dirname(self.folder))
        return 0

    def open(self, path, info):
        if path in self._uploads or info.flags & os.O_ACCMODE != os.O_RDONLY:
            refuse(errno.EPERM)
        return super().open(path, info)

    def write(self, path, data, offset, info):
        if path not in self._uploads:
            refuse(errno.EPERM)
        if offset != os.fstat(info.fh).st_size:
            refuse(errno.EINVAL)
        return super().write(path, data, offset, info)

    def flush(self, path, info):
        if upload := self._uploads.pop(path, None):
            os.rename(upload, self.folder + path)

    def fsync(self, path, data_only, info):
        self.flush(path, info)

    def fsyncdir(self, path, data_only, handle):
        refuse(errno.EINVAL)


def main(kind, folder, mount_point):
    os.environ["FUSE_LIBRARY_NAME"] = "fuse3"
    import mfusepy

    if kind == "caching":
        view = Passthrough(folder)
        options = dict.fromkeys(("entry_timeout", "attr_timeout", "negative_timeout"), _CACHE_S)
    elif kind == "hanging":
        view, options = Hanging(folder), {}
    elif kind.startswith("capped-"):
        view, options = Capped(folder, 1e6 * float(kind.partition("-")[2])), {}
    else:
        view = Mountpoint(folder, kind == "mountpoint")
        # Otherwise libfuse turns the unlink of an open file into a rename.
        options = {"fsname": "mountpoint-s3", "hard_remove": True}
    mfusepy.FUSE(view, mount_point, raw_fi=True, foreground=True, nothreads=True, **options)


if __name__ == "__main__":
    main(*sys.argv[1:])
