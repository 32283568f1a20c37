"""Every benchmark by name.

A benchmark is a function that yields `Figure`s. Its keyword arguments are its options, and its
docstring, or else its module's, is its help. It is imported only when it is named, since what a
process has imported counts in the memory and the forks that some of them measure.
"""

import inspect
import pkgutil

from benchmarks.common.options import Refused

BENCHMARKS = {
    "barrier": "barrier:measure",
    "barrier_hosts": "barrier_hosts:measure",
    "barrier_scale": "barrier_scale:measure",
    "byte_check_cost": "byte_check_cost:measure",
    "chaos": "chaos:measure",
    "checkpoint_engines": "engines.checkpoint:measure",
    "checkpoint_memory": "checkpoint_write:memory",
    "checkpoint_rate": "checkpoint_write:rate",
    "clean_cost": "clean_cost:measure",
    "datagen_limit": "datagen_limit:measure",
    "demo_time": "demo_time:measure",
    "driver_calls": "driver_calls:measure",
    "driver_scale": "driver_scale:measure",
    "evidence_cost": "evidence_cost:measure",
    "fidelity": "fidelity.run:measure",
    "idle_cluster": "idle_cluster:measure",
    "io_files": "ceiling.files:measure",
    "io_objects": "ceiling.objects:measure",
    "io_planted": "ceiling.planted:measure",
    "job_overhead": "job_overhead:measure",
    "kvcache": "kvcache:measure",
    "kvcache_engines": "engines.kvcache:measure",
    "loader_tuning": "loader_tuning:measure",
    "loading_engines": "engines.loading:measure",
    "many_ranks": "many_ranks:measure",
    "mix": "mix:measure",
    "mpi_dlio": "mpi.programs:dlio",
    "mpi_hpcc": "mpi.programs:hpcc",
    "mpi_mlpstorage": "mpi.programs:mlpstorage",
    "mpi_scale": "mpi.launching:scale",
    "mpi_start": "mpi.launching:start",
    "own_data": "own_data:measure",
    "parquet_datagen": "parquet_datagen:measure",
    "peers": "peers.run:measure",
    "projection": "projection:measure",
    "rank_memory": "rank_memory:measure",
    "refusal_time": "refusal_time:measure",
    "s3_cpu": "s3_cpu:measure",
    "s3_read": "s3_read:measure",
    "soak_memory": "soak_memory:measure",
    "suite_planted": "suite_planted:measure",
    "user_loader": "user_loader:measure",
    "verdicts": "verdicts.run:measure",
}


def load(name):
    try:
        return pkgutil.resolve_name(f"benchmarks.{BENCHMARKS[name]}")
    except ModuleNotFoundError as error:
        raise Refused(f"{name} needs {error.name}: run `pip install -e '.[dev]'`") from None


def description(name):
    benchmark = load(name)
    return inspect.getdoc(benchmark) or inspect.getdoc(inspect.getmodule(benchmark))
