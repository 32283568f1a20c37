"""Hosts that see different things at one path, played by different folders."""

import shutil

import pytest

from raydlio.commands.doctor.dataset import compare_datasets
from tests.support.ranks import ThreadGroup

HOSTS = ("h1", "h2", "h3")


@pytest.fixture
def compare(tmp_path):
    for name in HOSTS:
        (tmp_path / name).mkdir()
        (tmp_path / name / "one.bin").write_text("1")

    group = ThreadGroup(1, 1, 1, own_disks=True)
    return lambda: compare_datasets(group, str(tmp_path), None)


def test_the_odd_host_out_is_blamed_even_if_it_is_the_first(compare, tmp_path):
    assert compare() == (dict.fromkeys(HOSTS, "same"), [])
    (tmp_path / "h1/one.bin").write_text("2")
    words, (failure,) = compare()
    assert words == {"h1": "differs", "h2": "same", "h3": "same"}
    assert failure.message.endswith("on h1")


def test_a_missing_folder_and_an_empty_mount_point_are_both_named(compare, tmp_path):
    shutil.rmtree(tmp_path / "h1")
    (tmp_path / "h2/one.bin").unlink()
    words, (absent, empty) = compare()
    assert words == {"h1": "unreadable", "h2": "differs", "h3": "same"}
    assert absent.message.startswith("on h1: ") and "no such folder" in absent.message
    assert empty.message.endswith("on h3, and missing on h2")


def test_agreeing_on_nothing_is_no_pass(compare, tmp_path):
    for name in HOSTS:
        (tmp_path / name / "one.bin").unlink()
    assert [each.message for each in compare()[1]] == [f"{tmp_path} holds no files"]
