"""Hosts and policies that come from variables, files of settings and batch allocations."""

import re
from pathlib import Path

import pytest

import raydlio
from raydlio.errors import UsageError
from tests.support.mpirun_lines import choice_of, hosts_of, read


@pytest.fixture(autouse=True)
def given(tmp_path, monkeypatch):
    """Sets the variables of `NAME=VALUE;NAME=VALUE`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setattr("ray.is_initialized", lambda: False)  # Other tests may have connected.
    monkeypatch.delenv("RAY_ADDRESS", raising=False)
    Path("plain").write_text("a\nb\n")
    Path("counted").write_text("a:2\nb:1\n")
    Path("twice").write_text("a\na\nb\n")
    Path("grid").write_text("a 2 all.q@a UNDEFINED\nb 1 all.q@b UNDEFINED\n")

    def set_variables(text):
        for pair in text.split(";"):
            monkeypatch.setenv(*pair.split("="))

    return set_variables


@pytest.mark.parametrize(
    ("variables", "line", "expected"),
    [
        ("I_MPI_HYDRA_HOST_FILE=counted", "-n 4 p", "aaba"),
        ("I_MPI_HYDRA_HOST_FILE=counted;HYDRA_HOST_FILE=./counted", "p", "aab"),
        ("I_MPI_HYDRA_HOST_FILE=plain;I_MPI_PERHOST=2", "-n 5 p", "aabba"),
        ("I_MPI_HYDRA_HOST_FILE=plain;I_MPI_PERHOST=1", "-n 5 -ppn 3 p", "aaabb"),
        ("I_MPI_PERHOST=3", "-H a,b --map-by ppr:1:node p", "ab"),
        ("I_MPI_HYDRA_HOSTS_GROUP=n[09-10],m", "p", "n09n10m"),
        ("HYDRA_HOST_FILE=missing", "-H a,b -n 4 p", "aabb"),
        ("HYDRA_HOST_FILE=;PRTE_MCA_prte_default_hostfile=counted", "p", "aab"),
        ("HYDRA_HOST_FILE=plain;OMPI_MCA_orte_default_hostfile=none", "p", "ab"),
        ("HYDRA_HOST_FILE=plain", "--mca orte_default_hostfile counted p", "aab"),
        ("OMPI_MCA_rmaps_base_bynode=1", "--mca rmaps_base_bynode 0 -H a:2,b:1 p", "aab"),
        ("OMPI_MCA_rmaps_base_no_schedule_local=0", "-H a p", "a"),
        ("I_MPI_PIN_PROCESSOR_LIST=0", "-H a --bind-to none p", "a"),
        ("I_MPI_PIN_PROCESSOR_LIST=0;I_MPI_PIN=off", "-H a p", "a"),
        ("SLURM_JOB_NODELIST=n[1-2],m;SLURM_TASKS_PER_NODE=2(x2),1", "p", "n1n1n2n2m"),
        ("SLURM_JOB_NODELIST=a;SLURM_TASKS_PER_NODE=1", "-n 2 p", "aa"),
        ("SLURM_JOB_NODELIST=r[1-2]n[1,3]", "p", "r1n1r1n3r2n1r2n3"),
        ("SLURM_JOB_NODELIST=a,b", "-H b p", "b"),
        ("PBS_NODEFILE=twice", "p", "aab"),
        ("LSB_MCPU_HOSTS=a 2 b 1 ", "p", "aab"),
        ("PE_HOSTFILE=grid", "p", "aab"),
    ],
)
def test_hosts_of_the_ranks(variables, line, expected, given):
    given(variables)
    assert hosts_of(line) == expected


@pytest.mark.parametrize(
    ("variables", "line"),
    [
        ("PBS_NODEFILE=twice", "--address head:6379 p"),
        ("PBS_NODEFILE=twice;RAY_ADDRESS=head:6379", "p"),
        ("PBS_NODEFILE=twice;HYDRA_RMK=user", "p"),
        ("SLURM_JOB_NODELIST=a", "--mca ras ^slurm p"),
        ("HYDRA_HOST_FILE=plain", "--default-hostfile none p"),
    ],
)
def test_the_hosts_are_left_to_the_cluster(variables, line, given):
    given(variables)
    assert choice_of(line).launch.named_hosts == ()


@pytest.mark.parametrize(
    ("variables", "flags"),
    [
        ("HYDRA_BINDING=core", "--bind-to core"),
        ("HYDRA_MAPPING=socket", "--map-by socket"),
        ("I_MPI_PIN_DOMAIN=cache3", "--bind-to l3cache"),
        ("OMPI_MCA_hwloc_base_bind_to_socket=true", "--bind-to-socket"),
        ("OMPI_MCA_rmaps_base_cpus_per_rank=2", "--map-by :PE=2"),
        ("OMPI_MCA_rmaps_ppr_n_persocket=2", "--npersocket 2"),
        ("PRTE_MCA_hwloc_use_hwthreads_as_cpus=1", "--use-hwthread-cpus"),
        ("OMPI_MCA_rmaps_base_no_oversubscribe=1", "--nooversubscribe"),
    ],
)
def test_a_variable_is_as_its_flag(variables, flags, given):
    plain, flagged = read("p").request, read(f"{flags} p").request
    given(variables)
    assert read("p").request == flagged != plain


@pytest.mark.parametrize(
    ("variables", "message"),
    [
        ("HYDRA_HOST_FILE=missing", "No such file or directory (from HYDRA_HOST_FILE)"),
        ("HYDRA_HOST_FILE=plain;PRTE_MCA_prte_default_hostfile=twice", "FILE=plain disagree"),
        ("OMPI_MCA_rmaps=seq", "cannot honour OMPI_MCA_rmaps=seq"),
        ("OMPI_MCA_rmaps_base_no_schedule_local=1", "cannot honour OMPI_MCA_rmaps_base_no_sch"),
        ("OMPI_MCA_orte_rankfile=ranks", "cannot honour OMPI_MCA_orte_rankfile"),
        ("PRTE_MCA_hwloc_default_cpu_list=0", "cannot honour PRTE_MCA_hwloc_default_cpu_list"),
        ("PRTE_MCA_prte_max_vm_size=2", "cannot honour PRTE_MCA_prte_max_vm_size"),
        ("HYDRA_BINDING=user:0,2", "cannot honour HYDRA_BINDING=user:0,2"),
        ("HYDRA_CONFIG_FILE=flags", "cannot honour HYDRA_CONFIG_FILE"),
        ("I_MPI_PERHOST=allcores", "cannot honour I_MPI_PERHOST=allcores"),
        ("I_MPI_PIN_PROCESSOR_LIST=0", "cannot honour I_MPI_PIN_PROCESSOR_LIST"),
        ("SLURM_JOB_NODELIST=n[4-1]", "not a range of hosts (from SLURM_JOB_NODELIST)"),
        ("SLURM_JOB_NODELIST=n[1-999999999]", "is over 100,000 hosts"),
        ("SLURM_JOB_NODELIST=a,b;SLURM_TASKS_PER_NODE=2", "has counts for other hosts"),
    ],
)
def test_the_command_and_the_function_refuse_by_name(variables, message, given):
    given(variables)
    with pytest.raises(UsageError, match=re.escape(message)):
        read("p")
    with pytest.raises(UsageError, match=re.escape(message)):
        raydlio.mpirun(["true"])


def test_exec_takes_the_hosts_and_notes_what_it_cannot_honour(given):
    given("HYDRA_HOST_FILE=counted;I_MPI_PIN_DOMAIN=omp")
    assert hosts_of("p", "exec") == "aab"
    assert read("p", "exec").request.placement.notes == [
        "note: raydlio cannot honour I_MPI_PIN_DOMAIN=omp, and goes on without it"
    ]


def test_the_users_file_of_parameters_comes_after_the_variables(given):
    Path(".openmpi").mkdir()
    Path(".openmpi/mca-params.conf").write_text(
        "# mine\nbtl = self\norte_default_hostfile = counted\nrmaps_base_mapping_policy = node\n"
    )
    assert hosts_of("p") == "aba"
    given("OMPI_MCA_rmaps_base_mapping_policy=slot")
    assert hosts_of("p") == "aab"
    Path(".mpiexec.hydra.conf").write_text("-ppn 2\n")
    with pytest.raises(UsageError, match=r"cannot honour ~/\.mpiexec\.hydra\.conf"):
        read("p")


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("-hosts a,b,a p", "For Hydra's order of ranks, use -f"),
        ("-hostfile counted -H a p", "in place of those in counted"),
        ("--mca orte_set_default_slots 2 p", "no effect without a hostfile"),
    ],
)
def test_what_does_not_count_is_noted(line, said):
    (note,) = read(line).request.placement.notes
    assert said in note


def test_max_slots_bounds_oversubscription():
    Path("hosts").write_text("a slots=1 max_slots=1\nb slots=1 max_slots=3\n")
    assert hosts_of("--hostfile hosts --oversubscribe -n 4 p") == "abbb"
    assert hosts_of("--hostfile hosts --oversubscribe --map-by node -n 4 p") == "abbb"
    for flags in ("--oversubscribe -n 5", "-N 2", "-H a,a"):
        with pytest.raises(UsageError, match="a would run 2 ranks, and its max_slots is 1"):
            hosts_of(f"--hostfile hosts {flags} p")


def test_a_host_chosen_from_a_hostfile_keeps_its_user_and_port():
    Path("hosts").write_text("a user=me port=2222\nb\n")
    for line in ("--hostfile hosts -H A p", "--hostfile hosts -H a -n 1 p : -H a -n 1 q"):
        assert choice_of(line).launch.hosts == ["ssh://me@a:2222"]


def test_hydras_ranks_take_a_hosts_cores_in_their_order():
    Path("hosts").write_text("a\nb\nA\n")
    topology = {"core": [frozenset({cpu}) for cpu in range(4)]}
    placed = choice_of("-f hosts -n 6 -bind-to core p").layout("ab", [topology] * 2).placed
    assert " ".join(f"{each.host}{min(each.cpus)}" for each in placed) == "a0 b0 a1 a2 b1 a3"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_a_variables_hostfile_as_people_save_it(encoding, given):
    Path("hosts").write_bytes("a:2 # x\r\n\r\n B\r\nA SLOTS=1\r\n".encode(encoding))
    given("HYDRA_HOST_FILE=hosts")
    assert hosts_of("-n 5 p") == "aaBaa"
