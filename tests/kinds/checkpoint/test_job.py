"""The whole checkpoint job, on real files, with threads for ranks."""

import errno
import itertools
import json
import os
import shutil
import tempfile
import threading

import pytest

import raydlio
from raydlio import ConfigError, DatasetError, StorageError, UsageError, Workload
from raydlio.kinds.checkpoint.choice import layout_of
from raydlio.kinds.checkpoint.recipe import MARKER_NAME
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from raydlio.output.terminal import summary
from raydlio.storage.base import partial_name
from raydlio.storage.posix import PosixStorage
from tests.support.checkpoints import codes, run_checkpoints, small
from tests.support.command import eventually
from tests.support.ranks import ThreadGroup

FIRST = "global_epoch1_step1"
OPTIMIZER = f"{FIRST}/zero_pp_rank_1_mp_rank_0_optim_states.pt"


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file())
    return {str(path.relative_to(folder)): path.read_bytes() for path in files}


@pytest.fixture
def saved(tmp_path):
    run_checkpoints(tmp_path, writes=1, reads=0)
    return tmp_path


@pytest.fixture
def dlios(tmp_path):
    """As torch.save leaves them: a little larger than the tensors."""
    (tmp_path / FIRST).mkdir()
    for rank in (0, 1):
        for file in layout_of(small(), 2).files(rank):
            (tmp_path / FIRST / file.name).write_bytes(b"PK" + bytes(file.size_bytes + 998))
    return tmp_path


@pytest.mark.parametrize("odirect", [False, True])
def test_what_is_planned_is_saved_and_loaded_from_storage(tmp_path, odirect):
    result = run_checkpoints(tmp_path, {"reader.odirect": odirect})
    files = {key: data for key, data in contents(tmp_path).items() if key.endswith(".pt")}
    assert len({data[8:64] for data in files.values()}) == len(files) == 2 * result.plan.files
    figures = result.checkpoint
    assert sum(map(len, files.values())) == 2 * figures.bytes
    assert [each.bytes for each in figures.saves + figures.loads] == [figures.bytes] * 4
    assert result.transfers["operation"].to_pylist() == ["save"] * 4 + ["load"] * 4
    assert codes(result) == []
    assert "2 loads of" in summary(result)
    marker = json.loads((tmp_path / FIRST / MARKER_NAME).read_text())
    assert (marker["bytes"], marker["hosts"]) == (figures.bytes, ["h1:2"])


@pytest.mark.parametrize(("zero_stage", "pipeline"), [(0, 2), (1, 2), (2, 1)])
def test_every_zero_stage_loads_what_another_host_saved(tmp_path, zero_stage, pipeline):
    changes = {
        "model.parallelism": {"zero_stage": zero_stage, "pipeline": pipeline},
        "checkpoint": {"recovery_rank_shift": True, "scale": 0.01},
    }
    result = run_checkpoints(tmp_path, changes, writes=1, group=ThreadGroup(2, 2))
    sizes = result.transfers["bytes"].to_pylist()
    assert sizes[4:] == sizes[2:4] + sizes[:2] != sizes[:4]
    assert "scaled" in codes(result)
    assert result.checkpoint.scale == 0.01


def test_no_marker_and_no_time_until_the_last_rank_has_finished(tmp_path, monkeypatch):
    write, seen = PosixStorage.write, []

    def late(storage, key, chunks, **options):
        if key == OPTIMIZER:
            eventually((tmp_path / OPTIMIZER.replace("rank_1", "rank_0")).exists)
            threading.Event().wait(0.3)
            seen.append((tmp_path / FIRST / MARKER_NAME).exists())
        return write(storage, key, chunks, **options)

    monkeypatch.setattr(PosixStorage, "write", late)
    (save,) = run_checkpoints(tmp_path, writes=1, reads=0).checkpoint.saves
    assert seen == [False]
    assert save.duration_s > 0.3
    assert (tmp_path / FIRST / MARKER_NAME).exists()


@pytest.mark.parametrize("fsync", [False, True])
def test_fsync_is_called_or_its_absence_is_said(tmp_path, monkeypatch, fsync):
    synced = []
    monkeypatch.setattr(os, "fsync", lambda fd: synced.append(os.fstat(fd).st_size))
    result = run_checkpoints(tmp_path, {"checkpoint.fsync": fsync}, writes=1, reads=0)
    assert synced.count((tmp_path / OPTIMIZER).stat().st_size) == 2 * fsync
    assert codes(result) == ([] if fsync else ["unsynced"])


def test_checkpoints_saved_without_fsync_still_load_from_storage(tmp_path):
    result = run_checkpoints(tmp_path, {"checkpoint.fsync": False}, writes=1, group=ThreadGroup(1))
    assert codes(result) == ["unsynced"]


