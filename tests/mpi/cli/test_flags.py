"""mpirun lines as people type them."""

import subprocess

import pytest

from raydlio.cli.main import main
from raydlio.mpi.driver.job import resolved_exports
from tests.support.mpirun_lines import hosts_of, read


@pytest.fixture(autouse=True)
def hostfile(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hosts").write_text("a slots=2\nb:1\n")


@pytest.mark.parametrize(
    "flags",
    [
        "-n 2|-np 2|-N 2|-npernode 2|-ppn 2|-H a|-host a|-hosts a|-hostfile hosts|-f hosts",
        "-machinefile hosts|-x A=1|-genv A 1|-env A 1|-mca btl -x|-map-by node|-rank-by node",
        "-bind-to core|-wdir /|-prefix /usr|-tag-output|-output-filename o|-timeout 5|-v|-d",
        "-oversubscribe",
    ],
)
def test_one_dash_is_as_two(flags):
    def meaning(text):
        line = read(f"--allow-run-as-root {text} program -n 9")
        assert line.request.programs[0].words == ["program", "-n", "9"]
        return line.request, line.options

    for flag in flags.split("|"):
        assert meaning(flag) == meaning(f"-{flag}") != meaning("")


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("--hostfile hosts p", "aab"),
        ("-n2 -Ha:2,b:2 p", "aa"),
        ("-np 4 -H a,b,a,b p", "aabb"),
        ("-N 2 -hostfile hosts p", "aabb"),
        ("-np 5 --oversubscribe -hostfile hosts p", "aaabb"),
        ("-np 5 --mca rmaps_base_oversubscribe 1 -hostfile hosts p", "aaabb"),
        ("-n 7 -f hosts p", "aabaaba"),
        ("-n 6 -ppn 2 -hosts a,b p", "aabbaa"),
        ("-n 5 -rr -f hosts p", "ababa"),
        ("-n 7 -grr 3 -hosts a,b p", "aaabbba"),
        ("-n 3 -hosts-group n[1-2] p", "n1n2n1"),
        ("-n 4 -hosts a,b p", "aabb"),
        ("-n 4 -hostfile hosts -H b,c p", "bbcc"),
        ("-n 3 -f hosts --num-client-hosts 1 p", "aaa"),
        ("-n 5 -hostlist a,b --accelerators-per-host 2 p", "aabba"),
        ("-n 3 -bynode -H a:3,b:3 p", "aba"),
        ("-n 1 -H b p : -n 2 -H a:2 q : -n 1 -H b r", "baab"),
        ("-n 1 p : --map-by node -n 3 --hostfile hosts --oversubscribe q", "aaba"),
    ],
)
def test_hosts_of_the_ranks(line, expected):
    assert hosts_of(line) == expected


def test_variables_are_for_the_job_or_for_one_program():
    line = read("-x A=1 -genv B=2 -env C 3 -n 1 p : -n 1 -x A=4 -genv D 5 --mca btl self q")
    assert line.options["env"] == ["A=1", "B=2", "D=5"]
    assert [program.env for program in line.request.programs] == [{"C": "3"}, {"A": "4"}]
    assert line.request.variables == {"OMPI_MCA_btl": "self"}


def test_parameters_of_open_mpis_daemons_are_listed_and_not_passed_on():
    line = read("--mca plm_rsh_no_tree_spawn 1 --mca routed direct p")
    assert line.ignored == ["--mca plm_rsh_no_tree_spawn", "--mca routed"]
    assert line.request.variables == {}


def test_an_unset_variable_is_a_note_that_shows_no_secret(monkeypatch):
    monkeypatch.setenv("MY_TOKEN", "hunter2hunter2")
    notes = []
    assert resolved_exports(["MY_TOK*", "hunter2hunter2", "A=1"], None, notes.append) == [
        "MY_TOKEN",
        "A=1",
    ]
    assert notes == ["note: -x ***: no such variable is set, so the ranks get none"]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("-nolocal p", "cannot honour -nolocal"),
        ("-soft=1:4 p", "cannot honour -soft"),
        ("-rankmap 0,1 p", "cannot honour -rankmap"),
        ("--hostfile hosts --hostfile other p", "more than one hostfile is given: hosts and other"),
        ("-f hosts -machinefile other p", "more than one hostfile"),
        ("-n 1 -hostfile hosts p : -n 1 -hostfile other q", "a different --hostfile for each"),
        ("-N 2 -ppn 3 p", "more than one number of ranks for each host"),
        ("--npersocket 1 --map-by node p", "more than one mapping"),
        ("-n 4 --nooversubscribe -f hosts p", "3 slots for 4 ranks"),
        ("--hostfile hosts -H +n1 p", "picks from another list"),
        ("--rankfile r p", "cannot honour --rankfile"),
        ("--mca rmaps seq p", "cannot honour --mca rmaps"),
        ("--stdin all p", "cannot honour --stdin all"),
        ("--output file=x p", "cannot honour --output file=x"),
        ("--hostfle h p", "unknown argument --hostfle; did you mean --hostfile?"),
        ("--mca btl", "--mca needs a name and a value"),
        ("--mpi pmi2 p", "invalid choice"),
        ("-n 1 p : q", "has no -n"),
        ("-n 1 p :", "no command is given"),
        ("-n 1 --bind-to core p : -n 1 --bind-to numa q", "a different --bind-to for each"),
        ("-n 4 --hostfile hosts p", "3 slots for 4 ranks"),
        ("-H a:999999999 p", "too many"),
        ("--shim bin -n 2", "--shim cannot go with -n"),
        ("--shim bin -x KEY=secret", "saves no variable's value"),
        ("--shim hosts", "cannot write"),
    ],
)
def test_refusals_start_nothing(line, message, capsys):
    assert main(["mpirun", *line.split()]) == 2
    assert message in capsys.readouterr().err


def test_the_shim_keeps_cluster_flags_and_replaces_only_itself(tmp_path, capsys):
    for _ in range(2):
        assert main(["mpirun", "--shim", "bin", "--address", "not an; address"]) == 0
    done = subprocess.run(["bin/mpirun", "-n", "1", "true"], capture_output=True, text=True)
    assert "not an; address is not the address of a Ray head" in done.stderr
    assert subprocess.check_output(["bin/mpiexec", "--version"]).startswith(b"mpiexec (raydlio)")
    (tmp_path / "bin/mpiexec").write_text("the real one")
    assert main(["mpirun", "--shim", "bin"]) == 2
    assert (tmp_path / "bin/mpiexec").read_text() == "the real one"
