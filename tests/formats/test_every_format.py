"""What holds for every format, with every compression, on every storage."""

import lzma
import random
import tracemalloc

import pytest

from raydlio.config.workload import Workload
from raydlio.errors import DatasetError, StorageError
from raydlio.formats.noise import Noise
from raydlio.formats.registry import BUILT_IN, format_class, open_format
from raydlio.storage.base import Lane
from raydlio.storage.posix import PosixSource
from raydlio.storage.registry import open_storage

SAMPLES = 12
GROUPS = {"parquet": {"row_group_size": 4}}
CASES = {
    f"{name}-{compression}": (name, {"compression": compression} | GROUPS)
    for name in BUILT_IN
    if name != "synthetic"
    for compression in ("none", *format_class(name).compressions)
} | {
    "hdf5-chunked": ("hdf5", {"hdf5": {"chunk_dims": [2, 16, 32]}}),
    "hdf5-parts": ("hdf5", {"hdf5": {"num_dset_per_record": 3}}),
}
PLAIN = [case for case, (_, keys) in CASES.items() if keys.get("compression", "none") == "none"]
MANY = [case for case, (name, _) in CASES.items() if not format_class(name).one_sample]
CHECKSUMS = ["hdf5-gzip", *(c for c in CASES if c.startswith(("npz", "tfr", "png", "parquet")))]
CHECKSUMS += [case for case in CASES if case.startswith("csv") and case != "csv-none"]

STREAMS = [case for case, (name, _) in CASES.items() if name in ("webdataset", "jsonl", "arrow")]
CHECKSUMS += ["jsonl-gzip", "jsonl-zstd", "webdataset-gzip"]
# What these may lack and still be whole: the last line end, and the end-of-stream marker.
OPTIONAL_END_BYTES = {"jsonl-none": 1, "arrow-none": 8, "arrow-lz4": 8, "arrow-zstd": 8}

every_case = pytest.mark.parametrize("case", CASES)


def sees_the_end(bench, case):
    """Whether a reader of a part of a file can tell that it is short."""
    return case not in STREAMS or bench.format.file_bytes(bench.shape)


def make(bench, case, samples=SAMPLES, keys=None, **more):
    name, dataset = CASES[case]
    return bench(name, samples if case in MANY else 1, keys, **dataset | more)


@every_case
def test_a_generated_file_is_counted_and_read_in_requests_of_any_size(anywhere, case):
    for verify in (False, True):
        bench = make(anywhere, case, keys={"reader.verify": verify})
        content = bench.generate()
        assert bench.format.file_bytes(bench.shape) in (None, len(content))
        assert bench.count() == bench.samples
        for request_bytes in (1 << 20, 4096, 1000):
            bench.forget()
            bench.read(request_bytes=request_bytes)
            assert bench.lane.bytes_read >= min(len(content), bench.samples * 1024)


@every_case
@pytest.mark.parametrize("request_bytes", [1, 7])
def test_a_header_may_be_split_between_requests(local, case, request_bytes):
    for verify in (False, True):
        bench = make(local, case, 3, {"reader.verify": verify}, record_length_bytes=64)
        bench.generate()
        bench.read(request_bytes=request_bytes)
        assert bench.lane.bytes_read >= 64 * bench.samples


@every_case
def test_a_file_of_one_sample_is_read_once(anywhere, case):
    bench = make(anywhere, case, 1)
    size = len(bench.generate())
    assert bench.read() == [1]
    if not case.startswith("parquet"):  # Its footer is a request of its own.
        assert (bench.lane.requests, bench.lane.bytes_read) == (1, size)


@pytest.mark.parametrize("case", MANY)
def test_any_range_of_samples_is_read(anywhere, case):
    bench = make(anywhere, case)
    bench.generate()
    for first, count in [(0, 1), (0, 5), (5, 2), (3, 9), (11, 1)]:
        bench.read(first, count, request_bytes=4096)
        assert bench.lane.bytes_read >= count * (750 if case.startswith("jsonl") else 1000)


@pytest.mark.parametrize("name", ["tfrecord", "hdf5", "parquet", "indexed_binary"])
def test_only_the_range_is_read_where_samples_have_addresses(anywhere, name):
    bench = anywhere(name, 40, record_length_bytes=16384, **GROUPS)
    bench.generate()
    yields = bench.read(10, 8, request_bytes=32768)
    assert 8 * 16384 <= bench.lane.bytes_read < 10 * 16384
    assert len(yields) > 1


