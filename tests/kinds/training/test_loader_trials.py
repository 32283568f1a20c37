"""Sweeps and searches of a loader, whose batches come in simulated time."""

import itertools
import os
import threading
from pathlib import Path

import pytest

import raydlio
from raydlio.kinds.training import steps
from raydlio.kinds.training.user_loader import batches, rank, sources
from raydlio.kinds.training.user_loader.metering import Usage
from tests.support.jobs import without_ray
from tests.support.ranks import ThreadGroup

STEP_S = 0.1
running = threading.local()


class Clock:
    """That of the rank whose task this thread runs."""

    def __getattr__(self, name):
        return running.context.state.get((Clock, name), 0)

    def __setattr__(self, name, value):
        running.context.state[Clock, name] = value


clock = Clock()


def now():
    clock.s = clock.s + 1e-7
    return clock.s


def wait(seconds):
    clock.s = now() + max(0, seconds)


class Meter:
    def __init__(self, *_):
        self.workers, self._before = 0, 0

    def start(self):
        self._before = clock.bytes

    def sample(self):
        self.workers = clock.workers
        return Usage(0.0, clock.bytes - self._before, 0)

    queued_s = network_bytes = memory_bytes = int


def pool(rank, world_size, epoch, workers=4, batch_s=0.35, ready=0, start_s=0, batches=10**6):
    """As a DataLoader: each worker keeps two batches ahead. Its start makes `ready` of them."""
    clock.workers, clock.bytes = workers, ready
    wait(start_s)
    done, taken = [now()] * max(ready, workers), [now()] * 2 * workers
    for number in range(batches // world_size):
        if number >= ready:
            done.append(max(done[-workers], taken[-2 * workers]) + batch_s)
            wait(done[-1] - now())
            clock.bytes += 1
        taken.append(now())
        yield number


def shared(rank, world_size, epoch):
    """Its source serves 3.3 accelerators."""
    return pool(rank, world_size, epoch, batch_s=4 * STEP_S * world_size / 3.3)


def sharded(rank, world_size, epoch):
    return itertools.repeat(0) if rank < 5 else iter(())


@pytest.fixture(autouse=True)
def simulated(monkeypatch, tmp_path):
    """Each rank has a clock of its own, and the test's process is left as it is."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.setattr(ThreadGroup, "pids", (), raising=False)
    for module in (steps, batches):
        monkeypatch.setattr(module, "perf_counter", now)
        monkeypatch.setattr(module, "sleep", wait)

    def load(context, found, function, arguments, workload, *_):
        def called(*place):
            return function(*place, **arguments)

        recorder = steps.StepRecorder(context, workload)
        context.state[rank._Installed] = rank._Installed(called, workload, recorder, Meter())
        return dict(arguments)

    def on_all(group, task, *arguments, run=ThreadGroup.all, **keywords):
        def as_rank(context, *given):
            running.context = context
            return task(context, *given)

        return run(group, as_rank, *arguments, **keywords)

    monkeypatch.setattr(ThreadGroup, "all", on_all)
    monkeypatch.setattr(rank, "install", lambda *_: None)
    monkeypatch.setattr(rank, "load", load)
    monkeypatch.setattr(sources, "_with_imports", lambda *_: {})
    with without_ray():
        yield


def sweep(values, **arguments):
    given = {"step_time": STEP_S, "num_accelerators": 1, "progress": False}
    return raydlio.sweep(settings=values, loader=pool, loader_args=arguments, **given)


@pytest.mark.parametrize("order", [(8, 2, 16, 4), (16, 8, 4, 2)])
def test_the_answer_is_the_cheapest_that_passes_in_any_order(order):
    done = sweep({"loader.workers": map(str, order)})
    assert [trial.passed for trial in done.trials] == [each >= 4 for each in order]
    assert done.best_flags == "--loader-arg workers=4" and done.best_flags in done.summary
    assert done.loader_arguments == {"workers": 4}
    assert "--loader-arg workers=4," in done.trials[order.index(2)].diagnosis.next_step


def test_more_accelerators_come_before_fewer_workers():
    done = raydlio.sweep(
        settings={"loader.workers": [8, 4, 2], "num_accelerators": [1, 2]},
        loader=pool,
        step_time=STEP_S,
    )
    assert done.best_flags == "--loader-arg workers=4 --num-accelerators 2"


def test_a_prefetch_that_outlasts_the_trial_earns_no_pass():
    (trial,) = sweep({"loader.ready": [400]}, workers=2, start_s=5).trials
    assert trial.au_percent > 99 and not trial.passed
    assert trial.busy_percent == pytest.approx(100 * 2 * STEP_S / 0.35, abs=2)
    assert "prefetch used up" in " ".join(trial.diagnosis.evidence)


@pytest.mark.parametrize("length", [40, 10**6])
def test_a_slow_start_fails_no_trial(length):
    (trial,) = sweep({"loader.start_s": [60]}, batches=length).trials
    assert trial.passed and trial.busy_percent > 99


def test_one_stall_near_the_end_is_not_taken_for_the_loaders_pace():
    def stalling(rank, world_size, epoch):
        yield from range(900)
        wait(5)
        yield from range(12)

    given = {"step_time": STEP_S, "max_accelerators": 1, "trial_seconds": 10}
    assert raydlio.find_max(loader=stalling, **given).trials[0].passed


def test_an_epoch_that_was_read_during_the_start_is_charged_for_it():
    (trial,) = sweep({"loader.start_s": [60]}, batches=40, ready=40).trials
    assert (trial.passed, trial.diagnosis.bottleneck) == (False, "first_batch")


def test_the_most_accelerators_that_a_loader_feeds_are_found():
    found = raydlio.find_max(loader=shared, step_time=STEP_S)
    assert (found.max_accelerators, found.confirmed, found.data_dir) == (3, True, "")
    assert raydlio.load_result(found.results_path) == found
    assert Path(raydlio.report(found).html_path).exists()


def test_a_loader_that_runs_out_of_data_bounds_the_search():
    found = raydlio.find_max(loader=sharded, step_time=STEP_S, trial_seconds=1)
    assert (found.max_accelerators, found.limited_by, found.confirmed) == (5, "dataset", True)
    found = raydlio.find_max(loader=pool, loader_args={"batches": 30}, step_time=STEP_S)
    assert (found.limited_by, found.confirmed) == ("dataset", True)
    with pytest.raises(raydlio.UsageError, match="only 3 of the 6 batches"):
        raydlio.find_max(loader=lambda *_: [0] * 3, step_time=STEP_S)


def test_compare_sees_the_arguments_differ():
    given = {"loader": pool, "step_time": STEP_S, "steps": 20, "num_accelerators": 1}
    runs = (raydlio.run(loader_args={"workers": each}, **given) for each in (2, 4))
    differences = raydlio.compare(*runs).config
    assert [(each.key, each.a, each.b) for each in differences] == [("loader.workers", 2, 4)]
