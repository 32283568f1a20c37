"""The driver's variables that MPI ranks get, besides those that every job forwards."""

from __future__ import annotations

import os
from collections.abc import Callable, Mapping, Sequence

from raydlio.config.environment import Environment, collect_environment
from raydlio.mpi.host.variables import is_private

# MPI's own settings, which mpirun or Hydra would pass on, and the sizes of thread pools.
_MPI_PREFIXES = ("OMPI_", "PMIX_MCA_", "MPICH_", "MPIR_CVAR_", "I_MPI_", "MV2_", "MVP_", "FI_")
_MORE_PREFIXES = ("UCX_", "PSM2_", "PSM3_", "MPI4PY_", "OMP_")
_THREADS = ("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS")
_SEARCH_PATHS = ("PATH", "LD_LIBRARY_PATH", "PYTHONPATH")


def mpi_settings() -> dict[str, str]:
    return {
        name: value
        for name, value in os.environ.items()
        if name in _THREADS
        or (name.startswith(_MPI_PREFIXES + _MORE_PREFIXES) and not is_private(name))
    }


def search_paths() -> dict[str, list[str]]:
    """So that `python` is the one of the environment in which the user typed the command."""
    return {name: os.environ[name].split(":") for name in _SEARCH_PATHS if name in os.environ}


def resolved_exports(
    exports: Sequence[str] | Mapping[str, str],
    env_file: str | os.PathLike[str] | None,
    note: Callable[[str], None],
) -> Sequence[str] | Mapping[str, str]:
    """As in mpirun, `NAME*` matches by prefix, and a variable that is not set is skipped."""
    if isinstance(exports, Mapping) or not exports:
        return exports
    known = {**os.environ, **collect_environment(env_file=env_file).values}
    resolved = []
    for word in [exports] if isinstance(exports, str) else exports:
        if not word.removesuffix("*").isidentifier() or word in known:
            resolved.append(word)
        elif word.endswith("*") and (names := [n for n in known if n.startswith(word[:-1])]):
            resolved += filter(str.isidentifier, names)
        else:
            # `-x $SECRET` in place of `-x SECRET` puts the value where the name should be.
            shown = Environment({k: v for k, v in known.items() if v == word}).redact(word)
            note(f"note: -x {shown}: no such variable is set, so the ranks get none")
    return resolved
