"""The presets, each with the figures that tell it from the others."""

from dataclasses import asdict
from typing import Any

from raydlio.config.presets import presets
from raydlio.config.workload import Workload
from raydlio.kinds.training.plan import au_bar_percent
from raydlio.output.text import table
from raydlio.units import format_bytes, format_seconds


def catalogue() -> list[dict[str, Any]]:
    entries = []
    for preset in presets():
        entry = asdict(preset)
        if preset.kind == "training":
            workload = Workload.preset(preset.model, preset.accelerator)
            entry |= {
                "format": workload.dataset.format,
                "num_files_train": workload.dataset.num_files_train,
                "sample_bytes": workload.dataset.sample_bytes,
                "batch_size": workload.reader.batch_size,
                "computation_time_s": workload.train.computation_time.mean_s,
                "au_bar_percent": au_bar_percent(workload),
            }
        entries.append(entry)
    return entries


def catalogue_summary(entries: list[dict[str, Any]]) -> str:
    rows = [
        (
            entry["model"],
            entry["accelerator"],
            entry["format"],
            f"{entry['num_files_train']:,}",
            format_bytes(entry["sample_bytes"]),
            f"{entry['batch_size']:,}",
            format_seconds(entry["computation_time_s"]),
            f"{entry['au_bar_percent']:g}%",
        )
        for entry in entries
        if entry["kind"] == "training"
    ]
    head = ("MODEL", "ACCELERATOR", "FORMAT", "FILES", "SAMPLE", "BATCH", "STEP", "AU BAR")
    models = ", ".join(entry["model"] for entry in entries if entry["kind"] == "checkpoint")
    return f"{table([head, *rows])}\n\nCheckpointing: {models}"
