"""Limits on a real disk, for this process and its children alone. Needs root."""

import contextlib
import os
from pathlib import Path

V1, V2 = Path("/sys/fs/cgroup/blkio"), Path("/sys/fs/cgroup")
V1_NAMES = {"rbps": "read_bps", "wbps": "write_bps", "riops": "read_iops"}


@contextlib.contextmanager
def disk_limited(folder, **limits):
    """The limits have the names that they have in `io.max`."""
    device = os.stat(folder).st_dev
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    disk = ((block.parent if (block / "partition").exists() else block) / "dev").read_text().strip()
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    if "blkio" in own:
        home = V1 / own["blkio"].lstrip("/")
        files = [(f"blkio.throttle.{V1_NAMES[k]}_device", f"{disk} {v}") for k, v in limits.items()]
        group = home
    else:
        home = V2 / own[""].lstrip("/")
        group, files = V2, [("io.max", f"{disk} {k}={v}") for k, v in limits.items()]
    group /= f"raydlio-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        for name, limit in files:
            (group / name).write_text(limit)
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (home / "cgroup.procs").write_text(pid)
        group.rmdir()
