"""Two hosts, `a` and `b`, that are network namespaces with no route out, and a shim for them."""

import contextlib
import os
import subprocess
import sys

from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import Refused
from tests.support.command import RAYDLIO
from tests.support.lab import Lab, enter_namespace


class TwoHosts:
    def __init__(self, stack):
        """From here on, this process is on the launching host."""
        self.lab = lab = Lab(stack)
        self.folder = lab.folder / "work"
        self.folder.mkdir()
        # The lab's hosts greet with bytes that mlpstorage's own calls of ssh cannot decode.
        (lab.folder / "profile").write_text('eval "$SSH_ORIGINAL_COMMAND"\n')
        stack.callback(enter_namespace, os.open("/proc/self/ns/net", os.O_RDONLY))
        lab.spaces["head"].enter()
        tools = lab.folder / "bin"
        tools.mkdir()
        # MLPerf's DLIO drops the whole machine's page cache through sudo, which it finds by PATH.
        scripts = {"sudo": "exit 1", "ssh": f'exec /usr/bin/{lab.ssh()} "$@"'}
        scripts["scp"] = f'exec /usr/bin/scp -O -S {tools}/ssh "$@"'
        for name, script in scripts.items():
            (tools / name).write_text(f"#!/bin/sh\n{script}\n")
            (tools / name).chmod(0o755)
        self.env = {**os.environ, **lab.settings()["env"], "PATH": f"{tools}:{os.environ['PATH']}"}
        self.shim = lab.folder / "shim"
        self.run(*RAYDLIO, "mpirun", "--shim", self.shim)

    def run(self, *words, first_on_path=(), **env):
        """Its output. A failure ends the benchmark."""
        path = ":".join([*map(str, first_on_path), self.env["PATH"]])
        done = subprocess.run(
            list(map(str, words)),
            cwd=self.folder,
            env=self.env | env | {"PATH": path},
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            errors="replace",
            timeout=900,
        )
        if done.returncode:
            sys.exit(f"{words[0]} ended with status {done.returncode}:\n{done.stdout[-8000:]}")
        return done.stdout

    def publish(self, port):
        """The address at which the two hosts reach this port of the launching host's loopback."""
        with open("/proc/sys/net/ipv4/conf/eth0/route_localnet", "w") as setting:
            setting.write("1")
        address = self.lab.address("head")
        rule = f"ip daddr {address} tcp dport {port} dnat to 127.0.0.1"
        chains = "".join(
            f"chain {hook} {{ type nat hook {hook} priority -100; {rule}; }}; "
            for hook in ("prerouting", "output")
        )
        self.lab.spaces["head"].nft(f"table ip published {{ {chains} }}")
        return f"{address}:{port}"


@contextlib.contextmanager
def two_hosts():
    if os.geteuid():
        raise Refused("network namespaces need root")
    with memory_guard(), contextlib.ExitStack() as stack:
        yield TwoHosts(stack)
