import shlex
from pathlib import Path

import psutil
import pytest

from raydlio.rank import limits
from tests.support import field_commands as field

RUN = "training run -m resnet50 -g h100 -na 2 -cm 16"
V3 = "training unet3d run object -at b200 -na 1 -cm 16"


def test_the_s3_report_reads_the_bucket_of_its_env_file(planned, tmp_path):
    lines = ["export BUCKET='bench'", "STORAGE_LIBRARY=s3dlio", "AWS_SECRET_ACCESS_KEY=hunter2"]
    (tmp_path / ".env").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    plan = planned(field.S3_ON_THREE_HOSTS)
    assert plan["data_dir"] == "s3://bench/data/unet3d"
    assert plan["hosts"] == [{"name": name, "ranks": 1} for name in ("h1", "h2", "h3")]
    assert (plan["steps_per_epoch"], plan["min_num_files_train"]) == (2666, 54_931)
    assert plan["rules"]["category"] == "CLOSED"
    assert plan["results_dir"] == f"{tmp_path}/results/training/unet3d/run"
    assert "hunter2" not in str(plan)
    assert not (tmp_path / "results").exists()


def test_the_report_of_200_ranks_spreads_them_unevenly(planned):
    plan = planned(field.UNEVEN_HOSTS)
    assert [host["ranks"] for host in plan["hosts"]] == [34, 34, 33, 33, 33, 33]
    assert (plan["steps_per_epoch"], plan["min_num_files_train"]) == (1094, 57_489)
    assert (plan["data_dir"], plan["rules"]["category"]) == ("/mnt/data/resnet50", "INVALID")
    assert "the hosts run 33 to 34 accelerators" in plan["rules"]["reasons"][0]
    assert "checkpoint_folder" not in plan
    assert plan["results_dir"].startswith(f"{Path.home()}/mlperf_storage_results/")


def test_the_report_of_seven_ranks_gets_one_note_for_the_flags_of_mpi(say):
    done = say(f"{field.SEVEN_RANKS} --what-if --json")
    assert (done.json["steps_per_epoch"], done.json["samples_left_out"]) == (204, 4)
    assert done.json["workload"]["reader"]["odirect"] is True
    assert done.json["reading"]["reads_in_flight"] == 12
    assert "needs 24,500" in done.json["rules"]["reasons"][0]
    (line,) = [line for line in done.stderr.splitlines() if "--oversubscribe" in line]
    assert "--exec-type" in line


@pytest.mark.parametrize(
    "words",
    [
        "--params dataset.num_files_train=900 reader.read_threads=3",
        "--param dataset.num_files_train=900 --param reader.read_threads=3",
        "-p dataset.num_files_train 900 reader.read_threads 3",
        "--num-accel 2 --params=dataset.num_files_train=900 --params 'reader.read_threads = 3'",
    ],
)
def test_every_spelling_of_parameters_works(planned, words):
    plan = planned(f"{RUN} {words}")
    assert (plan["num_files_train"], plan["workload"]["reader"]["read_threads"]) == (900, 3)


@pytest.mark.parametrize(
    ("given", "meant"),
    [
        ("/d", "/d/resnet50"),
        ("/d/", "/d/resnet50"),
        ("/", "/resnet50"),
        ("/d/resnet50", "/d/resnet50"),
        ("/d/resnet50/", "/d/resnet50"),
        ("/d/my_unet3d", "/d/my_unet3d"),
        ("s3://b", "s3://b/resnet50"),
        ("null://", "null://"),
    ],
)
def test_the_model_is_added_to_the_data_dir(planned, given, meant):
    assert planned(f"{RUN} --data-dir {given}")["data_dir"] == meant


def test_data_that_mlpstorage_put_after_a_trailing_slash_is_found(planned, tmp_path):
    (tmp_path / "resnet50/resnet50/train").mkdir(parents=True)
    assert planned(f"{RUN} -dd resnet50/")["data_dir"] == f"{tmp_path}/resnet50/resnet50"


@pytest.mark.parametrize(
    ("variables", "data_dir", "meant"),
    [
        ("BUCKET=b", "data", "s3://b/data/unet3d"),
        ("BUCKET=s3://b/team/", "/data/unet3d", "s3://b/team/data/unet3d"),
        ("BUCKET=b", "s3://other/x", "s3://other/x/unet3d"),
        ("", "s3://other/x", "s3://other/x/unet3d"),
        ("BUCKET=b\nSTORAGE_URI_SCHEME=gs://", "data", "gs://b/data/unet3d"),
        ("BUCKET=/mnt/b\nSTORAGE_URI_SCHEME=direct", "data", "/mnt/b/data/unet3d"),
    ],
)
def test_the_bucket_and_the_data_dir_make_one_uri(planned, tmp_path, variables, data_dir, meant):
    (tmp_path / ".env").write_text(variables)
    assert planned(f"whatif {V3} -dd {data_dir}")["data_dir"] == meant


