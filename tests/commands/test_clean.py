"""`clean` removes what raydlio made, says what it left, and neither hangs nor spoils a live job."""

import os
import shutil
import signal
import sys

import pytest

import raydlio
from raydlio.commands.clean import clean_summary
from raydlio.storage.posix import PosixStorage
from raydlio.storage.registry import open_storage
from tests.support import jobs
from tests.support.results import STORED
from tests.support.storages import mounted

PARTIAL = ".raydlio-0123456789abcdef.partial"


@pytest.fixture
def data(tmp_path):
    with jobs.without_ray():
        yield tmp_path / "data"


def tree(folder):
    return sorted(str(path.relative_to(folder)) for path in folder.rglob("*"))


def test_only_raydlios_own_files_go(data, tmp_path):
    users = {
        "set/train/img_9_of_9.tfrecord": b"another tool's",
        "saves/global_epoch1_step1/real.pt": b"PK a real checkpoint",
        "real/global_epoch1_step1/real.pt": b"PK a real checkpoint",
        "real/raydlio-manifest.json": b"{",
        "real/raydlio-files.json": b'{"files": ["*"]}',
        "models/README.md": b"",
        f"results/{PARTIAL}": b"a live run's",
    }
    for key, content in users.items():
        open_storage(str(data)).write(key, [content])
    (data / "empty").mkdir()
    shutil.copytree(STORED / "training", data / "results/run")
    before = tree(data)
    jobs.datagen(data / "set", None, "tfrecord")
    jobs.checkpoint(data / "saves", tmp_path / "results", saves=2)
    jobs.model_load(data / "models", tmp_path / "results", keep=True)
    (old := data / PARTIAL).touch()
    os.utime(old, (1, 1))
    full = tree(data)

    planned = raydlio.clean(data, what_if=True)
    assert [(each.what, each.files) for each in planned.removed] == [
        ("model", 7),
        ("checkpoints", 6),
        ("dataset", 9),
    ]
    assert tree(data) == full
    done = raydlio.clean(data)
    assert (done.removed, done.other_files) == (planned.removed, planned.other_files)
    assert tree(data) == before
    assert done.other_files == sum(path.is_file() for path in data.rglob("*")) - 1
    assert f"these files:\n  {data}/saves/global_epoch1_step1/real.pt" in clean_summary(done)
    assert not raydlio.clean(data).removed


def test_a_part_of_a_dataset_points_to_the_whole(data):
    jobs.datagen(data, None)
    assert clean_summary(raydlio.clean(data / "train")).endswith(f"that it was given: {data}")


def test_a_missing_folder_is_named(data):
    with pytest.raises(raydlio.StorageError, match="no such folder"):
        raydlio.clean(data)


def test_nothing_behind_a_link_goes(data, tmp_path):
    jobs.datagen(data, None)
    jobs.checkpoint(data, tmp_path / "results")
    (theirs := tmp_path / "theirs").mkdir()
    for name in ("train", "global_epoch1_step1"):
        (data / name).symlink_to((data / name).rename(theirs / name))
    before = tree(theirs)
    raydlio.clean(data)
    assert (sorted(os.listdir(data)), tree(theirs)) == (["global_epoch1_step1", "train"], before)


def test_a_folder_that_may_not_be_listed_is_skipped(data, monkeypatch):
    jobs.datagen(data, None)
    (data / "private").mkdir()

    def scandir(path, real=os.scandir):  # File modes do not stop root.
        if path.endswith("private"):
            raise PermissionError(13, "Permission denied", path)
        return real(path)

    with monkeypatch.context() as patch:
        patch.setattr(os, "scandir", scandir)
        raydlio.clean(data)
    assert os.listdir(data) == ["private"]


def test_what_cannot_be_removed_is_named_and_stays_raydlios(data, monkeypatch):
    jobs.datagen(data, None)

    def delete(storage, key, real=PosixStorage.delete):
        if "img_2" in key:
            raise raydlio.StorageError(f"cannot delete {key}")
        real(storage, key)

    with monkeypatch.context() as patch:
        patch.setattr(PosixStorage, "delete", delete)
        with pytest.raises(
            raydlio.RunError, match=r"1 file in .* had to be left: .*img_2"
        ) as error:
            raydlio.clean(data)
    assert error.value.result.removed[0].files == 4
    assert raydlio.clean(data).removed[0].files == 1


@pytest.mark.parametrize("below", ["", "/a", "/a/raydlio-suite-*/load"])
def test_nothing_is_removed_while_a_job_uses_any_of_it(data, tmp_path, below):
    jobs.datagen(data / "z", None)
    job = jobs.Stopped(str(data), (1, ".pt"), jobs.suite, str(data / "a"), tmp_path / "results")
    try:
        (work_dir,) = data.glob("a/raydlio-suite-*")
        (work_dir / "load").mkdir(exist_ok=True)
        (place,), before = data.parent.glob(f"data{below}"), tree(data)
        with pytest.raises(raydlio.InUseError, match=f"process {job.pid}"):
            raydlio.clean(place)
        assert "It would be refused now" in clean_summary(raydlio.clean(place, what_if=True))
        assert tree(data) == before
        assert job.go_on() == 0
    finally:
        job.kill()


def test_a_dataset_that_is_being_read_is_shared_but_not_removed_or_replaced(data, tmp_path):
    jobs.datagen(data, None)
    workload = jobs.DATASETS["npy"].override(
        {"workflow.generate_data": True, "reader.batch_size": 1}
    )
    options = {"num_accelerators": 1, "results_dir": tmp_path / "results", "probe": False}
    seen = []

    class Meanwhile(raydlio.Observer):
        def note(self, text):
            if not text.startswith("epoch 1/"):
                return
            for verb in (jobs.clean, lambda *_: jobs.datagen(data, None, overwrite=True)):
                with pytest.raises(raydlio.InUseError, match="reads the dataset"):
                    verb(data, None)
            seen.append(raydlio.run(workload, data_dir=data, **options).status)

    raydlio.run(workload, data_dir=data, progress=Meanwhile(), **options)
    raydlio.run(
        data_dir=data / "train", batch_size=1, step_time=0.001, progress=Meanwhile(), **options
    )
    assert seen == ["completed"] * 2


@pytest.fixture
def mount_that_hangs(tmp_path):
    """A folder with a dataset, whose server stops for good at the first deletion of its files."""
    with jobs.without_ray():
        jobs.datagen(files := tmp_path / "files", None)
    with mounted(sys.executable, "-m", "tests.support.fuse_views", "hanging", files) as point:
        yield point


def test_a_hung_mount_is_named_within_the_timeout(mount_that_hangs, raydlio_cli):
    done = raydlio_cli("clean", mount_that_hangs, "--stall-timeout", 2)
    assert done.status == 1
    assert (
        f"s for storage, in phase removing files, file {mount_that_hangs}/train/img" in done.stderr
    )
    assert f"Some of raydlio's files are left in {mount_that_hangs}" in done.stderr


def test_a_hung_clean_says_so_by_default_and_can_be_stopped(mount_that_hangs, start):
    running = start("clean", mount_that_hangs)
    running.wait_for("this machine has waited")
    running.process.send_signal(signal.SIGTERM)
    done = running.finish(20)
    assert (done.status, "files are left in" in done.stderr) == (130, True)
