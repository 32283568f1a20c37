"""`raydlio doctor`, and the checks that precede each job."""

import pytest

import raydlio
from raydlio.launch.options import Launch
from raydlio.mpi.driver.relay import NotesOnly
from raydlio.runner.session import session
from tests.support.workloads import tiny, write_dataset


def test_healthy_hosts_pass_and_no_secret_shows(cluster, raydlio_cli, tmp_path):
    write_dataset(tiny(), tmp_path / "data")
    (tmp_path / ".env").write_text("AWS_SECRET_ACCESS_KEY=hunter2hunter2\nAWS_REGION=eu-west-1\n")
    done = raydlio_cli("doctor", "--data-dir", "data", "--json")
    assert (done.status, done.json["status"]) == (0, "passed"), done.stderr
    hosts = done.json["hosts"]
    assert [(h["name"], h["interface"], h["dataset"]) for h in hosts] == [
        (name, "lo", "same") for name in ("h1", "h2", "h3")
    ]
    for host in hosts:
        assert host["barrier_s"] > 0
        assert abs(host["clock_offset_s"]) <= host["clock_error_s"]  # They share one clock.
        assert host["versions"]["raydlio"] == raydlio.__version__
    assert done.json["forwarded"]["AWS_REGION"] == "eu-west-1"
    assert "AWS_SECRET_ACCESS_KEY" in done.stderr
    assert "hunter2" not in done.stdout + done.stderr


def test_a_dataset_that_is_too_small_for_the_workload_fails(cluster, tmp_path):
    write_dataset(tiny(), tmp_path / "data")
    workload = tiny(dataset={"num_files_train": 50})
    health = raydlio.doctor(workload, data_dir="data", hosts="h3:4", progress=False)
    (failure,) = [each for each in health.findings if each.level == "failure"]
    assert (health.status, [host.name for host in health.hosts]) == ("failed", ["h3"])
    assert "has 24 .npz files" in failure.message
    assert "dataset.num_files_train=24" in failure.hint


def test_another_raydlio_on_the_hosts_stops_a_job(cluster, monkeypatch, tmp_path):
    theirs = raydlio.__version__
    monkeypatch.setattr(raydlio, "__version__", "99.0")
    with pytest.raises(raydlio.ClusterError, match=rf"another version is on h2 \({theirs}\)"):
        raydlio.execute(["touch", "ran"], hosts="h2")
    assert not (tmp_path / "ran").exists()
    health = raydlio.doctor(hosts="h2", progress=False)
    assert (health.status, health.hosts[0].versions["raydlio"]) == ("failed", theirs)


def test_a_session_notes_each_hosts_ailment_once(cluster, capsys):
    env = dict.fromkeys(["AWS_ACCESS_KEY_ID", "AWS_SECRET_ACCESS_KEY"], "unused")
    env |= {"HTTPS_PROXY": "http://me:hunter2@127.0.0.1:9", "NO_PROXY": ""}
    with session(Launch(hosts="h1:1,h2:1", env=env, progress=NotesOnly())) as current:
        for ranks in (1, 1, 2):
            with current.start_ranks(ranks):
                pass
    notes = [line for line in capsys.readouterr().err.splitlines() if "proxy" in line]
    assert [line.partition(" proxy on ")[2].partition(". ")[0] for line in notes] == [
        "h1 (http://127.0.0.1:9)",
        "h1 (http://127.0.0.1:9), h2 (http://127.0.0.1:9)",
    ]
