"""What an object store is asked, and what comes of each way in which it can fail."""

import random
from urllib.parse import parse_qs, urlsplit

import pytest

from raydlio.dataset.manifest import load_manifest
from raydlio.errors import StorageError
from raydlio.units import KIB, MIB
from tests.support.storage_process import storage_process

DATA = random.Random(0).randbytes(200 * KIB)
READ = "storage.read_bytes('file')"
CHUNKS = "[len(chunk) for chunk in storage.open('file', Lane(request_bytes)).chunks()]"
UPLOAD = "storage.write('large', (bytes([n]) * (1 << 20) for n in range(mib)))"
SMALL_PARTS = {"S3DLIO_MULTIPART_PART_SIZE_MB": "5", "S3DLIO_MULTIPART_MAX_IN_FLIGHT": "2"}


@pytest.fixture
def client(proxy, s3_server, s3_root):
    s3_server.request("PUT", f"{s3_root.removeprefix('s3://')}/file", DATA)
    return lambda **options: storage_process(s3_root, proxy.env | SMALL_PARTS, **options)


def sent(proxy):
    return [(request.method, request.range) for request in proxy.requests]


def test_a_whole_read_is_one_plain_get(client, proxy):
    with client(whole_reads=True) as run:
        assert run(CHUNKS, request_bytes=100 * KIB) == [len(DATA)]
    assert sent(proxy) == [("GET", None)]


def test_an_object_that_fits_one_request_needs_no_head(client, proxy):
    with client() as run:
        assert run(CHUNKS, request_bytes=MIB) == [len(DATA)]
    assert sent(proxy) == [("GET", "bytes=0-1048575")]


def test_a_larger_object_is_read_in_ranges(client, proxy):
    with client() as run:
        assert run(CHUNKS, request_bytes=128 * KIB) == [128 * KIB, 72 * KIB]
    assert sent(proxy) == [
        ("GET", "bytes=0-131071"),
        ("HEAD", None),
        ("GET", "bytes=131072-204799"),
    ]


@pytest.mark.parametrize("fault", ["503", "short", "reset"])
@pytest.mark.parametrize("whole_reads", [False, True])
def test_a_passing_fault_is_retried_and_each_retry_counted(client, proxy, fault, whole_reads):
    proxy.inject(fault, times=3)
    with client(whole_reads=whole_reads) as run:
        assert run(READ) == DATA
        assert run("storage.retries") == 3
    assert len(proxy.requests) == 4


@pytest.mark.parametrize(("fault", "deadline_s"), [("stall", 60), ("silence", 8)])
def test_a_stuck_request_is_repeated_within_the_deadline(client, proxy, fault, deadline_s):
    proxy.inject(fault, times=1)
    with client(deadline_s=deadline_s) as run:
        assert run(READ) == DATA
        assert run("storage.retries") == 1


@pytest.mark.parametrize(
    ("fault", "cause"),
    [
        ("503", "overloaded or throttling"),
        ("short", "cut short"),
        ("reset", "connection broke"),
        ("stall", "did not answer in time"),
        ("trickle", "did not answer in time"),
        ("silence", "did not answer in time"),
    ],
)
def test_a_lasting_fault_names_the_object_and_the_cause(client, proxy, s3_root, fault, cause):
    proxy.inject(fault)
    with client(deadline_s=1.5) as run, pytest.raises(StorageError, match=cause) as caught:
        run(READ)
    assert f"cannot read {s3_root}/file at {proxy.endpoint}" in caught.value.message
    assert caught.value.hint


def test_many_threads_count_every_retry(client, proxy):
    proxy.inject("503", times=64)
    threads = "__import__('concurrent.futures').futures.ThreadPoolExecutor(64)"
    with client() as run:
        assert run(f"set({threads}.map(storage.read_bytes, ['file'] * 64))") == {DATA}
        assert run("storage.retries") == 64


def test_a_server_that_ignores_ranges_is_an_error(client, proxy):
    proxy.inject("no-range")
    with client() as run, pytest.raises(StorageError, match="ignores the Range header"):
        run("storage.open('file', Lane(4096)).read(10, 20)")


