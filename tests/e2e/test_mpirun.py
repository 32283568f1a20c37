"""`raydlio mpirun` on the shared cluster: streams, variables, the shim, and jobs that go wrong."""

import io
import os
import signal
import subprocess
from pathlib import Path

import psutil
import pytest

import raydlio
from tests.support.cluster import ray_cluster
from tests.support.command import RAYDLIO, eventually
from tests.support.mpi import compiled_ring, is_right, ring_lines


@pytest.fixture(scope="module")
def ring(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ring")
    return lambda library: str(compiled_ring(library, folder))


def mpirun(command, **options):
    out, err = io.BytesIO(), io.BytesIO()
    done = raydlio.mpirun(command, stdout=out, stderr=err, **{"timeout": 90, **options})
    return done, out.getvalue().decode(), err.getvalue().decode()


@pytest.mark.parametrize("library", ["mpich", "openmpi4", "openmpi5"])
def test_a_program_hidden_in_a_shell_joins_the_job(library, cluster, ring):
    done, out, err = mpirun(["sh", "-c", f"{ring(library)}; true"], hosts="h2:2,h1:1")
    assert (done.status, done.mpi) == ("completed", "pmi" if library == "mpich" else "pmix"), err
    assert is_right(ring_lines(out), "221")


# So that MPI_Init depends on no daemon, and on no session folder that other tests use too.
OWN_FOLDER = ["sh", "-c", 'TMPDIR=$(mktemp -d "$HOME/XXXX") exec "$0"']
SINGLETON = {"schizo": "orte", "ess": "singleton", "ess_singleton_isolated": "1"}


@pytest.mark.parametrize(
    ("library", "wrapper", "options", "hint"),
    [
        ("openmpi5", [], {"mpi": "pmi"}, "Use --mpi pmix"),
        ("mpich", [], {"mpi": "pmix"}, "Use --mpi pmi."),
        ("openmpi4", OWN_FOLDER, {"mca": SINGLETON}, "did not use the PMIx"),
        ("mpich", ["env", "-i", "UCX_NET_DEVICES=lo"], {}, "such as `env -i`"),
    ],
)
def test_worlds_of_one_fail(library, wrapper, options, hint, cluster, ring):
    done, _, err = mpirun([*wrapper, ring(library)], hosts="h1:2", **options)
    assert (done.status, done.exit_status) == ("failed", 1)
    assert "as a world of one, without joining the job" in done.message, err
    assert hint in done.hint


def test_hosts_come_from_a_variable_and_may_count_their_own_cores(cluster, tmp_path, monkeypatch):
    (tmp_path / "hosts").write_text("h1\nh2\nh1\n")
    monkeypatch.setenv("HYDRA_HOST_FILE", str(tmp_path / "hosts"))
    _, out, _ = mpirun(["sh", "-c", "echo $RANK:$LOCAL_RANK"], num_processes=5)
    assert sorted(out.split()) == ["0:0", "1:0", "2:1", "3:2", "4:1"]
    done, _, _ = mpirun(["true"], hosts="h1:1,h2:auto", num_processes=2)
    assert done.ranks_by_host == {"h1": 1, "h2": 1}


def test_a_program_that_never_initialises_mpi_is_no_world_of_one(cluster, ring):
    done, out, _ = mpirun([ring("openmpi4"), "help"], num_processes=2)
    assert (done.status, done.mpi, out) == ("completed", None, "usage\n" * 2)


def test_a_rank_that_skips_init_or_finalize_is_named(cluster, ring):
    programs = [raydlio.Program([ring("openmpi5")], 2), raydlio.Program(["true"], 1)]
    done, _, _ = mpirun(programs, hosts="h1:2,h2:1")
    assert done.message.startswith("rank 2 on h2 ended without calling MPI_Init")
    done, _, _ = mpirun([ring("mpich"), "leave"], hosts="h1:2")
    assert (done.exit_status, done.message) == (
        1,
        "rank 1 on h1 ended without calling MPI_Finalize",
    )


def test_ranks_missing_from_init_are_named_when_the_wait_runs_out(cluster, ring, capfd):
    programs = [raydlio.Program([ring("mpich")], 1), raydlio.Program(["sleep", "300"], 2)]
    raydlio.execute(["true"], hosts="h1,h2")  # The same limit is on the actors' start.
    done, _, _ = mpirun(programs, hosts="h1:1,h2:2", startup_timeout=5)
    assert done.exit_status == 1
    assert done.message.endswith("1 rank was waiting in MPI_Init for ranks 1-2 on h2")
    states = [each.state for each in done.rank_statuses]
    assert states == ["waits in MPI_Init", *["has not called MPI_Init"] * 2]
    assert "sleep, sleeping" in capfd.readouterr().err


def test_sigusr1_shows_the_ranks_and_ctrl_c_ends_them(cluster, ring, start):
    running = start("mpirun", "--json", "-H", "h1,h2", ring("openmpi4"), "hang")
    running.wait_for("rank=1")
    running.process.send_signal(signal.SIGUSR1)
    running.wait_for("RANK  HOST")
    assert running.process.poll() is None
    running.process.send_signal(signal.SIGINT)
    done = running.finish()
    assert (done.status, done.json["status"]) == (130, "interrupted")
    spinning, hung = done.json["rank_statuses"]
    assert (hung["host"], hung["state"]) == ("h2", "has joined the job")
    assert spinning["cpu_percent"] > hung["cpu_percent"] == 0
    assert done.stderr.count("RANK  HOST") == 2
    if os.geteuid() == 0:  # Others may lack leave to trace.
        assert "pause" in hung["stack"]
    assert not any(psutil.pid_exists(each["pid"]) for each in (spinning, hung))


def test_a_killed_supervisor_takes_its_ranks_and_files_along(cluster, start, tmp_path):
    script = "echo $$ $PPID $OMPI_MCA_btl_vader_backing_directory >ids$RANK; echo up$RANK >&2"
    running = start("mpirun", "-H", "h1,h2", "sh", "-c", f"{script}; exec sleep 300")
    running.wait_for("up0")
    running.wait_for("up1")
    ids = [(tmp_path / f"ids{rank}").read_text().split() for rank in range(2)]
    os.kill(int(ids[1][1]), signal.SIGKILL)
    done = running.finish()
    assert done.status == 1
    assert "host h2 failed: the supervisor of its ranks was killed" in done.stderr
    eventually(
        lambda: not any(psutil.pid_exists(int(p)) or Path(f).exists() for p, _, f in ids), 10
    )


def test_rank_0_reads_all_of_a_piped_input_and_output_goes_to_files(cluster, tmp_path):
    words = ["mpirun", "-H", "h2:1,h1:1", "-output-filename", "logs", "-tag-output", "wc", "-c"]
    done = subprocess.run([*RAYDLIO, *words], input=bytes(5_000_000), capture_output=True)
    lines = [b"[1,0]<stdout>:5000000", b"[1,1]<stdout>:0"]
    assert sorted(done.stdout.splitlines()) == lines, done.stderr
    assert (tmp_path / "logs/1/rank.0/stdout").read_bytes() == lines[0] + b"\n"


def test_a_tool_needs_only_its_path_changed(cluster, raydlio_cli, tmp_path):
    assert raydlio_cli("mpirun", "--shim", "my bin").status == 0
    (tmp_path / "work").mkdir()
    (tmp_path / "work/show").write_text(
        '#!/bin/sh\necho "$OMPI_COMM_WORLD_RANK $PMI_RANK $MPI_LOCALRANKID $AWS_SECRET_ACCESS_KEY '
        '$OMPI_MCA_btl $A ${PWD##*/} $1"\n'
    )
    (tmp_path / "work/show").chmod(0o755)
    env = {**os.environ, "AWS_SECRET_ACCESS_KEY": "fresh"}
    env["PATH"] = f"{tmp_path}/my bin:{env['PATH']}"
    line = (
        "mpiexec --allow-run-as-root --mca btl ^vader -wdir work -genv A all "
        "-n 1 -host h3 show '$x y' : -n 2 -host h2:2 -env A own show"
    )
    done = subprocess.run(line, shell=True, env=env, capture_output=True, text=True, input="")
    assert sorted(done.stdout.splitlines()) == [
        "0 0 0 fresh ^vader all work $x y",
        "1 1 0 fresh ^vader own work ",
        "2 2 1 fresh ^vader own work ",
    ], done.stderr


@pytest.mark.slow
def test_ranks_see_their_hosts_gpus_where_ray_hides_them(monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "2,3")
    monkeypatch.setenv("RAY_ACCEL_ENV_VAR_OVERRIDE_ON_ZERO", "1")
    with ray_cluster(["gpu"]) as own:
        command = [*RAYDLIO, "mpirun", "printenv", "CUDA_VISIBLE_DEVICES"]
        env = {**os.environ, **own.env, "CUDA_VISIBLE_DEVICES": "9"}
        assert subprocess.check_output(command, env=env, input=b"") == b"2,3\n"
