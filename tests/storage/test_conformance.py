"""Every storage operation and every kind of run, on every sort of storage.

Ranks are threads on two hosts. Each storage gets a process of its own, since s3dlio's settings
last for the life of a process.
"""

import contextlib
import functools
import io
import json
import multiprocessing
import os
import random
import tempfile
import threading
from concurrent.futures import ProcessPoolExecutor, ThreadPoolExecutor
from dataclasses import replace
from unittest.mock import patch

import numpy as np
import pytest

from raydlio import Workload
from raydlio.config.environment import collect_environment
from raydlio.dataset.datagen import generate
from raydlio.dataset.own.inspection import inspect_on, with_glob
from raydlio.errors import DatasetError, InUseError, NotFoundError, RunError, StorageError
from raydlio.kinds.io.driver import Io
from raydlio.kinds.io.settings import IoSettings
from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.kinds.model_load.driver import ModelLoad
from raydlio.kinds.model_load.generating import ModelRecipe
from raydlio.kinds.model_load.settings import ModelLoadSettings
from raydlio.rank.context import RankContext
from raydlio.results.folder import ResultsFolder
from raydlio.runner.storage import describe_storage
from raydlio.storage.base import Lane, StorageOptions
from raydlio.storage.registry import open_storage, storage_class
from raydlio.units import KIB, MIB
from raydlio.workspace.lease import Lease
from raydlio.workspace.record import Holder
from tests.support import jobs, storages
from tests.support.checkpoints import run_checkpoints
from tests.support.command import eventually
from tests.support.moosefs import moosefs
from tests.support.ranks import ThreadGroup, run_on, train_on_threads
from tests.support.workloads import tiny, write_dataset

# Each storage's start, the filesystem that results name, and whether its writes are atomic.
STORAGES = {
    "disk": (storages.folder_in, None, True),
    "tmpfs": (functools.partial(storages.folder_in, "/dev/shm"), "tmpfs", True),
    "mountpoint": (functools.partial(storages.fuse_views, "mountpoint"), "fuse", False),
    "write-once": (functools.partial(storages.fuse_views, "write-once"), "fuse", False),
    "caching": (functools.partial(storages.fuse_views, "caching", "caching"), "fuse", True),
    "moosefs": (moosefs, "fuse", True),
    "azurite": (storages.azurite, "az", True),
    "s3": (storages.s3, "s3", True),
    "s3-gs": (storages.google, "gs", True),
    "s3fs": (storages.s3fs, "fuse.s3fs", False),
    "s3-rclone": (storages.rclone, "fuse.rclone", False),
}


def two_hosts(roots):
    """Where there are two roots, the second host reaches the first through the second."""
    group = ThreadGroup(1, 1)
    second = group.contexts[1]
    second.open_storage = lambda location, options=None: RankContext.open_storage(
        second, location.replace(roots[0], roots[-1]), options
    )
    return group


def operations(name, roots):
    storage = open_storage(roots[0], StorageOptions(large_writes=True))
    storage.check(writing=True)
    capabilities = storage.capabilities()
    assert capabilities.atomic_writes == STORAGES[name][2]
    assert capabilities.replaces == (name != "write-once")
    large = random.Random(0).randbytes(17 * MIB + 1)
    files = {"empty": b"", "a/small": b"abc", "a/b c/ü+1": b"odd", "ab/large": large}
    for key, data in files.items():
        assert storage.write(key, [data[:2], data[2:]], sync=True) == len(data)
        assert (storage.size(key), storage.read_bytes(key)) == (len(data), data)
    with storage.open("ab/large", Lane(64 * KIB)) as source:
        assert source.read(MIB + 1, 5000) == large[MIB + 1 :][:5000]
        source.evict()
        with pytest.raises(DatasetError, match="read 1 of 9 bytes"):
            source.read(17 * MIB, 9)
    assert sorted(storage.list("a")) == ["a/b c/ü+1", "a/small"]
    assert (storage.size("absent"), storage.exists("absent")) == (None, False)
    with pytest.raises(NotFoundError):
        storage.read_bytes("absent")
    storage.flush()
    storage.check(writing=False)
    if not capabilities.replaces:
        for change in (lambda: storage.write("a/small", [b"new"]), lambda: storage.delete("empty")):
            with pytest.raises(StorageError, match="--allow-delete"):
                change()
        return

    def failing():
        yield large
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        storage.write("failed", failing())
    storage.write("a/small", [b"x"])
    assert storage.read_bytes("a/small") == b"x"
    for _ in range(2):
        storage.delete("ab/large")
    assert sorted(storage.list()) == ["a/b c/ü+1", "a/small", "empty"]


