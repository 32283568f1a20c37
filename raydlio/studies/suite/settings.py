"""The settings of `suite`, and the keys of its file."""

from __future__ import annotations

from raydlio.config.locations import NULL, PathLike, normalize_location
from raydlio.config.presets import USUAL_ACCELERATOR
from raydlio.config.settings import option
from raydlio.config.value_types import Duration, Factor, Size, WithUnit
from raydlio.errors import SettingError, UsageError
from raydlio.runner.settings import RunSettings
from raydlio.storage.registry import storage_class
from raydlio.studies.job_file import JobKeys


class SuiteSettings(RunSettings, group="suite"):
    data_dir: PathLike | None = option(
        "a folder or s3://bucket/prefix (required, unless every job reads your own data)",
        default=None,
        flags="--* -dd",
        metavar="D",
    )
    time_budget: WithUnit[Duration] = option("the time for all parts", default=1800.0)
    space_budget: WithUnit[Size | None] = option(
        "the most data at one time (default: half of the free space, up to 500GiB)", default=None
    )
    accelerator_type: str | None = option(
        f"of every training preset: a100, h100, b200 or mi355 (default: {USUAL_ACCELERATOR})",
        default=None,
        flags="--* -g",
        metavar="TYPE",
    )
    file: PathLike | None = option("your own list of jobs", default=None, metavar="FILE.yaml")
    keep_data: bool = option("leave the data in the suite's subfolder", default=False)
    resume: PathLike | bool = option(
        "run what an unfinished suite lacks: the one in this folder, or else the latest",
        default=False,
        nargs="?",
        const=True,
        metavar="RESULT",
    )

    def location(self) -> str:
        if self.data_dir is None:
            hint = "Give a folder or s3://bucket/prefix, in which the suite may write."
            raise SettingError("data_dir", "--data-dir is missing", hint)
        storage_class(location := normalize_location(self.data_dir))
        if location == NULL:
            raise UsageError(
                "null:// keeps no data, so a suite cannot run on it", "Use a real storage."
            )
        return location


class SuiteKeys(JobKeys):
    of: str | None = option(
        "with `kind: find-max`, the kind to search (default: the one that the keys describe)",
        default=None,
        flags="",
    )
    share: Factor = option("its share of the time", default=1.0, flags="")
