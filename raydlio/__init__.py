"""A storage benchmark for ML: the MLPerf Storage and DLIO workloads on Ray.

Every name is loaded on first use, because each rank imports this package too.
"""

from importlib import import_module
from types import ModuleType
from typing import Any

__version__ = "0.1.0"

_PUBLIC = {
    "config.workload": ["Workload"],
    "config.presets": ["presets"],
    "errors": [
        "ClusterError",
        "ConfigError",
        "DatasetError",
        "Interrupted",
        "RaydlioError",
        "RunError",
        "StorageError",
        "UsageError",
    ],
    "jobs.checkpointing": ["checkpoint"],
    "jobs.comparing": ["compare"],
    "jobs.doctoring": ["doctor"],
    "jobs.executing": ["execute"],
    "jobs.handle": ["start"],
    "jobs.keeping": ["cluster_down", "cluster_status", "cluster_up"],
    "jobs.reporting": ["load_result", "report"],
    "jobs.searching": ["find_max"],
    "jobs.sweeping": ["sweep"],
    "jobs.verifying": ["verify"],
    "jobs.demonstration": ["demo"],
    "jobs.generating": ["datagen"],
    "jobs.planning": ["plan"],
    "jobs.training": ["run"],
    "metrics.progress": ["Observer", "Progress"],
    "report.checkpoint_result": ["CheckpointResult"],
    "report.result": ["Result"],
}
_HOME = {name: module for module, names in _PUBLIC.items() for name in names}
__all__ = sorted(_HOME)


def __getattr__(name: str) -> Any:
    if name not in _HOME:
        raise AttributeError(f"module 'raydlio' has no attribute {name!r}")
    return getattr(import_module(f"raydlio.{_HOME[name]}"), name)


def __dir__() -> list[str]:
    return sorted({*globals(), *_HOME})


class _VerbPackage(ModuleType):
    """A subpackage that shares its name with a verb, and is called in its place."""

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return __getattr__(self.__name__.rpartition(".")[2])(*args, **kwargs)


for _name in _HOME.keys() & {"plan", "report"}:
    import_module(f"raydlio.{_name}").__class__ = _VerbPackage
