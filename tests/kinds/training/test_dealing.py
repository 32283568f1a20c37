"""With `reader.sample_shuffle`, a loader that reads by position draws from the whole dataset."""

import mmap
import os
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydlio.config.locations import data_location
from raydlio.dataset.names import Names
from raydlio.dataset.shards import ListedFiles, PatternFiles, ScatteredShard
from raydlio.errors import StorageError
from raydlio.formats.tables.arrow import Arrow
from raydlio.kinds.training.dealing import deal
from raydlio.kinds.training.driver import Training
from raydlio.kinds.training.trial import Cursor, TrialRun
from raydlio.storage import page_cache, posix
from raydlio.storage.base import Lane
from raydlio.storage.registry import open_storage
from tests.kinds.training.test_caches import cached_share, codes
from tests.support.ranks import ThreadGroup, run_on, train_on_threads
from tests.support.workloads import tiny, write_dataset

FILES, EACH = 6, 24


def shuffled(name="arrow", epochs=1, reader=(), **dataset):
    sizes = {"num_files_train": FILES, "num_samples_per_file": EACH, "record_length_bytes": 16384}
    return tiny(
        dataset={"format": name, **sizes, **dataset},
        reader={"sample_shuffle": "seed", "batch_size": 4, **dict(reader)},
        train={"epochs": epochs, "computation_time": 1e-4},
    )


def files_of(workload):
    dataset = workload.dataset
    names = Names.of(workload, "train")
    return PatternFiles(names, dataset.num_files_train, dataset.num_samples_per_file)


@pytest.fixture(autouse=True)
def _no_probe(monkeypatch):
    monkeypatch.setattr("raydlio.kinds.training.driver.PostRunChecks.probe", lambda *_: None)


@pytest.fixture
def rows(monkeypatch):
    """The file and the row of each read of an Arrow dataset, and of each look at its headers."""
    seen, spans = [], Arrow.sample_spans

    def spy(self, source, index, total):
        seen.append((source.key, index))
        return spans(self, source, index, total)

    monkeypatch.setattr(Arrow, "sample_spans", spy)
    return seen


@given(st.lists(st.integers(2, 40), min_size=2, max_size=9), st.integers(1, 4), st.integers(1, 9))
def test_ranks_get_equal_shares_and_no_sample_twice(counts, ranks, epoch):
    keys = [str(number) for number in range(len(counts))]
    files, each = ListedFiles(pa.table({"key": keys, "samples": counts})), sum(counts) // ranks
    shards = [list(deal(shuffled(), files, each, epoch)(rank)) for rank in range(ranks)]
    assert [len(shard) for shard in shards] == [each] * ranks
    drawn = {piece for shard in shards for piece in shard}
    whole = {(key, at, 1, n) for key, n in zip(keys, counts, strict=True) for at in range(n)}
    assert len(drawn) == each * ranks and drawn <= whole


def test_a_batch_has_rows_of_many_files_and_others_in_each_epoch():
    workload = shuffled(num_files_train=16, num_samples_per_file=10**9)
    shards = [deal(workload, files_of(workload), 10**9, epoch)(3) for epoch in (1, 2)]
    first, second = (list(shard.between(0, 64)) for shard in shards)
    assert len({piece.key for piece in first}) >= 14
    assert not set(first) & set(second)


@pytest.mark.parametrize(
    ("workload", "scatters"),
    [
        (shuffled("arrow", num_files_train=1), True),
        (shuffled("arrow", reader={"sample_shuffle": "off", "file_shuffle": "seed"}), False),
        (shuffled("tokens"), True),
        (shuffled("tokens", num_files_train=1), False),
        (shuffled("mds"), True),
        (shuffled("litdata"), False),
        (shuffled("hdf5", read_only=True), True),
        (shuffled("hdf5", read_only=True, compression="gzip"), False),
        (shuffled("hdf5"), False),
        (shuffled("indexed_binary"), False),
    ],
)
def test_only_loaders_that_do_so_shuffle_over_all_files(workload, scatters):
    assert isinstance(deal(workload, files_of(workload), 8, 1)(0), ScatteredShard) == scatters


