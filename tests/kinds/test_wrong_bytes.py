"""A job fails if the files that raydlio wrote come back with other bytes."""

import json
import os
import random
import shutil
import time
from pathlib import Path

import pytest

import raydlio
from raydlio.errors import RunError, WrongBytesError
from raydlio.formats.registry import BUILT_IN
from raydlio.rank import byte_samples
from raydlio.storage.posix import PosixSource, PosixStorage
from raydlio.storage.registry import open_storage
from raydlio.units import KIB, MIB
from tests.released.outputs import HERE
from tests.support import jobs
from tests.support.checkpoints import run_checkpoints
from tests.support.ranks import ThreadGroup, train_on_threads
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.workloads import tiny, write_dataset

FORMATS = sorted(set(BUILT_IN) - {"synthetic"})
COMPRESSED = [("npz", "zip"), ("hdf5", "gzip"), ("parquet", "snappy"), ("arrow", "lz4")]
COMPRESSED += [("tfrecord", "gzip"), ("jsonl", "zstd"), ("csv", "zip"), ("webdataset", "gzip")]


@pytest.fixture(autouse=True)
def _without_ray():
    with jobs.without_ray():
        yield


@pytest.fixture
def past_the_first_files(monkeypatch):
    monkeypatch.setattr(byte_samples, "FIRST_BYTES", 0)
    monkeypatch.setattr(byte_samples, "_FIRST_HEADS", 0)


