"""A workload: the settings of a run, from a preset, a YAML file or a mapping.

Every rank imports this module, so the parsers and pydantic load only inside the constructors.
"""

import os
from collections.abc import Mapping
from typing import Any, Self

from raydlio.config.schema import WorkloadKeys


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

    @property
    def only_checkpoints(self) -> bool:
        return self.workflow.checkpoint and not self.workflow.train

    def to_dict(self) -> dict[str, Any]:
        """Every key as plain data that `from_dict` accepts, with secrets masked."""
        from raydlio.config.parsing.keys import to_plain

        plain: dict[str, Any] = to_plain(self)
        return plain
