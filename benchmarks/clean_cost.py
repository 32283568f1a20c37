"""What the proof of each file adds to `clean`, beside deleting the same files unseen.

It also counts the requests to an S3 server, so run .ci/install-s3-server first.
"""

import collections
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence

import psutil

from benchmarks.common.figure import Figure, beside
from raydlio.dataset.datagen import generate
from raydlio.units import MIB
from tests.support.faulty_proxy import FaultyProxy
from tests.support.ranks import ThreadGroup
from tests.support.s3 import running_server
from tests.support.workloads import tiny

FILE_BYTES = 16384


def generated(location, files):
    dataset = {"format": "npy", "num_files_train": files, "record_length_bytes": FILE_BYTES}
    generate(ThreadGroup(1), tiny(dataset=dataset), location)
    return location


def measured(*command, env=None):
    """Its seconds, and the most memory that any of its processes held."""
    began, peak_bytes = time.monotonic(), 0
    quiet = {"stdout": subprocess.DEVNULL, "stderr": subprocess.DEVNULL}
    process = psutil.Popen(command, env=os.environ | (env or {}), **quiet)
    while process.poll() is None:
        try:
            family = (process, *process.children())
            peak_bytes = max(peak_bytes, *(each.memory_info().rss for each in family))
        except psutil.NoSuchProcess:
            pass
        time.sleep(0.1)
    if process.returncode:
        sys.exit(f"{command} failed")
    return time.monotonic() - began, peak_bytes


def clean(location, env=None):
    return measured(sys.executable, "-m", "raydlio", "clean", location, env=env)


def on_a_filesystem(counts):
    peaks = []
    for files in counts:
        with tempfile.TemporaryDirectory(dir=".") as name:
            folder = os.path.abspath(name)
            unseen_s, _ = measured("rm", "-r", generated(f"{folder}/a", files))
            clean_s, peak_bytes = clean(generated(f"{folder}/b", files))
            assert not os.listdir(f"{folder}/b")
        peaks.append(peak_bytes / MIB)
        what = f"`clean` of {files:,} files"
        yield beside(f"{what}, time", clean_s, "s", "`rm -r`", unseen_s)
        yield Figure(f"{what}, rate", files / clean_s, "files/s")
        if len(peaks) > 1:
            yield beside(f"{what}, memory", peaks[-1], "MiB", f"{counts[0]:,} files", peaks[0])


def on_s3(objects):
    with running_server() as server, FaultyProxy(server) as proxy:
        os.environ.update(server.env)
        clean(generated(f"s3://{server.new_bucket()}/data", objects), proxy.env)
        counts = collections.Counter(
            "LIST" if "list-type" in request.path else request.method for request in proxy.requests
        )
    for method, count in counts.most_common():
        yield Figure(f"`clean` on S3, {method} requests for each object", count / objects)


def measure(*, files: Sequence[int] = (20_000, 200_000), objects: int = 3000):
    yield from on_a_filesystem(files)
    yield from on_s3(objects)
