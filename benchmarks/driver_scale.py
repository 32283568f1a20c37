"""The driver's time and memory for a run of 10,000 ranks of 100,000 steps, and for its report.

The real training job runs on a group without Ray. Each rank's own arguments, its shard among them,
are computed and pickled. One rank does the work, on null://, and every rank is given a copy of its
answer and of its step records, with noise in the times, so that they do not compress unduly.
Each part runs in a process of its own, whose peak memory the kernel reports.
"""

import argparse
import contextlib
import dataclasses
import os
import pickle
import subprocess
import sys
import tempfile
import time
from unittest import mock

import numpy as np

import raydlio
from benchmarks.memory_guard import memory_guard
from raydlio.collective.topology import tree_links
from raydlio.config.locations import Location
from raydlio.kinds.training.driver import Training
from raydlio.launch.cluster.placement import Placement
from raydlio.launch.options import Launch
from raydlio.launch.ranks.group import RankGroup
from raydlio.metrics.records import COLUMNS
from raydlio.rank.context import RankContext
from raydlio.rank.process import host_facts
from raydlio.results.folder import ResultsFolder
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.run import run_in_session
from raydlio.runner.session import Session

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
        result = run_in_session(job, session, ResultsFolder(results, job.name))
    if result.train.steps_by_rank != (steps // epochs * epochs,) * ranks:
        sys.exit("The merged steps are not those that were planned.")


def measured(what, *words):
    began = time.monotonic()
    child = subprocess.Popen([sys.executable, "-m", *map(str, words)], stdout=subprocess.DEVNULL)
    _, status, usage = os.wait4(child.pid, 0)
    if status:
        sys.exit(f"{what} failed")
    took_s, peak_gib = time.monotonic() - began, usage.ru_maxrss / 2**20
    print(f"{what}: {took_s:.1f} s, {peak_gib:.2f} GiB at the peak", flush=True)
    return took_s, peak_gib


def main():
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    for name, default in (("ranks", 10_000), ("steps", 100_000), ("epochs", 2)):
        parser.add_argument(f"--{name}", type=int, default=default)
    parser.add_argument("--simulate-into", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.simulate_into:
        return simulate(args.ranks, args.steps, args.epochs, args.simulate_into)
    with memory_guard(), tempfile.TemporaryDirectory() as folder:
        peaks = []
        for steps in (args.steps // 10, args.steps):
            sizes = f"--ranks={args.ranks}", f"--steps={steps}", f"--epochs={args.epochs}"
            result, what = f"{folder}/{steps}", f"Driver, {args.ranks:,} ranks x {steps:,} steps"
            peaks.append(measured(what, __spec__.name, *sizes, "--simulate-into", result)[1])
        reading = [
            measured("report", "raydlio", "report", result),
            measured("compare", "raydlio", "compare", result, result),
        ]
    targets = {
        "the driver takes under 2 GiB": peaks[1] < 2,
        "within 10% of that at a tenth of the steps": abs(peaks[0] / peaks[1] - 1) <= 0.1,
        "report and compare take under 1 GiB and 30 s": all(s < 30 and g < 1 for s, g in reading),
    }
    for target, is_met in targets.items():
        print(f"{'met' if is_met else 'MISSED'}: {target}")
    return int(not all(targets.values()))


if __name__ == "__main__":
    sys.exit(main())
