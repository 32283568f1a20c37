"""A dataset that is not what the workload says is an error with a cause, never a figure."""

import os
import subprocess

import pytest

import raydlio
from raydlio import RunError, UsageError
from tests.support.workloads import save, tiny, write_dataset

pytestmark = pytest.mark.usefixtures("cluster")


def run(workload, data):
    return raydlio.run(workload, data_dir=data, num_accelerators=1)


def test_a_missing_folder_is_refused_and_leaves_no_result(raydlio_cli, tmp_path):
    config = save(tiny(), tmp_path / "w.yaml")
    done = raydlio_cli("run", "--config", config, "-na", 1, "--data-dir", "nowhere", "--json")
    assert done.status == 2
    assert f"{tmp_path}/nowhere: no such folder" in done.json["error"]["message"]
    assert "raydlio datagen" in done.stderr
    assert "Traceback" not in done.stderr
    assert list(tmp_path.glob("results/*")) == []


@pytest.mark.parametrize("skip_listing", [False, True])
def test_a_missing_file_is_named_before_timing(tmp_path, skip_listing):
    data = write_dataset(tiny(), tmp_path / "data")
    (data / "train/img_13_of_24.npz").unlink()
    with pytest.raises(UsageError, match=r"img_13_of_24\.npz.* is missing"):
        run(tiny(dataset={"skip_listing": skip_listing}), data)


def test_an_empty_file_is_named_before_timing(tmp_path):
    data = write_dataset(tiny(), tmp_path / "data")
    os.truncate(data / "train/img_13_of_24.npz", 0)
    with pytest.raises(UsageError, match=r"img_13_of_24\.npz: the file is empty"):
        run(tiny(), data)


@pytest.mark.parametrize("name", ["npz", "tfrecord"])
def test_a_file_one_byte_short_fails_the_run(tmp_path, name):
    workload = tiny(dataset={"format": name, "num_samples_per_file": 4})
    victim = write_dataset(workload, tmp_path / "data") / f"train/img_13_of_24.{name}"
    os.truncate(victim, victim.stat().st_size - 1)
    with pytest.raises(RunError, match=f"rank 0 on h1 failed in phase train.*{victim}") as failure:
        run(workload, tmp_path / "data")
    assert (failure.value.result.status, failure.value.result.train.au_percent) == ("failed", None)


def test_a_dataset_of_other_parameters_is_caught_by_its_manifest(tmp_path):
    raydlio.datagen(tiny(), data_dir=tmp_path / "data", num_processes=1)
    other = tiny(dataset={"record_length_bytes": 9000, "num_files_train": 30})
    with pytest.raises(UsageError, match=r"record_length_bytes is 4096.*24 there and 30 here"):
        run(other, tmp_path / "data")
    assert run(tiny(dataset={"num_files_train": 10}), tmp_path / "data").train.steps_by_rank == (5,)


def test_files_of_another_size_than_configured_get_a_warning(tmp_path):
    data = write_dataset(tiny(), tmp_path / "data")
    result = run(tiny(dataset={"record_length_bytes": 10**6}), data)
    assert "sample_size" in {warning.code for warning in result.warnings}


@pytest.mark.skipif(os.geteuid() != 0, reason="mounting a filesystem needs root")
def test_a_filesystem_that_refuses_o_direct_is_an_error(tmp_path):
    (data := tmp_path / "ramfs").mkdir()
    subprocess.run(["mount", "-t", "ramfs", "none", data], check=True)
    try:
        write_dataset(tiny(), data)
        with pytest.raises(UsageError, match=r"\(ramfs\) refuses O_DIRECT"):
            run(tiny(reader={"odirect": True}), data)
    finally:
        subprocess.run(["umount", "--lazy", data], check=True)


def test_part_of_a_larger_dataset_is_found_without_a_listing(tmp_path):
    data = write_dataset(tiny(), tmp_path / "data")
    part = {"num_files_train": 10, "num_files_generated": 24, "skip_listing": True}
    assert run(tiny(dataset=part), data).train.steps_by_rank == (5,)
