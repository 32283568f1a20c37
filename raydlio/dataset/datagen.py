"""`datagen`: write a workload's dataset, or finish writing it."""

from __future__ import annotations

import functools
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from raydlio.config.locations import data_location
from raydlio.config.settings import option, verb
from raydlio.config.value_types import HowMany
from raydlio.config.workload import Workload
from raydlio.dataset import writer as tasks
from raydlio.dataset.files import default_processes, require_dataset, require_known
from raydlio.dataset.manifest import COMPLETE_KEY, KEY, Manifest
from raydlio.dataset.originals import encoders_of
from raydlio.dataset.own.read_only import require_writable
from raydlio.dataset.recipe import DatasetRecipe
from raydlio.dataset.settings import DatasetSettings
from raydlio.dataset.size import generated_bytes, require_modest_spread
from raydlio.errors import DatasetError, Interrupted, RaydlioError, RunError, StorageError
from raydlio.launch.options import Launch
from raydlio.metrics.progress import Progress
from raydlio.rank.workspace import remove_files
from raydlio.runner.ephemeral import ephemeral_data
from raydlio.runner.session import Session, session
from raydlio.runner.storage import free_room, hosts_not_sharing, require_room, share_capabilities
from raydlio.runner.workspace import Workspace
from raydlio.units import counted, format_bytes, format_rate, format_seconds
from raydlio.workspace.record import LeaseRecord

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_RESUME = "Run the same command again to write only what is missing."
_RESTART = "With --overwrite, the same command writes every file again."
_QUICK_SURVEY_FILES = 20_000  # Beyond this, working out each file's size takes over a second.
_ESTIMATE_MARGIN = 0.9  # Closer cases are left to the survey of every file.


@dataclass(frozen=True, kw_only=True)
class Generated:
    status: str = "completed"
    data_dir: str
    files: int
    files_written: int
    """The other files existed already."""
    found_files: int
    """Existing files that raydlio did not write, and so never replaces or removes."""
    bytes_written: int
    duration_s: float
    bytes_per_s: float


class DatagenSettings(DatasetSettings, Launch, group="writing"):
    num_processes: HowMany | None = option(
        "writers (default: up to 8 a host)", default=None, flags="--* -np"
    )
    overwrite: bool = option(
        "replace the dataset that raydlio wrote there, whatever its parameters", default=False
    )


@verb(DatagenSettings)
def datagen(settings: DatagenSettings) -> Generated:
    """Write the workload's dataset, or the files that it still lacks."""
    workload, overwrite = settings.required_workload(), settings.overwrite
    require_dataset(workload)
    location = data_location(workload, settings.data_dir).uri
    require_known(workload, location)
    require_modest_spread(workload.dataset)
    require_writable(workload, location)
    ranks = settings.ranks(settings.num_processes, "--num-processes", default_processes(settings))
    try:
        with session(settings, workload) as current:
            return generate_in(current, ranks, workload, location, overwrite=overwrite)
    except Interrupted:
        raise Interrupted(f"interrupted. {_RESTART if overwrite else _RESUME}") from None


def generate_in(
    current: Session, ranks: int, workload: Workload, location: str, *, overwrite: bool
) -> Generated:
    if warning := ephemeral_data(location):
        current.observer.note(f"warning: {warning.message}")
    with current.start_ranks(ranks) as group:
        return generate(group, workload, location, overwrite=overwrite)


def generate(
    group: RankGroup,
    workload: Workload,
    location: str,
    workspace: Workspace | None = None,
    *,
    overwrite: bool = False,
) -> Generated:
    """`workspace` is that of a job that generates its own data. It holds no lease afterwards."""
    require_writable(workload, location)
    group.all(tasks.set_up, workload, location, stage=Progress("checking the folder"))
    share_capabilities(group, location)
    with (workspace or Workspace("datagen")).releasing(group) as held:
        generating = _Generation(group, held, workload, location, overwrite)
        return generating.if_complete() or generating.write()


