"""v3's flags and places, and the verdict by edition. Nothing here starts a cluster."""

import shlex
import threading

import pytest

import raydlio
from raydlio import Workload
from raydlio.compat.mlpstorage import rules as editions
from raydlio.compat.mlpstorage.command import read_command
from raydlio.compat.mlpstorage.rules import Edition
from raydlio.errors import UsageError

T = "closed training unet3d run file -at b200 -na 1 -cm 1 -dd d"
C = "closed checkpointing llama3-8b run"
V2 = "training run -m resnet50 -g h100 -na 1 -cm 1 -dd d"
V2_UNET = "training run -m unet3d -g h100 -na 1 -cm 1 -p dataset.num_files_train=3500"
V2_SUBSET = "checkpointing run -m llama3-405b -np 8 -cf ck"


@pytest.mark.parametrize(
    ("line", "category", "said"),
    [
        (f"{T} --skip-fs-separation-gate --quiet --skip-ssh-check", "CLOSED", "rules of v3"),
        (T.replace("unet3d", "retinanet").replace("b200", "mi355"), "CLOSED", "rules of v3"),
        (T.replace("unet3d", "resnet50").replace("b200", "h100"), "INVALID", "not resnet50"),
        (T.replace("b200", "h100"), "INVALID", "not unet3d on h100"),
        (T.replace("unet3d", "flux"), "INVALID", "not flux"),
        (f"{T} -na 2 -s a b", "CLOSED", "rules of v3"),
        (f"{T.replace('unet3d', 'retinanet')} -na 3 -s a:2 b:1", "INVALID", "3.3.6"),
        (f"{T} -cm 100 -nc 3", "INVALID", "10,986 files"),
        (f"{T} -p profiling.profiler=none", "INVALID", "no override of profiling"),
        (f"{T} -p storage.storage_library=minio", "INVALID", "no override of storage"),
        (f"{T} -p storage.storage_options.storage_library=minio", "CLOSED", "rules of v3"),
        (T.replace("-dd d", "-p dataset.data_folder=d"), "INVALID", "--data-dir is not given"),
        (f"{T} -rd d", "INVALID", "3.4.1"),
        (f"{V2} -p reader.transfer_size=0 workflow.train=true", "CLOSED", "transfer_size=0"),
        (f"{V2} -p profiling.profiler=none", "INVALID", "v2 allows no override of profiling"),
        (f"{V2} -p dataset.skip_listing=true", "INVALID", "v2 allows no override of dataset"),
        (f"{V2} -p storage.storage_options.prefetch_window=8", "INVALID", "v2 allows no"),
        (f"{V2} --o-direct", "INVALID", "only for unet3d"),
        (f"{V2} -na 2 -s a b", "CLOSED", "suffice"),
        (f"{V2} -na 3 -s a b", "INVALID", "the hosts run 1 to 2 accelerators"),
        (f"{V2_UNET} reader.odirect=true -cf ck", "CLOSED", "odirect=True is allowed"),
        (V2_UNET, "INVALID", "must save a checkpoint"),
        (f"{V2_UNET} workflow.checkpoint=false -cf ck", "INVALID", "turned off"),
        ("training run -m retinanet -g b200 -na 1 -cm 1", "INVALID", "v2's commands take"),
        (f"{C} file -np 8 -cf ck --checkpoint-subset -at mi355", "CLOSED", "rules of v3"),
        (f"{C} file -np 8 -cf ck -at h100", "INVALID", "not h100"),
        (f"{C} file -np 8 -cf ck -s a b", "OPEN", "4.6.2"),
        (f"{C} file -np 8 -cf ck -s a b c d", "INVALID", "4.6.2"),
        ("closed checkpointing llama3-70b run file -np 64 -cf ck", "CLOSED", "full job"),
        ("closed checkpointing llama3-70b run file -np 8 -cf ck", "OPEN", "4.6.1"),
        ("closed checkpointing llama3-70b run file -np 8 -cf ck --subset", "INVALID", "4.3.5"),
        ("closed checkpointing llama3-70b run file -np 8 -cf ck -at a100", "INVALID", "640 GB"),
        ("closed checkpointing llama3-405b run file -np 8 -cf ck", "INVALID", "4.6.4"),
        (f"{C} file -np 8 -p checkpoint.checkpoint_folder=ck", "INVALID", "4.4.1"),
        (f"{C} file -np 8 -cf ck -ncw 2", "OPEN", "CLOSED takes 10"),
        (f"{V2_SUBSET} -ncr 0", "CLOSED", "subset"),
        (f"{V2_SUBSET} -s a b", "OPEN", "a host runs 4"),
        (f"{V2_SUBSET} -s a b c d", "INVALID", "a host runs 2"),
        (f"{V2_SUBSET} -ncw 2", "INVALID", "as does v2's OPEN"),
    ],
)
def test_the_verdict_is_that_of_the_commands_edition(say, planned, line, category, said):
    rules = planned(line)["rules"]
    assert rules["category"] == category and said in str(rules["reasons"])
    strict = say(f"{line} --closed --strict --what-if")
    assert strict.status == (0 if category == "CLOSED" else 2)


