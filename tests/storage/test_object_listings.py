"""What each kind of object store tells of its objects and of its unfinished uploads."""

import re
import time

import pytest

from raydlio.errors import StorageError
from raydlio.storage.base import partial_name

XML_STORES = ["s3", "public", "gs"]


def begin_upload(server, run, key):
    path = run("storage.root").partition("://")[2].removesuffix("data") + key
    answer = server.request("POST", path, query="uploads=").decode()
    upload_id = re.search("<UploadId>(.*)</UploadId>", answer)[1]
    server.request("PUT", path, b"part", query=f"partNumber=1&uploadId={upload_id}")
    return upload_id


@pytest.mark.parametrize("store", [*XML_STORES, "az"], indirect=True)
def test_a_walk_has_sizes_times_and_partial_files_but_no_placeholders(store):
    run, put = store
    began, partial = time.time(), f"a/{partial_name()}"
    sizes = {"a/empty": 0, "a/events.parquet/part+0": 3, partial: 2, "ab": 1}
    for key in ("data/", "data/a/", "data/a/events.parquet/", "data/a/none/", "data2/other"):
        put(key)
    for key, size_bytes in sizes.items():
        put(f"data/{key}", bytes(size_bytes))
    found = run("dict(storage.walk())")
    assert {key: status.size_bytes for key, status in found.items()} == sizes
    for key, listed in found.items():
        status = run("storage.status(key)", key=key)
        assert status.size_bytes == listed.size_bytes
        assert int(began) <= status.modified_at == int(listed.modified_at) <= time.time()
    assert run("dict(storage.walk('a'))").keys() == sizes.keys() - {"ab"}
    assert run("set(storage.list())") == sizes.keys() - {partial}
    assert run("storage.status('absent'), list(storage.walk('absent'))") == (None, [])


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_a_walk_asks_for_a_page_when_it_needs_it_and_repeats_only_that(store, proxy):
    run, put = store
    for key in (keys := [f"{number:04}" for number in range(1005)]):
        put(f"data/{key}")
    assert (run("next(storage.walk())[0]"), len(proxy.requests)) == ("0000", 1)
    proxy.inject("503", times=2, match="continuation-token")
    assert run("list(dict(storage.walk())), storage.retries") == (keys, 2)
    assert len(proxy.requests) == 1 + 4
    proxy.inject("page")
    with pytest.raises(StorageError, match="does not answer as an object store"):
        run("list(storage.walk())")


@pytest.mark.parametrize("store", XML_STORES, indirect=True)
def test_unfinished_uploads_are_listed_by_folder_and_aborted(store, s3_server):
    run, _ = store
    began = time.time()
    ids = {key: begin_upload(s3_server, run, key) for key in ("data/a/x y", "data/ab", "data2/z")}
    (upload,) = run("list(storage.uploads('a'))")
    assert (upload.key, upload.id) == ("a/x y", ids["data/a/x y"])
    assert int(began) <= upload.began_at <= time.time()
    for _ in range(2):
        run("storage.abort(upload)", upload=upload)
    assert [each.key for each in run("list(storage.uploads())")] == ["ab"]


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_uploads_are_listed_page_by_page_with_the_times_that_the_store_gives(store, proxy):
    run, _ = store
    for key, is_truncated in (("a", "true"), ("b", "false")):
        proxy.answer(
            f"<ListMultipartUploadsResult><IsTruncated>{is_truncated}</IsTruncated>"
            f"<NextKeyMarker>data/{key}</NextKeyMarker><NextUploadIdMarker>7</NextUploadIdMarker>"
            f"<Upload><Key>data/{key}</Key><UploadId>7</UploadId>"
            "<Initiated>2001-09-09T01:46:40.250Z</Initiated></Upload></ListMultipartUploadsResult>"
        )
    assert run("list(storage.uploads())") == [("a", "7", 1e9 + 0.25), ("b", "7", 1e9 + 0.25)]
    assert "key-marker=data%2Fa&upload-id-marker=7" in proxy.requests[1].path


@pytest.mark.parametrize("store", ["s3"], indirect=True)
def test_uploads_that_may_not_be_listed_are_none_but_an_outage_is_an_error(store, s3_server, proxy):
    run, _ = store
    begin_upload(s3_server, run, "data/a")
    proxy.inject("denied", times=1)
    assert run("[len(list(storage.uploads())) for _ in range(2)]") == [0, 1]
    proxy.inject("503")
    with pytest.raises(StorageError, match="throttling"):
        run("list(storage.uploads())")


@pytest.mark.parametrize(
    ("store", "unused"),
    [("s3", {"obstore", "botocore"}), ("public", {"s3dlio"}), ("gs", {"s3dlio"})],
    indirect=["store"],
)
def test_reading_an_object_imports_only_the_library_that_reads_it(store, unused):
    run, put = store
    put("data/file", b"abc")
    assert run("storage.read_bytes('file')") == b"abc"
    assert not unused & run("{name.split('.')[0] for name in __import__('sys').modules}")
