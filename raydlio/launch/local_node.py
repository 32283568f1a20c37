"""The driver's handle on a Ray node of its own on this machine."""

from __future__ import annotations

import contextlib
import json
import select
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from dataclasses import asdict

from raydlio.errors import ClusterError
from raydlio.launch.node import NodeSpec


class LocalNode:
    """Starts at once, in the background; `address` waits for it."""

    def __init__(self, spec: NodeSpec, environ: Mapping[str, str] | None = None) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        # In a session of its own, so that Ctrl-C reaches the driver first and records are saved.
        self.process = subprocess.Popen(
            [sys.executable, "-P", "-m", "raydlio.launch.node"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=environ,
            start_new_session=True,
            bufsize=0,
        )
        assert self.process.stdin
        self.process.stdin.write(json.dumps(asdict(spec)).encode() + b"\n")

    def address(self, timeout_s: float, where: str = "this machine") -> str:
        assert self.process.stdout
        poller = select.poll()  # `select` itself fails in a process with over 1,024 open files.
        poller.register(self.process.stdout, select.POLLIN)
        if poller.poll(timeout_s * 1000):
            answer = json.loads(self.process.stdout.readline() or "{}")
        else:
            answer = {"error": f"no answer in {timeout_s:g} s"}
        if "address" in answer:
            return str(answer["address"])
        self._log.seek(0)
        cause = answer.get("error") or self._log.read().decode(errors="replace")[-2000:].strip()
        raise ClusterError(
            f"Ray did not start on {where}: {cause}",
            "Check free memory and the space in /tmp and /dev/shm, raise --startup-timeout, "
            "or use a running cluster with --address.",
        )

    def stop(self) -> None:
        self.process.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self.process.communicate(timeout=20)
        self._log.close()