@every_case
def test_truncation_is_always_an_error(anywhere, case):
    bench = make(anywhere, case)
    content = bench.generate()
    size = len(content)
    cuts = {0, 1, 11, size // 2, size - 1}
    if "://" not in bench.storage.root:
        cuts |= {*range(14), *range(size - 30, size), *random.Random(0).sample(range(size), 25)}
    cuts -= {size - OPTIONAL_END_BYTES.get(case, 0)}
    for cut in sorted(cuts):
        bench.put(content[:cut])
        for first, count in {(0, bench.samples), (0, 1), (bench.samples - 1, 1)}:
            if count < bench.samples and not sees_the_end(bench, case):
                continue
            with pytest.raises(DatasetError, match=bench.key):
                bench.read(first, count, request_bytes=4096)


@every_case
def test_the_last_sample_waits_for_the_checks(local, case):
    bench = make(local, case, keys={"reader.verify": True})
    bench.put(bench.generate()[:-2])
    done = 0
    with bench.open(1000) as source, pytest.raises(DatasetError):
        for more in bench.format.read(source, 0, bench.samples, bench.samples):
            done += more
    assert done < bench.samples


@pytest.mark.parametrize("case", MANY)
def test_a_file_with_too_few_samples_is_an_error(anywhere, case):
    make(anywhere, case, 11).generate()
    for expected, count in [(12, 12), (12, 2), (32, 32)]:  # 32 is also a side of a sample.
        bench, problem = (
            make(anywhere, case, expected),
            f"holds 11 samples, but should hold {expected}",
        )
        if count < expected and case in STREAMS:
            problem = "should have .* bytes"
        if count == expected or sees_the_end(bench, case):
            with pytest.raises(DatasetError, match=problem):
                bench.read(0, count)


@pytest.mark.parametrize("case", CHECKSUMS)
def test_verify_catches_a_flipped_byte(anywhere, case):
    bench = make(anywhere, case, keys={"reader.verify": True})
    content = bytearray(bench.generate())
    content[len(content) // 2] ^= 0x10
    bench.put(content)
    with pytest.raises(DatasetError):
        bench.read()


@every_case
def test_damage_never_surfaces_as_a_library_error(local, case):
    rng = random.Random(1)
    errors = 0
    for verify in (False, True):
        bench = make(local, case, 4, {"reader.verify": verify}, record_length_bytes=64)
        content = bench.generate()
        for trial in range(30):
            broken = bytearray(content if trial else rng.randbytes(20))
            at = rng.randrange(-min(300, len(broken)), min(300, len(broken)))
            broken[at] ^= rng.randrange(1, 256)
            bench.put(broken)
            for call in (bench.count, bench.read, lambda bench=bench: bench.read(0, 1)):
                try:
                    call()
                except DatasetError:
                    errors += 1
    assert errors


@every_case
def test_a_failure_of_the_storage_is_not_blamed_on_the_file(local, case, monkeypatch):
    bench = make(local, case, keys={"reader.verify": True})
    bench.generate()
    bench.read(request_bytes=512)
    fetch, requests = PosixSource._fetch, bench.lane.requests
    for good in {0, 1, 2, requests // 2, requests - 1} - {requests}:

        def failing(source, offset, length, good=good):
            if source.lane.requests == good and source.key == bench.key:
                raise StorageError("the disk is gone")
            return fetch(source, offset, length)

        monkeypatch.setattr(PosixSource, "_fetch", failing)
        bench.forget()
        with pytest.raises(StorageError, match="the disk is gone"):
            bench.read(request_bytes=512)


@pytest.mark.parametrize("case", PLAIN)
def test_content_neither_compresses_nor_repeats(local, case):
    bench = make(local, case, 4, record_length_bytes=1 << 16)
    assert bench.encode(0) == bench.encode(0)
    both = bench.encode(0) + bench.encode(1)
    payload_bytes = 2 * bench.samples * (1 << 16) if case == "csv-none" else len(both)
    payload_bytes *= 0.75 if case == "jsonl-none" else 1  # Base64.
    assert len(lzma.compress(both, preset=1)) > 0.96 * payload_bytes


@pytest.mark.parametrize(
    "case", [case for case in PLAIN if not case.startswith(("parquet", "arrow"))]
)
def test_a_large_file_is_generated_in_bounded_memory(local, case):
    bench = make(local, case, 2, record_length_bytes=20_000_000)
    tracemalloc.start()
    try:
        size = sum(map(len, bench.format.encode(bench.shape, Noise(0))))
        peak_bytes = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert size > 19_900_000
    assert bench.format.file_bytes(bench.shape) in (None, size)
    assert peak_bytes < (30 if case == "hdf5-chunked" else 8) << 20


def test_synthetic_writes_its_position_and_never_touches_the_source(local):
    bench = local("synthetic", 5)
    assert bench.encode(seed=42) == b"42"
    assert list(bench.format.read(None, 1, 3, 5)) == [3]
    assert bench.format.count_samples(None) == 5


@pytest.mark.parametrize("verify", [False, True])
def test_every_dataset_that_dlio_wrote_is_read(fixtures, verify):
    folders = sorted((fixtures / "dlio-2.0.0").iterdir())
    assert len(folders) >= 4
    for folder in folders:
        workload = Workload.from_file(folder / "workload.yaml").override({"reader.verify": verify})
        dataset, reader = workload.dataset, open_format(workload)
        storage, total = open_storage(str(folder / "data")), dataset.num_samples_per_file
        keys = [*storage.list("train"), *storage.list("valid")]
        assert len(keys) == dataset.num_files_train + dataset.num_files_eval
        for key in keys:
            with storage.open(key, Lane(1024)) as source:
                assert reader.count_samples(source) == total
                assert sum(reader.read(source, 0, total, total)) == total
                assert sum(reader.read(source, total - 1, 1, total)) == 1
