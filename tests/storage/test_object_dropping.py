"""Large answers whose bytes are dropped as they arrive: the requests, the checks and the faults."""

import http.server
import random
import threading
from dataclasses import replace

import pytest

from raydlio.errors import DatasetError, NotFoundError, StorageError
from raydlio.storage.base import Dropping
from raydlio.units import GIB, KIB, MIB
from tests.support.faulty_proxy import FaultyProxy
from tests.support.storage_process import storage_process

DATA = random.Random(0).randbytes(2 * MIB + 5)
ENDS = (DATA[: 4 * KIB], DATA[-4 * KIB :], len(DATA))
SKIM = (
    "[(bytes(view[:4096]), bytes(view[-4096:]), len(view)) "
    "for view in storage.open(key, Lane(4 << 20)).skimmed()][0]"
)
DRAIN = "list(storage.open('file', Lane(4 << 20)).drained(5, stop))"
WHOLE = {"whole_reads": True, "cores": 2, "dropping": Dropping(budget_bytes=1)}


@pytest.fixture
def put(s3_server, s3_root):
    def put(key, body):
        s3_server.request("PUT", f"{s3_root.removeprefix('s3://')}/{key}", body)

    put("file", DATA)
    return put


@pytest.mark.parametrize("store", ["s3", "public", "gs", "az"], indirect=True)
def test_every_store_gives_an_objects_ends_and_counts_its_bytes(store):
    run, _ = store
    for key in ("file", "a b+é"):
        run("storage.write(key, [data])", key=key, data=DATA)
    dropping = "open_storage(storage.root, options)"
    options = run("StorageOptions(**given)", given=WHOLE)
    assert run(SKIM.replace("storage", dropping), key="a b+é", options=options) == ENDS
    drain = DRAIN.replace("storage", dropping)
    roomy = replace(options, dropping=Dropping(budget_bytes=GIB))
    assert run(SKIM.replace("storage", dropping), key="file", options=roomy) == ENDS
    for each in (options, roomy):
        assert run(drain, stop=len(DATA), options=each) == [2 * MIB]
    assert run(f"{dropping}.kept_bytes()", options=options)
    with pytest.raises(DatasetError, match="read 2,097,152 of 2,097,153 bytes"):
        run(drain, stop=len(DATA) + 1, options=options)
    with pytest.raises(NotFoundError):
        run(SKIM.replace("storage", dropping), key="absent", options=options)


def test_a_large_object_is_asked_for_as_s3dlio_does(put, proxy, s3_root):
    large = DATA * 16 + b"end"
    put("large", large)
    options = {"dropping": Dropping(budget_bytes=1, ranges_at_once=4)}
    with storage_process(s3_root, proxy.env, **options) as run:
        assert run(SKIM, key="file") == ENDS
        assert [(each.method, each.range) for each in proxy.requests] == [
            ("HEAD", None),
            ("GET", None),
        ]
        for heads in (["HEAD"], []):  # Its size is asked once.
            proxy.reset()
            assert run(SKIM, key="large") == (large[: 4 * KIB], large[-4 * KIB :], len(large))
            assert [each.method for each in proxy.requests] == heads + ["GET"] * 9
        starts = range(0, len(large), 4 * MIB)
        ranges = {f"bytes={at}-{min(at + 4 * MIB, len(large)) - 1}" for at in starts}
        assert {each.range for each in proxy.requests} == ranges
        proxy.reset()
        proxy.inject("silence", times=4)
        run(
            f"__import__('threading').Thread(target=lambda: {SKIM}, daemon=True).start()",
            key="large",
        )
        while len(proxy.requests) < 4:  # None has been answered.
            threading.Event().wait(0.01)
        threading.Event().wait(0.2)
        assert len(proxy.requests) == 4


