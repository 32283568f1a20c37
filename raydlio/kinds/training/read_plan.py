"""Which loader a workload uses, and the sizes and depths that decide what the storage sees.

The choice and the defaults are those of MLPerf's DLIO. docs/loaders.md has them as a table.
"""

from __future__ import annotations

import math
from dataclasses import dataclass, replace
from typing import Literal

from raydlio.config.workload import Workload
from raydlio.storage.base import ALIGNMENT
from raydlio.storage.objects.ranges import RANGES_FROM_BYTES, ranges_of
from raydlio.units import GIB, KIB, MIB

RECORDS_AHEAD = 3  # Of each input of tf.data's interleave: two in its buffer, and one in hand.

_HEADER_BYTES = 4 * KIB  # Room for a format's own headers, so that a small file takes one request.
_TENSORFLOW_BUFFER_BYTES = 256 * KIB
_OBJECT_RANGE_BYTES = 16 * MIB  # For a file that is parsed as it is read.
_LOOK_UP_FROM_BYTES = 16 * MIB  # From this sample size on, DLIO lets s3dlio ask for sizes.
_DIRECT_READ_BYTES = 2 * GIB - MIB  # Linux moves under 2 GiB in one call.
# Through the page cache, the kernel's read-ahead shapes the requests; more would only take memory.
_CACHED_READ_BYTES = 32 * MIB
_ROW_GROUP_SLACK = 1.5  # Encoded, a row group may be larger than its values.
_WINDOW = 64
_COALESCED_GROUPS = 8
_CHUNK_FILES = 256
_CHUNK_THREADS = {"minio": 16, "s3torchconnector": 1}
_TORCH_BATCHES = 2  # The default `prefetch_factor`.
_SMALL_READ_BYTES = 32 * KIB  # As tarfile's, or a page fault: the kernel reads ahead for them.
_BOTO_PART_BYTES = 8 * MIB  # The parts in which `aws s3 cp` and Mosaic fetch a shard.
_JSON_CHUNK_BYTES = 10 * MIB  # The `chunksize` of Hugging Face's datasets.
_CSV_CHUNK_ROWS = 10_000  # And that for CSV.
_CSV_READ_BYTES = 256 * KIB  # What pandas asks of a file at a time.
_PACKED_TEXT_READ_BYTES = 128 * KIB  # What gzip and zstd do.
_LITDATA_CHUNKS, _LITDATA_OBJECTS = 2, 4  # Its `max_pre_download`, which it raises for objects.
_PREDOWNLOAD_BATCHES = 8  # Of each of Mosaic's workers.
_COALESCED_BYTES = 32 * MIB  # pyarrow's `range_size_limit`.
_STREAMED = ("npz", "npy", "jpeg", "png")
_READ_BY_SAMPLE = ("hdf5", "indexed_binary", "mmap_indexed_binary")
_SHARDED = ("mds", "litdata")
_OF_ANY_SIZE = ("parquet", "webdataset", "jsonl", "arrow", *_SHARDED)
_OF_HUGGING_FACE = ("parquet", "webdataset", "jsonl", "arrow", "csv")
_MODELLED = (None, "pytorch", "tensorflow", "huggingface", "synthetic")

Fetching = Literal[
    "pool", "files", "samples", "stream", "chunks", "row-groups", "interleave", "mapped", "shards"
]