def test_a_load_from_the_page_cache_says_so(tmp_path):
    result = run_checkpoints(tmp_path, {"reader.evict": False}, writes=1)
    assert codes(result) == ["page_cache"]


@pytest.mark.parametrize(("hosts", "expected"), [((1, 1), []), ((2, 1), ["cache_unknown"])])
def test_a_filesystem_that_does_not_tell_needs_a_full_shift(tmp_path, monkeypatch, hosts, expected):
    monkeypatch.setattr(PosixStorage, "caching", lambda storage: "unknown")
    changes = {"checkpoint.recovery_rank_shift": True}
    assert (
        codes(run_checkpoints(tmp_path, changes, writes=1, group=ThreadGroup(*hosts))) == expected
    )


@pytest.mark.parametrize("filesystem", ["lustre", "gpfs", "wekafs"])
def test_o_direct_rules_out_a_parallel_filesystems_cache(tmp_path, monkeypatch, filesystem):
    monkeypatch.setattr("raydlio.storage.posix.filesystem_of", lambda path: filesystem)
    assert codes(run_checkpoints(tmp_path / "a", writes=1)) == ["cache_unknown"]
    assert codes(run_checkpoints(tmp_path / "b", {"reader.odirect": True}, writes=1)) == []


def test_a_folder_in_memory_says_so():
    with tempfile.TemporaryDirectory(dir="/dev/shm") as folder:
        assert codes(run_checkpoints(folder, writes=1)) == ["page_cache"]


def test_null_saves_and_has_nothing_to_load():
    result = run_checkpoints("null://", group=ThreadGroup(1, 1))
    assert (len(result.checkpoint.saves), result.checkpoint.load_bytes_per_s) == (2, None)
    assert codes(result) == ["null_storage"]


def test_the_time_between_checkpoints_is_slept_and_not_counted(tmp_path):
    changes = {"checkpoint": {"time_between_checkpoints": 0.2, "scale": 0.001}}
    rows = run_checkpoints(tmp_path, changes, group=ThreadGroup(1)).transfers.to_pylist()
    for before, after in itertools.pairwise(rows):
        assert after["started_unix_s"] - before["started_unix_s"] - before["own_s"] >= 0.2


def test_a_later_run_loads_without_writing(saved):
    before = contents(saved)
    result = run_checkpoints(saved, writes=0, reads=1)
    assert (result.checkpoint.saves, len(result.checkpoint.loads)) == ((), 1)
    assert codes(result) == []
    assert contents(saved) == before


def test_a_changed_byte_is_named(saved):
    with (saved / OPTIMIZER).open("r+b") as file:
        file.seek(5_120_100)
        byte = file.read(1)[0]
        file.seek(-1, os.SEEK_CUR)
        file.write(bytes([byte ^ 1]))
    with pytest.raises(DatasetError, match=f"{OPTIMIZER}: the bytes at offset 5,120,000 are not"):
        run_checkpoints(saved, writes=0, reads=1)


def test_a_file_left_from_another_run_is_found(saved):
    stale = (saved / OPTIMIZER).read_bytes()
    run_checkpoints(saved, writes=1, reads=0)
    (saved / OPTIMIZER).write_bytes(stale)
    with pytest.raises(DatasetError, match="are not those saved"):
        run_checkpoints(saved, writes=0, reads=1)


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda folder: os.truncate(folder / OPTIMIZER, 1000), "has 1,000 bytes"),
        (lambda folder: (folder / OPTIMIZER).unlink(), "optim_states.pt is missing on h1"),
        (lambda folder: (folder / FIRST / MARKER_NAME).unlink(), "is unfinished"),
        (lambda folder: (folder / FIRST / MARKER_NAME).write_text("[]"), "json is damaged"),
        (lambda folder: shutil.rmtree(folder / FIRST), "step1 is missing"),
        (shutil.rmtree, "no such folder"),
    ],
)
def test_an_incomplete_checkpoint_is_not_loaded(saved, damage, message):
    damage(saved)
    with pytest.raises(UsageError, match=message):
        run_checkpoints(saved, writes=0, reads=1)


def test_a_checkpoint_of_another_layout_is_not_loaded(saved):
    with pytest.raises(DatasetError, match="ranks is 2 there and 3 here"):
        run_checkpoints(saved, writes=0, reads=1, group=ThreadGroup(3))


def test_dlios_checkpoints_load_by_size(dlios):
    result = run_checkpoints(dlios, writes=0, reads=1)
    assert result.checkpoint.loads[0].bytes == result.checkpoint.bytes + 4 * 1000
    assert codes(result) == ["content_unchecked"]
    with pytest.raises(DatasetError, match="bytes are expected"):
        run_checkpoints(dlios, {"model.num_layers": 3}, writes=0, reads=1)


def test_dlios_checkpoints_are_not_overwritten(dlios):
    before = contents(dlios)
    with pytest.raises(DatasetError, match="exists, and raydlio did not write it"):
        run_checkpoints(dlios)
    assert contents(dlios) == before


