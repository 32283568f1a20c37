"""The settings of the verbs that work on a workload's dataset."""

from __future__ import annotations

from raydlio.config.locations import PathLike
from raydlio.config.settings import option
from raydlio.config.workload_settings import WorkloadSettings


class DatasetSettings(WorkloadSettings, group="workload"):
    data_dir: PathLike | None = option(
        "a folder, s3://bucket/prefix or null:// (default: the workload's data_folder)",
        default=None,
        flags="--* -dd",
        metavar="D",
    )
