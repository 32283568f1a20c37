"""Shards that Mosaic's `streaming` and `litdata` wrote, against those libraries' own counts."""

import json
import shutil

import pytest
from hypothesis import given
from hypothesis import strategies as st

from raydlio.errors import ConfigError, DatasetError
from raydlio.storage.registry import open_storage
from tests.formats.conftest import Bench
from tests.formats.test_fuzzing import REQUESTS, bench_of, survives
from tests.support.dataset_libraries import run_with_libraries
from tests.support.fuzzing import mangled

MOSAIC = [f"mds-{method}" for method in ("none", "br", "bz2", "gz", "snappy", "zstd")]
LITDATA = [f"litdata-{kind}" for kind in ("items", "rows", "batch", "sample", "chunk", "tokens")]
PACKED = [*MOSAIC[1:], "litdata-chunk"]

WRITE = """
import json, os, random, sys
import litdata, numpy as np, streaming
from litdata.streaming.cache import Cache
from litdata.streaming.item_loader import TokensLoader

os.chdir(sys.argv[1])
rng, found = random.Random(0), {}
blobs = [rng.randbytes(rng.randrange(1, 9000)) for _ in range(50)]
for name in sys.argv[2:]:
    library, kind = name.split("-")
    if library == "mds":
        method, columns = None if kind == "none" else kind, {"x": "bytes", "y": "int"}
        with streaming.MDSWriter(
            out=name, columns=columns, compression=method, size_limit=90_000
        ) as writer:
            for blob in blobs:
                writer.write({"x": blob, "y": 1})
        dataset = streaming.LocalDataset(name)
        files = {(s.zip_data or s.raw_data).basename: s.samples for s in dataset.shards}
    else:
        options = {"chunk_size": 20}
        if kind in ("batch", "sample", "chunk"):
            options |= {"compression": "zstd", "compression_level": kind}
        if kind == "tokens":
            options = {"chunk_size": 90_000, "item_loader": TokensLoader()}
        cache = Cache(name, **options)
        for index, blob in enumerate(blobs):
            special = {"rows": {"x": blob}, "tokens": np.frombuffer(blob, np.uint8)}
            cache[index] = special.get(kind, (blob, index))
        cache.done()
        cache.merge()
        is_tokens = kind == "tokens"
        loader = TokensLoader(512) if is_tokens else None
        dataset = litdata.StreamingDataset(name, item_loader=loader)
        files = {
            chunk["filename"]: chunk["dim"] // 512 if is_tokens else chunk["chunk_size"]
            for chunk in json.load(open(f"{name}/index.json"))["chunks"]
        }
    assert sum(files.values()) == len(dataset)
    found[name] = files

shard = streaming.LocalDataset("mds-none").shards[1]
found["samples"] = [shard.get_sample_data(index).hex() for index in range(len(shard))]

# A generated shard describes itself after its table, as theirs do.
content = open("train/img_0_of_1.mds", "rb").read()
entry, _ = json.JSONDecoder().raw_decode(content[4 * 7 :].decode("latin-1"))
raw = {"basename": "img_0_of_1.mds", "bytes": len(content), "hashes": {}}
entry |= {"samples": 5, "raw_data": raw, "zip_data": None}
with open("train/index.json", "w") as index:
    json.dump({"version": 2, "shards": [entry]}, index)
ours = streaming.LocalDataset("train")
found["generated"] = [ours[index]["data"].tobytes().hex() for index in range(len(ours))]
print(json.dumps(found))
"""


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("shards")


@pytest.fixture(scope="module")
def theirs(folder):
    Bench(open_storage(str(folder)), "mds", 5).generate()
    return json.loads(run_with_libraries(WRITE, folder, *MOSAIC, *LITDATA).splitlines()[-1])


