"""Two writers of one file, on filesystems that let only one win."""

import errno
import os

import pytest

from raydlio.storage.base import StorageOptions, WriteRaceError
from raydlio.storage.registry import open_storage
from tests.support.storages import fuse_views

SHARED = StorageOptions(shared_names=True)


def test_on_mountpoint_a_file_is_being_written_until_it_is_closed():
    with fuse_views("mountpoint") as place:
        first, second = open_storage(place.roots[0]), open_storage(place.roots[0], SHARED)

        def chunks():
            yield b"first"
            assert second.size("file") == 5
            for late in (
                lambda: second.read_bytes("file"),
                lambda: second.delete("file"),
                lambda: second.write("file", [b"other"]),
                lambda: first.write("file", [b"other"]),
            ):
                with pytest.raises(WriteRaceError):
                    late()

        first.write("file", chunks())
        assert second.read_bytes("file") == b"first"


def test_where_a_rename_does_not_replace_only_a_shared_name_keeps_its_file(tmp_path, monkeypatch):
    rename = os.rename

    def without_replacing(old, new):
        if os.path.exists(new):
            raise FileExistsError(errno.EEXIST, os.strerror(errno.EEXIST))
        rename(old, new)

    monkeypatch.setattr(os, "rename", without_replacing)
    for content in (b"first", b"second"):
        open_storage(str(tmp_path)).write("file", [content])
    with pytest.raises(WriteRaceError, match="another writer"):
        open_storage(str(tmp_path), SHARED).write("file", [b"third"])
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {"file": b"second"}
