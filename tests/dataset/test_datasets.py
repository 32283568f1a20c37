"""Generating, finding and verifying datasets, on a group of threads."""

import os

import pytest

import raydlio
from raydlio import DatasetError, StorageError, UsageError, Workload
from raydlio.dataset import writer
from raydlio.dataset.datagen import generate
from raydlio.dataset.files import default_processes, find_files
from raydlio.dataset.verify import _verify
from raydlio.formats.tables import parquet
from raydlio.launch.options import Launch
from raydlio.storage.base import StorageOptions
from raydlio.storage.posix import PosixStorage
from tests.support.ranks import ThreadGroup
from tests.support.workloads import tiny, write_dataset


@pytest.mark.parametrize("verb", ["datagen", "verify"])
@pytest.mark.parametrize(
    ("workload", "message"),
    [
        (Workload.preset("llama3-8b"), "llama3-8b is a checkpoint model, and has no dataset"),
        (tiny(dataset={"num_files_train": 0}), "has no files"),
    ],
)
def test_a_workload_without_a_dataset_is_refused(tmp_path, verb, workload, message):
    with pytest.raises(UsageError, match=message):
        getattr(raydlio, verb)(workload, data_dir=tmp_path)


def test_a_training_model_is_no_checkpoint_model(tmp_path):
    with pytest.raises(UsageError, match="resnet50 is a training model") as caught:
        raydlio.checkpoint(Workload.preset("resnet50"), checkpoint_folder=tmp_path)
    assert "llama3-8b" in caught.value.hint


def test_the_old_dataset_is_removed_only_if_the_new_one_fits(tmp_path, monkeypatch):
    generate(ThreadGroup(2), tiny(), str(tmp_path))

    def used_bytes():
        return sum(path.stat().st_size for path in tmp_path.glob("train/*"))

    disk_bytes = used_bytes()
    monkeypatch.setattr(PosixStorage, "free_bytes", lambda self: disk_bytes - used_bytes())
    larger, smaller = (tiny(dataset={"num_files_train": count}) for count in (25, 23))
    with pytest.raises(StorageError, match="needs"):
        generate(ThreadGroup(2), larger, str(tmp_path), overwrite=True)
    assert find_files(ThreadGroup(1), tiny(), str(tmp_path), "train").files == 24
    assert used_bytes() == disk_bytes
    generate(ThreadGroup(2), smaller, str(tmp_path), overwrite=True)
    assert len(os.listdir(tmp_path / "train")) == 23


def test_a_run_may_choose_other_parquet_columns_than_datagen_did(tmp_path):
    def table(**last):
        columns = [*({"name": f"c{i}"} for i in range(20)), {"name": "last", **last}]
        return tiny(dataset={"format": "parquet", "parquet": {"columns": columns}})

    generate(ThreadGroup(1), table(), str(tmp_path))
    assert find_files(ThreadGroup(1), table(read=False), str(tmp_path), "train").files == 24
    with pytest.raises(DatasetError) as caught:
        find_files(ThreadGroup(1), table(size=2), str(tmp_path), "train")
    assert caught.value.message.endswith(
        "workload: dataset.parquet.columns[20].size is 1 there and 2 here"
    )


def test_parquet_files_that_pyarrow_encoded_are_kept_at_a_resume_and_verify(tmp_path, monkeypatch):
    """0.1.0 wrote all of them so."""
    workload = tiny(dataset={"format": "parquet", "parquet": {"columns": [{"size": 100}]}})
    with monkeypatch.context() as released:
        released.setattr(parquet, "parquet_file", parquet.encoded_by_pyarrow)
        generate(ThreadGroup(1), workload, str(tmp_path))
    lost, *others = sorted(tmp_path.glob("train/*"))
    before = [path.read_bytes() for path in others]
    lost.unlink()
    assert generate(ThreadGroup(1), workload, str(tmp_path)).files_written == 1
    assert [path.read_bytes() for path in others] == before
    assert b"raydlio version" in lost.read_bytes()
    assert b"parquet-cpp-arrow" in before[0]
    files, ((problems, _),) = _verify(
        ThreadGroup(1), workload, str(tmp_path), StorageOptions(), [], "train"
    )
    assert (files, problems) == (24, [])


