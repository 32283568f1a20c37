"""Each loader's order and depth, on a scripted storage."""

import time

import pyarrow as pa
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from raydlio.dataset.shards import ListedFiles
from raydlio.kinds.training.loaders.models import open_loader
from raydlio.kinds.training.loaders.source import Readers
from raydlio.kinds.training.read_plan import Reading, plan_reading, unmodelled_loader
from raydlio.storage.base import Lane
from tests.support.ranks import train_on_threads
from tests.support.scripted_storage import ScriptedRun
from tests.support.workloads import tiny, write_dataset

OPTIONS = "storage.storage_options."
PARQUET = {
    "dataset.format": "parquet",
    "dataset.num_files_train": 4,
    "dataset.num_samples_per_file": 16,
    "dataset.parquet.row_group_size": 2,
    "dataset.record_length_bytes": 16384,
}
RECORDS = {
    "dataset.format": "tfrecord",
    "dataset.num_files_train": 8,
    "dataset.num_samples_per_file": 10,
    "dataset.record_length_bytes": 64 * 64,
    "reader.transfer_size": 4096,
}


def everything(file, offset):
    return True


def nothing(file, offset):
    return False


def only(*files):
    return lambda file, offset: file in files


def all_but(*files):
    return lambda file, offset: file not in files


@pytest.fixture
def scripted(tmp_path):
    """Unless the keys say otherwise: 48 files of one sample, batches of 2, and 2 workers."""

    def start(keys=(), holds=nothing, objects=False):
        workload = tiny(dataset={"num_files_train": 48}).override(dict(keys))
        return ScriptedRun(workload, write_dataset(workload, tmp_path), holds, objects)

    return start


def data_reads(run):
    """Parquet's reads of row groups, which begin before the footer's guess of 16 KiB."""
    return sorted(
        (file, offset) for file, offset, length in run.storage.requests if length > 20_000
    )


def test_map_style_workers_take_batches_in_turn_and_read_one_sample_at_a_time(scripted):
    with scripted({"reader.read_threads": 3}, everything) as run:
        assert run.reading.loader == "pytorch-map"
        assert run.in_flight == [0, 2, 4]
        run.hold(all_but(2))
        assert run.in_flight == [0, 3, 4]


def test_a_slow_sample_holds_up_its_batch_and_all_behind_it(scripted):
    with scripted(holds=only(2)) as run:
        assert run.take(5) == 1
        assert run.files == [0, 1, 2, 4, 5]  # Worker 0 has built batch 2, and has no further order.
        assert run.hold(nothing) == 5


def test_with_any_delivery_the_other_samples_pass_a_slow_one(scripted):
    with scripted({"reader.delivery": "any"}, only(2)) as run:
        assert run.reading.loader == "any"
        assert run.take(24) == 23


@pytest.mark.parametrize(
    ("keys", "batches"),
    [
        ({"reader.prefetch_size": 2}, 2),
        ({"reader.prefetch_size": 3}, 4),
        ({"reader.prefetch_size": 0}, 4),
        ({"reader.read_threads": 0}, 0),
        ({"reader.prefetch_size": 3, "reader.delivery": "any"}, 4),
        ({"reader.read_threads": 0, "reader.delivery": "any"}, 0),
    ],
)
def test_the_depth_is_that_of_the_plan(scripted, keys, batches):
    with scripted(keys) as run:
        assert run.reading.read_ahead_samples == 2 * batches
        for taken in range(4):
            files = 2 * (taken + batches)
            assert len(run.files) == files
            if "reader.delivery" not in keys:  # The pool's threads race for the room.
                assert run.files == list(range(files))
            run.take(1)


def test_map_style_workers_share_a_file_of_many_samples_by_batches(scripted):
    keys = {"dataset.format": "indexed_binary", "dataset.num_samples_per_file": 8}
    with scripted(keys, everything) as run:
        assert sorted(run.storage.requests) == [(0, 0, 4096), (0, 8192, 4096)]


def test_a_file_that_is_read_whole_is_read_for_the_batch_of_its_first_sample(scripted):
    with scripted({"dataset.num_samples_per_file": 6}, only(1)) as run:
        assert run.take(9) == 3
        assert [file for file, _, _ in run.storage.requests] == [0, 1]