def training(name, roots):
    workload, root = tiny(dataset={"num_files_train": 8}), roots[0]
    assert generate(group := two_hosts(roots), workload, root).files_written == 8
    assert any("not allow deleting" in n for n in group.observer.notes) == (name == "write-once")
    assert generate(two_hosts(roots), workload, root).files_written == 0
    result = train_on_threads(workload, root, ranks=2)
    assert result.train.bytes_read >= 8 * 4096

    folder = ResultsFolder(f"{root}/results", "tiny")
    with folder.opened(collect_environment()):
        folder.save(replace(result, storage=describe_storage(ThreadGroup(1, 1), [root])))
    (facts,) = json.loads(open_storage(folder.path).read_bytes("result.json"))["storage"]
    assert (facts["location"], facts["hosts"]) == (root, ["h1", "h2"])
    assert facts["filesystem"].startswith(STORAGES[name][1] or facts["filesystem"][0])
    if "://" in root:
        assert facts["endpoints"][0].startswith("http://127.0.0.1:")
    else:
        assert facts["mount_options"].startswith("rw")
        assert facts["capabilities"]["atomic_writes"] == STORAGES[name][2]


def streamed_and_mapped_formats(name, roots):
    """Three files for two ranks, so that one file is shared."""
    methods = {"webdataset": "gzip", "jsonl": "zstd", "arrow": "none"}
    for each, method in (methods | {"safetensors": "none", "tokens": "none"}).items():
        dataset = {"format": each, "compression": method, "num_samples_per_file": 4}
        workload, root = tiny(dataset=dataset | {"num_files_train": 3}), f"{roots[0]}/{each}"
        assert generate(two_hosts(roots), workload, root).files_written == 3
        result = train_on_threads(workload, root, ranks=2)
        assert result.plan.steps_per_epoch == 3
        assert result.train.bytes_read >= 0.75 * 12 * 4096


def interrupted_datagen(name, roots):
    """A CSV file's size is not known beforehand, so a short one could pass for whole."""
    workload, root = tiny(dataset={"format": "csv", "num_files_train": 4}), roots[0]
    storage = open_storage(root)

    with tempfile.TemporaryDirectory() as folder:
        key = "train/img_0_of_4.csv"
        start = open_storage(write_dataset(workload, folder)).read_bytes(key)[:3]

    def killed(context, records):
        if not context.rank:
            whole = STORAGES[name][2]  # Only then does a killed write leave nothing.
            storage.write("train/other" if whole else key, [start])
        raise StorageError("killed")

    with patch("raydlio.dataset.writer.write", killed), pytest.raises(RunError):
        generate(two_hosts(roots), workload, root)
    with pytest.raises(DatasetError, match="datagen"):
        train_on_threads(workload, root)
    if name == "write-once":
        with pytest.raises(RunError, match="--allow-delete"):
            generate(two_hosts(roots), workload, root)
    else:
        assert generate(two_hosts(roots), workload, root).files_written == 4
        assert storage.size("train/img_0_of_4.csv") > 4096


def checkpoint(name, roots):
    changes = {"checkpoint.scale": 0.05, "checkpoint.recovery_rank_shift": True}
    with patch("os.rename", wraps=os.rename) as rename:
        for _ in range(1 if name == "write-once" else 2):
            result = run_checkpoints(roots[0], changes, writes=1, reads=1, group=two_hosts(roots))
            figures = result.checkpoint
            assert [each.bytes for each in figures.saves + figures.loads] == [figures.bytes] * 2
    renamed = [call.args[1] for call in rename.call_args_list if call.args[1].endswith(".pt")]
    assert bool(renamed) == (name in ("disk", "tmpfs"))
    codes = {warning.code for warning in result.warnings}
    assert ("fsync_ignored" in codes) == (name == "s3-rclone")


def model_load(name, roots):
    job = ModelLoad(
        ModelLoadSettings(
            model_dir=roots[0], model="llama3-8b", scale=0.0001, replicas=2, keep=True
        )
    )
    result = run_on(two_hosts(roots), job)
    storage = open_storage(roots[0])
    model_bytes = sum(storage.size(key) for key in storage.list() if key.endswith(".safetensors"))
    assert result.model_load.bytes_read == 2 * model_bytes > 0


def kvcache(name, roots):
    settings = {"duration": 1, "rate": 6, "scale": 0.001, "capacity": "600KiB", "layout": "vllm"}
    settings["chunk_tokens"] = 256  # On s3fs, more files and folders would outlast the run.
    job = KvCache(
        KvCacheSettings(cache_dir=roots[0], model="tiny-1b", num_accelerators=2, **settings)
    )
    if name == "write-once":
        with pytest.raises(StorageError, match="--allow-delete"):
            run_on(two_hosts(roots), job)
        return
    figures = run_on(two_hosts(roots), job).kvcache
    assert figures.requests == 6
    assert figures.bytes_written >= job.plan.distinct_bytes
    assert figures.bytes_read >= figures.reuse.hit * job.plan.chunk_bytes
    assert not [key for key in open_storage(roots[0]).list() if "kvcache-" in key]


def ceiling(name, roots):
    brief = {"duration": 0.1, "depth": 2, "block_size": "64KiB", "file_size": "512KiB"}
    job = Io(IoSettings(data_dir=f"{roots[0]}/io", num_processes=2, **brief))
    if name == "write-once":
        with pytest.raises(StorageError, match="does not allow deleting"):
            run_on(two_hosts(roots), job)
        return
    result = run_on(two_hosts(roots), job)
    assert result.plan.crosses_hosts
    assert result.plan.whole_files == (name not in ("disk", "tmpfs", "caching", "moosefs"))
    assert all(test.operations for test in (*result.io.tests, *result.io.tests[-1].parts))
    assert ("fsync_ignored" in {each.code for each in result.warnings}) == (name == "s3-rclone")
    assert not list(open_storage(roots[0]).walk("io"))