def test_verify_also_checks_the_columns_that_training_skips(tmp_path):
    columns = [{"name": "skipped", "size": 1000, "read": False}, {"name": "used"}]
    workload = tiny(dataset={"format": "parquet", "parquet": {"columns": columns}})
    generate(ThreadGroup(1), workload, str(tmp_path))
    damaged = tmp_path / "train/img_05_of_24.parquet"
    content = bytearray(damaged.read_bytes())
    content[2000] ^= 1
    damaged.write_bytes(content)
    _, ((problems, _),) = _verify(
        ThreadGroup(1), workload, str(tmp_path), StorageOptions(), [], "train"
    )
    assert [(each.file, each.kind) for each in problems] == [(str(damaged), "damaged")]


@pytest.mark.parametrize("prefix", [".img", "50%_of", "%d"])
def test_generated_names_are_found_whatever_their_prefix(tmp_path, prefix):
    workload = tiny(dataset={"file_prefix": prefix, "num_subfolders_train": 2})
    write_dataset(workload, tmp_path)
    (tmp_path / "train/1" / f"._{prefix}_03_of_24.npz").write_bytes(b"left by macOS")
    files = find_files(ThreadGroup(1), workload, str(tmp_path), "train")
    assert (files.files, files.key(3)) == (24, f"train/1/{prefix}_03_of_24.npz")


@pytest.mark.parametrize("index", [b"", b"0 1\n", b"not an index"])
def test_verify_finds_a_tfrecord_index_that_does_not_fit_its_file(tmp_path, index):
    workload = tiny(dataset={"format": "tfrecord", "num_samples_per_file": 3})
    generate(ThreadGroup(1), workload, str(tmp_path))
    (tmp_path / "index/train/img_04_of_24.tfrecord.idx").unlink()  # Only DLIO needs one.
    (tmp_path / "index/train/img_05_of_24.tfrecord.idx").write_bytes(index)
    _, ((problems, _),) = _verify(
        ThreadGroup(1), workload, str(tmp_path), StorageOptions(), [], "train"
    )
    (problem,) = problems
    assert "index/train/img_05_of_24.tfrecord.idx does not describe it" in problem.message


def test_too_few_files_names_the_folder_in_which_they_lie(tmp_path):
    (tmp_path / "cat.npz").write_bytes(b"PK")
    with pytest.raises(DatasetError, match=f"{tmp_path} has 1 .npz file, but"):
        find_files(ThreadGroup(1), tiny(), str(tmp_path), "train")


@pytest.mark.parametrize(("hosts", "expected"), [(None, 1), (3, 3)])
def test_the_default_number_of_writers_fits_the_count_for_each_host(hosts, expected):
    assert default_processes(Launch(accelerators_per_host=1, num_client_hosts=hosts)) == expected


def test_encoding_is_no_wait_for_the_storage_and_writing_is(tmp_path, monkeypatch):
    context, seen = ThreadGroup(1).contexts[0], []

    def encode(self, shape, noise):
        for _ in range(2):
            beat = context.activity.beat()
            seen.append(("encoding", bool(beat.file), beat.resting))
            yield b"data"

    def write(fd, chunk):
        seen.append(("writing", bool(context.activity.beat().file)))
        return len(chunk)

    monkeypatch.setattr("raydlio.formats.arrays.npz.Npz.encode", encode)
    monkeypatch.setattr("raydlio.storage.posix._write_all", write)
    writer.set_up(context, tiny(dataset={"num_files_train": 1}), str(tmp_path))
    writer.write(context, [])
    assert seen == [("encoding", False, True), ("writing", True)] * 2
