"""What the proof of each file adds to `clean`, beside deleting the same files unseen.

Run from the checkout, after .ci/install-s3-server: python -m benchmarks.clean_cost
"""

import collections
import os
import subprocess
import sys
import tempfile
import time

import psutil

from raydlio.dataset.datagen import generate
from tests.support.faulty_proxy import FaultyProxy
from tests.support.ranks import ThreadGroup
from tests.support.s3 import running_server
from tests.support.workloads import tiny

FILE_BYTES = 16384
OBJECTS = 3000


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


def on_a_filesystem():
    peaks = []
    for files in (20_000, 200_000):
        with tempfile.TemporaryDirectory(dir=".") as name:
            folder = os.path.abspath(name)
            unseen_s, _ = measured("rm", "-r", generated(f"{folder}/a", files))
            clean_s, peak_bytes = clean(generated(f"{folder}/b", files))
            assert not os.listdir(f"{folder}/b")
        peaks.append(peak_bytes)
        print(
            f"{files:,} files: {files / clean_s:,.0f} a second, {clean_s / unseen_s:.1f} times the "
            f"time of rm -r, {peak_bytes / peaks[0]:.2f} times the memory of the first"
        )


def on_s3():
    with running_server() as server, FaultyProxy(server) as proxy:
        os.environ.update(server.env)
        clean(generated(f"s3://{server.new_bucket()}/data", OBJECTS), proxy.env)
        counts = collections.Counter(
            "LIST" if "list-type" in request.path else request.method for request in proxy.requests
        )
    each = ", ".join(f"{count / OBJECTS:.3f} {method}" for method, count in counts.most_common())
    print(f"{OBJECTS:,} objects, for each: {each}")


if __name__ == "__main__":
    on_a_filesystem()
    on_s3()
