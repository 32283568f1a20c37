import contextlib
import errno
import fcntl
import io
import os
import random
import subprocess

import pytest

from raydlio.errors import DatasetError, StorageError
from raydlio.storage.base import Lane, StorageOptions, partial_name
from raydlio.storage.registry import open_storage
from raydlio.units import KIB, MIB


@contextlib.contextmanager
def mounted(folder, kind, *options):
    if os.geteuid():
        pytest.skip("mounting a filesystem needs root")
    mount = subprocess.run(["mount", "-t", kind, *options, kind, folder], capture_output=True)
    if mount.returncode:
        pytest.skip(f"this root may not mount: {mount.stderr.decode().strip()}")
    try:
        yield str(folder)
    finally:
        subprocess.run(["umount", folder], check=True)


def test_a_file_has_its_name_only_once_it_is_whole(tmp_path):
    storage = open_storage(str(tmp_path))

    def chunks():
        yield b"half"
        assert len(os.listdir(tmp_path)) == 1
        assert (storage.size("file"), list(storage.list())) == (None, [])
        yield b" and half"

    storage.write("file", chunks())
    assert os.listdir(tmp_path) == ["file"]


def test_snapshots_and_links_are_not_walked(tmp_path):
    for key in ("a/.snapshot/old", ".snapshot/hourly/a/old", "a/file", f"a/{partial_name()}"):
        (tmp_path / key).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / key).touch()
    (tmp_path / "link").symlink_to(tmp_path / "a")
    storage = open_storage(str(tmp_path))
    assert sorted(key for key, _ in storage.walk()) == [key, "a/file", "link"]
    assert (list(storage.walk("link")), storage.status("link").is_regular) == ([], False)
    assert list(storage.list()) in (["a/file"], ["link/file"])


@pytest.mark.parametrize(
    ("total", "free", "told"), [(5, -1, None), (5, 2**64 - 1, None), (5, 0, 0)]
)
def test_an_unknown_count_of_free_inodes_is_not_zero(tmp_path, monkeypatch, total, free, told):
    """CephFS gives the files in use as the total, and -1 as the rest."""
    status = os.statvfs_result((4096, 4096, 9, 9, 9, total, free, free, 0, 255))
    monkeypatch.setattr(os, "statvfs", lambda _: status)
    assert open_storage(str(tmp_path)).free_files() == told


def test_a_full_disk_is_named_and_loses_nothing(tmp_path):
    with mounted(tmp_path, "tmpfs", "-o", "size=1m") as root:
        storage = open_storage(root)
        storage.write("file", [b"old"])
        with pytest.raises(StorageError, match=r"cannot write \S+/file: No space.*\nFree some"):
            storage.write("file", [bytes(2 * MIB)])
        assert (os.listdir(root), storage.read_bytes("file")) == (["file"], b"old")
        assert 0 < storage.free_bytes() < MIB
        assert storage.caching() == "memory"


def test_a_read_only_filesystem_fails_the_check_for_writing(tmp_path):
    with mounted(tmp_path, "tmpfs", "-o", "ro") as root:
        open_storage(root).check(writing=False)
        with pytest.raises(StorageError, match="mounted for writing"):
            open_storage(root).check(writing=True)


def test_a_filesystem_that_refuses_o_direct_is_an_error_not_a_fallback():
    storage = open_storage("/proc", StorageOptions(direct=True))
    with pytest.raises(StorageError, match=r"\(proc\) refuses O_DIRECT\nSet reader.odirect=false"):
        storage.read_bytes("version")


@pytest.mark.parametrize("direct", [False, True])
def test_o_direct_is_on_exactly_when_asked_for(tmp_path, direct):
    (tmp_path / "file").write_bytes(b"1")
    with open_storage(str(tmp_path), StorageOptions(direct=direct)).open("file", Lane(KIB)) as file:
        assert bool(fcntl.fcntl(file._fd, fcntl.F_GETFL) & os.O_DIRECT) == direct


def test_a_file_that_shrinks_while_open_is_an_error(tmp_path):
    (tmp_path / "file").write_bytes(bytes(100))
    with open_storage(str(tmp_path)).open("file", Lane(KIB)) as source:
        os.truncate(tmp_path / "file", 40)
        with pytest.raises(DatasetError, match="read 40 of 100 bytes"):
            list(source.chunks())


def test_listing_follows_links_but_not_in_circles(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "real/file").touch()
    (tmp_path / "real/again").symlink_to(tmp_path / "real")
    (tmp_path / "train").symlink_to(tmp_path / "real")
    assert list(open_storage(str(tmp_path)).list("train")) == ["train/file"]


@pytest.mark.parametrize("writing", [False, True])
def test_a_root_that_is_a_file_is_named(tmp_path, writing):
    (tmp_path / "file").touch()
    with pytest.raises(StorageError, match="Name a folder, not a file"):
        open_storage(str(tmp_path / "file")).check(writing=writing)


