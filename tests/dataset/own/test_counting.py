"""Counts come from a small sample, and the ranks go by what they find."""

import gzip
import io
import os
import tarfile
import time

import h5py
import numpy as np
import pytest

from raydlio import Workload
from raydlio.dataset import manifest
from raydlio.formats.records.tfrecord import frame_header
from raydlio.kinds.training.driver import Training
from raydlio.storage.posix import PosixStorage
from raydlio.storage.registry import open_storage
from tests.support.own_data import codes, inspected, put, steps, trained
from tests.support.ranks import train_on_threads
from tests.support.s3 import s3_server  # noqa: F401

ROW_BYTES = 100


def tar(sizes):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w") as archive:
        for index, size in enumerate(sizes):
            for ending, length in (("jpg", int(size)), ("cls", 3)):
                member = tarfile.TarInfo(f"{index:05}.{ending}")
                member.size, member.mtime = length, 1.5  # As webdataset's, with a pax header.
                archive.addfile(member, io.BytesIO(bytes(length)))
    return file.getvalue()


def records(sizes):
    return b"".join(frame_header(int(size)) + bytes(int(size) + 4) for size in sizes)


def array(rows, save=np.save):
    save(file := io.BytesIO(), np.zeros((rows, ROW_BYTES), "u1"))
    return file.getvalue()


def save_hdf5(file, values):
    with h5py.File(file, "w") as opened:
        opened["x"] = values


WRITERS = {
    "csv": lambda rows: b"a,b\n" + (b"1," + b"x" * (ROW_BYTES - 3) + b"\n") * rows,
    "jsonl": lambda rows: (b'{"a":"' + b"x" * (ROW_BYTES - 9) + b'"}\n') * rows,
    "tfrecord": lambda rows: records([ROW_BYTES - 16] * rows),
    "npy": array,
    "h5": lambda rows: array(rows, save_hdf5),
}


@pytest.fixture
def touched(monkeypatch, sizes_are_listed):
    """The data files that were opened or looked up before the timing. Looking one up is slow."""
    keys, before = set(), set()

    def spy(name, pause_s):
        def spied(storage, key, *more):
            keys.add(key)
            time.sleep(pause_s)
            return real(storage, key, *more)

        real = getattr(PosixStorage, name)
        monkeypatch.setattr(PosixStorage, name, spied)

    monkeypatch.setattr("raydlio.dataset.sizes._FROM_MEMORY_S", 0.0005)
    spy("open", 0)
    spy("size", 0.001)
    measure = Training.measure
    monkeypatch.setattr(
        Training, "measure", lambda *a: before.update(keys - {manifest.KEY}) or measure(*a)
    )
    return before


def uneven(folder, ending):
    rows = np.random.default_rng(1).integers(10, 60, 200)
    for index, count in enumerate(rows):
        put(folder, f"{index:03}.{ending}", WRITERS[ending](count))
    params = {"dataset.num_samples_per_file": 77} if ending in ("npy", "h5") else {}
    return inspected(folder, **params), rows.sum()


@pytest.mark.parametrize("ending", WRITERS)
def test_uneven_files_are_not_all_touched_before_the_timing(tmp_path, touched, ending):
    found, rows = uneven(tmp_path, ending)
    result = trained(found)
    (count,) = result.train.steps_by_rank
    assert len(touched) <= 32 + 2 * 9  # The sample, and the timed look-ups of inspect and run.
    assert not found.exact and result.samples_are_estimated
    assert 0.7 * rows < count <= rows
    if ending != "h5":  # Its header is larger than these rows.
        assert result.train.bytes_read / count == pytest.approx(
            ROW_BYTES, rel=0.1 + (ending == "npy")
        )


@pytest.mark.parametrize("ending", ["csv", "jsonl", "tfrecord"])
def test_sizes_that_cost_nothing_make_the_estimate_close(tmp_path, ending):
    found, rows = uneven(tmp_path, ending)
    assert 0.99 * rows <= steps(found) <= rows


@pytest.mark.parametrize(("ending", "write"), [("tar", tar), ("tfrecord", records)])
@pytest.mark.parametrize("order", [list, sorted])
def test_shards_whose_samples_vary_much_give_the_steps_that_they_hold(
    tmp_path, ending, write, order
):
    for index in range(3):
        sizes = np.random.default_rng(index).lognormal(11, 1.5, 60)
        put(tmp_path, f"{index}.{ending}", write(order(sizes)))
    found = inspected(tmp_path)
    assert (found.samples, found.exact, steps(found)) == (180, True, 180)


