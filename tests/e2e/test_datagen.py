"""Writing a dataset on actors, finishing it, and checking it."""

import lzma
import os
import signal

import numpy as np
import pytest

import raydlio
from raydlio import DatasetError, StorageError, UsageError
from tests.support.command import eventually
from tests.support.workloads import save, tiny, write_dataset

pytestmark = pytest.mark.usefixtures("cluster")


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.suffix != ".json")
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


def test_the_files_are_dlios_do_not_repeat_and_do_not_depend_on_the_ranks(tmp_path):
    workload = tiny(
        dataset={
            "num_files_train": 10,
            "num_files_eval": 2,
            "num_subfolders_train": 3,
            "record_length_bytes": 40_000,
            "record_length_bytes_stdev": 10_000,
        }
    )
    done = raydlio.datagen(workload, data_dir=tmp_path / "three", num_processes=3)
    files = contents(tmp_path / "three")
    assert files == contents(write_dataset(workload, tmp_path / "one"))
    assert {"train/1/img_07_of_10.npz", "valid/img_1_of_2.npz"} <= files.keys()
    assert (done.files_written, done.bytes_written) == (12, sum(map(len, files.values())))
    samples = b"".join(np.load(tmp_path / "three" / key)["x"].tobytes() for key in files)
    assert len(lzma.compress(samples)) > len(samples)


def test_a_second_call_finishes_an_interrupted_one(start, tmp_path):
    workload = tiny(dataset={"num_files_train": 150, "record_length_bytes": 4 << 20})
    data, config = tmp_path / "data", save(workload, tmp_path / "w.yaml")
    running = start("datagen", "--config", config, "--data-dir", data, "--num-processes", 1)
    eventually(lambda: any(data.glob("train/img_*")))
    running.process.send_signal(signal.SIGINT)
    done = running.finish()
    assert (done.status, "Run the same command again" in done.stderr) == (130, True)
    with pytest.raises(UsageError, match="unfinished"):
        raydlio.run(workload, data_dir=data, num_accelerators=1)

    before = {path: path.stat() for path in data.glob("train/img_*")}
    assert len({status.st_size for status in before.values()}) == 1  # None is partial.
    done = raydlio.datagen(workload, data_dir=data, num_processes=2)
    assert done.files_written == 150 - len(before)
    assert all(path.stat().st_ino == status.st_ino for path, status in before.items())
    assert (len(os.listdir(data / "train")), os.listdir(data / "valid")) == (150, [])
    for path in data.glob("train/*"):
        path.unlink()


def test_free_space_is_checked_before_anything_is_written(tmp_path):
    huge = tiny(dataset={"num_files_train": 5000, "record_length_bytes": 10**12})
    with pytest.raises(StorageError, match=r"needs 4\.44 PiB more .* which has .* free"):
        raydlio.datagen(huge, data_dir=tmp_path / "data", num_processes=1)
    assert os.listdir(tmp_path / "data") == []


def test_nothing_is_replaced_unasked(tmp_path):
    data, options = tmp_path / "data", {"data_dir": tmp_path / "data", "num_processes": 1}
    (data / "train").mkdir(parents=True)
    (data / "train/img_03_of_24.npz").write_text("mine")
    (data / "train/notes.txt").write_text("mine too")
    with pytest.raises(DatasetError, match=r"img_03_of_24\.npz exists, and raydlio did not"):
        raydlio.datagen(tiny(), overwrite=True, **options)
    assert len(contents(data)) == 2
    (data / "train/img_03_of_24.npz").unlink()
    raydlio.datagen(tiny(), **options)

    smaller = tiny(dataset={"num_files_train": 5})
    with pytest.raises(DatasetError, match="num_files_train is 24 there and 5 here"):
        raydlio.datagen(smaller, **options)
    raydlio.datagen(smaller, overwrite=True, **options)
    assert contents(data).keys() == {
        "train/notes.txt",
        *(f"train/img_{i}_of_5.npz" for i in range(5)),
    }


def test_verify_names_each_missing_or_damaged_file(raydlio_cli, tmp_path):
    workload = tiny(dataset={"format": "tfrecord", "num_samples_per_file": 3, "num_files_eval": 2})
    data = tmp_path / "data"
    raydlio.datagen(workload, data_dir=data, num_processes=1)
    missing, short, flipped = (data / f"train/img_0{i}_of_24.tfrecord" for i in (1, 2, 3))
    empty = data / "valid/img_1_of_2.tfrecord"
    missing.unlink()
    os.truncate(short, 5000)
    os.truncate(empty, 0)
    content = bytearray(flipped.read_bytes())
    content[6000] ^= 1
    flipped.write_bytes(content)

    words = ("--config", save(workload, tmp_path / "w.yaml"), "--data-dir", data)
    done = raydlio_cli("verify", *words, "--hosts", "h1:1,h2:1", "--json")
    assert done.status == 2
    assert [(each["file"], each["kind"], each["host"]) for each in done.json["problems"]] == [
        (str(missing), "missing", "h2"),
        (str(short), "damaged", "h1"),
        (str(flipped), "damaged", "h2"),
        (str(empty), "damaged", "h2"),
    ]
    for damaged in (short, flipped, empty):
        damaged.unlink()
    assert raydlio.datagen(workload, data_dir=data, num_processes=1).files_written == 4
    assert raydlio.verify(workload, data_dir=data, num_processes=1).ok