def test_a_passing_fault_is_retried_and_its_bytes_count_once(put, proxy, s3_root):
    counts = "[len(next(storage.open('file', lane).skimmed())), lane.bytes_read, lane.requests]"
    with storage_process(s3_root, proxy.env, deadline_s=3, **WHOLE) as run:
        for retries, fault in enumerate(["503", "short", "reset", "stall"], 1):
            proxy.inject(fault, times=1)
            assert run(f"(lambda lane: {counts})(Lane(1))") == [len(DATA), len(DATA), 1]
            assert run("storage.retries") == retries


def test_a_lasting_fault_names_the_object_and_the_cause(put, proxy, s3_root):
    causes = {"503": "throttling", "short": "cut short", "reset": "connection broke"}
    causes |= {"trickle": "did not answer in time", "denied": "access is denied"}
    with storage_process(s3_root, proxy.env, deadline_s=0.6, **WHOLE) as run:
        for fault, cause in causes.items():
            proxy.reset()
            proxy.inject(fault, match="file")
            with pytest.raises(StorageError, match=f"cannot read {s3_root}/file at .*{cause}"):
                run(SKIM, key="file")
        proxy.reset()
        proxy.inject("no-range")
        with pytest.raises(StorageError, match="ignores the Range header"):
            run("list(storage.open('file', Lane(2 << 20)).drained(0, 2 << 20))")


def test_an_answer_that_keeps_coming_may_outlast_the_deadline(put, proxy, s3_root):
    proxy.bytes_per_s = MIB
    with storage_process(s3_root, proxy.env, deadline_s=1.5, **WHOLE) as run:
        assert run(SKIM, key="file") == ENDS
        assert run("storage.retries") == 0


@pytest.mark.parametrize("budget_bytes", [1, GIB])
def test_the_budget_changes_no_request_over_tls(put, s3_server, s3_root, budget_bytes):
    options = WHOLE | {"dropping": Dropping(budget_bytes=budget_bytes)}
    with (
        FaultyProxy(s3_server, prefix="/s3", tls=True) as proxy,
        storage_process(s3_root, proxy.env, **options) as run,
    ):
        assert [run(SKIM, key=key) for key in ("file", "file")] == [ENDS] * 2
        assert run(DRAIN, stop=len(DATA)) == [2 * MIB]
        assert [each.range for each in proxy.requests] == [None, None, f"bytes=5-{len(DATA) - 1}"]


def test_an_untrusted_certificate_is_refused(s3_server, s3_root):
    with (
        FaultyProxy(s3_server, tls=True) as proxy,
        storage_process(s3_root, proxy.env | {"AWS_CA_BUNDLE": None}, **WHOLE) as run,
        pytest.raises(StorageError, match="certificate is not trusted"),
    ):
        run(SKIM, key="file")


def test_a_proxy_and_a_redirect_are_obeyed(put, proxy, s3_server, s3_root):
    through = s3_server.env | {"HTTP_PROXY": proxy.endpoint, "NO_PROXY": "", "no_proxy": None}
    for env in (through, proxy.env | {"S3DLIO_FOLLOW_REDIRECTS": "1"}):
        proxy.reset()
        proxy.redirect = env is not through
        with storage_process(s3_root, env, **WHOLE) as run:
            assert run(SKIM, key="file") == ENDS
        assert len(proxy.requests) == 1


def test_answers_in_chunks_or_without_a_length_are_read(s3_server):
    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            if "unsized" in self.path:
                self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n" + DATA)
                return
            self.wfile.write(b"HTTP/1.1 200 OK\r\nTransfer-Encoding: chunked\r\n")
            self.wfile.write(b"Connection: close\r\n\r\n")
            for chunk in (DATA[:3], DATA[3:-7], DATA[-7:], b""):
                self.wfile.write(b"%x\r\n%s\r\n" % (len(chunk), chunk))

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.05,), daemon=True).start()
        env = s3_server.env | {"AWS_ENDPOINT_URL": f"http://127.0.0.1:{server.server_port}"}
        with storage_process("s3://bucket/data", env, **WHOLE) as run:
            assert [run(SKIM, key=key) for key in ("chunked", "unsized")] == [ENDS] * 2
        server.shutdown()