def test_s3dlio_workers_keep_a_window_of_their_own_files_in_flight(scripted):
    with scripted({OPTIONS + "prefetch_window": 3}, everything, objects=True) as run:
        assert run.reading.loader == "pytorch-s3dlio"
        assert run.in_flight == list(range(6))
        run.hold(nothing)
        assert run.files == list(range(2 * (4 + 3 + 3)))  # Two batches, a queue and a window each.


def test_an_s3dlio_worker_uses_objects_as_they_arrive_but_not_another_workers(scripted):
    with scripted({OPTIONS + "prefetch_window": 3}, only(0), objects=True) as run:
        assert run.take(24) == 22
    with scripted({OPTIONS + "prefetch_window": 3}, only(1, 3, 5), objects=True) as run:
        assert run.take(24) == 1


@pytest.mark.parametrize(
    ("keys", "objects", "each"),
    [
        ({"storage.storage_library": "minio"}, True, 16),
        ({"storage.storage_library": "s3torchconnector"}, True, 1),
        ({"storage.storage_type": "direct_fs"}, False, 64),
    ],
)
def test_the_library_sets_a_chunked_workers_reads_in_flight(scripted, keys, objects, each):
    with scripted(keys | {"dataset.num_files_train": 140}, everything, objects) as run:
        assert run.reading.loader == "pytorch-chunked"
        assert run.in_flight == list(range(2 * each))
        assert sorted(run.pauses) == [0, 0.002]


def test_a_chunk_is_used_only_once_it_is_whole_and_the_next_is_fetched_meanwhile(scripted):
    keys = {"storage.storage_library": "minio", OPTIONS + "prefetch_window": 6}
    with scripted(keys | {OPTIONS + "stagger_workers": False}, only(10), objects=True) as run:
        assert run.pauses == [0, 0]
        assert run.take(1) == 0
        assert run.files == [*range(12), *range(13, 24, 2)]
        assert run.hold(nothing) == 1
        assert run.files == list(range(24))


def test_row_groups_follow_all_footers_and_are_used_in_order(scripted):
    keys = PARQUET | {OPTIONS + "prefetch_window": 3, OPTIONS + "prefetch_workers": 2}
    with scripted(keys, only(2, 3)) as run:
        assert run.reading.loader == "parquet-row-groups"
        assert run.in_flight == [2, 3] and not data_reads(run)
        run.hold(lambda file, offset: (file, offset) == (0, 4))
        assert run.take(1) == 0
        assert [file for file, _ in data_reads(run)] == [0] * (3 + 1) + [1] * (2 + 3)


def test_parquet_with_s3dlio_joins_row_groups_and_reads_footers_side_by_side(scripted):
    keys = PARQUET | {OPTIONS + "coalesce_rgs": 4, OPTIONS + "max_outstanding": 2}
    with scripted(keys, everything, objects=True) as run:
        assert run.reading.loader == "parquet-s3dlio"
        assert run.in_flight == [0, 1, 2, 3]
        run.hold(nothing)
        assert [file for file, _ in data_reads(run)] == [0, 0, 1, 1, 2, 3]


def test_columns_marked_as_not_read_are_read_as_by_dlio(scripted):
    columns = [{"name": "a", "size": 4096, "read": False}, {"name": "b"}]
    with scripted(PARQUET | {"dataset.parquet.columns": columns}) as run:
        assert len(data_reads(run)) == 4 * 8


def test_parquet_with_minio_reads_nothing_beyond_the_batches_ordered(scripted):
    with scripted(PARQUET | {"storage.storage_library": "minio"}, objects=True) as run:
        assert run.files == [0, 1]
        assert [file for file, _ in data_reads(run)] == [0, 0, 1, 1]


def test_tf_data_opens_two_cycles_of_files_in_advance_and_reads_a_few_records_of_each(scripted):
    with scripted(RECORDS, everything) as run:
        assert run.reading.loader == "tensorflow-tfrecord"
        assert run.in_flight == list(range(6))
        run.hold(nothing)
        requests = [file for file, _, _ in run.storage.requests]
        # A record is a little over a request. Three batches took three of each in the cycle.
        assert [requests.count(file) for file in range(7)] == [7, 7, 4, 4, 4, 4, 0]


def test_tf_data_has_all_its_reads_in_flight_when_they_stop_being_cached(scripted):
    with scripted(RECORDS, lambda file, offset: offset >= 2 * 4096) as run:
        assert run.in_flight == list(range(6))
        run.hold(lambda file, offset: offset >= 8 * 4096)
        run.take(40)
        assert run.in_flight == [0, 1]