@dataclass(frozen=True)
class Reading:
    """For one rank. The defaults describe the results that were saved without these fields."""

    request_bytes: int
    reads_in_flight: int
    """The most that there can be."""
    read_ahead_samples: int
    """The most samples, read or being read, that the loop has not taken yet."""
    whole_files: bool
    """Whether one request can hold any of the dataset's files."""
    loader: str = "any"
    """The name of the loader that is modelled."""
    fetching: Fetching = "pool"
    """How a worker gets its samples."""
    workers: int = 1
    batches_per_worker: int = 0
    """Ordered from each worker ahead of the loop."""
    prefetch_batches: int = 0
    """Finished batches that wait between the workers and the loop."""
    window: int = 0
    """The files, or reads of row groups, that each worker fetches ahead."""
    groups_per_read: int = 1
    samples_at_once: int = 1
    """A worker has none of so many samples of a file until it has read them all."""
    stagger_s: float = 0.0
    """How much later than the one before it each worker starts."""
    objects: bool = False
    """Whether the dataset is in an object store."""
    direct: bool = False
    """Whether it is read with O_DIRECT."""
    ranges_at_once: int = 0
    """If set, an object's size is asked first, and a large one comes in so many ranges at once."""
    requests_per_read: int = 1
    """In flight for a file of the usual size, which counts as one of the `reads_in_flight`."""

    @property
    def requests_in_flight(self) -> int:
        return self.reads_in_flight * self.requests_per_read


def plan_reading(
    workload: Workload, batch_size: int, *, objects: bool, direct: bool = False
) -> Reading:
    reading = _with_requests(workload, _loader(workload, objects), objects, direct)
    if workload.reader.delivery == "any" and reading.fetching != "pool":
        reading = _pooled(workload, reading)
    ahead = _read_ahead(workload, reading, batch_size)
    return replace(reading, read_ahead_samples=ahead, objects=objects, direct=direct)


def replan(workload: Workload, like: Reading, batch_size: int | None = None) -> Reading:
    """The plan for other settings on the same storage."""
    batch_size = batch_size or workload.reader.batch_size
    return plan_reading(workload, batch_size, objects=like.objects, direct=like.direct)


def unmodelled_loader(workload: Workload) -> str | None:
    """The workload's `data_loader`, if another is modelled in its place."""
    reader = workload.reader
    stands_in = reader.data_loader not in _MODELLED and reader.delivery != "any"
    if reader.data_loader == "huggingface":
        stands_in = workload.dataset.format not in _OF_HUGGING_FACE
    return reader.data_loader if stands_in else None


def maps_files(workload: Workload) -> bool:
    """Whether the usual loader maps the files into memory, and takes samples at random."""
    name = workload.dataset.format
    return name == "tokens" or (name == "arrow" and workload.reader.sample_shuffle != "off")


def shuffles_all_samples(workload: Workload) -> bool:
    """Whether the usual loader draws each sample from the whole dataset. DLIO's never do."""
    dataset, reader = workload.dataset, workload.reader
    is_own_hdf5 = dataset.format == "hdf5" and dataset.read_only and _is_contiguous(workload)
    return reader.sample_shuffle != "off" and (
        dataset.format in ("tokens", "arrow", "mds")
        or (is_own_hdf5 and reader.data_loader != "tensorflow")
    )


def downloads_shards(workload: Workload, objects: bool) -> bool:
    """Whether the usual loader copies whole shards to a local cache, and reads them there."""
    dataset = workload.dataset
    must = objects or dataset.compression != "none"
    return dataset.format in _SHARDED and (must or workload.reader.download)


def _is_contiguous(workload: Workload) -> bool:
    return workload.dataset.compression == "none" and not workload.dataset.hdf5.chunk_dims


def _streams_csv(workload: Workload) -> bool:
    return workload.dataset.format == "csv" and workload.reader.data_loader == "huggingface"


def _is_of_any_size(workload: Workload) -> bool:
    """The stated sizes say little of a user's row groups and shards."""
    return workload.dataset.format in _OF_ANY_SIZE or _streams_csv(workload)