@pytest.mark.parametrize(
    "words",
    [
        "checkpointing run -m llama3-70b",
        "closed checkpointing run file --model llama3-70b",
        "closed checkpointing llama3-70b run file",
        "--json open checkpointing -m llama3-70b run -cm 8 file",
    ],
)
def test_each_form_of_checkpointing_plans_a_subset(planned, words):
    plan = planned(f"{words} -np 8 -cf /c -ncr 0 -rd /r")
    assert (plan["checkpoint_bytes"], plan["subset"]) == (122_300_821_504, True)
    assert (plan["num_checkpoints_write"], plan["num_checkpoints_read"]) == (10, 0)
    assert plan["checkpoint_folder"] == "/c/llama3-70b"
    assert plan["results_dir"] == "/r/checkpointing/llama3-70b"
    assert plan["rules"]["category"] == ("CLOSED" if words.startswith("check") else "OPEN")


def test_checkpoints_go_to_the_bucket(planned, monkeypatch):
    monkeypatch.setenv("BUCKET", "b")
    plan = planned("open checkpointing llama3-8b run object -cf ckpt")
    assert plan["checkpoint_folder"] == "s3://b/ckpt/llama3-8b"


def test_unet3d_saves_its_checkpoint_only_in_v2(planned):
    assert (
        planned("training run -m unet3d -g h100 -na 1 -cf /c")["checkpoint_folder"] == "/c/unet3d"
    )
    assert "checkpoint_folder" not in planned("open training unet3d run file -g b200 -na 1 -cf /c")


def test_datagen_writes_the_dataset_of_its_version(planned):
    assert planned("training datagen -m unet3d -np 2")["num_files_train"] == 168
    assert planned("open training unet3d datagen file -np 2")["num_files_train"] == 7200


def test_a_results_folder_that_mlpstorage_set_up_keeps_its_levels(planned, tmp_path, monkeypatch):
    (tmp_path / "mlperf-results.yaml").write_text("orgname: Acme\n")
    monkeypatch.setenv("MLPSTORAGE_RESULTS_DIR", str(tmp_path))
    plan = planned("closed training unet3d run file -g b200 -na 1 --systemname lab")
    assert plan["results_dir"] == f"{tmp_path}/closed/Acme/results/lab/training/unet3d/run"


def test_a_config_file_replaces_flags(planned, tmp_path):
    lines = ["hosts: [a, b]", "num_accelerators: 4", "data-dir: /d # here", "oversubscribe: True"]
    lines += ["output_dir: /o", "params:", "  dataset.num_files_train: 1e4"]
    (tmp_path / "c.yaml").write_bytes("\r\n".join(lines).encode("utf-8-sig"))
    plan = planned(f"{RUN} --hosts z -c c.yaml -p reader.read_threads=3")
    assert plan["hosts"] == [{"name": "a", "ranks": 2}, {"name": "b", "ranks": 2}]
    assert (plan["data_dir"], plan["num_files_train"]) == ("/d/resnet50", 10_000)
    assert plan["workload"]["reader"]["read_threads"] == 3


@pytest.mark.parametrize(
    ("line", "said"),
    [("data_dri: /d", "did you mean --data-dir"), ("loops: x", "invalid int"), ("open: 7", "open")],
)
def test_a_bad_config_file_is_refused_with_its_line(say, tmp_path, line, said):
    (tmp_path / "c.yaml").write_text(f"hosts: a\n{line}\n")
    done = say(f"{RUN} -c c.yaml --what-if")
    assert done.status == 2
    assert "c.yaml, line 2" in done.stderr and said in done.stderr


