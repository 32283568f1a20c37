"""The lines that say what a job is waiting for."""

import re
import socket
import time

import pytest

from raydlio.dataset import listing
from raydlio.launch import waits
from raydlio.launch.cluster import monitor
from raydlio.output import progress
from raydlio.rank.context import RankContext
from raydlio.storage.posix import PosixStorage
from tests.support.command import eventually
from tests.support.ranks import Notes
from tests.support.workloads import tiny, write_dataset


@pytest.fixture
def hurried(monkeypatch):
    for name, seconds in (("NOTICE_S", 0.05), ("_REPEAT_S", 0.1), ("_POLL_S", 0.01)):
        monkeypatch.setattr(waits, name, seconds)


def test_a_short_wait_gets_no_line():
    assert waits.driver_wait(time.monotonic() - 5, "Ray") == ""
    assert waits.driver_wait(time.monotonic() - 7, "Ray") == "the driver has waited 7 s for Ray"


def test_each_new_wait_is_named_at_once_and_not_at_every_poll():
    seen, lines = Notes(), waits.WaitLines()
    for text in ("", "a", "a", "a", "", "b", "b"):
        lines.tell(seen, text)
    assert [re.sub(r"\d", "0", note) for note in seen.notes] == [
        "waiting at 00:00:00: a",
        "waiting at 00:00:00: b",
    ]


@pytest.mark.parametrize("shown", [progress.Lines, progress.Bars])
def test_a_blocked_driver_repeats_its_line_in_a_log_and_on_a_terminal(hurried, capsys, shown):
    printed = []

    def count():
        printed.append(capsys.readouterr().err)
        return "".join(printed).count("s for Ray to start")

    with waits.waiting_for(shown(), "Ray to start"):
        eventually(lambda: count() >= 2, 10)


def test_a_silent_part_of_ray_is_named_before_it_counts_as_a_fault(hurried, monkeypatch):
    monkeypatch.setattr(monitor, "_ROUND_S", 0.1)
    monkeypatch.setattr(monitor, "_ROUNDS", 1000)
    with socket.create_server(("127.0.0.1", 0)) as deaf:
        address = f"127.0.0.1:{deaf.getsockname()[1]}"
        with monitor.watching(address):
            assert eventually(monitor.silence, 10).endswith(f"GCS (gcs_server) at {address}")
            assert monitor.head_fault() == ""


def test_a_listing_of_a_filesystem_counts_against_the_stall_timeout(tmp_path, monkeypatch):
    context, beats, real = RankContext(), [], PosixStorage.list
    workload = tiny(dataset={"file_pattern": "train/*.npz"})
    write_dataset(tiny(), tmp_path)

    def watched(storage, folder=""):
        for key in real(storage, folder):
            beats.append(context.activity.beat())
            yield key

    monkeypatch.setattr(PosixStorage, "list", watched)
    assert listing.find_files(context, workload, str(tmp_path), "train").present == 24
    assert {(beat.phase, beat.root, beat.resting) for beat in beats} == {
        ("listing", str(tmp_path), False)
    }
    assert len({beat.ticks for beat in beats}) == len(beats)