class _Generation:
    def __init__(
        self,
        group: RankGroup,
        workspace: Workspace,
        workload: Workload,
        location: str,
        overwrite: bool,
    ) -> None:
        self._group, self._workspace, self._workload = group, workspace, workload
        self._location, self._overwrite = location, overwrite
        self._files = workload.dataset.num_files_train + workload.dataset.num_files_eval
        self._looking = Progress("looking for existing files", total=self._files, unit="files")

    def if_complete(self) -> Generated | None:
        """This only reads, so jobs that generate their data can share a finished dataset."""
        if self._overwrite or not (records := self._claim(self._workspace.share)):
            return None
        target = self._inspect(records)
        manifest = target.manifest
        if not manifest or not manifest.complete or manifest.differences(self._workload):
            return None
        survey = self._survey(target)
        return None if survey.files_to_write else self._generated(survey)

    def write(self) -> Generated:
        group, location = self._group, self._location
        records = self._claim(self._workspace.claim)
        target = self._inspect(records)
        old = target.manifest
        others = [record for record in records if self._differences(record)]
        if others and not (target.empty or self._overwrite):
            differences = "; ".join(self._differences(others[0]))
            raise DatasetError(
                f"{location} holds a dataset of other parameters: {differences}",
                "Use another --data-dir, or add --overwrite to delete that dataset first.",
            )
        group.first(tasks.require_own_manifest, records)
        survey = self._survey_with_room(target, others)
        if not survey.files_to_write and not records:
            return self._generated(survey)  # All are the user's, so raydlio leaves nothing.
        if others:
            self._remove(records)
            old, records = None, []
        recipe = self._recipe(records if survey.files_to_write < self._files else [])
        records += self._workspace.declare(group, location, recipe, survey.found_files)
        identity = old.id if old else secrets.token_hex(8)
        manifest = Manifest(id=identity, complete=not survey.files_to_write, dataset=recipe.dataset)
        group.first(tasks.save_manifest, manifest, records)
        if apart := hosts_not_sharing(group, location):
            raise StorageError(
                f"{apart[0]} does not see what {group.hosts[0].name} writes in {location}",
                "Mount the same storage on every host, or generate on one host at a time.",
            )
        began = time.monotonic()
        stage = Progress("generating", total=survey.files_to_write, unit="files")
        try:
            written = group.all(tasks.write, records, stage=stage)
            duration_s = time.monotonic() - began
            group.first(tasks.save_manifest, replace(manifest, complete=True), records)
        except RaydlioError as error:
            again = _RESTART if self._overwrite else _RESUME
            raise RunError(error.message, f"{error.hint} {again}".strip()) from None
        return self._generated(survey, sum(written), duration_s)

    def _recipe(self, of_kept_files: list[LeaseRecord]) -> DatasetRecipe:
        """It names this host's libraries only if they will have encoded every file."""
        recipe, encoders = tasks.recipe_of(self._workload), encoders_of(self._workload.dataset)
        last = max(of_kept_files, key=lambda record: record.began_at or 0, default=None)
        if last and DatasetRecipe(**last.recipe or {}).encoders != encoders:
            return recipe
        return replace(recipe, encoders=encoders)

    def _claim(self, take: Callable[..., list[LeaseRecord]]) -> list[LeaseRecord]:
        return take(self._group, self._location, DatasetRecipe, clues=[KEY])

    def _inspect(self, records: list[LeaseRecord]) -> tasks.TargetFolder:
        return self._group.first(tasks.inspect_target, records, stage=self._looking.label)

    def _differences(self, record: LeaseRecord) -> list[str]:
        dataset = DatasetRecipe(**record.recipe or {}).dataset
        return Manifest(id="", complete=False, dataset=dataset).differences(self._workload)

    def _survey(self, target: tasks.TargetFolder) -> tasks.WorkToDo:
        surveys = self._group.all(tasks.survey, target, self._overwrite, stage=self._looking)
        survey = functools.reduce(tasks.WorkToDo.add, surveys)
        if target.records and survey.found_files > max(r.found_files for r in target.records):
            raise DatasetError(
                f"files of the dataset in {self._location} have been replaced since raydlio "
                f"generated it: it did not write {survey.found_example}",
                tasks.MOVE_AWAY,
            )
        return survey

    def _survey_with_room(
        self, target: tasks.TargetFolder, others: list[LeaseRecord]
    ) -> tasks.WorkToDo:
        """Checks the free space before the old dataset, that of `others`, is deleted."""
        group, location, old_bytes = self._group, self._location, 0
        if others and not target.empty and free_room(group, location)[0] is not None:
            stage = Progress("measuring the old dataset", unit="files")
            old_bytes = sum(group.all(tasks.remove_old, location, others, True, stage=stage))
        if self._files > _QUICK_SURVEY_FILES:
            _require_room_by_estimate(
                group, location, self._files, generated_bytes(self._workload), old_bytes
            )
        survey = self._survey(target)
        needed_bytes = survey.bytes_to_write - (old_bytes or survey.bytes_replaced)
        _require_room(group, location, needed_bytes, survey.files_to_write if target.empty else 0)
        return survey

    def _remove(self, records: list[LeaseRecord]) -> None:
        """The ranks divide the files among them. One then removes the folders and the records."""
        group, location = self._group, self._location
        group.first(remove_files, location, DatasetRecipe, records, [KEY, COMPLETE_KEY])
        stage = Progress("removing the old dataset", unit="files")
        group.all(tasks.remove_old, location, records, False, stage=stage)
        self._workspace.remove(group, location, DatasetRecipe)

    def _generated(
        self, survey: tasks.WorkToDo, written_bytes: int = 0, duration_s: float = 0.0
    ) -> Generated:
        return Generated(
            data_dir=self._location,
            files=self._files,
            files_written=survey.files_to_write,
            found_files=survey.found_files,
            bytes_written=written_bytes,
            duration_s=duration_s,
            bytes_per_s=written_bytes / duration_s if duration_s else 0.0,
        )


