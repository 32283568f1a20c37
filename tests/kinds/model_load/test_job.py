"""Loading models that the safetensors library wrote, and generating ones that it reads."""

import json

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.numpy import save_file

import raydlio
from raydlio.formats.arrays.safetensors import Tensor
from raydlio.kinds.model_load.driver import ModelLoad
from raydlio.kinds.model_load.files import INDEX, ModelFile
from raydlio.kinds.model_load.plan import smaller_counts
from raydlio.kinds.model_load.settings import ModelLoadSettings
from raydlio.kinds.model_load.shares import ranges_of
from raydlio.output.terminal import summary
from raydlio.storage.posix import PosixSource, PosixStorage
from raydlio.units import MIB
from tests.support.delays import Behaviour
from tests.support.ranks import ThreadGroup, run_on
from tests.support.results import saved
from tests.support.slow_filesystem import require_fuse, slow_filesystem

SHARDS = [f"model-{number:05}-of-00002.safetensors" for number in (1, 2)]


def write_model(folder, rows=300):
    folder.mkdir(exist_ok=True)
    weights = {}
    for number, shard in enumerate(SHARDS):
        tensors = {f"{number}.w": np.ones((rows, 256), "f4"), f"{number}.norm": np.ones(256, "f4")}
        save_file(tensors, folder / shard)
        weights |= dict.fromkeys(tensors, shard)
    (folder / INDEX).write_text(json.dumps({"weight_map": weights}))
    return sum((folder / shard).stat().st_size for shard in SHARDS)


def load(folder, group=None, **arguments):
    keeps = arguments.pop("keep", False)
    job = ModelLoad(ModelLoadSettings(model_dir=folder, keep=keeps, **arguments))
    return run_on(group or ThreadGroup(job.ranks), job)


@pytest.mark.parametrize(
    ("strategy", "copies"), [("slices", 1), ("spans", 1), ("files", 1), ("all", 2)]
)
def test_each_replica_reads_the_model_and_leaves_it_alone(tmp_path, strategy, copies):
    size = write_model(tmp_path / "m")
    (tmp_path / "m/adapter.safetensors").write_text("the index does not name this")
    before = {path: path.stat().st_mtime_ns for path in (tmp_path / "m").iterdir()}
    result = load(tmp_path / "m", replicas=3, tensor_parallel=2, strategy=strategy)
    found = result.model_load
    assert 3 * copies * size <= found.bytes_read < 3 * copies * size * 1.01
    assert found.ready_s == max(found.replica_ready_s) and len(found.replica_ready_s) == 3
    assert [each.replicas for each in found.scaling] == [1, 2, 3]
    assert found.scaling[0].bytes_read * 3 == found.bytes_read
    assert before == {path: path.stat().st_mtime_ns for path in (tmp_path / "m").iterdir()}
    loaded = raydlio.load_result(saved(result, tmp_path))
    assert loaded.model_load == found and "By replicas  1: " in summary(loaded)
    raydlio.report(loaded, output=tmp_path / "a.html", trace=tmp_path / "a.json")
    assert "Each replica" in (tmp_path / "a.html").read_text()


@pytest.mark.parametrize("strategy", ["slices", "spans"])
@given(st.lists(st.tuples(st.integers(1, 50), st.integers(1, 5)), max_size=5), st.integers(1, 9))
def test_the_ranks_stream_every_large_tensor_once(strategy, shapes, ranks):
    tensors, end = [], 100
    for rows, width in shapes:
        tensors.append(Tensor("t", "U8", (rows, width * 70_000), end, end + rows * width * 70_000))
        end = tensors[-1].stop
    file = ModelFile("a", end, tuple(tensors))
    shares = (ranges_of([file], strategy, place, ranks, MIB) for place in range(ranks))
    ranges = [each for share in shares for each in share]
    bodies = sorted((start, stop) for _, start, stop in ranges)
    assert [start for start, _ in bodies] == [100, *(stop for _, stop in bodies)][:-1]
    assert sum(stop - start for _, start, stop in ranges) == end - 100


def test_requests_go_from_front_to_back_and_end_with_the_tensors(tmp_path, monkeypatch):
    sizes_mib = {"a": 8, "b": 2, "c": 2, "d": 20, "e": 1}
    tensors = {name: np.ones(size * MIB, "u1") for name, size in sizes_mib.items()}
    save_file(tensors, tmp_path / "model.safetensors")
    fetch, lengths = PosixSource._fetch, []

    def noted(source, offset, length):
        lengths.append(length)
        return fetch(source, offset, length)

    monkeypatch.setattr(PosixSource, "_fetch", noted)
    load(tmp_path, concurrency=1)
    assert [length / MIB for length in lengths if length >= MIB][:6] == [8, 4, 8, 8, 4, 1]


def test_the_time_includes_the_headers_that_a_loader_must_read_before_any_tensor(tmp_path):
    require_fuse()
    write_model(tmp_path)
    with slow_filesystem(tmp_path, Behaviour(latency_s=0.1)) as mount:
        result = load(mount.addresses[0], strategy="all")
    assert result.model_load.ready_s >= 3 * 0.1  # The length, the header, and the tensors.


