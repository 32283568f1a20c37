"""What a ceiling means for training: the most accelerators of each preset that it could feed."""

from __future__ import annotations

from collections.abc import Iterator

from raydlio.config.feeding import accelerators_fed
from raydlio.config.presets import presets
from raydlio.config.workload import Workload
from raydlio.kinds.io.result import Fed


def feeds(read_bytes_per_s: float, files_per_s: float | None) -> Iterator[Fed]:
    """A real loader may get less, never more."""
    for preset in presets():
        if not preset.accelerator:
            continue
        workload = Workload.preset(preset.model, preset.accelerator)
        by_bytes, by_files = accelerators_fed(workload, read_bytes_per_s, files_per_s)
        yield Fed(
            model=preset.model,
            accelerator_type=preset.accelerator,
            accelerators=min(by_bytes, by_files),
            limited_by="bytes" if by_bytes <= by_files else "files",
        )
