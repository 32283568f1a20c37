"""Each line gives the ranks the same hosts under raydlio as under the real launchers.

Open MPI 5 only prints its map. The others get a stand-in for ssh that stays on this machine.
"""

import os
import re
import shlex
import subprocess
from pathlib import Path

import pytest

from raydlio.errors import UsageError
from tests.support.mpi import python_with
from tests.support.mpirun_lines import hosts_of
from tests.support.tools import program

FILES = {
    "counted": "a slots=3\nb slots=2\nc slots=1\n",
    "other": "c slots=1\nd slots=1\n",
    "plain": "a\nb\n",
    "twice": "a\nb\na\nb\n",
    "runs": "a\na\nb\na\n",
    "colons": "a:2\n# spare\n\nb\nc:3\n",
    "port": "a port=22 slots=1\nb slots=2 port=2222\n",
    "keys": "a cpu=1 // one\n/* c\nd */\nb count=2 cpu-max=3\ne slots=0\nf max_slots=2\n",
}
OF_OPEN_MPI = [
    "-hostfile counted p",
    "-machinefile counted -n 4 p",
    "-hostfile twice -n 2 p",
    "-hostfile twice p",
    "-hostfile port p",
    "-hostfile keys p",
    "-hostfile counted -n 7 p",
    "-hostfile counted -n 8 --oversubscribe p",
    "-hostfile counted -n 6 --map-by node p",
    "-hostfile counted -n 5 --rank-by node p",
    "-hostfile counted -N 1 p",
    "-hostfile counted -N 2 -n 3 p",
    "-hostfile counted --map-by ppr:1:node p",
    "-hostfile counted -H a p",
    "-hostfile counted -H b,a p",
    "-hostfile counted -H a:5,d:1 p",
    "-hostfile counted -hostfile other p",
    "--default-hostfile counted -H b p",
    "--default-hostfile counted -hostfile other p",
    "-H a,b,a,b -n 3 p",
    "-H a -H b p",
    "-H a:0,b:2 p",
    "-H a:auto,b:1 p",
    "-H b:1,a:* --use-hwthread-cpus p",
    "-hostfile counted -n 2 p : -n 3 p",
    "-hostfile counted --map-by node -n 2 p : -n 3 p",
    "-host a:3,b:2 --map-by node -n 1 p : -n 4 p",
    "-host a:2,b:1 --map-by node --oversubscribe -n 1 p : -n 3 p",
    "-hostfile counted --rank-by node -n 4 p : -n 2 p",
    "-hostfile counted -H b -n 1 p : -H a -n 1 p",
]
CASES = [
    *((launcher, line) for line in OF_OPEN_MPI for launcher in ("openmpi4", "openmpi5")),
    ("openmpi4", "-hostfile counted -n 10 --map-by node --oversubscribe p"),
    ("openmpi4", "-H a:2,b:2 -n 1 p : -H a:2,b:2 -n 3 p"),
    ("openmpi4", "-hostfile counted --ppr 1:node p"),
    ("openmpi4", "OMPI_MCA_orte_default_hostfile=counted p"),
    ("openmpi4", "OMPI_MCA_orte_default_hostfile=counted -H d p"),
    ("openmpi4", "OMPI_MCA_orte_default_dash_host=a,b p"),
    ("openmpi4", "OMPI_MCA_orte_set_default_slots=3 -hostfile plain -n 4 p"),
    ("openmpi4", "OMPI_MCA_orte_set_default_slots=cores -hostfile plain p"),
    ("openmpi4", "OMPI_MCA_rmaps_base_n_pernode=1 -hostfile counted p"),
    ("openmpi4", "OMPI_MCA_rmaps_base_bynode=1 -hostfile counted p"),
    ("openmpi4", "OMPI_MCA_rmaps_base_oversubscribe=1 -hostfile counted -n 7 p"),
    ("openmpi5", "PRTE_MCA_prte_default_hostfile=counted p"),
    ("openmpi5", "--prtemca prte_default_hostfile counted -n 4 p"),
    ("openmpi5", "PRTE_MCA_prte_set_default_slots=3 -hostfile plain -n 4 p"),
    ("openmpi5", "PRTE_MCA_rmaps_default_mapping_policy=node -hostfile counted p"),
    ("hydra", "-f plain -n 4 p"),
    ("hydra", "-f twice -n 2 p"),
    ("hydra", "-f twice p"),
    ("hydra", "-f runs -n 9 p"),
    ("hydra", "-f runs -ppn 2 p"),
    ("hydra", "-f colons -n 8 p"),
    ("hydra", "-f colons -n 2 p : -n 5 p"),
    ("hydra", "-machines a,b -n 3 p"),
    ("hydra", "-hosts a,b,a -ppn 2 -n 7 p"),
    ("hydra", "-hostlist a:2,b -n 5 p"),
    ("hydra", "HYDRA_HOST_FILE=colons p"),
    ("hydra", "HYDRA_HOST_FILE=plain -n 3 p"),
    ("hydra", "HYDRA_HOST_FILE=plain -f colons -n 3 p"),
    ("hydra", "HYDRA_HOST_FILE=plain -hosts c -n 2 p"),
]
SCRIPTS = {
    "login": """
        while [ "${1#-}" != "$1" ]; do shift; done
        export ON_HOST=$1 TMPDIR=$TMPDIR/$1
        mkdir -p "$TMPDIR"
        [ "$2" = -p ] && shift 2
        shift
        exec sh -c "$*"
    """,
    # To a file, since Hydra may drop the output of a rank that ends at once.
    "p": 'echo "Data for node: $ON_HOST Process rank: ${OMPI_COMM_WORLD_RANK:-$PMI_RANK}" >>map',
}
# A host's name or a rank's number, in either version's map.
IN_A_MAP = re.compile(r"Data for node: (\S+)|(?:Process rank: |Data for proc: \[\S+,)(\d+)")


