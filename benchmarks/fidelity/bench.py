"""What all cells share: a Ray cluster, the S3 server and the datasets."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import raydlio
from tests.support.cluster import ray_cluster
from tests.support.s3 import running_server
from tests.support.slow_filesystem import slow_filesystem
from tests.support.slow_proxy import slow_proxy

# Neither side may find the user's cluster, keys or proxies.
_USERS_OWN = ("RAY_", "RAYDLIO_", "AWS_", "S3_", "S3DLIO_", "DLIO_")


class Dataset(NamedTuple):
    keys: dict
    """Of the workload that reads it."""
    folder: Path
    sizes: dict
    """Of the training files, by key."""
    bucket: str | None


class Bench:
    def __init__(self, stack, environments, steps, hosts):
        self.environments, self.steps = environments, steps
        self._stack = stack
        # Short, since the paths of Ray's sockets may have only 107 bytes.
        temporary = tempfile.TemporaryDirectory(prefix="fid", dir="/tmp")
        self.folder = Path(stack.enter_context(temporary))
        _isolate(self.folder)
        stack.enter_context(contextlib.chdir(self.folder))  # Away from the user's .env file.
        self.hosts = [f"h{number + 1}" for number in range(hosts)]
        os.environ.update(stack.enter_context(ray_cluster(self.hosts)).env)

    @functools.cached_property
    def s3(self):
        return self._stack.enter_context(running_server())

    def dataset(self, loader, condition):
        return self._dataset(loader, condition.ranks, condition.steps(loader, self.steps))

    @functools.cache  # noqa: B019 - There is one bench, for the life of the process.
    def _dataset(self, loader, ranks, steps):
        keys = loader.keys(ranks, steps)
        workload = raydlio.Workload.from_dict(keys)
        folder = Path(tempfile.mkdtemp(dir=self.folder))
        raydlio.datagen(workload, data_dir=folder, num_processes=1, progress=False)
        sizes = {f"train/{path.name}": path.stat().st_size for path in folder.glob("train/*")}
        bucket = self.s3.new_bucket() if loader.on_s3 else None
        if bucket:
            location = f"s3://{bucket}"
            raydlio.datagen(
                workload, data_dir=location, num_processes=2, env=self.s3.env, progress=False
            )
        return Dataset(keys, folder, sizes, bucket)

    def storage(self, loader, condition):
        """A new and cold one, as a context manager."""
        dataset = self.dataset(loader, condition)
        behaviour = condition.behaviour(loader, dataset.sizes)
        if loader.on_s3:
            folder = dataset.folder if loader.is_large else None
            for key in dataset.sizes if folder else ():  # So that the disk adds no delay.
                (folder / key).read_bytes()
            return slow_proxy(self.s3, dataset.sizes, behaviour, condition.ranks, folder)
        return slow_filesystem(dataset.folder, behaviour)


def _isolate(home):
    for name in list(os.environ):
        if name.startswith(_USERS_OWN) or name.upper().endswith("_PROXY"):
            del os.environ[name]
    os.environ.pop("PYTHONDONTWRITEBYTECODE", None)  # Or each peer would compile its framework.
    # Without this file, the head of a Ray cluster asks the cloud metadata addresses.
    (home / "ray_bootstrap_config.yaml").write_text("provider: {type: local}\n")
    os.environ.update(
        HOME=str(home),
        RAY_TMPDIR=str(home),
        RAY_USAGE_STATS_ENABLED="0",
        AWS_EC2_METADATA_DISABLED="true",
        NO_GCE_CHECK="true",
        HF_HOME=str(home / "huggingface"),
        HF_HUB_OFFLINE="1",
        HF_DATASETS_OFFLINE="1",
    )
