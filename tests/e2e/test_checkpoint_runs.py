"""Checkpointing on Ray: across hosts, on S3, and during training."""

import json
from pathlib import Path

import pyarrow.parquet as pq
import pytest

import raydlio
from raydlio.output.terminal import summary
from tests.support.checkpoints import SMALL, codes, small
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.workloads import tiny


def test_two_hosts_load_each_others_files_and_a_damaged_one_fails(cluster, raydlio_cli, tmp_path):
    command = ["checkpoint", "--model", "llama3-405b", "--hosts", "h1,h2", "-np", 2, "-cf", "saved"]
    command += ["--json", "--params", "checkpoint.scale=0.0005"]
    command += ["checkpoint.recovery_rank_shift=true", "checkpoint.time_between_checkpoints=0"]
    done = raydlio_cli(*command, "-ncw", 2)
    assert done.status == 0, done.stderr
    assert "subset mode" in done.stderr
    result, folder = done.json, Path(done.json["results_path"])
    assert result == json.loads((folder / "result.json").read_text())
    assert (result["status"], result["plan"]["rank_shift"]) == ("completed", 1)
    assert {warning["code"] for warning in result["warnings"]} - {"client_bound"} == {"scaled"}
    figures, files = result["checkpoint"], list((tmp_path / "saved").glob("*step2/*.pt"))
    assert figures["bytes"] == sum(path.stat().st_size for path in files)
    assert min(figures["save_bytes_per_s"], figures["load_bytes_per_s"]) > 0
    assert len(pq.read_table(folder / "transfers.parquet")) == 2 * (2 + 2)

    damaged = tmp_path / "saved/global_epoch1_step2/layer_1-model_0_model_states.pt"
    damaged.write_bytes(bytes(damaged.stat().st_size))
    done = raydlio_cli(*command, "-ncw", 0, "-ncr", 2)
    assert (done.status, done.json["status"]) == (1, "failed")
    assert f"{damaged}: the bytes at offset 0 are not those saved" in done.stderr
    assert [(each["rank"], each["host"]) for each in done.json["error"]["ranks"]] == [(1, "h2")]
    figures = done.json["checkpoint"]
    assert (len(figures["loads"]), figures["load_bytes_per_s"]) == (1, None)


def test_s3_takes_a_checkpoint_in_parts_and_a_second_run(cluster, s3_server):  # noqa: F811
    bucket = s3_server.new_bucket()
    for ranks in (2, 1):
        result = raydlio.checkpoint(
            small({"checkpoint.fsync": False}),
            num_processes=ranks,
            checkpoint_folder=f"s3://{bucket}/run",
            num_checkpoints_write=1,
            env=s3_server.env | {"S3DLIO_MULTIPART_PART_SIZE_MB": "5"},
            progress=False,
        )
        assert result.checkpoint.loads[0].bytes == result.plan.checkpoint_bytes
        assert codes(result) == []
        listing = s3_server.request("GET", bucket, query="list-type=2")
        assert listing.count(b"<Key>") == result.plan.files + 2  # The marker, and a record.


def test_dcp_on_s3_restores_on_more_ranks_and_can_be_the_pattern(cluster, s3_server):  # noqa: F811
    root = f"s3://{s3_server.new_bucket()}"
    given = {"num_checkpoints_write": 1, "env": s3_server.env, "progress": False, "probe": False}
    result = raydlio.checkpoint(
        small(),
        layout="dcp",
        num_processes=2,
        restore_processes=3,
        checkpoint_folder=f"{root}/a",
        **given,
    )
    size_bytes = result.plan.checkpoint_bytes
    assert result.checkpoint.loads[0].bytes == pytest.approx(2 * size_bytes, rel=0.01)
    assert codes(result) == []
    like = f"{root}/a/global_epoch1_step1"
    result = raydlio.checkpoint(like=like, checkpoint_folder=f"{root}/b", **given)
    assert (result.plan.ranks, result.checkpoint.saves[0].bytes) == (2, size_bytes)


@pytest.mark.parametrize(
    ("schedule", "saves"),
    [
        ({"checkpoint_after_epoch": 2}, ["2_step7"]),
        ({"steps_between_checkpoints": 4}, ["1_step4", "2_step4"]),
        ({"background": True}, ["1_step7", "2_step7"]),
    ],
)
def test_training_saves_on_schedule_and_reports_the_cost(cluster, tmp_path, schedule, saves):
    workload = tiny(
        model=SMALL["model"],
        workflow={"checkpoint": True},
        train={"epochs": 2},
        checkpoint={"fsync": True, **schedule},
    )
    result = raydlio.run(
        workload, data_dir="null://", num_accelerators=2, checkpoint_folder="saved", progress=False
    )
    figures, names = result.checkpoint, [f"global_epoch{name}" for name in saves]
    assert [save.name for save in figures.saves] == names
    assert sorted(path.parent.name for path in tmp_path.glob("saved/global*/*.json")) == names
    assert {save.bytes for save in figures.saves} == {figures.bytes}
    assert 0 < figures.au_with_pauses_percent < result.train.au_percent
    paused = {row["step"] for row in result.steps.to_pylist() if row["checkpoint_s"]}
    assert paused == ({4} if "steps_between_checkpoints" in schedule else set())
    if figures.background:
        assert 0 < figures.last_wait_s <= figures.pause_s
        assert figures.steps_beside_saves is not None
    else:
        assert figures.pause_s > 0.5 * sum(save.duration_s for save in figures.saves)
    assert "Pauses" in summary(result) and result.train.busy_percent < result.train.au_percent


def test_a_checkpoint_folder_that_training_would_not_use_says_so(raydlio_cli):
    done = raydlio_cli(
        "run", "-m", "unet3d", "-dd", "null://", "-cf", "saved", "-na", 1, "--what-if"
    )
    assert done.status == 0
    assert "--checkpoint-folder does nothing without" in done.stderr
