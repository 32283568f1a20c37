"""Ray over real ssh, between hosts that are network namespaces."""

import contextlib
import json
import re
import socket
import stat
import subprocess
import sys
import venv
from pathlib import Path

import psutil
import pytest
import yaml

from raydlio.launch.ssh.messages import LEASE_S
from tests.support.command import eventually
from tests.support.lab import Lab, needs_root, sh
from tests.support.tools import missing
from tests.support.workloads import tiny, write_dataset

pytestmark = needs_root

HOSTS = ("--hosts", "a,b")
# With these a command that ends at all has found the fault itself, and has not just timed out.
NO_TIMEOUTS = ("--startup-timeout", 3600, "--stall-timeout", 3600)
LONG = tiny(train={"epochs": 2000, "computation_time": 0.02})


@pytest.fixture(scope="module")
def shared_lab():
    with contextlib.ExitStack() as stack:
        yield Lab(stack)


@pytest.fixture
def lab(shared_lab):
    yield shared_lab
    shared_lab.reset()


@pytest.fixture
def cli(lab, raydlio_cli):
    return lambda *words, **env: raydlio_cli(*words, **lab.settings(**env))


@pytest.fixture
def run(lab, start, tmp_path):
    def begin(workload, *words):
        write_dataset(workload, tmp_path / "data")
        (tmp_path / "w.yaml").write_text(yaml.safe_dump(workload.to_dict()))
        common = ("--config", "w.yaml", "--data-dir", "data", "--num-accelerators", 2, "--json")
        return start("run", *common, *HOSTS, *words, **lab.settings())

    return begin


def called(name, processes):
    """Without their forks, which have the same name until they start another program."""
    found = []
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            if process.name().startswith(name) and process.parent().name() != process.name():
                found.append(process)
    return found


def assert_rows_without_a_barrier(lab, text, network=0):
    for name in ("a", "b"):
        row = rf"^{name} +{lab.address(name, network)} +eth{network} .* GiB .* ms +-$"
        assert re.search(row, text, re.M), text


def test_a_run_leaves_nothing_behind_and_spares_another_ray(lab, run):
    other = subprocess.Popen(
        [*lab.spaces["a"].prefix, sys.executable, "-m", "raydlio.launch.cluster.node"],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
    )
    other.stdin.write(b'{"token": "another", "cpus": 0}\n')
    other.stdin.flush()
    assert "address" in json.loads(other.stdout.readline())
    theirs = called(("raylet", "gcs_server"), lab.spaces["a"].processes())
    assert len(theirs) == 2

    # Only the hosts have eth1, so the barrier goes over it and Ray goes round.
    done = run(tiny(), "--interface", "eth1").finish()
    assert done.status == 0, done.stderr
    assert done.json["train"]["steps_by_rank"] == [6, 6]
    assert [(host["hostname"], host["address"]) for host in done.json["hosts"]] == [
        ("host-a", lab.address("a", 1)),
        ("host-b", lab.address("b", 1)),
    ]
    assert all(each.is_running() and each.status() != "zombie" for each in theirs)
    other.communicate(timeout=60)
    eventually(lambda: not lab.leftovers())


def test_the_nodes_show_no_token_call_nobody_and_end_with_a_killed_driver(lab, run):
    for space in lab.spaces.values():
        space.watch_calls_out()
    running = run(LONG)
    running.wait_for("epoch 1/2000: 6 steps")
    processes = [each for each in lab.leftovers() if isinstance(each, psutil.Process)]
    raylets = called("raylet", processes)
    (token,) = {raylet.environ()["RAY_AUTH_TOKEN"] for raylet in raylets}
    assert len(raylets) == 3
    for process in processes:
        with contextlib.suppress(psutil.NoSuchProcess):
            assert token not in " ".join(process.cmdline())
    assert not called("ray::Rank", lab.spaces["head"].processes())
    assert set(metrics_answers(lab)) == {"401"}
    running.process.kill()
    eventually(lambda: not lab.leftovers())
    assert [space.calls_out() for space in lab.spaces.values()] == [0, 0, 0]


