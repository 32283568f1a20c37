"""Which filesystem holds a path, and what the kernel can tell about reads from it."""

import os
import re

from raydlio.storage.base import Caching

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
# These add what they fetch to `read_bytes` in /proc/self/io; others may not.
_COUNTED = {"ext2", "ext3", "ext4", "xfs", "btrfs", "f2fs", "nfs", "nfs4", "overlay"}
# Others, such as Lustre, may have a device fill the caller's memory, and then checksum it there.
COPYING = {"ext2", "ext3", "ext4", "xfs", "btrfs", "tmpfs", "nfs", "nfs4"}


def filesystem_of(path: str) -> str:
    path = os.path.join(os.path.realpath(path), "")
    longest, found = -1, "unknown"
    with open("/proc/self/mounts", errors="surrogateescape") as mounts:
        for line in mounts:
            _, escaped, kind = line.split(" ")[:3]
            point = re.sub(r"\\([0-7]{3})", lambda octal: chr(int(octal[1], 8)), escaped)
            if path.startswith(os.path.join(point, "")) and len(point) >= longest:
                longest, found = len(point), kind
    return found


def caching_of(filesystem: str) -> Caching:
    if filesystem in _IN_MEMORY:
        return "memory"
    return "counted" if filesystem in _COUNTED else "unknown"
