"""Ray jobs as user 1000: in the Dockerfile's image, and in one that has Ray and nothing else."""

import contextlib
import functools
import json
import re
import subprocess
import sys
import threading
from http.server import HTTPServer, SimpleHTTPRequestHandler

import pytest
import yaml

from tests.support.cluster_files import FOLDER, ROOT, load
from tests.support.images import Images, job_script
from tests.support.lab import needs_root
from tests.support.s3 import running_server
from tests.support.storage_process import storage_process

pytestmark = [pytest.mark.slow, needs_root, pytest.mark.timeout(2400)]

BASE = re.search(r"^FROM (\S+)", (FOLDER / "Dockerfile").read_text(), re.M)[1]
JOB = load("kuberay/rayjob.yaml")["spec"]
CLUSTER = JOB["rayClusterSpec"]
USER = "--user={runAsUser}:{runAsGroup}".format(
    **CLUSTER["headGroupSpec"]["template"]["spec"]["securityContext"]
)
SMALL = (
    "--num-accelerators 2 --params dataset.num_files_train=28 dataset.record_length_bytes=65536 "
    "dataset.record_length_bytes_stdev=0 train.epochs=1 train.computation_time=0.01"
)


@pytest.fixture(scope="module")
def images(no_call_home, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        images = Images(stack, tmp_path_factory.mktemp("images"))
        images.stand_in_for(BASE)
        yield images


@pytest.fixture(scope="module")
def built(images):
    """A container of the Dockerfile's image."""
    images.buildah("bud", "--pull-never", "--tag=built", f"--file={FOLDER}/Dockerfile", ROOT)
    return images.buildah("from", "--pull-never", "built")


def result_in(images, container, script):
    """Of a job that ran with no network."""
    fresh = "rm -rf /tmp/results /tmp/ray /tmp/worker"
    script = f"{fresh}; {{ {script}\n}} >&2; cat /tmp/results/*/result.json"
    return json.loads(images.run(container, script, offline=True))


def test_the_rayjobs_command_runs_in_the_image_with_no_network(images, built):
    command = f"{JOB['entrypoint']} {SMALL} --data-dir /tmp/data --results-dir /tmp/results"
    result = result_in(images, built, f"test $UID = 1000; {job_script(CLUSTER, command)}")
    assert result["status"] == "completed" and result["train"]["steps_by_rank"] == [2, 2]
    assert [host["name"] for host in result["hosts"]] == ["worker"]
    assert result["versions"]["ray"] == CLUSTER["rayVersion"]
    assert "low_priority" not in [warning["code"] for warning in result["warnings"]]


def test_ranks_that_cannot_raise_their_priority_say_what_it_cost(images, built):
    command = (
        "bash -c 'for _ in $(seq $(nproc --all)); do while :; do :; done & done; "
        "raydlio run -m unet3d -g h100 -na 2 -dd null:// --results-dir /tmp/results "
        "-p train.epochs=20 train.computation_time=0.002'"
    )
    result = result_in(images, built, job_script(CLUSTER, command, launcher="nice -n 10"))
    (warning,) = (each for each in result["warnings"] if each["code"] == "low_priority")
    assert "on worker" in warning["message"] and "RAY_worker_niceness=0" in warning["message"]


def test_the_rayjob_brings_raydlio_to_pods_that_have_only_ray(images, tmp_path):
    stock = images.buildah("from", "--pull-never", BASE)
    install = f"pip install --no-cache-dir 'ray[default]=={CLUSTER['rayVersion']}'"
    images.run(stock, f"{install}; useradd --create-home --uid 1000 --gid 100 ray")
    build = [sys.executable, "-m", "pip", "wheel", "-q", "--no-deps", "-w", tmp_path, ROOT]
    subprocess.run(build, check=True)
    (wheel,) = tmp_path.glob("*.whl")
    files = functools.partial(SimpleHTTPRequestHandler, directory=tmp_path)
    with HTTPServer(("127.0.0.1", 0), files) as web, running_server() as s3:
        threading.Thread(target=web.serve_forever, daemon=True).start()
        filled = JOB["runtimeEnvYAML"].replace("VERSION", wheel.name.split("-")[1])
        filled = filled.replace("https://HOST", f"http://127.0.0.1:{web.server_port}")
        bucket = s3.new_bucket()
        command = f"{JOB['entrypoint'].replace('BUCKET', bucket)} {SMALL}"
        runtime_env = f"--runtime-env-json={json.dumps(yaml.safe_load(filled))}"
        script = job_script(CLUSTER, command, runtime_env, secret=s3.env)
        images.run(stock, script, USER, "--workingdir=/home/ray", "--env=HOME=/home/ray")
        web.shutdown()
        with storage_process(f"s3://{bucket}/results", s3.env) as run:
            (key,) = (key for key in run("list(storage.list())") if key.endswith("result.json"))
            result = json.loads(run("storage.read_bytes(key)", key=key))
    assert result["status"] == "completed" and result["train"]["steps_by_rank"] == [2, 2]
    assert [host["name"] for host in result["hosts"]] == ["worker"]
