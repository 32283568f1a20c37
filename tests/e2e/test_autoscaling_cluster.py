"""Ray's real autoscaler and job server, on a head without CPUs that starts with no worker."""

import io
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest
import yaml

import raydlio
from tests.support.autoscaling import MAX_WORKERS, autoscaling_cluster
from tests.support.command import eventually
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.workloads import tiny

SHORT = tiny(train={"epochs": 2})
LONG = tiny(dataset={"num_files_train": 120}, train={"epochs": 500, "computation_time": 0.02})


@pytest.fixture(scope="module")
def growing(tmp_path_factory, s3_server):  # noqa: F811
    with autoscaling_cluster(tmp_path_factory.mktemp("head"), s3_server.env) as cluster:
        yield cluster


@pytest.fixture
def run(growing, start, tmp_path):
    def begin(workload, *words, verb="run"):
        (tmp_path / "w.yaml").write_text(yaml.safe_dump(workload.to_dict()))
        words = ("--config", "w.yaml", "--data-dir", "null://", "--json", *words)
        return start(verb, *words, env=growing.env)

    return begin


@pytest.fixture
def ray_job(growing, tmp_path):
    """`ray job ...` on a laptop that has the cluster's token and no key to the storage."""

    def command(verb, *words):
        return subprocess.run(
            [Path(sys.executable).with_name("ray"), "job", verb, *words],
            env=os.environ | growing.env | {"RAY_ADDRESS": growing.jobs_url},
            cwd=tmp_path,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            text=True,
            timeout=200,
        )

    return command


def ask(cluster, path):
    import requests

    headers = {"Authorization": f"Bearer {cluster.token}"}
    return requests.get(f"{cluster.jobs_url}/api/jobs/{path}", headers=headers, timeout=60).json()


def of_raydlio(cluster):
    """The ranks, the job's driver and its writer of results."""
    found = []
    for process in psutil.Process(cluster.pid).children(recursive=True):
        try:
            line = " ".join(process.cmdline())
        except psutil.Error:
            continue
        if re.search(r"^ray::Rank|raydlio run|raydlio\.results\.storage_process", line):
            found.append(process)
    return found


def test_the_cluster_grows_from_no_worker_to_three_and_shrinks_after(growing, run):
    eventually(lambda: not growing.workers())
    running = run(SHORT, "-na", 5, "--accelerators-per-host", 2, "--node-selector", "pool=clients")
    running.wait_for("starting ranks")
    workers = growing.workers()
    done = running.finish()
    assert done.status == 0, done.stderr
    assert "waiting for 3 hosts with pool=clients" in done.stderr
    hosts = done.json["plan"]["hosts"]
    assert [host["ranks"] for host in hosts] == [2, 2, 1]
    assert {host["name"] for host in hosts} == workers.keys()
    assert done.json["train"]["steps_by_rank"] == [4] * 5
    eventually(lambda: not growing.workers(), 90)
    assert not any(map(psutil.pid_exists, workers.values()))


def test_hosts_that_cannot_be_had_end_the_run_at_the_timeout(run):
    done = run(
        SHORT, "-na", 2, "-nc", 2, "--node-selector=pool=scarce", "--startup-timeout=7"
    ).finish()
    assert done.status == 1
    assert "2 hosts with pool=scarce wanted, but the cluster has 0 to run ranks on" in done.stderr
    assert done.json["status"] == "failed"
    assert "could not launch a node of type scarce" in done.json["error"]["hint"]


@pytest.mark.slow
def test_another_drivers_failed_launch_is_not_given_as_the_cause(run):
    other = run(SHORT, "-na", 1, "--node-selector=pool=scarce")
    other.wait_for("could not launch a node of type scarce")
    done = run(SHORT, "-na", 1, "--node-selector=pool=none", "--startup-timeout=8").finish()
    assert "1 host with pool=none wanted" in done.stderr
    assert "could not launch" not in done.stderr


@pytest.mark.slow
def test_two_drivers_at_once_get_hosts_of_their_own(run):
    """The ceiling is three nodes. Each run outlasts the idle timeout."""
    workload = LONG.override({"train.epochs": 4})
    both = [run(workload, "-na", 2, "-nc", count, "--no-probe") for count in (2, 1)]
    results = [each.finish().json for each in both]
    assert [result["status"] for result in results] == ["completed"] * 2
    assert not any(w["code"] == "shared_hosts" for r in results for w in r["warnings"])
    first, second = sorted(results, key=lambda result: result["timed_from"])
    names = [{host["name"] for host in result["hosts"]} for result in results]
    assert [len(each) for each in names] == [2, 1]
    assert not names[0] & names[1] or first["ended_at"] <= second["timed_from"]


@pytest.mark.slow
def test_a_search_keeps_its_hosts_up_to_the_ceiling_and_answers(run):
    workload = LONG.override({"metric.au": 0.01, "train.total_training_steps": 5})
    words = ("--accelerators-per-host=1", "--trial-seconds=0.1", "--node-selector=pool=clients")
    done = run(workload, *words, verb="find-max").finish()
    assert done.status == 0, done.stderr
    found = done.json
    assert (found["max_accelerators"], found["limited_by"]) == (MAX_WORKERS, "clients")
    assert re.match("At least 3 .*the clients ran out.*has no more hosts", found["summary"])
    trials = [raydlio.load_result(trial["results_path"]) for trial in found["trials"]]
    assert [len(trial.hosts) for trial in trials] == [2, 3, 3]
    assert len({host.name for trial in trials for host in trial.hosts}) == 3


