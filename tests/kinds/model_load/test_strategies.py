"""Each strategy asks the storage for what its engine does, and `best` chooses among them."""

import shlex
from collections import Counter
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

import raydlio
from raydlio.analysis.contrast import compare
from raydlio.formats.arrays.safetensors import Tensor
from raydlio.kinds.model_load import driver, strategies
from raydlio.kinds.model_load.choice import storage_cache, strategy_to_use
from raydlio.kinds.model_load.diagnosis import diagnose
from raydlio.kinds.model_load.files import ModelFile
from raydlio.kinds.model_load.kind import MODEL_LOAD
from raydlio.kinds.model_load.rounds import places
from raydlio.kinds.model_load.settings import ModelLoadSettings, ReplicaSearchSettings
from raydlio.kinds.model_load.shares import mapped_spans
from raydlio.output.terminal import summary
from raydlio.results.kinds import view_of
from raydlio.results.summary import summarize
from raydlio.studies.search.find_max import FindMax
from raydlio.units import GIB, MIB
from tests.kinds.model_load.test_job import load, write_model
from tests.support.delays import Behaviour, Spell
from tests.support.made_up import Model, case_of
from tests.support.results import saved
from tests.support.slow_filesystem import require_fuse, slow_filesystem
from tests.support.tools import library


def codes(result):
    return {warning.code for warning in result.warnings}


def after_the_check(mount, folder, **settings):
    """The result, and the requests of the timed load."""
    result = load(folder, probe=False, **settings)
    began = result.transfers["started_unix_s"][0].as_py()
    return result, [each for each in mount.requests() if each.at >= began]


def test_mmap_asks_for_what_safetensors_does(tmp_path):
    require_fuse()
    library("torch")
    sizes = {"b": 3 * MIB, "a": 5 * MIB, "c": 100}
    save_file({k: np.ones(n, "u1") for k, n in sizes.items()}, tmp_path / "model.safetensors")
    with slow_filesystem(tmp_path, Behaviour()) as mount:
        with safe_open(f"{mount.addresses[0]}/model.safetensors", "pt") as file:
            for name in file.keys():  # noqa: SIM118
                file.get_tensor(name).numpy().sum()
        theirs = [each for each in mount.requests() if each.operation != "stat"]
    with slow_filesystem(tmp_path, Behaviour()) as mount:
        _, ours = after_the_check(mount, mount.addresses[0], strategy="mmap")
    assert len(theirs) > 8 and sorted(r[1:] for r in ours) == sorted(r[1:] for r in theirs)


@pytest.mark.parametrize(
    ("strategy", "copies"), [("mmap", 1), ("eager", 1), ("prefetch", 1), ("all", 2)]
)
def test_the_ranks_of_a_host_share_its_page_cache_unless_they_stream(tmp_path, strategy, copies):
    require_fuse()
    size = write_model(tmp_path, rows=2000)
    with slow_filesystem(tmp_path, Behaviour()) as mount:
        result, requests = after_the_check(
            mount, mount.addresses[0], strategy=strategy, tensor_parallel=2
        )
    assert result.model_load.bytes_read == pytest.approx(copies * size, rel=0.001)
    assert result.plan.direct == (strategy == "all") and "shared_cache" not in codes(result)
    if strategy != "all":  # Each of two opens that race may empty the cache of this mount.
        assert sum(each.size_bytes for each in requests) >= size
    else:
        assert sum(each.size_bytes for each in requests) == pytest.approx(2 * size, rel=0.02)


def test_replicas_that_share_a_page_cache_are_said_to(tmp_path):
    size = write_model(tmp_path)
    result = load(tmp_path, replicas=3, probe=False)
    [warning] = [each for each in result.warnings if each.code == "shared_cache"]
    assert warning.flatters and "3 replicas ran on 1 host" in warning.message
    assert result.model_load.bytes_read == size


@pytest.mark.parametrize(
    ("more", "ranks_a_host"),
    [({}, 4), ({"strategy": "all"}, None), ({"accelerators_per_host": 2}, 2)],
)
def test_a_search_through_the_page_cache_gives_each_replica_a_host(more, ranks_a_host):
    settings = ReplicaSearchSettings(model_dir="/m", ready_within=9, tensor_parallel=4, **more)
    assert FindMax(MODEL_LOAD, settings).settings.accelerators_per_host == ranks_a_host


def test_the_check_of_the_model_does_not_spare_the_load_its_look_ups(tmp_path):
    require_fuse()
    write_model(tmp_path)
    with slow_filesystem(tmp_path, Behaviour(first_lookup_s=0.2)) as mount:
        assert load(mount.addresses[0], probe=False).model_load.ready_s >= 2 * 0.2


def test_a_page_fault_that_fails_is_an_error_that_names_the_file(tmp_path, monkeypatch):
    require_fuse()
    write_model(tmp_path)
    with slow_filesystem(tmp_path, Behaviour()) as mount:
        evict = driver.ModelLoad._evict
        failing = Behaviour(errors=Spell(0))
        monkeypatch.setattr(
            driver.ModelLoad, "_evict", lambda *a: (evict(*a), mount.behave(failing))
        )
        with pytest.raises(raydlio.StorageError, match=r"00001-of-00002.*Input/output error"):
            load(mount.addresses[0], strategy="mmap")


