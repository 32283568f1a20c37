"""Runs raydlio's jobs for mlpstorage's and DLIO's commands, with their rules and their files."""

from __future__ import annotations

from dataclasses import dataclass, replace
from datetime import datetime
from functools import cached_property
from typing import TYPE_CHECKING, Any, TypeVar, cast

from raydlio.compat.dlio.folder import DlioFolder, FolderLayout
from raydlio.compat.dlio.log import datagen_log
from raydlio.compat.dlio.rank_files import timestamp
from raydlio.compat.mlpstorage.rules import Edition
from raydlio.config.command_line import command_line
from raydlio.config.environment import collect_environment
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import Location, checkpoint_location, data_location
from raydlio.config.origin import output_path
from raydlio.config.workload import Workload
from raydlio.dataset.datagen import Generated, generate_in
from raydlio.dataset.files import require_dataset, require_known
from raydlio.dataset.own.read_only import data_read
from raydlio.dataset.size import require_modest_spread
from raydlio.errors import ConfigError, Interrupted, UsageError
from raydlio.kinds.checkpoint.driver import Checkpointing
from raydlio.kinds.checkpoint.plan import CheckpointPlan, plan_checkpoint
from raydlio.kinds.checkpoint.result import CheckpointResult
from raydlio.kinds.checkpoint.rules import judge_checkpoint
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from raydlio.kinds.training.driver import Training
from raydlio.kinds.training.kind import TRAINING
from raydlio.kinds.training.plan import Plan, min_num_files_train, plan_training
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.rules import judge_training
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.launch.cluster.discovery import is_this_machine
from raydlio.results.base import Common
from raydlio.results.folder import results_location
from raydlio.results.rules import CATEGORIES, Category, RulesVerdict
from raydlio.runner.ending import Ending
from raydlio.runner.hosts import planned_hosts, stated_memory_bytes
from raydlio.runner.job import Job
from raydlio.runner.run import Run
from raydlio.runner.session import Session, session
from raydlio.runner.settings import RunSettings
from raydlio.storage.registry import storage_class
from raydlio.units import format_bytes

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

ResultT = TypeVar("ResultT", Result, CheckpointResult)

_WARN_BELOW_SHARE = 0.9  # A figure that is merely rounded down is not worth a warning.


@dataclass(frozen=True, kw_only=True)
class ToolRequest:
    """A command of the other tools. As in DLIO, the workload names the phases and the places."""

    workload: Workload
    ranks: int
    launch: RunSettings
    layout: FolderLayout
    host_memory_gib: float | None = None
    overwrite: bool = False
    required: Category = "INVALID"
    """Refuse a run that cannot reach this category."""
    edition: Edition | None = None
    """Of MLPerf Storage's rules. None for DLIO's command."""

    def __post_init__(self) -> None:
        flow = self.workload.workflow
        if not (flow.generate_data or flow.train or flow.checkpoint):
            raise ConfigError(
                "this workload has nothing to do",
                "Set workflow.generate_data, workflow.train or workflow.checkpoint to true.",
            )

    @cached_property
    def hosts(self) -> tuple[HostPlan, ...]:
        return planned_hosts(self.launch, self.ranks)

    @cached_property
    def data(self) -> Location:
        return data_location(self.workload)

    @cached_property
    def checkpoints(self) -> Location:
        return checkpoint_location(self.workload)

    @cached_property
    def results(self) -> str:
        return results_location(self.layout.parent)

    @property
    def is_timed(self) -> bool:
        return self.workload.workflow.train or self.workload.workflow.checkpoint

    @property
    def tested(self) -> Location:
        return self.data if self.workload.workflow.train else self.checkpoints

    def allows(self, verdict: RulesVerdict) -> bool:
        return CATEGORIES.index(verdict.category) <= CATEGORIES.index(self.required)


def plan_and_verdict(request: ToolRequest) -> tuple[Plan | CheckpointPlan, RulesVerdict]:
    """The plan of a timed request, and its verdict if the run succeeds. Starts nothing."""
    if request.workload.only_checkpoints:
        planned: Plan | CheckpointPlan = plan_checkpoint(request.workload, request.hosts)
    else:
        plan_training(request.workload, request.hosts)  # It refuses a dataset that is too small.
        planned = TRAINING.planned(_training_settings(request)).plan
    return planned, _expected_verdict(request, planned)


