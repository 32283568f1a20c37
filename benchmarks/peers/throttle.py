"""A read-rate limit on a real disk, for this process and its children alone. Needs root."""

import contextlib
import os
from pathlib import Path

V1, V2 = Path("/sys/fs/cgroup/blkio"), Path("/sys/fs/cgroup")


@contextlib.contextmanager
def reads_limited(folder, bytes_per_s):
    device = os.stat(folder).st_dev
    block = Path(f"/sys/dev/block/{os.major(device)}:{os.minor(device)}").resolve()
    disk = ((block.parent if (block / "partition").exists() else block) / "dev").read_text().strip()
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    own = dict(line.split(":", 2)[1:] for line in lines)
    if "blkio" in own:
        home = V1 / own["blkio"].lstrip("/")
        group, name, limit = home, "blkio.throttle.read_bps_device", f"{disk} {bytes_per_s}"
    else:
        home = V2 / own[""].lstrip("/")
        group, name, limit = V2, "io.max", f"{disk} rbps={bytes_per_s}"
    group /= f"raydlio-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        (group / name).write_text(limit)
        (group / "cgroup.procs").write_text(str(os.getpid()))
        yield
    finally:
        for pid in (group / "cgroup.procs").read_text().split():
            with contextlib.suppress(ProcessLookupError):
                (home / "cgroup.procs").write_text(pid)
        group.rmdir()