@given(
    st.sampled_from(["a.q_proj.weight", "a.o_proj.weight", "a.experts.down_proj_blocks"]),
    st.lists(st.integers(1, 12), min_size=3, max_size=3),
    st.integers(1, 5),
    st.integers(1, 400),
)
def test_the_ranks_copy_each_byte_of_a_divided_tensor_once(name, shape, ranks, piece_bytes):
    size = 2 * int(np.prod(shape))
    file = ModelFile("a", 16 + size, (Tensor(name, "BF16", tuple(shape), 16, 16 + size),))
    whole = np.arange(16, 16 + size).reshape(*shape, 2)
    axis = {"q": 0, "o": 1, "e": 2}[name[2]]
    for place in range(ranks):
        copied = []
        for start, stop, *strides in mapped_spans(file, place, ranks, piece_bytes):
            width, step = strides or (stop - start, stop - start)
            copied += [at + n for at in range(start, stop, step) for n in range(width)]
        low, high = (shape[axis] * at // ranks for at in (place, place + 1))
        assert copied == whole.take(range(low, high), axis).ravel().tolist()


def test_a_replica_that_spans_hosts_prefetches_on_each():
    assert places([0, 0, 0, 1], 2) == [(0, 0, 2), (1, 1, 2), (0, 0, 1), (1, 0, 1)]


@pytest.mark.parametrize(
    ("filesystem", "model_gib", "strategy"),
    [
        ("ext4", 1, "mmap"),
        ("fuse.s3fs", 1, "mmap"),
        ("nfs4", 90, "prefetch"),
        ("lustre", 90, "prefetch"),
        ("lustre", 91, "mmap"),
        (None, 1, "all"),
    ],
)
def test_the_default_is_vllms(filesystem, model_gib, strategy):
    assert strategies.unconfigured(filesystem, model_gib * GIB, 100 * GIB) == strategy


def test_from_a_bucket_every_rank_streams_the_whole_model_by_default():
    plan = driver.ModelLoad(ModelLoadSettings(model_dir="s3://b/m", tensor_parallel=8)).plan
    assert (plan.strategy, plan.concurrency, plan.request_bytes) == ("all", 176, 8 * MIB)


@pytest.mark.parametrize(
    ("how", "words"),
    [
        (("mmap", None, False, 1), ["--safetensors-load-strategy", "lazy"]),
        (("prefetch", 4, False, 1), ["--safetensors-prefetch-num-threads", "4"]),
        (("all", 44, True, 8), ["--model-loader-extra-config", '{"concurrency":2}']),
        (("spans", None, True, 8), ["--model-loader-extra-config", '{"distributed":true}']),
    ],
)
def test_the_engines_flags_can_be_pasted_into_a_shell(how, words):
    assert shlex.split(strategies.vllm_flags(*how))[-2:] == words


@pytest.mark.parametrize(
    ("settings", "said"),
    [
        ({"model_dir": "s3://b", "strategy": "mmap"}, "needs a filesystem"),
        ({"strategy": "eager", "concurrency": 4}, "has no --concurrency"),
        ({"layers": 4}, "--layers shapes a generated model"),
    ],
)
def test_settings_that_no_engine_has_are_refused(settings, said):
    with pytest.raises(raydlio.UsageError, match=said):
        ModelLoadSettings(**{"model_dir": "/m"} | settings)


def test_best_tries_each_cold_and_answers_with_the_flag_and_both_times(tmp_path):
    require_fuse()
    (tmp_path / "m").mkdir()
    size = write_model(tmp_path / "m", rows=4000)
    with slow_filesystem(tmp_path / "m", Behaviour(latency_s=0.05)) as mount:
        result, requests = after_the_check(mount, mount.addresses[0], strategy="best")
    tried = {each.strategy: each for each in result.model_load.strategies}
    assert tried.keys() == {"mmap", "eager", "prefetch", "all"} and not result.outages
    reads = Counter(each.key for each in requests if each.offset <= MIB < sum(each[3:]))
    assert min(reads.values()) >= 5 and sum(each.size_bytes for each in requests) >= 5 * size
    best = tried[result.plan.strategy]
    assert best.strategy != "mmap" and result.model_load.ready_s == best.ready_s
    text = " ".join(summary(raydlio.load_result(saved(result, tmp_path))).split())
    assert f"With vLLM's {best.engine_flags}, ready in " in text and " instead of " in text


def test_a_flag_must_save_a_tenth_of_the_defaults_time():
    assert strategy_to_use({"mmap": 100, "eager": 91, "all": 95}, "mmap") == "mmap"
    assert strategy_to_use({"mmap": 100, "eager": 89, "all": 88}, "mmap") == "all"


def test_a_cache_in_the_storage_is_noticed_and_noise_is_not():
    assert storage_cache("all", 40, 10).flatters
    assert not storage_cache("all", 40, 36) and not storage_cache("all", 0.2, 0.1)


def test_the_times_of_two_models_of_different_sizes_are_not_judged(tmp_path):
    write_model(tmp_path / "a", rows=10), write_model(tmp_path / "b", rows=20_000)
    a, b = (summarize([view_of(load(tmp_path / name, probe=False))]) for name in "ab")
    [ready] = [each for each in compare(a, b, 5).ratios if each.figure == "ready_s"]
    assert (ready.finding, ready.reason) == ("not_judged", "the sizes differ")


@pytest.mark.parametrize(("opening", "cause"), [(0.3, "storage_metadata"), (0, "storage_latency")])
def test_slow_opens_that_held_the_probe_back_are_not_taken_for_latency(opening, cause):
    slow = case_of(Model(latency_s=0.2, bytes_per_s=1e9), needed=None)
    case = replace(slow, elapsed_s=slow.elapsed_s / 10, lookup_share=opening)
    plan = driver.ModelLoad(ModelLoadSettings(model_dir="/m", strategy="mmap")).plan
    assert diagnose(case, plan).bottleneck == cause