def test_one_slow_file_stops_tf_datas_whole_cycle(scripted):
    with scripted(RECORDS, lambda file, offset: file == 1 and offset >= 5 * 4096) as run:
        assert run.take(40) == 4  # A record of each file in turn, and file 1 has given four.
        assert run.hold(nothing) == 40


def test_tf_data_replaces_a_file_when_its_turn_finds_it_finished(scripted):
    with scripted({"dataset.format": "tfrecord", "reader.batch_size": 1}) as run:
        assert run.files == list(range(8))  # Three batches are ahead, so two files were replaced.
        run.take(1)
        assert run.files == list(range(8))
        run.take(1)
        assert run.files == list(range(10))


def test_tensorflows_generators_each_read_a_run_of_the_samples(scripted):
    with scripted({"reader.data_loader": "tensorflow", "dataset.format": "csv"}, everything) as run:
        assert run.reading.loader == "tensorflow-generator"
        assert run.in_flight == [0, 24]
        run.hold(nothing)
        assert run.files == [*range(8), *range(24, 32)]  # Three batches each, and two prefetched.


def test_tensorflows_generators_fetch_local_arrays_in_chunks(scripted):
    keys = {"reader.data_loader": "tensorflow", OPTIONS + "prefetch_window": 4}
    with scripted(keys, everything) as run:
        assert run.in_flight == [0, 1, 2, 3, 24, 25, 26, 27]


def test_tfrecords_with_s3dlio_are_fetched_a_window_at_a_time(scripted):
    keys = {"dataset.format": "tfrecord", "storage.storage_library": "s3dlio"}
    with scripted(keys | {"dataset.num_files_train": 80}, everything) as run:
        assert run.reading.loader == "tfrecord-s3dlio"
        assert run.in_flight == list(range(64))


class Reader:
    """Of files in row groups of two samples."""

    def __init__(self, tells_of_waits=False):
        self.reads_are_cheap = self.tells_of_waits = tells_of_waits

    def skims_small_files(self, reading):
        return True

    def tasks(self, shard):
        return shard

    def pause(self, seconds):
        pass

    def block_starts(self, piece, lane, fresh):
        return range(0, piece.file_samples, 2)


MODELS = [
    ("any", "pool"),
    ("pytorch-map", "files"),
    ("pytorch-map", "samples"),
    ("pytorch-s3dlio", "stream"),
    ("pytorch-chunked", "chunks"),
    ("parquet-row-groups", "row-groups"),
    ("parquet-s3dlio", "row-groups"),
    ("tensorflow-tfrecord", "interleave"),
    ("tensorflow-generator", "files"),
    ("tensorflow-generator", "chunks"),
    ("mosaic-download", "shards"),
]


@pytest.mark.parametrize(("name", "fetching"), MODELS)
@settings(max_examples=40)
@given(
    files=st.lists(st.integers(1, 9) | st.integers(30, 90), min_size=1, max_size=12),
    workers=st.integers(1, 4),
    batch=st.integers(1, 7),
    depth=st.integers(0, 3),
    prefetch=st.integers(0, 9),
    window=st.integers(0, 4),
    at_once=st.sampled_from([1, 2, 40]),
    failing=st.none() | st.integers(0, 11),
    waiting=st.none() | st.sets(st.integers(0, 11)),
)
def test_the_loop_gets_every_sample_once_or_the_error_and_never_hangs(
    name, fetching, files, workers, batch, depth, prefetch, window, at_once, failing, waiting
):
    seen = []

    def read(piece, lane):
        if piece.key == str(failing):
            raise OSError("broken")
        if int(piece.key) in (waiting or ()) and lane.before_waiting:
            lane.before_waiting()
            time.sleep(0)
        for first in range(piece.first, stop := piece.first + piece.samples, at_once):
            samples = range(first, min(first + at_once, stop))
            seen.extend((piece.key, sample) for sample in samples)
            yield len(samples)

    files = [*files, batch - sum(files) % batch]
    keys, workers = [str(index) for index in range(len(files))], workers if depth else 1
    window = window if fetching in ("row-groups", "shards") else max(window, 1)
    lanes = [Lane(0) for _ in range(workers * (1 if fetching in ("files", "samples") else 3))]
    reading = Reading(
        0, len(lanes), prefetch, False, name, fetching, workers, depth, prefetch, window
    )
    shard = ListedFiles(pa.table({"key": keys, "samples": files})).deal(sum(files), None)(0)
    loader = open_loader(reading, Reader(waiting is not None), Readers(read, lanes), shard, batch)
    loader.start()
    fails = str(failing) in keys
    ending = (OSError, "broken") if fails else (RuntimeError, f"ended after {sum(files)} of")
    with pytest.raises(ending[0], match=ending[1]):
        while True:
            loader.next_batch()
            loader.refill()
    loader.close()
    if not fails:
        assert sorted(seen) == sorted(
            (k, s) for k, n in zip(keys, files, strict=True) for s in range(n)
        )


