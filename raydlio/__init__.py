"""A storage benchmark for ML: the MLPerf Storage and DLIO workloads on Ray.

Every name is loaded on first use, because each rank imports this package too. `__init__.pyi` lists
the same names for editors and type checkers.
"""

from importlib import import_module
from typing import Any

__version__ = "0.3.0"

_PUBLIC = {
    "commands.clean.run": ["Cleaned", "clean"],
    "commands.cluster": ["ClusterStatus", "cluster_down", "cluster_status", "cluster_up"],
    "commands.compare": ["compare"],
    "commands.demo": ["demo"],
    "commands.doctor.checks": ["doctor"],
    "commands.doctor.health": ["Health"],
    "studies.mix.result": ["Mix"],
    "studies.mix.run": ["mix"],
    "commands.plan": ["plan"],
    "mpi.driver.execute": ["execute", "mpiexec", "mpirun"],
    "mpi.driver.request": ["Execution", "Program"],
    "studies.repeat.result": ["Repeated"],
    "studies.repeat.run": ["repeat"],
    "commands.report": ["Report", "load_result", "report"],
    "studies.search.find_max": ["find_max"],
    "studies.search.max_rate": ["find_max_rate"],
    "studies.search.rate_result": ["MaxRateSearch"],
    "studies.search.result": ["MaxSearch", "Sweep"],
    "studies.search.sweep": ["sweep"],
    "commands.start": ["Handle", "start"],
    "studies.suite.plan": ["SuitePlan"],
    "studies.suite.result": ["Suite"],
    "studies.suite.run": ["plan_suite", "suite"],
    "compat.dlio.result": ["DlioResult"],
    "config.presets": ["presets"],
    "config.workload": ["Workload"],
    "dataset.datagen": ["Generated", "datagen"],
    "dataset.own.inspection": ["inspect"],
    "dataset.own.report": ["Inspection"],
    "dataset.verify": ["Verified", "verify"],
    "errors": [
        "ClusterError",
        "ConfigError",
        "DatasetError",
        "InUseError",
        "Interrupted",
        "RaydlioError",
        "RunError",
        "StorageError",
        "UsageError",
    ],
    "kinds.checkpoint.driver": ["checkpoint"],
    "kinds.checkpoint.plan": ["CheckpointPlan"],
    "kinds.checkpoint.result": ["CheckpointResult"],
    "kinds.kvcache.driver": ["kvcache"],
    "kinds.kvcache.plan": ["KvCachePlan"],
    "kinds.kvcache.result": ["KvCacheResult"],
    "kinds.model_load.driver": ["model_load"],
    "kinds.model_load.result": ["ModelLoadResult"],
    "kinds.training.run": ["run"],
    "kinds.training.plan": ["Plan"],
    "kinds.training.result": ["Result"],
    "metrics.progress": ["Observer", "Progress"],
    "output.comparison": ["Comparison"],
    "results.base": ["Outcome", "ResultWarning"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'raydlio' has no attribute {name!r}")
    found = getattr(import_module(f"raydlio.{_HOME[name]}"), name)
    if name.islower() and name != "start":  # A verb. `start` passes any keyword on to its job.
        return import_module("raydlio.commands.arguments.keywords").checked(found)
    return found


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME})
