"""Why a training run went as it did: its evidence, the checks that follow it, and its doubts."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING, Any, TypeVar

from raydlio.config.workload import Workload
from raydlio.errors import RaydlioError
from raydlio.jobs.calibrating import calibrate
from raydlio.jobs.probing import probe
from raydlio.metrics import doubts
from raydlio.metrics.diagnosis import INCOMPLETE, Case, diagnose, wants_probe
from raydlio.metrics.evidence import Calibration, Probe
from raydlio.metrics.figures import Figures
from raydlio.metrics.ledger import Ledger
from raydlio.metrics.losses import idleness
from raydlio.plan.shards import Files
from raydlio.plan.training import Plan, metric_window

if TYPE_CHECKING:
    import pyarrow as pa

    from raydlio.launch.crew import Crew

Finding = TypeVar("Finding")


class Inquiry:
    def __init__(self, workload: Workload, plan: Plan, must_sustain: bool) -> None:
        self._workload, self._plan, self._must_sustain = workload, plan, must_sustain
        self.ledger = Ledger(plan.hosts)
        self._probe: Probe | None = None
        self._calibration: Calibration | None = None
        self._mishaps: list[doubts.Doubt] = []
        self._crew_is_sound = True
        self.interrupted = False
        """Whether Ctrl-C ended a check. The run itself was complete by then."""

    def calibrate(self, crew: Crew) -> None:
        self._calibration = self._check(
            "calibration", lambda: calibrate(crew, self._workload, self._plan)
        )

    def probe(
        self, crew: Crew, steps: pa.Table, train: Figures, files: Files, objects: bool
    ) -> None:
        if wants_probe(case := self._case(steps, train)):
            self._probe = self._check("probe", lambda: probe(crew, case, files, objects))

    def findings(self, steps: pa.Table, train: Figures) -> dict[str, Any]:
        """The fields of a `Result`."""
        if not self.ledger.epochs:
            return {}
        case = self._case(steps, train)
        return {
            "diagnosis": INCOMPLETE if train.au_percent is None else diagnose(case),
            "evidence": case.evidence,
            "calibration": self._calibration,
            **self.ledger.tables(steps, case.hosts),
        }

    def doubts(self, steps: pa.Table, train: Figures) -> Iterator[doubts.Doubt | None]:
        yield doubts.oversleep(self.ledger.tallies, float(steps["compute_s"].to_numpy().sum()))
        if not self._must_sustain:  # A trial is short on purpose, and is judged accordingly.
            measured = len(metric_window(self._workload, self._plan.steps_per_epoch))
            yield doubts.short_run(train, measured, self.ledger.sustained_percent(steps))
        yield from self._mishaps

    def _case(self, steps: pa.Table, train: Figures) -> Case:
        epochs = train.epochs[: len(self.ledger.epochs)]
        window = metric_window(self._workload, self._plan.steps_per_epoch)
        idle = idleness(steps, self._plan.ranks, epochs, window)
        hosts = self.ledger.hosts(idle)
        return Case(
            workload=self._workload,
            plan=self._plan,
            train=train,
            evidence=self.ledger.evidence(steps, idle, hosts, self._probe),
            hosts=hosts,
            calibration=self._calibration,
            must_sustain=self._must_sustain,
        )

    def _check(self, name: str, check: Callable[[], Finding]) -> Finding | None:
        """Whatever goes wrong here must not cost the finished run its figures."""
        if not self._crew_is_sound:
            return None
        try:
            return check()
        except KeyboardInterrupt:
            self.interrupted = True
        except RaydlioError as error:
            cause = error.message.splitlines()[0]
            message = f"The run completed, but the {name} after it failed: {cause}"
            self._mishaps.append(doubts.Doubt(f"{name}_failed", message))
        self._crew_is_sound = False
        return None
