"""Nothing untimed warms a cache, and what a result says of caches was measured."""

from collections import Counter
from unittest.mock import Mock, call

import numpy as np
import pytest

from raydlio import StorageError
from raydlio.dataset.datagen import generate
from raydlio.dataset.files import find_files
from raydlio.kinds.training.diagnosis import warnings
from raydlio.metrics.records import EpochCounters
from raydlio.storage import page_cache, posix
from raydlio.units import GIB, MIB
from tests.support.ranks import ThreadGroup
from tests.support.ranks import train_on_threads as train
from tests.support.workloads import tiny, write_dataset


def codes(result):
    return {warning.code for warning in result.warnings}


def files(folder):
    return sorted((folder / "train").iterdir())


def cached_share(path):
    with path.open("rb") as file:
        share = page_cache.cached_share(file.fileno(), path.stat().st_size)
    if share is None:
        pytest.skip("this kernel has no cachestat")
    return share


@pytest.fixture
def opened(monkeypatch):
    """How often each file has been opened for reading."""
    counts = Counter()

    class Counted(posix.PosixSource):
        def __init__(self, storage, key, lane):
            counts[key] += key.startswith("train/")
            super().__init__(storage, key, lane)

    monkeypatch.setattr(posix, "PosixSource", Counted)
    return counts


@pytest.mark.parametrize("own_names", [False, True])
def test_only_a_fixed_sample_is_opened_beside_the_timed_reads(tmp_path, opened, own_names):
    workload = tiny(
        dataset={"num_files_train": 400, "listing_validation_interval": 2},
        train={"epochs": 2, "computation_time": 0},
    )
    write_dataset(workload, tmp_path)
    for path in files(tmp_path) if own_names else ():
        path.rename(path.with_name(path.name.replace("_of_", "-")))
    train(workload, tmp_path)
    assert 0 < opened.total() - 2 * 400 <= 70


@pytest.mark.parametrize("stated", [False, True])
def test_the_samples_of_many_files_are_counted_in_a_few(tmp_path, opened, stated):
    keys = {"format": "indexed_binary", "num_files_train": 200}
    known = tiny(dataset=keys | {"num_samples_per_file": 2}, train={"computation_time": 0})
    for path in files(write_dataset(known, tmp_path)):
        path.rename(path.with_name(path.name.replace("_of_", "-")))
    group = ThreadGroup(2)
    assert (
        find_files(group, known if stated else tiny(dataset=keys), str(tmp_path), "train").samples
        == 400
    )
    assert len([key for key in opened if key.endswith("binary")]) == 32


@pytest.mark.parametrize(
    "dataset",
    [
        {"format": "npy"},
        {"format": "npy", "record_length_bytes": 2 * MIB},
        {"format": "indexed_binary", "num_samples_per_file": 8, "record_length_bytes": 65536},
        {
            "format": "parquet",
            "num_samples_per_file": 16,
            "parquet.row_group_size": 4,
            "record_length_bytes": 65536,
        },
    ],
)
def test_pages_that_others_left_serve_no_read_and_none_stay(tmp_path, dataset):
    workload = tiny(dataset={"num_files_train": 6} | dataset, train={"epochs": 2})
    data = [p for p in files(write_dataset(workload, tmp_path)) if p.suffix != ".idx"]
    assert all(path.read_bytes() and cached_share(path) == 1 for path in data)
    result = train(workload, tmp_path)
    page_cache.DROPPER.wait()
    assert result.evidence.cached_percent < 10
    assert result.evidence.bytes_from_storage >= 2 * sum(path.stat().st_size for path in data)
    assert not any(map(cached_share, data))


def test_drop_caches_is_done_on_each_host_before_each_epoch_or_refused(tmp_path, monkeypatch):
    workload = tiny(reader={"drop_caches": True}, train={"epochs": 3})
    data, stand_in = write_dataset(workload, tmp_path), Mock()
    monkeypatch.setattr(page_cache, "_DROP_CACHES", stand_in)
    train(workload, data, ranks=2)
    assert stand_in.write_text.call_args_list == [call("3")] * 3
    stand_in.write_text.side_effect = PermissionError(13, "Permission denied")
    with pytest.raises(StorageError, match="as root"):
        train(workload, data)


def test_datagen_leaves_no_large_file_in_the_cache(tmp_path):
    workload = tiny(dataset={"num_files_train": 3, "record_length_bytes": 2 * MIB})
    generate(ThreadGroup(1), workload, str(tmp_path))
    assert [cached_share(path) for path in files(tmp_path)] == [0, 0, 0]


def test_hits_are_counted_though_whole_pages_make_up_for_them(tmp_path):
    workload = tiny(
        dataset={"format": "npy", "num_files_train": 400},
        reader={"evict": False},
        train={"computation_time": 0},
    )
    for index, path in enumerate(files(write_dataset(workload, tmp_path))):
        assert path.stat().st_size == 4224 and path.read_bytes() and cached_share(path)
        if index % 20 >= 9:
            with path.open("rb") as file:
                page_cache.drop(file.fileno())
    result = train(workload, tmp_path)
    assert result.evidence.bytes_from_storage > result.train.bytes_read
    assert result.evidence.cached_percent == pytest.approx(45, abs=8)
    assert "page_cache" in codes(result)


def test_o_direct_on_sparse_files_does_not_pass_for_storage(tmp_path):
    workload = tiny(
        dataset={"format": "npy", "num_files_train": 4, "record_length_bytes": 4 * MIB},
        reader={"odirect": True},
    )
    for path in files(write_dataset(workload, tmp_path)):
        np.lib.format.open_memmap(path, "w+", np.uint8, (2048, 2048, 1))
    (warning,) = (each for each in train(workload, tmp_path).warnings if each.code == "page_cache")
    assert "sparse" in warning.message


@pytest.mark.parametrize("direct", [False, True])
def test_a_filesystem_that_does_not_tell_gets_a_warning(tmp_path, monkeypatch, direct):
    workload = tiny(reader={"odirect": direct})
    monkeypatch.setattr(posix, "filesystem_of", lambda path: "fuse.s3fs")
    result = train(workload, write_dataset(workload, tmp_path))
    assert "cache_unknown" in codes(result)
    assert result.evidence.bytes_from_storage is result.evidence.cached_percent is None


def test_on_a_parallel_filesystem_the_advice_ends_the_warning(tmp_path, monkeypatch):
    monkeypatch.setattr(posix, "filesystem_of", lambda path: "wekafs")
    folder = write_dataset(tiny(), tmp_path)
    (warning,) = (each for each in train(tiny(), folder).warnings if each.code == "cache_unknown")
    assert "Weka, BeeGFS or CephFS, reader.odirect=true" in warning.message
    assert "cache_unknown" not in codes(train(tiny(reader={"odirect": True}), folder))


@pytest.mark.parametrize(
    ("touched", "warns"), [(192 * MIB, True), (49 * GIB, True), (50 * GIB, False)]
)
def test_the_bytes_that_an_epoch_touches_must_be_five_times_the_memory(touched, warns):
    counts = {"requests": 1, "retries": 0, "bytes_from_storage": None, "planned_compute_s": 1}
    counters = [
        EpochCounters(rank=rank, phase="train", epoch=epoch, bytes_read=touched // 2, **counts)
        for rank in (0, 1)
        for epoch in (1, 2, 3)
    ]
    assert bool(warnings.cache_unknown(counters, touched, 10 * GIB)) == warns
