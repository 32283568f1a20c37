"""The life of any run: start the ranks, prepare, measure, save, and repeat after a lost node."""

from __future__ import annotations

import contextlib
import copy
import functools
import itertools
import platform
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from importlib import import_module
from importlib.metadata import version
from typing import TYPE_CHECKING, Generic, Self

from raydlio.config.locations import PathLike
from raydlio.config.workload import Workload
from raydlio.errors import Interrupted, RaydlioError
from raydlio.launch.cluster.keeping import keeping_hosts
from raydlio.launch.options import Launch
from raydlio.launch.ranks.failures import LostError
from raydlio.launch.signals import HURRIED_S
from raydlio.metrics.hosts import StorageFacts
from raydlio.metrics.progress import Progress
from raydlio.results.base import Common, Failure, RecordFields, RecordT, ResultWarning
from raydlio.results.folder import ResultsFolder
from raydlio.results.outside import DataRead
from raydlio.runner.ending import Ending, timestamp
from raydlio.runner.ephemeral import ephemeral_data, ephemeral_results
from raydlio.runner.job import Job, ResultT
from raydlio.runner.journal import Journal
from raydlio.runner.other_work import OtherWork
from raydlio.runner.recording import recording, with_incidents
from raydlio.runner.session import Session, session
from raydlio.runner.settings import RunSettings
from raydlio.runner.storage import describe_storage

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup

_LAST_RECORDS_S = 0.8  # `ray job stop` leaves three seconds in all.
_KILLED = Failure(message="unfinished: the run is still going, or its driver was killed")


class Work(ABC, Generic[RecordT]):
    """One run, or a study of many. It is made once it has been checked, and runs once."""

    command = ""
    """What repeats it in a shell. A study gives its own to each run that has none."""

    def __init__(self, settings: RunSettings, name: str, workload: Workload | None = None) -> None:
        """`name` begins the name of its folder."""
        self.settings, self.name, self.workload = settings, name, workload

    def repeated_by(self, command: str) -> Self:
        self.command = command
        return self

    def data_read(self) -> Iterable[DataRead]:
        """Results are refused there."""
        return ()

    def run(self) -> RecordT:
        """Find or start a cluster, do the work on it, and save the result in a new folder.

        Work that fails raises `RunError`, and Ctrl-C raises `Interrupted`; each holds the saved
        `result`. A `UsageError` means that no timing began.
        """
        with session(self.settings, self.workload, results=self.results_root) as current:
            name = self.settings.folder_name(self.name)
            return self.run_below(current, self.results_root, name)

    @property
    def results_root(self) -> PathLike:
        return results_root(self.settings, self.workload)

    def new_folder(self, current: Session, root: PathLike, name: str) -> ResultsFolder:
        return ResultsFolder(root, name, current.environment, read=self.data_read())

    @abstractmethod
    def run_below(self, current: Session, root: PathLike, name: str) -> RecordT:
        """In a new folder in `root`, whose name begins with `name`."""


def results_root(settings: RunSettings, workload: Workload | None) -> PathLike:
    return settings.results_dir or (workload and workload.output.folder) or "results"


class Run(Work[ResultT]):
    """A job, which `new_job` makes again for each further attempt."""

    def __init__(self, settings: RunSettings, new_job: Callable[[], Job[ResultT]]) -> None:
        self.job, self._new_job = new_job(), new_job
        super().__init__(settings, self.job.name, self.job.workload)

    def data_read(self) -> Iterable[DataRead]:
        return self.job.data_read()

    def run_below(self, current: Session, root: PathLike, name: str) -> ResultT:
        return self.run_in(current, self.new_folder(current, root, name))

    def run_in(self, current: Session, folder: ResultsFolder) -> ResultT:
        """After a retry, the job and the folder are those of the last attempt."""
        found = [ephemeral_results(folder.path), *map(ephemeral_data, self.job.locations())]
        warnings = list(filter(None, found))
        for warning in warnings:
            current.observer.note(f"warning: {warning.message}")
        retries = current.launch.retries
        keeping = keeping_hosts() if retries else contextlib.nullcontext()
        with folder.opened(current.environment), keeping:
            for retry in range(1, retries + 1):
                try:
                    return _Attempt(self, current, is_first=retry == 1).run(folder, warnings)
                except LostError as error:
                    warnings.append(_retried(retry, error))
                    current.observer.note(f"warning: {warnings[-1].message}")
                    _wait_for_dead_nodes(current, error)
                self.job = self._new_job()
                folder.renew(retry)
            return _Attempt(self, current, is_first=not retries).run(folder, warnings)


def run_job(job: Job[ResultT], launch: Launch, results_dir: PathLike | None = None) -> ResultT:
    """Runs a job that was made by hand, as `Work.run` does. Each retry gets a copy of it."""
    unused = copy.deepcopy(job) if launch.retries else None
    jobs = itertools.chain([job], (copy.deepcopy(unused or job) for _ in itertools.count()))
    settings = RunSettings.among(launch.as_keywords() | {"results_dir": results_dir})
    return Run(settings, jobs.__next__).run()