def own_data(name, roots):
    storage, root = open_storage(roots[0]), roots[0]
    np.save(content := io.BytesIO(), np.zeros(99))
    for key in ("train/a b/0.npy", "train/c/1.npy", "train/c/2.npy", "test/3.npy", "_SUCCESS"):
        storage.write(key, [content.getvalue()])
    for place, files in {"": 3, "/train/*/{1..7}.npy": 2, "/train/c/2.npy": 1}.items():
        given = with_glob(
            Workload.from_dict({"output.metric.exclude_start_steps": 0}), root + place
        )
        found = inspect_on(two_hosts(roots), given, root + place)
        assert (found.files, found.bytes, found.exact) == (files, files * content.tell(), True)
        workload = given.override(found.workload)
        assert train_on_threads(workload, root + place).train.steps_by_rank == (files,)


@contextlib.contextmanager
def held_at_its_first_file(verb, root, *arguments):
    """The verb runs on a thread, and waits there until the block ends."""
    kind, has_come, may_go = storage_class(root), threading.Event(), threading.Event()
    write = kind.write

    def waiting_write(storage, key, chunks, **options):
        if key.endswith(jobs.DATA) and not has_come.is_set():
            has_come.set()
            may_go.wait(60)
        return write(storage, key, chunks, **options)

    with patch.object(kind, "write", waiting_write), ThreadPoolExecutor(1) as pool:
        first = pool.submit(verb, root, *arguments)
        try:
            eventually(lambda: has_come.is_set() or first.done())
            yield
        finally:
            may_go.set()
            first.result()


def two_writers(name, roots):
    """The second is on the other mount, if there is one, and cannot see the first one's process."""
    with (
        jobs.without_ray(),
        patch("raydlio.workspace.lease.is_running", lambda _: None),
        tempfile.TemporaryDirectory() as results,
    ):
        for verb, command in WRITERS.items():
            if name == "write-once" and verb in (jobs.kvcache, jobs.model_load):
                continue  # They have to delete.
            here, there = (f"{root}/{command}" for root in (roots[0], roots[-1]))
            open_storage(there).write("mine.txt", [b"mine"])
            assert not jobs.clean(there, results).removed  # That host now caches what is not there.
            with held_at_its_first_file(verb, here, results):
                refusal = f"in use by `raydlio {command}` .* process {os.getpid()}"
                with pytest.raises(InUseError, match=refusal):
                    jobs.clean(there, results)
                if verb is jobs.kvcache:  # Each run has a folder of its own.
                    verb(there, results)
                else:
                    with pytest.raises(InUseError, match=refusal):
                        verb(there, results)
            if name != "write-once":
                verb(there, results)
                jobs.clean(here, results)
                assert [key for key, _ in open_storage(here).walk()] == ["mine.txt"]


def leases_taken_at_once(name, roots):
    """Exactly one of those that start together gets it, round after round in the same folder."""
    places = [open_storage(root) for root in (roots * 3)[:3]]
    for place in places:
        place.check(writing=True)

    def take(place):
        together.wait()
        with contextlib.suppress(InUseError):
            lease = Lease(place, Holder(command="datagen"), "dataset", "writes")
            lease.declare(ModelRecipe({}, ""))  # As a job does. Any that still waits then gives up.
            return lease
        return None

    together = threading.Barrier(len(places))
    # On a busy machine the others may take over the usual 3 s to give way, and all are refused.
    with ThreadPoolExecutor(len(places)) as pool, patch("raydlio.workspace.lease._TIE_S", 30):
        for _ in range(3):
            (lease,) = filter(None, pool.map(take, places))
            lease.release(finished=True)


WRITERS = {
    jobs.datagen: "datagen",
    jobs.train: "run",
    jobs.checkpoint: "checkpoint",
    jobs.model_load: "model-load",
    jobs.kvcache: "kvcache",
}
CASES = [
    leases_taken_at_once,
    two_writers,
    operations,
    training,
    own_data,
    streamed_and_mapped_formats,
    interrupted_datagen,
    checkpoint,
    model_load,
    kvcache,
    ceiling,
]


@pytest.fixture(scope="module", params=STORAGES)
def run_there(request):
    name = request.param
    needs = [request.getfixturevalue("s3_server")] if name.startswith("s3") else []
    spawn = multiprocessing.get_context("spawn")
    with (
        STORAGES[name][0](*needs) as place,
        ProcessPoolExecutor(1, spawn, storages.set_variables, (place.env,)) as pool,
    ):
        yield lambda case: pool.submit(
            storages.call, __name__, case.__name__, name, place.roots
        ).result()


@pytest.mark.parametrize("case", CASES)
def test_conforms(run_there, case):
    run_there(case)