ASK_FOR_METRICS = """if True:
    import http.client, sys
    for target in sys.argv[1:]:
        connection = http.client.HTTPConnection(target, timeout=20)
        try:
            connection.request("GET", "/metrics")
            print(connection.getresponse().status)
        except (http.client.HTTPException, ConnectionError):  # Most of the ports speak gRPC.
            pass
"""


def metrics_answers(lab):
    """What host b gets, with no token, from each port that Ray opened on the head and on a."""
    targets = []
    for name in ("head", "a"):
        listed = sh(*lab.spaces[name].prefix, "ss", "-Hltnp").splitlines()
        ports = {line.split()[3].rpartition(":")[2] for line in listed if "sshd" not in line}
        assert ports
        targets += [f"{lab.address(name)}:{port}" for port in ports]
    return sh(*lab.spaces["b"].prefix, sys.executable, "-c", ASK_FOR_METRICS, *targets).split()


@pytest.mark.slow
def test_the_oldest_ray_which_cannot_guard_its_metrics_serves_none(lab, start):
    if not (folder := Path(__file__).parents[2] / ".ci/tools/oldest-ray").is_dir():
        missing("the oldest Ray")
    python = f"env PYTHONPATH={folder} {sys.executable}"
    words = "run -m unet3d -g h100 -na 2 -dd null:// -p train.epochs=1000 train.computation_time=.1"
    settings = lab.settings(PYTHONPATH=str(folder), RAYDLIO_PYTHON=python)
    running = start(*words.split(), *HOSTS, **settings)
    running.wait_for("epoch 2/")
    assert "200" not in metrics_answers(lab)
    assert "live metrics" not in running.stderr


@pytest.mark.slow
def test_a_host_that_is_cut_off_is_named_and_then_cleans_itself(lab, run):
    running = run(LONG, *NO_TIMEOUTS)
    running.wait_for("epoch 1/2000: 6 steps")
    lab.block("b", "iifname != lo")
    for name in ("head", "a"):
        lab.block(name, f"ip saddr {lab.address('b')}")
    done = running.finish()
    assert done.status == 1
    assert "rank 1 on b" in done.json["error"]["message"]
    assert done.json["status"] == "failed"
    eventually(lambda: not lab.leftovers(["head", "a"]))

    def cleaned():  # sshd itself holds the dead connection until TCP gives up.
        left = lab.leftovers(["b"])
        with contextlib.suppress(psutil.NoSuchProcess):
            return all(isinstance(each, psutil.Process) and "sshd" in each.name() for each in left)

    eventually(cleaned, LEASE_S + 60)


def test_a_kept_cluster_serves_later_commands_until_it_is_taken_down(lab, cli):
    assert cli("cluster", "status").status == 1
    up = cli("cluster", "up", "--hosts", "a,b,localhost", "--json")
    assert (up.status, up.json["status"]) == (0, "up"), up.stderr
    (record,) = (lab.folder / "state/raydlio").iterdir()
    assert stat.S_IMODE(record.stat().st_mode) == 0o600
    assert json.loads(record.read_text())["token"] not in up.stdout + up.stderr
    assert cli("cluster", "up", "--hosts", "a").status == 2

    no_ssh = {"RAYDLIO_SSH": "false"}
    done = cli("exec", "--tag-output", "hostname", **no_ssh)
    names = ("host-a", "host-b", socket.gethostname())
    assert sorted(done.stdout.split()) == [f"[1,{n}]<stdout>:{x}" for n, x in enumerate(names)]
    assert "using the cluster kept on a, b" in done.stderr

    for name in ("a", "b"):
        (lab.folder / f"local-{name}/sample.bin").write_text(f"on {name}")
    done = cli("doctor", *HOSTS, "--data-dir", lab.local, **no_ssh)
    assert done.status == 1
    assert re.search(rf"^a +{lab.address('a')} +eth0 .* same$", done.stdout, re.M)
    assert re.search(rf"^b +{lab.address('b')} +eth0 .* differs$", done.stdout, re.M)
    assert re.search(r"sample.bin is 4 bytes .* on a, and 4 bytes .* on b", done.stdout)

    lab.block("a", f"ip saddr {lab.address('b')}")
    done = cli("doctor", *HOSTS, *NO_TIMEOUTS)
    assert done.status == 1
    assert re.search(r"failure: .*\bon b\b.*\bon a\b", done.stdout), done.stdout
    assert_rows_without_a_barrier(lab, done.stdout)

    (raylet,) = called("raylet", lab.spaces["b"].processes())
    raylet.kill()
    eventually(lambda: not json.loads(record.read_text())["hosts"][1]["up"])
    status = cli("cluster", "status")
    assert status.status == 1
    assert re.search(r"^a .* up\nb .* lost$", status.stdout, re.M)
    done = cli("exec", "true")
    assert (done.status, "has lost b" in done.stderr) == (1, True)

    assert cli("cluster", "down").status == 0
    assert not record.exists()
    eventually(lambda: not lab.leftovers())


