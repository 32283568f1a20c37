"""Serving requests from a shared cache, on storage that works and on storage that does not."""

import errno
import itertools
import json
import os
import threading
import time
import zlib
from pathlib import Path

import pytest

import raydlio
from raydlio.errors import RaydlioError, StorageError, UsageError
from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.kinds.kvcache.store import ChunkStore
from raydlio.kinds.kvcache.view import _plan_rows, during
from raydlio.output.terminal import summary
from raydlio.results.kinds import view_of
from raydlio.storage.base import WriteRaceError
from raydlio.storage.posix import PosixSource, PosixStorage
from tests.support.command import eventually
from tests.support.ranks import ThreadGroup, run_on
from tests.support.results import saved

CHUNK_BYTES = 8192
SMALL = {"model": "llama3.1-8b", "scale": 1 / 4096, "prefill_rate": 1e7}
TWICE = [(0, [1, 2]), (0.6, [1, 2, 3])]


def serve(tmp_path, rows=None, group=None, ranks=2, **settings):
    """A row is a time and the prompt's blocks, each of two chunks."""
    if rows:
        lines = (
            {"timestamp": 1000 * at, "input_length": 512 * len(ids), "hash_ids": ids}
            for at, ids in rows
        )
        settings["trace"] = tmp_path / "trace.jsonl"
        settings["trace"].write_text("\n".join(map(json.dumps, lines)))
    job = KvCache(
        KvCacheSettings(cache_dir=tmp_path / "cache", num_accelerators=ranks, **SMALL | settings)
    )
    return run_on(group or ThreadGroup(ranks), job)


def after_each_write(monkeypatch, action):
    write = PosixStorage.write

    def wrapped(storage, key, chunks, **options):
        size = write(storage, key, chunks, **options)
        if key.endswith((".data", ".bin")):
            action(storage.prefix + key)
        return size

    monkeypatch.setattr(PosixStorage, "write", wrapped)


def before_each_read(monkeypatch, action):
    fetch = PosixSource._fetch
    monkeypatch.setattr(PosixSource, "_fetch", lambda *given: (action(), fetch(*given))[1])


def codes(result):
    return {warning.code for warning in result.warnings}


@pytest.mark.parametrize("layout", ["lmcache", "vllm"])
def test_one_host_reads_what_another_wrote_and_only_that_is_removed(tmp_path, layout, monkeypatch):
    (tmp_path / "cache").mkdir()
    (tmp_path / "cache/theirs.data").write_text("a user's")
    written = []
    after_each_write(monkeypatch, lambda path: written.append(Path(path).read_bytes()))
    result = serve(tmp_path, TWICE, ThreadGroup(1, 1), layout=layout, chunk_tokens=256)
    found = result.kvcache
    assert (found.requests, found.input_tokens, found.hit_tokens) == (2, 2560, 1024)
    assert (found.bytes_read, found.bytes_written) == (4 * CHUNK_BYTES, 6 * CHUNK_BYTES)
    assert len(zlib.compress(b"".join(written))) >= 6 * CHUNK_BYTES
    assert os.listdir(tmp_path / "cache") == ["theirs.data"]

    folder = saved(result, tmp_path / "results")
    loaded = raydlio.load_result(folder)
    assert loaded.kvcache == found
    assert "1,024 of 2,560 tokens" in summary(loaded)
    raydlio.report(folder, csv=tmp_path / "out.csv")
    assert "ttft_p99_s" in (tmp_path / "out.csv").read_text()
    hits = [{f.quantity.key: f.value for f in during(loaded, [s])} for s in ((0, 0.5), (0.5, 9))]
    assert [round(each["hit_percent"]) for each in hits] == [0, 67]


def test_the_mooncake_sample_accounts_for_every_repeated_block(tmp_path, fixtures):
    trace = fixtures / "traces/mooncake-conversation.jsonl"
    found = serve(tmp_path, ranks=1, trace=trace, speedup=1e4, scale=1e-5, duration=0.005).kvcache
    reuse = found.reuse
    assert reuse.hit + reuse.partial + reuse.being_written + reuse.unserved == (
        2 * reuse.repeated_blocks
    )
    assert (reuse.evicted, reuse.not_visible) == (0, 0)
    assert found.bytes_read == 4096 * reuse.hit


