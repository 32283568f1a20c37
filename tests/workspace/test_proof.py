"""Which files are proved to be raydlio's, and what that costs."""

import collections
import os
import random
import shutil
import time

import pytest

import raydlio
from raydlio.dataset.datagen import datagen_summary, generate
from raydlio.dataset.names import Names
from raydlio.formats.common.shapes import ShapeFinder, sample_shapes
from raydlio.formats.registry import BUILT_IN, format_class
from raydlio.storage.posix import PosixSource, PosixStorage
from raydlio.units import KIB, MIB
from tests.support import jobs
from tests.support.ranks import ThreadGroup
from tests.support.workloads import tiny

ENCODINGS = [
    (name, each) for name in BUILT_IN for each in ("none", *format_class(name).compressions)
]


@pytest.fixture(autouse=True)
def without_ray():
    with jobs.without_ray():
        yield


def contents(folder):
    return {str(p.relative_to(folder)): p.read_bytes() for p in folder.rglob("*") if p.is_file()}


def datagen(folder, overwrite=False, **dataset):
    return generate(ThreadGroup(2), tiny(dataset=dataset), str(folder), overwrite=overwrite)


def later(path, content):
    """The user's write. A filesystem's clock moves in ticks of some milliseconds."""
    time.sleep(0.02)
    path.write_bytes(content)
    return path


@pytest.mark.parametrize(("name", "compression"), ENCODINGS)
def test_in_every_format_edited_and_moved_files_stay_and_the_rest_go(tmp_path, name, compression):
    sizes = {"record_dims": [9000]} if name == "tokens" else {"record_length_bytes_stdev": 900}
    dataset = {"format": name, "compression": compression, "record_length_bytes": 9000, **sizes}
    datagen(tmp_path, num_files_train=5, num_files_eval=1, num_subfolders_train=2, **dataset)
    names = Names.of(
        tiny(dataset=dataset | {"num_files_train": 5, "num_subfolders_train": 2}), "train"
    )
    edited, longer, moved, target, _ = (tmp_path / key for key in names.keys(range(5)))
    whole = edited.read_bytes()
    later(edited, whole[:-1] + bytes([whole[-1] ^ 1]))
    later(longer, longer.read_bytes() + b"\n")
    moved.rename(target)
    users = {path: path.read_bytes() for path in (edited, longer, target)}
    assert set(map(str, users)) <= set(raydlio.clean(tmp_path).spared)
    left = {path: path.read_bytes() for path in tmp_path.rglob("*") if path.is_file()}
    assert {path: content for path, content in left.items() if path.suffix != ".idx"} == users


@pytest.mark.parametrize("name", ["npy", "tfrecord", "indexed_binary"])
@pytest.mark.parametrize("missing", [0, 1])
def test_files_that_datagen_finds_and_uses_stay_the_users(tmp_path, name, missing):
    """They have DLIO's names and sizes, and their indexes are those that raydlio would write."""
    datagen(tmp_path / "like", format=name, num_files_train=8)
    for key, content in contents(tmp_path / "like").items():
        if "_of_8" in key and not (missing and "img_7" in key):
            (path := tmp_path / "data" / key).parent.mkdir(parents=True, exist_ok=True)
            is_noise = not key.endswith(".idx")
            path.write_bytes(random.Random(key).randbytes(len(content)) if is_noise else content)
    users = contents(data := tmp_path / "data")
    time.sleep(0.02)
    done = datagen(data, format=name, num_files_train=8)
    assert (done.files_written, done.found_files) == (missing, 8 - missing)
    assert f"{8 - missing} of them yours" in datagen_summary(done)
    assert missing or contents(data) == users
    assert datagen(data, format=name, num_files_train=8).files_written == 0
    with pytest.raises(raydlio.DatasetError, match="raydlio did not write it"):
        datagen(data, overwrite=True, format=name, num_files_train=8)
    raydlio.clean(data)
    assert contents(data) == users


@pytest.mark.parametrize("overwrite", [False, True])
@pytest.mark.parametrize(("name", "more_bytes"), [("npy", 0), ("npy", 5), ("npy", -5), ("csv", 0)])
def test_datagen_refuses_a_dataset_whose_files_were_replaced(tmp_path, name, more_bytes, overwrite):
    datagen(tmp_path, format=name)
    path = tmp_path / f"train/img_03_of_24.{name}"
    later(path, os.urandom(path.stat().st_size + more_bytes))
    before = contents(tmp_path)
    with pytest.raises(raydlio.DatasetError, match=path.name):
        datagen(tmp_path, overwrite, format=name)
    assert contents(tmp_path) == before
    path.rename(tmp_path / "mine")  # As the refusal advises.
    assert datagen(tmp_path, overwrite, format=name).files_written == (24 if overwrite else 1)


@pytest.mark.parametrize("name", ["npz", "jsonl", "csv"])
@pytest.mark.parametrize("size_bytes", [0, 9000])
def test_a_file_that_the_user_has_shortened_is_theirs(tmp_path, name, size_bytes):
    datagen(tmp_path, format=name, record_length_bytes=40_000)
    later(path := tmp_path / f"train/img_03_of_24.{name}", path.read_bytes()[:size_bytes])
    assert raydlio.clean(tmp_path).spared == (str(path),)