SHARDS = {"dataset.num_files_train": 4, "dataset.num_samples_per_file": 16}


@pytest.mark.parametrize("name", ["webdataset", "jsonl", "arrow"])
def test_streaming_workers_each_begin_one_file(scripted, name):
    with scripted(SHARDS | {"dataset.format": name}, everything) as run:
        assert run.in_flight == [0, 1]
        assert run.reading.batches_per_worker == 2


def test_hugging_face_reads_a_parquet_file_to_its_end_and_not_into_the_next(scripted):
    keys = PARQUET | {"reader.data_loader": "huggingface", "reader.transfer_size": 32_768}
    with scripted(keys) as run:
        assert run.in_flight == []
        assert {file for file, _, _ in run.storage.requests} == {0, 1}
        assert sum(length for _, _, length in run.storage.requests) > 2 * 16 * 16384


MDS = {"dataset.format": "mds", "dataset.num_files_train": 12, "dataset.num_samples_per_file": 16}
LITDATA = MDS | {"dataset.format": "litdata"}


def test_mosaic_opens_a_local_shard_for_each_sample(scripted):
    with scripted(MDS, everything) as run:
        assert run.reading.loader == "mosaic-local"
        assert sorted(run.storage.requests) == [(0, 4, 8), (0, 12, 8)]  # Samples 0 and 2.
        run.hold(nothing)
        assert sorted(length for _, _, length in run.storage.requests) == [8] * 8 + [4096] * 8
        assert sum(lane.lookups for lane in run.loader.readers.lanes) == 8


@pytest.mark.parametrize("keys", [{"reader.download": True}, {"dataset.compression": "zstd"}])
def test_mosaic_downloads_the_shards_of_its_next_batches(scripted, keys):
    with scripted(MDS | keys, everything) as run:
        assert run.reading.loader == "mosaic-download"
        assert run.in_flight == [0, 1]
        run.hold(only(0))
        assert run.files == [0, 1, 2]  # 2 workers, each 2 + 8 batches of 2 samples ahead.
        assert run.take(4) == 0
        assert run.hold(nothing) == 4 and run.files == [0, 1, 2]
        assert run.take(1) == 5 and run.files == [0, 1, 2, 3]


def test_litdatas_workers_each_read_a_run_of_the_chunks(scripted):
    with scripted(LITDATA, everything) as run:
        assert run.reading.loader == "litdata-local"
        assert run.in_flight == [0, 6]


def test_litdata_fetches_four_objects_a_worker(scripted):
    with scripted(LITDATA, everything, objects=True) as run:
        assert run.reading.loader == "litdata-download"
        assert run.in_flight == [0, 1, 2, 3, 6, 7, 8, 9]


def test_shards_that_are_downloaded_are_read_once_though_samples_are_shuffled(tmp_path):
    workload = tiny().override(MDS | {"reader.download": True, "reader.sample_shuffle": "seed"})
    result = train_on_threads(workload, write_dataset(workload, tmp_path), ranks=2)
    assert result.train.bytes_read == sum(path.stat().st_size for path in tmp_path.glob("train/*"))


def test_hugging_face_reads_csv_as_pandas_does_and_ten_thousand_rows_at_once():
    workload = tiny(dataset={"format": "csv"}, reader={"data_loader": "huggingface"})
    reading, reads = plan_reading(workload, 1, objects=False), []
    assert (reading.loader, reading.request_bytes) == ("huggingface-streaming", 256 << 10)
    assert not reading.whole_files and not unmodelled_loader(workload)

    def read(piece, lane):
        for _ in range(25):
            reads.append(piece.key)
            yield 1000

    shard = ListedFiles(pa.table({"key": ["a"], "samples": [25_000]})).deal(25_000, None)(0)
    loader = open_loader(reading, Reader(), Readers(read, [Lane(0), Lane(0)]), shard, 1)
    loader.start()
    loader.next_batch()
    loader.close(wait=True)
    assert len(reads) == 10
