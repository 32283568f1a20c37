"""The bytes decide which of a folder's files are the dataset."""

import bz2
import io
import json
import lzma
import os
import re
import shlex
import struct

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image

from raydlio import DatasetError, Workload
from raydlio.config.locations import data_location
from raydlio.formats.registry import BUILT_IN, format_class
from raydlio.kinds.training.driver import Training
from tests.support.own_data import codes, inspected, put, steps, trained
from tests.support.ranks import ThreadGroup, run_on, train_on_threads
from tests.support.workloads import tiny, write_dataset

POINTER = b"version https://git-lfs.github.com/spec/v1\noid sha256:" + b"a" * 64 + b"\nsize 99999\n"
LINES = b'{"text": "some words"}\n' * 10


def series(pattern, count):
    return [pattern.format(index) for index in range(count)]


def picture(kind, side=64):
    file = io.BytesIO()
    pixels = np.random.default_rng(0).integers(0, 255, (side, side, 3), np.uint8)
    Image.fromarray(pixels).save(file, kind)
    return file.getvalue()


def table(rows):
    file = io.BytesIO()
    pq.write_table(pa.table({"x": np.random.default_rng(0).random(rows)}), file)
    return file.getvalue()


def megatron(folder, name, lengths, dtype="int32"):
    lengths, item = np.array(lengths, "<i4"), np.dtype(dtype).itemsize
    starts = (np.cumsum(lengths, dtype="<i8") - lengths) * item
    code = {"int32": 4, "uint16": 8}[dtype]
    head = b"MMIDIDX\0\0" + struct.pack("<QBQQ", 1, code, len(lengths), len(lengths) + 1)
    documents = np.arange(len(lengths) + 1, dtype="<i8")
    put(folder, f"{name}.idx", head + lengths.tobytes() + starts.tobytes() + documents.tobytes())
    put(folder, f"{name}.bin", bytes(int(lengths.sum()) * item))


def test_clips_are_the_dataset_and_their_list_is_recorded_as_left_out(tmp_path):
    put(tmp_path, series("clips/{}.wav", 120), bytes(10_000))
    put(tmp_path, "train.csv", listing := b"path,label\n" + b"clips/1.wav,3\n" * 120)
    found = inspected(tmp_path)
    assert (found.format, found.files, found.samples, codes(found)) == ("files", 120, 120, [])
    result = trained(found)
    assert (result.train.steps_by_rank, result.train.bytes_read) == ((120,), 1_200_000)
    assert result.plan.reading.loader == "pytorch-map"
    ((left_out),) = result.left_out
    assert (left_out.examples, left_out.bytes) == (("train.csv",), len(listing))


def test_videos_beside_a_picture(tmp_path):
    put(tmp_path, "a.mp4 b.MKV c.mp4", bytes(200_000))
    put(tmp_path, "train/cover.jpg", picture("jpeg"))
    assert steps(inspected(tmp_path)) == 3


@pytest.mark.parametrize("side", [8, 64])
def test_mixed_pictures_are_all_samples(tmp_path, side):
    put(tmp_path, series("cat/{:02x}f.webp", 18), picture("webp"))
    put(tmp_path, "cat/me.jpg cat/you.JPG", picture("jpeg", side))
    found = inspected(tmp_path)
    assert (found.format, found.samples, found.exact, steps(found)) == ("files", 20, True, 20)


@pytest.mark.parametrize("masks", ["masks/{}.png", "images/{}_mask.png"])
@pytest.mark.parametrize("kind", ["jpeg", "png"])
def test_masks_are_not_samples(tmp_path, kind, masks):
    put(tmp_path, series(f"images/{{}}.{kind}", 10), picture(kind))
    put(tmp_path, series(masks, 10), picture("png", 4))
    found = inspected(tmp_path)
    assert (found.format, steps(found)) == (kind, 10)


def test_classes_named_like_masks_or_splits_are_read(tmp_path):
    for name in ("mask", "blood_test", "mri"):
        put(tmp_path, series(name + "/{}.jpg", 3), picture("jpeg"))
    assert steps(inspected(tmp_path)) == 9


