"""The files of cluster/, as far as they can be checked without a cloud."""

import json
import re
import shlex
import subprocess
from importlib.metadata import distribution

import jsonschema
import pytest
import yaml

import raydlio
from raydlio.cli.main import build_parser
from raydlio.config.flags import given_flags
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.launch.selector import matches, parse_selector
from tests.support.cluster_files import FOLDER, load


@pytest.mark.parametrize("name", ["aws.yaml", "gcp.yaml"])
def test_a_launcher_file_fits_rays_schema(name):
    path = distribution("ray").locate_file("ray/autoscaler/ray-schema.json")
    schema, config = json.loads(path.read_text()), load(name)
    jsonschema.validate(config, schema)
    with pytest.raises(jsonschema.ValidationError):
        jsonschema.validate(config | {"max_wrokers": 1}, schema)
    assert config["available_node_types"][config["head_node_type"]]["resources"] == {"CPU": 0}
    for key in ("setup_commands", "head_start_ray_commands", "worker_start_ray_commands"):
        subprocess.run(["bash", "-n", "-c", "\n".join(config[key])], check=True)


@pytest.mark.parametrize(
    ("name", "identity", "library"),
    [
        ("aws.yaml", "IamInstanceProfile", "boto3"),
        ("gcp.yaml", "serviceAccounts", "google-api-python-client"),
    ],
)
def test_a_launcher_file_gives_workers_an_identity_and_only_ray(name, identity, library):
    config = load(name)
    assert config["available_node_types"]["client"]["node_config"][identity]
    (install,) = (each for each in config["setup_commands"] if "pip install" in each)
    assert re.fullmatch(r'\S+ install "ray\[default\]==[\d.]+"', install)
    assert library in config["head_setup_commands"][0]
    assert f"#   pip install {library}" in (FOLDER / name).read_text()


def test_the_pods_need_no_secret_and_no_image_but_rays():
    spec = load("kuberay/rayjob.yaml")["spec"]
    cluster = spec["rayClusterSpec"]
    images = set(re.findall(r'"image": "(.*?)"', json.dumps(spec)))
    assert images == {f"rayproject/ray:{cluster['rayVersion']}-py312"}
    (head,) = cluster["headGroupSpec"]["template"]["spec"]["containers"]
    assert [source["secretRef"]["optional"] for source in head["envFrom"]] == [True]
    (wheel,) = yaml.safe_load(spec["runtimeEnvYAML"])["pip"]
    assert re.fullmatch(r"https://.*\.whl", wheel)


def test_the_rayjob_runs_a_command_that_its_own_cluster_can_serve():
    spec = load("kuberay/rayjob.yaml")["spec"]
    same_account = json.dumps(spec["rayClusterSpec"]).replace('"raydlio-run"', '"raydlio"')
    assert json.loads(same_account) == load("kuberay/raycluster.yaml")["spec"]
    (workers,) = spec["rayClusterSpec"]["workerGroupSpecs"]
    arguments = build_parser().parse_words(shlex.split(spec["entrypoint"])[1:])
    plan = raydlio.plan(**given_flags(arguments, TrainingSettings))
    assert 1 < len(plan.hosts) <= workers["maxReplicas"]
    assert matches(parse_selector(arguments.node_selector), workers["labels"])


def test_the_files_agree_on_rays_version():
    names = ("Dockerfile", "aws.yaml", "gcp.yaml", "kuberay/rayjob.yaml", "kuberay/raycluster.yaml")
    pattern = r'(?:RAY_VERSION=|\]==|rayVersion: ")([\d.]+)'
    assert len({re.search(pattern, (FOLDER / name).read_text())[1] for name in names}) == 1
