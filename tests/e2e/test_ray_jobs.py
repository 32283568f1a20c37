"""From a laptop to a stock cluster that has only Ray. The tests build on each other, in order."""

import contextlib
import json
import os
import re
import shlex
import signal
import subprocess
import sys
import zlib
from datetime import datetime
from importlib.metadata import version
from pathlib import Path

import pytest

import raydlio
from raydlio.launch.jobs.dashboard import Dashboard
from tests.support.bare_cluster import MAX_WORKERS, TOOLS, bare_cluster
from tests.support.command import eventually
from tests.support.mpi import compiled_ring, is_right, ring_lines
from tests.support.ranks import Notes
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.tunnel import Tunnel
from tests.support.workloads import save, tiny

pytestmark = pytest.mark.timeout(600)

SHORT = tiny(train={"epochs": 2})
LONG = tiny(dataset={"num_files_train": 120}, train={"epochs": 5000, "computation_time": 0.02})
PLANTED = "planted-on-the-laptop-5f1c"


@pytest.fixture(scope="module")
def bare(s3_server):  # noqa: F811
    with bare_cluster(s3_server.env) as cluster:
        yield cluster


@pytest.fixture
def laptop(bare, start, tmp_path, monkeypatch):
    """Starts a command that has the cluster's token, and a key that must not reach it."""
    for name, value in (bare.env | {"AWS_SECRET_ACCESS_KEY": PLANTED}).items():
        monkeypatch.setenv(name, value)
    monkeypatch.chdir(tmp_path)
    save(SHORT, tmp_path / "short.yaml")
    save(LONG, tmp_path / "long.yaml")
    return lambda verb, *words, url=bare.url, **more: start(verb, "--address", url, *words, **more)


def finished(running):
    done = running.finish(500)
    assert done.status == 0, done.stderr
    return done


def job_of(text):
    return re.search(r"Ray job (raydlio-[\w-]+)", text)[1]


def test_the_head_gets_what_it_lacks_from_its_index_at_the_laptops_versions(bare, laptop):
    code = "import importlib.util as u; print(u.find_spec('numpy'), u.find_spec('raydlio'))"
    done = finished(laptop("exec", "--hosts", "head", "-n", 1, bare.python, "-I", "-c", code))
    assert done.stdout == "None None\n"  # The cluster's own Python is as it was.
    assert re.search(rf"installing on the head.* pyarrow=={version('pyarrow')} ", done.stderr)
    assert any(f"/pyarrow-{version('pyarrow')}-" in path for path in bare.index.served)
    assert not any(path.startswith("/ray-") for path in bare.index.served)


@pytest.mark.slow
def test_a_node_without_an_index_says_so_and_the_advice_works(bare, laptop, tmp_path):
    if not (bare.folder / "w1").is_dir():
        pytest.skip("only root can give a node a disk of its own")
    bare.index.is_down = True
    done = laptop("exec", "--hosts", "w1", "-n", 1, "true").finish(500)
    assert done.status == 1
    assert re.search(r"w1 lacks \d+ packages .* reaches no package index", done.stderr)
    advice = shlex.split(re.search(r"  (pip download .*)", done.stderr)[1])
    offline = {"PIP_NO_INDEX": "1", "PIP_FIND_LINKS": str(TOOLS / "wheels")}
    subprocess.run([sys.executable, "-m", *advice, "-q"], env=os.environ | offline, check=True)
    done = finished(laptop("exec", "--hosts", "w1", "--wheels", "wheels", "-n", 1, "echo", "up"))
    assert done.stdout == "up\n"


