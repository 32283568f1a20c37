"""One run of a kind of benchmark. The runner calls it."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterable
from typing import TYPE_CHECKING, Generic, NamedTuple, TypeVar

from raydlio.config.workload import Workload
from raydlio.results.base import Common, RunResult
from raydlio.results.outside import DataRead
from raydlio.runner.workspace import Workspace

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup
    from raydlio.runner.session import Session

ResultT = TypeVar("ResultT", bound=RunResult)


class Claim(NamedTuple):
    """A lease that a job will take."""

    what: str
    location: str
    writes: bool


class Job(ABC, Generic[ResultT]):
    """One attempt at a run. Its constructor refuses whatever can be refused without a cluster."""

    workload: Workload | None = None
    """Set by the kinds that run a DLIO workload, for its notes and its storage options."""
    command = "run"
    """The verb by which another job is told whose lease is in its way."""
    uses_cluster = False
    """Whether its ranks may start Ray tasks or actors, which then are not other work."""
    results_path = ""
    """The folder of the attempt under way. The runner sets it."""

    def __init__(self, name: str, ranks: int) -> None:
        """`name` begins the name of the result's folder."""
        self.name, self.ranks = name, ranks
        self.workspace = Workspace(self.command)
        """Its leases, which the runner gives up after `clean_up`."""

    def locations(self) -> Iterable[str]:
        """Where the ranks read or write."""
        return ()

    def data_read(self) -> Iterable[DataRead]:
        """Results are refused there."""
        return ()

    def claims(self) -> Iterable[Claim]:
        """A mix refuses jobs whose claims clash, before any has run."""
        return ()

    def size_to(self, current: Session) -> None:
        """Before its ranks start, for a job whose number of `ranks` depends on the cluster."""

    def prepare(self, group: RankGroup) -> None:
        """Untimed. A `UsageError` here is a refusal: exit status 2, and no result."""

    @abstractmethod
    def measure(self, group: RankGroup) -> None:
        """The timed work. Any error from here on makes a failed result."""

    def verify(self, group: RankGroup) -> None:
        """Untimed checks without which the figures do not count, such as of the bytes read."""

    def follow_up(self, group: RankGroup) -> None:
        """Untimed checks after a complete measurement. Ctrl-C here leaves the result complete."""

    def clean_up(self, group: RankGroup) -> None:
        """Remove what the job wrote. Called however the run ended, while its ranks still answer."""

    @abstractmethod
    def result(self, group: RankGroup | None, common: Common) -> ResultT:
        """From what has been recorded, also after a failure. `group` is None if no rank started."""
