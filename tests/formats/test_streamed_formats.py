"""WebDataset, JSON lines and Arrow: their own libraries' files, estimated counts, and limits."""

import gzip
import io
import json
import os
import random
import tarfile

import pyarrow as pa
import pytest
import webdataset
import zstandard

from raydlio.errors import DatasetError
from raydlio.formats.records.tfrecord import frame_header
from raydlio.formats.tables import jsonl

ROWS = [{"text": f"é {number} " * (1 + number % 7), "id": number} for number in range(50)]
LINES = "".join(json.dumps(row, ensure_ascii=False) + "\n" for row in ROWS).encode()


@pytest.fixture(scope="module")
def datasets(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("HF_HUB_OFFLINE", "1")
        patch.setenv("HF_DATASETS_OFFLINE", "1")
        patch.setenv("HF_HOME", str(tmp_path_factory.mktemp("huggingface")))
        import datasets

        assert datasets.config.HF_HUB_OFFLINE
        yield datasets


def users(make, name, content, verify=True):
    bench = make(name, keys={"reader.verify": verify})
    bench.key = "part-0"
    bench.put(content)
    return bench


def assert_holds(make, name, content, samples):
    for verify in (False, True):
        bench = users(make, name, content, verify)
        assert bench.count() == samples
        bench.read(total=samples, request_bytes=1000)


def tar_of(names, size_bytes=10, **options):
    file = io.BytesIO()
    with tarfile.open(fileobj=file, mode="w", **options) as archive:
        for name in names:
            member = tarfile.TarInfo(name)
            member.type = tarfile.DIRTYPE if name.endswith("/") else tarfile.REGTYPE
            member.size = size_bytes * member.isreg()
            archive.addfile(member, io.BytesIO(os.urandom(member.size)))
    return file.getvalue()


def arrow_of(table, new=pa.ipc.new_stream, **options):
    sink = io.BytesIO()
    with new(sink, table.schema, options=pa.ipc.IpcWriteOptions(**options)) as writer:
        writer.write_table(table, max_chunksize=7)
    return sink.getvalue()


@pytest.mark.parametrize("name", ["a.tar", "a.tar.gz"])
def test_a_shard_that_webdataset_wrote_is_read(anywhere, tmp_path, name):
    with webdataset.TarWriter(str(tmp_path / name)) as shard:
        for row in ROWS:
            shard.write({"__key__": f"é/{row['id']}", "txt": row["text"], "meta.json": row})
    assert_holds(anywhere, "webdataset", (tmp_path / name).read_bytes(), 50)


@pytest.mark.parametrize("kind", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_samples_are_grouped_as_webdataset_groups_them(local, tmp_path, kind):
    deep = "v1.0/" + "d" * 120
    names = ["__meta__", "x/", "x/a.jpg", "x/a.seg.png", "x/README", "y/a.jpg", "x/a.txt"]
    names += [f"{deep}1/a.jpg", f"{deep}1/a.cls", f"{deep}2/a.jpg"]
    (path := tmp_path / "a.tar").write_bytes(tar_of(names, format=kind))
    theirs = list(webdataset.WebDataset(str(path), shardshuffle=False))
    assert len(theirs) == 5
    assert_holds(local, "webdataset", path.read_bytes(), 5)


@pytest.mark.parametrize("compression", ["none", "gzip"])
def test_webdataset_reads_our_shards(local, tmp_path, compression):
    bench = local("webdataset", 9, compression=compression)
    (path := tmp_path / f"a.{bench.workload.dataset.extension}").write_bytes(bench.encode())
    samples = list(webdataset.WebDataset(str(path), shardshuffle=False).decode())
    assert [(len(each["bin"]), each["cls"]) for each in samples] == [(1024, n) for n in range(9)]


@pytest.mark.parametrize("sample_bytes", [1024, 65_536, 250_000])
def test_a_shard_is_read_no_further_ahead_than_by_webdataset(local, tmp_path, sample_bytes):
    bench = local("webdataset", 60, record_length_bytes=sample_bytes)
    (path := tmp_path / "a.tar").write_bytes(bench.generate())
    with path.open("rb", buffering=4096) as file:
        members = webdataset.tariterators.tar_file_expander([{"url": "a", "stream": file}])
        theirs = [file.raw.tell() for _ in webdataset.tariterators.group_by_keys(members)]
    with bench.open(request_bytes=32_768) as source:
        ours = [bench.lane.bytes_read for _ in bench.format.walk(source, counting=False)]
    for our_bytes, their_bytes in zip(ours, theirs, strict=True):
        assert 0 <= their_bytes - our_bytes < tarfile.RECORDSIZE + 4096


def test_json_lines_that_datasets_wrote_are_read(anywhere, datasets, tmp_path):
    datasets.Dataset.from_list(ROWS).to_json(tmp_path / "a.jsonl")
    plain = (tmp_path / "a.jsonl").read_bytes()
    two_frames = zstandard.compress(plain[:99]) + zstandard.compress(plain[99:])
    for content in (plain, gzip.compress(plain), zstandard.compress(plain), two_frames):
        assert_holds(anywhere, "jsonl", content, 50)


@pytest.mark.parametrize(
    ("name", "compression"),
    [("jsonl", "none"), ("jsonl", "gzip"), ("jsonl", "zstd"), ("arrow", "none"), ("arrow", "zstd")],
)
def test_datasets_streams_our_files(local, datasets, tmp_path, name, compression):
    bench = local(name, 9, compression=compression)
    (path := tmp_path / f"a.{bench.workload.dataset.extension}").write_bytes(bench.encode())
    builder = name.removesuffix("l")
    rows = datasets.load_dataset(builder, data_files=str(path), split="train", streaming=True)
    assert [len(value) for row in rows for value in row.values()] == [1024] * 9


def test_the_shards_of_save_to_disk_are_read(anywhere, datasets, tmp_path):
    datasets.Dataset.from_list(ROWS * 50).save_to_disk(tmp_path / "saved", num_shards=2)
    shards = list((tmp_path / "saved").glob("*.arrow"))
    assert len(shards) == 2
    for path in shards:
        assert_holds(anywhere, "arrow", path.read_bytes(), 1250)


@pytest.mark.parametrize("new", [pa.ipc.new_stream, pa.ipc.new_file])
@pytest.mark.parametrize("options", [{}, {"compression": "lz4"}, {"use_legacy_format": True}])
def test_every_flavour_of_arrow_is_read(local, new, options):
    table = pa.Table.from_pylist(ROWS)
    table = table.append_column("label", table["text"].dictionary_encode())
    content = arrow_of(table, new, **options)
    assert_holds(local, "arrow", content, 50)
    with pytest.raises(DatasetError):
        users(local, "arrow", content[:-20]).read(total=50)


@pytest.mark.parametrize(
    "content",
    [
        b"\xef\xbb\xbf" + LINES,
        LINES.replace(b"\n", b"\r\n"),
        b"\n \n" + LINES.replace(b"\n", b"\n\r\n\t\n") + b"  ",
        LINES.rstrip(),
    ],
    ids=["bom", "crlf", "blank lines", "no last line end"],
)
def test_json_lines_as_people_save_them_count_the_same(local, content):
    assert_holds(local, "jsonl", content, 50)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (LINES.decode().encode("utf-16"), "UTF-16"),
        (LINES.decode().encode("latin-1"), "not UTF-8"),
        (LINES.replace(b"\n", b"\r"), "CR alone"),
        (json.dumps(ROWS, indent=1).encode(), "a JSON array that spans lines"),
        (b"# Exported today\n" + LINES, "a comment"),
        (json.dumps(ROWS).encode(), "one JSON array"),
        (LINES[:-9], "record 50 is not a whole JSON value"),
        (b"[" * 100_000 + b"\n", "record 1 is not a whole JSON value"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_other_text_is_refused_with_its_cause(local, content, cause):
    with pytest.raises(DatasetError, match=cause):
        users(local, "jsonl", content, verify=False).count()


def test_verify_parses_every_line(local):
    content = LINES.replace(b'"id": 20}', b'"id": 20')
    users(local, "jsonl", content, verify=False).read(total=50)
    with pytest.raises(DatasetError, match="record 21 is not"):
        users(local, "jsonl", content).read(total=50)


@pytest.fixture(scope="module")
def large_files():
    """Each has 3,000 samples of uneven sizes."""
    rng = random.Random(0)
    rows = [{"text": rng.randbytes(rng.randrange(4000)).hex()} for _ in range(3000)]
    lines = "".join(json.dumps(row) + "\n" for row in rows).encode()
    return {
        "jsonl": lines,
        "jsonl-gzip": gzip.compress(lines, 1),
        "jsonl-zstd": zstandard.compress(lines),
        "tfrecord": b"".join(
            frame_header(len(row["text"])) + row["text"].encode() + bytes(4) for row in rows
        ),
        "arrow": arrow_of(pa.Table.from_pylist(rows)),
        "webdataset": tar_of([f"{number}.jpg" for number in range(3000)], 3000),
    }


STREAMS = pytest.mark.parametrize(
    "case", ["jsonl", "jsonl-gzip", "jsonl-zstd", "arrow", "webdataset", "tfrecord"]
)


@STREAMS
def test_a_count_is_estimated_from_the_start_of_a_large_file(local, large_files, case):
    bench = users(local, case.partition("-")[0], large_files[case], verify=False)
    with bench.open() as source:
        samples, exact, _ = bench.format.estimate_samples(source)
    assert (samples, exact) == (pytest.approx(3000, rel=0.1), case == "arrow")  # Few headers.
    assert bench.lane.bytes_read <= 4 << 20


def test_a_small_files_count_is_exact(local):
    bench = users(local, "jsonl", LINES)
    with bench.open() as source:
        assert bench.format.estimate_samples(source) == (50, True, 0)


@STREAMS
@pytest.mark.parametrize("total", [2500, 3600])
def test_ranks_get_their_samples_and_read_it_all_when_the_estimate_is_wrong(
    local, large_files, case, total
):
    content = large_files[case]
    bench = users(local, case.partition("-")[0], content, verify=False)
    for ranks in (1, 2):
        bytes_read = 0
        for first in range(0, total, total // ranks):
            assert len(bench.read(first, total // ranks, total, request_bytes=1 << 16)) > 2
            bytes_read += bench.lane.bytes_read
        assert len(content) - 8 <= bytes_read < 1.15 * len(content)


def test_input_past_a_limit_is_refused_without_reading_on(local, monkeypatch):
    monkeypatch.setattr(jsonl, "MAX_LINE_BYTES", 1 << 20)
    header = tarfile.TarInfo("pax")
    header.type, header.size = tarfile.XHDTYPE, 1 << 30
    starts = {"jsonl": b'"', "webdataset": header.tobuf(), "arrow": b"\xff" * 7 + b"\x7f"}
    for name, start in (starts | {"safetensors": b"\xff" * 8}).items():
        bench = users(local, name, start + b"x" * (8 << 20))
        with pytest.raises(DatasetError, match="limit"):
            bench.read()
        assert bench.lane.bytes_read <= 2 << 20


@pytest.mark.parametrize("name", ["webdataset", "jsonl", "arrow", "safetensors"])
def test_a_mangled_file_is_read_or_refused_by_name(local, name):
    rng, refusals = random.Random(7), 0
    content = local(name, 3, record_length_bytes=16).encode()
    benches = [users(local, name, content, verify) for verify in (False, True)]
    for _ in range(400):
        mangled = bytearray(content)
        for _ in range(rng.randint(1, 3)):
            at, length = rng.randrange(len(mangled)), rng.choice((1, 1, 4, 8))
            new = rng.choice((rng.randbytes(length), b"\xff" * length, bytes(length), b""))
            mangled[at : at + length] = new
        bench = rng.choice(benches)
        bench.put(mangled)
        try:
            bench.read(total=bench.count() or 1)
        except DatasetError as error:
            assert bench.key in error.message
            refusals += 1
    assert refusals > 50
