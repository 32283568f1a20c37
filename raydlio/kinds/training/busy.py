"""How busy the accelerators were over the whole run. Unlike AU, it counts every second alike."""

from __future__ import annotations

from dataclasses import dataclass, replace
from typing import TYPE_CHECKING

from raydlio.analysis.incidents import Incidents
from raydlio.kinds.training.figures import Figures

if TYPE_CHECKING:
    import pyarrow as pa


@dataclass(frozen=True, kw_only=True)
class TimeSpent:
    """The seconds of the mean accelerator. raydlio's own work between two epochs is left out."""

    elapsed_s: float
    compute_s: float
    """No more than was planned: sleeping too long earns nothing."""
    overslept_s: float = 0.0
    paused_s: float = 0.0
    """For checkpoints."""
    first_batches_s: float = 0.0
    """The waits for each epoch's first batch, as far as the loader then kept that lead."""

    @property
    def lost_s(self) -> float:
        return self.elapsed_s - self.compute_s

    @property
    def busy_percent(self) -> float:
        return min(100.0, 100 * self.compute_s / self.elapsed_s) if self.elapsed_s > 0 else 0.0

    def less_first_batches(self) -> TimeSpent:
        """As a long epoch would be. Reading ahead gains nothing by it, so it suits a trial."""
        return replace(self, elapsed_s=self.elapsed_s - self.first_batches_s, first_batches_s=0.0)


def time_spent(
    steps: pa.Table,
    phases: tuple[Figures | None, ...],
    planned_s: float,
    between_epochs_s: float = 0.0,
    first_batches_s: float = 0.0,
) -> TimeSpent:
    """`planned_s` is the compute time of all ranks. `between_epochs_s` went on checkpoints."""
    known = [phase for phase in phases if phase]
    ranks = len(known[0].steps_by_rank)
    slept_s, paused_s = (
        float(steps[name].to_numpy().sum()) for name in ("compute_s", "checkpoint_s")
    )
    return TimeSpent(
        elapsed_s=sum(e.duration_s for phase in known for e in phase.epochs) + between_epochs_s,
        compute_s=min(slept_s, planned_s) / ranks,
        overslept_s=max(0.0, slept_s - planned_s) / ranks,
        paused_s=paused_s / ranks + between_epochs_s,
        first_batches_s=first_batches_s,
    )


def judged(train: Figures, spent: TimeSpent, incidents: Incidents, goes_on: bool) -> Figures:
    """A run that `goes_on` past errors and stalls never passes if it met any."""
    if train.au_percent is None:
        return train
    is_spoiled = bool(incidents.failed_requests or (goes_on and incidents.outages))
    holds = bool(train.meets_au_bar) and spent.busy_percent >= train.au_bar_percent
    return replace(train, busy_percent=spent.busy_percent, meets_bar=holds and not is_spoiled)
