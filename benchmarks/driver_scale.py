"""The driver's time and memory for a run of 10,000 ranks of 100,000 steps, and for its report.

The real training job runs on a group without Ray. Each rank's own arguments, its shard among them,
are computed and pickled. One rank does the work, on null://, and every rank is given a copy of its
answer and of its step records, with noise in the times, so that they do not compress unduly.
Each part runs in a process of its own, whose peak memory the kernel reports.
"""

import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
import time
from typing import Annotated
from unittest import mock

import numpy as np

import raydlio
from benchmarks.common.figure import Figure
from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import AtLeast
from raydlio.collective.topology import tree_links
from raydlio.config.locations import Location
from raydlio.kinds.training.driver import Training
from raydlio.launch.cluster.placement import Placement
from raydlio.launch.options import Launch
from raydlio.launch.ranks.group import RankGroup
from raydlio.metrics.records import COLUMNS
from raydlio.rank.context import RankContext
from raydlio.rank.process import host_facts
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.run import Run
from raydlio.runner.session import Session
from raydlio.runner.settings import RunSettings

TIMES = [index for index, name in enumerate(COLUMNS) if name.endswith("_s")]


class EchoGroup(RankGroup):
    def __init__(self, session, hosts):
        placement = Placement(hosts, (), None, ())
        super().__init__(session.launch, placement, session.environment, session.observer)
        tree_links([host.ranks for host in hosts])
        self._context = RankContext(ranks=self.ranks)
        facts = host_facts(self._context)
        self.facts = [dataclasses.replace(facts, name=h.name, ranks=h.ranks) for h in hosts]

    def all(self, task, *arguments, ranks=None, per_rank_args=lambda rank: (), **shown):
        ranks = list(range(self.ranks) if ranks is None else ranks)
        if not ranks:
            return []
        for rank in ranks:
            pickle.dumps(per_rank_args(rank))
        answer = pickle.dumps(task(self._context, *arguments, *per_rank_args(ranks[0])))
        return [as_from(rank, pickle.loads(answer)) for rank in ranks]

    def collect(self, timeout_s=None):
        rows = np.frombuffer(self._context.steps.take()).reshape(-1, len(COLUMNS))
        noise = np.random.default_rng(0)
        for kept in self.step_rows if len(rows) else ():
            own = rows.copy()
            own[:, TIMES] *= noise.uniform(0.99, 1.01, (len(rows), len(TIMES)))
            kept += own.tobytes()


def as_from(rank, answer):
    return dataclasses.replace(answer, rank=rank) if hasattr(answer, "rank") else answer


class EchoSession(Session):
    @contextlib.contextmanager
    def start_ranks(self, ranks, **settings):
        yield EchoGroup(self, planned_hosts(self.launch, ranks))


def simulate(ranks, steps, epochs, results):
    workload = raydlio.Workload.preset("cosmoflow", "h100").override(
        {
            "dataset.num_files_train": ranks * (steps // epochs),
            "train.epochs": epochs,
            "train.computation_time": 1e-5,
        }
    )
    launch = Launch(accelerators_per_host=8)
    with mock.patch("raydlio.launch.ranks.live_metrics._endpoint", return_value=None):  # No Ray.
        job = Training(workload, planned_hosts(launch, ranks), Location("null://"))
        session = EchoSession(launch, workload, raydlio.Observer())
        result = Run(RunSettings(), lambda: job).run_below(session, results, job.name)
    if result.train.steps_by_rank != (steps // epochs * epochs,) * ranks:
        sys.exit("The merged steps are not those that were planned.")


def measured(what, *words):
    """The seconds and the peak GiB of a Python process with these arguments."""
    began = time.monotonic()
    child = subprocess.Popen([sys.executable, *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{what} failed")
    return time.monotonic() - began, usage.ru_maxrss / 2**20


def measure(*, ranks: int = 10_000, steps: Annotated[int, AtLeast(40)] = 100_000, epochs: int = 2):
    with memory_guard(), tempfile.TemporaryDirectory() as folder:
        peaks = []
        for count in (steps // 10, steps):
            result, what = f"{folder}/{count}", f"The driver, {ranks:,} ranks of {count:,} steps"
            call = f"from {__name__} import simulate; simulate{ranks, count, epochs, result}"
            took_s, peak_gib = measured(what, "-c", call)
            peaks.append(peak_gib)
            yield Figure(f"{what}, time", took_s, "s")
            yield Figure(f"{what}, peak", peak_gib, "GiB", at_most=2 if count == steps else None)
        what = "The driver's peak at a tenth of the steps, as a share of the whole"
        yield Figure(what, peaks[0] / peaks[1], at_least=0.9, at_most=1.1)
        for verb, results in (("report", [result]), ("compare", [result, result])):
            took_s, peak_gib = measured(verb, "-m", "raydlio", verb, *results)
            yield Figure(f"`{verb}` of the longer run, time", took_s, "s", at_most=30)
            yield Figure(f"`{verb}` of the longer run, peak", peak_gib, "GiB", at_most=1)
