"""Kubernetes' real API server and scheduler, in a network namespace. No kubelet runs a pod."""

import copy
import json
import secrets
import subprocess

from tests.support.cluster_files import ROOT
from tests.support.command import eventually
from tests.support.lab import Namespace, sh
from tests.support.tools import missing

PROGRAMS = ROOT / ".ci/tools/kubernetes/bin"


class ControlPlane:
    def __init__(self, stack, folder):
        if not PROGRAMS.is_dir():
            missing("Kubernetes, which `.ci/run --all` installs,")
        self._stack, self._folder, self._space = stack, folder, Namespace(stack)
        token, key = secrets.token_hex(16), folder / "accounts.key"
        sh("openssl", "genrsa", "-out", key)
        (folder / "tokens").write_text(f"{token},admin,admin,system:masters\n")
        server = {"server": "https://127.0.0.1:6443", "insecure-skip-tls-verify": True}
        config = {
            "clusters": [{"name": "test", "cluster": server}],
            "users": [{"name": "test", "user": {"token": token}}],
            "contexts": [{"name": "test", "context": {"cluster": "test", "user": "test"}}],
            "current-context": "test",
        }
        (folder / "config").write_text(json.dumps(config))
        self._serve("etcd", "--data-dir=etcd", "--unsafe-no-fsync")
        self._serve(
            "kube-apiserver",
            *("--bind-address=127.0.0.1", "--advertise-address=127.0.0.1", "--cert-dir=certs"),
            *("--etcd-servers=http://127.0.0.1:2379", "--endpoint-reconciler-type=none"),
            *("--token-auth-file=tokens", "--service-account-issuer=https://127.0.0.1:6443"),
            *(f"--service-account-key-file={key}", f"--service-account-signing-key-file={key}"),
            "--disable-admission-plugins=TaintNodesByCondition",  # Only a kubelet would lift those.
        )
        eventually(lambda: self.attempt("get", "--raw=/readyz").returncode == 0, 180)
        self._serve("kube-scheduler", "--kubeconfig=config", "--secure-port=0", "--leader-elect=0")

    def attempt(self, *words, sending=None):
        command = [*self._space.prefix, PROGRAMS / "kubectl", "--kubeconfig=config", *words]
        text = sending and json.dumps(sending)
        return subprocess.run(command, input=text, cwd=self._folder, capture_output=True, text=True)

    def kubectl(self, *words, sending=None):
        """A warning fails too: that is all that Pod Security gives for a template."""
        done = self.attempt("--warnings-as-errors", *words, sending=sending)
        assert done.returncode == 0, done.stderr
        return done.stdout

    def create(self, thing, *words):
        return self.kubectl("create", "--filename=-", *words, sending=thing)

    def restricted_namespace(self):
        """Returns kubectl's flag for it."""
        name = f"test-{secrets.token_hex(4)}"
        labels = {"pod-security.kubernetes.io/enforce": "restricted"}
        self.create(described("Namespace", {"name": name, "labels": labels}))
        # A controller would make this one.
        self.create(described("ServiceAccount", {"name": "default", "namespace": name}))
        return f"--namespace={name}"

    def add_node(self, name, **capacity):
        metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
        self.create(described("Node", metadata, status={"capacity": capacity | {"pods": "110"}}))

    def _serve(self, program, *words):
        log = self._stack.enter_context((self._folder / f"{program}.log").open("w"))
        command = ["setpriv", "--pdeathsig=KILL", *self._space.prefix, PROGRAMS / program, *words]
        process = subprocess.Popen(command, cwd=self._folder, stdout=log, stderr=log)
        self._stack.callback(process.wait)
        self._stack.callback(process.kill)


def described(kind, metadata, **parts):
    return {"apiVersion": "v1", "kind": kind, "metadata": metadata, **parts}


# KubeRay's operator is not run. These add what its release 1.7 adds to a template, as far as
# admission and the scheduler look at it.


def head_pod(cluster):
    pod = _ray_pod("head", cluster["headGroupSpec"]["template"])
    containers = pod["spec"]["containers"]
    autoscaler = {"name": "autoscaler", "image": containers[0]["image"]}
    if context := cluster["autoscalerOptions"].get("securityContext"):
        autoscaler["securityContext"] = context
    containers.append(autoscaler | {"resources": {"limits": {"cpu": "500m", "memory": "512Mi"}}})
    return pod


def worker_pod(cluster):
    (group,) = cluster["workerGroupSpecs"]
    pod = _ray_pod("worker", group["template"])
    ray = pod["spec"]["containers"][0]
    copied = {key: ray[key] for key in ("image", "securityContext", "env") if key in ray}
    pod["spec"]["initContainers"] = [{"name": "wait-gcs-ready", **copied}]
    return pod


def submitter_pod(job):
    image = job["rayClusterSpec"]["headGroupSpec"]["template"]["spec"]["containers"][0]["image"]
    default = {"spec": {"containers": [{"name": "ray-job-submitter", "image": image}]}}
    return _pod("submitter", job.get("submitterPodTemplate", default))


def _ray_pod(role, template):
    pod = _pod(role, template)
    volume = {"name": "shared-mem", "emptyDir": {"medium": "Memory"}}
    pod["spec"].setdefault("volumes", []).append(volume)
    return pod


def _pod(role, template):
    metadata = template.get("metadata", {}) | {"generateName": f"{role}-"}
    return described("Pod", metadata, spec=copy.deepcopy(template["spec"]))
