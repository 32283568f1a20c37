"""The reported commands, shrunk and run for real, and the files that they leave."""

import csv
import json
import re
import shlex
from datetime import datetime
from statistics import fmean

import psutil
import pytest
import yaml

from raydlio import Workload
from tests.support import field_commands as field
from tests.support.command import Running
from tests.support.workloads import write_dataset

SMALL = {
    "dataset.num_files_train": 100,
    "dataset.record_length_bytes": 4096,
    "dataset.record_length_bytes_stdev": 0,
    "train.computation_time": 0.002,
    "train.epochs": 1,
}
RESNET = SMALL | {"dataset.num_samples_per_file": 4, "reader.batch_size": 8}


def pairs(params, prefix=""):
    return " ".join(f"{prefix}{key}={value}" for key, value in params.items())


def read(path):
    return json.loads(path.read_text())


def shape(value):
    """Keys and types. The keys of /proc's tables are the machine's own."""
    if isinstance(value, dict) and all(isinstance(each, str) for each in value.values()):
        return "texts" if value else "nothing"
    if isinstance(value, dict):
        return {key: shape(each) for key, each in value.items()}
    return {type(each) for each in value} if isinstance(value, list) else type(value)


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("dropin")


@pytest.fixture(scope="module")
def run(shared_cluster, folder):
    def run(line, status=0, here=folder):
        done = Running(shlex.split(line), here, env=shared_cluster.env).finish()
        assert done.status == status, done.stderr
        return done

    return run


@pytest.fixture(scope="module")
def unet3d(run, folder):
    """Two epochs on seven ranks, and then v2's checkpoint."""
    params = SMALL | {"train.epochs": 2, "model.model_size_bytes": 65536}
    params |= {"checkpoint.checkpoint_after_epoch": 2}
    write_dataset(Workload.preset("unet3d", "a100").override(params), folder / "data/unet3d")
    line = field.SEVEN_RANKS.replace("/mnt/data", "data").replace("127.0.0.1", "h1:4,h2:3")
    done = run(f"{line} {pairs(params)} -cf ckpt -rd results")
    (path,) = folder.glob("results/training/unet3d/run/*")
    return done, path


@pytest.fixture(scope="module")
def llama(run, folder):
    params = "checkpoint.scale=0.00001 checkpoint.time_between_checkpoints=0"
    run(f"checkpointing run -m llama3-8b -np 2 -cm 8 -cf ckpt -ncw 2 -rd results -p {params}")
    (path,) = folder.glob("results/checkpointing/llama3-8b/*")
    return path


@pytest.mark.slow
def test_summaries_have_the_keys_and_types_of_published_ones(unet3d, llama, fixtures):
    for path, name in ((unet3d[1], "training_unet3d_h100"), (llama, "checkpoint_llama3_8b")):
        published = read(fixtures / "published" / f"{name}_summary.json")
        assert shape(read(path / "summary.json")) == shape(published)


def test_the_summary_holds_the_results_figures_in_dlios_units(unet3d):
    done, path = unet3d
    summary, result = read(path / "summary.json"), read(path / "result.json")
    metric, train = summary["metric"], result["train"]
    assert re.fullmatch(r"\d{8}_\d{6}", path.name)
    assert (summary["num_accelerators"], summary["num_hosts"], summary["epochs"]) == (7, 2, 2)
    assert summary["host_memory_GB"] == [psutil.virtual_memory().total / 2**30] * 2
    assert summary["data_size_per_host_GB"] == 57 * 4096 / 2**30
    assert summary["host_meminfo"]["MemTotal"].endswith(" kB")
    assert metric["train_au_mean_percentage"] == train["au_percent"]
    assert metric["train_io_mean_MB_per_second"] == pytest.approx(train["samples_per_s"] / 256)
    assert metric["checkpoint_size_GB"] == 65536 / 2**30
    line = (
        f"[METRIC] Training Accelerator Utilization [AU] (%): {train['au_percent']:.4f} "
        f"({train['au_stdev_percent']:.4f})\n"
    )
    assert line in done.stdout and line in (path / "dlio.log").read_text()
    assert "cpuinfo" not in result["hosts"][0]