def test_a_mount_that_hangs_is_not_taken_for_a_separate_one(monkeypatch, tmp_path):
    released = threading.Event()
    monkeypatch.setattr(editions, "_LOOKUP_TIMEOUT_S", 0.01)
    monkeypatch.setattr(editions, "device_of", lambda path: released.wait())
    found = dict(Edition(version=3, accelerator="b200").filesystem_findings(str(tmp_path), "/r"))
    released.set()
    assert "did not answer" in found["INVALID"]


def test_v3_sizes_the_dataset_for_the_real_memory():
    workload = Workload.preset("unet3d", "b200")
    plan = raydlio.plan(workload, num_accelerators=1, client_host_memory_in_gb=1)
    edition = Edition(version=3, accelerator="b200", stated_memory_bytes=2**30, tested_folder="d")
    assert "INVALID" not in dict(edition.findings(workload, plan, 128 * 2**30))
    assert "9,375 files" in dict(edition.findings(workload, plan, 256 * 2**30))["INVALID"]


def test_results_on_the_filesystem_under_test_are_invalid(say, planned, tmp_path):
    assert "same filesystem" in say(f"{T} -rd r --what-if").stderr
    (tmp_path / "d/unet3d").mkdir(parents=True)
    assert "same filesystem" in planned(f"{T} -rd r")["rules"]["reasons"][0]
    assert planned(f"{T} -rd /proc/r")["rules"]["category"] == "CLOSED"
    assert say(f"{T} -rd r --strict").status == 2
    assert (
        planned(f"{T} -rd r --strict --skip-fs-separation-gate")["rules"]["category"] == "INVALID"
    )


@pytest.mark.parametrize(
    "line",
    [
        f"{C} file -np 8 -cf ck -ncw 2 --strict",
        f"{C} file -np 8 -cf ck -ncw 2 -ncr 3",
        f"{C} file -np 8 -cf nosuch://x/y",
        f"{T} --loops 0",
        f"{T} --env-file none",
        f"{T} -rd null://",
        f"{T} -rd nosuch://x",
        "training run -m unet3d -g h100 -na 1 -dd nosuch://x/y",
        "training datagen -m unet3d -np 1 -dd nosuch://x/y",
    ],
)
def test_what_if_refuses_what_the_run_refuses(say, line):
    shown, run = say(f"{line} --what-if"), say(line)
    assert (shown.status, shown.stderr) == (2, run.stderr) and run.status == 2


