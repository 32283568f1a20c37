import re

import pytest

from raydlio import Workload
from raydlio.compat.dlio.folder import DlioFolder, FolderLayout
from raydlio.compat.dlio.log import datagen_log
from raydlio.config.environment import Environment
from tests.support import field_commands as field
from tests.support.workloads import tiny


def test_the_reported_command_falls_back_on_the_preset(say, tmp_path):
    done = say(f"{field.DLIO} --what-if --json")
    assert (done.json["ranks"], done.json["steps_per_epoch"]) == (1, 218_925)
    assert done.json["results_dir"] == f"{tmp_path}/results/run1"
    assert done.json["data_dir"] == f"{tmp_path}/data/resnet50"
    assert "configs/dlio/workload/resnet50_h100.yaml does not exist" in done.stderr


def test_the_config_dir_wins_and_its_folders_are_relative_to_here(planned, tmp_path):
    folder = tmp_path / "configs/dlio/workload"
    folder.mkdir(parents=True)
    (folder / "resnet50_h100.yaml").write_text(
        "model: mine\ndataset: {data_folder: data/x}\nreader: {batch_size: 10}\n"
    )
    plan = planned(field.DLIO)
    assert (plan["steps_per_epoch"], plan["data_dir"]) == (7000, f"{tmp_path}/data/x")
    assert plan["rules"]["category"] == "INVALID"


@pytest.mark.parametrize(
    "words",
    [
        "-np 5 workload=unet3d_h100 ++workload.dataset.num_files_train=70",
        "--hosts a:3 b:2 workload=unet3d_h100 +workload.dataset.num_files_train=70",
        "workload=unet3d_h100 ++workload.dataset.num_files_train 70 --num-accelerators 5",
        "workload.dataset.num_files_train=70 hydra/job_logging=none -na 5 workload=unet3d_h100",
    ],
)
def test_ranks_and_overrides_come_in_any_order(planned, words):
    plan = planned(f"dlio {words}")
    assert (plan["ranks"], plan["steps_per_epoch"]) == (5, 2)


def test_the_workflow_chooses_the_job(planned):
    assert "steps_per_epoch" not in planned("dlio workload=unet3d_datagen")
    assert planned("dlio workload=llama3_8b -np 8")["checkpoint_bytes"] == 112_425_623_552


def test_the_results_go_where_hydra_puts_them(planned, tmp_path):
    def folder(words=""):
        return planned(f"dlio workload=unet3d_h100 {words}")["results_dir"]

    assert re.fullmatch(rf"{tmp_path}/hydra_log/unet3d/\d{{4}}(-\d\d){{5}}", folder())
    assert re.fullmatch(r"/r/unet3d/\d{4}", folder("hydra.run.dir=/r/${workload.model}/${now:%Y}"))
    assert folder("++hydra.run.dir=/r ++workload.output.folder=/o") == "/o"


@pytest.mark.parametrize(
    ("words", "said"),
    [
        ("", "no workload is given"),
        ("workload=bert_v1", "no preset is named bert_v1"),
        ("workload=unet3d_h100 ++workload.workflow.train=False", "nothing to do"),
        ("workload=unet3d_h100 ~workload.reader.batch_size", "deletes a key"),
        ("workload=unet3d_h100 ++hydra.run.dir=${x}", "cannot be filled in"),
        ("workload=unet3d_h100 ++hydra.output_subdir=../x", "a folder's name"),
    ],
)
def test_a_wrong_command_says_what_is_wrong(say, words, said):
    done = say(f"dlio {words} --what-if")
    assert done.status == 2 and said in done.stderr


@pytest.mark.parametrize(
    ("words", "hosts"),
    [
        ("-n 2", {"localhost": 2}),
        ("-H a:2", {"a": 2}),
        ("-host a:2,b:1", {"a": 2, "b": 1}),
        ("-hosts a", {"a": 1}),
        ("--host a,b -npernode 2 --mca btl tcp -bind-to none", {"a": 2, "b": 2}),
    ],
)
def test_mpiruns_flags_keep_their_meaning(planned, words, hosts):
    plan = planned(f"dlio {words} workload=resnet50_h100")
    assert {host["name"]: host["ranks"] for host in plan["hosts"]} == hosts


@pytest.mark.parametrize(
    ("name", "batch", "step_s"),
    [
        ("bert_v100", 48, 0.968),
        ("cosmoflow_v100", 1, 0.00936),
        ("default", 4, 1),
        ("dlrm", 1, 0.064296),
        ("megatron_deepspeed_LLNL -np 32", 16, 2.44),
        ("resnet50_tf", 64, 0.098),
        ("resnet50_v100", 64, 0.195),
        ("unet3d_a100_s3", 7, 0.636),
        ("unet3d_h100_s3", 7, 0.323),
        ("unet3d_v100", 4, 1.3604),
        ("unet3d_v100_s3", 4, 1.3604),
    ],
)
def test_dlios_own_training_jobs_are_known_by_name(planned, name, batch, step_s):
    workload = Workload.from_dict(planned(f"dlio workload={name}")["workload"])
    assert (workload.reader.batch_size, workload.train.computation_time.mean) == (batch, step_s)


@pytest.mark.parametrize(
    ("name", "split", "gib"),
    [
        ("llama_70b", (8, 4, 1), 911),
        ("llama_70b_zero3", (8, 1, 3), 911),
        ("llama_7b", (1, 1, 1), 88),
        ("llama_7b_zero3", (1, 1, 3), 88),
    ],
)
def test_dlios_own_checkpoint_jobs_save_the_whole_model(planned, name, split, gib):
    plan = planned(f"dlio -np 32 workload={name}")
    assert (plan["tensor"], plan["pipeline"], plan["zero_stage"]) == split
    assert round(plan["checkpoint_bytes"] / 2**30) == gib


def test_a_storage_root_that_does_not_place_the_checkpoints_gets_a_note(say, tmp_path):
    done = say("dlio -np 8 workload=llama3_8b ++workload.storage.storage_root=/mnt/fast --what-if")
    assert "storage_root" in done.stderr and f"{tmp_path}/checkpoints/llama_8b" in done.stderr


def test_the_bucket_in_front_of_the_checkpoint_folder_is_not_doubled(planned):
    keys = "storage.storage_type=s3 storage.storage_root=b checkpoint.checkpoint_folder=b/ck"
    words = " ".join(f"++workload.{key}" for key in keys.split())
    assert planned(f"dlio -np 8 workload=llama3_8b {words}")["checkpoint_folder"] == "s3://b/ck"


def test_several_copies_under_mpirun_are_refused(say, monkeypatch, tmp_path):
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "8")
    done = say(field.DLIO)
    assert done.status == 2 and "raydlio dlio -np 8" in done.stderr
    assert not (tmp_path / "results").exists()


@pytest.mark.parametrize("theirs", ["dlio.log", ".hydra/config.yaml", "0_output.json", "a.parquet"])
def test_an_output_folder_with_another_runs_files_is_not_written_over(tmp_path, theirs):
    def folder():
        layout = FolderLayout(
            parent=str(tmp_path), exact=True, config_name="a", config_folder=".hydra"
        )
        return DlioFolder(layout, tiny(), Environment())

    for _ in range(2):  # What raydlio's own data generation leaves is no obstacle.
        own = folder()
        assert own.path == str(tmp_path)
        own.describe(1, "completed", log=datagen_log(tiny(), 1, "start", "end", None))
        own.discard()
    if theirs.startswith(".hydra"):
        (tmp_path / "dlio.log").unlink()
    (tmp_path / theirs).write_text("DLIO's")
    assert folder().path.startswith(f"{tmp_path}/")