def test_the_verdict_is_told_before_the_run_and_saved_after_it(unet3d):
    done, path = unet3d
    assert done.stderr.index("needs 671,088,640") < done.stderr.index("epoch 1/2")
    assert read(path / "result.json")["rules"]["category"] == "INVALID"
    metadata = read(path / f"training_{path.name}_metadata.json")
    assert (metadata["verification"], metadata["args"]["num_accelerators"]) == ("invalid", 7)
    overrides = yaml.safe_load((path / "dlio_config/overrides.yaml").read_text())
    assert {"workload=unet3d_a100", "++workload.reader.odirect=True"} <= set(overrides)
    saved = Workload.from_file(path / "dlio_config/config.yaml")
    assert saved.to_dict() == read(path / "result.json")["workload"]


def test_the_ranks_files_add_up_to_the_summary(unet3d):
    path = unet3d[1]
    summary = read(path / "summary.json")
    for index, epoch in enumerate("12"):
        ranks = [read(path / f"{rank}_output.json")[epoch] for rank in range(7)]
        assert {len(rank[n]["block1"]) for rank in ranks for n in ("load", "proc", "compute")} == {
            2
        }
        au = fmean(rank["au"]["block1"] for rank in ranks)
        assert au == pytest.approx(summary["metric"]["train_au_percentage"][index])
        rates = summary["metric"]["train_throughput_samples_per_second"]
        assert sum(rank["throughput"]["block1"] for rank in ranks) == pytest.approx(rates[index])
    stats = read(path / "per_epoch_stats.json")
    assert stats == read(path / "0_per_epoch_stats.json")
    assert re.fullmatch(r"\d+\.\d\d", stats["1"]["block1"]["duration"])
    assert stats["2"]["save_ckpt1"]["throughput"] > 0 and "save_ckpt1" not in stats["1"]
    times = [summary["start"], stats["1"]["start"], stats["2"]["start"], summary["end"]]
    moments = [datetime.strptime(time, "%Y-%m-%dT%H:%M:%S.%f") for time in times]
    assert moments == sorted(moments)


def test_checkpointing_records_each_save_and_load(llama, folder):
    stats = read(llama / "1_per_epoch_stats.json")["1"]
    assert set(stats) == {"start", "end", "save_ckpt1", "save_ckpt2", "load_ckpt1", "load_ckpt2"}
    rate = fmean(stats[f"load_ckpt{number}"]["throughput"] for number in (1, 2))
    metric = read(llama / "summary.json")["metric"]
    assert rate == pytest.approx(metric["load_checkpoint_io_mean_GB_per_second"])
    assert "Finished saving checkpoint 2 for epoch 1" in (llama / "dlio.log").read_text()
    assert (folder / "ckpt/llama3-8b/global_epoch1_step2").is_dir()


def test_reportgen_lists_every_run_that_it_can_read(unet3d, llama, folder, say, tmp_path):
    foreign = folder / "results/by-dlio"
    (foreign / ".hydra").mkdir(parents=True)
    (foreign / "summary.json").write_bytes((unet3d[1] / "summary.json").read_bytes())
    (foreign / ".hydra/config.yaml").write_text("model: m\ndataset: {data_folder: '=1+1'}")
    (folder / "results/broken").mkdir()
    (folder / "results/broken/result.json").write_text("{")
    done = say(f"reports reportgen --results-dir {folder}/results --output-dir out")
    assert "broken/result.json is damaged" in done.stderr
    runs = {each["run_id"]: each for each in read(tmp_path / "out/results.json")}
    for path, category in ((unet3d[1], "INVALID"), (llama, "INVALID"), (foreign, None)):
        assert runs[str(path)]["metrics"] == read(path / "summary.json")["metric"]
        assert runs[str(path)]["category"] == category
    with open(tmp_path / "out/results.csv", newline="") as file:
        rows = {row["run_id"]: row for row in csv.DictReader(file)}
    assert rows.keys() == runs.keys()
    assert rows[str(foreign)]["parameters.dataset.data_folder"] == "'=1+1"


def test_the_config_of_a_v1_result_names_the_model(unet3d, say, tmp_path):
    (tmp_path / "v1/configs").mkdir(parents=True)
    (tmp_path / "v1/summary.json").write_bytes((unet3d[1] / "summary.json").read_bytes())
    config = "workload: {model: resnet50, reader: {transfer_size: 0}}"
    (tmp_path / "v1/configs/config.yaml").write_text(config)
    (run,) = say("reports reportgen -rd v1 --file --json").json["runs"]
    assert run["model"] == "resnet50"


