"""`raydlio exec` on a real cluster: placement, variables, output, and how it ends."""

import io
import os
import socket
import subprocess

import psutil
import pytest

import raydlio
from raydlio.cli.main import build_parser, main
from raydlio.units import MIB
from tests.support.command import RAYDLIO, eventually

# It leaves one process in its group and one that has escaped into a session of its own.
FAMILY = "sleep 300 & echo $! >>pids; setsid sleep 300 & echo $$ $! >>pids; "


def survivors(folder):
    def runs(pid):
        try:
            return psutil.Process(pid).status() != "zombie"
        except psutil.NoSuchProcess:
            return False

    return [pid for pid in map(int, (folder / "pids").read_text().split()) if runs(pid)]


def execute(script, **options):
    out, err = io.BytesIO(), io.BytesIO()
    done = raydlio.execute(["sh", "-c", script], stdout=out, stderr=err, **options)
    return done, out.getvalue(), err.getvalue()


def test_hostname_on_four_ranks(cluster, raydlio_cli):
    done = raydlio_cli("exec", "-n", 4, "--tag-output", "--", "hostname")
    assert (done.status, done.messages) == (0, "")
    lines = [f"[1,{rank}]<stdout>:{socket.gethostname()}" for rank in range(4)]
    assert sorted(done.stdout.splitlines()) == lines


def test_ranks_get_their_place_the_folder_and_no_token(cluster, tmp_path):
    script = "env >env$RANK; echo $RANK $LOCAL_RANK $LOCAL_WORLD_SIZE $WORLD_SIZE $X; pwd -P >&2"
    done, out, err = execute(
        script, hosts="h2:96,h1:96", num_processes=3, processes_per_host=2, env=["X=a b"]
    )
    assert (done.status, done.exit_status, done.ranks) == ("completed", 0, 3)
    assert sorted(out.splitlines()) == [b"0 0 2 3 a b", b"1 1 2 3 a b", b"2 0 1 3 a b"]
    assert set(err.decode().splitlines()) == {str(tmp_path.resolve())}
    envs = [(tmp_path / f"env{rank}").read_text() for rank in range(3)]
    assert not any(cluster.token in env or "=stale" in env for env in envs)
    (master,) = {tuple(sorted(x for x in env.split("\n") if x[:7] == "MASTER_")) for env in envs}
    assert master[0] == "MASTER_ADDR=127.0.0.1"
    assert 1024 < int(master[1].removeprefix("MASTER_PORT=")) < 65536


def test_a_worker_keeps_its_own_identity_unless_another_is_chosen(cluster, monkeypatch):
    monkeypatch.setenv("AZURE_CLIENT_ID", "heads")
    script = "echo $RANK $AZURE_CLIENT_ID"
    for env, second in (([], b"1 workers"), (["AZURE_CLIENT_ID"], b"1 heads")):
        _, out, _ = execute(script, hosts="h1,h2", num_processes=2, env=env)
        assert sorted(out.splitlines()) == [b"0 heads", second]


def test_a_labels_count_is_for_each_of_its_nodes(cluster):
    done, _, _ = execute("true", hosts="rack=b:2,h1", num_processes=5)
    assert done.ranks_by_host == {"h2": 2, "h3": 2, "h1": 1}


def test_the_first_failure_ends_every_rank_and_all_they_started(cluster, tmp_path):
    script = FAMILY + (
        "if [ $RANK = 0 ]; then trap '' TERM; touch ready; wait; fi; "
        "until [ -e ready ]; do sleep 0.05; done; printf 'last words' >&2; exit 7"
    )
    done, _, err = execute(script, hosts="h1,h2", tag_output=True)
    assert (done.status, done.exit_status, done.rank, done.host) == ("failed", 7, 1, "h2")
    assert err == b"[1,1]<stderr>:last words\n"
    assert survivors(tmp_path) == []


def test_a_quiet_child_is_no_stall_but_has_a_timeout(cluster, tmp_path):
    done, _, _ = execute(FAMILY + "wait", num_processes=1, timeout=3, stall_timeout=1.5)
    assert (done.exit_status, done.message) == (124, "rank 0 on h1 still ran after 3 s")
    assert survivors(tmp_path) == []


