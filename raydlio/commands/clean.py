"""`clean`: remove what raydlio made in a folder, and nothing else."""

from __future__ import annotations

import re
from dataclasses import dataclass

from raydlio.config.locations import PathLike, is_object_location, normalize_location
from raydlio.config.settings import option, verb
from raydlio.dataset.names import SPLIT_FOLDER
from raydlio.errors import Interrupted, NotFoundError, RunError
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Progress
from raydlio.output.text import table
from raydlio.rank import cleaning
from raydlio.rank.context import RankContext
from raydlio.results.base import Document
from raydlio.runner.housekeeper import Housekeeper
from raydlio.runner.session import session
from raydlio.storage.base import join_key
from raydlio.storage.registry import storage_class
from raydlio.studies.suite.recipe import all_recipes
from raydlio.units import counted
from raydlio.workspace.record import Holder
from raydlio.workspace.removal import MOST_NAMED

LOOKING = Progress("looking for raydlio's files", unit="files")
_MOST_SHOWN = 10
_INNER_FOLDER = re.compile(rf"(?<=[^/])/({SPLIT_FOLDER}|global_epoch\d+_step\d+)$")


@dataclass(frozen=True, kw_only=True)
class Removed:
    what: str
    folder: str
    files: int


@dataclass(frozen=True, kw_only=True)
class Cleaned(Document):
    data_dir: str
    what_if: bool
    removed: tuple[Removed, ...]
    other_files: int
    """How many files are left, since raydlio did not make them or they are results."""
    spared_files: int
    """How many of those have a name that raydlio would use there."""
    spared: tuple[str, ...]
    """The first hundred of those."""
    aborted_uploads: int
    in_use: tuple[str, ...]
    """With `what_if`, the jobs for which a real `clean` would be refused."""


class CleanSettings(Launch, group="clean"):
    data_dir: PathLike = option("a folder or s3://bucket/prefix", kw_only=False, metavar="D")
    what_if: bool = option("list it and remove nothing", default=False)


@verb(CleanSettings)
def clean(settings: CleanSettings) -> Cleaned:
    """Remove the datasets, checkpoints, models and caches that raydlio made below `data_dir`.

    It works from this machine, unless `hosts`, `hostfile` or `address` is given. It raises
    `InUseError`, and removes nothing, while a job uses any of them. If some cannot be removed,
    `RunError` holds what was done as its `result`.
    """
    what_if, location = settings.what_if, normalize_location(settings.data_dir)
    storage_class(location)
    by_rank, left = bool(settings.named_hosts or settings.address), "Nothing was removed."
    with (
        session(settings, uses_cluster=by_rank) as current,
        Housekeeper(current, location, by_rank=by_rank) as keeper,
    ):
        try:
            keeper.run(_check, location, stage=LOOKING)
            keeper.run(cleaning.find, location, all_recipes(), stage=LOOKING)
            if not what_if:
                left = (
                    f"Some of raydlio's files are left in {location}: run the same command again."
                )
            stage = (
                Progress("checking which files raydlio wrote", unit="files")
                if what_if
                else cleaning.REMOVING
            )
            swept = keeper.run(
                cleaning.sweep, Holder(command="clean"), location, what_if, stage=stage
            )
        except KeyboardInterrupt:
            raise Interrupted(f"interrupted. {left}") from None
        except RunError as error:
            raise RunError(error.message, f"{error.hint} {left}") from None
    done = _report(location, what_if, swept)
    if swept.failures:
        files = sum(tally.failed_files for tally in swept.tallies.values())
        rest = counted(files, "file") if files else "some of raydlio's files"
        first = swept.failures[0]
        failure = RunError(f"{rest} in {location} had to be left: {first.message}", first.hint)
        failure.result = done
        raise failure
    return done


def _check(context: RankContext, location: str) -> None:
    context.activity.begin("storage check", root=location)
    try:
        context.open_storage(location).check(writing=False)
    except NotFoundError as error:
        if not is_object_location(location):  # A prefix goes with its last object.
            raise NotFoundError(error.message, "Check the path, and that it is mounted.") from None


def _report(location: str, what_if: bool, swept: cleaning.Swept) -> Cleaned:
    tallies = sorted(swept.tallies.items())
    removed = (
        Removed(what=what, folder=join_key(location, folder).rstrip("/"), files=files)
        for folder, tally in tallies
        for what, files in sorted(tally.removed.items())
    )
    return Cleaned(
        data_dir=location,
        what_if=what_if,
        removed=tuple(removed),
        other_files=swept.other_files,
        spared_files=sum(tally.spared_files for _, tally in tallies),
        spared=tuple(sorted(uri for _, tally in tallies for uri in tally.spared)[:MOST_NAMED]),
        aborted_uploads=sum(tally.uploads for _, tally in tallies),
        in_use=tuple(swept.in_use),
    )


def clean_summary(done: Cleaned) -> str:
    files = counted(sum(each.files for each in done.removed), "file")
    verb = "Would remove" if done.what_if else "Removed"
    first = f"{verb} {files}" if done.removed else "Found nothing to remove"
    lines = [
        f"{first} in {done.data_dir}; {counted(done.other_files, 'other file')} left alone.",
        table(
            [(each.what, counted(each.files, "file"), each.folder) for each in done.removed], "  "
        ),
    ]
    if not done.removed and (inner := _INNER_FOLDER.search(done.data_dir)):
        above = done.data_dir[: inner.start()]
        lines.append(f"If raydlio generated these, give the folder that it was given: {above}")
    if done.aborted_uploads:
        verb = "Would abort" if done.what_if else "Aborted"
        lines.append(f"{verb} {counted(done.aborted_uploads, 'unfinished upload')}.")
    if done.spared_files:
        lines.append("Spared, since raydlio uses these names but did not write these files:")
        lines += [f"  {uri}" for uri in done.spared[:_MOST_SHOWN]]
        if (more := done.spared_files - _MOST_SHOWN) > 0:
            lines.append(f"  and {more:,} more")
    lines += [f"It would be refused now: {text}." for text in done.in_use]
    return "\n".join(filter(None, lines))
