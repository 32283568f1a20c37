"""What every job that starts ranks shares: its options, progress, signals and cluster."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from raydlio.config.environment import collect_environment
from raydlio.config.locations import NULL, PathLike, normalize_location
from raydlio.config.origin import comes_back, output_path
from raydlio.config.workload import Workload
from raydlio.errors import Interrupted, UsageError
from raydlio.launch.cluster.discovery import cluster
from raydlio.launch.cluster.keeping import placing
from raydlio.launch.jobs.needed import require_cluster_here
from raydlio.launch.jobs.plain import attended
from raydlio.launch.options import Launch
from raydlio.launch.signals import interruptible
from raydlio.metrics.progress import Observer
from raydlio.output.progress import showing

if TYPE_CHECKING:
    from raydlio.launch.ranks.group import RankGroup


class Gate:
    """The timing of a run begins and ends here. A study holds runs at it to run them together."""

    def enter(self) -> None:
        """The run is prepared. Its timing waits until this returns."""

    def leave(self) -> None:
        """The measurement is complete. The untimed checks wait until this returns."""


class Session:
    def __init__(self, launch: Launch, workload: Workload | None, observer: Observer) -> None:
        self.launch, self.observer = launch, observer
        self.environment = collect_environment(
            exports=launch.env, env_file=launch.env_file, workload=workload
        )
        self._cluster = contextlib.ExitStack()
        self._connected = False
        self._noted: set[tuple[str, str]] = set()
        self.gate = Gate()

    def child(self, launch: Launch, workload: Workload | None, observer: Observer) -> Session:
        """For one of a study's runs, on this session's cluster."""
        self.connect()
        child = Session(launch, workload, observer)
        child._connected, child._noted = True, self._noted
        child.note_workload(workload)
        return child

    def note_workload(self, workload: Workload | None) -> None:
        """Says each of its notes once, however many runs have it."""
        for note in workload.notes if workload else ():
            if ("workload", note) not in self._noted:
                self._noted.add(("workload", note))
                self.observer.note(f"note: {note}")

    def connect(self) -> None:
        """Find or start the cluster, which then lasts as long as the session."""
        if not self._connected:
            with _debugger_kept():
                self._cluster.enter_context(cluster(self.launch, self.observer))
            self._connected = True

    @contextlib.contextmanager
    def start_ranks(
        self,
        ranks: int,
        *,
        checked: bool = True,
        with_barrier: bool = True,
        timed: bool = False,
        meanwhile: Callable[[], object] = lambda: None,
    ) -> Iterator[RankGroup]:
        """Ranks that are not `checked` are for a look or a chore, and wait for no other driver."""
        self.connect()
        from raydlio.launch.ranks.startup import start_ranks
        from raydlio.runner.preflight import note_busy_hosts, preflight

        starting = start_ranks(
            self.launch, ranks, self.environment, self.observer, with_barrier, meanwhile
        )
        with contextlib.ExitStack() as stack:
            with placing(is_work=checked):
                group = stack.enter_context(starting)
            if checked:
                preflight(group, self._noted)
            if timed:
                note_busy_hosts(group, self._noted)
            yield group


@contextlib.contextmanager
def session(
    launch: Launch,
    workload: Workload | None = None,
    *,
    results: PathLike | None = None,
    uses_cluster: bool = True,
) -> Iterator[Session]:
    """With a dashboard's address it raises `JobNeeded`, and the verb starts again in a Ray job.
    So the user's files are to be read before this, and the folder for `results` named here."""
    if uses_cluster:
        launch.named_hosts  # noqa: B018
        expect_results_in(results or NULL)
        require_cluster_here(launch, workload)
    try:
        with interruptible(), showing(launch.progress) as observer:
            current = Session(launch, workload, observer)
            current.note_workload(workload)
            with current._cluster, attended(current.environment, observer):
                yield current
    except KeyboardInterrupt as interrupt:
        raise interrupt if isinstance(interrupt, Interrupted) else Interrupted() from None


def expect_results_in(results: PathLike) -> None:
    """So that a Ray job brings them back."""
    place = normalize_location(results)
    if "://" not in place and not comes_back(output_path(place)):
        hint = "Give the results' folder as a plain path, with no variable in it."
        raise UsageError(f"in the job, the results would go to {place} on the head", hint)


@contextlib.contextmanager
def _debugger_kept() -> Iterator[None]:
    """`ray.init` points `breakpoint()` at Ray's own debugger, for good."""
    before = os.environ.get("PYTHONBREAKPOINT")
    try:
        yield
    finally:
        if os.environ.get("PYTHONBREAKPOINT", "").startswith("ray.util.rpdb"):
            if before is None:
                os.environ.pop("PYTHONBREAKPOINT", None)
            else:
                os.environ["PYTHONBREAKPOINT"] = before
