"""Folders that the real libraries wrote, against those libraries' own counts."""

import json
import shutil
from pathlib import Path

import pytest

from raydlio import DatasetError
from raydlio.storage.registry import open_storage
from tests.support.dataset_libraries import run_with_libraries
from tests.support.own_data import inspected, put, steps, trained
from tests.support.s3 import s3_server  # noqa: F401

WRITE = """
import json, os, sys, wave
from pathlib import Path
import numpy as np, pyarrow as pa

counts, rng = {}, np.random.default_rng(0)

def huggingface():
    import datasets
    from PIL import Image

    for split, files in (("train", 14), ("test", 3)):
        Path(f"audio/{split}").mkdir(parents=True)
        for index in range(files):
            with wave.open(f"audio/{split}/{index}.wav", "wb") as clip:
                clip.setparams((1, 2, 8000, 0, "NONE", ""))
                clip.writeframes(rng.bytes(16_000))
        rows = "".join(f"{index}.wav,hello\\n" for index in range(files))
        Path(f"audio/{split}/metadata.csv").write_text("file_name,text\\n" + rows)
    clips = datasets.load_dataset("audiofolder", data_dir="audio", streaming=True)["train"]
    counts["audio"] = sum(1 for _ in clips.with_format("arrow"))

    for index in range(21):
        Path(folder := f"images/{'cat dog'.split()[index % 2]}").mkdir(parents=True, exist_ok=True)
        picture = Image.fromarray(rng.integers(0, 255, (40, 40, 3), np.uint8))
        picture.save(f"{folder}/{index}.{'jpg png webp'.split()[index % 3]}")
    images = datasets.load_dataset("imagefolder", data_dir="images")["train"]
    counts["images"] = len(images)

    images.save_to_disk("saved", num_shards=3)
    images.select(range(12)).save_to_disk("saved", num_shards=2)  # The three stay.
    datasets.load_from_disk("saved").map(lambda row: {"label": 0})  # It leaves a cache.
    counts["saved"] = len(datasets.load_from_disk("saved"))

    text = datasets.Dataset.from_dict({"text": ['two\\nlines, "quoted"'] * 50})
    text.to_json("json/train.json"), text.to_csv("csv/train.csv")
    for name in ("json", "csv"):
        counts[name] = len(datasets.load_dataset(name, data_dir=name)["train"])

def mosaic():
    from streaming import JSONWriter, MDSWriter, StreamingDataset
    from streaming.base.util import merge_index

    def write(out, rows, **options):
        with MDSWriter(out=out, columns={"x": "bytes"}, size_limit=8192, **options) as writer:
            for _ in range(rows):
                writer.write({"x": rng.bytes(int(rng.integers(100, 900)))})

    write("mds", 600), write("packed", 70, compression="zstd")
    write("merged/a", 30), write("merged/b", 45), merge_index(os.path.abspath("merged"))
    with JSONWriter(out="mosaic-json", columns={"x": "str"}, size_limit=4096) as writer:
        for _ in range(40):
            writer.write({"x": "word " * 50})
    for name in ("mds", "merged", "mosaic-json", "packed"):
        counts[name] = len(dataset := StreamingDataset(local=name, batch_size=1))
    dataset[0]  # It unpacks a shard beside the others.

def litdata():
    from litdata import StreamingDataset, TokensLoader
    from litdata.streaming import Cache

    for name, compression in (("lit", None), ("lit-packed", "zstd")):
        os.mkdir(name)
        cache = Cache(os.path.abspath(name), chunk_size=30, compression=compression)
        for index in range(100):
            cache[index] = {"x": rng.bytes(40_000)}
        cache.done(), cache.merge()
        counts[name] = len(StreamingDataset(os.path.abspath(name)))

    os.mkdir(path := os.path.abspath("lit-tokens"))
    cache = Cache(path, chunk_size=20_000, item_loader=TokensLoader())
    for index in range(100):
        cache[index] = np.zeros(rng.integers(100, 2000), np.int32)
    cache.done(), cache.merge()
    counts["lit-tokens"] = len(StreamingDataset(path, item_loader=TokensLoader(2048)))

def delta():
    from deltalake import DeltaTable, write_deltalake

    rows = pa.table({"x": range(50), "day": ["a b", "c%d"] * 25})
    for mode in ("append", "overwrite"):
        write_deltalake("delta", rows, mode=mode)
    for mode in ("append", "overwrite", "append"):
        write_deltalake("history", rows, mode=mode, partition_by=["day"])
    DeltaTable("history").create_checkpoint()
    for commit in Path("history/_delta_log").glob("*[01].json"):
        commit.unlink()  # As when the log is cleaned.
    DeltaTable("history").delete("x < 7")
    for name in ("delta", "history"):
        counts[name] = DeltaTable(name).to_pyarrow_table().num_rows
    partition = DeltaTable("history").to_pyarrow_table(partitions=[("day", "=", "a b")])
    counts["history/day=a%20b"] = counts["history/*=a*/*.parquet"] = partition.num_rows

if __name__ == "__main__":
    os.chdir(sys.argv[1])
    huggingface(), mosaic(), litdata(), delta()
    Path("counts.json").write_text(json.dumps(counts))
"""
FORMATS = {
    "audio": "files",
    "images": "files",
    "saved": "arrow",
    "json": "jsonl",
    "csv": "csv",
    "mds": "mds",
    "packed": "mds",
    "merged": "mds",
    "mosaic-json": "jsonl",
    "lit": "litdata",
    "lit-packed": "litdata",
    "lit-tokens": "litdata",
    "delta": "parquet",
    "history": "parquet",
    "history/day=a%20b": "parquet",
    "history/*=a*/*.parquet": "parquet",
}