def test_labels_beside_their_array_are_not_samples(tmp_path):
    np.save(tmp_path / "x_train.npy", np.zeros((50, 100)))
    np.save(tmp_path / "y_train.npy", np.zeros(50))
    assert steps(inspected(tmp_path, dataset={"num_samples_per_file": 50})) == 50


def test_shards_beside_their_compressed_copies_count_once(tmp_path):
    put(tmp_path, series("{}.jsonl", 3), LINES * 10)
    put(tmp_path, series("{}.jsonl.xz", 3), lzma.compress(LINES * 10))
    assert steps(inspected(tmp_path)) == 300


def test_one_large_file_among_many_small_ones_is_weighed(tmp_path):
    put(tmp_path, series("{:03}.jpg", 40), picture("jpeg"))
    put(tmp_path, series("{:03}.mp4", 100), b"x")
    os.truncate(tmp_path / "001.mp4", 1 << 22)
    found = inspected(tmp_path)
    assert (found.format, found.samples, found.samples_exact) == ("files", 100, True)
    assert found.bytes == 99 + (1 << 22)


@pytest.mark.parametrize("name", ["test.jpg", "my_test_photo.jpg", "dev-team.jpg", "train_2.jpg"])
def test_a_photo_with_a_splits_word_in_its_name_is_read(tmp_path, name):
    put(tmp_path, ["cat.jpg", "dog.jpg", name], picture("jpeg"))
    assert steps(inspected(tmp_path)) == 3


def test_photos_that_are_all_named_by_split_are_split(tmp_path):
    put(tmp_path, "train_0.jpg train_1.jpg train_2.jpg test_0.jpg", picture("jpeg"))
    assert steps(inspected(tmp_path)) == 3


def test_held_out_data_does_not_lose_to_its_labels(tmp_path):
    put(data := tmp_path / "data", series("test/{}.wav", 20), bytes(50_000))
    put(data, "answers.csv", b"a,b\n1,2\n")
    with pytest.raises(DatasetError, match="no training split"):
        inspected(data)


def test_without_nine_tenths_it_stops_and_every_choice_works(tmp_path):
    put(tmp_path, series("sound/{}.wav", 5), bytes(4000))
    put(tmp_path, series("my films/{}.MP4", 3), bytes(4000))
    put(tmp_path, "t.parquet", table(700))
    with pytest.raises(DatasetError, match="holds 3 formats") as caught:
        inspected(tmp_path)
    counts = []
    for flag, value in re.findall(r"\n  (\S+) (.+?)  \(", caught.value.hint):
        (word,) = shlex.split(value)
        place, params = (word, {}) if flag == "--data-dir" else (tmp_path, dict([word.split("=")]))
        counts.append(steps(inspected(place, **params)))
    assert counts == [5, 3, 700, 9]


def test_a_chosen_format_is_told_what_it_leaves_out(tmp_path):
    put(tmp_path, series("{}.wav", 9), bytes(len(table(4))))
    put(tmp_path, "t.parquet", table(4))
    workload, group = Workload.from_dict({"dataset": {"format": "parquet"}}), ThreadGroup(1)
    result = run_on(group, Training(workload, group.hosts, data_location(workload, tmp_path)))
    assert [(each.reason, each.files) for each in result.left_out] == [("another format", 9)]
    assert any("leaves out 90%" in note for note in group.observer.notes)


def test_much_data_outside_the_train_folder_stops_the_run(tmp_path):
    put(tmp_path, series("train/{}.wav", 10))
    put(tmp_path, "more/a.wav", bytes(5000))
    with pytest.raises(DatasetError, match="no clear training split"):
        inspected(tmp_path)
    assert steps(inspected(tmp_path, dataset={"train_split": "train"})) == 10


