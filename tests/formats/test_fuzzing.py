"""Files whose checksums are right and whose claims are not: each is read, or refused by name."""

import gzip
import itertools
import json
import tarfile

import pytest
from hypothesis import example, given
from hypothesis import strategies as st

from raydlio.errors import DatasetError
from raydlio.formats.arrays.safetensors import MAX_HEADER_VALUES
from raydlio.formats.records.tfrecord import MAX_INDEX_BYTES, frame_header
from raydlio.storage.registry import open_storage
from raydlio.units import MIB
from tests.formats.conftest import Bench
from tests.support.fuzzing import EDGES, capped, mangled

SIZES = st.integers(0, 40) | EDGES
REQUESTS = st.sampled_from([7, 512, MIB])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return open_storage(str(tmp_path_factory.mktemp("fuzz")))


def survives(bench, content, request_bytes=MIB):
    """A sample takes at least a bit, so no count may be far above the file's size."""
    with open(bench.storage.uri(bench.key), "wb") as file:
        file.write(content)

    def attempt(call, *arguments):
        try:
            return call(*arguments)
        except DatasetError as error:
            assert bench.key in error.message and len(error.message) < 400

    with capped():
        total = attempt(bench.count) or 3
        assert total <= max(3, 8 * len(content))
        for first in {0, total // 2, total - 1}:
            for count in {1, total - first}:
                attempt(bench.read, first, count, total, request_bytes)


def bench_of(folder, name, is_generated=False, verify=False):
    bench = Bench(folder, name, 3, {"reader.verify": verify})
    bench.key = f"img_0_of_1.{name}" if is_generated else f"shard.{name}"
    return bench


def packed(contents):
    return contents | contents.map(lambda content: gzip.compress(content, mtime=0))


@st.composite
def tar_members(draw):
    member = tarfile.TarInfo(draw(st.text("a._/é", max_size=6)))
    member.type = draw(st.sampled_from([bytes([kind]) for kind in b"000xxLKgS15\0"]))
    pax = st.tuples(st.sampled_from([b"size", b"path"]), SIZES).map(lambda p: b"9 %s=%d\n" % p)
    data = draw(st.binary(max_size=20) | pax | st.just(b"9 size=" + b"9" * 5000))
    member.size = draw(st.just(len(data)) | st.just(len(data)) | SIZES | st.just(-1))
    return member.tobuf(tarfile.GNU_FORMAT) + data + bytes(-len(data) % 512)


TARS = st.lists(tar_members(), max_size=5).map(lambda members: b"".join(members) + bytes(1024))


@given(mangled(packed(TARS)), REQUESTS, st.booleans())
def test_any_tar(folder, content, request_bytes, is_generated):
    survives(bench_of(folder, "webdataset", is_generated), content, request_bytes)


@st.composite
def tfrecords(draw):
    """A file, and an index that may be wrong."""
    sizes = draw(st.lists(st.sampled_from([0, 5, 5, 5, 30]), max_size=20))
    claims = list(sizes)
    if sizes and draw(st.booleans()):
        claims[draw(st.integers(0, len(sizes) - 1))] = draw(SIZES)
    frames = [frame_header(n) + bytes(size + 4) for n, size in zip(claims, sizes, strict=True)]
    offsets = [0, *itertools.accumulate(map(len, frames))]
    offsets[2:2] = draw(st.lists(SIZES | SIZES.map(lambda size: -size), max_size=2))
    return draw(mangled(packed(st.just(b"".join(frames))))), draw(mangled(st.just(index(offsets))))


def index(offsets):
    """Lengths wrap around, as they do in 64 bits."""
    pairs = itertools.pairwise(offsets)
    return b"".join(b"%d %d\n" % (a, (b - a + 2**63) % 2**64 - 2**63) for a, b in pairs)


UNEVEN = frame_header(0) + bytes(4) + frame_header(5) + bytes(9)


@given(tfrecords(), REQUESTS, st.booleans(), st.booleans())
@example((UNEVEN, index([0, 16, 2**63 - 1, -2, 37])), MIB, True, False)
def test_any_tfrecord(folder, files, request_bytes, is_generated, verify):
    bench = bench_of(folder, "tfrecord", is_generated, verify)
    with open(folder.uri(f"{bench.key}.idx"), "wb") as file:
        file.write(files[1])
    survives(bench, files[0], request_bytes)


@pytest.mark.parametrize(
    "content", [index([0, 16, 2**63 - 1, -2, 37]), b"10 " * (MAX_INDEX_BYTES // 3 + 1)], ids=len
)
def test_an_index_past_the_file_or_the_limit_is_not_used(local, content):
    bench = local("tfrecord")
    bench.put(UNEVEN)
    bench.storage.write(f"{bench.key}.idx", [content])
    with capped():
        assert bench.count() == 2


VALUES = st.recursive(
    st.none() | st.floats() | st.text(max_size=3) | SIZES | st.just(10**4299),
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(st.text(max_size=1), inner),
    max_leaves=4,
)


def safetensors_of(entries, data_bytes):
    text = entries if isinstance(entries, bytes) else json.dumps(entries).encode()
    return len(text).to_bytes(8, "little") + text + bytes(data_bytes)


@st.composite
def safetensors(draw):
    entries, end = {}, 0
    for name in draw(st.lists(st.sampled_from(["a", "\ud800", "__metadata__"]), unique=True)):
        start, end = end, end + (size := draw(st.integers(0, 4)))
        entries[name] = {"dtype": "U8", "shape": [size], "data_offsets": [start, end]}
        if key := draw(st.sampled_from([None, "dtype", "shape", "shape", "data_offsets"])):
            entries[name][key] = draw(st.lists(SIZES, max_size=3) | VALUES)
    return safetensors_of(draw(st.just(entries) | st.just(entries) | VALUES), end)


def one_tensor(dtype, shape, stop, data_bytes):
    entry = {"dtype": dtype, "shape": shape, "data_offsets": [0, stop]}
    return safetensors_of({"a": entry}, data_bytes)


@given(mangled(safetensors()), REQUESTS)
@example(one_tensor("U8", [2**40, 0], 1, 1), MIB)
@example(one_tensor("U8", [1], 10**4300 - 1, 1), MIB)
@example(safetensors_of(b"[" * 100_000, 0), MIB)
def test_any_safetensors(folder, content, request_bytes):
    survives(bench_of(folder, "safetensors"), content, request_bytes)


@pytest.mark.parametrize(("dtype", "size"), [("BF16", 16), ("F8_E4M3", 8), ("F4", 4), ("BOOL", 8)])
def test_a_tensors_shape_must_fit_its_bytes(local, dtype, size):
    bench = local("safetensors", 3)
    bench.put(one_tensor(dtype, [4, 2], size, size))
    assert bench.count() == 4
    bench.put(one_tensor(dtype, [2**40, 2], size, size))
    with pytest.raises(DatasetError, match="too few bytes for the shape of the tensor 'a'"):
        bench.count()


def test_a_header_of_too_many_values_is_refused_before_it_is_parsed(local):
    bench = local("safetensors")
    content = bench.put(safetensors_of(b"[" + b"[]," * (MAX_HEADER_VALUES // 2) + b"0]", 0))
    with capped(4 * len(content)), pytest.raises(DatasetError, match="limit is 5,000,000"):
        bench.count()
