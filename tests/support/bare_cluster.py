"""A stock Ray cluster whose Python has Ray and nothing else, with a dashboard and an autoscaler.

Its head has no CPU and two workers, of which `w1` has a disk of its own. It may add a third. The
tests' own environment stands for the laptop, and has another release of Ray.
"""

import contextlib
import functools
import http.server
import json
import os
import re
import secrets
import shutil
import subprocess
import tempfile
import threading
from dataclasses import dataclass
from pathlib import Path

import psutil
import requests

from raydlio.launch.cluster.node_spec import SETTINGS
from tests.support.command import eventually
from tests.support.stock_ray import free_port
from tests.support.tools import missing

TOOLS = Path(__file__).parents[2] / ".ci/tools/bare-ray"
MAX_WORKERS = 3
# With no server for ray://, which gives up on a busy machine and takes the head with it.
_RAY = """
from ray.scripts import scripts
scripts.check_ray_client_dependencies_installed = lambda: False
scripts.main()
"""

# Ray's idle chores would take a good part of a core from the other tests.
_CHORE = re.compile(
    r"INTERVAL|check_gc|timer_freq|monitor_(probe_)?interval|debug_dump|event_stats"
)


class Index(http.server.ThreadingHTTPServer):
    """The nodes' package index. While it `is_down`, it hangs up on pip."""

    def __init__(self, folder):
        self.is_down, self.served = False, []
        index = self

        class Handler(http.server.SimpleHTTPRequestHandler):
            def do_GET(self):
                if not index.is_down:
                    index.served += [self.path] * self.path.endswith(".whl")
                    super().do_GET()

            def log_message(self, *_):
                pass

        super().__init__(("127.0.0.1", 0), functools.partial(Handler, directory=folder))
        threading.Thread(target=self.serve_forever, daemon=True).start()


@dataclass
class BareCluster:
    url: str
    address: str
    token: str
    folder: Path
    """Holds all that its nodes write."""
    python: Path
    index: Index

    @property
    def env(self):
        """All that a laptop needs."""
        return {"RAY_AUTH_TOKEN": self.token}

    def get(self, path):
        headers = {"Authorization": f"Bearer {self.token}"}
        answer = requests.get(f"{self.url}{path}", headers=headers, timeout=60)
        answer.raise_for_status()
        return answer.json()

    def supplied_path(self):
        """The PYTHONPATH with which the head has raydlio, once a job has brought it."""
        folder = self.folder / "r/session_latest/raydlio-supply"
        return ":".join(
            str(next(folder.glob(f"{name}-{'?' * 16}"))) for name in ("code", "libraries")
        )

    def workers(self):
        with contextlib.suppress(requests.RequestException):
            nodes = self.get("/api/v0/nodes")["data"]["result"]["result"]
            return [
                n["node_name"] for n in nodes if n["state"] == "ALIVE" and not n["is_head_node"]
            ]
        return []


