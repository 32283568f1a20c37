"""Who gets a lease, and when one lapses."""

import os
import time
from unittest.mock import patch

import pytest

from raydlio import InUseError
from raydlio.kinds.checkpoint.recipe import CheckpointRecipe
from raydlio.storage.base import Capabilities, FileStatus
from raydlio.storage.posix import PosixStorage
from raydlio.storage.registry import open_storage
from raydlio.workspace import lease as leasing
from raydlio.workspace.lease import Lease
from raydlio.workspace.record import ALL, TERM_S, Holder, load_records
from tests.support import jobs
from tests.support.command import eventually


@pytest.fixture
def take(tmp_path, monkeypatch):
    def take(what="checkpoints", use="writes", holder=None):
        holder = holder or Holder(command="checkpoint")
        taken.append(Lease(open_storage(str(tmp_path)), holder, what, use))
        return taken[-1]

    taken = []
    monkeypatch.setattr(leasing, "_TIE_S", 0.1)
    yield take
    for lease in taken:
        lease.release(finished=True)


@pytest.fixture
def on_other_hosts(monkeypatch):
    monkeypatch.setattr(leasing, "is_running", lambda _: None)


def age(folder, seconds):
    for path in folder.glob(".raydlio/*"):
        os.utime(path, (at := path.stat().st_mtime - seconds, at))


@pytest.mark.parametrize(
    ("first", "second", "is_refused"),
    [
        (("dataset", "writes"), ("dataset", "writes"), True),
        (("dataset", "writes"), ("dataset", "reads"), True),
        (("dataset", "reads"), ("dataset", "writes"), True),
        (("dataset", "reads"), ("dataset", "reads"), False),
        (("dataset", "writes"), ("checkpoints", "writes"), False),
        (("dataset", "reads"), (ALL, "writes"), True),
        ((ALL, "writes"), ("model", "reads"), True),
    ],
)
def test_only_readers_share(take, tmp_path, first, second, is_refused):
    held = take(*first, Holder(command="run", user="ada", host="far", pid=7))
    if is_refused:
        with pytest.raises(InUseError, match=r"by `raydlio run` \(ada on far, process 7, since 2"):
            take(*second)
        held.release(finished=True)
    take(*second).release(finished=True)
    held.release(finished=True)
    assert not os.listdir(tmp_path)


def test_a_jobs_own_earlier_attempt_is_no_obstacle(take):
    take(holder=(holder := Holder(command="run")))
    assert take(holder=holder).record.use == "writes"


def test_a_stopped_job_keeps_its_lease_and_a_killed_one_loses_it_at_once(take, tmp_path):
    job = jobs.Stopped(
        str(tmp_path), (1, ".pt"), jobs.checkpoint, str(tmp_path), f"{tmp_path}-results"
    )
    try:
        age(tmp_path, 10 * TERM_S)
        with pytest.raises(InUseError, match=f"process {job.pid}"):
            take()
    finally:
        job.kill()
    (record,) = take().earlier
    assert (record.recipe, record.finished) == (
        {"checkpoints": ["global_epoch1_step1"], "others": []},
        False,
    )


@pytest.mark.parametrize("skew_s", [0, 3600, -3600])
def test_another_hosts_lease_lapses_by_the_storages_clock(take, on_other_hosts, tmp_path, skew_s):
    take()
    with patch("time.time", lambda now=time.time: now() + skew_s):
        age(tmp_path, TERM_S - 5)
        with pytest.raises(InUseError, match="lapses within 60 s"):
            take()
        age(tmp_path, 6)
        take()


def test_where_the_storage_keeps_no_times_the_hosts_clocks_serve(take, on_other_hosts, monkeypatch):
    monkeypatch.setattr(PosixStorage, "status", lambda self, key: FileStatus(self.size(key)))
    take()
    with pytest.raises(InUseError):
        take()
    with patch("time.time", lambda now=time.time: now() + TERM_S):
        take()


def test_renewals_keep_a_lease_and_leave_two_files(take, on_other_hosts, tmp_path, monkeypatch):
    monkeypatch.setattr(leasing, "RENEW_S", 0.01)
    held = take()
    age(tmp_path, 2 * TERM_S)
    eventually(lambda: held._version > 5)
    with pytest.raises(InUseError):
        take()
    assert len(held.record.keys) == 2 <= len(os.listdir(tmp_path / ".raydlio")) <= 3


@pytest.mark.parametrize("is_taken_over", [False, True])
def test_a_job_that_was_cut_off_asks_again_before_it_deletes(
    take, on_other_hosts, tmp_path, is_taken_over
):
    held = take()
    age(tmp_path, 2 * TERM_S)
    held._renewed_at -= 2 * TERM_S
    if is_taken_over:
        take().release(finished=True)
        with pytest.raises(InUseError, match="took over"):
            held.confirm()
    else:
        held.confirm()
        with pytest.raises(InUseError):
            take()


def test_a_record_that_was_cut_short_holds_only_while_it_is_fresh(take, tmp_path):
    (tmp_path / ".raydlio").mkdir()
    (cut := tmp_path / ".raydlio/0123456789abcdef-1.json").write_text('{"format_')
    with pytest.raises(InUseError, match="a job that is starting"):
        take()
    age(tmp_path, TERM_S + 1)
    take()
    assert not cut.exists()


def test_a_lease_ends_where_nothing_can_be_deleted(take, tmp_path, monkeypatch):
    can = Capabilities(delete=False, overwrite=False, atomic_writes=False)
    monkeypatch.setattr(PosixStorage, "capabilities", lambda _: can)
    monkeypatch.delattr(os, "rename")
    monkeypatch.delattr(os, "unlink")
    held = take()
    held.declare(CheckpointRecipe(["global_epoch1_step1"]))
    held.release(finished=True)
    assert [record.use for record in load_records(held.storage)] == ["ended"]
    take().release(finished=True)
    monkeypatch.undo()
