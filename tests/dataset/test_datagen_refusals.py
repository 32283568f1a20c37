"""What `datagen` refuses before it writes: a folder that is too small."""

import pytest

from raydlio import StorageError
from raydlio.dataset import writer
from raydlio.dataset.datagen import generate
from raydlio.launch.options import Launch
from raydlio.storage.posix import PosixStorage
from tests.support.checkpoints import run_checkpoints
from tests.support.ranks import ThreadGroup
from tests.support.workloads import tiny


def datagen(folder, overwrite=False, **dataset):
    return generate(ThreadGroup(2), tiny(dataset=dataset), str(folder), overwrite=overwrite)


@pytest.mark.parametrize("has_old_dataset", [False, True])
def test_a_billion_files_are_refused_without_a_look_at_each(tmp_path, monkeypatch, has_old_dataset):
    if has_old_dataset:
        datagen(tmp_path)
    monkeypatch.delattr(writer.DatasetWriter, "survey")
    with pytest.raises(StorageError, match=r"needs 954 TiB more"):
        datagen(tmp_path, has_old_dataset, num_files_train=10**9, record_length_bytes=2**20)
    assert len(list(tmp_path.rglob("*.npz"))) == 24 * has_old_dataset


def test_the_estimate_counts_the_files_that_are_there(tmp_path, monkeypatch):
    datagen(tmp_path)
    next(tmp_path.rglob("*.npz")).unlink()
    monkeypatch.setattr("raydlio.dataset.datagen._QUICK_SURVEY_FILES", 0)
    monkeypatch.setattr(PosixStorage, "free_bytes", lambda _: 6000)
    monkeypatch.setattr(PosixStorage, "free_files", lambda _: 1)
    assert datagen(tmp_path).files_written == 1


def test_too_few_inodes_are_no_room_either(tmp_path, monkeypatch):
    monkeypatch.setattr(PosixStorage, "free_files", lambda _: 23)
    with pytest.raises(StorageError, match="23 inodes free"):
        datagen(tmp_path)


@pytest.mark.parametrize(
    "write",
    [
        lambda group, folder: generate(group, tiny(), str(folder)).bytes_written,
        lambda group, folder: run_checkpoints(folder, reads=0, group=group).checkpoint.bytes,
    ],
)
def test_one_flag_skips_the_check_of_the_free_space(tmp_path, monkeypatch, write):
    monkeypatch.setattr(PosixStorage, "free_bytes", lambda _: 1000)
    group = ThreadGroup(2)
    with pytest.raises(StorageError, match="--skip-space-check"):
        write(group, tmp_path)
    group.launch = Launch(skip_space_check=True)
    assert write(group, tmp_path) > 1000