def _training_settings(request: ToolRequest) -> TrainingSettings:
    return TrainingSettings(
        request.workload,
        num_accelerators=request.ranks,
        client_host_memory_in_gb=request.host_memory_gib,
        **request.launch.as_keywords(),
    )


def _own_command(request: ToolRequest) -> str:
    """The same measurement in raydlio's spelling."""
    if request.workload.workflow.train:
        return TRAINING.command_line(_training_settings(request))
    workload, launch = request.workload, request.launch.as_keywords()
    # Unless it is told, `checkpoint` may choose other values than DLIO's for these.
    kept = ("fsync", "num_checkpoints_read")
    params = {f"checkpoint.{key}": getattr(workload.checkpoint, key) for key in kept}
    settings = CheckpointSettings(workload, params=params, num_processes=request.ranks, **launch)
    return command_line("checkpoint", settings)


def check(request: ToolRequest) -> None:
    """Makes every check that needs no cluster."""
    workload, launch = request.workload, request.launch
    collect_environment(exports=launch.env, env_file=launch.env_file, workload=workload)
    results_location(request.layout.parent)
    if workload.workflow.generate_data:
        require_modest_spread(workload.dataset)
    if not request.is_timed:
        require_dataset(workload)
        require_known(workload, request.data.uri)
        return
    job = _job(request)
    if request.required != "INVALID":
        planned, _ = plan_and_verdict(request)
        _require_category(request, _expected_verdict(request, planned, is_gate=True))
    for location in job.locations():
        storage_class(location)


def measure(request: ToolRequest) -> Result | CheckpointResult:
    """Raises as `run` does."""
    workload, launch = request.workload, request.launch
    run = Run(launch, lambda: _job(request)).repeated_by(_own_command(request))
    with session(launch, workload, results=request.results) as current:
        # Training generates its own data, but would not replace any.
        if workload.workflow.generate_data and (request.overwrite or not workload.workflow.train):
            _generate(request, current)
        folder = _claim_folder(request, current)
        return cast(Result | CheckpointResult, run.run_in(current, folder))


def generate_only(request: ToolRequest) -> Generated:
    workload = request.workload
    with session(request.launch, workload, results=request.results) as current:
        folder, done = _claim_folder(request, current), []
        ending = Ending(folder, current.launch)
        try:
            with folder.opened(current.environment):
                ending.capture(lambda: done.append(_generate(request, current)), lambda: True)
                times = timestamp(ending.started_at), timestamp(datetime.now())
                error = ending.failure.message if ending.failure else None
                log = datagen_log(workload, request.ranks, *times, error)
                folder.describe(request.ranks, ending.status, log=log)
        finally:
            folder.discard()  # Gives up the claim, and removes the folder only if it is empty.
        if ending.status == "interrupted":
            raise Interrupted("interrupted. The same command writes the rest.")
        if ending.error:
            raise ending.error
        return done[0]


def _job(request: ToolRequest) -> Job[Any]:
    kind = _JudgedTraining if request.workload.workflow.train else _JudgedCheckpointing
    return kind(request)


class _JudgedTraining(Training):
    """Checks the rules once the hosts have reported their memory, before any timing."""

    def __init__(self, request: ToolRequest) -> None:
        saves = request.checkpoints if request.workload.workflow.checkpoint else None
        super().__init__(
            request.workload, request.hosts, request.data, request.host_memory_gib, saves
        )
        self._request = request

    def prepare(self, group: RankGroup) -> None:
        real_bytes = sum(host.mlperf_memory_bytes for host in group.facts)
        stated_gib = self._request.host_memory_gib
        memory_bytes = stated_memory_bytes(stated_gib, len(group.hosts)) or real_bytes
        if memory_bytes < _WARN_BELOW_SHARE * real_bytes:
            group.observer.note(
                f"warning: the dataset is judged for {format_bytes(memory_bytes)} of memory, as "
                f"given, but the hosts have {format_bytes(real_bytes)}."
            )
        needed = min_num_files_train(self.workload, self.ranks, memory_bytes)
        _check_rules(self._request, replace(self.plan, min_num_files_train=needed), group)
        super().prepare(group)

    def result(self, group: RankGroup | None, common: Common) -> Result:
        return _judged_by_edition(self._request, super().result(group, common), group)


