"""Which filesystem holds a path, and what the kernel can tell about reads from it."""

import contextlib
import os
import re
from dataclasses import dataclass

from raydlio.config.masking import MASK, strip_userinfo
from raydlio.storage.base import Caching
from raydlio.units import KIB

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
# These add what they fetch to `read_bytes` in /proc/self/io; others may not.
_COUNTED = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "nfs", "nfs4", "overlay"}
# These keep no such count, but take an O_DIRECT read to their servers. Elsewhere O_DIRECT proves
# nothing: a disk's holes are never fetched, and FUSE may keep a cache of its own.
_DIRECT_IS_UNCACHED = {"lustre", "gpfs", "wekafs", "beegfs", "ceph"}
WHERE_DIRECT_IS_UNCACHED = "Lustre, GPFS, Weka, BeeGFS or CephFS"
# Others, such as Lustre, may have a device fill the caller's memory, and then checksum it there.
COPYING = {"ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "nfs", "nfs4"}
# Mounts of an object store, by their type or source. Their rename, if any, copies the file.
_OBJECT_MOUNT = re.compile(
    r"(fuse\.)?(s3fs|rclone|gcsfuse|blobfuse2?|mountpoint-s3|goofys|geesefs|ossfs|cosfs)"
)
_SECRET_OPTION = re.compile(r"(?i)((?:pass|secret|key|token|sas)\w*=)[^,]*")


@dataclass(frozen=True)
class Mount:
    """A line of the mount table, without any secret."""

    source: str = ""
    point: str = ""
    filesystem: str = "unknown"
    options: str = ""

    @property
    def is_fuse(self) -> bool:
        return self.filesystem.startswith("fuse")

    @property
    def is_object_store(self) -> bool:
        return self.is_fuse and any(map(_OBJECT_MOUNT.fullmatch, (self.filesystem, self.source)))

    @property
    def is_mountpoint(self) -> bool:
        """Mountpoint for Amazon S3."""
        return self.is_fuse and "mountpoint-s3" in (self.source, self.filesystem.partition(".")[2])


def mount_of(path: str) -> Mount:
    path = os.path.join(os.path.realpath(path), "")
    found = Mount()
    with open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for line in mounts:
            source, point, filesystem, options = map(unescape, line.split(" ")[:4])
            if path.startswith(os.path.join(point, "")) and len(point) >= len(found.point):
                found = Mount(_masked(source), point, filesystem, _masked(options))
    return found


def filesystem_of(path: str) -> str:
    return mount_of(path).filesystem


def read_ahead_bytes(path: str) -> int | None:
    """The most that the kernel reads ahead in this file. None if it does not tell."""
    device = os.stat(path).st_dev
    name = f"{os.major(device)}:{os.minor(device)}"
    for folder in (f"/sys/class/bdi/{name}", f"/sys/dev/block/{name}/../bdi"):  # Or a partition's.
        with contextlib.suppress(OSError), open(f"{folder}/read_ahead_kb") as setting:
            return int(setting.read()) * KIB
    return None


def unescape(field: str) -> str:
    """The kernel's mount tables give a space as `\\040`."""
    return re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), field)


def _masked(text: str) -> str:
    return _SECRET_OPTION.sub(rf"\1{MASK}", strip_userinfo(text))


def caching_of(filesystem: str, direct: bool = False) -> Caching:
    if filesystem in _IN_MEMORY:
        return "memory"
    if direct and filesystem in _DIRECT_IS_UNCACHED:
        return "uncached"
    return "counted" if filesystem in _COUNTED else "unknown"