@pytest.mark.parametrize("seed", range(3))
def test_an_estimate_gives_no_more_steps_than_the_data_holds(tmp_path, seed):
    sizes = np.random.default_rng(seed).lognormal(7, 1, 4000)
    put(tmp_path, "0.tar", tar(sizes))
    found = inspected(tmp_path)
    assert not found.exact
    assert 3600 <= steps(found) <= 4000


def test_a_wrong_estimate_is_owned_up_to_and_each_step_still_reads_real_samples(tmp_path):
    put(tmp_path, "0.tfrecord", records([1000] * 3000 + [100_000] * 100))
    result = trained(inspected(tmp_path))
    (count,) = result.train.steps_by_rank
    assert count > 3100 and "samples_repeated" in codes(result)
    assert result.train.bytes_read >= count // 3100 * os.path.getsize(tmp_path / "0.tfrecord")


@pytest.mark.parametrize("ranks", [1, 3])
@pytest.mark.parametrize(
    ("ending", "full", "empty"),
    [
        ("jsonl", WRITERS["jsonl"](3), b""),
        ("jsonl.gz", gzip.compress(WRITERS["jsonl"](3)), gzip.compress(b"")),
        ("csv", WRITERS["csv"](3), b"a,b\n"),
        ("tfrecord", records([9] * 3), b""),
        ("tar", tar([9] * 3), tar([])),
    ],
    ids=lambda each: each if isinstance(each, str) else "",
)
def test_an_empty_shard_that_the_sample_missed_is_skipped(
    tmp_path, touched, ending, full, empty, ranks
):
    put(tmp_path, [f"{index:03}.{ending}" for index in range(100)], full)
    put(tmp_path, f"001.{ending}", empty)
    found = inspected(tmp_path)
    assert "empty_files" not in codes(found)
    every = {"dataset.listing_validation_interval": 1}
    assert trained(found, ranks, **every).train.steps_by_rank == (300 // ranks,) * ranks
    written = {"format": found.format, "num_samples_per_file": 3}
    assert (
        train_on_threads(Workload.from_dict({"dataset": written}), tmp_path).status == "completed"
    )


def test_a_csv_has_a_header_and_quoted_line_breaks(tmp_path):
    put(tmp_path, "a.csv", b"id,text\n" + b'1,"one\ntwo ""2""\nthree"\n' * 50)
    found = inspected(tmp_path)
    assert (found.samples, found.exact, steps(found)) == (50, True, 50)


@pytest.mark.parametrize("rest", [b"", WRITERS["jsonl"](2)])
def test_one_large_shard_that_the_spacing_misses(tmp_path, rest):
    put(tmp_path, [f"{index:03}.jsonl" for index in range(100)], rest)
    put(tmp_path, "001.jsonl", WRITERS["jsonl"](900))
    found, rows = inspected(tmp_path), 900 + 99 * rest.count(b"\n")
    assert (found.samples, found.bytes, steps(found)) == (rows, rows * ROW_BYTES, rows)


def test_shards_with_samples_are_looked_for_among_many_empty_ones(tmp_path, touched):
    put(tmp_path, [f"{index:03}.jsonl" for index in range(100)], b"")
    put(tmp_path, "001.jsonl 050.jsonl", WRITERS["jsonl"](50))
    assert trained(inspected(tmp_path)).train.bytes_read >= 80 * ROW_BYTES


@pytest.mark.parametrize("order", [list, reversed])
def test_text_that_is_sorted_by_length(tmp_path, order):
    long, short = (b'{"a":"' + b"x" * length + b'"}\n' for length in (10_000, 1000))
    put(tmp_path, "0.jsonl", b"".join(order([long * 500, short * 9500])))
    result = trained(found := inspected(tmp_path))
    assert found.samples == pytest.approx(10_000, rel=0.05)
    assert 8000 <= result.train.steps_by_rank[0] <= 10_000


def test_an_object_stores_listing_gives_the_sizes(s3_server, monkeypatch):  # noqa: F811
    for name, value in s3_server.env.items():
        monkeypatch.setenv(name, value)
    storage = open_storage(root := f"s3://{s3_server.new_bucket()}/data")
    for index in range(40):
        storage.write(f"a/{index:02}.jsonl", [WRITERS["jsonl"](index)])
        storage.write(f"b/{index:02}.wav", [b"x" * index])
    found = inspected(root)
    assert (found.samples, steps(found), found.skipped[0].bytes) == (780, 780, 780)
    assert steps(inspected(f"{root}/b")) == 40
