"""Results never land inside the data that is read, by any spelling of its path."""

import os
import subprocess

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydlio
from tests.support import jobs
from tests.support.workloads import tiny

STEP = {"batch_size": 1, "step_time": 0.001, "num_accelerators": 1, "probe": False}


@pytest.fixture
def table(tmp_path, monkeypatch):
    (folder := tmp_path / "table").mkdir()
    for name in ("a", "b"):
        pq.write_table(pa.table({"x": np.arange(9)}), folder / f"{name}.parquet")
    (tmp_path / "link").symlink_to(folder)
    monkeypatch.chdir(folder)
    with jobs.without_ray():
        yield folder


def assert_refused(folder, verb, *arguments, **keywords):
    before = sorted(folder.rglob("*"))
    with pytest.raises(raydlio.UsageError, match="inside the data"):
        verb(*arguments, **keywords)
    assert sorted(folder.rglob("*")) == before


@pytest.mark.parametrize(
    ("data_dir", "results_dir"),
    [
        (".", None),
        ("**/*.parquet", None),
        ("**/*.parquet", "deep/below"),
        ("*", None),
        ("../link", None),
        ("../link/**/*.parquet", None),
        (".", "../link/results"),
        ("file://../table/", "../table/x/../y"),
    ],
)
def test_a_run_is_refused(table, data_dir, results_dir):
    assert_refused(table, raydlio.run, data_dir=data_dir, results_dir=results_dir, **STEP)


@pytest.mark.parametrize("data_dir", ["*.parquet", "a.parquet"])
def test_results_may_lie_beside_files_that_are_named_one_by_one(table, data_dir):
    files = {raydlio.run(data_dir=data_dir, **STEP).plan.num_files_train for _ in range(2)}
    assert files == {2 if "*" in data_dir else 1}


def test_a_folder_that_the_data_links_to_is_inside_it(table, tmp_path):
    (more := tmp_path / "more").mkdir()
    (table / "year=2").symlink_to(more)
    assert_refused(more, raydlio.run, data_dir=".", results_dir=more / "results", **STEP)


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting needs root")
def test_a_bind_mount_of_the_data_is_inside_it(table, tmp_path):
    (point := tmp_path / "point").mkdir()
    subprocess.run(["mount", "--bind", table, point], check=True)
    try:
        assert_refused(table, raydlio.run, data_dir=point, **STEP)
    finally:
        subprocess.run(["umount", point], check=True)


def test_every_verb_that_reads_refuses(table, tmp_path):
    own = {"data_dir": "../link", "batch_size": 1, "step_time": 0.001}
    assert_refused(table, raydlio.find_max, **own)
    assert_refused(table, raydlio.sweep, settings={"num_accelerators": [1]}, **own)
    assert_refused(table, raydlio.repeat, 2, raydlio.run, num_accelerators=1, **own)
    assert_refused(table, raydlio.model_load, model_dir=".")
    assert_refused(table, jobs.checkpoint, ".", "global_epoch1_step1/results")
    assert_refused(table, jobs.train, ".", "train/results")
    described = tiny(dataset={"format": "parquet", "num_files_train": 2, "num_samples_per_file": 9})
    assert_refused(table, raydlio.run, described, data_dir=".", num_accelerators=1)
    text = "jobs: [{name: a, kind: model-load, model_dir: /x}, {kind: model-load, model_dir: .}]"
    (file := tmp_path / "mix.yaml").write_text(text)
    assert_refused(table, raydlio.mix, file)


def test_results_may_lie_beside_a_generated_datasets_folders(table):
    assert jobs.train("data", "data/results").status == "completed"
