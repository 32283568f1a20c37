"""Uploads in parts: their sizes, their retries, and what a failed one leaves."""

import pytest

from raydlio.errors import StorageError
from raydlio.storage.base import WriteRaceError
from raydlio.storage.objects.upload import first_part_bytes, part_bytes
from raydlio.units import GIB, MIB
from tests.support.command import eventually
from tests.support.storage_process import storage_process

UPLOAD = "storage.write('large', (bytes([n]) * (1 << 20) for n in range(12)))"
CONTENT = b"".join(bytes([n]) * MIB for n in range(12))
LEFT = "storage.size('large'), list(storage.uploads())"
TIB = 1024 * GIB


def parts_sent(proxy):
    return sum(each.method == "PUT" and "partNumber" in each.path for each in proxy.requests)


@pytest.mark.parametrize("store", ["s3", "gs"], indirect=True)
def test_each_request_of_an_upload_is_repeated_and_counted(store, proxy):
    run, _ = store
    proxy.inject("503", times=1, method="POST", match="?uploads")
    proxy.inject("503", times=2, match="partNumber=2")
    proxy.inject("reset", times=1, match="partNumber=3")
    proxy.inject("503", times=1, method="POST", match="uploadId")
    assert run(f"{UPLOAD}, storage.retries") == (len(CONTENT), 5)
    assert run("storage.read_bytes('large')") == CONTENT
    assert parts_sent(proxy) == 3 + 3


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_part_that_gets_no_answer_is_repeated(store, proxy):
    run, _ = store
    proxy.inject("silence", times=1, match="partNumber=2")
    assert run(f"{UPLOAD}, storage.retries") == (len(CONTENT), 1)


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_an_upload_that_is_gone_has_ended_well_only_if_its_object_is_there(store, proxy):
    run, _ = store
    gone = ("<Error><Code>NoSuchUpload</Code></Error>", 404)
    finish = {"method": "POST", "match": "uploadId"}
    proxy.inject("reset", times=1, **finish)
    proxy.answer(*gone, **finish)
    with pytest.raises(StorageError, match="aborted by someone else"):
        run(UPLOAD)
    proxy.inject("lost", times=1, **finish)
    proxy.answer(*gone, **finish)
    assert run(f"{UPLOAD}, storage.read_bytes('large')") == (len(CONTENT), CONTENT)


@pytest.mark.parametrize(
    ("store", "fault", "method", "match", "cause"),
    [
        ("s3", "503", "PUT", "partNumber=2", "throttling"),
        ("s3", "silence", "PUT", "partNumber=2", "in time"),
        ("s3", "blank", "PUT", "partNumber=2", "not answer as an object store"),
        ("s3", "503", "POST", "uploadId", "throttling"),
        ("s3", "page", "POST", "uploadId", "not answer as an object store"),
        ("gs", "denied", "PUT", "partNumber=1", "denied"),
        ("gs", "denied", "POST", "uploadId", "denied"),
    ],
    indirect=["store"],
)
def test_a_failed_upload_leaves_no_object_and_no_parts(store, proxy, fault, method, match, cause):
    run, _ = store
    proxy.inject(fault, method=method, match=match)
    with pytest.raises(StorageError, match=rf"cannot write \S+/large.*{cause}"):
        run(UPLOAD)
    assert run(LEFT) == (None, [])


def failing():
    yield CONTENT
    raise StorageError("no more bytes")


@pytest.mark.parametrize("store", ["gs"], indirect=True)
def test_an_upload_whose_source_fails_is_aborted_though_that_takes_retries(store, proxy):
    run, _ = store
    proxy.inject("503", times=2, method="DELETE")
    with pytest.raises(StorageError, match="no more bytes"):
        run("storage.write('large', failing())", failing=failing)
    assert run(LEFT) == (None, [])


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_part_that_outlasts_the_abort_is_followed_by_another(store, proxy):
    run, _ = store
    proxy.inject("silence", match="partNumber=1")
    proxy.inject("denied", match="partNumber=2")
    with pytest.raises(StorageError, match="denied"):
        run(UPLOAD)
    eventually(lambda: sum(each.method == "DELETE" for each in proxy.requests) == 2)


def overtaken(storage):
    """Another writer finishes while this one's first blocks are at the store."""
    yield bytes(40 * MIB)
    storage.write("large", [CONTENT])


@pytest.mark.parametrize("store", ["az"], indirect=True)
def test_on_azure_the_writer_that_finishes_second_has_lost_a_race(store):
    run, _ = store
    with pytest.raises(WriteRaceError, match="another writer finished it first"):
        run("storage.write('large', overtaken(storage))", overtaken=overtaken)
    assert run("storage.read_bytes('large')") == CONTENT


def test_the_part_size_follows_the_largest_file(proxy, s3_root):
    env = proxy.env | {"S3DLIO_MULTIPART_PART_SIZE_MB": "5"}
    with storage_process(s3_root, env, largest_file_bytes=30_000 * MIB) as run:
        run(UPLOAD)
    assert parts_sent(proxy) == 2


@pytest.mark.parametrize("size_bytes", [GIB, 157 * GIB, 5 * TIB])
def test_an_object_of_known_size_fits_in_equal_parts(size_bytes):
    first = first_part_bytes(16 * MIB, size_bytes)
    parts = -(-size_bytes // first)
    assert parts <= 10_000
    assert part_bytes(first, parts) == first
    assert (first == 16 * MIB) == (size_bytes == GIB)


def test_the_parts_of_an_object_of_unknown_size_grow_to_hold_the_largest():
    sizes = [part_bytes(16 * MIB, number) for number in range(1, 10_001)]
    assert sum(sizes) >= 5 * TIB
    assert max(sizes) <= 5 * GIB