def test_the_timeout_holds_while_nobody_reads_the_output(cluster, tmp_path):
    class Stuck(io.BytesIO):
        def write(self, data):
            eventually(lambda: not survivors(tmp_path), 20)
            return len(data)

    command = ["sh", "-c", FAMILY + "echo ready; wait"]
    done = raydlio.execute(command, num_processes=1, timeout=2, stdout=Stuck())
    assert (done.exit_status, done.message) == (124, "rank 0 on h1 still ran after 2 s")


@pytest.mark.slow
def test_a_flood_arrives_whole_and_waits_for_a_slow_reader(cluster, tmp_path):
    script = (
        'touch began$RANK; yes "$RANK$RANK$RANK $(printf %0995d 0)" | head -n 100000; touch end'
    )
    command = [*RAYDLIO, "exec", "--hosts", "h1,h2", "sh", "-c", script]
    # Or glibc would keep freed buffers for each of Ray's threads, over 100 MiB at times.
    env = os.environ | {"MALLOC_MMAP_THRESHOLD_": "131072"}
    with subprocess.Popen(command, stdout=subprocess.PIPE, env=env) as driver:
        first = driver.stdout.readline()
        with pytest.raises(subprocess.TimeoutExpired):
            driver.wait(1.5)
        assert not (tmp_path / "end").exists()
        counts, before = {first: 1}, psutil.Process(driver.pid).memory_full_info().uss
        for number, line in enumerate(driver.stdout):
            counts[line] = counts.get(line, 0) + 1
            if number == 180_000:
                assert psutil.Process(driver.pid).memory_full_info().uss - before < 50 * MIB
    assert driver.returncode == 0
    assert counts == {b"%s %s\n" % (rank, b"0" * 995): 100_000 for rank in (b"000", b"111")}


def test_no_child_survives_a_killed_driver(cluster, start, tmp_path):
    running = start("exec", "-n", 1, "sh", "-c", FAMILY + "echo ready >&2; wait")
    running.wait_for("ready")
    assert len(survivors(tmp_path)) == 3
    running.process.kill()
    eventually(lambda: not survivors(tmp_path))


def test_mpiruns_flags_run_with_one_note_for_those_that_need_mpi(cluster, raydlio_cli):
    flags = "--mca btl tcp -bind-to none --map-by node -v -d --prefix /usr -x UNSET"
    done = raydlio_cli("exec", "-n", 1, *flags.split(), "--", "sh", "-c", "env; echo :")
    assert done.status == 0, done.stderr
    assert [line for line in done.stderr.splitlines() if line.startswith("note:")] == [
        "note: `exec` supplies no MPI, so these have no effect: --mca, --prefix",
        "note: -x UNSET: no such variable is set, so the ranks get none",
    ]
    assert not any(word in done.stdout for word in ("UNSET", "OMPI_", "PMI_", "PMIX_"))


def test_an_mpirun_line_parses():
    line = "exec --tag-output -np 576 -N 8 --hostfile hosts -x PATH -x NCCL_DEBUG=INFO ./program"
    given = build_parser().parse_words(line.split())
    assert (given.ranks, given.per_host, given.hostfile) == (576, 8, "hosts")
    assert (given.env, given.command) == (["PATH", "NCCL_DEBUG=INFO"], ["--", "./program"])
    given = build_parser().parse_words(
        ["exec", "--hosts", "a,b", "sort", "-n", "-h", "--timeout", "1", "--", "x"]
    )
    assert (given.hosts, given.ranks, given.timeout) == (["a,b"], None, None)
    assert given.command == ["--", "sort", "-n", "-h", "--timeout", "1", "--", "x"]


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("exec -n 2", "no command is given"),
        ("exec -n 2 --", "no command is given"),
        ("exec -n 0 true", "-n must be at least 1"),
        ("exec -N 0 true", "-N is 0"),
        ("exec --timeout nan true", "--timeout is nan"),
        ("exec --hosts rack=a -n 1 true", "there is no Ray cluster"),
        ("exec --hosts a,me@a true", "a and me@a are the same host"),
        ("cluster up", "needs the names of other machines"),
    ],
)
def test_bad_usage_starts_nothing(words, message, capsys):
    assert main(words.split()) == 2
    assert message in capsys.readouterr().err
