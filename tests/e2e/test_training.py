"""Whole runs on real Ray actors."""

import json
from collections import Counter
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import raydlio
from raydlio import Workload
from tests.support.workloads import save, tiny, write_dataset

pytestmark = pytest.mark.usefixtures("cluster")


def steps_of(result, phase="train"):
    """The number of steps of each rank in each epoch."""
    rows = result.steps.to_pylist()
    return Counter((row["rank"], row["epoch"]) for row in rows if row["phase"] == phase)


def codes(result):
    return {warning.code for warning in result.warnings}


def unet3d(files, batch):
    return Workload.preset("unet3d", "a100").override(
        {
            "dataset.num_files_train": files,
            "dataset.record_length_bytes": 1024,
            "dataset.record_length_bytes_stdev": 0,
            "reader.batch_size": batch,
            "train.computation_time": 0.0005,
            "train.epochs": 2,
            "metric.au": 0,
        }
    )


@pytest.fixture(scope="module")
def ten_thousand_files(tmp_path_factory):
    return write_dataset(unet3d(10_000, 7), tmp_path_factory.mktemp("data"))


@pytest.mark.parametrize(
    ("ranks", "steps"),
    [
        (6, 238),
        *(pytest.param(*each, marks=pytest.mark.slow) for each in [(5, 285), (7, 204), (8, 178)]),
    ],
)
def test_files_that_do_not_divide_give_every_rank_equal_steps(ten_thousand_files, ranks, steps):
    result = raydlio.run(unet3d(10_000, 7), data_dir=ten_thousand_files, num_accelerators=ranks)
    assert steps_of(result) == {(rank, epoch): steps for rank in range(ranks) for epoch in (1, 2)}
    assert result.train.steps_by_rank == (2 * steps,) * ranks
    file_bytes = next(ten_thousand_files.glob("train/*")).stat().st_size
    assert result.train.bytes_read == 2 * steps * 7 * ranks * file_bytes


def test_145_files_in_batches_of_16_give_3_ranks_3_steps(tmp_path):
    workload = unet3d(145, 16).override({"workflow.generate_data": True})
    result = raydlio.run(workload, data_dir=tmp_path / "data", num_accelerators=3)
    assert steps_of(result) == {(rank, epoch): 3 for rank in range(3) for epoch in (1, 2)}
    assert result.plan.samples_left_out == 1


def test_ranks_share_a_file_of_many_samples_and_evaluate_on_uneven_hosts(tmp_path):
    workload = tiny(
        workflow={"evaluation": True},
        dataset={
            "format": "tfrecord",
            "num_files_train": 7,
            "num_files_eval": 2,
            "num_samples_per_file": 50,
        },
        reader={"batch_size": 4, "batch_size_eval": 3, "odirect": True},
        train={"epochs": 3},
        evaluation={"eval_time": 0.002, "eval_after_epoch": 2},
    )
    data = write_dataset(workload, tmp_path / "data")
    result = raydlio.run(workload, data_dir=data, hosts="h3:2,h1:1")
    assert steps_of(result) == {(rank, epoch): 29 for rank in range(3) for epoch in (1, 2, 3)}
    assert steps_of(result, "eval") == {(rank, epoch): 11 for rank in range(3) for epoch in (2, 3)}
    assert [(host.name, host.ranks) for host in result.hosts] == [("h3", 2), ("h1", 1)]
    record_bytes = next(data.glob("train/*")).stat().st_size // 50
    assert result.train.bytes_read == pytest.approx(3 * 348 * record_bytes, rel=0.01)
    assert 0 < result.eval.au_percent <= 100


def test_the_result_is_saved_and_printed(raydlio_cli, tmp_path):
    workload = tiny(dataset={"record_length_bytes": 65536}, train={"epochs": 2}, metric={"au": 1})
    write_dataset(workload, tmp_path / "data")
    words = ("--config", save(workload, tmp_path / "w.yaml"), "--data-dir", "data", "--json")
    done = raydlio_cli("run", *words, "--num-accelerators", 2, "--results-dir", "out", "--strict")
    assert done.status == 3  # No run holds 100%.
    result, folder = done.json, Path(done.json["results_path"])
    assert folder.parent == tmp_path / "out"
    assert json.loads((folder / "result.json").read_text()) == result
    assert (result["format_version"], result["status"]) == (1, "completed")
    assert Workload.from_dict(result["workload"]) == workload
    assert {"raydlio", "ray", "python"} <= result["versions"].keys()
    train = result["train"]
    assert train["bytes_per_s"] == pytest.approx(train["samples_per_s"] * 65536)
    assert train["bytes_read"] == 2 * sum(p.stat().st_size for p in tmp_path.glob("data/train/*"))
    steps = pq.read_table(folder / "steps.parquet")
    assert {"rank", "epoch", "step", "wait_s", "compute_s", "barrier_s"} <= {*steps.column_names}
    assert len(steps) == sum(train["steps_by_rank"]) == 24
    assert f"{train['au_percent']:.2f}%" in done.stderr
    assert "\x1b" not in done.stderr