def test_overwriting_counts_only_what_it_writes_and_goes_around_the_users(tmp_path):
    assert datagen(tmp_path).bytes_written == datagen(tmp_path, overwrite=True).bytes_written
    path = tmp_path / "train/img_03_of_24.npz"
    later(path, b"mine")
    datagen(tmp_path, overwrite=True, num_files_train=2)
    assert sorted(os.listdir(tmp_path / "train")) == [path.name, "img_0_of_2.npz", "img_1_of_2.npz"]
    assert path.read_bytes() == b"mine"


def test_a_link_under_a_generated_name_is_the_users(tmp_path):
    datagen(data := tmp_path / "data")
    (link := data / "train/img_03_of_24.npz").rename(tmp_path / "elsewhere")
    link.symlink_to(tmp_path / "elsewhere")
    assert raydlio.clean(data).spared == (str(link),)
    assert link.read_bytes().startswith(b"PK")


def test_real_weights_over_generated_ones_are_spared_and_listed(tmp_path):
    jobs.model_load(str(model := tmp_path / "model"), tmp_path / "results", keep=True)
    first, second, *_ = sorted(model.glob("*.safetensors"))
    generated = first.read_bytes()
    data_from = 8 + int.from_bytes(generated[:8], "little")
    first.write_bytes(generated[:data_from] + os.urandom(len(generated) - data_from))
    os.utime(first, ns=(0, second.stat().st_mtime_ns))  # Not even its time tells.
    users = {first.name: first.read_bytes()}
    assert raydlio.clean(model).spared == (str(first),)
    assert contents(model) == users


@pytest.mark.parametrize("verb", [jobs.checkpoint, jobs.kvcache, jobs.model_load, jobs.datagen])
def test_a_killed_job_leaves_nothing_after_a_clean(tmp_path, verb):
    jobs.Stopped(
        str(data := tmp_path / "data"), (2, jobs.DATA), verb, str(data), tmp_path / "results"
    ).kill()
    assert any(".raydlio/" not in key for key in contents(data))
    assert raydlio.clean(data).other_files == 0
    assert not list(data.iterdir())


def test_the_next_job_clears_up_after_a_killed_one(tmp_path):
    data, results = str(tmp_path / "data"), tmp_path / "results"
    for verb in (jobs.model_load, jobs.checkpoint, jobs.datagen):
        jobs.Stopped(data, (1, jobs.DATA), verb, data, results).kill()
        assert list(tmp_path.rglob("*.partial"))
        verb(data, results)
        assert not list(tmp_path.rglob("*.partial"))


def test_snapshots_are_never_entered(tmp_path):
    datagen(data := tmp_path / "data")
    shutil.copytree(data, tmp_path / ".snapshot/hourly/data")
    before = contents(tmp_path / ".snapshot")
    assert raydlio.clean(tmp_path).other_files == 0
    assert contents(tmp_path / ".snapshot") == before


@pytest.fixture
def operations(monkeypatch):
    """Those on data files, and the bytes that are read of them."""
    counts = collections.Counter()

    def counted(kind, name):
        real = getattr(kind, name)

        def call(self, first, *rest):
            if "img_" in getattr(self, "key", first):
                counts.update({name: 1, "bytes": rest[0] if name == "_fetch" else 0})
            return real(self, first, *rest)

        monkeypatch.setattr(kind, name, call)

    for kind, name in ((PosixStorage, "status"), (PosixStorage, "delete"), (PosixSource, "_fetch")):
        counted(kind, name)
    return counts


def test_a_proof_takes_one_look_and_one_small_read_and_a_resumed_datagen_no_read(
    tmp_path, operations
):
    datagen(tmp_path, num_files_train=8, record_length_bytes=MIB)
    for record in tmp_path.glob(".raydlio/*"):  # Or the last file may share its tick of the clock.
        os.utime(record, (time.time() + 1,) * 2)
    operations.clear()
    datagen(tmp_path, num_files_train=8, record_length_bytes=MIB)
    assert +operations == {"status": 8}
    operations.clear()
    raydlio.clean(tmp_path)
    assert operations == {"status": 8, "_fetch": 8, "bytes": 8 * 4 * KIB, "delete": 8}


def test_shapes_are_the_same_in_any_order():
    dataset = tiny(dataset={"num_files_train": 2000, "record_length_bytes_stdev": 900}).dataset
    in_order, finder = list(sample_shapes(dataset, range(2000))), ShapeFinder(dataset)
    positions = random.Random(0).sample(range(2000), 2000)
    assert [finder.shape(each) for each in positions] == [in_order[each] for each in positions]


@pytest.mark.parametrize(
    ("verb", "key"),
    [
        (jobs.datagen, "train/img_1_of_4.npy"),
        (jobs.model_load, "model-00002-of-00006.safetensors"),
        (jobs.checkpoint, "global_epoch1_step1/zero_pp_rank_0_mp_rank_0_optim_states.pt"),
    ],
)
def test_a_file_that_appears_while_one_of_its_name_is_written_stays(tmp_path, verb, key):
    job = jobs.Stopped(str(data := tmp_path / "data"), (1, key), verb, data, tmp_path / "results")
    (data / key).write_text("mine")
    assert job.go_on() != 0
    raydlio.clean(data)
    assert contents(data) == {key: b"mine"}