@pytest.mark.parametrize("text", ["", "somebody's own"])
def test_a_marker_does_not_make_a_replaced_file_raydlios(saved, text):
    (saved / OPTIMIZER).write_text(text)
    before = contents(saved)
    with pytest.raises(DatasetError, match=f"{OPTIMIZER} exists"):
        run_checkpoints(saved)
    assert contents(saved) == before


def test_a_file_that_appears_during_the_run_is_not_overwritten(tmp_path):
    group, late = ThreadGroup(2), tmp_path / OPTIMIZER.replace("step1", "step2")
    group.observer.note = lambda text: (late.parent.mkdir(), late.write_text("mine"))
    with pytest.raises(StorageError, match="has appeared since this run began"):
        run_checkpoints(tmp_path, group=group)
    assert late.read_text() == "mine"


def test_a_second_run_replaces_only_raydlios_own_files(saved):
    others = {
        f"{FIRST}/notes.txt": b"notes",
        f"{FIRST}/copy.pt": (saved / OPTIMIZER).read_bytes()[:4096],
    }
    for key, data in others.items():
        (saved / key).write_bytes(data)
    (saved / FIRST / partial_name()).write_text("left by an interrupted run")
    run_checkpoints(saved, writes=1, group=ThreadGroup(1))
    after = {key: data for key, data in contents(saved).items() if not key.startswith(".raydlio/")}
    ours = {MARKER_NAME, *(file.name for file in layout_of(small(), 1).files(0))}
    assert after.keys() == others.keys() | {f"{FIRST}/{name}" for name in ours}
    assert others.items() <= after.items()


def test_space_is_checked_for_all_checkpoints_before_anything_is_removed(saved, monkeypatch):
    size = raydlio.plan(small(), num_processes=2).checkpoint_bytes
    before = contents(saved)
    monkeypatch.setattr(PosixStorage, "free_bytes", lambda storage: size)
    with pytest.raises(StorageError, match=r"saving 3 checkpoints of .* has room for"):
        run_checkpoints(saved, writes=3)
    assert contents(saved) == before
    assert len(run_checkpoints(saved, writes=2, reads=0).checkpoint.saves) == 2


def test_a_full_disk_leaves_an_unfinished_checkpoint_that_the_next_run_replaces(saved):
    write = PosixStorage.write

    def filling(storage, key, chunks, **options):
        def until_full():
            yield next(chunks)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

        return write(storage, key, until_full() if key == OPTIMIZER else chunks, **options)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(PosixStorage, "write", filling)
        with pytest.raises(StorageError, match=f"{OPTIMIZER}: No space left on device\nFree some"):
            run_checkpoints(saved)
    with pytest.raises(DatasetError, match="is unfinished"):
        run_checkpoints(saved, writes=0, reads=1)
    assert len(run_checkpoints(saved, writes=1).checkpoint.loads) == 1


def test_each_host_may_have_its_own_disk_but_not_with_the_rank_shift(tmp_path):
    def run(changes=None, **counts):
        return run_checkpoints(tmp_path, changes, group=ThreadGroup(1, 1, own_disks=True), **counts)

    for _ in range(2):
        run(writes=1)
    assert (tmp_path / "h2" / OPTIMIZER).exists()
    assert not (tmp_path / "h1" / OPTIMIZER).exists()
    assert codes(run(writes=0, reads=1)) == []
    with pytest.raises(UsageError, match="h2 does not see what h1 writes"):
        run({"checkpoint.recovery_rank_shift": True})


def test_fewer_ranks_than_the_full_job_say_that_they_are_a_subset():
    group = ThreadGroup(2)
    result = run_checkpoints("null://", {"model.parallelism.data": 8}, group=group)
    assert "subset mode" in group.observer.notes[0]
    assert "a subset of 2 of its 8 ranks" in summary(result)


def test_fewer_saves_alone_also_mean_fewer_loads():
    preset = Workload.preset("llama3-8b")
    reads = [
        CheckpointSettings(preset, num_checkpoints_write=n).chosen.checkpoint.num_checkpoints_read
        for n in (3, 0, 12)
    ]
    assert reads == [3, 10, 10]


@pytest.mark.parametrize(
    ("writes", "reads", "message"),
    [
        (1, 2, "cannot load 2 checkpoints after saving 1"),
        (0, 0, "neither saves nor loads"),
        (0, 1, "keeps no checkpoint"),
        (-5, 1, "--num-checkpoints-write must be at least -1"),
    ],
)
def test_impossible_counts_are_refused_before_anything_starts(writes, reads, message):
    with pytest.raises(ConfigError, match=message):
        raydlio.checkpoint(
            small(),
            num_processes=2,
            checkpoint_folder="null://",
            num_checkpoints_write=writes,
            num_checkpoints_read=reads,
        )
