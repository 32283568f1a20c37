"""A result's figures under DLIO's names and in its units, where MB and GB are binary."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from typing import Any

from raydlio.results.base import WorkloadResult
from raydlio.units import GIB, MIB

_RULE = "=" * 58


def dlio_metric(result: WorkloadResult) -> dict[str, Any]:
    """The `metric` of DLIO's summary. Empty unless the run completed."""
    document = result.to_dict() if result.status == "completed" else {}
    metric: dict[str, Any] = {}
    if checkpoint := document.get("checkpoint"):
        metric |= _checkpoint(checkpoint)
    for phase in ("train", "eval"):
        if (figures := document.get(phase)) and figures["epochs"]:
            metric |= {f"{phase}_{name}": value for name, value in _phase(figures).items()}
    return metric


def metric_lines(result: WorkloadResult, ranks: int) -> str:
    metric = dlio_metric(result)
    lines = [_RULE, f"Number of Simulated Accelerators: {ranks} ", *_lines(metric), _RULE]
    return "\n".join(f"[METRIC] {line}" for line in lines)


def _phase(figures: Mapping[str, Any]) -> dict[str, Any]:
    """An evaluation too short for the metric window has no AU, where DLIO would say 0."""
    sample_mib = figures["bytes_per_s"] / figures["samples_per_s"] / MIB
    return {
        "au_percentage": [epoch["au_percent"] for epoch in figures["epochs"]],
        "au_mean_percentage": figures["au_percent"],
        "au_meet_expectation": "success" if figures["meets_au_bar"] else "fail",
        "au_stdev_percentage": figures["au_stdev_percent"],
        "throughput_samples_per_second": [epoch["samples_per_s"] for epoch in figures["epochs"]],
        "throughput_mean_samples_per_second": figures["samples_per_s"],
        "throughput_stdev_samples_per_second": figures["samples_per_s_stdev"],
        "io_mean_MB_per_second": figures["bytes_per_s"] / MIB,
        "io_stdev_MB_per_second": figures["samples_per_s_stdev"] * sample_mib,
    }


def _checkpoint(figures: Mapping[str, Any]) -> dict[str, float]:
    metric: dict[str, float] = {}
    for action in ("save", "load"):
        if figures[f"{action}_bytes_per_s"] is not None:
            name = f"{action}_checkpoint"
            metric |= {
                f"{name}_io_mean_GB_per_second": figures[f"{action}_bytes_per_s"] / GIB,
                f"{name}_io_stdev_GB_per_second": figures[f"{action}_bytes_per_s_stdev"] / GIB,
                f"{name}_duration_mean_seconds": figures[f"{action}_duration_s"],
                f"{name}_duration_stdev_seconds": figures[f"{action}_duration_s_stdev"],
            }
    return metric | {"checkpoint_size_GB": figures["bytes"] / GIB}


def _lines(metric: Mapping[str, Any]) -> Iterator[str]:
    def spread(label: str, key: str, decimals: int = 4) -> Iterator[str]:
        if (mean := metric.get(key.format("mean"))) is not None:
            yield f"{label}: {mean:.{decimals}f} ({metric[key.format('stdev')]:.{decimals}f})"

    def phase(name: str, title: str, io: str, decimals: int) -> Iterator[str]:
        yield from spread(f"{title} Accelerator Utilization [AU] (%)", name + "_au_{}_percentage")
        samples = name + "_throughput_{}_samples_per_second"
        yield from spread(f"{title} Throughput (samples/second)", samples, decimals)
        yield from spread(f"{title} {io} (MiB/second)", name + "_io_{}_MB_per_second", decimals)
        if (key := f"{name}_au_meet_expectation") in metric:
            yield f"{key}: {metric[key]}"

    yield from phase("train", "Training", "I/O Throughput", 4)
    for action in ("save", "load"):
        label, name = f"Checkpoint {action}", f"{action}_checkpoint"
        yield from spread(f"{label} duration (seconds)", name + "_duration_{}_seconds")
        yield from spread(f"{label} I/O Throughput (GiB/second)", name + "_io_{}_GB_per_second")
    yield from phase("eval", "Eval", "Throughput", 6)
