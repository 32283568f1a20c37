"""What every storage that keeps files must do."""

import random
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

from raydlio.errors import DatasetError, NotFoundError
from raydlio.storage.base import Lane
from raydlio.storage.registry import open_storage
from raydlio.units import KIB, MIB

REQUEST_BYTES = 64 * KIB


def noise(size_bytes, seed=0):
    return random.Random(seed).randbytes(size_bytes)


@pytest.mark.parametrize(
    "size_bytes", [0, 1, 4097, REQUEST_BYTES, REQUEST_BYTES + 1, 3 * REQUEST_BYTES]
)
def test_a_file_reads_back_whole_and_is_tallied(storage, size_bytes):
    data, lane = noise(size_bytes), Lane(REQUEST_BYTES)
    assert storage.write("a/file", [data[:5], b"", data[5:]], sync=True) == size_bytes
    with storage.open("a/file", lane) as source:
        assert b"".join(bytes(chunk) for chunk in source.chunks()) == data
        assert source.size == storage.size("a/file") == size_bytes
    assert (lane.bytes_read, lane.busy_since, lane.key) == (size_bytes, 0, "a/file")
    if size_bytes:
        requests = 1 if storage.options.whole_reads else -(-size_bytes // REQUEST_BYTES)
        assert lane.requests == requests


def test_any_range_reads_back(storage):
    data, dice = noise(300_001), random.Random(1)
    storage.write("file", [data])
    with storage.open("file", Lane(REQUEST_BYTES)) as source:
        for _ in range(20):
            start, stop = sorted(dice.randrange(len(data) + 1) for _ in range(2))
            assert source.read(start, stop - start) == data[start:stop]
            pieces = [bytes(chunk) for chunk in source.chunks(start, stop)]
            assert b"".join(pieces) == data[start:stop]
            assert max(map(len, pieces)) <= REQUEST_BYTES
        assert source.read(7, 0) == b""
        assert b"".join(bytes(chunk) for chunk in source.chunks(299_000)) == data[299_000:]


@pytest.mark.parametrize(("offset", "got"), [(90, 10), (100, 0), (9000, 0)])
def test_reading_past_the_end_names_the_file(storage, offset, got):
    storage.write("short", [noise(100)])
    with (
        storage.open("short", Lane(REQUEST_BYTES)) as source,
        pytest.raises(DatasetError, match=f"/short: read {got} of 20 bytes"),
    ):
        source.read(offset, 20)


def test_a_missing_file_is_not_found(storage):
    assert storage.size("absent") is None
    for use in (lambda s: s.size, lambda s: s.read(0, 1), lambda s: list(s.chunks())):
        with pytest.raises(NotFoundError, match="/absent"), storage.open("absent", Lane(KIB)) as s:
            use(s)


def test_a_large_file_may_come_from_one_reused_buffer(storage):
    pieces = [noise(3 * MIB + 1, seed) for seed in range(12)]

    def reused():
        buffer = bytearray(len(pieces[0]))
        for buffer[:] in pieces:
            yield buffer

    assert storage.write("large", reused()) == sum(map(len, pieces))
    assert storage.read_bytes("large") == b"".join(pieces)


def test_chunks_of_wider_items_count_in_bytes(storage):
    array = np.arange(12, dtype=np.float32).reshape(3, 4)
    assert storage.write("array", [array.data, array[:0].data]) == 48
    assert storage.read_bytes("array") == array.tobytes()


@pytest.mark.parametrize("size_bytes", [10, 17 * MIB])
@pytest.mark.parametrize("error", [ZeroDivisionError, KeyboardInterrupt])
def test_a_failed_write_leaves_the_old_file(storage, size_bytes, error):
    def failing():
        yield bytes(size_bytes)
        raise error

    storage.write("kept", [b"old"])
    for key in ("kept", "new"):
        with pytest.raises(error):
            storage.write(key, failing())
    assert storage.read_bytes("kept") == b"old"
    assert list(storage.list()) == ["kept"]


def test_a_write_replaces_the_file(storage):
    for data in (b"the longer one", b"short"):
        storage.write("file", [data])
        assert (storage.read_bytes("file"), storage.size("file")) == (data, len(data))


def test_listing_is_recursive_and_stays_in_its_folder(storage):
    train = ["train/a", "train/x/y/b", *(f"train/{number}/sub/c" for number in range(20))]
    others = ["train2/a", "train.txt", "top"]
    for key in train + others:
        storage.write(key, [b"1"])
    assert sorted(storage.list("train")) == sorted(storage.list("train/")) == sorted(train)
    assert sorted(storage.list()) == sorted(train + others)
    assert list(storage.list("tra")) == []
    assert sorted(open_storage(storage.root + "/").list("train2")) == ["train2/a"]


def test_odd_names_are_only_names(storage):
    keys = ["a b/ü+%20&?#=.npz", "star*/x*", "stars/y", "NoSuchKey", "quote'/\"<x>"]
    for key in keys:
        storage.write(key, [key.encode()])
    assert sorted(storage.list()) == sorted(keys)
    assert [storage.read_bytes(key).decode() for key in keys] == keys


def test_deleting_removes_one_file_and_may_be_repeated(storage):
    for key in ("a", "ab"):
        storage.write(key, [b"1"])
    storage.delete("a")
    storage.delete("a")
    assert list(storage.list()) == ["ab"]


def test_check_wants_data_for_reading_and_leaves_nothing(storage):
    with pytest.raises(NotFoundError, match="raydlio datagen"):
        open_storage(storage.uri("absent")).check(writing=False)
    storage.check(writing=True)
    storage.write("file", [b"1"])
    storage.check(writing=False)
    assert list(storage.list()) == ["file"]


def test_256_threads_share_a_storage(storage):
    files = [noise(5000, seed) for seed in range(8)]
    for number, data in enumerate(files):
        storage.write(str(number), [data])
    with ThreadPoolExecutor(256) as pool:
        assert list(pool.map(storage.read_bytes, "01234567" * 64)) == files * 64
    assert storage.retries == 0