def _loader(workload: Workload, objects: bool) -> Reading:
    """The loader, with no request size yet."""
    dataset, reader, storage = workload.dataset, workload.reader, workload.storage
    workers = max(reader.read_threads, 1)
    library = storage.storage_library or ("s3dlio" if objects else None)
    direct_fs = storage.storage_type == "direct_fs"
    base = Reading(0, workers, 0, False, workers=workers)
    torch_batches = _TORCH_BATCHES if reader.read_threads else 0  # With 0, the loop itself reads.
    map_batches = torch_batches and (math.ceil(reader.prefetch_size / workers) or torch_batches)
    tensorflow = reader.data_loader == "tensorflow" or (
        dataset.format == "tfrecord" and reader.data_loader != "pytorch"
    )

    if "synthetic" in (dataset.format, reader.data_loader):
        return replace(base, loader="synthetic", batches_per_worker=map_batches)
    if maps_files(workload):
        return replace(
            base, loader="pytorch-mmap", fetching="mapped", batches_per_worker=map_batches
        )
    streaming = replace(base, fetching="files", batches_per_worker=max(torch_batches, map_batches))
    if dataset.format == "webdataset":
        return replace(streaming, loader="webdataset")
    if dataset.format in ("jsonl", "arrow"):
        return replace(streaming, loader="huggingface-streaming")
    if _streams_csv(workload):
        return replace(streaming, loader="huggingface-streaming", samples_at_once=_CSV_CHUNK_ROWS)
    if dataset.format in _SHARDED:
        return _sharded(workload, streaming, objects)
    if dataset.format == "parquet" and reader.data_loader == "huggingface":
        return replace(streaming, loader="huggingface-parquet")
    if dataset.format == "parquet":
        if direct_fs:  # Map-style workers, which all follow one sequence of reads.
            base = replace(base, workers=1, batches_per_worker=workers * map_batches)
            return _parquet(workload, base, "s3dlio")
        return _parquet(workload, replace(base, batches_per_worker=torch_batches), library)
    if tensorflow and dataset.format == "tfrecord":
        batches = reader.prefetch_size + reader.computation_threads
        if library == "s3dlio":
            window = storage.storage_options.prefetch_window or _WINDOW
            base = replace(base, loader="tfrecord-s3dlio", reads_in_flight=window)
            return replace(base, window=window, prefetch_batches=reader.prefetch_size)
        base = replace(base, loader="tensorflow-tfrecord", fetching="interleave")
        return replace(base, reads_in_flight=3 * workers, prefetch_batches=batches)
    by_sample = dataset.format in _READ_BY_SAMPLE and _is_contiguous(workload)
    base = replace(base, fetching="samples" if by_sample else "files")
    if tensorflow:
        base = replace(base, loader="tensorflow-generator", batches_per_worker=RECORDS_AHEAD)
        base = replace(base, prefetch_batches=reader.prefetch_size)
        streams = dataset.format in _STREAMED and not reader.odirect
        return _iterable(workload, base, library if objects else None) if streams else base
    if dataset.format in _STREAMED and (objects or direct_fs):
        base = replace(base, batches_per_worker=torch_batches)
        reading = _iterable(workload, base, library if objects else None)
        is_stream = reading.fetching == "stream"
        return replace(reading, loader="pytorch-s3dlio" if is_stream else "pytorch-chunked")
    return replace(base, loader="pytorch-map", batches_per_worker=map_batches)


def _sharded(workload: Workload, base: Reading, objects: bool) -> Reading:
    is_mosaic = workload.dataset.format == "mds"
    if not downloads_shards(workload, objects):
        if is_mosaic:
            return replace(base, loader="mosaic-local", fetching="samples")
        return replace(base, loader="litdata-local")
    base = replace(base, fetching="shards")
    if is_mosaic:  # All its workers go through the same shards, and one of them fetches each.
        batches = base.workers * (base.batches_per_worker + _PREDOWNLOAD_BATCHES)
        return replace(base, loader="mosaic-download", workers=1, batches_per_worker=batches)
    usual = _LITDATA_OBJECTS if objects else _LITDATA_CHUNKS
    window = workload.storage.storage_options.prefetch_window or usual
    in_flight = base.workers * (window if objects else 1)
    return replace(base, loader="litdata-download", window=window, reads_in_flight=in_flight)