def test_a_run_on_s3_uses_the_clusters_key_and_leaves_its_result_here(
    bare,
    laptop,
    s3_server,  # noqa: F811
    tmp_path,
):
    bare.index.is_down = False
    words = ["--config", tmp_path / "short.yaml", "-p", "workflow.generate_data=true", "-na", 4]
    place = f"s3://{s3_server.new_bucket()}/data"
    done = finished(laptop("run", *words, "-dd", place, "-rd", "my results", "--json"))
    result = raydlio.load_result(done.json["results_path"])
    assert Path(result.results_path).parent == tmp_path / "my results"
    assert json.loads(Path(result.results_path, "result.json").read_text()) == done.json
    assert (result.status, len(result.steps)) == ("completed", 4 * 6)
    assert sorted(host.name for host in result.hosts) == ["w1", "w2"]
    assert result.versions["ray"] != version("ray")
    assert result.versions["s3dlio"] == version("s3dlio")
    assert "epoch 2/2" in done.stderr and "uses the cluster's credentials" in done.stderr
    assert "installing on the head" not in done.stderr
    assert f" --config {tmp_path}/short.yaml " in result.command
    assert f" --address {bare.url}" in result.command
    assert bare.get(f"/api/jobs/{job_of(done.stderr)}")["status"] == "SUCCEEDED"


def test_mpirun_gets_its_program_and_a_sealed_secret(laptop, tmp_path):
    ring = compiled_ring("mpich", tmp_path).name
    (tmp_path / "ranks.sh").write_text('"./$1" && echo "$MY_TOKEN" && exit $((RANK * 5))\n')
    words = ["-n", 2, "--env-file", "keys", "--output-filename", "out", "sh", "ranks.sh", ring]
    (tmp_path / "keys").write_text(f"MY_TOKEN={PLANTED}\n")
    done = laptop("mpirun", *words).finish(500)
    assert done.status == 5, done.stderr
    assert is_right(ring_lines(done.stdout), "12")
    assert PLANTED in done.stdout
    assert PLANTED in (tmp_path / "out/1/rank.1/stdout").read_text()


@pytest.mark.slow
def test_the_laptops_key_goes_sealed_when_it_is_asked_for(laptop, s3_server, tmp_path):  # noqa: F811
    """It may only read, so the refusal shows whose key was used."""
    (tmp_path / "keys").write_text("".join(f"{k}={v}\n" for k, v in s3_server.reader_env.items()))
    words = ["--config", "short.yaml", "-dd", f"s3://{s3_server.new_bucket()}/d", "-np", 1]
    env = {"AWS_SECRET_ACCESS_KEY": ""}
    done = laptop("datagen", *words, "--env-file", "keys", env=env).finish(500)
    assert done.status == 2, done.stderr
    assert "denied" in done.stderr.lower()


def test_ctrl_c_stops_the_job_and_keeps_its_partial_result(bare, laptop, tmp_path):
    served = len(bare.index.served)
    running = laptop("run", "--config", "long.yaml", "-na", 2, "-dd", "null://", "--json")
    running.wait_for("epoch 2/", 400)
    running.process.send_signal(signal.SIGINT)
    done = running.finish()
    assert (done.status, done.json["status"]) == (130, "interrupted"), done.stderr
    assert "installing" not in done.stderr and len(bare.index.served) == served  # It was, once.
    assert f"the records are in {tmp_path}/results/" in done.stderr
    assert len(raydlio.load_result(done.json["results_path"]).steps) >= 60
    assert bare.get(f"/api/jobs/{job_of(done.stderr)}")["status"] == "STOPPED"


@pytest.mark.slow
def test_a_job_outlives_its_connection_and_fetch_stops_it(bare, laptop, start):
    words = ["--config", "long.yaml", "-na", 2, "-dd", "null://", "--stall-timeout", 8]
    with Tunnel(bare.url) as tunnel:
        running = laptop("run", *words, url=tunnel.url)
        running.wait_for("epoch 2/", 400)
        tunnel.is_cut = True
        done = running.finish()
        assert done.status == 1 and "The job goes on" in done.stderr
        tunnel.is_cut = False
        advice = shlex.split(re.search(r"raydlio (fetch .*)", done.stderr)[1])
        done = start(*advice, "--stop", "--json").finish()
    assert (done.status, done.json["status"]) == (130, "interrupted"), done.stderr
    assert min(done.json["train"]["steps_by_rank"]) > 120  # It ran on meanwhile.


