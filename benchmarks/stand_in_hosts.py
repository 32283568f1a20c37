"""A real driver's whole training run on thousands of hosts, for which a few actors stand in.

The job, the rank group, the watchdog, the journal, the live metrics and Ray's calls are the real
ones, at full size, on a dataset of real files. Each stand-in runs the tasks of one rank, and gives
copies of that rank's reports to all who ask it. So the actors' start and the driver's connections
are left out.
"""

import asyncio
import contextlib
import dataclasses
import json
import pickle
import resource
import sys
import time
from pathlib import Path
from unittest import mock

import ray

import raydlio
from benchmarks.common.light_cluster import light_cluster
from benchmarks.driver_scale import as_from
from raydlio.config.locations import data_location
from raydlio.kinds.training.driver import Training
from raydlio.launch.cluster.placement import Placement
from raydlio.launch.options import Launch
from raydlio.launch.ranks import actor, startup
from raydlio.launch.ranks.executor import Executor
from raydlio.launch.ranks.group import RankGroup
from raydlio.launch.ranks.messages import Request
from raydlio.metrics.records import EpochCounters
from raydlio.rank.context import RankContext
from raydlio.runner.hosts import planned_hosts
from raydlio.runner.run import Run
from raydlio.runner.session import session
from raydlio.runner.settings import RunSettings
from raydlio.units import KIB

STAND_INS = 4
_FRESH_S = 0.5
STEPS, FILES = 125, 1000  # At 16,000 ranks, these steps fill the driver's records.


class StandIn:
    """A thread for each waiting call would swamp a small machine, so it is an async actor."""

    def __init__(self, **identity):
        self._executor = Executor(RankContext(**identity))
        self._parcels, self._ended, self._stage = [], None, 0
        self._report, self._stale_at = None, 0.0

    async def exchange(self, message):
        requests, wait_s = pickle.loads(message)
        first = max(requests, key=lambda request: request.wants_reply)
        if first.task and first.stage > self._stage:
            self._stage = first.stage
            self._ended = asyncio.ensure_future(asyncio.to_thread(self._run, first))
        if first.wants_reply:
            await asyncio.wait([self._ended], timeout=wait_s)
        stage, beat, reply = self._latest()
        reports = {}
        for rank, _, received, wants_reply, *_ in requests:
            own = wants_reply and reply and reply._replace(value=self._as_from(rank, reply.value))
            report = stage, beat, self._parcels[received:], pickle.dumps(own) if own else None
            reports[rank] = pickle.dumps(report)
        return pickle.dumps(reports)

    def _as_from(self, rank, value):
        """Only a host's first rank samples the host."""
        if isinstance(value, EpochCounters) and rank % self._executor.context.local_ranks:
            value = dataclasses.replace(value, host_samples=())
        return as_from(rank, value)

    def _run(self, order):
        if pickle.loads(order.task)[0] is actor.join:  # It has no peers to join.
            order = order._replace(task=pickle.dumps((bool, ())), own_arguments=b"")
        self._executor.answer(order._replace(received=0), None)
        self._stale_at = 0.0

    def _latest(self):
        """It keeps the reply and all records, for the hosts that ask later."""
        if time.monotonic() > self._stale_at:
            self._stale_at = time.monotonic() + _FRESH_S
            asked = Request(0, self._stage, len(self._parcels), wants_reply=True)
            stage, beat, parcels, reply = pickle.loads(self._executor.answer(asked, 0)[0])
            self._parcels += parcels
            self._report = stage, beat, reply and pickle.loads(reply)
        return self._report


class MeteredGroup(RankGroup):
    def __init__(self, launch, hosts, environment, observer):
        super().__init__(launch, Placement(hosts, (), None, ()), environment, observer)
        remote = ray.remote(num_cpus=0, max_concurrency=len(hosts), enable_task_events=False)
        stand_in, each = remote(StandIn), {"ranks": self.ranks, "local_ranks": hosts[0].ranks}
        actors = [
            stand_in.remote(rank=rank, host=self.host_of(rank), **each)
            for rank in self.leaders[:STAND_INS]
        ]
        self.actors[:] = [actors[index % STAND_INS] for index in self.host_index]
        self.costs, self._began_s, self._beats = {"stages": 0}, time.process_time(), []
        hear = self.watchdog.hear

        def hear_and_count(rank, beat, now):
            if rank == self.ranks - 1 and 0 < beat.step < STEPS and beat.phase == "train":
                self._beats.append(time.process_time())
            hear(rank, beat, now)

        self.watchdog.hear = hear_and_count

    def all(self, *arguments, **settings):
        if settings.get("in_step"):
            self.costs.setdefault("stages_s", time.process_time() - self._began_s)
        self.costs["stages"] += "stages_s" not in self.costs
        return super().all(*arguments, **settings)

    def beat_s(self):
        """The driver's mean CPU time from one heartbeat of a rank to its next."""
        if len(self._beats) < 2:
            sys.exit("Too few heartbeats came during the epoch. Run this on an idle machine.")
        return (self._beats[-1] - self._beats[0]) / (len(self._beats) - 1)


def simulate(ranks, per_host, folder):
    """Writes the costs to costs.json in the folder."""
    workload = raydlio.Workload.preset("resnet50", "h100").override(
        {
            "dataset.num_files_train": FILES,
            "dataset.num_samples_per_file": -(-ranks * STEPS // FILES),
            "dataset.record_length_bytes": 64,
            "reader.batch_size": 1,
            "reader.read_threads": 2,
            "train.epochs": 1,
            "train.total_training_steps": STEPS,
        }
    )
    hosts, groups = planned_hosts(Launch(accelerators_per_host=per_host), ranks), []

    @contextlib.contextmanager
    def start_ranks(launch, ranks, environment, observer, with_barrier, meanwhile):
        meanwhile()
        groups.append(group := MeteredGroup(launch, hosts, environment, observer))
        startup.set_up(group, with_barrier)
        named = zip(group.facts, hosts, strict=True)
        group.facts = [dataclasses.replace(facts, name=host.name) for facts, host in named]
        yield group

    with light_cluster(1) as options:
        raydlio.datagen(workload, data_dir=f"{folder}/data", progress=False, **options)
        job = Training(workload, hosts, data_location(workload, f"{folder}/data"), probes=False)
        with (
            mock.patch.object(startup, "start_ranks", start_ranks),
            session(Launch(progress=False, **options), workload) as current,
        ):
            result = Run(RunSettings(), lambda: job).run_below(current, folder, job.name)
    if result.train.steps_by_rank != (STEPS,) * ranks:
        sys.exit("The steps that reached the driver are not those that were planned.")
    peak_bytes = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * KIB
    costs = groups[0].costs | {"beat_s": groups[0].beat_s(), "peak_bytes": peak_bytes}
    Path(folder, "costs.json").write_text(json.dumps(costs))