def cut_by(count):
    return lambda path: path.write_bytes(path.read_bytes()[:-count])


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (cut_by(1), "is cut short: it has"),
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "has only 0 bytes"),
        (lambda path: path.write_bytes(b"version https://git-lfs.github.com"), "Git LFS pointer"),
        (lambda path: path.write_bytes(b"\xff" * 64), "the limit is 100,000,000"),
        (lambda path: path.write_bytes(b"\2" + bytes(7) + b"[]"), "not that of a safetensors"),
        (lambda path: save_file({"other": np.ones(1)}, path), "lacks the tensor 1.norm"),
        (lambda path: (path.unlink(), path.with_name(INDEX).unlink()), "is missing"),
    ],
)
def test_a_bad_shard_is_named_before_any_timing(tmp_path, damage, said):
    write_model(tmp_path)
    damage(tmp_path / SHARDS[1])
    with pytest.raises(raydlio.DatasetError, match=f"{SHARDS[1]}.* {said}"):
        ModelLoad(ModelLoadSettings(model_dir=tmp_path)).prepare(ThreadGroup(1))


def test_a_generated_model_is_one_that_the_library_reads(tmp_path):
    result = load(tmp_path, model="llama3-8b", scale=0.0005, keep=True)
    weights = json.loads((tmp_path / INDEX).read_text())["weight_map"]
    assert len(weights) == 291 and result.plan.files == len(set(weights.values())) > 1
    for shard in set(weights.values()):
        with safe_open(tmp_path / shard, "numpy") as file:
            assert set(file.keys()) == {name for name in weights if weights[name] == shard}
    assert "scaled" in [warning.code for warning in result.warnings]
    with pytest.raises(raydlio.DatasetError, match="holds a model already"):
        load(tmp_path, model="llama3-8b", scale=0.0005)
    assert load(tmp_path, strategy="all").model_load.bytes_read == result.plan.model_bytes


@pytest.mark.parametrize(
    ("model", "files", "size_bytes"),
    [("llama3-8b", 4, 16_060_522_496), ("llama3-70b", 30, 141_107_412_992)],
)
def test_a_full_preset_has_the_published_models_files(model, files, size_bytes):
    plan = ModelLoad(ModelLoadSettings(model_dir="/m", model=model)).plan
    assert plan.files == files and 0 < plan.model_bytes - size_bytes < MIB  # The headers.


def test_ranks_that_cannot_share_the_heads_are_refused():
    with pytest.raises(raydlio.UsageError, match="3 accelerators cannot share") as refused:
        raydlio.plan(model_dir="/m", model="llama3-8b", tensor_parallel=3)
    assert "1, 2, 4, 8, 16" in refused.value.hint


@pytest.mark.parametrize("model", ["gpt-oss-20b", "deepseek-v3"])
def test_a_quantized_model_is_generated_checked_and_removed(tmp_path, model):
    shape = {"layers": 4, "experts": 4, "active_experts": 2}
    result = load(tmp_path, model=model, scale=0.001, tensor_parallel=2, **shape)
    assert result.status == "completed" and result.model_load.bytes_read == result.plan.model_bytes
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("names", "loaded"),
    [
        (["model", "consolidated"], ["consolidated"]),
        (["model", "model.fp16", "adapter_model"], ["model"]),
        (["model-1-of-2", "model-2-of-2", "lora"], ["model-1-of-2", "model-2-of-2"]),
        (["part10", "part9"], ["part9", "part10"]),
    ],
)
def test_one_form_of_the_weights_is_loaded(tmp_path, names, loaded):
    for name in names:
        save_file({"w": np.ones(4)}, tmp_path / f"{name}.safetensors")
    result = load(tmp_path, probe=False)
    keys = [f"{name}.safetensors" for name in loaded]
    assert list(dict.fromkeys(result.reads["file"].to_pylist())) == keys
    assert {*result.plan.left_out} == {f"{name}.safetensors" for name in names} - {*keys}


def test_the_index_of_a_form_that_was_not_downloaded_is_passed_over(tmp_path):
    size = write_model(tmp_path)
    (tmp_path / "consolidated.safetensors.index.json").write_text("{}")
    assert load(tmp_path).plan.model_bytes == size


def test_only_what_was_generated_is_removed_and_space_is_checked_first(tmp_path, monkeypatch):
    (tmp_path / "notes.txt").write_text("mine")
    load(tmp_path, model="llama3-8b", scale=0.0002)
    assert [path.name for path in tmp_path.iterdir()] == ["notes.txt"]
    monkeypatch.setattr(PosixStorage, "free_bytes", lambda self: 1000)
    with pytest.raises(raydlio.StorageError, match=r"needs 15 GiB"):
        load(tmp_path, model="llama3-8b")


def test_smaller_counts_double():
    assert [smaller_counts(n) for n in (1, 2, 4, 5)] == [[], [1], [1, 2], [1, 2, 4]]


@pytest.mark.parametrize(
    ("settings", "behaviour", "bottleneck"),
    [
        ({"concurrency": 1}, {"bytes_per_s": 20e6}, "storage_bandwidth"),
        ({"concurrency": 1}, {"latency_s": 0.06}, "storage_latency"),
        ({}, {"latency_s": 0.04}, "storage_latency"),
        pytest.param({}, {"bytes_per_s": 20e6}, "storage_bandwidth", marks=pytest.mark.slow),
        pytest.param({}, {"metadata_s": 0.3}, "storage_metadata", marks=pytest.mark.slow),
    ],
)
def test_the_diagnosis_names_the_planted_limit(tmp_path, settings, behaviour, bottleneck):
    require_fuse()
    write_model(tmp_path, rows=12_000)
    with slow_filesystem(tmp_path, Behaviour(**behaviour)) as mount:
        result = load(mount.addresses[0], **settings)
    assert result.diagnosis.bottleneck == bottleneck, result.diagnosis