def test_two_detached_jobs_take_turns_on_their_hosts_and_are_fetched(laptop, tmp_path):
    words = ["--config", "long.yaml", "-p", "train.epochs=5", "-na", 2, "-dd", "null://"]
    words += ["--hosts", "w1,w2", "--strict", "--detach", "--json"]
    jobs = [finished(each).json["job"] for each in [laptop("run", *words), laptop("run", *words)]]
    assert not (tmp_path / "results").exists()
    spans = []
    for job in jobs:
        done = laptop("fetch", job, "--json").finish(500)
        assert done.status == (0 if done.json["train"]["meets_bar"] else 3), done.stderr
        spans.append([datetime.fromisoformat(done.json[key]) for key in ("timed_from", "ended_at")])
    first, second = sorted(spans)
    assert first[1] < second[0]
    again = laptop("fetch", jobs[1], "--json").finish()
    assert again.json == done.json
    assert len(list((tmp_path / "results").iterdir())) == 2


def test_a_script_gets_the_same_result_and_errors(bare, laptop, tmp_path):
    (tmp_path / "sizes.py").write_text("BATCHES = 7\n")
    (tmp_path / "own.py").write_text(
        f"import sizes\nKEY = {PLANTED!r}\n"
        "def batches(*_):\n    print(KEY, flush=True)\n    return range(sizes.BATCHES)\n"
    )
    options = {"address": bare.url, "num_accelerators": 2, "progress": (heard := Notes())}
    result = raydlio.run(
        loader="own.py:batches",
        step_time=0.01,
        results_dir=tmp_path,
        env={"KEY": PLANTED},
        **options,
    )
    assert result.train.steps_by_rank == (7, 7) and len(result.steps) == 14
    assert result == raydlio.load_result(result.results_path)
    assert any(note.startswith("Ray job raydlio-run-") for note in heard.notes)
    with pytest.raises(raydlio.UsageError, match="no Ray node has the name"):
        raydlio.run(SHORT, data_dir="null://", hosts="nowhere", **options)


def test_a_plain_job_ships_raydlio_to_the_workers_and_is_fetched(bare, laptop, tmp_path):
    """Its driver has raydlio, as on a head where it was installed, and uses `auto`."""
    path = bare.supplied_path()
    command = (
        f"PYTHONPATH={path} {bare.python} -m raydlio run --config short.yaml -na 2 -dd null://"
    )
    ray = [Path(sys.executable).with_name("ray"), "job", "submit", f"--address={bare.url}"]
    ray += ["--no-wait", "--submission-id=my job", "--working-dir=.", "--entrypoint-num-cpus=0.01"]
    words = [*shlex.split(command), "--address=auto", "-x", "A_TOKEN=in-the-record"]
    environ = os.environ | {"RAY_AUTH_MODE": "token"}
    subprocess.run([*ray, "--", "env", *words], env=environ, check=True, capture_output=True)
    done = finished(laptop("fetch", "my job", "-rd", "got", "--json"))
    assert Path(done.json["results_path"]).parent == tmp_path / "got"
    assert len(raydlio.load_result(tmp_path / "got").steps) == 24
    assert "Ray keeps this job's command and runtime_env, with the value of A_TOKEN" in done.stderr
    assert "Traceback" not in done.stderr


@pytest.mark.slow
def test_a_folder_that_is_named_after_the_time_comes_back_too(laptop, tmp_path):
    keys = ("dataset.data_folder=null://", "train.epochs=1", "train.computation_time=0.01")
    words = ["workload=unet3d_h100", *(f"++workload.{key}" for key in keys), "-np", 1]
    job = finished(laptop("dlio", *words, "--detach", "--json")).json["job"]
    done = finished(laptop("fetch", job, "-rd", "got", "--json"))
    assert done.json["results_path"] == str(tmp_path / "got")
    assert (tmp_path / "got/summary.json").exists() and not (tmp_path / "hydra_log").exists()


def test_a_dashboards_address_without_its_scheme_is_explained(bare, laptop):
    done = laptop("doctor", url=bare.url.removeprefix("http://")).finish()
    assert f"use --address {bare.url}" in done.stdout + done.stderr