def workload_of(name="npy", file_bytes=256 * KIB, reader=None, **dataset):
    samples = dataset.pop("samples", 1 if name in ("files", "jpeg", "png") else 4)
    sizes = {"num_samples_per_file": samples, "record_length_bytes": file_bytes // samples}
    return tiny(
        dataset={"format": name, "num_files_train": 4, **sizes, **dataset},
        reader={"batch_size": 1, **(reader or {})},
        train={"computation_time": 1e-4},
    )


def generated(workload, place):
    """The training files."""
    raydlio.datagen(workload, data_dir=place, num_processes=1)
    return sorted(path for path in (place / "train").rglob("*.*") if path.suffix != ".idx")


def train(workload, place, ranks=1):
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("raydlio.kinds.training.driver.PostRunChecks.probe", lambda *_: None)
        return train_on_threads(workload, str(place), ranks)


def overwrite(path, offset, content):
    with path.open("r+b") as file:
        file.seek(offset)
        file.write(content)


def swap(one, other):
    first, second = one.read_bytes(), other.read_bytes()
    one.write_bytes(second)
    other.write_bytes(first)


def fails(path, words=""):
    return pytest.raises(WrongBytesError, match=f"^{path}: .*{words}")


def inside_a_sample(path):
    """Clear of all framing."""
    return path.stat().st_size * 3 // 8


@pytest.mark.parametrize("name", FORMATS)
def test_wrong_bytes_in_any_format_name_the_file(tmp_path, name):
    workload = workload_of(name, 64 * KIB if name == "tokens" else 256 * KIB)
    _, path, other, _ = generated(workload, tmp_path)
    train(workload, tmp_path)
    right, at = path.read_bytes(), inside_a_sample(path)
    overwrite(path, at, bytes(4 * KIB + 8))
    with fails(path, "zeros at offset") as raised:
        train(workload, tmp_path)
    offset = int(raised.value.message.split("offset ")[1].split()[0].replace(",", ""))
    assert at - 8 < offset <= at + 4 * KIB
    overwrite(path, at, right[at + 5 * KIB : at + 10 * KIB])
    with fails(path, "other bytes"):
        train(workload, tmp_path)
    path.write_bytes(right)
    swap(path, other)
    with fails(path, "1 more of the files"):
        train(workload, tmp_path)


@pytest.mark.parametrize(("name", "method"), COMPRESSED)
def test_compressed_files_are_checked(tmp_path, name, method):
    workload = workload_of(name, 16 * KIB, compression=method)
    _, path, other, _ = generated(workload, tmp_path)
    train(workload, tmp_path)
    swap(path, other)
    with fails(path):
        train(workload, tmp_path)


@pytest.mark.parametrize(
    ("name", "reader"),
    [
        ("npz", {"odirect": True}),
        ("npz", {"delivery": "any"}),
        ("npz", {"verify": True}),
        ("npz", {"data_loader": "tensorflow"}),
        ("tfrecord", {"data_loader": "pytorch"}),
        ("parquet", {"data_loader": "huggingface"}),
        ("arrow", {"sample_shuffle": "seed"}),
        ("tokens", {}),
        ("hdf5", {}),
        ("tfrecord", {}),
    ],
)
def test_every_loader_checks_files_that_ranks_share(tmp_path, name, reader):
    workload = workload_of(name, 3 * MIB, reader, samples=12, num_files_train=3)
    _, path, other = generated(workload, tmp_path)
    train(workload, tmp_path, ranks=2)
    swap(path, other)
    with fails(path):
        train(workload, tmp_path, ranks=2)


@pytest.mark.parametrize("name", ["npz", "tfrecord", "tokens"])
def test_objects_are_checked(s3_server, monkeypatch, name):  # noqa: F811
    for variable, value in s3_server.env.items():
        monkeypatch.setenv(variable, value)
    place, workload = f"s3://{s3_server.new_bucket()}/data", workload_of(name)
    raydlio.datagen(workload, data_dir=place, num_processes=1)
    train(workload, place)
    storage = open_storage(place)
    _, key, other, _ = sorted(storage.list("train"))
    storage.write(key, [storage.read_bytes(other)])
    with fails(f"{place}/{key}"):
        train(workload, place)


@pytest.mark.parametrize("seed", range(3))
@pytest.mark.parametrize("name", ["npz", "jpeg", "safetensors", "indexed_binary"])
def test_a_long_run_of_zeros_is_caught_in_any_file(tmp_path, past_the_first_files, name, seed):
    chance = random.Random(seed)
    workload = workload_of(name, chance.randrange(MIB, 3 * MIB))
    path = chance.choice(generated(workload, tmp_path))
    train(workload, tmp_path)
    overwrite(path, chance.randrange(4 * KIB, path.stat().st_size - 524 * KIB), bytes(520 * KIB))
    with fails(path, "zeros"):
        train(workload, tmp_path)


@pytest.mark.parametrize("file_bytes", [KIB, 16 * KIB, 400 * KIB])
def test_zeros_in_the_middle_of_a_small_file_are_caught(tmp_path, past_the_first_files, file_bytes):
    workload = workload_of("npy", file_bytes)
    path = generated(workload, tmp_path)[2]
    overwrite(path, file_bytes // 3, bytes(file_bytes // 2))
    with fails(path, "zeros"):
        train(workload, tmp_path)


@pytest.mark.parametrize("name", ["npz", "hdf5"])
def test_a_formats_own_zeros_neither_fail_nor_hide_others(tmp_path, past_the_first_files, name):
    """The labels take half of each file."""
    workload = workload_of(name, 9 * 40_000, {"batch_size": 40_000}, samples=40_000)
    path = generated(workload, tmp_path)[2]
    train(workload, tmp_path)
    content = path.read_bytes()
    start = 8 * KIB if any(content[8 * KIB : 9 * KIB]) else len(content) - 310 * KIB
    overwrite(path, start, bytes(300 * KIB))
    with fails(path, "zeros"):
        train(workload, tmp_path)


def test_the_start_of_a_large_file_is_checked_in_a_folded_read(tmp_path, monkeypatch):
    monkeypatch.setattr(byte_samples, "FIRST_BYTES", 0)
    workload = workload_of("npz", 2 * MIB)
    _, path, other, _ = generated(workload, tmp_path)
    train(workload, tmp_path)
    swap(path, other)
    with fails(path):
        train(workload, tmp_path)


def test_later_files_are_sampled_at_a_bounded_cost():
    sampler, view = byte_samples.ByteSampler(128 * KIB), memoryview(b"\1" * 128 * KIB)
    for key in map(str, range(100_000)):
        sampler.witness(key).see(key, 0, view)
    first = byte_samples.FIRST_BYTES // sampler.file_cost
    assert all(str(number) in sampler.words for number in range(first))
    assert 25 < len(sampler.words) - first < 100
    assert max(map(int, sampler.words)) > 95_000


def test_the_check_adds_no_read(tmp_path, monkeypatch):
    workload = workload_of("npz", MIB)
    generated(workload, tmp_path)
    seen, fetch = [], PosixSource._fetch

    def spy(source, *span):
        if not source.key.startswith(".raydlio"):
            seen.append((source.key, *span))
        return fetch(source, *span)

    monkeypatch.setattr(PosixSource, "_fetch", spy)
    train(workload, tmp_path)
    checked = sorted(seen)
    seen.clear()
    monkeypatch.setattr("raydlio.kinds.training.driver.originals_of", lambda *_: None)
    train(workload, tmp_path)
    assert sorted(seen) == checked


def test_an_older_generation_is_caught(tmp_path):
    generated(workload_of(num_files_eval=1), tmp_path / "old")
    paths = generated(workload := workload_of(), tmp_path / "new")
    shutil.copytree(tmp_path / "old/train", tmp_path / "new/train", dirs_exist_ok=True)
    with fails(paths[0], "3 more"):
        train(workload, tmp_path / "new")


def test_the_advice_works(tmp_path):
    path = generated(workload := workload_of(), tmp_path)[1]
    overwrite(path, 64 * KIB, bytes(64 * KIB))
    with fails(path) as raised:
        train(workload, tmp_path)
    assert "dataset.read_only=true" in raised.value.hint
    train(workload.override({"dataset.read_only": True}), tmp_path)
    assert "Move them away, and `raydlio datagen`" in raised.value.hint
    path.unlink()
    generated(workload, tmp_path)
    train(workload, tmp_path)


@pytest.mark.parametrize("left", ["nothing", "records", "records and manifest"])
def test_another_programs_files_are_not_accused(tmp_path, left):
    workload, place = workload_of(), tmp_path / "data"
    if left != "nothing":
        generated(workload, place)
    if left == "records":
        (place / "raydlio-manifest.json").unlink()
    theirs = write_dataset(workload_of(num_files_eval=1), tmp_path / "theirs")
    shutil.copytree(theirs / "train", place / "train", dirs_exist_ok=True)
    for path in (place / "train").iterdir():
        os.utime(path, (time.time() + 5,) * 2)
    if "manifest" not in left:
        overwrite(path, 64 * KIB, bytes(128 * KIB))
    train(workload, place)


def test_files_of_another_version_of_a_library_are_checked_only_for_zeros(tmp_path, monkeypatch):
    workload = workload_of("arrow", MIB)
    with monkeypatch.context() as patch:
        patch.setattr("raydlio.dataset.originals.version", lambda _: "0.1")
        first, path, other, _ = generated(workload, tmp_path)
    first.unlink()
    generated(workload, tmp_path)  # This version does not vouch for the files that it keeps.
    swap(path, other)
    train(workload, tmp_path)
    overwrite(path, 300 * KIB, bytes(300 * KIB))
    with fails(path, "zeros"):
        train(workload, tmp_path)


@pytest.mark.parametrize("name", ["v0.1.0/dataset", "v0.1.0/parquet", "v0.2.0/dataset"])
def test_datasets_of_earlier_releases_are_checked(tmp_path, name):
    place = shutil.copytree(HERE / name, tmp_path / "data")
    dataset = json.loads((place / "raydlio-manifest.json").read_text())["dataset"]
    workload = tiny(dataset=dataset, reader={"batch_size": 1}, train={"computation_time": 1e-4})
    train(workload, place)
    path = min((place / "train").rglob("*.*"))
    size = path.stat().st_size
    if dataset["format"] == "parquet":
        overwrite(path, size // 4, bytes(size // 2))
    elif dataset["format"] == "npy":
        overwrite(path, size // 2, bytes(size // 2))
    else:  # The frames stay whole.
        content, frame = path.read_bytes(), size // dataset["num_samples_per_file"]
        path.write_bytes(content[frame:] + content[:frame])
    with fails(path):
        train(workload, place)


def load_model(place, **settings):
    return raydlio.model_load(
        model_dir=place, results_dir=place.parent / "results", probe=False, **settings
    )


@pytest.mark.parametrize("strategy", ["slices", "files", "all"])
@pytest.mark.parametrize(
    "content", [bytes(64 * KIB), b"stale..." * 8 * KIB], ids=["zeros", "other"]
)
def test_a_kept_model_is_checked(tmp_path, strategy, content):
    jobs.model_load(place := tmp_path / "model", tmp_path / "results", keep=True)
    load_model(place, strategy=strategy, tensor_parallel=2)
    path = sorted(place.glob("*.safetensors"))[1]
    overwrite(path, path.stat().st_size // 2, content)
    with pytest.raises(RunError, match=f"^{path}: .* at offset") as raised:
        load_model(place, strategy=strategy, tensor_parallel=2)
    assert raised.value.result.status == "failed"
    shutil.rmtree(place / ".raydlio")
    load_model(place)


@pytest.fixture
def after_writes(monkeypatch):
    """Has a function change each file of a name, once the storage has acknowledged it."""

    def install(part_of_key, change):
        write = PosixStorage.write

        def faulty(storage, key, chunks, **options):
            size_bytes = write(storage, key, chunks, **options)
            if all(part in key for part in part_of_key.split()):
                change(Path(storage.uri(key)))
            return size_bytes

        monkeypatch.setattr(PosixStorage, "write", faulty)

    return install


def zero_a_tenth(path):
    overwrite(path, path.stat().st_size // 2, bytes(path.stat().st_size // 10))


def test_a_model_of_this_run_is_checked(tmp_path, after_writes):
    after_writes("model-00002", zero_a_tenth)
    with pytest.raises(RunError, match=r"model-00002.*zeros at offset"):
        jobs.model_load(tmp_path / "model", tmp_path / "results")


@pytest.mark.parametrize("reads", [0, 1])
@pytest.mark.parametrize(
    ("part", "change", "words"),
    [
        (".pt", zero_a_tenth, "are not those saved"),
        (".pt", lambda path: os.truncate(path, 4096), "has 4,096 bytes"),
        (".pt", os.unlink, "is missing"),
        (".json", os.unlink, "is missing"),
        (
            ".pt",
            lambda path: shutil.copy(str(path).replace("step2", "step1"), path),
            "offset 0 are not those saved",
        ),
    ],
)
def test_a_save_that_is_not_loaded_is_read_back(tmp_path, after_writes, reads, part, change, words):
    after_writes(f"step2/ {part}", change)
    with pytest.raises(WrongBytesError, match=f"step2/.*{words}"):
        run_checkpoints(str(tmp_path), writes=2, reads=reads)


@pytest.mark.parametrize("reads", [0, 1])
@pytest.mark.parametrize("part", [".pt", "."], ids=["files", "files and marker"])
def test_an_earlier_runs_checkpoint_does_not_pass_for_this_ones(
    tmp_path, after_writes, reads, part
):
    run_checkpoints(str(tmp_path / "old"), writes=1, reads=0)
    old = tmp_path / "old/global_epoch1_step1"
    after_writes(f"step1/ {part}", lambda path: shutil.copy(old / path.name, path))
    with pytest.raises(raydlio.DatasetError, match=r"not those saved|an earlier run's"):
        run_checkpoints(str(tmp_path / "new"), writes=1, reads=reads)


def test_saves_to_each_hosts_own_disk_are_read_back_there(tmp_path):
    group = ThreadGroup(1, 1, own_disks=True)
    run_checkpoints(str(tmp_path), {"checkpoint.fsync": False}, writes=1, reads=0, group=group)


def test_a_save_during_training_is_read_back(tmp_path, after_writes):
    after_writes(".pt", zero_a_tenth)
    with pytest.raises(RunError, match="are not those saved"):
        jobs.train(tmp_path / "data", tmp_path / "results")