@pytest.mark.parametrize(("name", "size_bytes"), [("data.xyz", 40 << 20), ("data.mdb", 9000)])
def test_a_container_is_not_taken_for_one_sample(tmp_path, name, size_bytes):
    put(tmp_path, [name, "README.md"])
    os.truncate(tmp_path / name, size_bytes)
    with pytest.raises(DatasetError, match="may hold many samples") as caught:
        inspected(tmp_path)
    assert "--loader" in caught.value.hint
    found = inspected(tmp_path, dataset={"format": "files"})
    assert (found.samples, codes(found)) == (1, [])


def test_small_files_of_an_unknown_sort_are_samples_with_a_warning(tmp_path):
    put(tmp_path, series("{}.xyz", 4))
    put(tmp_path, "4.xyz", b"")
    found = inspected(tmp_path)
    assert (found.format, steps(found), codes(found)) == ("files", 5, ["assumed_sample"])


@pytest.mark.parametrize(
    ("ending", "pack"),
    [("json", bytes), ("json.bz2", bz2.compress), ("JSON.XZ", lzma.compress)],
)
def test_json_lines_under_the_ending_of_json(tmp_path, ending, pack):
    put(tmp_path, series(f"part-0000{{}}-c000.{ending}", 3), pack(LINES))
    put(tmp_path, f"part-00003-c000.{ending}", pack(b'{"text": "the only row"}\n'))
    put(tmp_path, "stats.json", json.dumps({"rows": 31, "a": [1]}, indent=2).encode())
    put(tmp_path, "schema.json", b'{"text": "string"}')
    found = inspected(tmp_path)
    assert (found.format, found.samples, found.exact, steps(found)) == ("jsonl", 31, True, 31)


@pytest.mark.parametrize("ending", [".txt", ".dat", "", ".csv", ".bin"])
def test_a_named_format_wins_over_any_ending(tmp_path, ending):
    put(tmp_path, [f"a{ending}", f"b{ending}", "README.md"], LINES)
    assert steps(inspected(tmp_path, dataset={"format": "jsonl"})) == 20


def test_a_presets_format_is_not_one_that_the_user_named(tmp_path):
    put(tmp_path, series("train/{}.wav", 8))
    with pytest.raises(DatasetError, match=r"has 0 \.jpeg files"):
        workload = Workload.preset("retinanet", "b200").override({"dataset.skip_listing": False})
        train_on_threads(workload, tmp_path)


@pytest.mark.parametrize("ending", ["parquet", "jpg", "wav", "csv", "jsonl", "tar", "npy", "bin"])
def test_a_git_lfs_pointer_is_named(tmp_path, ending):
    put(tmp_path, f"a.{ending}", POINTER)
    with pytest.raises(DatasetError, match="is a Git LFS pointer") as caught:
        inspected(tmp_path)
    assert "git lfs pull" in caught.value.hint


@pytest.mark.parametrize(("ending", "good"), [("parquet", table(2)), ("wav", bytes(999))])
def test_a_pointer_that_the_sample_missed_is_named_by_the_run(tmp_path, ending, good):
    put(tmp_path, series(f"{{:03}}.{ending}", 100), good)
    put(tmp_path, f"001.{ending}", POINTER)
    with pytest.raises(DatasetError, match=r"001\.\w+: is a Git LFS pointer"):
        steps(inspected(tmp_path))


@pytest.mark.parametrize("dtype", ["int32", "uint16"])
def test_megatrons_index_gives_the_type_and_its_cache_is_no_data(tmp_path, dtype):
    megatron(tmp_path, "x", [2048] * 9 + [2100], dtype)
    cache = "x/cache/GPTDataset_indices/" + "0f" * 16 + "-GPTDataset-train-{}_index.npy"
    put(tmp_path, map(cache.format, ("document", "sample", "shuffle")), bytes(90_000))
    for place in (tmp_path, tmp_path / "x.bin", tmp_path / "*.bin"):
        found = inspected(place)
        assert (found.format, found.samples, found.exact, steps(found)) == ("tokens", 10, True, 10)
        assert f"2,048 tokens of {dtype}" in found.warnings[0].message


