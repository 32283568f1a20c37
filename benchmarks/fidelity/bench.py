"""What all cells share: a Ray cluster, the S3 server and the datasets."""

import contextlib
import functools
import os
import tempfile
from pathlib import Path
from typing import NamedTuple

import raydlio
from benchmarks.common.isolation import isolate
from tests.support.cluster import ray_cluster
from tests.support.s3 import running_server
from tests.support.slow_filesystem import slow_filesystem
from tests.support.slow_proxy import slow_proxy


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
        temporary = tempfile.TemporaryDirectory(prefix="fid", dir="/tmp")
        self.folder = Path(stack.enter_context(temporary))
        isolate(self.folder)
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