def test_a_refusal_is_not_retried_and_shows_no_key(client, proxy, s3_server):
    proxy.inject("echo")
    with client() as run, pytest.raises(StorageError, match="InvalidArgument") as caught:
        run(READ)
    assert len(proxy.requests) == 1
    assert s3_server.secret_key not in str(caught.value)
    assert s3_server.access_key not in str(caught.value)
    assert "Signature=***" in str(caught.value)


@pytest.mark.parametrize(
    "call", ["list(storage.list())", "storage.size('file')", "storage.delete('file')"]
)
def test_a_failure_is_never_taken_for_absence(client, proxy, call):
    proxy.inject("503")
    with client(deadline_s=1) as run, pytest.raises(StorageError, match="throttling"):
        run(call)


@pytest.mark.parametrize("fault", ["page", "blank"])
def test_an_answer_that_is_no_listing_is_not_an_empty_one(client, proxy, fault):
    proxy.inject(fault)
    with client() as run, pytest.raises(StorageError, match="does not answer as an object store"):
        run("list(storage.list())")


def test_a_listing_survives_a_failed_page_and_fails_with_a_subfolder(client, proxy, s3_server):
    keys = [f"sub/{number:04}" for number in range(1005)]
    with client(deadline_s=2) as run:
        for key in keys:
            s3_server.request("PUT", run("storage.uri(key)", key=key).removeprefix("s3://"))
        proxy.inject("503", times=1, match="continuation-token")
        assert run("sorted(storage.list('sub')), storage.retries") == (keys, 1)
        proxy.inject("short", match="sub%2F")
        with pytest.raises(StorageError, match=r"cannot list \S+/sub/ .*cut short"):
            run("list(storage.list())")


def test_check_asks_for_single_keys(client, proxy):
    with client() as run:
        run("storage.check(writing=False)")
    unused, root = (parse_qs(urlsplit(request.path).query) for request in proxy.requests)
    assert unused["prefix"][0].endswith(".partial/")
    assert root["prefix"][0].endswith("/")  # S3 Express takes no other prefix.
    assert root["max-keys"] == ["1"]


def test_a_store_that_refuses_a_multi_object_delete_gets_plain_ones(client, proxy):
    proxy.inject("md5", method="POST", match="?delete")
    with client() as run:
        run("storage.check(writing=True), storage.write('new', [b'1']), storage.delete('new')")
        assert run("storage.size('new'), storage.capabilities().delete") == (None, True)
    deletes = [each.method for each in proxy.requests if each.method in ("POST", "DELETE")]
    assert deletes == ["POST", "DELETE", "DELETE"]


def test_keys_that_cannot_list_need_no_manifest(client, proxy):
    for match in ("list-type", "manifest", "absent"):  # Amazon answers them 403 for a missing key.
        proxy.inject("denied", match=match)
    with client() as run:
        run("storage.check(writing=False), storage.read_bytes('file')")
        assert run("load(storage)", load=load_manifest) is None
        with pytest.raises(StorageError, match="missing, or access is denied"):
            run("storage.read_bytes('absent')")


def test_a_denied_object_is_not_missing_for_keys_that_can_list(client, proxy):
    proxy.inject("denied", match="/file")
    with client() as run, pytest.raises(StorageError, match="access is denied"):
        run("storage.size('file')")


def test_a_rank_starts_threads_for_its_share_of_the_cores(client):
    threads = "storage.size('file') and len(__import__('os').listdir('/proc/self/task'))"
    with client(cores=1) as one, client(cores=6) as six:
        assert six(threads) - one(threads) >= 5


def test_a_small_write_is_one_put_and_is_retried(client, proxy):
    proxy.inject("503", times=2)
    with client() as run:
        assert run(UPLOAD, mib=5) == 5 * MIB
        assert sent(proxy) == [("PUT", None)] * 3
        assert run("storage.retries, storage.size('large')") == (2, 5 * MIB)


def test_an_upload_takes_memory_for_its_parts_in_flight_only(client):
    peak = "int(open('/proc/self/status').read().split('VmHWM:')[1].split()[0]) * 1024"
    with client() as run:
        run(UPLOAD, mib=12)
        before = run(peak)
        assert run(UPLOAD, mib=250) == 250 * MIB
        assert run(peak) - before < 80 * MIB
        run("storage.delete('large')")
