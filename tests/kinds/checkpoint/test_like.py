"""`--like`: a checkpoint of the user's gives the files and their sizes, and is only read."""

import os
import pickle
from contextlib import ExitStack

import pytest

import raydlio
from raydlio import UsageError
from raydlio.kinds.checkpoint.dcp_index import read_index
from raydlio.kinds.checkpoint.recipe import MARKER_NAME
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from raydlio.storage.posix import PosixStorage
from tests.support.checkpoints import run_with, small

FIRST = "global_epoch1_step1"
FILES = {
    "model-00001-of-00002.safetensors": 30_000,
    "model-00002-of-00002.safetensors": 20_001,
    "trainer state.json": 5,
    "global_step7/mp_rank_00_model_states.pt": 50_000,
    **{f"global_step7/zero_pp_rank_{r}_mp_rank_00_optim_states.pt": 70_000 + r for r in range(3)},
}


def make(folder, files=FILES):
    for name, size in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(b"u" * size)
    return folder


def sizes(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != MARKER_NAME)
    return {str(path.relative_to(folder)): path.stat().st_size for path in files}


def state(folder):
    return {path: path.stat().st_mtime_ns for path in (folder, *folder.rglob("*"))}


def test_it_saves_the_same_files_and_leaves_the_original_alone(tmp_path):
    before = state(mine := make(tmp_path / "step-7"))
    result = run_with(tmp_path, like=mine, num_checkpoints_write=1)
    assert sizes(tmp_path / FIRST) == FILES
    assert state(mine) == before
    assert (result.plan.ranks, result.plan.fsync, result.plan.like) == (3, True, str(mine))
    # All three ranks read the one file of weights that has a rank in its name.
    assert result.checkpoint.loads[0].bytes == sum(FILES.values()) + 2 * 50_000


def test_a_later_run_removes_those_files_and_no_other(tmp_path):
    run_with(out := tmp_path / "out", like=make(tmp_path / "mine"), num_checkpoints_write=1)
    make(out / FIRST, {"notes.txt": 0, "trainer state.json": 600})
    run_with(out, workload=small({"checkpoint.scale": 0.01}), num_processes=1)
    left = {name for name in sizes(out / FIRST) if not name.startswith("zero_pp")}
    assert left == {"notes.txt", "trainer state.json"}


def test_clean_removes_them_with_their_folders(tmp_path, cluster):
    run_with(out := tmp_path / "out", like=make(tmp_path / "mine"), num_checkpoints_write=1)
    raydlio.clean(out)
    assert list(out.iterdir()) == []


@pytest.mark.parametrize("place", ["mine", "mine/below", "link/below"])
def test_a_checkpoint_folder_inside_it_is_refused(tmp_path, place):
    before = state(mine := make(tmp_path / "mine"))
    (tmp_path / "link").symlink_to(mine)
    with pytest.raises(UsageError, match="would go to"):
        run_with(tmp_path / place, like=mine)
    assert state(mine) == before


def test_it_is_refused_where_the_run_would_replace_it(tmp_path):
    run_with(tmp_path, workload=small({"checkpoint.scale": 0.01}), num_processes=1)
    with pytest.raises(UsageError, match="has the name of a checkpoint that a run saves"):
        run_with(tmp_path, like=tmp_path / FIRST)


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"empty": 0}, "holds no data"),
        ({"checkpoint-5/a.pt": 9, "checkpoint-10/a.pt": 9}, "holds several checkpoints"),
    ],
)
def test_what_is_not_one_checkpoint_is_refused(tmp_path, files, message):
    with pytest.raises(UsageError, match=message):
        CheckpointSettings(like=make(tmp_path, files)).completed(ExitStack())


def test_an_index_runs_no_code_and_one_that_is_not_understood_is_noted(tmp_path):
    class MakesFolder:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "made"),)

    content = pickle.dumps(MakesFolder())
    assert read_index(content) is None
    (make(tmp_path / "mine", {"__0_0.distcp": 9000}) / ".metadata").write_bytes(content)
    original = CheckpointSettings(like=tmp_path / "mine").completed(ExitStack()).like
    assert "saved and read whole" in original.notes[0]
    assert not (tmp_path / "made").exists()


def test_a_name_that_leads_out_of_the_folder_is_refused(tmp_path, monkeypatch):
    monkeypatch.setattr(PosixStorage, "list", lambda self, folder="": iter(["a/../../x.pt"]))
    with pytest.raises(UsageError, match="would lead out of"):
        run_with(tmp_path, like=make(tmp_path / "step-7"))
