"""Ray's workers on raydlio's own nodes, forked from one process that has done their imports.

Importing is nearly all that a worker's start costs, and most of a rank's memory. The raylet runs
`fork_client.py` in place of a worker; that hands its arguments and environment to this process,
whose child then registers with Ray as that worker.

Run with `python -m`, and a listening socket's descriptor as the argument. It ends when its standard
input closes.
"""

from __future__ import annotations

import contextlib
import gc
import marshal
import os
import runpy
import select
import signal
import site
import socket
import subprocess
import sys
import time
import traceback
from importlib import import_module
from importlib.metadata import entry_points
from pathlib import Path

from raydlio.launch.cluster.node_spec import ray_version
from raydlio.launch.ray_private import fork_client

# None of these may start a thread, or read a variable that the driver gives to its ranks.
_SHARED_MODULES = (
    "ray._private.workers.default_worker",
    # Ray imports these in every worker.
    *("ray._common.usage.usage_lib", "ray._common.pydantic_compat", "pydantic.v1"),
    *("ray._private.arrow_serialization", "pyarrow.json"),
    "numpy.random",
    "raydlio.config.workload",
    "raydlio.formats.registry",
    "raydlio.rank.health",
    *(entry.value for entry in entry_points(group="raydlio.ranks")),
)
_OLDEST_RAY = (2, 61)  # 2.56 reads its job's id as it is imported, which is before the fork.
_ARROW_ALLOCATOR = "JE_ARROW_MALLOC_CONF"
_REQUEST_TIMEOUT_S = 5.0
_START_S = 1.0
_RAISED = os.EX_SOFTWARE  # Not Python's status of 1, which is also that of an actor that Ray kills.
_CRASHES = (_RAISED, -signal.SIGABRT, -signal.SIGSEGV)
_forked_at: dict[int, float] = {}
_OOM_SCORE = Path("/proc/self/oom_score_adj")


def start(temp_dir: str) -> tuple[subprocess.Popen[bytes] | None, str]:
    """Returns the server and Ray's `worker_path`. Only this user may enter `temp_dir`."""
    if ray_version() < _OLDEST_RAY:
        return None, fork_client.worker_script()
    path = os.path.join(temp_dir, f"fork{os.getpid()}-{os.urandom(2).hex()}")
    with socket.create_server(path, family=socket.AF_UNIX, backlog=4096) as listener:
        server = subprocess.Popen(
            _command(listener), stdin=subprocess.PIPE, pass_fds=[listener.fileno()]
        )
    os.environ[fork_client.SOCKET_VARIABLE] = path
    return server, fork_client.__file__


def _command(listener: socket.socket) -> list[str]:
    return [
        sys.executable,
        "-P",
        "-m",
        "raydlio.launch.ray_private.fork_server",
        str(listener.fileno()),
    ]


def _import_shared() -> None:
    gc.disable()
    os.environ[_ARROW_ALLOCATOR] = "background_thread:false"
    for module in _SHARED_MODULES:
        with contextlib.suppress(ImportError):  # Another version of Ray may lack some.
            import_module(module)
    import_module("raydlio.launch.ranks.actor").load_backend()
    gc.freeze()  # A collection in a child would write to, and so copy, every shared page.
    gc.enable()


def _installed_paths() -> list[str]:
    """One of these changes when a package is installed, or raydlio's source is edited."""
    own = (module for name, module in sys.modules.items() if name.startswith("raydlio."))
    files = filter(None, (module.__file__ for module in own))
    return [*site.getsitepackages(), site.getusersitepackages(), *files]


def _changed_ns(path: str) -> int | None:
    try:
        return os.stat(path).st_ctime_ns
    except OSError:
        return None


def _reap(*_: object) -> None:
    """A worker that crashes as it starts shows that this Ray's workers cannot be forked. Without
    this server, the raylet's next try starts one in Ray's own way."""
    with contextlib.suppress(ChildProcessError):
        while (ended := os.waitpid(-1, os.WNOHANG))[0]:
            age_s = time.monotonic() - _forked_at.pop(ended[0], 0.0)
            if os.waitstatus_to_exitcode(ended[1]) in _CRASHES and age_s < _START_S:
                os._exit(1)


def _serve(listener: socket.socket) -> tuple[list[str], dict[bytes, bytes]]:
    """Returns only in a child, with its arguments and environment."""
    imported = {path: _changed_ns(path) for path in _installed_paths()}
    while sys.stdin not in select.select([listener, sys.stdin], [], [])[0]:
        # A kept cluster may outlive an upgrade, and its ranks must not mix old code with new.
        if any(_changed_ns(path) != then for path, then in imported.items()):
            os.execv(sys.executable, _command(listener))  # The clients wait in the backlog.
        client, _ = listener.accept()
        # A client that gets no answer starts the worker itself.
        with client, contextlib.suppress(OSError, EOFError):
            client.settimeout(_REQUEST_TIMEOUT_S)
            with client.makefile("rb") as stream:
                arguments, environ = marshal.loads(stream.read())
            if not (pid := os.fork()):
                return arguments, environ
            _forked_at[pid] = time.monotonic()
            client.send(fork_client.FORKED)
    sys.exit()


def main() -> None:
    _import_shared()
    signal.signal(signal.SIGCHLD, _reap)
    with socket.socket(fileno=int(sys.argv[1])) as listener:
        arguments, environ = _serve(listener)
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    os.setpgid(0, 0)  # The raylet ends a worker's whole group.
    os.dup2(null := os.open(os.devnull, os.O_RDONLY), 0)
    os.close(null)
    os.environb.clear()
    os.environb.update(environ)
    import_module("numpy.random").seed()  # Or a plug-in would draw the same in every rank.
    # The raylet does this to the client: short of memory, the kernel is to kill a rank first.
    with contextlib.suppress(OSError):
        _OOM_SCORE.write_text(os.environ.get("RAY_worker_oom_score_adjustment", "1000"))  # noqa: SIM112
    sys.argv[1:] = arguments
    try:
        runpy.run_path(fork_client.worker_script(), run_name="__main__")
    except Exception:
        traceback.print_exc()
        os._exit(_RAISED)


if __name__ == "__main__":
    main()
