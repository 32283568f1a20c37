"""What `inspect` says, and the run of the workload that it makes."""

import json
import os

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from PIL import Image

import raydlio
from raydlio import DatasetError, RaydlioError, UsageError, Workload
from raydlio.dataset.datagen import generate
from raydlio.dataset.files import find_files
from raydlio.dataset.own import report
from raydlio.formats.registry import BUILT_IN
from raydlio.storage.posix import PosixStorage
from tests.support.own_data import codes, inspected, steps
from tests.support.ranks import ThreadGroup, train_on_threads
from tests.support.workloads import tiny, write_dataset


def tables(folder, **rows):
    folder.mkdir(parents=True, exist_ok=True)
    for name, count in rows.items():
        table = pa.table({"x": np.arange(count)})
        pq.write_table(table, folder / f"{name}-00000-of-00001.parquet", row_group_size=8)


def test_a_small_dataset_is_described_exactly(tmp_path):
    tables(tmp_path / "a", train=20, test=5)
    tables(tmp_path / "b", train=12, validation=3)
    for name in ("_SUCCESS", "README.md", "a/.x.crc", "metadata.csv", "logo.svg"):
        (tmp_path / name).write_text("x")
    found = inspected(tmp_path)
    size_bytes = sum(path.stat().st_size for path in tmp_path.glob("*/train*"))
    assert (found.format, found.files, found.samples) == ("parquet", 2, 32)
    assert (found.bytes, found.exact) == (size_bytes, True)
    samples = {name: split.samples for name, split in found.splits.items()}
    assert samples == {"train": 32, "test": 5, "validation": 3}
    skipped = {each.reason: each.files for each in found.skipped}
    assert skipped == {"metadata": 3, "checksum": 1, "another format": 1}
    assert steps(found) == 32


@pytest.mark.parametrize("name", sorted(set(BUILT_IN) - {"synthetic"}))
@pytest.mark.parametrize("has_manifest", [False, True])
def test_every_format_is_recognized_and_runs(tmp_path, name, has_manifest):
    each = 1 if name in ("files", "jpeg", "png", "npy", "npz", "hdf5", "safetensors") else 3
    workload = tiny(dataset={"format": name, "num_files_train": 4, "num_samples_per_file": each})
    if has_manifest:
        generate(ThreadGroup(1), workload, str(tmp_path))
    else:
        write_dataset(workload, tmp_path)
    found = inspected(tmp_path)
    assert (found.format, found.samples, steps(found)) == (name, 4 * each, 4 * each)


@pytest.fixture
def opened(monkeypatch):
    keys, real = set(), PosixStorage.open
    monkeypatch.setattr(PosixStorage, "open", lambda *a: keys.add(a[1]) or real(*a))
    return keys


def test_a_large_dataset_is_estimated_from_a_small_sample(tmp_path, opened):
    Image.new("L", (8, 8)).save(first := tmp_path / "0.png")
    for index in range(1, 1200):
        os.link(first, tmp_path / f"{index}.png")
    found = inspected(tmp_path)
    assert (found.samples, found.bytes, found.exact) == (1200, 1200 * first.stat().st_size, False)
    assert codes(found) == ["tiny_files"]
    find_files(ThreadGroup(2), Workload.from_dict(found.workload), str(tmp_path), "train")
    assert len([key for key in opened if key.endswith(".png")]) == 32


@pytest.mark.parametrize("lines", [[10] * 99 + [3], [10, 40, 20] * 33 + [3]])
def test_many_streams_are_counted_without_opening_them(tmp_path, opened, lines):
    for index, count in enumerate(lines):
        (tmp_path / f"{index:03}.jsonl").write_text('{"a": 1}\n' * count)
    workload = Workload.from_dict(inspected(tmp_path).workload)
    files = find_files(ThreadGroup(2), workload, str(tmp_path), "train")
    assert files.table["samples"].to_pylist() == lines
    assert len([key for key in opened if key.endswith(".jsonl")]) == 32


@pytest.mark.parametrize("files", [3, 40])
@pytest.mark.parametrize("name", ["jsonl", "csv", "tfrecord"])
def test_an_empty_partition_is_skipped(tmp_path, name, files):
    dataset = {"format": name, "num_files_train": 1, "num_samples_per_file": 3}
    (shard,) = write_dataset(tiny(dataset=dataset), tmp_path / "one").glob("train/*")
    (data := tmp_path / "data").mkdir()
    (data / f"part-00000.{name}").touch()
    for index in range(1, files):
        os.link(shard, data / f"part-{index:05}.{name}")
    found = inspected(data)
    assert "empty_files" in codes(found)
    assert "damaged_files" not in codes(found)
    assert steps(found) == 3 * (files - 1)


