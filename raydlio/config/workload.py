"""A workload: the settings of a run, from a preset, a YAML file or a mapping.

Every rank imports this module, so the parsers and pydantic load only inside the constructors.
"""

import os
from collections.abc import Mapping
from typing import Any, Self

from raydlio.config.schema import WorkloadKeys
from raydlio.errors import UsageError
from raydlio.units import LONGEST_S


class Workload(WorkloadKeys):
    """DLIO's keys as frozen sections, such as `workload.reader.batch_size`."""

    @classmethod
    def preset(cls, model: str, accelerator: str | None = None) -> Self:
        from raydlio.config.presets import load_preset

        return load_preset(cls(), model, accelerator)

    @classmethod
    def from_file(cls, path: str | os.PathLike[str]) -> Self:
        from raydlio.config.parsing.layers import from_file

        return from_file(cls(), path)

    @classmethod
    def from_dict(cls, mapping: Mapping[str, Any]) -> Self:
        from raydlio.config.parsing.layers import apply

        return apply(cls(), mapping)

    def override(self, mapping: Mapping[str, Any]) -> Self:
        """A copy with these keys changed: dotted or nested, typed or as text."""
        from raydlio.config.parsing.layers import apply

        return apply(self, mapping, is_override=True)

    def with_step(self, batch_size: int | None = None, step_time: float | None = None) -> Self:
        """A copy with this batch size and compute time in seconds. None changes nothing."""
        if batch_size is not None and batch_size < 1:
            raise UsageError(f"--batch-size is {batch_size}", "Give a whole number above 0.")
        if step_time is not None and not 0 <= step_time <= LONGEST_S:
            raise UsageError(f"--step-time is {step_time}", "Give seconds, such as 0.25.")
        given = {"reader.batch_size": batch_size, "train.computation_time": step_time}
        changes = {key: value for key, value in given.items() if value is not None}
        return self.override(changes) if changes else self

    def to_dict(self) -> dict[str, Any]:
        """Every key as plain data that `from_dict` accepts, with secrets masked."""
        from raydlio.config.parsing.keys import to_plain

        plain: dict[str, Any] = to_plain(self)
        return plain
