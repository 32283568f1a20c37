"""The KubeRay manifests on a real control plane, under Pod Security `restricted`."""

import contextlib
import json
import os

import pytest
import yaml

from tests.support.cluster_files import FOLDER, load
from tests.support.command import eventually
from tests.support.kubernetes import ControlPlane, head_pod, submitter_pod, worker_pod
from tests.support.lab import needs_root

pytestmark = [pytest.mark.slow, needs_root]

each_manifest = pytest.mark.parametrize("name", ["kuberay/raycluster.yaml", "kuberay/rayjob.yaml"])


@pytest.fixture(scope="module")
def plane(no_call_home, tmp_path_factory):
    with contextlib.ExitStack() as stack:
        yield ControlPlane(stack, tmp_path_factory.mktemp("kubernetes"))


def namespace_for(plane, name):
    """With all that the manifest makes beside KubeRay's own resource, and with no Secret."""
    namespace = plane.restricted_namespace()
    for thing in list(yaml.safe_load_all((FOLDER / name).read_text()))[:-1]:
        plane.create(thing, namespace)
    return namespace


@each_manifest
def test_every_pod_is_admitted(plane, name):
    namespace, spec = namespace_for(plane, name), load(name)["spec"]
    cluster = spec.get("rayClusterSpec", spec)
    pods = [head_pod(cluster), worker_pod(cluster)]
    for pod in pods if cluster is spec else [*pods, submitter_pod(spec)]:
        plane.create(pod, namespace, "--dry-run=server")
        del pod["spec"]["containers"][-1]["securityContext"]
        refusal = plane.attempt("create", namespace, "--filename=-", sending=pod)
        assert 'violates PodSecurity "restricted' in refusal.stderr


def test_the_scheduler_gives_each_worker_a_machine_of_its_own(plane):
    namespace = namespace_for(plane, name := "kuberay/raycluster.yaml")
    for node in "abc":  # Each has room for all of the pods.
        plane.add_node(node, cpu="128", memory="1Ti")
    cluster = load(name)["spec"]
    for pod in (head_pod(cluster), *[worker_pod(cluster)] * 4):
        plane.create(pod, namespace)

    def pods():
        return json.loads(plane.kubectl("get", "pods", namespace, "--output=json"))["items"]

    eventually(lambda: all(pod["status"].get("conditions") for pod in pods()), 120)
    head, *workers = pods()
    assert head["spec"]["nodeName"]
    assert sorted(pod["spec"].get("nodeName", "") for pod in workers) == ["", "a", "b", "c"]
    (waiting,) = (pod for pod in workers if "nodeName" not in pod["spec"])
    assert "anti-affinity" in waiting["status"]["conditions"][0]["message"]


@each_manifest
def test_kuberays_definitions_accept_the_manifest(plane, name):
    if not (folder := os.environ.get("KUBERAY_CRDS")):
        pytest.skip("set KUBERAY_CRDS to ray-operator/config/crd/bases in a checkout of KubeRay")
    plane.attempt("apply", "--server-side", f"--filename={os.path.abspath(folder)}")
    eventually(lambda: plane.attempt("get", "rayjobs,rayclusters").returncode == 0, 60)
    namespace = plane.restricted_namespace()
    plane.kubectl("apply", namespace, "--validate=strict", f"--filename={FOLDER / name}")
    (mistyped := load(name))["spec"]["rayVerson"] = "2"
    refusal = plane.attempt("create", namespace, "--filename=-", sending=mistyped)
    assert 'unknown field "spec.rayVerson"' in refusal.stderr