def test_a_search_grows_the_cluster_to_its_ceiling_and_answers(bare, laptop):
    words = ["--config", "long.yaml", "-p", "train.computation_time=0.1", "metric.au=0.2"]
    words += ["-dd", "null://", "--accelerators-per-host", 1, "--trial-seconds", 1, "--json"]
    search = finished(laptop("find-max", *words)).json
    assert (search["max_accelerators"], search["limited_by"]) == (MAX_WORKERS, "clients")
    assert search["summary"].startswith(f"At least {MAX_WORKERS} accelerators")
    assert all(Path(trial["results_path"], "result.json").exists() for trial in search["trials"])
    assert len(bare.workers()) == MAX_WORKERS


@pytest.mark.slow
def test_a_suite_takes_its_files_along_and_resumes(laptop, s3_server, tmp_path):  # noqa: F811
    (tmp_path / "trace.csv").write_text(
        "TIMESTAMP,ContextTokens,GeneratedTokens\n"
        + "".join(f"2023-11-16 18:15:{n:02}.0,600,10\n" for n in range(3))
    )
    (tmp_path / "suite.yaml").write_text(
        "jobs:\n- {name: a, kind: training, config: short.yaml, num_accelerators: 2, "
        "params: {dataset.num_files_train: 24}}\n"  # Or it would write thousands of objects.
        "- {name: b, kind: kvcache, model: tiny-1b, num_accelerators: 1, "
        f"trace: {tmp_path}/trace.csv}}\n"
    )
    words = ["-dd", f"s3://{s3_server.new_bucket()}/s", "--file", "suite.yaml", "--json"]
    words += ["--time-budget", "2m", "--space-budget", "200MiB"]
    running = laptop("suite", *words)
    running.wait_for("] b", 400)
    running.process.send_signal(signal.SIGINT)
    first = running.finish().json
    assert [part["status"] for part in first["parts"]] == ["completed", "interrupted"]
    done = finished(laptop("suite", *words, "--resume"))
    assert done.json["results_path"] == first["results_path"] and "] a" not in done.stderr
    assert raydlio.load_result(first["results_path"]).status == "completed"


@pytest.mark.slow
def test_a_jobs_own_runtime_env_is_named_while_it_installs(bare, laptop):
    command = f"PYTHONPATH={bare.supplied_path()} {bare.python} -m raydlio doctor --hosts w1"
    with contextlib.closing(Dashboard(bare.url)) as dashboard:
        dashboard.submit("own-env", command, runtime_env={"pip": {"packages": ["mdurl"]}})
    done = finished(laptop("fetch", "own-env"))
    assert "installing the job's runtime_env (pip: mdurl)" in done.stderr
    assert "All checks passed" in done.stderr


def test_no_secret_is_in_rays_records_logs_or_packages(bare, s3_server):  # noqa: F811
    secrets = [PLANTED, s3_server.secret_key, s3_server.reader_env["AWS_SECRET_ACCESS_KEY"]]
    eventually(lambda: all(job["end_time"] for job in bare.get("/api/jobs/")))
    places = ("jobs/", "v0/runtime_envs", "v0/actors?detail=1", "v0/tasks?detail=1")
    contents = {place: json.dumps(bare.get(f"/api/{place}")).encode() for place in places}
    for folder, below, names in os.walk(bare.folder):
        below[:] = [name for name in below if name not in ("pip", "raydlio-supply")]
        for path in (Path(folder, name) for name in names):
            if path.is_file() and path.suffix != ".whl":
                content = path.read_bytes()
                contents[path] = zlib.decompress(content) if path.name == "order" else content
    assert [
        p for p, content in contents.items() if any(s.encode() in content for s in secrets)
    ] == []
    assert {"order", "order.sealed", "stdout"} <= {Path(place).name for place in contents}
    assert "FAILED" not in [
        job["status"]
        for job in bare.get("/api/jobs/")
        if job["submission_id"] and job["submission_id"].endswith("-key")
    ]
    assert b"in-the-record" in contents["jobs/"]  # So the search does find what is there.