@pytest.mark.parametrize("cached", [8192, 4096, errno.EAGAIN, errno.EOPNOTSUPP])
def test_a_reader_is_told_before_each_read_that_may_wait(tmp_path, monkeypatch, cached):
    (tmp_path / "file").write_bytes(content := random.Random(0).randbytes(8192))
    preadv, events = os.preadv, []

    def partly_cached(fd, views, offset, flags=0):
        if not flags:
            events.append("waited")
        elif cached < 4096:
            raise OSError(cached, os.strerror(cached))
        return preadv(fd, [views[0][:cached]] if flags else views, offset)

    monkeypatch.setattr(os, "preadv", partly_cached)
    lane = Lane(MIB)
    lane.before_waiting = lambda: events.append("told")
    with open_storage(str(tmp_path)).open("file", lane) as source:
        assert source.read(0, 8192) == content
    assert events == ([] if cached == 8192 else ["told", "waited"])
    assert lane.tells_of_waits == (cached != errno.EOPNOTSUPP)


def test_a_reader_is_told_before_a_large_read_whose_bytes_are_dropped(tmp_path):
    (tmp_path / "file").write_bytes(bytes(MIB))
    storage, lane, told = open_storage(str(tmp_path)), Lane(MIB), []
    storage.copies = lambda fd, key: True
    lane.before_waiting = lambda: told.append(lane.requests)
    with storage.open("file", lane) as source:
        assert list(source.drained(0, MIB)) == [MIB]
    assert told == [0]


@pytest.mark.parametrize("most_bytes", [None, 700_001], ids=["whole reads", "short reads"])
@pytest.mark.parametrize("request_bytes", [1 << 20, 4 << 20])
@pytest.mark.parametrize("size", [524_289, 8192 + 3 * 262_144, (1 << 20) + 100, 3_000_001])
def test_skimming_reads_every_byte_and_keeps_the_ends_of_each_request(
    tmp_path, monkeypatch, size, request_bytes, most_bytes
):
    (tmp_path / "file").write_bytes(content := random.Random(size).randbytes(size))
    preadv, moved = os.preadv, []

    def counted(fd, views, offset):
        left, cut = most_bytes or size, []
        for view in views:
            cut.append(view[:left])
            left -= len(cut[-1])
        moved.append(preadv(fd, cut, offset))
        return moved[-1]

    monkeypatch.setattr(os, "preadv", counted)
    storage = open_storage(str(tmp_path), StorageOptions())
    storage.copies = lambda fd, key: True
    with storage.open("file", Lane(request_bytes)) as source:
        at = 0
        for view in source.skimmed():
            due, at = content[at : at + len(view)], at + len(view)
            assert (view[:4096], view[-4096:]) == (due[:4096], due[-4096:])
        assert at == sum(moved) == size
        assert most_bytes or len(moved) == -(-size // request_bytes)
        assert source.read(0, size) == content


@pytest.mark.parametrize(("filesystem", "whole"), [("ext4", False), ("lustre", True)])
def test_only_a_filesystem_that_copies_gets_one_spot_for_many_bytes(
    tmp_path, monkeypatch, filesystem, whole
):
    (tmp_path / "file").write_bytes(content := random.Random(0).randbytes(MIB))
    monkeypatch.setattr("raydlio.storage.posix.filesystem_of", lambda path: filesystem)
    with open_storage(str(tmp_path), StorageOptions()).open("file", Lane(MIB)) as source:
        assert (b"".join(map(bytes, source.skimmed())) == content) is whole


@pytest.mark.parametrize(("offset", "blocks", "rest"), [(4, 3, 100), (4, 0, 100), (0, 2, 0)])
def test_reading_in_blocks_makes_the_calls_that_pythons_open_makes(
    tmp_path, monkeypatch, offset, blocks, rest
):
    (path := tmp_path / "file").touch()
    block = path.stat().st_blksize
    path.write_bytes(os.urandom(5 * block))
    theirs, ours, length = [], [], blocks * block + rest

    class Logged(io.FileIO):
        def readinto(self, buffer):
            theirs.append((self.tell(), len(buffer)))
            return super().readinto(buffer)

    with io.BufferedReader(Logged(path), block) as file:
        file.seek(offset)
        content = file.read(length)
    pread, preadv = os.pread, os.preadv
    monkeypatch.setattr(os, "pread", lambda fd, n, at: ours.append((at, n)) or pread(fd, n, at))
    monkeypatch.setattr(
        os, "preadv", lambda fd, v, at: ours.append((at, len(v[0]))) or preadv(fd, v, at)
    )
    with open_storage(str(tmp_path)).open("file", Lane(length)) as source:
        source.read_in_blocks()
        assert source.read(offset, length) == content
    assert ours == theirs
