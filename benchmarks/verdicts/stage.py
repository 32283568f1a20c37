"""What all scenarios share: one Ray cluster, the S3 server, a dataset and a model."""

import contextlib
import os
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

import raydlio
from benchmarks.verdicts import jobs, loads
from raydlio.launch.cluster.node_spec import NodeSpec, apply_settings
from tests.support import s3
from tests.support.cluster import ray_cluster
from tests.support.delays import answer, served
from tests.support.processes import raise_priority

BUCKET = "verdicts"
_BURN = "import os\nparent = os.getppid()\nwhile os.getppid() == parent: sum(range(10**5))"


@dataclass(frozen=True, kw_only=True)
class Stage:
    folder: Path
    """It has the workloads, and the files behind the mounts in `files`."""
    results: Path
    address: str
    token: str
    slow_host_pid: int
    server: s3.S3Server | None

    def connect(self):
        """For the life of this process. Without the settings, Ray would leave loopback."""
        apply_settings(NodeSpec(token=self.token))
        import ray

        ray.init(self.address, logging_level="error", log_to_driver=False)


@contextlib.contextmanager
def staged(scenarios, results=None):
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="verdicts-")))
        (folder / "files").mkdir()
        jobs.write_inputs(folder)
        cluster = stack.enter_context(ray_cluster(loads.HOSTS[:1]))
        slow_host = cluster.add_node(loads.HOSTS[1])
        server = None
        if any(scenario.storage == "s3" for scenario in scenarios):
            server = stack.enter_context(served(_serve_s3)).addresses
        slow_host.address(120)
        stage = Stage(
            folder=folder,
            results=results or folder / "results",
            address=cluster.address,
            token=cluster.token,
            slow_host_pid=slow_host.process.pid,
            server=server,
        )
        os.environ.update(cluster.env)
        _generate(stage, {(scenario.kind, scenario.storage) for scenario in scenarios})
        yield stage


@contextlib.contextmanager
def busy_cpus():
    """A burner for each core, in a session of its own. Each also ends with its parent."""
    burners = [
        subprocess.Popen([sys.executable, "-c", _BURN], start_new_session=True)
        for _ in os.sched_getaffinity(0)
    ]
    try:
        yield
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()


def _serve_s3(pipe):
    raise_priority()
    with s3.running_server() as server:
        server.request("PUT", BUCKET)
        answer(pipe, server, None)


def _generate(stage, uses):
    """Once, and past the faults. The scenarios only read these."""
    for kind, storage in sorted(uses):
        root = f"s3://{BUCKET}" if storage == "s3" else stage.folder / "files"
        options = {"progress": False, "env": stage.server.env if storage == "s3" else {}}
        if kind == "training":
            config = stage.folder / "training.yaml"
            raydlio.datagen(config=config, data_dir=f"{root}/{kind}", num_processes=2, **options)
        elif kind == "model-load":
            options |= {"keep": True, "probe": False, "results_dir": stage.folder / "generating"}
            raydlio.model_load(model_dir=f"{root}/{kind}", **jobs.MODEL, **options)
