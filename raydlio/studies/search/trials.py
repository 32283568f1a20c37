"""Short runs, one after another on one cluster, as `find-max` and `--sweep` make them."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from typing import Any, TypeVar

from raydlio.config.environment import collect_environment
from raydlio.config.locations import PathLike
from raydlio.config.workload import Workload
from raydlio.errors import RunError
from raydlio.kinds.training.plan import au_bar_percent, describe_method
from raydlio.kinds.training.result import Result
from raydlio.kinds.training.trial import (
    TrialRun,
)
from raydlio.results.base import Diagnosis, RecordFields, ResultWarning
from raydlio.results.folder import ResultsFolder
from raydlio.runner.ending import Ending
from raydlio.runner.run import results_root, run_in_session
from raydlio.runner.session import Session
from raydlio.storage.objects.requests import OverloadError
from raydlio.studies.search.result import Search, Trial

Found = TypeVar("Found", bound=Search)


class SearchFields(RecordFields):
    """The fields of a `Search` that do not depend on what was searched for."""

    data_dir: str
    au_bar_percent: float
    trials: tuple[Trial, ...]
    method: str
    warnings: tuple[ResultWarning, ...]
    accelerator_type: str | None
    workload: dict[str, Any]


class Trials:
    def __init__(
        self,
        session: Session,
        workload: Workload,
        results_dir: PathLike | None,
        name: str,
        jobs: Iterable[TrialRun],
    ) -> None:
        """`jobs` show where the trials will read."""
        self._session, self._workload = session, workload
        name = session.launch.folder_name(f"{workload.model.name[:50]}-{name}")
        read = {data.location: data for job in jobs for data in job.data_read()}.values()
        root = results_root(results_dir, workload)
        self._folder = ResultsFolder(root, name, session.environment, read=read)
        self._position = 0
        self._methods: set[str] = set()
        self._warnings: dict[str, ResultWarning] = {}
        self.done: list[Trial] = []
        if workload.workflow.evaluation or workload.workflow.checkpoint:
            session.observer.note("note: trials only train, with no evaluation or checkpoints")

    def run(
        self, job: TrialRun, label: str, settings: Mapping[str, Any], confirming: bool = False
    ) -> Result:
        session, number = self._session, len(self.done) + 1
        # A swept key may be one of those that become the ranks' variables.
        session.environment = collect_environment(
            exports=session.launch.env, env_file=session.launch.env_file, workload=job.workload
        )
        session.observer.note(f"trial {number}: {label}")
        job.position = self._position
        folder = ResultsFolder(self._folder.path, f"trial{number:02}", session.environment)
        try:
            result = run_in_session(job, session, folder)
        except RunError as error:
            # Overload is a finding, unless the storage has yet to serve even one accelerator.
            may_serve_less = job.ranks > 1 or self.any_completed
            if not (isinstance(error.__cause__, OverloadError) and may_serve_less):
                raise
            result = error.result
        self._position = job.position
        self._methods.add(describe_method(result.plan))
        self.done.append(trial := _trial(result, settings, confirming))
        for warning in result.warnings:
            self._warnings.setdefault(
                warning.code, replace(warning, message=f"In trial {number}: {warning.message}")
            )
        verdict = "passed" if trial.passed else f"failed ({trial.diagnosis.bottleneck})"
        au = "" if trial.au_percent is None else f"AU {trial.au_percent:.2f}%, "
        session.observer.note(f"trial {number}: {au}{verdict}")
        return result

    @property
    def any_completed(self) -> bool:
        return any(trial.au_percent is not None for trial in self.done)

    def conduct(
        self, work: Callable[[], None], conclude: Callable[[SearchFields], Found], data_dir: str
    ) -> Found:
        """Do the work, and save what `conclude` makes of the fields of `Search`, however it ends.

        A usage error in the first trial leaves nothing behind.
        """

        def build(fields: RecordFields) -> Found:
            return conclude(
                SearchFields(
                    **fields,
                    data_dir=data_dir,
                    au_bar_percent=au_bar_percent(self._workload),
                    trials=tuple(self.done),
                    method=" and ".join(sorted(self._methods)),
                    warnings=tuple(self._warnings.values()),
                    accelerator_type=self._workload.accelerator,
                    workload=self._workload.to_dict(),
                )
            )

        ending = Ending(self._folder, self._session.launch)
        ending.watch(work, lambda: not self.done, lambda: f"trial {len(self.done) + 1}: ")
        return ending.deliver(ending.save(build))


def _trial(result: Result, settings: Mapping[str, Any], confirming: bool) -> Trial:
    diagnosis, evidence = result.diagnosis, None if result.error else result.evidence
    if result.error:
        summary = "Under this load the storage failed a request until its retries ran out."
        diagnosis = Diagnosis("storage_errors", (result.error.message,), summary, result.error.hint)
    return Trial(
        accelerators=result.plan.ranks,
        settings=dict(settings),
        au_percent=result.train.au_percent,
        sustained_percent=evidence.sustained_percent if evidence else None,
        passed=diagnosis.bottleneck == "none",
        confirming=confirming,
        samples_per_s=result.train.samples_per_s,
        bytes_per_s=result.train.bytes_per_s,
        read_bytes_per_s=result.train.read_bytes_per_s,
        diagnosis=diagnosis,
        results_path=result.results_path,
    )