def test_tokens_that_disagree_with_megatrons_index_are_refused(tmp_path):
    megatron(tmp_path, "x", [4096])
    with pytest.raises(DatasetError, match=r"is uint16, but the index .* says int32"):
        inspected(tmp_path, dataset={"record_element_type": "uint16"})
    os.truncate(tmp_path / "x.bin", 8192)
    with pytest.raises(DatasetError, match=r"has 8,192 bytes, and x\.idx says 16,384"):
        inspected(tmp_path)


def test_a_count_that_rests_on_a_guessed_type_is_not_exact(tmp_path):
    put(tmp_path, "train.bin", bytes(40_960))
    assert (inspected(tmp_path).samples, inspected(tmp_path).exact) == (10, False)
    assert inspected(tmp_path, dataset={"record_element_type": "uint32"}).exact


@pytest.mark.parametrize("params", [{}, {"dataset.format": "parquet"}, {"dataset.format": "files"}])
@pytest.mark.parametrize("below", ["", "t", "t/data", "t/data/day=1", "t/**/*.parquet"])
@pytest.mark.parametrize(
    ("sort", "marker", "ending"),
    [
        ("Iceberg", "metadata/00001-5f2c.metadata.json", "parquet"),
        ("Lance", "_versions/18446744073709551614.manifest", "lance"),
    ],
)
def test_a_table_whose_live_files_cannot_be_told(tmp_path, sort, marker, ending, below, params):
    put(tmp_path, f"t/{marker}", b"{}")
    put(tmp_path, f"t/data/day=1/old.{ending} t/data/day=1/new.{ending}", table(50))
    with pytest.raises(DatasetError, match=f"{sort} format") as caught:
        inspected(tmp_path / below.replace("parquet", ending), **params)
    assert "--loader" in caught.value.hint


DATASETS = {
    "clips": lambda folder: put(folder, series("audio/{}.flac", 12), bytes(100_000)),
    "photos": lambda folder: put(folder, series("train/a/{}.jpg", 40), picture("jpeg", 200)),
    "tables": lambda folder: put(folder, series("data/train-{}.parquet", 3), table(50_000)),
    "lines": lambda folder: put(folder, series("part-{}.json", 2), LINES * 3000),
    "tokens": lambda folder: megatron(folder, "corpus", [300_000]),
}
ENDINGS = sorted(
    {ending for name in BUILT_IN for ending in (name, *format_class(name).extensions)}
    | {"wav", "mp4", "webp", "json", "txt", "zip", "pt"}
)
SIDE_FILES = st.builds(
    "{}{}.{}".format,
    st.sampled_from(["", "train/", "docs/", "val/", "data/", "audio/", "train/a/"]),
    st.sampled_from(["train", "preview", "labels", "test", "metadata", "train-list"]),
    st.sampled_from(ENDINGS),
)


@pytest.mark.parametrize("name", DATASETS)
def test_side_files_of_any_format_do_not_change_the_answer(tmp_path, name):
    def answer():
        found = inspected(tmp_path)
        return found.format, found.files, found.samples, found.bytes, found.exact, found.workload

    DATASETS[name](tmp_path)
    before = answer()
    own = {
        "clips": "flac",
        "photos": "jpe?g",
        "tables": "p.*q.*",
        "lines": "(nd)?json[l.].*|ndjson",
    }
    is_data = re.compile(rf".*\.(?:{own.get(name, '')})")  # One more of its own files is data.

    @settings(max_examples=30)
    @given(st.sets(SIDE_FILES.filter(lambda key: not is_data.fullmatch(key)), max_size=6))
    def check(sides):
        put(tmp_path, sides, b"s" * 3000)
        try:
            assert answer() == before
        finally:
            for key in sides:
                (tmp_path / key).unlink()

    check()


def test_generated_files_of_another_format_are_not_read_as_the_named_one(tmp_path):
    write_dataset(tiny(dataset={"format": "npy"}), tmp_path)
    with pytest.raises(DatasetError, match=r"has 0 \.npz files"):
        train_on_threads(tiny(dataset={"format": "npz"}), tmp_path)
