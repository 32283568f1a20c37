"""Makes folders on a mount, and finds out what one can do by trying each operation on a file.

A network filesystem's clients cache which names exist and which do not.
"""

from __future__ import annotations

import errno
import io
import os
from collections.abc import Callable

from raydlio.storage.base import Capabilities, partial_name
from raydlio.storage.mounts import mount_of

# How filesystems refuse an operation that they lack. Any other error is a failure.
UNSUPPORTED = {errno.ENOSYS, errno.EOPNOTSUPP, errno.EINVAL, errno.EPERM, errno.EACCES, errno.EXDEV}


def make_folders(path: str) -> None:
    """As `os.makedirs`, but also where another host has just made or removed one of them."""
    parent = os.path.dirname(os.path.abspath(path))
    try:
        try:
            os.mkdir(path)
        except FileNotFoundError:
            make_folders(parent)
            os.mkdir(path)
    except OSError as error:
        if isinstance(error, FileExistsError) and not os.path.lexists(path):
            look_again(parent)
        elif not os.path.isdir(path):
            raise


def look_again(folder: str) -> None:
    """Listing a folder makes the client ask its server about the names in it."""
    with os.scandir(folder) as entries:
        for _ in entries:
            pass


def probe(folder: str) -> Capabilities:
    """Makes the folder if need be. Raises `OSError` if no file can be written there."""
    mount = mount_of(folder)
    path, renamed = (os.path.join(folder, partial_name()) for _ in range(2))
    make_folders(folder)
    file = open(path, "xb", buffering=0)  # noqa: SIM115
    try:
        with file:
            # Kernel filesystems all have fsync, and there it may wait for other programs' writes.
            fsync = not mount.is_fuse or _works(lambda: _write_and_sync(file))
        direct = _works(lambda: os.close(os.open(path, os.O_RDONLY | os.O_DIRECT)))
        overwrite = _works(lambda: _overwrite(path))
        listing = _works(lambda: os.scandir(folder).close())
        free_space = os.statvfs(folder).f_blocks > 0  # Some FUSE mounts report no size at all.
        if rename := _works(lambda: os.rename(path, renamed)):
            path = renamed
    finally:
        delete = _works(lambda: os.unlink(path))
    make_folders(folder)  # On an object store, a folder goes with its last file.
    return Capabilities(
        rename=rename,
        overwrite=overwrite,
        delete=delete,
        # With a write cache, which the mount table does not show, rclone uploads after the close.
        fsync=fsync and mount.filesystem != "fuse.rclone",
        direct=direct,
        free_space=free_space,
        listing=listing,
        atomic_writes=rename and not mount.is_object_store,
    )


def _write_and_sync(file: io.FileIO) -> None:
    file.write(b"1")
    os.fsync(file.fileno())


def _overwrite(path: str) -> None:
    with open(path, "wb", buffering=0) as file:
        file.write(b"2")


def _works(operation: Callable[[], object]) -> bool:
    try:
        operation()
    except OSError as error:
        if error.errno not in UNSUPPORTED:
            raise
        return False
    return True
