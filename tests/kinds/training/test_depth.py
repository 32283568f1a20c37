"""Memory never changes what the storage is asked, and a run that does not fit is refused."""

import os
import threading

import pytest

import raydlio
from raydlio import ConfigError, Workload
from raydlio.dataset.names import Names
from raydlio.dataset.shards import PatternFiles
from raydlio.errors import DatasetError
from raydlio.kinds.training import rank as loop
from raydlio.kinds.training.memory import HostMemory, ReadMemory, storage_options
from raydlio.kinds.training.read_plan import plan_reading
from raydlio.rank.byte_samples import ByteSampler
from raydlio.rank.context import RankContext
from raydlio.rank.recorder import Counts, Follower, Recorded
from raydlio.storage.base import Lane
from raydlio.storage.registry import open_storage
from raydlio.units import GIB, KIB, MIB
from tests.support.faulty_proxy import FaultyProxy
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.slow_proxy import offset_and_length
from tests.support.storage_process import storage_process
from tests.support.workloads import tiny, write_dataset

UNET3D = Workload.preset("unet3d", "h100")


def sized(size_bytes, **keys):
    sizes = {"dataset.record_length_bytes": size_bytes, "dataset.record_length_bytes_stdev": 0}
    return UNET3D.override(sizes | keys)


@pytest.mark.parametrize(("objects", "direct"), [(False, False), (False, True), (True, False)])
def test_the_budget_changes_no_presets_reads(objects, direct):
    for preset in raydlio.presets():
        workload = Workload.preset(preset.model, preset.accelerator)
        small = workload.override({"reader.buffer_budget_bytes": 1})
        plans = {
            plan_reading(each, 1, objects=objects, direct=direct) for each in (workload, small)
        }
        assert len(plans) == 1


@pytest.mark.parametrize(
    ("size_bytes", "whole", "looks_up", "requests"),
    [(12e6, True, False, 256), (20e6, True, True, 256), (146e6, False, True, 1024)],
)
def test_unet3d_keeps_256_objects_in_flight_in_under_a_gib(size_bytes, whole, looks_up, requests):
    workload = sized(size_bytes)
    reading = plan_reading(workload, 7, objects=True)
    assert (reading.reads_in_flight, reading.requests_in_flight) == (256, requests)
    assert (reading.whole_files, bool(reading.ranges_at_once)) == (whole, looks_up)
    assert ReadMemory.at_best(workload, reading, 10_000).size_bytes < GIB / 2


def test_no_depth_is_cut():
    assert plan_reading(sized(KIB, **{"reader.read_threads": 32}), 7, objects=True).workers == 32
    for model, reads in (("dlrm", 256), ("flux", 512)):
        assert (
            plan_reading(Workload.preset(model, "b200"), 1, objects=False).reads_in_flight == reads
        )
    direct = plan_reading(sized(200 * MIB), 7, objects=False, direct=True)
    assert direct.whole_files


@pytest.mark.parametrize(
    ("keys", "objects", "direct"),
    [
        ({"storage.storage_type": "direct_fs", "storage.storage_library": "s3dlio"}, False, True),
        ({"reader.verify": True, "reader.read_threads": 32}, True, False),
        ({"reader.read_threads": 1024}, True, False),
        ({"dataset.record_length_bytes": 4 * GIB, "reader.read_threads": 1}, False, True),
    ],
)
def test_a_run_that_does_not_fit_is_refused_with_advice_that_works(keys, objects, direct):
    workload, hosts = (
        UNET3D.override(keys),
        [HostMemory("a", 1, GIB * GIB), HostMemory("b", 8, 8 * GIB)],
    )
    reading = plan_reading(workload, 7, objects=objects, direct=direct)
    memory = ReadMemory.at_best(workload, reading, 10**6)
    with pytest.raises(ConfigError, match=r"b has 8 GiB .* 8 ranks|a rank can have") as caught:
        memory.require_room(hosts)
    key, value = caught.value.hint.rpartition("--params ")[2].removesuffix(".").split("=")
    memory.changed({key: int(value)}).require_room(hosts)


def test_the_plan_says_what_memory_it_takes(capsys):
    from raydlio.cli.main import main

    words = "plan --model flux --accelerator-type b200 --num-accelerators 1 --data-dir /d"
    assert main(words.split()) == 0
    assert "16 GiB a rank for its reads, or 544 MiB on ext4" in capsys.readouterr().out