@pytest.mark.parametrize("fault", ["blocked", "wrong interface"])
def test_doctor_and_run_name_the_pair_that_cannot_talk(lab, run, start, fault):
    words = ("--interface", "eth2") if fault == "wrong interface" else ()
    if fault == "blocked":
        lab.block("a", f"ip saddr {{ {lab.address('b')}, {lab.address('b', 1)} }}")
    flags = (*words, *NO_TIMEOUTS)
    both = [run(tiny(), *flags), start("doctor", *HOSTS, *flags, **lab.settings())]
    for running in both:
        done = running.finish()
        assert done.status == 1
        address = lab.address("a", 2 if words else 0)
        assert f"b cannot reach a at {address}" in done.stdout + done.stderr
        assert "--interface" in done.stdout + done.stderr
    assert_rows_without_a_barrier(lab, done.stdout, 2 if words else 0)
    eventually(lambda: not lab.leftovers())


@pytest.mark.slow
def test_each_way_that_a_login_fails_is_named_with_its_fix(lab, start, tmp_path):
    venv.create(tmp_path / "bare", symlinks=True)
    (tmp_path / "old/ray-2.9.0.dist-info").mkdir(parents=True)
    (tmp_path / "old/ray-2.9.0.dist-info/METADATA").write_text("Name: ray\nVersion: 2.9.0\n")
    (tmp_path / "changed").write_text(f"* {Path(lab.folder, 'other_key.pub').read_text()}")
    cases = {
        "to b over ssh: its host key is unknown.*accept-new": {"SSH": lab.ssh(known="empty")},
        "to b over ssh: its host key has changed": {"SSH": lab.ssh(known=tmp_path / "changed")},
        "to b over ssh: the login was refused.*ssh-copy-id": {"SSH": lab.ssh(key="other_key")},
        "to b over ssh: .*Connection refused": {"SSH": f"{lab.ssh()} -p 23"},
        "b cannot run /no/python.*RAYDLIO_PYTHON": {"PYTHON": "/no/python"},
        "on b has no module raydlio.*Install": {"PYTHON": f"{tmp_path}/bare/bin/python"},
        "b has Ray 2.9.0, but this machine has Ray.*Install Ray": {
            "PYTHON": f"env PYTHONPATH={tmp_path}/old {sys.executable}"
        },
    }
    for pattern, env in cases.items():
        settings = lab.settings(**{f"RAYDLIO_{name}": value for name, value in env.items()})
        done = start("cluster", "up", *HOSTS, **settings).finish()
        assert done.status == 1
        assert re.search(pattern, done.stderr, re.S), done.stderr
        assert re.search(r"\ba (over|cannot|has)", done.stderr)
    hosts = "a,stranger@b,localhost"
    done = start("doctor", "--hosts", hosts, "--json", **lab.settings()).finish()
    assert (done.status, [host["name"] for host in done.json["hosts"]]) == (1, ["a", "localhost"])
    assert "cannot log in to stranger@b" in done.stderr
    done = start("cluster", "up", *HOSTS, "--interface", "ib0", **lab.settings()).finish()
    assert done.status == 2
    assert "b: this host has no address on the interface ib0" in done.stderr
    eventually(lambda: not lab.leftovers())


def test_ssh_goes_to_the_port_and_the_user_of_a_hostfile(cli, tmp_path):
    (tmp_path / "hosts").write_text("a port=22 user=root slots=1\nb port=23 slots=1\n")
    done = cli("exec", "--hostfile", "hosts", "true")
    assert done.status == 1
    assert re.search("to b over ssh: .*port 23: Connection refused", done.stderr), done.stderr
    assert "a over ssh" not in done.stderr
