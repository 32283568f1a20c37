"""The files, requests and threads of LMCache 0.5.7 and vLLM 0.36, from their source and traces."""

import json
import os
import re
import threading
import time
from array import array
from collections import Counter

import pytest

import raydlio
from raydlio.config.models.presets import PRESETS
from raydlio.errors import StorageError, UsageError
from raydlio.kinds.kvcache.driver import KvCache
from raydlio.kinds.kvcache.engine_threads import engine_threads
from raydlio.kinds.kvcache.mlperf.sizes import TOKEN_BYTES
from raydlio.kinds.kvcache.order_of_use import OwnFiles, uses_by_engine
from raydlio.kinds.kvcache.plan import MARKER_BYTES, plan_kvcache, prefill_of
from raydlio.kinds.kvcache.prompt_files import PromptFiles
from raydlio.kinds.kvcache.recipe import CacheRecipe
from raydlio.kinds.kvcache.requests import Request, Schedule
from raydlio.kinds.kvcache.settings import KvCacheSettings
from raydlio.kinds.kvcache.view import plan_summary
from raydlio.kinds.kvcache.workers import Workers
from raydlio.rank import probe
from raydlio.rank.activity import Activity
from raydlio.units import KIB, MIB
from tests.kinds.kvcache.test_serving import CHUNK_BYTES, TWICE, after_each_write, serve
from tests.support.ranks import ThreadGroup


def settings_of(model="llama3.1-8b", **settings):
    return KvCacheSettings(model=model, **{"num_accelerators": 16, "duration": 1} | settings)


def plan_of(model="llama3.1-8b", **settings):
    return plan_kvcache(settings_of(model, **settings))[0]


