"""Whether `raydlio io`, with its default settings, finds limits that were planted. Needs root.

The kernel caps the real disk for one host. Four hosts then share a FUSE mount and an S3 server
that are capped, first in bytes with one host on a slow link, and then in operations.
"""

import contextlib
import json
import os
import subprocess
import tempfile
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Annotated, Literal, get_args

import raydlio
from benchmarks.common.figure import beside, check
from benchmarks.peers.throttle import disk_limited
from raydlio.units import MIB
from tests.support.cluster import ray_cluster
from tests.support.command import RAYDLIO
from tests.support.delays import Behaviour
from tests.support.remote_proxy import remote_proxy
from tests.support.s3 import running_server
from tests.support.slow_filesystem import slow_filesystem

Place = Literal["disk", "mount", "bucket"]
HOSTS = ("h1", "h2", "h3", "h4")
NEAR = {"at_least": 0.97, "at_most": 1.03}


def run(folder, location, tests, *words, env=None):
    command = [*RAYDLIO, "io", "--data-dir", location, "--tests", tests, *words, "--json"]
    printed = subprocess.check_output(command, cwd=folder, env=os.environ | (env or {}))
    return raydlio.load_result(json.loads(printed)["results_path"]).io


def in_bytes(where, found, caps):
    for name, cap in caps.items():
        ours = found.test(name).bytes_per_s / MIB
        yield beside(f"`{name}` {where}", ours, "MiB/s", "the cap", cap / MIB, **NEAR)


def in_operations(where, found, caps):
    for name, cap in caps.items():
        ours = found.test(name).operations_per_s
        yield beside(f"`{name}` {where}", ours, "a second", "the cap", cap, **NEAR)


def on_the_disk(folder):
    caps = {"write": 200 * MIB, "read": 400 * MIB}
    with disk_limited(folder, rbps=caps["read"], wbps=caps["write"], riops=5000):
        found = run(folder, folder / "data", "write,read,randread")
    yield from in_bytes("on a capped disk", found, caps)
    yield from in_operations("on a capped disk", found, {"randread": 5000})


def on_four_hosts(folder, where, storage, location, slow_pid, env=None):
    on_all = partial(run, folder, location, env=env)
    caps = dict.fromkeys(("write", "read"), 60 * MIB)
    storage.behave(Behaviour(bytes_per_s=caps["read"]))
    found = on_all("write,read")
    yield from in_bytes(f"on a capped {where}, 4 hosts", found, caps)
    yield check(f"No host is named on that {where}", not found.slow_hosts)
    # The slow host's link is wider than its share of the cap, so only a trial alone shows it.
    slow = {"slow_host_pid": slow_pid, "slow_host_bytes_per_s": 25 * MIB}
    storage.behave(Behaviour(bytes_per_s=caps["read"], **slow))
    named = [each.host for each in on_all("write,read").slow_hosts]
    yield check(f"The one slow host of four is named on that {where}", named == [HOSTS[-1]])
    storage.behave(Behaviour(operations_per_s=300))
    found = on_all("randread" + ",metadata" * (where == "bucket"))
    names = ["randread", *["put", "head", "get"] * (where == "bucket")]
    yield from in_operations(f"on a capped {where}, 4 hosts", found, dict.fromkeys(names, 300))


@contextlib.contextmanager
def four_hosts():
    """Yields the process of the last."""
    with ray_cluster(HOSTS[:-1]) as cluster:
        (last := cluster.add_node(HOSTS[-1])).address(120)
        os.environ.update(cluster.env)
        yield last.process.pid


def measure(
    *,
    folder: Annotated[Path, "on the disk to use"] = Path(),
    only: Sequence[Place] = get_args(Place),
):
    with tempfile.TemporaryDirectory(dir=folder) as name, contextlib.ExitStack() as stack:
        folder = Path(name).resolve()
        if "disk" in only:
            yield from on_the_disk(folder)
        slow_pid = stack.enter_context(four_hosts()) if {"mount", "bucket"} & {*only} else None
        if "mount" in only:
            (files := folder / "files").mkdir()
            with slow_filesystem(files, Behaviour(), writable=True, remote=True) as mount:
                yield from on_four_hosts(folder, "mount", mount, mount.addresses[0], slow_pid)
        if "bucket" in only:
            with running_server() as server, remote_proxy(server, Behaviour()) as proxy:
                env = server.env | {"AWS_ENDPOINT_URL": proxy.addresses[0]}
                location = f"s3://{server.new_bucket()}"
                yield from on_four_hosts(folder, "bucket", proxy, location, slow_pid, env=env)
