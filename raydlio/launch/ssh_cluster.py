"""The driver's handle on a cluster that it starts over ssh."""

from __future__ import annotations

import contextlib
import secrets
import select
import subprocess
import sys
import tempfile
import threading
import time
from dataclasses import asdict

from raydlio.errors import ClusterError, UsageError
from raydlio.launch import ssh_messages as messages
from raydlio.launch.options import Launch
from raydlio.launch.ssh_command import ssh_program
from raydlio.launch.ssh_keeper import ClusterSpec
from raydlio.metrics.progress import Observer, Progress
from raydlio.units import counted

STOP_TIMEOUT_S = 30.0
_POLL_MS = 250
_STAGES = 4  # Logins, probes, the head and the other nodes: the keeper times each itself.


class SshCluster:
    """Starts at once, in the background; `address` waits for it."""

    def __init__(self, launch: Launch, here: str | None, observer: Observer) -> None:
        hosts = [host.name for host in launch.named_hosts]
        if label := next((host for host in hosts if "=" in host), None):
            raise UsageError(
                f"{label} chooses Ray nodes by label, but there is no Ray cluster",
                "Give the cluster's address with --address, or name the hosts.",
            )
        ssh_program()
        self.token = secrets.token_hex(32)
        self._launch, self._observer = launch, observer
        self._stage = Progress(f"starting Ray on {counted(len(hosts), 'host')} over ssh")
        observer.progress(self._stage)
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._keeper = subprocess.Popen(
            [sys.executable, "-P", "-m", "raydlio.launch.ssh_keeper"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            start_new_session=True,
            bufsize=0,
        )
        spec = ClusterSpec(
            token=self.token,
            hosts=hosts,
            here=here,
            interface=launch.interface,
            timeout_s=launch.startup_timeout,
        )
        self._send(asdict(spec))

    def address(self) -> str:
        return str(self._answer()["address"])

    def keep(self) -> None:
        """From now on the cluster outlives this process."""
        self._send({"keep": True})
        self._answer()
        for stream in filter(None, (self._keeper.stdin, self._keeper.stdout, self._log)):
            stream.close()
        threading.Thread(target=self._keeper.wait, daemon=True).start()  # Or it ends as a zombie.

    def stop(self) -> None:
        self._keeper.terminate()
        with contextlib.suppress(subprocess.TimeoutExpired):
            self._keeper.communicate(timeout=STOP_TIMEOUT_S)
        self._log.close()

    def _send(self, message: messages.Message) -> None:
        assert self._keeper.stdin
        with contextlib.suppress(BrokenPipeError):
            self._keeper.stdin.write(messages.encode(message))

    def _answer(self) -> messages.Message:
        assert self._keeper.stdout
        poller = select.poll()
        poller.register(self._keeper.stdout, select.POLLIN)
        deadline = time.monotonic() + _STAGES * max(self._launch.startup_timeout, 10)
        while time.monotonic() < deadline:
            self._observer.progress(self._stage)
            if self._launch.cancel.is_set():
                raise KeyboardInterrupt
            if poller.poll(_POLL_MS):
                if not (line := self._keeper.stdout.readline()):
                    break
                if message := messages.decode(line):
                    return messages.checked(message)
        self._log.seek(0)
        cause = self._log.read().decode(errors="replace")[-2000:].strip() or "no answer"
        raise ClusterError(
            f"Ray did not start over ssh: {cause}",
            "Raise --startup-timeout, or use a running cluster with --address.",
        )