@contextlib.contextmanager
def bare_cluster(head_env, *, workers=2, venv=TOOLS / "venv"):
    """`head_env` is the head's alone, as a Kubernetes Secret would be."""
    if not (TOOLS / "wheels").is_dir():
        missing("the Python that has only Ray")
    token, port, dashboard_port = secrets.token_hex(32), free_port(), free_port()
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="rb", dir="/tmp")))
        index = stack.enter_context(Index(TOOLS / "wheels"))
        stack.callback(index.shutdown)
        flags = [
            *("--block", "--node-ip-address=127.0.0.1", "--num-gpus=0", '--resources={"TPU": 0}'),
            *("--object-store-memory=200000000", "--min-worker-port=0", "--max-worker-port=0"),
        ]
        provider = {
            "folder": str(folder),
            "temp_dir": str(folder / "r"),
            "flags": [*flags, f"--address=127.0.0.1:{port}"],
            "own_disks": ["w1"] if _may_mount() else [],
            "heads_own": list(head_env),
        }
        # Without a file of this name, the head would ask the cloud metadata addresses.
        (config := folder / "ray_bootstrap_config.yaml").write_text(_config(provider, workers))
        (modules := folder / "modules").mkdir()
        shutil.copy(Path(__file__).with_name("bare_provider.py"), modules)
        command = [
            *(
                "setpriv",
                "--pdeathsig=KILL",
                venv / "bin/python",
                "-c",
                _RAY,
                "start",
                "--head",
                *flags,
            ),
            *(f"--port={port}", f"--temp-dir={folder / 'r'}", "--num-cpus=0", "--node-name=head"),
            *(f"--dashboard-port={dashboard_port}", f"--dashboard-agent-listen-port={free_port()}"),
            *(f"--ray-client-server-port={free_port()}", f"--autoscaling-config={config}"),
        ]
        environ = _environment(folder, token, index.server_port) | head_env
        with (folder / "head.log").open("w") as log:
            head = psutil.Popen(
                command, env=environ, cwd=folder, stdout=log, stderr=log, start_new_session=True
            )
        stack.callback(_end, head)
        url, address = f"http://127.0.0.1:{dashboard_port}", f"127.0.0.1:{port}"
        cluster = BareCluster(url, address, token, folder, venv / "bin/python", index)

        def is_ready():
            said = (folder / "head.log").read_text()
            assert head.poll() is None, said[-1000:]
            assert not (folder / f"w{workers + 2}.log").exists(), (folder / "w1.log").read_text()
            return "--block" in said and len(cluster.workers()) == workers

        eventually(is_ready, 200)
        yield cluster


def _environment(folder, token, index_port):
    """Its Python is not on the PATH, as when `ray` is started by its full name."""
    chores = {name: value for name, value in SETTINGS.items() if _CHORE.search(name)}
    return chores | {
        "PATH": "/usr/bin:/bin",
        "HOME": str(folder),
        "TMPDIR": str(folder),
        "PYTHONPATH": str(folder / "modules"),
        "PYTHONUNBUFFERED": "1",
        "PIP_CONFIG_FILE": os.devnull,
        "PIP_NO_INDEX": "1",
        "PIP_FIND_LINKS": f"http://127.0.0.1:{index_port}/",
        "AWS_EC2_METADATA_DISABLED": "true",
        "NO_GCE_CHECK": "true",
        "RAY_AUTH_MODE": "token",
        "RAY_AUTH_TOKEN": token,
        "RAY_USAGE_STATS_ENABLED": "0",
        "RAY_USAGE_STATS_REPORT_URL": "http://127.0.0.1:9/",
        "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",  # Ray's switch for loopback only.
        "RAY_worker_niceness": "0",  # Or other tests would starve its workers.
        "RUNTIME_ENV_RETRY_TIMES": "1",  # Each try copies the whole of its Python.
        "RAY_enable_autoscaler_v2": "1",
        "RAY_CLOUD_INSTANCE_ID": "head",
        "RAY_NODE_TYPE_NAME": "head",
        "AUTOSCALER_UPDATE_INTERVAL_S": "1",
        "AUTOSCALER_METRIC_PORT": str(free_port()),
        "DASHBOARD_METRIC_PORT": str(free_port()),
    }


def _config(provider, workers):
    client = {"resources": {"CPU": 1}, "min_workers": workers, "max_workers": MAX_WORKERS}
    setup = ("setup_commands", "head_setup_commands", "worker_setup_commands")
    config = {
        "cluster_name": "bare",
        "max_workers": MAX_WORKERS,
        "idle_timeout_minutes": 10,
        "provider": {
            "type": "external",
            "module": "bare_provider.BareProvider",
            "disable_node_updaters": True,
            "disable_launch_config_check": True,
            **provider,
        },
        **{key: [] for key in (*setup, "cluster_synced_files")},
        "file_mounts": {},
        "head_node_type": "head",
        "available_node_types": {
            "head": {"node_config": {}, "resources": {"CPU": 0}, "max_workers": 0},
            "client": {"node_config": {}, **client},
        },
    }
    return json.dumps(config)


def _may_mount():
    return not subprocess.run(["unshare", "-m", "true"], capture_output=True).returncode


def _end(head):
    with contextlib.suppress(psutil.NoSuchProcess):
        processes = [head, *head.children(recursive=True)]
        for process in processes:
            with contextlib.suppress(psutil.NoSuchProcess):
                process.kill()
        psutil.wait_procs(processes, 10)