def test_the_s3_report_runs_and_leaves_no_secret(run, s3_server, tmp_path):
    variables = s3_server.env | {"BUCKET": s3_server.new_bucket(), "STORAGE_LIBRARY": "s3dlio"}
    (tmp_path / ".env").write_text("".join(f"{n}={value}\n" for n, value in variables.items()))
    secret = s3_server.secret_key
    line = f"{field.S3_ON_THREE_HOSTS} -p {pairs(SMALL)} -x MY_TOKEN={secret}"
    line += f" -p storage.storage_options.secret_access_key={secret} --mpi-params='-x A={secret}'"
    printed = [run(line.replace(" run ", " datagen "), here=tmp_path)]
    printed.append(run(f"{line} --json", here=tmp_path))
    assert printed[1].json["data_dir"] == f"s3://{variables['BUCKET']}/data/unet3d"
    assert printed[1].json["train"]["steps_by_rank"] == [4, 4, 4]
    files = [path for path in tmp_path.glob("results/**/*") if path.is_file()]
    assert {path.parts[-3] for path in files if path.name == "dlio.log"} == {"datagen", "run"}
    assert not [path for path in files if secret.encode() in path.read_bytes()]
    assert secret not in repr(printed)


def test_uneven_hosts_run_twice_in_two_folders(run, tmp_path):
    params = RESNET | {"dataset.num_subfolders_train": 200}
    write_dataset(Workload.preset("resnet50").override(params), tmp_path / "data/resnet50")
    line = field.UNEVEN_HOSTS.replace("/mnt/", "").replace(",h4,h5,h6", "")
    done = run(f"{line} -na 4 -cm 1 -p {pairs(params)} -rd r --loops 2 --json", here=tmp_path)
    assert "judged for 3 GiB of memory" in done.stderr
    first, second = done.json["runs"]
    assert [host["ranks"] for host in first["hosts"]] == [2, 1, 1]
    assert first["results_path"] != second["results_path"]
    assert len(list(tmp_path.glob("r/training/resnet50/run/*/summary.json"))) == 2


def test_dlio_uses_its_run_dir_once_and_a_failed_run_leaves_no_summary(run, tmp_path):
    params = RESNET | {"workflow.evaluation": True, "dataset.num_files_eval": 2}
    line = f"{field.DLIO} {pairs(params, '++workload.')} -np 2"
    done = run(f"{line} ++workload.workflow.generate_data=True", here=tmp_path)
    path = tmp_path / "results/run1"
    summary = read(path / "summary.json")
    assert "[METRIC] Eval Throughput (samples/second): " in done.stdout
    assert len(read(path / "1_output.json")["1"]["proc"]["eval"]) == 4
    assert (path / ".hydra/config.yaml").exists()

    damaged = sorted(tmp_path.glob("data/resnet50/train/*.tfrecord"))[50]
    damaged.write_bytes(damaged.read_bytes()[:5000])
    done = run(line, status=1, here=tmp_path)
    (second,) = path.glob("2*")
    assert str(second) in done.stderr and "[METRIC]" not in done.stdout
    assert read(path / "summary.json") == summary
    assert read(second / "result.json")["status"] == "failed"
    assert "[ERROR]" in (second / "dlio.log").read_text()
    assert not [*second.glob("summary.json"), *second.glob("*_output.json")]


def test_datasize_asks_the_hosts_and_strict_refuses_what_it_would_not_allow(run, tmp_path):
    hosts = "-g b200 --hosts h1,h2 -dd data -rd r"
    size = run(f"closed training retinanet datasize {hosts} -ma 2 --json", here=tmp_path).json
    assert size["total_memory_bytes"] == 2 * psutil.virtual_memory().total
    line = f"closed training retinanet run file {hosts} -na 2 --strict"
    files = size["num_files_train"]
    done = run(f"{line} -p dataset.num_files_train={files - 1}", status=2, here=tmp_path)
    assert "cannot be CLOSED" in done.stderr and f"needs {files:,}" in done.stderr
    assert not list(tmp_path.glob("r/training/retinanet/run/*"))