class _JudgedCheckpointing(Checkpointing):
    """Checks the rules once the ranks are placed, before any file is replaced."""

    def __init__(self, request: ToolRequest) -> None:
        super().__init__(request.workload, request.hosts, request.checkpoints)
        self._request = request

    def prepare(self, group: RankGroup) -> None:
        _check_rules(self._request, self.plan, group)
        super().prepare(group)

    def result(self, group: RankGroup | None, common: Common) -> CheckpointResult:
        return _judged_by_edition(self._request, super().result(group, common), group)


def _expected_verdict(
    request: ToolRequest,
    planned: Plan | CheckpointPlan,
    group: RankGroup | None = None,
    *,
    is_gate: bool = False,
) -> RulesVerdict:
    """`is_gate` says that the verdict decides whether --strict lets the run start."""
    workload, place = request.workload, request.tested
    if isinstance(planned, Plan):
        verdict = judge_training(
            workload,
            planned,
            location=place.uri,
            direct=place.direct,
            completed=True,
            meets_au_bar=None,
        )
    else:
        verdict = judge_checkpoint(workload, request.ranks, location=place.uri, completed=True)
    is_waived = is_gate and request.edition is not None and request.edition.skips_filesystem_gate
    return _with_editions_findings(request, verdict, planned, group, with_filesystems=not is_waived)


def _judged_by_edition(request: ToolRequest, result: ResultT, group: RankGroup | None) -> ResultT:
    # A run that did not finish is INVALID already, and its storage may hang.
    completed = result.status == "completed"
    rules = _with_editions_findings(
        request, result.rules, result.plan, group, with_filesystems=completed
    )
    return replace(result, rules=rules)


def _with_editions_findings(
    request: ToolRequest,
    verdict: RulesVerdict,
    planned: Plan | CheckpointPlan,
    group: RankGroup | None,
    *,
    with_filesystems: bool,
) -> RulesVerdict:
    if not (edition := request.edition):
        return verdict
    memory_bytes = sum(host.mlperf_memory_bytes for host in group.facts) if group else 0
    found = list(edition.findings(request.workload, planned, memory_bytes))
    if with_filesystems:
        is_here = bool(group and any(is_this_machine(host.name) for host in group.hosts))
        found += edition.filesystem_findings(
            request.tested.uri, request.results, is_made_here=is_here
        )
    return verdict.amended(found)


def _check_rules(request: ToolRequest, planned: Plan | CheckpointPlan, group: RankGroup) -> None:
    """For the hosts that the ranks got: refuses what --strict forbids, and notes the objections."""
    planned = replace(planned, hosts=tuple(group.hosts))
    _require_category(request, _expected_verdict(request, planned, group, is_gate=True))
    if request.edition:
        for objection in _expected_verdict(request, planned, group).objections:
            group.observer.note(f"MLPerf rules: {objection}")


def _require_category(request: ToolRequest, verdict: RulesVerdict) -> None:
    if not request.allows(verdict):
        raise UsageError(
            "\n".join([f"this run cannot be {request.required}:", *verdict.objections]),
            f"Change that, or leave --strict out. This is {verdict.disclaimer}.",
        )


def _claim_folder(request: ToolRequest, current: Session) -> DlioFolder:
    layout = request.layout
    flow = request.workload.workflow
    read = data_read(request.workload, request.data.uri) if flow.train or flow.generate_data else []
    folder = DlioFolder(layout, request.workload, current.environment, read)
    if layout.exact and folder.path != (wanted := output_path(request.results)):
        current.observer.note(
            f"warning: {wanted} belongs to another run, and two runs never share a folder. "
            f"This run's files go to {folder.path}."
        )
    return folder


def _generate(request: ToolRequest, current: Session) -> Generated:
    workload, location = request.workload, request.data.uri
    return generate_in(current, request.ranks, workload, location, overwrite=request.overwrite)