def test_configview_shows_the_workload_without_its_secrets(say):
    done = say(
        "training configview -m flux -na 1 -p storage.storage_options.secret_access_key=hunter2"
    )
    assert "    batch_size: 48\n" in done.stdout and "hunter2" not in done.stdout


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("vectordb run-search --host x", "no `vectordb` command"),
        ("closed vectordb run --dimension 3", "no `vectordb` command"),
        ("training", "expected datasize or datagen"),
        ("open training unet3d run -g b200 -na 1", "expected file or object"),
        ("training run -na 1", "no model"),
        ("training run -m llama3-8b -na 1", "not a training model"),
        ("checkpointing run -m llama3-8b", "--checkpoint-folder is missing"),
        ("training run -m unet3d -g h100", "--num-accelerators is missing"),
        (f"{RUN} --num-acelerators 2", "did you mean --num-accelerators"),
        (f"{RUN} --par=key=hunter2", "option: --par could match"),
        (f"{RUN} --hosts=a b", "stray word"),
        (f"{RUN} -p reader.read_thread=2", "Did you mean reader.read_threads"),
        (f"open {V3} -dd data", "BUCKET is not set"),
        (f"open {V3} -dd s3://b --o-direct", "cannot go with `object`"),
        ("open training unet3d run file -g b200 -na 1 -dd s3://b", "Say `object`"),
    ],
)
def test_a_wrong_command_says_what_is_wrong(say, line, said):
    done = say(f"{line} --what-if")
    assert (done.status, done.stdout) == (2, "")
    assert said in done.stderr


@pytest.mark.parametrize(
    ("model", "accelerators", "hosts", "memory_gib", "files"),
    [
        ("unet3d", 1, 1, 15, 3_500),
        ("unet3d", 7, 1, 256, 24_500),
        ("unet3d", 3, 3, 500, 54_931),
        ("resnet50", 200, 6, 256, 57_489),
        ("resnet50", 8, 2, 512, 38_326),
        ("cosmoflow", 16, 2, 128, 485_909),
    ],
)
def test_datasize_plan_and_the_check_agree(
    say, planned, model, accelerators, hosts, memory_gib, files
):
    size = f"-m {model} -g h100 -nc {hosts} -cm {memory_gib}"
    places = "--hosts 127.0.0.1 -dd '/my data' -cf c"
    done = say(f"training datasize {size} -ma {accelerators} {places}")
    assert f"Number of training files: {files}\n" in done.stdout
    assert say(f"plan {size} -na {accelerators} --json").json["min_num_files_train"] == files
    commands = [line for line in done.stdout.splitlines() if line.startswith("raydlio ")]
    datagen, run = (shlex.join(shlex.split(command)[1:]) for command in commands)
    for plan in (planned(datagen), planned(run)):
        assert (plan["num_files_train"], plan["data_dir"]) == (files, f"/my data/{model}")
    assert f"[CLOSED] the dataset has {files:,} files" in str(planned(run)["rules"]["reasons"])
    assert planned(run)["rules"]["category"] == "CLOSED" or accelerators % hosts
    fewer = planned(f"{run} dataset.num_files_train={files - 1}")["rules"]
    assert fewer["category"] == "INVALID" and f"needs {files:,}" in str(fewer["reasons"])


def test_datasize_and_plan_use_the_machines_memory_in_a_container_too(say, planned, monkeypatch):
    monkeypatch.setattr(limits, "cgroup_limits", lambda: limits.Limits(memory_bytes=2**28))
    size = say("closed training retinanet datasize -g b200 -ma 1 --json").json
    files = max(5 * psutil.virtual_memory().total // 322_957, 500 * 24)
    assert (size["num_files_train"], size["memory_measured"]) == (files, True)
    assert say("plan -m retinanet -g b200 -na 1 --json").json["min_num_files_train"] == files
    assert planned(size["commands"]["run"].removeprefix("raydlio"))["min_num_files_train"] == files


def test_the_size_of_checkpoints_is_given_by_rank(say, planned):
    size = say("checkpointing datasize -m llama3-8b -np 8 -cm 64 -cf /c --json").json
    assert size["bytes_by_rank"] == [12_045_637_632 + 2_007_565_312] * 8
    run = planned(size["commands"]["run"].removeprefix("raydlio"))
    assert run["checkpoint_bytes"] == size["checkpoint_bytes"] == 112_425_623_552


@pytest.mark.parametrize(
    ("given", "place"),
    [
        ("-p checkpoint.checkpoint_folder=/srv/saves", "/srv/saves"),
        ("-cf /srv/saves", "/srv/saves/unet3d"),
        ("-p checkpoint.checkpoint_folder=saves", "s3://bench/saves"),
    ],
)
def test_an_absolute_checkpoint_folder_stays_on_the_filesystem(planned, monkeypatch, given, place):
    monkeypatch.setenv("BUCKET", "bench")
    assert planned(f"open {V3} -p workflow.checkpoint=true {given}")["checkpoint_folder"] == place
