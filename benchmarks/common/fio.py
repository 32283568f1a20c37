"""Running fio."""

import json
import os
import subprocess
import sys

from raydlio.units import MIB

# For its buffers, as raydlio has: some virtual disks take one segment a request.
_HUGE_PAGES = {"GLIBC_TUNABLES": "glibc.malloc.hugetlb=1"}
# Otherwise the first buffers lie in small pages, which can halve the rate of 1 MiB requests.
ON_A_HUGE_PAGE = f"--iomem_align={2 * MIB}"


def fio_totals(*options, cwd=None):
    """Over all of fio's jobs. Its notes, such as those of `exec_prerun`, precede the report."""
    command = ["fio", "--output-format=json", "--group_reporting", *options]
    printed = subprocess.check_output(command, env=os.environ | _HUGE_PAGES, cwd=cwd, text=True)
    (job,) = json.loads(printed[printed.index("{") :])["jobs"]
    return job


def fio_report(direction, *options):
    """The totals for `read` or `write`."""
    report = fio_totals(f"--rw={direction}", *options)[direction]
    if not report["io_bytes"]:  # It passes over a file that is smaller than a block, and succeeds.
        sys.exit(f"fio moved no bytes with {' '.join(options)}")
    return report


def fio_bytes_per_s(direction, files_by_thread, *options):
    words = ["--thread", "--ioengine=psync", "--file_service_type=sequential", *options]
    for index, files in enumerate(files_by_thread):
        words += [f"--name=thread{index}", f"--filename={':'.join(map(str, files))}"]
    return fio_report(direction, *words)["bw_bytes"]


def fio_like_datagen(folder, threads, files_each, file_bytes):
    """Bytes a second of new files, each written from start to end and synced."""
    paths = [[folder / f"{thread}-{i}" for i in range(files_each)] for thread in range(threads)]
    size = f"--filesize={int(file_bytes) // MIB}m"
    options = ("--bs=1m", size, "--end_fsync=1", "--fallocate=none", "--create_on_open=1")
    return fio_bytes_per_s("write", paths, *options)