class _Attempt(Generic[ResultT]):
    def __init__(self, run: Run[ResultT], current: Session, is_first: bool) -> None:
        self._job, self._command, self._session = run.job, run.command, current
        self._may_refuse, self._has_measured = is_first, False
        self._group: RankGroup | None = None
        self._journal: Journal | None = None
        self._other_work = OtherWork()
        self._storage: tuple[StorageFacts, ...] = ()
        self._timed_from: str | None = None

    def run(self, folder: ResultsFolder, warnings: Sequence[ResultWarning]) -> ResultT:
        ending, current = Ending(folder, self._session.launch, self._command), self._session
        self._job.results_path = folder.path
        # The result is saved before the ranks and the cluster are taken down.
        with contextlib.ExitStack() as stack:
            ending.capture(lambda: self._work(stack, ending), lambda: self._may_refuse)
            if self._group and ending.failure:
                with contextlib.suppress(RaydlioError):
                    self._group.collect(_LAST_RECORDS_S)
            if self._group and isinstance(ending.error, LostError):
                current.launch = _on_as_many_hosts(current.launch, len(self._group.hosts))
            result = ending.save(lambda fields: self._result(fields, warnings))
            if self._journal:
                self._journal.remove()
            if ending.status == "interrupted":  # A stopped Ray job may die before its summary.
                current.observer.note(f"interrupted; the records are in {result.results_path}")
        return ending.deliver(result)

    def _work(self, stack: contextlib.ExitStack, ending: Ending) -> None:
        job = self._job
        try:
            job.size_to(self._session)
            ranks = self._session.start_ranks(
                job.ranks, timed=True, meanwhile=_load_what_saving_needs
            )
            group = self._group = stack.enter_context(ranks)
            stack.callback(self._clean_up, group, ending)  # After the result is saved.
            stack.enter_context(self._other_work.on(group.nodes, job.uses_cluster))
            job.prepare(group)
            self._storage = describe_storage(group, job.locations())
            self._may_refuse = False
            self._session.gate.enter()
            self._measure(group, ending)
            self._has_measured = True
            self._session.gate.leave()
            job.verify(group)
        except KeyboardInterrupt:
            raise Interrupted(_last_seen(self._group)) from None
        try:
            job.follow_up(group)
        except KeyboardInterrupt:
            ending.error = Interrupted("interrupted in the checks that follow a complete run")

    def _clean_up(self, group: RankGroup, ending: Ending) -> None:
        job = self._job
        if ending.status == "interrupted":
            group.watchdog.timeout_s = min(group.watchdog.timeout_s, HURRIED_S)
        try:
            with group.uncancelled():
                try:
                    job.clean_up(group)
                finally:
                    job.workspace.release(group, finished=self._has_measured)
        except (RaydlioError, KeyboardInterrupt) as error:
            cause = ending.clean_up_ended_by(error, "run")
            places = ", ".join(job.locations())
            group.observer.note(
                f"warning: this run's files may be left in {places}, where `raydlio clean` removes "
                f"them: {cause}"
            )

    def _measure(self, group: RankGroup, ending: Ending) -> None:
        def so_far() -> ResultT:
            return self._result(ending.fields() | {"status": "interrupted", "error": _KILLED}, ())

        observer = group.observer
        group.observer = self._journal = Journal(observer, ending.folder, group.step_rows, so_far)
        try:
            with self._other_work.watched(observer), recording(group):
                self._timed_from = timestamp()
                self._job.measure(group)
        finally:
            group.observer = observer
            self._journal.close()

    def _result(self, fields: RecordFields, warnings: Sequence[ResultWarning]) -> ResultT:
        common = Common(
            **fields,
            hosts=tuple(self._group.facts) if self._group else (),
            versions=dict(_versions()),
            environment=self._session.environment.masked(),
        )
        result = self._job.result(self._group, common)
        if self._group:
            result = with_incidents(result, self._group.operations)
        warnings = (*result.warnings, *self._other_work.warnings(), *warnings)
        return replace(
            result, timed_from=self._timed_from, warnings=warnings, storage=self._storage
        )


def _on_as_many_hosts(launch: Launch, hosts: int) -> Launch:
    """The same ranks on fewer hosts would be another experiment."""
    are_open = all(host.is_label for host in launch.named_hosts)
    return replace(launch, num_client_hosts=hosts) if are_open else launch


def _retried(attempt: int, error: LostError) -> ResultWarning:
    return ResultWarning(
        "retried",
        f"Attempt {attempt} failed, so the whole run was repeated: "
        f"{error.message.splitlines()[0]}. Its result is in {error.result.results_path}.",
    )


def _wait_for_dead_nodes(current: Session, error: LostError) -> None:
    """Otherwise the next attempt could be placed on a node that Ray has yet to declare dead."""
    from raydlio.launch.cluster.placement import wait_for_dead_nodes

    current.observer.progress(Progress("waiting for Ray to find out which nodes are left"))
    try:
        wait_for_dead_nodes(error.node_ids, current.launch, current.observer)
    except KeyboardInterrupt:
        interrupted = Interrupted("interrupted before the run was repeated")
        interrupted.result = error.result
        raise interrupted from None


def _load_what_saving_needs() -> None:
    """Importing these could take all the time that a stopped job has."""
    for module in ("pyarrow.acero", "pyarrow.compute", "pyarrow.parquet"):
        import_module(module)
    _versions()


def _last_seen(group: RankGroup | None) -> str:
    if not group:
        return "interrupted before the ranks had started"
    rank, status = min(enumerate(group.watchdog.statuses), key=lambda each: each[1].beat.step)
    return f"interrupted: rank {rank} on {status.host} was last seen in {status.beat.position()}"


@functools.cache
def _versions() -> dict[str, str]:
    packages = ("raydlio", "ray", "s3dlio", "numpy", "pyarrow")
    return {"python": platform.python_version()} | {name: version(name) for name in packages}
