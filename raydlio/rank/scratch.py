"""A job's temporary folder on a host. If the job is killed, a later job removes the folder."""

from __future__ import annotations

import contextlib
import fcntl
import os
import shutil
import tempfile
import time
from pathlib import Path

_PREFIX = "raydlio-job-"
_UNLOCKED_S = 60.0  # A new folder is not locked for a moment.


def new_folder(root: str = "/dev/shm") -> str:
    """Make a folder that stays locked while this process, or a fork of it, lives.

    First removes the unlocked folders of jobs that were killed, as when their Ray node stopped.
    """
    root = root if os.access(root, os.W_OK) else tempfile.gettempdir()
    for path in Path(root).glob(f"{_PREFIX}*"):
        with contextlib.suppress(OSError):
            facts = path.lstat()
            if facts.st_uid == os.getuid() and time.time() - facts.st_mtime > _UNLOCKED_S:
                os.close(_locked(path))
                shutil.rmtree(path)
    folder = tempfile.mkdtemp(prefix=_PREFIX, dir=root)
    _locked(Path(folder))
    return folder


def _locked(folder: Path) -> int:
    fd = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(fd, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except OSError:
        os.close(fd)
        raise
    return fd
