"""What a ceiling means for training: the most accelerators of each preset that it could feed."""

from __future__ import annotations

import math
from collections.abc import Iterator

from raydlio.config.presets import presets
from raydlio.config.workload import Workload
from raydlio.kinds.io.result import Fed


def feeds(read_bytes_per_s: float, files_per_s: float | None) -> Iterator[Fed]:
    """At the preset's bar for AU, as `find-max` counts. A real loader may get less, never more."""
    for preset in presets():
        if not preset.accelerator:
            continue
        workload = Workload.preset(preset.model, preset.accelerator)
        dataset, step_s = workload.dataset, workload.train.computation_time.mean_s
        samples_per_s = (workload.metric.au or 1) * workload.reader.batch_size / step_s
        by_bytes = read_bytes_per_s / (samples_per_s * dataset.sample_bytes)
        by_files = (files_per_s or math.inf) * dataset.num_samples_per_file / samples_per_s
        yield Fed(
            model=preset.model,
            accelerator_type=preset.accelerator,
            accelerators=min(by_bytes, by_files),
            limited_by="bytes" if by_bytes <= by_files else "files",
        )