def _iterable(workload: Workload, base: Reading, object_library: str | None) -> Reading:
    options = workload.storage.storage_options
    if object_library == "s3dlio":
        window = options.prefetch_window or _WINDOW
        return replace(
            base, fetching="stream", window=window, reads_in_flight=base.workers * window
        )
    window = options.prefetch_window or _CHUNK_FILES
    threads = min(window, _CHUNK_THREADS.get(object_library or "", _WINDOW))
    return replace(
        base,
        fetching="chunks",
        window=window,
        reads_in_flight=base.workers * threads,
        stagger_s=workload.train.computation_time.mean_s if options.stagger_workers else 0.0,
    )


def _parquet(workload: Workload, base: Reading, library: str | None) -> Reading:
    options = workload.storage.storage_options
    coalesces = library == "s3dlio" or workload.reader.delivery == "any"
    if library == "s3dlio":
        loader = "parquet-s3dlio"
        window = threads = min(options.prefetch_workers or 32, options.max_outstanding)
    else:
        loader = "parquet-row-groups"
        window = 0 if library == "minio" else options.prefetch_window or _WINDOW
        threads = max(1, min(window, options.prefetch_workers or _WINDOW))
    return replace(
        base,
        loader=loader,
        fetching="row-groups",
        window=window,
        groups_per_read=options.coalesce_rgs or (_COALESCED_GROUPS if coalesces else 1),
        reads_in_flight=base.workers * threads,
    )


