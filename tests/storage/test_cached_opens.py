"""A lane is told before each open and close that may wait, and before no other."""

import os
import subprocess
import tempfile

import pytest

from raydlio.errors import NotFoundError
from raydlio.storage.base import Lane, StorageOptions
from raydlio.storage.cached_opens import CachedOpens
from raydlio.storage.registry import open_storage
from raydlio.units import MIB


@pytest.fixture
def storage(tmp_path):
    (tmp_path / "file").write_bytes(b"content")
    if not (storage := open_storage(str(tmp_path))).tell_of_waits():
        pytest.skip("this needs a folder on a local device, and Linux 5.12")
    return storage


def told_before(storage, key):
    """Which of the operations on the file were said to wait."""
    lane, told, doing = Lane(MIB), [], "open"
    lane.before_waiting = lambda: told.append(doing)
    with storage.open(key, lane) as source:
        assert source.size == len(b"content")
        doing = "close"
    return told


@pytest.mark.parametrize("key", ["file", os.fsdecode(b"\xff\xc3\xa9")])
def test_a_cached_name_opens_without_waiting(storage, tmp_path, key):
    (tmp_path / key).write_bytes(b"content")
    assert told_before(storage, key) == []


def test_a_link_to_another_mount_may_wait(storage, tmp_path):
    with tempfile.NamedTemporaryFile(dir="/dev/shm", buffering=0) as other:
        other.write(b"content")
        (tmp_path / "link").symlink_to(other.name)
        for _ in range(3):  # The first look at a link sets its access time, which may wait too.
            assert told_before(storage, "link") == ["open", "close"]


def test_a_pipe_is_left_to_a_plain_open(storage, tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert storage.cached_opens.open("pipe") is None


def test_a_missing_file_is_named(storage):
    with pytest.raises(NotFoundError, match="gone: the file is missing"):
        told_before(storage, "gone")


def test_a_name_that_is_not_cached_may_wait(storage, tmp_path):
    image, mount = tmp_path / "image", tmp_path / "mount"
    (tmp_path / "files").mkdir()
    (tmp_path / "files/cold").write_bytes(b"content")
    mount.mkdir()
    try:
        subprocess.run(["mkfs.ext4", "-q", "-d", tmp_path / "files", image, "4M"], check=True)
        subprocess.run(["mount", "-o", "loop,ro", image, mount], check=True)
    except (OSError, subprocess.CalledProcessError):
        pytest.skip("this needs mkfs.ext4, and a root that may mount a loop device")
    try:
        cold = open_storage(str(mount))
        assert cold.tell_of_waits()
        assert told_before(cold, "cold") == ["open", "close"]
        assert told_before(cold, "cold") == []
    finally:
        subprocess.run(["umount", "--lazy", mount], check=True)


def test_only_local_devices_are_known_to_open_from_memory(storage, tmp_path):
    assert not CachedOpens.below("/dev/shm") and not CachedOpens.below(str(tmp_path / "gone"))
    assert not open_storage(str(tmp_path), StorageOptions(direct=True)).tell_of_waits()


def test_each_epoch_leaves_no_descriptor_behind(storage):
    before = len(os.listdir("/proc/self/fd"))
    for _ in range(20):
        storage.tell_of_waits()
    assert len(os.listdir("/proc/self/fd")) <= before