def test_eviction_keeps_later_epochs_on_the_storage(tmp_path):
    workload = tiny(
        workflow={"generate_data": True},
        dataset={"record_length_bytes": 65536},
        train={"epochs": 3},
    )
    size = {"data_dir": tmp_path / "data", "num_accelerators": 1}
    assert "page_cache" not in codes(raydlio.run(workload, **size))
    assert "page_cache" in codes(raydlio.run(workload.override({"reader.evict": False}), **size))


def test_null_storage_needs_no_dataset_and_says_that_it_read_nothing():
    workload = Workload.preset("cosmoflow", "h100").override({"train.total_training_steps": 20})
    result = raydlio.run(workload, data_dir="null://", num_accelerators=2)
    assert (result.train.steps_by_rank, result.train.bytes_read) == ((100, 100), 0)
    assert "null_storage" in codes(result)


@pytest.mark.parametrize(("name", "steps"), [("npz", 4), ("npy", 6), ("tfrecord", 6), ("hdf5", 8)])
def test_datasets_that_dlio_wrote_are_read(fixtures, name, steps):
    folder = fixtures / "dlio-2.0.0" / name
    workload = Workload.from_file(folder / "workload.yaml").override({"reader.verify": True})
    result = raydlio.run(workload, num_accelerators=2)
    assert result.train.steps_by_rank == (2 * steps,) * 2
    on_disk = sum(p.stat().st_size for p in folder.glob("data/train/**/*") if p.is_file())
    # Of hdf5, only the samples are read. Checking an npz reads its directory a second time.
    least = 32 * 1024 if name == "hdf5" else on_disk
    assert least <= result.train.bytes_read / 2 <= 1.05 * on_disk


TRAINING_PRESETS = [preset for preset in raydlio.presets() if preset.kind == "training"]


@pytest.mark.parametrize("preset", TRAINING_PRESETS, ids=lambda p: f"{p.model}-{p.accelerator}")
def test_every_preset_generates_and_runs_when_shrunk(preset, tmp_path):
    workload = Workload.preset(preset.model, preset.accelerator)
    each = min(workload.dataset.num_samples_per_file, 2)
    shrunk = {
        "workflow.generate_data": True,
        "dataset": {"num_files_train": 6, "num_samples_per_file": each},
        "reader.batch_size": 2,
        "train": {"epochs": 1, "computation_time": 0.001},
        "metric.au": 0,
    }
    if not (workload.dataset.parquet.columns or workload.dataset.record_dims):
        shrunk["dataset"] |= {"record_length_bytes": 10_000, "record_length_bytes_stdev": 1000}
    workload = workload.override(shrunk)
    result = raydlio.run(workload, data_dir=tmp_path / "data", num_accelerators=1)
    assert result.train.steps_by_rank == (3 * each,)
    assert result.train.bytes_read > 0.8 * 6 * each * workload.dataset.sample_bytes


def test_a_users_own_files_are_counted_whatever_their_names(tmp_path):
    folder = tmp_path / "my scans"
    (folder / "b").mkdir(parents=True)
    for name, rows in {"A.PARQUET": 11, "b/é 2.parquet": 3, "b/z.parquet": 16}.items():
        pq.write_table(pa.table({"x": np.arange(rows)}), folder / name, row_group_size=4)
    (folder / "notes.txt").write_text("not data")
    (folder / "._A.parquet").write_text("left by a Mac")
    keys = {"dataset": {"format": "parquet", "num_files_train": 3}, "reader": {"batch_size": 5}}
    result = raydlio.run(Workload.from_dict(keys), data_dir=folder, num_accelerators=2)
    assert result.train.steps_by_rank == (3, 3)