def benches(folder, theirs, name, verify=False):
    assert len(theirs[name]) > 1
    for file, samples in theirs[name].items():
        storage = open_storage(str(folder))
        bench = Bench(storage, name.split("-")[0], samples, {"reader.verify": verify})
        bench.key = f"{name}/{file}"
        yield bench, (folder / bench.key).stat().st_size


@pytest.mark.parametrize("name", MOSAIC + LITDATA)
@pytest.mark.parametrize("verify", [False, True])
def test_a_shard_is_read_once_whole_or_in_halves(folder, theirs, name, verify):
    for bench, size in benches(folder, theirs, name, verify):
        bench.read()
        assert size <= bench.lane.bytes_read <= size * (1 + verify)
        if not verify:
            assert bench.lane.requests == 1
            half = bench.samples // 2
            bench.read(0, half)
            first_bytes = bench.lane.bytes_read
            bench.read(half, bench.samples - half)
            assert size <= first_bytes + bench.lane.bytes_read <= size + 3 * 4096


@pytest.mark.parametrize("name", sorted({*MOSAIC, *LITDATA} - {"litdata-tokens"}))
def test_a_shard_is_counted_as_its_library_counts_it(folder, theirs, name):
    for bench, _ in benches(folder, theirs, name):
        if name in ("mds-br", "mds-snappy"):
            with pytest.raises(DatasetError, match=r"without the dataset's index\.json"):
                bench.count()
        else:
            assert bench.count() == bench.samples


@pytest.mark.parametrize("name", sorted({*MOSAIC, *LITDATA} - {"mds-br", "mds-snappy"}))
def test_a_shard_that_was_cut_short_is_named(folder, theirs, tmp_path, name):
    shutil.copytree(folder / name, tmp_path / name)
    bench, size = next(benches(tmp_path, theirs, name, verify=name in PACKED))
    content = (tmp_path / bench.key).read_bytes()
    for cut in (0, 3, 14, 30, size // 2, size - 1):
        bench.put(content[:cut])
        with pytest.raises(DatasetError, match=bench.key):
            bench.read()


def test_a_compressed_shard_must_begin_as_one(local):
    bench = local("mds", 3)
    bench.key = "shard.00000.mds.zstd"
    bench.put(b"<html>Not found</html>")
    with pytest.raises(DatasetError, match="does not begin as a compressed shard"):
        bench.read()


def test_a_sample_of_mds_is_found_from_eight_bytes(folder, theirs, fetches):
    _, (bench, _), *_ = benches(folder, theirs, "mds-none")
    content = (folder / bench.key).read_bytes()
    with bench.open() as source:
        spans = [bench.format.sample_spans(source, i, bench.samples) for i in range(bench.samples)]
        assert [content[start:stop].hex() for [(start, stop)] in spans] == theirs["samples"]
        assert fetches == [(4 + 4 * index, 8) for index in range(bench.samples)]
        with pytest.raises(DatasetError, match=f"holds {bench.samples} samples, but should"):
            bench.format.sample_spans(source, bench.samples, bench.samples + 1)


def test_mosaic_reads_a_generated_shard(folder, theirs):
    assert len(theirs["generated"]) == 5
    content = (folder / "train/img_0_of_1.mds").read_bytes()
    assert "".join(theirs["generated"]) == content[-5 * 1024 :].hex()


def test_a_shard_too_large_for_its_offsets_is_refused(local):
    with pytest.raises(ConfigError, match="under 4 GiB"):
        local("mds", 4096, record_length_bytes=1 << 20).encode()


@given(st.data(), REQUESTS)
def test_any_damaged_shard(folder, theirs, data, request_bytes):
    name = data.draw(st.sampled_from(["mds-none", "litdata-rows", "litdata-batch"]))
    content = (folder / name / min(theirs[name])).read_bytes()
    content = data.draw(mangled(st.just(content[:200]))) + content[200:]
    bench = bench_of(open_storage(str(folder)), name.split("-")[0])
    survives(bench, content, max(request_bytes, 512))
