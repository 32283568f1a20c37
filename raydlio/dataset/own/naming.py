"""What a file's name and folders say of its content and its split."""

from __future__ import annotations

import functools
import re
from collections.abc import Container
from typing import Literal, NamedTuple

TRAIN, VALIDATION, TEST, UNSPLIT = "train", "validation", "test", "unsplit"

BARE_SHARD = "(shard)"
"""Stands for the ending of a name such as `train-00000-of-01024`."""
METADATA = "metadata"

_MEDIA = {
    "pictures": "jpg jpeg jfif png webp gif bmp tif tiff avif heic jp2 jxl ppm pgm exr dng nef cr2",
    "audio": "wav flac mp3 ogg opus m4a aac aif aiff sph wma",
    "video": "mp4 mkv webm avi mov m4v mpg mpeg flv wmv",
    "scans": "dcm dicom nii nii.gz nrrd mha mgz svs",
}
MEDIA_OF = {ending: family for family, each in _MEDIA.items() for ending in each.split()}
"""The endings of files that are one sample, however large."""
CONTAINERS = frozenset(
    "zip 7z rar mdb db sqlite rec beton avro orc lance array_record".split()  # noqa: SIM905
)
"""The endings of files that hold many samples, in a format that raydlio does not read."""
TEXT = frozenset(("json", "txt", "md", "yaml", "yml", "toml", "xml", "html", "log", "py", "sh"))
"""The endings that are more often a description of the data than the data."""

DELTA_LOG = "_delta_log"
OTHER_TABLES = {
    "Iceberg": re.compile(r"(.*/|)metadata/[^/]+\.metadata\.json"),
    "Lance": re.compile(r"(.*/|)_versions/\d+\.manifest"),
    "Hudi": re.compile(r"(.*/|)\.hoodie/hoodie\.properties"),
}
"""A file that each such table has, after the table's folder."""
MARKER_ENDINGS = (".json", ".idx", ".parquet", ".manifest", ".properties")
_MARKER = re.compile(rf"(?:^|/)(?:index\.json|state\.json|{DELTA_LOG}/[^/]+)$|\.idx$")

_SPLIT_OF = {
    **dict.fromkeys(("training", "train"), TRAIN),
    **dict.fromkeys(("validation", "valid", "val", "evaluation", "eval", "dev"), VALIDATION),
    **dict.fromkeys(("testing", "test"), TEST),
}
_WORD = f"({'|'.join(_SPLIT_OF)})"
_SPLIT_FOLDER = re.compile(rf"(?:\w+=)?{_WORD}[-_]?\d*")  # train, val2017, split=test
_SPLIT_WORD = re.compile(rf"(?<![a-z]){_WORD}(?![a-z])")

_SHARD = re.compile(r"(.*?)(?:[-_.]\d+-of-\d+|^part-(?:[mr]-)?\d+)(?:\.(?:gz|gzip))?")
_ENDING = re.compile(r"(?=\d*[a-z])[a-z\d_]{1,12}")
_PACKINGS = ("gz", "bz2", "xz", "zst", "zstd", "lz4", "br", "snappy")
_CHECKSUMS = re.compile(r".*\.(crc|md5|sha\d*|sum)|(md5|sha\d*|check)sums?(\..*)?")
_INDEX_ENDINGS = ("idx", "index")
_NO_SHARDS = {*TEXT, *CONTAINERS, *_INDEX_ENDINGS}
# What loaders derive from the data: Hugging Face's transformed copies, and Megatron's orders.
_CACHES = re.compile(
    r"cache-[0-9a-f]{16}\w*\.arrow"
    r"|.*[-_](?:(?:document|sample|shuffle|dataset|dataset_sample)_index"
    r"|(?:doc|sample|shuffle)_idx)\.npy|[0-9a-f]{32}_index\.npy"
)
_DESCRIPTIONS = re.compile(
    r"_?metadata\.(?:csv|jsonl?|parquet)|(?:labels|annotations|classes|index|manifest)\.(?:csv|jsonl?)"
    r"|(?:dataset_infos?|dataset_dict|state|features|raydlio-\w+)\.json"
    r"|(?:readme|license)(?:\.\w+)?|_[a-z_]+\d*"
)
_LABELS = r"(?:masks?|labels?|annotations?|segmentations?|targets?|gt)"
_LABELS_FOLDER = re.compile(rf"(?:^|[/_-]){_LABELS}(?:/|$)")
_LABELS_FILE = re.compile(rf"^y[_.]|_(?:y|{_LABELS})\.|^{_LABELS}[-_.]")
_TOOLS_FOLDERS = {
    *(DELTA_LOG, "_change_data", "_temporary", "_spark_metadata", "__macosx", "__pycache__")
}