def _with_requests(workload: Workload, reading: Reading, objects: bool, direct: bool) -> Reading:
    """The loader's own sizes, whatever memory they take."""
    dataset, file_bytes = workload.dataset, _largest_file_bytes(workload)
    request_bytes = _request_limit_bytes(workload, reading, objects, direct)
    if not _is_of_any_size(workload):
        request_bytes = min(file_bytes, request_bytes)
    if reading.fetching == "interleave" and not objects:
        request_bytes = _TENSORFLOW_BUFFER_BYTES
    at_once, ranges = 0, 1
    if objects and _gets_whole_objects(workload, reading):
        request_bytes = file_bytes
        if reading.fetching == "stream" and dataset.sample_bytes >= _LOOK_UP_FROM_BYTES:
            at_once = workload.storage.storage_options.range_concurrency
            if (usual_bytes := usual_file_bytes(workload)) >= RANGES_FROM_BYTES:
                request_bytes, ranges = ranges_of(usual_bytes, at_once)
    if workload.reader.transfer_size:
        request_bytes, at_once, ranges = workload.reader.transfer_size, 0, 1
    else:
        request_bytes = max(1, request_bytes // ALIGNMENT) * ALIGNMENT
    return replace(
        reading,
        request_bytes=request_bytes,
        ranges_at_once=at_once,
        requests_per_read=ranges if may_drop_whole_files(workload) else 1,
        whole_files=file_bytes <= request_bytes and not _is_of_any_size(workload),
    )


def _gets_whole_objects(workload: Workload, reading: Reading) -> bool:
    is_minio = reading.fetching == "chunks" and workload.storage.storage_library == "minio"
    return reading.fetching == "stream" or is_minio


def may_drop_whole_files(workload: Workload) -> bool:
    """Whether the format's checks look at no more than a file's ends."""
    name = workload.dataset.format
    return name in ("npy", "files") or (name in _STREAMED and not workload.reader.verify)


def samples_per_read(workload: Workload, reading: Reading) -> int:
    """Of a file, or of the row groups that are read as one."""
    dataset = workload.dataset
    if dataset.format != "parquet":
        return dataset.num_samples_per_file
    rows = reading.groups_per_read * dataset.parquet.row_group_size
    return min(dataset.num_samples_per_file, rows)


def usual_file_bytes(workload: Workload) -> float:
    dataset = workload.dataset
    item_bytes = 1 if dataset.record_dims else dataset.item_bytes
    return dataset.num_samples_per_file * dataset.sample_bytes * item_bytes


def _row_group_bytes(workload: Workload, reading: Reading) -> int:
    """Room for one read. A user's row groups may be far larger than the workload says."""
    stated_bytes = samples_per_read(workload, reading) * workload.dataset.sample_bytes
    return max(_OBJECT_RANGE_BYTES, _whole_pages(_ROW_GROUP_SLACK * stated_bytes))


def _request_limit_bytes(workload: Workload, reading: Reading, objects: bool, direct: bool) -> int:
    dataset, is_buffered = workload.dataset, not (objects or direct)
    limit_bytes = _OBJECT_RANGE_BYTES if objects else _CACHED_READ_BYTES
    if direct and not objects:  # The device sees the request's size.
        limit_bytes = _DIRECT_READ_BYTES
        if _is_of_any_size(workload):
            limit_bytes = max(_CACHED_READ_BYTES, _whole_pages(dataset.sample_bytes) + ALIGNMENT)
    if reading.fetching == "row-groups":
        size_bytes = _row_group_bytes(workload, reading)
        return min(size_bytes, limit_bytes) if is_buffered else size_bytes
    if reading.fetching == "mapped":
        return _whole_pages(dataset.sample_bytes) + ALIGNMENT
    if reading.loader in ("webdataset", "litdata-local"):
        return _SMALL_READ_BYTES if is_buffered else _BOTO_PART_BYTES
    if dataset.format == "jsonl" or _streams_csv(workload):
        if is_buffered and dataset.compression != "none":
            return _PACKED_TEXT_READ_BYTES
        return _CSV_READ_BYTES if is_buffered and dataset.format == "csv" else _JSON_CHUNK_BYTES
    if reading.loader == "mosaic-download":
        return _BOTO_PART_BYTES
    if reading.loader == "mosaic-local":  # One read a sample, however large.
        return limit_bytes
    if reading.loader.startswith("huggingface"):
        return _COALESCED_BYTES
    if reading.fetching == "samples" and dataset.num_samples_per_file > 1:
        return min(limit_bytes, _whole_pages(dataset.sample_bytes))
    return limit_bytes


def _pooled(workload: Workload, reading: Reading) -> Reading:
    """The same requests and depth, with no order among them."""
    if workload.reader.read_threads == 0:
        alone = Reading(reading.request_bytes, 1, 0, reading.whole_files)
        at_once, ranges = reading.ranges_at_once, reading.requests_per_read
        return replace(alone, ranges_at_once=at_once, requests_per_read=ranges)
    interleaves = reading.fetching == "interleave"
    return replace(
        reading,
        loader="any",
        fetching="pool",
        reads_in_flight=reading.workers if interleaves else reading.reads_in_flight,
        window=reading.window or int(interleaves),
        stagger_s=0.0,
    )


def _read_ahead(workload: Workload, reading: Reading, batch_size: int) -> int:
    dataset, workers = workload.dataset, reading.workers
    batches = workers * reading.batches_per_worker + reading.prefetch_batches
    each = samples_per_read(workload, reading)
    if dataset.format == "tfrecord":  # A request's worth, since these files are streamed.
        each = min(each, max(1, int(reading.request_bytes // dataset.sample_bytes)))
    fetched = {
        "pool": reading.reads_in_flight * each if reading.window else 0,
        "interleave": reading.reads_in_flight
        * min(dataset.num_samples_per_file, max(each, RECORDS_AHEAD)),
        "stream": workers * 2 * reading.window * each,
        "chunks": workers * 2 * reading.window * each,
        "row-groups": workers * reading.window * each,
        "shards": workers * reading.window * each,
    }
    if reading.loader == "huggingface-parquet":
        return batches * batch_size + workers * dataset.num_samples_per_file
    return batches * batch_size + fetched.get(reading.fetching, 0)


def _largest_file_bytes(workload: Workload) -> int:
    dataset = workload.dataset
    sample_bytes = dataset.sample_bytes + 4 * dataset.record_length_bytes_stdev
    if not dataset.record_dims:
        sample_bytes *= dataset.item_bytes  # The configured length then counts elements.
    return _whole_pages(dataset.num_samples_per_file * (sample_bytes + 64) + _HEADER_BYTES)


def _whole_pages(size_bytes: float) -> int:
    return math.ceil(size_bytes / ALIGNMENT) * ALIGNMENT