@pytest.mark.parametrize("delivery", ["ordered", "any"])
def test_each_rank_maps_each_file_once_and_every_row_is_read(tmp_path, monkeypatch, rows, delivery):
    workload, mapped, real = shuffled(reader={"delivery": delivery}), Counter(), mmap.mmap

    def counting(fd, *arguments, **options):
        if fd >= 0:
            mapped[os.readlink(f"/proc/self/fd/{fd}")] += 1
        return real(fd, *arguments, **options)

    write_dataset(workload, tmp_path)
    monkeypatch.setattr(mmap, "mmap", counting)
    result = train_on_threads(workload, tmp_path, ranks=3)
    assert result.train.steps_by_rank == (FILES * EACH // 12,) * 3
    assert list(mapped.values()) == [3] * FILES
    headers = Counter({(key, 0): 3 for key, _ in rows})
    assert list((Counter(rows) - headers).values()) == [1] * FILES * EACH
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("name", ["arrow", "tokens", "mds"])
def test_no_epoch_is_served_by_pages_from_before_it(tmp_path, name):
    workload = shuffled(name, epochs=2, record_length_bytes=1 << 18)
    paths = sorted(write_dataset(workload, tmp_path).glob("train/*"))
    assert all(path.read_bytes() and cached_share(path) == 1 for path in paths)
    before = _bytes_from_disk()
    result = train_on_threads(workload, tmp_path, ranks=2)
    assert _bytes_from_disk() - before >= 0.98 * 2 * sum(path.stat().st_size for path in paths)
    assert "page_cache" not in codes(result)
    page_cache.DROPPER.wait()
    assert name == "mds" or not any(map(cached_share, paths))


def _bytes_from_disk():
    return int(Path("/proc/self/io").read_text().partition("\nread_bytes:")[2].split()[0])


def test_a_kept_mapping_does_not_grow_the_rank(tmp_path):
    (tmp_path / "tokens.bin").write_bytes(bytes(80 * 65536))
    with open_storage(str(tmp_path)).open("tokens.bin", Lane(4096)) as source:
        for _ in source.touch((at, at + 65536) for at in range(0, source.size, 65536)):
            pass
        regions = Path("/proc/self/smaps").read_text()
    assert int(regions.partition(source.uri)[2].partition("Rss:")[2].split()[0]) == 0


def test_a_trial_goes_on_from_where_the_last_stopped(tmp_path, rows):
    workload = shuffled(reader={"batch_size": 1}).override({"train.total_training_steps": 20})
    data, cursor, trials = data_location(workload, write_dataset(workload, tmp_path)), Cursor(), []
    for ranks in (1, 2):
        group = ThreadGroup(ranks)
        run_on(group, TrialRun(workload, group.hosts, data, 1.0, cursor, probes=False))
        trials.append({row for row in rows if row[1]})
        rows.clear()
    assert len(trials[0]) > 15 and len(trials[1]) > 30 and not trials[0] & trials[1]


def test_a_file_whose_read_failed_is_opened_anew(tmp_path, monkeypatch):
    workload, touch, stale = shuffled("tokens"), posix.PosixSource.touch, []

    def failing(source, spans):
        if spans and not stale:
            stale.append(source._fd)
        if source._fd in stale:
            raise StorageError("stale file handle")
        return touch(source, spans)

    data, group = data_location(workload, write_dataset(workload, tmp_path)), ThreadGroup(1)
    monkeypatch.setattr(posix.PosixSource, "touch", failing)
    result = run_on(group, Training(workload, group.hosts, data, goes_on=True))
    assert stale and result.train.bytes_read == FILES * EACH * 16384
