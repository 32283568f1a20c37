"""The ssh command for a host, and what it means when that command fails."""

from __future__ import annotations

import os
import shlex
import shutil
import sys

import raydlio
from raydlio.errors import ClusterError, UsageError
from raydlio.launch.ssh.messages import versions

# ssh takes the first value that it is given, so those in RAYDLIO_SSH win.
_OPTIONS = (
    "BatchMode=yes",
    "ConnectTimeout=15",
    "ServerAliveInterval=5",
    "ServerAliveCountMax=4",
    "ClearAllForwardings=yes",
    "RemoteCommand=none",
)
_SSH_ITSELF = 255
_NOT_RUNNABLE = (126, 127)
_SET_PYTHON = "set RAYDLIO_PYTHON to the hosts' Python that has it"


def ssh_program() -> list[str]:
    hint = "Install OpenSSH's client, or set RAYDLIO_SSH to a command such as `ssh -p 2222`."
    try:
        words = shlex.split(os.environ.get("RAYDLIO_SSH", "")) or ["ssh"]
    except ValueError as error:
        raise UsageError(f"RAYDLIO_SSH is not a command: {error}", hint) from None
    program = shutil.which(os.path.expanduser(words[0]))
    if not program:
        raise UsageError(f"--hosts names other machines, but there is no {words[0]} here", hint)
    return [program, *words[1:]]


def ssh_command(host: str, port: int | None) -> list[str]:
    chosen = (*_OPTIONS, f"Port={port}") if port else _OPTIONS
    options = (word for option in chosen for word in ("-o", option))
    return [*ssh_program(), "-T", *options, host, f"{_python()} -P -m raydlio.launch.ssh.agent"]


def login_failure(host: str, status: int | None, stderr: str) -> ClusterError:
    lines = [line.strip() for line in stderr.splitlines() if line.strip()]
    last = lines[-1][:300] if lines else f"it ended with status {status}"
    if status == _SSH_ITSELF:
        cause, hint = _refusal(stderr, last)
        return ClusterError(f"cannot log in to {host} over ssh: {cause}", hint)
    if "No module named" in stderr:
        module = stderr.rpartition("No module named")[2].split()[0].strip("'\")")
        return ClusterError(
            f"{_python()} on {host} has no module {module}",
            f"Install raydlio {raydlio.__version__} there, or {_SET_PYTHON}.",
        )
    install = f"Install Python {versions()['Python']} with raydlio there, or {_SET_PYTHON}."
    if status in _NOT_RUNNABLE:
        return ClusterError(f"{host} cannot run {_python()}: {last}", install)
    if "Unknown option: -P" in stderr:
        return ClusterError(f"{_python()} on {host} is older than Python 3.11", install)
    return ClusterError(
        f"raydlio did not start on {host}: {last}",
        f"Check that `ssh HOST {_python()} -m raydlio --version` works.",
    )


def require_same_versions(host: str, theirs: dict[str, str]) -> None:
    ours = versions()
    if differing := [name for name in ours if theirs.get(name) != ours[name]]:
        there, here = (
            " and ".join(f"{name} {each.get(name)}" for name in differing)
            for each in (theirs, ours)
        )
        raise ClusterError(
            f"{host} has {there}, but this machine has {here}",
            f"Install {here} there, or {_SET_PYTHON}.",
        )


def _python() -> str:
    """RAYDLIO_PYTHON is for the host's shell to read, so that `~` is the home there."""
    return os.environ.get("RAYDLIO_PYTHON", "").strip() or shlex.quote(sys.executable)


def _refusal(stderr: str, last: str) -> tuple[str, str]:
    if "IDENTIFICATION HAS CHANGED" in stderr:
        return (
            "its host key has changed",
            "If the host was reinstalled, remove the old key with `ssh-keygen -R HOST`, then log "
            "in once by hand.",
        )
    if "Host key verification failed" in stderr:
        return (
            "its host key is unknown",
            "Log in once by hand to check and accept the key, or set "
            'RAYDLIO_SSH="ssh -o StrictHostKeyChecking=accept-new".',
        )
    if "Permission denied" in stderr or "authentication failures" in stderr:
        return (
            f"the login was refused ({last})",
            "raydlio never asks for a password. Put your key there with `ssh-copy-id HOST`, load "
            "it with `ssh-add`, or name another user with --hosts USER@HOST.",
        )
    return last, (
        "Check the name, and that `ssh HOST true` works; RAYDLIO_SSH gives ssh a port or a key. "
        "For the nodes of a running Ray cluster, add --address."
    )