@pytest.mark.parametrize("empty", ["b.parquet", "img_2_of_2.jsonl"])
def test_an_empty_file_is_damage_where_no_writer_leaves_one(tmp_path, empty):
    tables(tmp_path, a=4)
    (tmp_path / "img_1_of_2.jsonl").write_text("{}\n")
    (tmp_path / empty).touch()
    assert "damaged_files" in codes(inspected(tmp_path / f"*.{empty.partition('.')[2]}"))


def test_two_formats_get_the_choices_and_each_choice_works(tmp_path):
    tables(tmp_path, a=4, b=5)
    np.save(tmp_path / "c.npy", np.zeros((6, 2)))
    with pytest.raises(DatasetError, match="holds 2 formats") as caught:
        inspected(tmp_path)
    assert "--params dataset.format=npy  (1 file, 224 B, such as c.npy)" in caught.value.hint
    assert steps(inspected(tmp_path / "*.parquet")) == 9
    assert steps(inspected(tmp_path / "b-00000-of-00001.parquet")) == 5
    array = inspected(tmp_path, dataset={"format": "npy"})
    assert "dataset.num_samples_per_file=6" in array.warnings[0].message
    assert steps(inspected(tmp_path, dataset={"format": "npy", "num_samples_per_file": 6})) == 6


def test_a_class_named_train_is_no_clear_split(tmp_path):
    for name in ("bus", "train", "tram"):
        tables(tmp_path / name, a=2)
    with pytest.raises(DatasetError, match="no clear training split"):
        inspected(tmp_path)
    assert steps(inspected(tmp_path, dataset={"train_split": "all"})) == 6


def test_layout_trouble(tmp_path, monkeypatch):
    tables(tmp_path, a=8, b=8, c=8, d=8)
    assert (codes(inspected(tmp_path, 1)), codes(inspected(tmp_path, 2))) == ([], ["few_shards"])
    tables(tmp_path, e=400)
    (tmp_path / "f.parquet").write_text("not parquet")
    monkeypatch.setattr(report, "_HUGE_GROUP_BYTES", 100)
    assert codes(inspected(tmp_path, 1)) == ["damaged_files", "huge_row_groups", "uneven_shards"]


def test_nothing_advises_writing_to_a_users_data(tmp_path):
    for index in range(40):
        np.save(tmp_path / f"{index}.npy", np.zeros(9000))
    found = inspected(tmp_path)
    workload = Workload.from_dict(found.workload)
    os.truncate(tmp_path / "12.npy", 200)
    for attempt in (
        lambda: inspected(tmp_path / "missing"),
        lambda: inspected(tmp_path / "*.tar"),
        lambda: train_on_threads(workload, tmp_path / "missing"),
        lambda: steps(found),
    ):
        with pytest.raises(RaydlioError) as caught:
            attempt()
        assert "datagen" not in str(caught.value)
    with pytest.raises(UsageError, match="read_only"):
        raydlio.datagen(workload)
    with pytest.raises(UsageError, match="inside the data"):
        raydlio.run(workload, num_accelerators=1, results_dir=tmp_path / "results")


def test_no_secret_is_saved(tmp_path):
    tables(tmp_path, a=4)
    found = inspected(tmp_path, storage={"storage_options": {"secret_access_key": "hunter2"}})
    assert "storage" not in found.workload
    assert "hunter2" not in repr(found)


def test_refusals_that_need_no_cluster(tmp_path):
    with pytest.raises(UsageError, match="needs --step-time"):
        raydlio.run(data_dir=tmp_path, batch_size=2, num_accelerators=1)
    with pytest.raises(UsageError, match="--step-time must be a number of seconds"):
        raydlio.plan(data_dir=tmp_path, batch_size=2, step_time=float("nan"), num_accelerators=1)
    (mine := tmp_path / "mine.yaml").write_text("dataset: {}")
    with pytest.raises(UsageError, match="inspect did not write it"):
        raydlio.inspect(tmp_path, save=mine)


def test_the_commands_need_nothing_more_and_write_nothing_there(cluster, raydlio_cli, tmp_path):
    tables(data := tmp_path / "my data", train=48, test=5)
    before = sorted(data.rglob("*")), data.stat().st_mtime_ns
    done = raydlio_cli("inspect", str(data), "--save", "own.yaml", "--json")
    assert (done.status, json.loads(done.stdout)["splits"]["test"]["samples"]) == (0, 5), (
        done.stderr
    )
    step = ("--batch-size", "2", "--step-time", "0.005", "-na", "2", "--json")
    done = raydlio_cli("run", "--data-dir", f"{data}/*.parquet", "--no-probe", *step)
    assert json.loads(done.stdout)["train"]["steps_by_rank"] == [12, 12], done.stderr
    done = raydlio_cli("plan", "--config", "own.yaml", *step)
    assert json.loads(done.stdout)["steps_per_epoch"] == 12
    search = raydlio.find_max(
        data_dir=data, batch_size=2, step_time=0.02, max_accelerators=1, trial_seconds=0.1
    )
    assert search.status == "completed"
    assert (sorted(data.rglob("*")), data.stat().st_mtime_ns) == before