def test_the_storage_never_holds_more_than_the_capacity(tmp_path, monkeypatch):
    held, lock, create, delete = [], threading.Lock(), PosixStorage._create, PosixStorage.delete

    def counting(storage, path):
        with lock:
            descriptor = create(storage, path)
            held.append(len({entry.inode() for entry in os.scandir(storage.root)}))
        return descriptor

    def locked(storage, key):
        with lock:
            delete(storage, key)

    monkeypatch.setattr(PosixStorage, "_create", counting)
    monkeypatch.setattr(PosixStorage, "delete", locked)
    rows = [(0, list(range(20))), (0, list(range(50, 70))), (0.8, list(range(20)))]
    result = serve(tmp_path, rows, capacity=11 * CHUNK_BYTES)
    assert 6 <= max(held) <= 11  # With the folder's marker.
    assert (result.kvcache.hit_tokens, result.kvcache.reuse.evicted) == (0, 40)
    assert "small_capacity" in codes(result)


@pytest.mark.parametrize("loses", [os.unlink, lambda path: os.truncate(path, CHUNK_BYTES // 2)])
@pytest.mark.parametrize("every", [1, 5])
def test_storage_that_loses_what_it_acknowledged_fails_the_run(tmp_path, monkeypatch, loses, every):
    writes = itertools.count()
    after_each_write(monkeypatch, lambda path: next(writes) % every or loses(path))
    with pytest.raises(RaydlioError, match=r"the storage lost \d of 6 files .*\.data"):
        serve(tmp_path, TWICE, ranks=1)


def test_zeroed_writes_fail_a_run_that_reads_nothing(tmp_path, monkeypatch):
    after_each_write(monkeypatch, lambda path: Path(path).write_bytes(bytes(CHUNK_BYTES)))
    with pytest.raises(RaydlioError, match=r"\.data: .* not those that were written"):
        serve(tmp_path, TWICE[:1])


def test_misses_of_storage_whose_writes_lag_are_no_gain(tmp_path, monkeypatch):
    rows = [(0, list(range(10))), (1.6, list(range(10))), (3.4, [0])]
    write, look_up, answers = PosixStorage.write, ChunkStore.look_up, []

    def noted(store, files):
        answers.append(answer := look_up(store, files))
        return answer

    def late(storage, key, chunks, **options):
        if key.endswith(".data"):
            time.sleep(1.8)
            eventually(lambda: len(answers) >= 2)  # No write lands before the second look-up.
        return write(storage, key, chunks, **options)

    monkeypatch.setattr(ChunkStore, "look_up", noted)
    monkeypatch.setattr(PosixStorage, "write", late)
    # Look-ups share the writers' threads, so the 20 writes must leave some free.
    result = serve(tmp_path, rows, ranks=1, concurrency=40, probe=False)
    assert (result.kvcache.reuse.due, result.kvcache.reuse.late) == (22, 20)
    assert result.kvcache.ttft.p99_s < 0.5 and result.diagnosis.bottleneck != "none"
    view = view_of(result)
    assert view.verdict.tone == "poor" and "91% of the chunks that should have" in view.shortfall


def test_each_rate_is_over_its_own_time(tmp_path, monkeypatch):
    after_each_write(
        monkeypatch, lambda path: time.sleep(0.6 * (len(os.listdir(os.path.dirname(path))) > 5))
    )
    found = serve(tmp_path, TWICE, ranks=1, probe=False).kvcache
    serving_s = found.duration_s - found.write_backlog_s
    assert found.write_backlog_s > 0.3
    assert found.read_bytes_per_s == pytest.approx(found.bytes_read / serving_s)
    assert found.write_bytes_per_s == pytest.approx(found.bytes_written / found.duration_s)


@pytest.mark.parametrize("fault", ["another chunk", "a hole"])
def test_wrong_bytes_fail_the_run(tmp_path, monkeypatch, fault):
    contents = []

    def spoil(path):
        with open(path, "r+b") as file:
            contents.append(own := file.read())
            file.seek(0)
            file.write(contents[0] if fault == "another chunk" else own[:4096] + bytes(4096))

    after_each_write(monkeypatch, spoil)
    with pytest.raises(RaydlioError, match=r"\.data: .* not those that were written"):
        serve(tmp_path, TWICE)


def test_a_failed_read_fails_the_run(tmp_path, monkeypatch):
    def fail():
        raise StorageError("Input/output error")

    before_each_read(monkeypatch, fail)
    with pytest.raises(RaydlioError, match="Input/output error"):
        serve(tmp_path, TWICE)


@pytest.mark.parametrize("errors", [1, 99])
def test_a_chunk_that_another_host_replaced_while_it_was_open_is_read_again(
    tmp_path, monkeypatch, errors
):
    preadv, reads = os.preadv, itertools.count()

    def stale(fd, *arguments):
        if os.readlink(f"/proc/self/fd/{fd}").endswith(".data") and next(reads) < errors:
            raise OSError(errno.ESTALE, os.strerror(errno.ESTALE))
        return preadv(fd, *arguments)

    monkeypatch.setattr(os, "preadv", stale)
    if errors == 1:
        assert serve(tmp_path, TWICE).kvcache.hit_tokens == 1024
    else:
        with pytest.raises(RaydlioError, match="Stale file handle"):
            serve(tmp_path, TWICE)


def test_a_chunk_that_two_ranks_write_at_once_is_the_winners(tmp_path, monkeypatch):
    both, lock, rename = threading.Barrier(2), threading.Lock(), os.rename

    def without_replacing(old, new):
        if new.endswith(".data"):
            both.wait(20)
        with lock:
            if new.endswith(".data") and os.path.exists(new):
                raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
            rename(old, new)

    monkeypatch.setattr(os, "rename", without_replacing)
    found = serve(tmp_path, [(0, [1]), (0, [1]), (0.6, [1])], concurrency=1).kvcache
    assert (found.bytes_written, found.hit_tokens) == (2 * CHUNK_BYTES, 512)


def test_a_race_that_nobody_wins_fails_the_run(tmp_path, monkeypatch):
    def lose(path):
        os.unlink(path)
        raise WriteRaceError("another writer finished it first")

    after_each_write(monkeypatch, lose)
    with pytest.raises(RaydlioError, match="another writer"):
        serve(tmp_path, TWICE)


def test_a_chunk_of_full_size_that_is_still_being_written_is_a_miss(tmp_path, monkeypatch):
    def barred(storage, key, lane):
        if key.endswith(".data") and lane.request_bytes:  # Not for the clean-up.
            raise WriteRaceError("it is still being written")
        return PosixSource(storage, key, lane)

    monkeypatch.setattr(PosixStorage, "open", barred)
    found = serve(tmp_path, TWICE).kvcache
    assert (found.requests, found.hit_tokens, found.bytes_written) == (2, 0, 6 * CHUNK_BYTES)


@pytest.mark.parametrize(
    ("capacity", "size_bytes", "shown"), [(None, 1 << 40, "1 TiB"), ("2TiB", 2 << 40, "2 TiB")]
)
def test_a_cache_on_an_object_store_is_bounded(capacity, size_bytes, shown):
    job = KvCache(
        KvCacheSettings(cache_dir="s3://bucket/kv", num_accelerators=2, capacity=capacity, **SMALL)
    )
    assert job.plan.capacity_bytes == size_bytes
    assert dict(_plan_rows(job.plan))["Capacity"] == shown


@pytest.mark.parametrize(("filesystem", "warns"), [("lustre", False), ("fuse.s3fs", True)])
def test_o_direct_rules_out_a_parallel_filesystems_cache(tmp_path, monkeypatch, filesystem, warns):
    monkeypatch.setattr("raydlio.storage.posix.filesystem_of", lambda path: filesystem)
    assert ("cache_unknown" in codes(serve(tmp_path, TWICE, o_direct=True))) == warns
    [buffered] = [w for w in serve(tmp_path, TWICE).warnings if w.code == "cache_unknown"]
    assert "add --o-direct" in buffered.message


def test_latency_counts_from_the_schedule_and_slow_reads_lose(tmp_path, monkeypatch):
    before_each_read(monkeypatch, lambda: time.sleep(0.01))
    result = serve(tmp_path, [(0, [1])] + [(0.5, [1])] * 50, ranks=1, concurrency=1)
    found = result.kvcache
    assert found.ttft.max_s >= 100 * 0.01
    assert found.reading_beat_recomputing is False
    assert found.load_bytes_per_s < found.break_even_bytes_per_s
    assert found.break_even_bytes_per_s == pytest.approx(1e7 * CHUNK_BYTES / 256)


def test_an_accelerator_prefills_one_request_at_a_time(tmp_path):
    result = serve(tmp_path, [(0, [n]) for n in range(10)], ranks=1, prefill_rate=5120)
    assert result.kvcache.ttft.max_s >= 1
    assert result.diagnosis.bottleneck == "accelerator"


def test_requests_that_wait_too_long_are_dropped_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("raydlio.kinds.kvcache.plan._LEAST_PATIENCE_S", 0)
    rows = [(0, [n]) for n in range(100)]
    result = serve(tmp_path, rows, ranks=1, prefill_rate=25_600, duration=0.1)
    assert 100 - result.kvcache.requests == result.kvcache.unserved_requests > 50
    assert "overloaded" in codes(result)


def test_writes_that_wait_too_long_are_dropped_and_counted(tmp_path, monkeypatch):
    monkeypatch.setattr("raydlio.kinds.kvcache.plan._LEAST_PATIENCE_S", 0)
    after_each_write(monkeypatch, lambda path: time.sleep(0.5))
    result = serve(tmp_path, [(0, list(range(50)))], ranks=1, duration=0.5)
    figures = result.kvcache
    assert 100 - figures.bytes_written / result.plan.chunk_bytes == figures.unwritten_chunks > 50
    assert "write_backlog" in codes(result)


def test_the_memory_tier_spares_the_storage(tmp_path):
    found = serve(tmp_path, TWICE, ranks=1, memory=3 * CHUNK_BYTES).kvcache
    assert (found.hit_tokens, found.memory_hit_tokens, found.bytes_read) == (1024, 768, CHUNK_BYTES)


def test_hosts_must_share_the_storage_and_it_must_have_room(tmp_path, monkeypatch):
    with pytest.raises(StorageError, match="h2 does not see what h1 writes"):
        serve(tmp_path, TWICE, ThreadGroup(1, 1, own_disks=True))
    monkeypatch.setattr(PosixStorage, "free_bytes", lambda storage: 20_000)
    with pytest.raises(StorageError, match=r"needs 52 KiB"):
        serve(tmp_path, TWICE, capacity="1GiB")


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"model": "gpt"}, "no model is named"),
        ({"rate": float("nan")}, "--rate must be a number, not nan"),
        ({"duration": "soon"}, "--duration must be"),
        ({"capacity": "10KiB"}, "too little for a chunk"),
        ({"capacity": -1}, "--capacity must be"),
        ({"speedup": 2}, "goes with --trace"),
        ({"trace": "absent.csv"}, "Cannot read the trace"),
    ],
)
def test_bad_settings_are_refused(tmp_path, settings, problem):
    with pytest.raises(UsageError, match=problem):
        serve(tmp_path, **settings)


def test_another_rank_cleans_up_for_one_that_died(tmp_path):
    group = ThreadGroup(2)
    job = KvCache(KvCacheSettings(cache_dir=tmp_path, num_accelerators=2, duration=0.1, **SMALL))
    job.prepare(group)
    job.measure(group)

    def dead(*_):
        raise RaydlioError("rank 0 died")

    group.contexts[0].open_storage = dead
    job.clean_up(group)
    assert os.listdir(tmp_path) == []


def test_an_interrupted_run_leaves_nothing(cluster, tmp_path):
    cancel, cache = threading.Event(), tmp_path / "cache"

    def interrupt():
        try:
            eventually(lambda: list(cache.glob("*/*.data")))
        finally:
            cancel.set()

    threading.Thread(target=interrupt).start()
    with pytest.raises(raydlio.Interrupted) as ending:
        raydlio.kvcache(cache_dir=cache, num_accelerators=2, rate=20, cancel=cancel, **SMALL)
    assert ending.value.result.status == "interrupted"
    assert os.listdir(cache) == []
