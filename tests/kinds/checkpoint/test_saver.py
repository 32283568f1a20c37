"""Saves in the background, and what the watchdog sees of a save."""

import os
import threading
import time

import pytest

from raydlio import StorageError
from raydlio.config.locations import Location
from raydlio.kinds.checkpoint import rank as tasks
from raydlio.kinds.checkpoint.choice import layout_of
from raydlio.kinds.checkpoint.folder import CheckpointFolder
from raydlio.kinds.checkpoint.plan import plan_checkpoint
from raydlio.kinds.checkpoint.recipe import MARKER_NAME, Marker
from raydlio.runner.workspace import Workspace
from raydlio.storage.posix import PosixStorage
from tests.support.checkpoints import small
from tests.support.command import eventually
from tests.support.ranks import ThreadGroup

HELD = "global_epoch1_step2/zero_pp_rank_1_mp_rank_0_optim_states.pt"


@pytest.fixture
def group(tmp_path):
    group, workload = ThreadGroup(2), small({"checkpoint.scale": 0.01})
    folder, plan = (
        CheckpointFolder(
            layout_of(workload, 2), Location(str(tmp_path)), workspace := Workspace("run")
        ),
        plan_checkpoint(workload, group.hosts),
    )
    folder.open(group, plan, writing=True, loading=False)
    folder.prepare_saves(group, plan, ["global_epoch1_step2", "global_epoch1_step4"])
    group.all(tasks.join_training, True)
    yield group
    workspace.release(group, finished=True)


def before_writing(monkeypatch, action):
    write = PosixStorage.write

    def intercepted(storage, key, chunks, **options):
        if key == HELD:
            action()
        return write(storage, key, chunks, **options)

    monkeypatch.setattr(PosixStorage, "write", intercepted)


def save_after(context, step):
    context.activity.begin("train", 1)
    context.activity.step = step
    context.save_checkpoint(1, step)


def markers(folder):
    return sorted(path.parent.name[-1] for path in folder.rglob(MARKER_NAME))


def test_training_goes_on_beside_a_save_and_waits_only_at_the_next(group, tmp_path, monkeypatch):
    release, activity = threading.Event(), group.contexts[1].activity
    before_writing(monkeypatch, lambda: release.wait(120))
    group.all(save_after, 2)
    eventually(lambda: activity.beat().file == f"{tmp_path}/{HELD}")
    assert [each.records for each in group.all(tasks.after_epoch, 1, None)] == [[], []]

    next_save = threading.Thread(target=group.all, args=(save_after, 4))
    next_save.start()
    eventually(lambda: activity.step == 4 and activity.beat().file_age_s > 0.2)
    assert next_save.is_alive()
    assert markers(tmp_path) == []
    release.set()
    next_save.join()

    saved = group.all(tasks.finish)[1]
    assert markers(tmp_path) == ["2", "4"]
    assert [(o.after, o.until) for o in saved.overlaps] == [((1, 2), (1, 4)), ((1, 4), (1, 4))]
    assert saved.records[0].duration_s > 0.2


def test_a_save_that_outlasts_its_epoch_ran_beside_the_rest_of_it(group, monkeypatch):
    release = threading.Event()
    before_writing(monkeypatch, lambda: release.wait(120))
    group.all(save_after, 2)
    group.all(tasks.after_epoch, 1, None)
    group.contexts[1].activity.begin("eviction", 1)  # As before an evaluation.
    release.set()
    (overlap,) = group.all(tasks.finish)[1].overlaps
    assert (1, 10**9) < overlap.until < (2, 1)


def test_the_watchdog_gives_an_fsync_time_by_the_files_size(group, monkeypatch):
    ages = []

    def slow(fd):
        if os.fstat(fd).st_size > 50_000:  # The optimizer's file.
            threading.Event().wait(0.2)
            ages.append(group.contexts[0].activity.beat().file_age_s)

    monkeypatch.setattr(os, "fsync", slow)
    monkeypatch.setattr("raydlio.rank.storage._SLOWEST_SYNC_BYTES_PER_S", 1000)
    group.all(save_after, 2)
    group.all(tasks.finish)
    assert ages == [0, 0]


def test_a_save_that_fails_in_the_background_fails_the_run(group, tmp_path, monkeypatch):
    def refuse():
        raise StorageError("the storage refuses")

    before_writing(monkeypatch, refuse)
    group.all(save_after, 2)
    with pytest.raises(StorageError, match="the storage refuses"):
        group.all(tasks.finish)
    assert markers(tmp_path) == []
    assert group.contexts[1].activity.beat().file == f"{tmp_path}/{HELD}"


def test_no_rank_returns_to_training_before_the_marker_is_written(group, tmp_path, monkeypatch):
    save = Marker.save
    monkeypatch.setattr(Marker, "save", lambda *given: (time.sleep(0.2), save(*given)))
    group.all(tasks.join_training, False)

    def markers_after_saving(context):
        save_after(context, 2)
        return markers(tmp_path)

    assert group.all(markers_after_saving) == [["2"], ["2"]]


def test_training_waits_for_the_copy_and_dcps_index_follows_all_files(tmp_path):
    keys = {"layout": "dcp", "background": True, "copy_bytes_per_s": "1MB/s", "scale": 0.01}
    group, workload = ThreadGroup(2), small({f"checkpoint.{k}": v for k, v in keys.items()})
    with Workspace("run").releasing(group) as workspace:
        folder = CheckpointFolder(layout_of(workload, 2), Location(str(tmp_path)), workspace)
        folder.open(
            group, plan := plan_checkpoint(workload, group.hosts), writing=True, loading=False
        )
        folder.prepare_saves(group, plan, ["global_epoch1_step2"])
        group.all(tasks.join_training, True)
        saved = group.all(tasks.after_epoch, 1, 2)
        assert max(each.pause_s for each in saved) >= plan.copy_bytes / 1e6 > 0.1
        assert not list(tmp_path.rglob(".metadata"))
        group.all(tasks.finish)
        folder.check_saves(group)
    assert len(list(tmp_path.rglob(".metadata"))) == 1