class Label(NamedTuple):
    split: str
    found_in: Literal["folder", "folder's name", "file's name"] = "folder"
    """A word that is only part of a name may be a split, `mnist_test`, or not, `test_tube`."""


_NO_LABEL = Label(UNSPLIT)


class Name(NamedTuple):
    ending: str
    label: Label
    describes: bool
    """Whether files of this name usually describe a dataset, as `labels.csv` does."""
    may_be_labels: bool
    """Whether it is named as samples' labels or masks are, which may have the samples' ending."""


class Naming:
    def __init__(self, known_endings: Container[str], prefix: str) -> None:
        self._known = known_endings
        self._generated = f"{prefix.lower()}_"  # Not hidden, even if it begins with a dot.

    def classify(self, key: str) -> Name | str:
        """What the name says, or else why the file cannot be data."""
        folder, _, name = key.lower().rpartition("/")
        label = _folder_label(folder)
        if label is None or (name.startswith(".") and not name.startswith(self._generated)):
            return "checksum" if name.endswith(".crc") else "hidden or temporary"
        if not key.isascii() and re.search("[\ud800-\udfff]", key):
            return "name is not UTF-8"
        ending, describes = self._ending(name), False
        if ending not in MEDIA_OF:
            if _CHECKSUMS.fullmatch(name):
                return "checksum"
            if ending in _INDEX_ENDINGS or _CACHES.fullmatch(name):
                return METADATA
            describes = bool(_DESCRIPTIONS.fullmatch(name))
        if label is _NO_LABEL and (split := split_named(name)):
            label = Label(split, "file's name")
        may_be_labels = _has_labels(folder) or bool(_LABELS_FILE.search(name))
        return Name(ending, label, describes, may_be_labels)

    def _ending(self, name: str) -> str:
        """Empty if it has none."""
        stem, dot, last = name.rpartition(".")
        if (both := f"{stem.rpartition('.')[2]}.{last}") in self._known:
            return both
        if dot and last in _PACKINGS and (inner := self._ending(stem)):
            return inner if inner == BARE_SHARD else f"{inner}.{last}"
        if dot and (last in self._known or last in MEDIA_OF):
            return last
        if shard := _SHARD.fullmatch(name):
            ending = re.split(r"[._]", shard[1])[-1]
            if "." in shard[1] and (written := shard[1].rpartition(".")[2]) in _NO_SHARDS:
                return written
            return ending if ending in self._known else BARE_SHARD
        return last if dot and _ENDING.fullmatch(last) else ""


def split_named(name: str) -> str | None:
    """The split of the first such word in this name."""
    return _SPLIT_OF[word[1]] if (word := _SPLIT_WORD.search(name.lower())) else None


def is_marker(key: str) -> bool:
    """Whether the file may be an index, or show that its folder is a table."""
    return bool(_MARKER.search(key)) or any(each.fullmatch(key) for each in OTHER_TABLES.values())


def pattern_of(key: str) -> str:
    """What the names of a numbered series have in common, whatever their endings."""
    return re.sub(r"\d+", "0", key.rpartition(".")[0])


@functools.lru_cache(maxsize=1024)
def _has_labels(folder: str) -> bool:
    return bool(_LABELS_FOLDER.search(folder))


@functools.lru_cache(maxsize=1024)
def _folder_label(folder: str) -> Label | None:
    """The outermost folder decides, since a class may be named `train`. None if hidden."""
    names = folder.split("/")
    if any(name.startswith(".") or name in _TOOLS_FOLDERS for name in names):
        return None
    for name in names:
        if match := _SPLIT_FOLDER.fullmatch(name):
            return Label(_SPLIT_OF[match[1]])
    return Label(split, "folder's name") if (split := split_named(folder)) else _NO_LABEL