def test_a_preempted_node_fails_the_run_by_name_and_a_retry_repeats_all_of_it(growing, run):
    workload = LONG.override({"train.epochs": 6})
    running = run(workload, "-na", 2, "--num-client-hosts", 2, "--retries", 1)
    running.wait_for("epoch 1/6: 30 steps")
    name, pid = min(growing.workers().items())
    for process in psutil.Process(pid).children(recursive=True):
        process.kill()
    psutil.Process(pid).kill()
    done = running.finish()
    assert done.status == 0, done.stderr
    result = done.json
    assert result["train"]["steps_by_rank"] == [180, 180]
    assert len(pq.read_table(f"{result['results_path']}/steps.parquet")) == 360
    assert len(result["hosts"]) == 2
    assert name not in [host["name"] for host in result["hosts"]]
    (retried,) = [each["message"] for each in result["warnings"] if each["code"] == "retried"]
    earlier = json.loads(Path(re.search(r"is in (.*)\.$", retried)[1], "result.json").read_text())
    assert earlier["status"] == "failed"
    assert name in earlier["error"]["message"]
    assert earlier["error"]["message"].splitlines()[0] in retried


@pytest.mark.slow
def test_a_submitted_job_saves_to_a_bucket_and_logs_its_summary(
    growing,
    ray_job,
    s3_server,  # noqa: F811
    tmp_path,
):
    bucket = s3_server.new_bucket()
    workload = SHORT.override({"workflow.generate_data": True})
    (tmp_path / "w.yaml").write_text(yaml.safe_dump(workload.to_dict()))
    words = f"raydlio run --config w.yaml -na 2 -nc 1 -dd data -rd s3://{bucket}/results".split()
    done = ray_job("submit", "--submission-id=whole", "--working-dir=.", "--", *words)
    assert done.returncode == 0, done.stdout
    assert "tiny, 2 accelerators on 1 host: completed" in done.stdout
    assert "warning [fleeting_data]" in done.stdout
    path = re.search(r"Results +s3://(\S+)", done.stdout)[1]
    text = s3_server.request("GET", f"{path}/result.json")
    assert json.loads(text)["train"]["steps_by_rank"] == [12, 12]
    assert len(pq.read_table(io.BytesIO(s3_server.request("GET", f"{path}/steps.parquet")))) == 24
    record = ask(growing, "whole")
    assert record["status"] == "SUCCEEDED"
    assert s3_server.secret_key not in f"{record}{done.stdout}{text}"


@pytest.mark.slow
def test_a_job_whose_entrypoint_holds_a_nodes_only_cpu_runs_there_unwarned(ray_job, tmp_path):
    (tmp_path / "w.yaml").write_text(yaml.safe_dump(SHORT.to_dict()))
    words = f"raydlio run --config {tmp_path}/w.yaml -na 3 -nc 3 -dd null:// -rd {tmp_path}/r"
    done = ray_job("submit", "--entrypoint-num-cpus=1", "--", *words.split())
    assert done.returncode == 0, done.stdout
    result = raydlio.load_result(next((tmp_path / "r").iterdir()))
    assert (result.status, len(result.hosts)) == ("completed", MAX_WORKERS)
    assert "shared_hosts" not in [each.code for each in result.warnings]


@pytest.mark.slow
def test_a_refused_run_fails_its_job(growing, ray_job, tmp_path):
    (tmp_path / "w.yaml").write_text(yaml.safe_dump(SHORT.to_dict()))
    words = ["raydlio", "run", "--config=w.yaml", "-na=1", "-dd=null://", "--hosts=nowhere=1"]
    done = ray_job("submit", "--submission-id=refused", "--working-dir=.", "--", *words)
    assert done.returncode == 1
    assert "error: no Ray node has the name, address or label nowhere=1" in done.stdout
    record = ask(growing, "refused")
    assert (record["status"], record["driver_exit_code"]) == ("FAILED", 2)


@pytest.mark.slow
def test_a_stopped_job_leaves_an_interrupted_result_and_nothing_running(
    growing,
    ray_job,
    s3_server,  # noqa: F811
    tmp_path,
):
    bucket = s3_server.new_bucket()
    (tmp_path / "w.yaml").write_text(yaml.safe_dump(LONG.to_dict()))
    words = f"raydlio run --config {tmp_path}/w.yaml -na 2 -dd null:// -rd s3://{bucket}".split()
    assert ray_job("submit", "--submission-id=stopped", "--no-wait", "--", *words).returncode == 0

    def is_training():
        log = ask(growing, "stopped/logs")["logs"]
        assert "error:" not in log
        return "epoch 1/500: 30 steps" in log

    eventually(is_training, 180)
    assert len(of_raydlio(growing)) >= 4
    assert ray_job("stop", "stopped").returncode == 0
    assert ask(growing, "stopped")["status"] == "STOPPED"
    path = re.search(r"records are in s3://(\S+)", ask(growing, "stopped/logs")["logs"])[1]
    result = json.loads(s3_server.request("GET", f"{path}/result.json"))
    assert result["status"] == "interrupted"
    assert result["train"]["au_percent"] is None
    assert min(result["train"]["steps_by_rank"]) >= 30
    eventually(lambda: not of_raydlio(growing))