@pytest.fixture(scope="module")
def written(tmp_path_factory):
    run_with_libraries(WRITE, folder := tmp_path_factory.mktemp("libraries"))
    return folder, json.loads((folder / "counts.json").read_text())


@pytest.fixture
def copy(written, tmp_path):
    return lambda name: shutil.copytree(written[0] / name, tmp_path / name)


@pytest.mark.parametrize("name", FORMATS)
def test_the_count_is_the_librarys(written, name):
    folder, counts = written
    found = inspected(folder / name)
    assert (found.format, found.samples, found.exact) == (FORMATS[name], counts[name], True)
    assert steps(found) == counts[name]


@pytest.mark.parametrize("name", ["mds", "lit", "delta"])
def test_side_files_do_not_change_an_indexed_dataset(written, copy, name):
    put(folder := copy(name), "cover.jpg train.csv train/labels.npy notes.bin", b"x" * 10)
    assert steps(inspected(folder)) == written[1][name]


@pytest.mark.parametrize(
    ("name", "loader"),
    [
        ("mds", "mosaic-local"),
        ("packed", "mosaic-download"),
        ("lit-packed", "litdata-local"),
        ("csv", "huggingface-streaming"),
    ],
)
def test_it_is_read_as_its_library_reads_it(written, name, loader):
    assert trained(inspected(written[0] / name)).plan.reading.loader == loader


def test_superseded_files_are_named(written):
    skipped = {each.reason: each.files for each in inspected(written[0] / "delta").skipped}
    assert skipped["not in the index"] == 1


def test_a_file_that_an_index_names_must_be_there(copy):
    ((folder := copy("mds")) / "shard.00003.mds").unlink()
    with pytest.raises(
        DatasetError, match=r"index\.json names shard\.00003\.mds, which is missing"
    ):
        inspected(folder)


@pytest.mark.parametrize(
    ("name", "index"), [("mds", "index.json"), ("delta", "_delta_log/00000000000000000001.json")]
)
def test_an_index_that_was_cut_short_is_refused(copy, name, index):
    path = copy(name) / index
    path.write_bytes(path.read_bytes()[:-20])
    with pytest.raises(DatasetError, match="this index cannot be read"):
        inspected(path.parents[index.count("/")])


def test_a_delta_log_with_a_gap_is_refused(copy):
    ((folder := copy("delta")) / "_delta_log/00000000000000000000.json").unlink()
    with pytest.raises(DatasetError, match=r"lacks the commit 0+\.json"):
        inspected(folder)


@pytest.mark.parametrize("name", ["merged", "history", "history/day=a%20b"])
def test_an_index_is_read_from_a_bucket(written, s3_server, monkeypatch, name):  # noqa: F811
    for variable, value in s3_server.env.items():
        monkeypatch.setenv(variable, value)
    folder, counts = written
    storage = open_storage(root := f"s3://{s3_server.new_bucket()}")
    for path in filter(Path.is_file, (folder / name.partition("/")[0]).rglob("*")):
        storage.write(str(path.relative_to(folder)), [path.read_bytes()])
    assert steps(inspected(f"{root}/{name}")) == counts[name]
