"""The controller's end of the ssh connection to one host."""

from __future__ import annotations

import asyncio
import contextlib
import os
import signal
import subprocess
import tempfile
import time

from raydlio.errors import ClusterError, RaydlioError
from raydlio.launch.cluster.supervisor import log_tail
from raydlio.launch.ssh import messages as messages
from raydlio.launch.ssh.command import login_failure, require_same_versions, ssh_command
from raydlio.launch.ssh.messages import Message

_SILENT_S = 5.0  # Nobody waits for the farewell of a host that has missed this many beats.
_FAREWELL_S = 10.0


class SshLink:
    def __init__(self, host: str, port: int | None) -> None:
        self.host, self._port = host, port
        self.client_address = self.server_address = ""
        """The two ends of the connection, as the host sees them."""
        self._ssh: asyncio.subprocess.Process | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._answers: asyncio.Queue[Message | None] = asyncio.Queue()
        self._heard_at = float("-inf")
        self._tasks: list[asyncio.Task[None]] = []

    async def log_in(self, timeout_s: float) -> None:
        # In a session of its own, ssh has no terminal to prompt on, nor has a jump host's ssh.
        self._ssh = ssh = await asyncio.create_subprocess_exec(
            *ssh_command(self.host, self._port),
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env={**os.environ, "SSH_ASKPASS_REQUIRE": "never"},
            start_new_session=True,
            limit=messages.MAX_LINE_BYTES,
        )
        self._tasks.append(asyncio.create_task(self._listen()))
        try:
            async with asyncio.timeout(timeout_s):
                hello = await self._answers.get()
                if hello is None:
                    raise login_failure(self.host, await ssh.wait(), log_tail(self._log))
        except TimeoutError:
            raise ClusterError(
                f"{self.host} did not answer over ssh in {timeout_s:g} s",
                "Check that its shell profile waits for nothing, or raise --startup-timeout.",
            ) from None
        # Nothing is sent before the greeting, since a shell profile might read it.
        self._tasks.append(asyncio.create_task(self._beat()))
        require_same_versions(self.host, hello["versions"])
        if len(ends := hello["ssh"].split()) == 4:
            self.client_address, self.server_address = ends[0], ends[2]

    async def ask(self, request: Message) -> Message:
        self._send(request)
        answer = await self._answers.get()
        if answer is None:
            self._answers.put_nowait(None)  # A later request must not wait either.
            raise ClusterError(
                f"the ssh connection to {self.host} ended while Ray was starting",
                "Check that the host is up and reachable.",
            )
        try:
            return messages.checked(answer)
        except RaydlioError as error:
            if "start" in request:  # That message names the host already.
                raise
            raise type(error)(f"{self.host}: {error.message}", error.hint) from None

    def has_died(self) -> bool:
        return self._ssh is None or self._ssh.returncode is not None

    async def stop(self) -> None:
        """A host that answers has removed its node by the time this returns."""
        if self._ssh and self._ssh.stdin:
            self._ssh.stdin.close()
            if time.monotonic() - self._heard_at < _SILENT_S:
                with contextlib.suppress(TimeoutError):
                    await asyncio.wait_for(self._ssh.wait(), _FAREWELL_S)
            self._hang_up()

    def _hang_up(self) -> None:
        if self._ssh and not self.has_died():
            with contextlib.suppress(ProcessLookupError):
                os.killpg(self._ssh.pid, signal.SIGKILL)

    def _send(self, message: Message) -> None:
        if self._ssh and self._ssh.stdin and not self._ssh.stdin.is_closing():
            self._ssh.stdin.write(messages.encode(message))

    async def _listen(self) -> None:
        assert self._ssh and self._ssh.stdout
        with contextlib.suppress(ValueError, OSError):  # A line without end, or a damaged one.
            while message := await messages.receive(self._ssh.stdout):
                self._heard_at = time.monotonic()
                if "beat" not in message:
                    self._answers.put_nowait(message)
        self._answers.put_nowait(None)

    async def _beat(self) -> None:
        while not self.has_died() and time.monotonic() - self._heard_at < messages.LEASE_S:
            self._send({"beat": True})
            await asyncio.sleep(messages.BEAT_S)
        self._hang_up()
