"""Keeping a loader's files out of the real page cache, while opening few of them."""

import os

import pytest

from raydlio.kinds.training.user_loader import eviction, opened_files
from raydlio.rank.context import RankContext
from raydlio.storage.posix import PosixStorage
from tests.support.page_cache import cached, require_page_cache

FILES = 200


@pytest.fixture
def files(tmp_path):
    """Just written, and so in the cache."""
    require_page_cache(tmp_path)
    paths = [tmp_path / "data" / f"part{n % 3}" / f"{n:03}.any" for n in range(FILES)]
    for path in paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(os.urandom(8192))
    return paths


@pytest.fixture
def begin(tmp_path):
    contexts = []

    def begin(pattern=None, folder="data"):
        contexts.append(context := RankContext())
        return context, eviction.begin(context, str(tmp_path / folder), pattern)

    yield begin
    for context in contexts:
        eviction.end(context)


def test_an_earlier_commands_pages_go_and_a_cold_dataset_is_not_opened(files, begin, tmp_path):
    (tmp_path / "data/empty").touch()
    assert cached(files) == files
    assert begin()[1] == FILES + 1 and not cached(files)
    assert begin()[1] == 0


def test_after_an_epoch_only_the_files_that_were_read_are_opened(files, begin, monkeypatch):
    context, _ = begin()
    for path in files[50:60]:
        path.read_bytes()
    evicted, evict = [], PosixStorage.evict
    monkeypatch.setattr(PosixStorage, "evict", lambda *a: (evicted.append(a[1]), evict(*a)))
    assert eviction.evict_read(context) == 0
    assert len(evicted) == 10 and not cached(files)


def test_files_outside_the_glob_stay_cached(files, begin):
    context, _ = begin("part0/*.any")
    for path in files:
        path.read_bytes()
    eviction.evict_read(context)
    assert cached(files) == [path for path in files if path.parent.name != "part0"]


def test_one_file_can_be_the_data(files, begin):
    begin(folder="data/part0/000.any")
    assert cached(files) == files[1:]


@pytest.mark.parametrize("obstacle", ["links", "too many events"])
def test_all_are_evicted_where_opens_cannot_be_followed(files, begin, obstacle, monkeypatch):
    paths = files
    if obstacle == "links":
        (folder := files[0].parents[2] / "links").mkdir()
        for link, path in zip(paths := [folder / path.name for path in files], files, strict=True):
            link.symlink_to(path)
    else:
        monkeypatch.setattr(opened_files, "_MOST_EVENT_BYTES", 100)
    context, _ = begin(folder="links" if obstacle == "links" else "data")
    for path in paths:
        path.read_bytes()
    assert eviction.evict_read(context) == FILES and not cached(files)
