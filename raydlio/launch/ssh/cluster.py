"""The driver's handle on a cluster that it starts over ssh."""

from __future__ import annotations

import secrets
import time
from dataclasses import asdict

from raydlio.errors import ClusterError, UsageError
from raydlio.launch.cluster.supervisor import Supervisor
from raydlio.launch.options import Launch
from raydlio.launch.ssh import messages
from raydlio.launch.ssh.command import ssh_program
from raydlio.launch.ssh.controller import ClusterSpec
from raydlio.launch.ssh.state import node_name
from raydlio.launch.waits import waiting_for
from raydlio.metrics.health import named
from raydlio.metrics.progress import Observer, Progress
from raydlio.units import counted

STOP_TIMEOUT_S = 30.0
_POLL_S = 0.25
_STAGES = 4  # Logins, probes, the head and the other nodes: the controller times each itself.


class SshCluster:
    """Starts at once, in the background; `address` waits for it."""

    def __init__(self, launch: Launch, here: str | None, observer: Observer) -> None:
        hosts = [host.name for host in launch.named_hosts]
        if label := next((host.name for host in launch.named_hosts if host.is_label), None):
            raise UsageError(
                f"{label} chooses Ray nodes by label, but there is no Ray cluster",
                "Give the cluster's address with --address, or name the hosts.",
            )
        logins: dict[str, str] = {}
        for host in hosts:
            if (first := logins.setdefault(node_name(host).lower(), host)) != host:
                raise UsageError(
                    f"{first} and {host} are the same host",
                    "Name each host once, with a count if it is to run several ranks.",
                )
        ssh_program()
        self.token = secrets.token_hex(32)
        self._launch, self._observer = launch, observer
        self._hosts = named(hosts)
        self._stage = Progress(f"starting Ray on {counted(len(hosts), 'host')} over ssh")
        observer.progress(self._stage)
        self.controller = Supervisor("raydlio.launch.ssh.controller")
        spec = ClusterSpec(
            token=self.token,
            hosts=hosts,
            ports={host.name: host.port for host in launch.named_hosts if host.port},
            here=here,
            interface=launch.interface,
            timeout_s=launch.startup_timeout,
        )
        self.controller.send(messages.encode(asdict(spec)))

    def address(self) -> str:
        with waiting_for(self._observer, f"Ray to start over ssh on {self._hosts}"):
            return str(self._answer()["address"])

    def keep(self) -> None:
        """From now on the cluster outlives this process."""
        self.controller.send(messages.encode({"keep": True}))
        self._answer()
        self.controller.detach()

    def stop(self) -> None:
        self.controller.stop(STOP_TIMEOUT_S)

    def _answer(self) -> messages.Message:
        deadline = time.monotonic() + _STAGES * max(self._launch.startup_timeout, 10)
        while time.monotonic() < deadline:
            self._observer.progress(self._stage)
            if self._launch.cancel.is_set():
                raise KeyboardInterrupt
            if (line := self.controller.receive(_POLL_S)) == b"":
                break
            if line and (message := messages.decode(line)):
                return messages.checked(message)
        raise ClusterError(
            f"Ray did not start over ssh: {self.controller.last_words() or 'no answer'}",
            "Raise --startup-timeout, or use a running cluster with --address.",
        )
