"""Other people's programs, unmodified, on two hosts that are network namespaces."""

import json
import re
import shutil
import statistics
import sys
from pathlib import Path
from typing import Annotated

from benchmarks.common.figure import Figure, check, within_points
from benchmarks.common.options import require_in_venv, require_programs
from benchmarks.mpi.hosts import two_hosts
from tests.support.command import RAYDLIO
from tests.support.s3 import running_server

AU_POINTS = 1.0
_DLIO_FLAGS = "--allow-run-as-root -H a:1,b:1 --bind-to none --mca btl_tcp_if_include eth0"
_HPCC_EXAMPLE = "/usr/share/doc/hpcc/examples/_hpccinf.txt"


def hpcc():
    """Debian's HPC Challenge suite, which checks its own results, on 3 + 1 ranks. Needs root."""
    require_programs("hpcc")
    with two_hosts() as hosts:
        shutil.copy(_HPCC_EXAMPLE, hosts.folder / "hpccinf.txt")
        print(hosts.run(*RAYDLIO, "mpirun", "-H", "a:3,b:1", "hpcc"), end="", file=sys.stderr)
        report = (hosts.folder / "hpccoutf.txt").read_text()
    summary = dict(re.findall(r"(?m)^(\w+)=(.*)", report))
    due = {"Success": "1", "CommWorldProcs": "4", "MPIRandomAccess_Errors": "0"}
    passed = due.items() <= summary.items() and "PASSED" in report and "FAILED" not in report
    yield check("Debian's `hpcc` on two hosts passes its own checks", passed)


def dlio(
    *,
    env: Annotated[Path, "a virtual environment with DLIO 2.0.0 and mpi4py"],
    rounds: int = 2,
    steps: int = 100,
):
    """DLIO's AU on two hosts under raydlio, beside that under Open MPI's mpirun. Needs root."""
    require_in_venv(env, "dlio_benchmark", "--env")
    keys = {
        "dataset.data_folder": "data",
        "dataset.num_files_train": 2 * steps,
        "dataset.record_length": 4 * 2**20,
        "dataset.record_length_stdev": 0,
        "reader.batch_size": 1,
        # With no read-ahead, whatever slows a rank shows in its AU.
        "reader.read_threads": 0,
        "train.computation_time": 0.05,
        "train.epochs": 2,
        "workflow.checkpoint": False,
    }
    with two_hosts() as hosts:
        ssh = ("--mca", "plm_rsh_agent", hosts.lab.ssh(), "--mca", "oob_tcp_if_include", "eth0")
        launchers = {"raydlio": (*RAYDLIO, "mpirun"), "mpirun": ("mpirun.openmpi", *ssh)}
        flags = _DLIO_FLAGS.split()

        def run(launcher, folder, **workflow):
            own = keys | {f"workflow.{name}": value for name, value in workflow.items()}
            words = [f"++workload.{key}={value}" for key, value in own.items()]
            program = [
                env / "bin/dlio_benchmark",
                "workload=unet3d_a100",
                f"++hydra.run.dir={folder}",
            ]
            hosts.run(*launchers[launcher], *flags, *program, *words)
            return hosts.folder / folder / "summary.json"

        run("raydlio", "generated", generate_data=True, train=False)
        percents = {name: [] for name in launchers}
        for number in range(rounds):
            for name in launchers:
                summary = json.loads(run(name, f"{name}{number}").read_text())
                percents[name].append(summary["metric"]["train_au_mean_percentage"])
                shape = (summary["num_accelerators"], summary["num_hosts"])
                if shape != (2, 2):
                    sys.exit(f"Under {name}, DLIO saw {shape[0]} ranks on {shape[1]} hosts.")
    what, peer = "DLIO 2.0.0's AU on two hosts with no read-ahead", "Open MPI's mpirun"
    for number, (ours, theirs) in enumerate(zip(*percents.values(), strict=True), 1):
        yield Figure(f"{what}, round {number}", ours, "%", peer=peer, peer_value=theirs)
    ours, theirs = map(statistics.median, percents.values())
    yield within_points(f"{what}, median", ours, peer, theirs, AU_POINTS)


def mlpstorage(*, env: Annotated[Path, "a virtual environment with mlpstorage 3, editable"]):
    """mlpstorage 3's datagen and run through the shim, on two hosts and S3. Needs root.

    Its settings are in a .env, and no variable is forwarded by hand.
    """
    require_in_venv(env, "mlpstorage", "--env")
    files = 720
    with two_hosts() as hosts, running_server() as s3:
        bucket = s3.new_bucket()
        settings = s3.env | {
            "AWS_ENDPOINT_URL": f"http://{hosts.publish(s3.port)}",
            "BUCKET": bucket,
            "STORAGE_LIBRARY": "s3dlio",
        }
        (hosts.folder / ".env").write_text("".join(f"{k}={v}\n" for k, v in settings.items()))
        path = [hosts.shim, env / "bin"]
        (hosts.folder / "data").mkdir()  # It asks the free space of an object prefix too.
        hosts.run("mlpstorage", "init", "Lab", "results", first_on_path=path)
        common = (
            "object --hosts a:2 b:1 --data-dir data --results-dir results --systemname lab "
            "--allow-run-as-root --allow-invalid-params "
            f"--params dataset.num_files_train={files}"
        )
        for verb, own in {
            "datagen": "--num-processes 3",
            "run": "train.epochs=2 reader.read_threads=1 "
            "--num-accelerators 3 --accelerator-type b200 --client-host-memory-in-gb 1",
        }.items():
            line = f"open training retinanet {verb} {common} {own}"
            text = hosts.run("mlpstorage", *line.split(), first_on_path=path)
            print(f"{verb}:", *text.splitlines()[-10:], sep="\n  ", file=sys.stderr)
        listed = s3.request("GET", bucket, query="list-type=2").count(b".jpeg</Key>")
        found = list(hosts.folder.glob("results/**/run/*/summary.json"))
        summary = json.loads(found[0].read_text()) if found else {"metric": {}}
    shape = (summary.get("num_accelerators"), summary.get("num_hosts"))
    percent = summary["metric"].get("train_au_mean_percentage")
    print(f"{listed} objects; {shape[0]} ranks on {shape[1]} hosts; AU {percent}%", file=sys.stderr)
    passed = (listed, shape) == (files, (3, 2)) and bool(percent)
    yield check("mlpstorage finishes through the shim, on two hosts and S3", passed)