@pytest.mark.parametrize(
    ("model", "layout", "size", "tokens", "file_bytes", "windows"),
    [
        ("llama3.1-8b", "lmcache", 1, 256, 32 * MIB, [None]),
        ("llama3.1-8b", "vllm", 1, 64, 8 * MIB, [None]),
        ("llama3-70b", "lmcache", 8, 256, 10 * MIB, [None] * 8),
        ("llama3-70b", "vllm", 8, 64, 20 * MIB, [None]),
        ("llama3-70b", "lmcache", 16, 256, 10 * MIB, [None] * 16),  # Each head is on two ranks.
        ("llama3-70b", "vllm", 16, 64, 40 * MIB, [None]),
        ("deepseek-v3", "lmcache", 8, 256, 256 * 70_272, [None]),
        ("deepseek-v3", "vllm", 8, 64, 64 * 70_272, [None]),
        ("gpt-oss-120b", "lmcache", 1, 256, 18 * MIB, [None]),
        ("gpt-oss-120b", "vllm", 1, 64, 2304 * KIB, [128, None]),
    ],
)
def test_a_chunk_has_the_engines_files(model, layout, size, tokens, file_bytes, windows):
    plan = plan_of(model, layout=layout, tensor_parallel=size)
    assert (plan.chunk_tokens, plan.chunk_bytes, [*plan.windows]) == (tokens, file_bytes, windows)
    assert (plan.request_bytes, plan.engines) == (file_bytes, 16 // size)


def test_a_config_sizes_the_cache_and_vllm_pads_its_groups_of_layers(tmp_path):
    kinds = (["sliding_attention"] * 5 + ["full_attention"]) * 2 + ["sliding_attention"]
    config = PRESETS["gpt-oss-20b"] | {"num_hidden_layers": 13, "layer_types": kinds}
    (tmp_path / "mine").mkdir()
    (tmp_path / "mine/config.json").write_text(json.dumps(config))
    plan = plan_of(tmp_path / "mine", layout="vllm", chunk_tokens=16)
    assert (plan.model, plan.windows) == ("mine", (128,) * 6 + (None,))
    assert plan.chunk_bytes == 2 * 16 * 2048
    assert raydlio.plan(model=tmp_path / "mine", num_accelerators=1, rate=1).chunk_bytes == 13 << 19


def test_mlperfs_sizes_are_those_of_the_presets():
    assert {name: plan_of(name).chunk_bytes // 256 for name in TOKEN_BYTES} == TOKEN_BYTES
    assert (TOKEN_BYTES["llama3.1-8b"], TOKEN_BYTES["gpt-oss-120b"]) == (131_072, 73_728)


def test_names_have_the_engines_form_and_clean_knows_them():
    lmcache, vllm = plan_of(tensor_parallel=4).key(7), plan_of("gpt-oss-20b", layout="vllm").key(7)
    assert re.fullmatch(r"llama3\.1-8b@0x04030403@0@[0-9a-f]{64}\.data", lmcache)
    assert re.fullmatch(r"gpt-oss-20b_[0-9a-f]{12}_r0/(...)/(..)_g1/\1\2[0-9a-f]{59}\.bin", vllm)
    recipe = CacheRecipe("run", 4096)
    assert recipe.names(lmcache) and recipe.names(vllm)
    assert recipe.makes_folder(os.path.dirname(vllm))


@pytest.mark.parametrize(
    ("settings", "size_bytes", "direct"),
    [({}, 12, False), ({"o_direct": True}, 12, True), ({"layout": "vllm"}, 3, True)],
)
def test_a_file_is_one_write_and_one_read_with_no_sync(
    tmp_path, monkeypatch, settings, size_bytes, direct
):
    calls, measure = Counter(), KvCache.measure

    def counted(patch, name):
        real = getattr(os, name)

        def call(fd, *arguments):
            answer = real(fd, *arguments)
            if os.readlink(f"/proc/self/fd/{fd}").startswith(str(tmp_path)):
                calls[name, answer] += 1
            return answer

        patch.setattr(os, name, call)

    def watched(job, group):
        with monkeypatch.context() as patch:
            for name in ("write", "preadv", "fsync"):
                counted(patch, name)
            measure(job, group)

    monkeypatch.setattr(KvCache, "measure", watched)
    result = serve(tmp_path, [(0, [1]), (1, [1])], ranks=1, scale=3 / 8, probe=False, **settings)
    found, size_bytes = result.kvcache, size_bytes * MIB
    wanted = {("write", size_bytes): 24 * MIB, ("preadv", size_bytes): found.bytes_read}
    assert {call: count * size_bytes for call, count in calls.items()} == {
        call: total for call, total in wanted.items() if total
    }
    assert result.plan.direct == direct


def test_each_engine_spreads_a_requests_files_over_its_threads_in_its_own_way():
    def shape(layout, files):
        threads = engine_threads(plan_of(layout=layout), Workers(Activity()))
        return [(len(q.pool.lanes), [*map(len, q.split(range(files)))]) for q in threads]

    assert shape("lmcache", 7) == [(4, [2, 2, 2, 1]), (48, [1] * 7), (4, [2, 2, 2, 1])]
    assert shape("vllm", 200) == [(1, [200]), (32, [200]), (32, [128, 72])]
    assert plan_of("tiny-1b").concurrency == 256


@pytest.mark.parametrize(("take_sides", "order"), [(False, "wwr"), (True, "rww")])
def test_shared_threads_take_the_oldest_task_or_that_of_their_side(take_sides, order):
    workers, go, done = Workers(Activity()), threading.Event(), []
    reads, writes = workers.shared_pools("worker", 1, [0, 0], take_sides=take_sides)
    reads.submit(lambda lane: go.wait(20))
    tasks = [
        pool.submit(lambda lane, name: done.append(name), name)
        for pool, name in ((writes, "w"), (writes, "w"), (reads, "r"))
    ]
    go.set()
    for task in tasks:
        workers.result(task)
    assert "".join(done) == order and workers.stop(20)


def test_lmcaches_look_ups_wait_behind_its_writes(tmp_path, monkeypatch):
    after_each_write(monkeypatch, lambda path: time.sleep(0.1))
    rows = [(0, list(range(16))), (0.3, [0])]
    result = serve(tmp_path, rows, ranks=1, probe=False)
    assert result.requests["behind_writes_s"].to_pylist()[1] > 0.2
    assert result.diagnosis.bottleneck != "metadata"


@pytest.mark.parametrize("operation", ["reads", "writes"])
def test_only_an_engines_first_rank_probes(tmp_path, monkeypatch, operation):
    bursts, burst = [], probe.burst
    monkeypatch.setattr(probe, "burst", lambda *given: bursts.append(b := burst(*given)) or b)
    monkeypatch.setattr("raydlio.runner.probe.wants_probe", lambda case: True)
    monkeypatch.setattr("raydlio.runner.probe._BURST_S", (0.1, 0.1))
    monkeypatch.setattr("raydlio.kinds.kvcache.driver.settled", lambda *_: None)
    rows = TWICE if operation == "reads" else TWICE[:1]
    result = serve(tmp_path, rows, tensor_parallel=2, o_direct=True)
    assert sum(each.tasks > 0 for each, _ in bursts) == len(bursts) / 2 > 0, result.warnings


def test_vllm_keeps_a_sliding_window_only_where_a_later_prompt_can_resume():
    files, stored = PromptFiles(64, [128, None]), set()

    def ask(*chunks):
        """The hits, and the chunks whose sliding layers are read and written."""
        request = Request(0, 64 * len(chunks) + 5, array("Q", chunks))
        found = files.find(request, stored.__contains__)
        read, written = files.to_read(chunks, found.hits), files.to_write(request, found)
        assert stored.issuperset(read) and len(read) == files.count_to_read(found.hits)
        stored.update(written)
        return found.hits, *([f // 2 for f in each if not f % 2] for each in (read, written))

    assert ask(1, 2, 3, 4, 5, 6) == (0, [], [5, 6])
    assert ask(1, 2, 3, 4, 5, 6, 7) == (6, [5, 6], [7])  # The next turn.
    assert ask(1, 2, 3, 14, 15, 16) == (0, [], [2, 3, 15, 16])  # It finds a shared prefix.
    assert ask(1, 2, 3, 24) == (3, [2, 3], [24])


def test_gpt_oss_reads_half_its_layers_only_within_their_window(tmp_path):
    result = serve(tmp_path, TWICE, model="gpt-oss-20b", layout="vllm")
    found, size_bytes = result.kvcache, result.plan.chunk_bytes
    assert (found.hit_tokens, found.bytes_read) == (1024, (16 + 2) * size_bytes)
    assert found.bytes_written == result.plan.distinct_bytes == (24 + 3 + 3) * size_bytes
    assert (found.reuse.hit, found.reuse.repeated) == (16, 16)


def test_an_engine_of_several_accelerators_has_a_file_for_each_and_computes_faster(tmp_path):
    result = serve(tmp_path, TWICE, ThreadGroup(2, 2), ranks=4, tensor_parallel=2)
    found = result.kvcache
    assert (result.plan.chunk_bytes, found.hit_tokens) == (CHUNK_BYTES // 2, 1024)
    assert (found.bytes_read, found.bytes_written) == (4 * CHUNK_BYTES, 6 * CHUNK_BYTES)
    assert result.requests["rank"].to_pylist() == [0, 2]
    assert result.requests["prefill_s"].to_pylist() == [1024 / 2e7, 512 / 2e7]


def test_attention_makes_the_end_of_a_long_prompt_dearer():
    prefill = prefill_of(settings_of())
    short, long = prefill.seconds(256), prefill.seconds(65_536 + 256, 65_536)
    assert 256 / short == pytest.approx(prefill.tokens_per_s, rel=0.01)
    assert (long - short) * 989e12 * 0.63 == pytest.approx(256 * 65_536 * 32 * 4 * 4096)
    stated = prefill_of(settings_of(prefill_rate=256))
    assert stated.seconds(256) == stated.seconds(65_536 + 256, 65_536) == 1


def test_a_chunk_that_only_another_engine_hits_outlives_its_writers_newer_ones(tmp_path):
    own = [(0.3 * n, [n]) for n in range(4)]
    rows = [row for at_s, ids in own for row in ((at_s, ids), (at_s + 0.2, [0]))]
    found = serve(tmp_path, rows, capacity=MARKER_BYTES + 2 * 4 * CHUNK_BYTES).kvcache
    assert found.evicted_chunks >= 4 and found.reuse.evicted == 0


def test_files_are_evicted_by_their_last_use_on_any_engine():
    prompts = [[1, 2], [9], [3, 4], [1, 2, 5], [6], [3, 7]]
    requests = [Request(at_s, len(each), array("Q", each)) for at_s, each in enumerate(prompts)]
    uses = uses_by_engine(Schedule(requests, [0, 0, 0, 2, 0, 1]), 2)

    def order(now_s):
        own = OwnFiles(PromptFiles(1, [None]), requests[::2], uses[0])
        for file, at_s in ((1, 0), (2, 0), (3, 2), (4, 2), (6, 4)):
            own.add(file, at_s)
        return [own.pop_oldest(now_s) for _ in range(5)]

    assert (order(4.5), order(5)) == ([3, 4, 2, 1, 6], [4, 2, 1, 6, 3])


def test_the_plan_states_the_assumed_reuse_and_the_memory(tmp_path):
    (trace := tmp_path / "t.csv").write_text("TIMESTAMP,ContextTokens\n0,25600\n5,25600\n")
    text = " ".join(plan_summary(plan_of(trace=trace, duration=9, reuse=0.5, seed=3)).split())
    assert "--reuse 0.5 with --seed 3 lets 50% of the tokens hit" in text
    assert "up to 1.62 GiB of memory an engine" in text


def test_buffers_that_do_not_fit_are_refused_and_never_cut(tmp_path):
    group = ThreadGroup(2)
    object.__setattr__(group.facts[0], "memory_bytes", 64 * KIB)
    with pytest.raises(UsageError, match=r"2 ranks may take 160 KiB, and h1 has 64 KiB"):
        serve(tmp_path, TWICE, group)


def test_o_direct_is_refused_where_the_filesystem_lacks_it(tmp_path, monkeypatch):
    monkeypatch.setattr("raydlio.kinds.kvcache.folder._check", lambda *_: (False, False))
    with pytest.raises(StorageError, match="refuses O_DIRECT"):
        serve(tmp_path, TWICE, o_direct=True)


@pytest.mark.parametrize(
    ("settings", "problem"),
    [
        ({"tensor_parallel": 3}, "cannot share the attention heads"),
        ({"tensor_parallel": 32}, "does not make whole engines of 32"),
        ({"tensor_parallel": 8, "hosts": "a:12,b:4"}, "must lie on one host, and a has 12"),
        ({"layout": "vllm", "chunk_tokens": 100}, "a multiple of 16 tokens"),
        ({"chunk_tokens": 0}, "--chunk-tokens must be"),
        ({"reuse": 0.5}, "--reuse goes with --trace"),
        ({"reuse": 40}, "--reuse must be"),
    ],
)
def test_settings_that_no_engine_takes_are_refused(settings, problem):
    with pytest.raises(UsageError, match=problem):
        plan_of(**settings)


def test_a_cache_of_8_bits_has_files_of_half_the_size():
    assert plan_of(kv_dtype="fp8").chunk_bytes == 16 * MIB