@pytest.mark.parametrize(
    ("words", "sent"),
    [
        ('--mpi-params "-x FOO"', ["FOO"]),
        ('--mpi-params="--mca btl tcp -x FOO -x UNSET_1"', ["FOO"]),
        ('--mpi-params "-genv FOO=1" "-genv BAR 2" -x BAR=3', ["FOO=1", "BAR=2", "BAR=3"]),
        ("--mpi-params=-x --mpi-params \"A='b c'\"", ["A=b c"]),
        ('--mpi-params "--oversubscribe \'"', []),
    ],
)
def test_the_variables_of_mpi_params_are_sent(monkeypatch, words, sent):
    monkeypatch.setenv("FOO", "x")
    first, *rest = shlex.split(f"{T} {words}")
    arguments = read_command(first, rest)[1]
    assert arguments.env == sent and not hasattr(arguments, "mpi_params")


def test_in_v3_a_typed_flag_beats_the_config_file(planned, tmp_path):
    params = "params: {reader: {read_threads: 2, prefetch_size: 1}}"
    (tmp_path / "c.yaml").write_text(f"num_accelerators: 4\nhosts: [a]\n{params}")
    for line, wanted in ((T, (1, 3)), (V2, (4, 2))):
        plan = planned(f"{line} -c c.yaml -p reader.read_threads=3")
        reader = plan["workload"]["reader"]
        assert (plan["ranks"], reader["read_threads"]) == wanted
        assert (plan["hosts"][0]["name"], reader["prefetch_size"]) == ("a", 1)


def test_checkpoints_are_where_the_command_says(say, planned, monkeypatch):
    monkeypatch.setenv("BUCKET", "b")
    training = "training run -m unet3d -g h100 -na 1 --object -dd d -cf /mnt/ck"
    assert planned(training)["checkpoint_folder"] == "/mnt/ck/unet3d"
    for folder, key in (("b/ck", "ck/"), ("b", ""), ("bb/ck", "bb/ck/")):
        assert planned(f"{C} object -cf {folder}")["checkpoint_folder"] == f"s3://b/{key}llama3-8b"
    for folder in ("/mnt/ck", "file:///mnt/ck"):
        done = say(f"{C} object -cf {folder} --what-if")
        assert done.status == 2 and "says `object`, but --checkpoint-folder" in done.stderr


@pytest.mark.parametrize("hosts", ["-nc 3", "-s a b c"])
def test_datasize_counts_hosts_that_get_no_rank(say, hosts):
    size = say(f"training datasize -m unet3d -g h100 -ma 1 {hosts} -cm 256 --json").json
    assert size["num_files_train"] == 5 * 3 * 256 * 2**30 // 146_600_628


def test_datasize_asks_each_host_under_its_login(say, monkeypatch):
    def refuse(launch):
        raise UsageError(" ".join(host.login for host in launch.named_hosts))

    monkeypatch.setattr("raydlio.compat.mlpstorage.datasize.session", refuse)
    said = say("training datasize -m unet3d -g h100 -ma 2 -s bench@a b").stderr
    assert "error: bench@a b\n" in said


def test_datasize_says_what_would_make_its_run_invalid(say):
    line = "training datasize -m unet3d -g h100 -cm 8 -dd d -s a b"
    said = say(f"{line} -ma 3").stderr
    assert "Add --checkpoint-folder" in said and "same number of accelerators" in said
    assert say(f"{line} -ma 2 -cf ck").stderr == ""


def test_a_stray_host_is_told_how_to_write_hosts(say):
    done = say("closed training unet3d datasize --hosts=a b -cm 8 -ma 2 -at b200")
    assert done.status == 2 and "--hosts=a,b" in done.stderr


def test_version(say):
    assert say("version").stdout == f"raydlio {raydlio.__version__}\n"


def test_init_sets_up_only_a_folder_of_its_own(say, planned, tmp_path):
    assert say("init Acme r").status == say("init Acme r").status == 0
    assert planned(f"{T} -rd r -sn A")["results_dir"].startswith(f"{tmp_path}/r/closed/Acme/")
    refusals = {"acme r": "for Acme", "Acme .": "not empty", "a/b x": "letters", "A x/y": "parent"}
    for words, said in refusals.items():
        done = say(f"init {words}")
        assert done.status == 2 and said in done.stderr
    assert [path.name for path in tmp_path.iterdir()] == ["r"]
