"""How many of a workload's accelerators a storage's ceiling could feed."""

from __future__ import annotations

import math

from raydlio.config.workload import Workload


def accelerators_fed(
    workload: Workload, bytes_per_s: float, files_per_s: float | None
) -> tuple[float, float]:
    """By the bytes, and by the files. Both are at the bar for AU, as `find-max` counts."""
    dataset, step_s = workload.dataset, workload.train.computation_time.mean_s
    samples_per_s = (workload.metric.au or 1) * workload.reader.batch_size / step_s
    return (
        bytes_per_s / (samples_per_s * dataset.sample_bytes),
        (files_per_s or math.inf) * dataset.num_samples_per_file / samples_per_s,
    )