def _require_room_by_estimate(
    group: RankGroup, location: str, files: int, all_bytes: int, old_bytes: int
) -> None:
    """Refuses what clearly cannot fit, in a time that does not depend on the number of files."""
    free_bytes, free_files = free_room(group, location)
    if free_bytes is None or (all_bytes <= free_bytes and files <= (free_files or files)):
        return
    there, there_bytes = group.first(tasks.present, stage="looking for existing files")
    there_bytes = old_bytes or max(there_bytes, all_bytes * there // files)
    is_clear = _ESTIMATE_MARGIN * all_bytes - there_bytes > free_bytes
    _require_room(group, location, all_bytes - there_bytes if is_clear else 0, files - there)


def _require_room(group: RankGroup, location: str, needed_bytes: int, files: int = 0) -> None:
    need = f"the dataset needs {format_bytes(max(0, needed_bytes))} more in {location}"
    require_room(
        group,
        location,
        needed_bytes,
        lambda room: f"{need}, which has {room} free",
        "Free some space, use another --data-dir, or lower dataset.num_files_train.",
        files=files,
    )


def datagen_summary(done: Generated) -> str:
    text = f"{counted(done.files, 'file')} in {done.data_dir}"
    if done.files_written:
        text += (
            f": wrote {done.files_written:,} ({format_bytes(done.bytes_written)}) in "
            f"{format_seconds(done.duration_s)}, at {format_rate(done.bytes_per_s)}"
        )
    if kept := done.files - done.files_written:
        text += f"; {kept:,} there already"
    if done.found_files:
        text += f", {done.found_files:,} of them yours, which raydlio never replaces or removes"
    return text
