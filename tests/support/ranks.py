"""A rank group of threads, which runs jobs and tasks without Ray."""

import contextlib
import threading
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

from raydlio import Observer
from raydlio.config.environment import Environment
from raydlio.config.host_plan import HostPlan
from raydlio.config.locations import data_location
from raydlio.kinds.training.driver import Training
from raydlio.launch.options import Launch
from raydlio.launch.ranks.watchdog import Watchdog
from raydlio.metrics.operations import OperationRecord
from raydlio.rank.context import RankContext
from raydlio.rank.process import host_facts
from raydlio.runner.recording import recording, with_incidents
from raydlio.runner.session import Session


class Notes(Observer):
    def __init__(self):
        self.notes = []

    def note(self, text):
        self.notes.append(text)


class ThreadGroup:
    """With `own_disks`, each host finds a folder of its own under the location."""

    def __init__(self, *ranks_by_host, own_disks=False):
        self.hosts = [HostPlan(f"h{i + 1}", ranks) for i, ranks in enumerate(ranks_by_host)]
        self.host_index = [i for i, ranks in enumerate(ranks_by_host) for _ in range(ranks)]
        self.ranks = len(self.host_index)
        self.leaders = [self.host_index.index(i) for i in range(len(self.hosts))]
        self.observer = Notes()
        self._barrier = threading.Barrier(self.ranks, timeout=120)
        self.contexts = [
            (OwnDisk if own_disks else RankContext)(
                rank=rank,
                ranks=self.ranks,
                local_rank=rank - self.leaders[index],
                local_ranks=ranks_by_host[index],
                host=self.hosts[index].name,
                barrier=self._barrier.wait,
            )
            for rank, index in enumerate(self.host_index)
        ]
        self.launch, self.environment = Launch(), Environment()
        self.watchdog = Watchdog([self.host_of(rank) for rank in range(self.ranks)], 60)
        self.facts = [host_facts(self.contexts[rank]) for rank in self.leaders]
        self.operations = OperationRecord([self.host_of(rank) for rank in range(self.ranks)])
        self.step_rows = [bytearray() for _ in range(self.ranks)]

    uncancelled = contextlib.nullcontext
    nodes = ()

    def collect(self, timeout_s=None):
        for rows, context in zip(self.step_rows, self.contexts, strict=True):
            rows += context.steps.take()
            if context.recorder:
                self.operations.enter(context.rank, context.recorder.take())

    def all(
        self, task, *arguments, ranks=None, per_rank_args=lambda rank: (), stage=None, in_step=False
    ):
        def call(rank):
            try:
                return task(self.contexts[rank], *arguments, *per_rank_args(rank))
            except BaseException:
                self._barrier.abort()
                raise

        with ThreadPoolExecutor(self.ranks) as pool:
            calls = [pool.submit(call, r) for r in (range(self.ranks) if ranks is None else ranks)]
        for error in (each.exception() for each in calls):
            if error and not isinstance(error, threading.BrokenBarrierError):
                raise error
        return [each.result() for each in calls]

    def host_of(self, rank):
        return self.hosts[self.host_index[rank]].name

    def first(self, task, *arguments, stage=""):
        return self.all(task, *arguments, ranks=[0])[0]


class OwnDisk(RankContext):
    def open_storage(self, location, options=None):
        return super().open_storage(f"{location}/{self.host}", options)


class ThreadSession(Session):
    """Its ranks are threads on one host."""

    def __init__(self, **options):
        super().__init__(Launch(**options), None, Notes())

    def start_ranks(self, ranks, **_):
        return contextlib.nullcontext(ThreadGroup(ranks))


def run_on(group, job):
    """The job's result, which is not saved."""
    with job.workspace.releasing(group):
        try:
            job.prepare(group)
            with (
                patch("raydlio.launch.ranks.live_metrics.published", _unpublished),
                recording(group),
            ):
                job.measure(group)
            job.verify(group)
            job.follow_up(group)
        finally:
            job.clean_up(group)
    times = dict.fromkeys(("results_path", "started_at", "ended_at"), "")
    common = {
        "status": "completed",
        "error": None,
        "hosts": tuple(group.facts),
        "versions": {},
        "environment": {},
    }
    return with_incidents(job.result(group, common | times), group.operations)


def _unpublished(*_):
    return contextlib.nullcontext()


def train_on_threads(workload, folder, ranks=1):
    group = ThreadGroup(ranks)
    return run_on(group, Training(workload, group.hosts, data_location(workload, folder)))