def test_a_real_run_is_refused_before_its_timing(cluster, tmp_path):
    keys = {"reader.odirect": True, "reader.read_threads": 4096}
    write_dataset(tiny(), tmp_path / "data")
    workload = tiny(dataset={"record_length_bytes": GIB}).override(keys)
    with pytest.raises(raydlio.UsageError, match="of memory, too little for 1 rank"):
        raydlio.run(workload, data_dir=tmp_path / "data", num_accelerators=1, progress=False)


def epoch_on_s3(workload, location):
    """In a process of its own. Returns the epoch's counters, and the files with zeros."""
    files, batch = workload.dataset.num_files_train, workload.reader.batch_size
    reading, context = plan_reading(workload, batch, objects=True), RankContext()
    sampler = context.state[ByteSampler] = ByteSampler(MIB)
    loop.set_up(context, workload, location, storage_options(workload, reading))
    shard = PatternFiles(Names.of(workload, "train"), files, 1).deal(files, None)(0)
    steps = files // batch
    epoch = loop.Epoch(phase="train", number=1, steps=steps, batch_size=batch, reading=reading)
    loop.prepare_epoch(context, epoch, shard)
    return loop.run_epoch(context), sampler.suspects()


class OneFile(FaultyProxy):
    """Gives one file for every key, but only once `together` requests are waiting."""

    def _local_span(self, path, byte_range):
        self.together.wait(60)
        return self.file, *offset_and_length(byte_range, self.file.stat().st_size)


def test_256_whole_objects_are_in_flight_and_still_checked(s3_server, tmp_path):  # noqa: F811
    keys = {"dataset.num_files_train": 256, "reader.batch_size": 8, "train.computation_time": 0}
    workload = sized(2 * MIB, **keys)
    write_dataset(workload.override({"dataset.num_files_train": 1}), tmp_path)
    (file,) = (tmp_path / "train").iterdir()
    content = file.read_bytes()
    epoch = f"__import__({__name__!r}, fromlist='*').epoch_on_s3(workload, storage.root)"
    with OneFile(s3_server) as proxy, storage_process("s3://bucket/data", proxy.env) as run:
        proxy.file, proxy.together = file, threading.Barrier(256)
        counters, suspects = run(epoch, workload=workload)
        assert [(each.method, each.range) for each in proxy.requests] == [("GET", None)] * 256
        assert (counters.requests, counters.bytes_read) == (256, 256 * len(content))
        assert not suspects

        few, proxy.together = (
            workload.override({"dataset.num_files_train": 8}),
            threading.Barrier(1),
        )
        file.write_bytes(content[:MIB] + bytes(512 * KIB) + content[MIB + 512 * KIB :])
        assert len(run(epoch, workload=few)[1]) == 8
        file.write_bytes(content[:-100])
        with pytest.raises(DatasetError, match=r"img_\d_of_8.npz: is not a whole ZIP"):
            run(epoch, workload=few)


@pytest.mark.parametrize("in_blocks", [False, True])
def test_a_filesystem_is_asked_the_same_when_bytes_are_dropped(tmp_path, monkeypatch, in_blocks):
    (tmp_path / "file").write_bytes(os.urandom(2 * MIB) + bytes(MIB) + os.urandom(MIB))
    storage, asked, preadv = open_storage(str(tmp_path)), [], os.preadv
    monkeypatch.setattr(storage, "copies", lambda fd, key: True)

    def logged(fd, parts, offset):
        asked.append((offset, sum(map(len, parts))))
        return preadv(fd, parts, offset)

    monkeypatch.setattr(os, "preadv", logged)
    lane, sampler = Lane(8 * MIB), ByteSampler(MIB)
    with storage.open("file", lane) as source:
        if in_blocks:
            source.read_in_blocks()
        source.witness = sampler
        assert list(source.drained(9, 4 * MIB - 1)) == [4 * MIB - 10]
        assert not lane._buffer and sampler.suspects() == ["file"]
        assert all(2 * MIB <= at < 3 * MIB for at in sampler.zeros["file"])
        list(source.chunks(9, 4 * MIB - 1))
        assert asked[0] == asked[1] and len(asked) == 2
        with pytest.raises(DatasetError, match="read 4,194,304 of 4,194,305 bytes"):
            list(source.drained(0, 4 * MIB + 1))


def test_bytes_that_keep_coming_are_no_outage():
    follower, recorded = Follower(0, "train", 0.0), Recorded()
    for second in range(1, 30):
        follower.read(Counts(bytes=second * MIB, waiting=256), second, recorded)
    follower.end(30, recorded)
    assert all(stop.end_s - stop.start_s < 2 for stop in recorded.stops)
