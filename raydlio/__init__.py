"""A storage benchmark for ML: the MLPerf Storage and DLIO workloads on Ray.

Every name is loaded on first use, because each rank imports this package too. `__init__.pyi` lists
the same names for editors and type checkers.
"""

from importlib import import_module
from importlib.util import find_spec
from typing import Any

__version__ = "0.3.0"

_PUBLIC = {
    "api.background": ["Handle", "start"],
    "api.demo": ["demo"],
    "api.studies": ["plan", "repeat", "find_max", "find_max_rate", "sweep"],
    "commands.clean": ["Cleaned", "clean"],
    "commands.cluster": ["ClusterStatus", "cluster_down", "cluster_status", "cluster_up"],
    "commands.compare": ["compare"],
    "commands.doctor.checks": ["Health", "doctor"],
    "commands.report": ["Report", "load_result", "report"],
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
        "Interrupted",
        "InUseError",
        "RaydlioError",
        "RunError",
        "StorageError",
        "UsageError",
    ],
    "kinds.checkpoint.kind": ["checkpoint"],
    "kinds.checkpoint.plan": ["CheckpointPlan"],
    "kinds.checkpoint.result": ["CheckpointResult"],
    "kinds.kvcache.kind": ["kvcache"],
    "kinds.kvcache.plan": ["KvCachePlan"],
    "kinds.kvcache.result": ["KvCacheResult"],
    "kinds.kvcache.search_result": ["MaxRateSearch"],
    "kinds.model_load.kind": ["model_load"],
    "kinds.model_load.result": ["ModelLoadResult"],
    "kinds.training.kind": ["run"],
    "kinds.training.plan": ["Plan"],
    "kinds.training.result": ["Result"],
    "kinds.training.search_result": ["MaxSearch", "Sweep"],
    "metrics.progress": ["Observer", "Progress"],
    "mpi.driver.execute": ["execute", "mpiexec", "mpirun"],
    "mpi.driver.request": ["Execution", "Program"],
    "output.comparison": ["Comparison"],
    "results.base": ["Outcome", "ResultWarning"],
    "results.search": ["LoadSearch", "SettingSweep"],
    "studies.mix.result": ["Mix"],
    "studies.mix.run": ["mix"],
    "studies.repeat": ["Repeated"],
    "studies.suite.plan": ["SuitePlan"],
    "studies.suite.result": ["Suite"],
    "studies.suite.run": ["plan_suite", "suite"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name in _HOME:
        found = getattr(import_module(f"raydlio.{_HOME[name]}"), name)
        return import_module("raydlio.api.checking").checked(found) if name.islower() else found
    if name.islower() and not name.startswith("_") and not find_spec(f"raydlio.{name}"):
        kind = import_module("raydlio.runner.benchmark").find_benchmark(name)
        if kind and kind.command == name.replace("_", "-"):  # That of another package.
            return kind.function()
    raise AttributeError(f"module 'raydlio' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME})
