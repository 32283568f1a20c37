"""The settings that several kinds and studies have."""

from __future__ import annotations

from typing import Any

from raydlio.config.locations import PathLike
from raydlio.config.settings import option
from raydlio.config.value_types import Duration, Factor, WithUnit
from raydlio.launch.options import Launch


class RunSettings(Launch, group="results"):
    """The base of every kind's settings, and of every study's."""

    results_dir: PathLike | None = option(
        "a folder or s3://bucket/prefix, where each run gets a folder (default: results)",
        default=None,
        flags="--* -rd",
        shared=True,
        metavar="R",
    )


class SearchSettings(RunSettings, group="search"):
    """A search's settings derive from this and from those of the kind."""

    max_load: Factor | None = option("try no higher load than this", default=None, metavar="N")
    expected_load: Factor | None = option(
        "begin near this load, which saves trials if it is about right", default=None, metavar="N"
    )
    max_seconds: WithUnit[Duration | None] = option(
        "after the first trial, begin none that would end later than this", default=None
    )
    trial_seconds: WithUnit[Duration | None] = option(
        "the length of a trial (default: 10 of compute, or 30 of requests)", default=None
    )


def probe_option() -> Any:
    return option(
        "skip the untimed probe after the run, which tells latency from bandwidth", default=True
    )
