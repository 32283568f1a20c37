"""Images built with buildah, and Ray jobs in them. No container engine or registry is needed."""

import json
import os
import secrets
import shlex
import shutil
import ssl
import subprocess

from tests.support.cluster_files import ROOT
from tests.support.stock_ray import free_port
from tests.support.tools import missing, program

BASE = ROOT / ".ci/tools/base-image/root"
# Whatever a command starts or mounts ends with it.
ALONE = ("unshare", "--mount", "--pid", "--fork", "--mount-proc", "--kill-child")
OFFLINE = ("unshare", "--net", "sh", "-c", 'ip link set lo up && exec "$@"', "-")

# `ray start` makes no second node on loopback. With a folder of its own, this one installs a job's
# runtime_env for itself, as a pod does.
_WORKER = """if True:
    import json, sys
    from ray._private.node import Node
    from ray._private.parameter import RayParams
    from ray._private.resource_isolation_config import ResourceIsolationConfig
    params = RayParams(
        node_name="worker", node_ip_address="127.0.0.1", temp_dir="/tmp/worker", num_gpus=0,
        resources={"TPU": 0}, dashboard_agent_listen_port=0,
        resource_isolation_config=ResourceIsolationConfig(enable_resource_isolation=False),
        **json.loads(sys.argv[1]),
    )
    Node(params, head=False, shutdown_at_exit=False, spawn_reaper=False)
"""


class Images:
    def __init__(self, stack, folder):
        if not BASE.is_dir():
            missing("the base image, which `.ci/run --all` installs,")
        self._folder = folder
        stack.callback(shutil.rmtree, folder)

    def buildah(self, *words, prefix=()):
        storage = ("--storage-driver=vfs", "--root=root", "--runroot=run")
        done = subprocess.run(
            [*prefix, *ALONE, program("buildah"), *storage, *map(str, words)],
            cwd=self._folder,
            env=os.environ | {"BUILDAH_ISOLATION": "chroot", "TMPDIR": str(self._folder)},
            capture_output=True,
            text=True,
        )
        assert done.returncode == 0, done.stdout[-8000:] + done.stderr[-4000:]
        return done.stdout.strip()

    def stand_in_for(self, name):
        """Debian with Python in /usr/local. Its pip trusts and asks what this machine's does."""
        container = self.buildah("from", "scratch")
        self.buildah("copy", container, BASE, "/")
        trusted = os.environ.get("PIP_CERT") or ssl.get_default_verify_paths().cafile
        self.buildah("copy", container, os.path.realpath(trusted), "/etc/trusted.pem")
        variables = {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin", "PIP_CERT": "/etc/trusted.pem"}
        variables |= {name: os.environ[name] for name in os.environ.keys() & {"PIP_INDEX_URL"}}
        self.buildah("config", *(f"--env={k}={v}" for k, v in variables.items()), container)
        self.buildah("commit", "--rm", container, name)

    def run(self, container, script, *flags, offline=False):
        words = ("run", *flags, container, "--", "bash", "-euc", script)
        return self.buildah(*words, prefix=OFFLINE if offline else ())


def job_script(cluster, entrypoint, *job_flags, secret=None, launcher=""):
    """Starts a head and a worker as the RayCluster's spec says, on loopback, and submits a job."""
    head, (workers,) = cluster["headGroupSpec"], cluster["workerGroupSpecs"]
    port, dashboard = free_port(), free_port()

    def started(group, words, variables):
        (container,) = group["template"]["spec"]["containers"]
        variables = variables | {each["name"]: each["value"] for each in container.get("env", ())}
        return f"{launcher} {shlex.join(['env', *map('='.join, variables.items()), *words])} >&2"

    start_head = [
        *("ray", "start", "--head", f"--port={port}", f"--dashboard-port={dashboard}"),
        *("--node-ip-address=127.0.0.1", "--num-gpus=0", '--resources={"TPU": 0}'),
        *("--min-worker-port=0", "--max-worker-port=0", "--object-store-memory=200000000"),
        f"--dashboard-agent-listen-port={free_port()}",
        f"--ray-client-server-port={free_port()}",
        *(f"--{key}={value}" for key, value in head["rayStartParams"].items()),
    ]
    own = {key.replace("-", "_"): int(value) for key, value in workers["rayStartParams"].items()}
    own |= {"gcs_address": f"127.0.0.1:{port}", "labels": workers["labels"]}
    start_worker = ["python", "-c", _WORKER, json.dumps(own)]
    submit = ("ray", "job", "submit", f"--address=http://127.0.0.1:{dashboard}", *job_flags)
    return f"""
        export RAY_AUTH_MODE=token RAY_AUTH_TOKEN={secrets.token_hex(32)}
        export RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER=0 AWS_EC2_METADATA_DISABLED=true NO_GCE_CHECK=true
        export RAY_USAGE_STATS_ENABLED=0 RAY_USAGE_STATS_REPORT_URL=http://127.0.0.1:9/
        # Without this file, the head asks the cloud metadata addresses.
        echo 'provider: {{type: local}}' >~/ray_bootstrap_config.yaml
        {started(head, start_head, secret or {})}
        {started(workers, start_worker, {})}
        {shlex.join(submit)} -- {entrypoint}
    """