def command_of(launcher):
    flags = "--allow-run-as-root --bind-to none "
    if launcher == "openmpi4":
        flags += "--mca plm_rsh_agent login --mca plm_rsh_no_tree_spawn 1 --mca rtc ^hwloc"
        return [program("mpirun.openmpi"), *flags.split(), "--mca", "oob_tcp_if_include", "lo"]
    if launcher == "openmpi5":
        flags += "--do-not-launch --display map"
        return [python_with(launcher).with_name("mpirun"), *flags.split()]
    flags = f"-launcher ssh -launcher-exec {os.path.abspath('login')} -localhost 127.0.0.1"
    return [python_with("mpich").with_name("mpiexec"), *flags.split()]


def real_hosts(launcher, words):
    """Empty if the launcher refuses the line."""
    with open("map", "a") as output:
        command = [*command_of(launcher), *words]
        # Its input stays open: passing on the end of it would race with the end of rank 0.
        with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=output) as process:
            try:
                process.wait(60)
            finally:
                process.kill()
    hosts, host = {}, None
    for name, rank in IN_A_MAP.findall(Path("map").read_text()):
        host = name or host
        if rank:
            hosts[int(rank)] = host
    return "".join(hosts[rank] for rank in range(len(hosts)))


@pytest.mark.parametrize(("launcher", "line"), CASES)
def test_the_same_hosts(launcher, line, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name, text in FILES.items():
        (tmp_path / name).write_text(text)
    for name, text in SCRIPTS.items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{text}\n")
        (tmp_path / name).chmod(0o755)
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setenv("RES_OPTIONS", "attempts:0")  # No name server is asked for the hosts.
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    words = line.split()
    if "=" in words[0]:
        monkeypatch.setenv(*words.pop(0).split("="))
    theirs = real_hosts(launcher, words)
    if line in ("-hostfile counted -n 7 p", "-hostfile counted -hostfile other p"):
        assert not theirs
        with pytest.raises(UsageError):
            hosts_of(shlex.join(words))
    else:
        assert hosts_of(shlex.join(words)) == theirs != ""
