"""A rank's environment: the variables that it inherits, and those that give its rank."""

from __future__ import annotations

import os
import re
from collections import Counter
from collections.abc import Mapping, Sequence
from pathlib import Path

from raydlio.launch.supply import SUPPLY_FOLDER
from raydlio.mpi.host.messages import HostJob
from raydlio.rank.place import rank_variables

# Ray's token, and what Ray sets for its workers. An explicit -x still sets any of them.
_RAYS_OWN = re.compile(r"RAY_.*|OMP_NUM_THREADS|OPENBLAS_NUM_THREADS|PYTHONBREAKPOINT|SPT_NOENV")
# Left by another launcher, such as the srun that started Ray.
_OF_ANOTHER_JOB = re.compile(
    r"PMI_.*|PMIX_(?!MCA_|INSTALL_PREFIX).*|OMPI_COMM_WORLD_.*|OMPI_MCA_(ess|orte_ess|orte_hnp).*"
    r"|OMPI_MCA_orte_local_daemon_uri|MPI_LOCAL(RANKID|NRANKS)|I_MPI_PMI(_LIBRARY)?"
)
_DEVICE_LIST = re.compile(
    r"\w+_VISIBLE_(DEVICES|CORES|CHIPS|MODULES)|ONEAPI_DEVICE_SELECTOR|ZE_AFFINITY_MASK"
)


def is_private(name: str) -> bool:
    """Whether the variable belongs to Ray or to another job, and so is never passed on unasked."""
    return bool(_RAYS_OWN.fullmatch(name) or _OF_ANOTHER_JOB.fullmatch(name))


def host_variables() -> dict[str, str]:
    """Ray hides the GPUs from a worker that reserved none, so their lists are taken from the
    environment with which this process began."""
    began = os.fsdecode(Path("/proc/self/environ").read_bytes()).split("\0")
    devices = {k: v for k, _, v in (x.partition("=") for x in began) if _DEVICE_LIST.fullmatch(k)}
    kept = (name for name in os.environ if not (is_private(name) or _DEVICE_LIST.fullmatch(name)))
    variables = {name: os.environ[name] for name in kept} | devices
    if SUPPLY_FOLDER in (path := variables.get("PYTHONPATH", "")):  # Those are for raydlio alone.
        variables["PYTHONPATH"] = ":".join(p for p in path.split(":") if SUPPLY_FOLDER not in p)
    return variables


def with_folders_first(
    variables: Mapping[str, str], folders: Mapping[str, Sequence[str]]
) -> dict[str, str]:
    """Puts folders at the front of search paths such as PATH."""
    paths = {
        name: ":".join(dict.fromkeys(filter(None, [*first, *variables.get(name, "").split(":")])))
        for name, first in folders.items()
        if first
    }
    return {**variables, **paths}


def place_variables(job: HostJob, rank: int, local_rank: int, local_ranks: int) -> dict[str, str]:
    size = job.world.size
    values: dict[str, int] = {}
    if job.pmi:
        values |= {
            "PMI_RANK": rank,
            "PMI_SIZE": size,
            "MPI_LOCALRANKID": local_rank,
            "MPI_LOCALNRANKS": local_ranks,
        }
    if job.libpmix:
        values |= {
            "OMPI_COMM_WORLD_RANK": rank,
            "OMPI_COMM_WORLD_SIZE": size,
            "OMPI_COMM_WORLD_LOCAL_RANK": local_rank,
            "OMPI_COMM_WORLD_LOCAL_SIZE": local_ranks,
            "OMPI_COMM_WORLD_NODE_RANK": local_rank,
            "OMPI_UNIVERSE_SIZE": size,
        }
    of_mpi = {name: str(value) for name, value in values.items()}
    return rank_variables(rank, size, local_rank, local_ranks) | of_mpi


def open_mpi_defaults(job: HostJob, shared_memory_folder: str) -> dict[str, str]:
    """What Open MPI's own launcher tells the library. The user's settings outrank these."""
    sizes = Counter(job.world.program_of_rank)
    key = job.world.name.rpartition("-")[2]
    return {
        # Without these two, Open MPI 4 ignores the server, and each rank is a world of one.
        "OMPI_MCA_ess": "pmi",
        "OMPI_MCA_schizo": "ompi",
        "OMPI_MCA_orte_bound_at_launch": "1",
        "OMPI_MCA_orte_precondition_transports": f"{key:0>16}-{key:0>16}",  # Omni-Path's job key.
        # A rank that is killed leaves its segment behind, and this folder is removed.
        "OMPI_MCA_btl_vader_backing_directory": shared_memory_folder,
        "OMPI_MCA_osc_sm_backing_directory": shared_memory_folder,
        "OMPI_MCA_osc_rdma_backing_directory": shared_memory_folder,
        "OMPI_NUM_APP_CTX": str(len(sizes)),
        "OMPI_APP_CTX_NUM_PROCS": " ".join(map(str, sizes.values())),
        "OMPI_FIRST_RANKS": " ".join(str(job.world.program_of_rank.index(n)) for n in sizes),
    }
