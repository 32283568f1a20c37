"""The loop of one rank, without Ray."""

import time
from itertools import count

import pytest

from raydlio.dataset.names import Names
from raydlio.dataset.shards import PatternFiles
from raydlio.kinds.training import rank as loop
from raydlio.kinds.training.figures import phase_figures
from raydlio.kinds.training.read_plan import plan_reading
from raydlio.kinds.training.steps import Accelerator
from raydlio.metrics.records import steps_table
from raydlio.rank.activity import Activity
from raydlio.rank.context import RankContext
from raydlio.storage.base import StorageOptions
from tests.support.workloads import tiny, write_dataset


def train(workload, location="null://", direct=False):
    """One epoch. Returns its steps and their figures."""
    context, dataset, batch = RankContext(), workload.dataset, workload.reader.batch_size
    files = PatternFiles(
        Names.of(workload, "train"), dataset.num_files_train, dataset.num_samples_per_file
    )
    number = files.samples // batch
    reading = plan_reading(workload, batch, objects=False)
    epoch = loop.Epoch(phase="train", number=1, steps=number, batch_size=batch, reading=reading)
    loop.set_up(context, workload, str(location), StorageOptions(direct=direct))
    loop.prepare_epoch(context, epoch, files.deal(number * batch, 1)(0))
    loop.run_epoch(context)
    steps = steps_table([context.steps.take()])
    return steps, phase_figures(
        steps,
        "train",
        ranks=1,
        steps_per_epoch=number,
        window=range(1, number),
        sample_bytes=dataset.sample_bytes,
        au_bar_percent=90,
        completed=True,
    )


class Clock:
    """Time that passes only in sleeps, each of which ends `late_s` late."""

    def __init__(self):
        self.now, self.late_s = 1.0, 0.0

    def sleep(self, seconds):
        self.now += seconds + self.late_s + 1e-12


@pytest.fixture
def clock(monkeypatch):
    clock = Clock()
    monkeypatch.setattr("raydlio.kinds.training.steps.sleep", clock.sleep)
    monkeypatch.setattr("raydlio.kinds.training.steps.perf_counter", lambda: clock.now)
    return clock


class Arriving:
    """Batches that arrive at a steady pace."""

    def __init__(self, clock, each_s):
        self._clock, self._due, self.bytes_read = clock, count(clock.now + each_s, each_s), 0

    def next_batch(self):
        self._clock.now = max(self._clock.now, next(self._due))

    start = refill = close = lambda self, wait=False: None


def paced(clock, monkeypatch, each_s, compute, steps=100):
    monkeypatch.setattr(loop, "open_loader", lambda *_: Arriving(clock, each_s))
    return train(tiny(dataset={"num_files_train": 2 * steps}, train={"computation_time": compute}))


def test_storage_at_half_the_needed_rate_gives_half_the_au(clock, monkeypatch):
    _, figures = paced(clock, monkeypatch, 0.08, 0.04)
    assert (figures.au_percent, figures.samples_per_s) == pytest.approx((50, 25))


@pytest.mark.parametrize("direct", [False, True])
@pytest.mark.parametrize(("name", "each"), [("npz", 1), ("npz", 3), ("tfrecord", 5)])
@pytest.mark.parametrize("threads", [0, 1, 3])
def test_every_byte_is_read_once(tmp_path, name, each, direct, threads):
    workload = tiny(
        dataset={"format": name, "num_samples_per_file": each, "record_length_bytes_stdev": 2000},
        reader={"read_threads": threads, "transfer_size": 4096},
    )
    write_dataset(workload, tmp_path)
    _, figures = train(workload, tmp_path, direct)
    assert figures.bytes_read == sum(path.stat().st_size for path in tmp_path.glob("train/*"))


def test_the_parts_of_a_step_add_up_to_the_time_until_the_next():
    steps = train(tiny())[0].to_pylist()
    for step, following in zip(steps, steps[1:], strict=False):  # noqa: RUF007
        spent_s = step["wait_s"] + step["compute_s"] + step["barrier_s"]
        assert following["start_s"] - step["start_s"] == pytest.approx(spent_s, abs=1e-9)


def test_late_wakeups_are_carried_into_the_next_sleep(clock, monkeypatch):
    clock.late_s = 0.01
    steps, _ = paced(clock, monkeypatch, 0, 0.02)
    assert steps["compute_s"].to_pylist() == pytest.approx([0.03] + [0.02] * 99)


def test_compute_times_follow_their_distribution(clock, monkeypatch):
    steps, _ = paced(clock, monkeypatch, 0, {"type": "uniform", "min": 0.0, "max": 0.02}, 2000)
    slept_s = steps["compute_s"].to_numpy()
    assert (slept_s.mean(), slept_s.std()) == pytest.approx((0.01, 0.02 / 12**0.5), rel=0.05)


def test_preprocessing_holds_up_the_readers():
    workload = tiny(dataset={"num_files_train": 20}, reader={"preprocess_time": 0.04})
    (epoch,) = train(workload)[1].epochs
    assert epoch.duration_s >= 20 * 0.04 / 2  # Two readers. No machine sleeps too briefly.


def test_polling_out_a_sleep_keeps_its_length():
    time_of = tiny(train={"computation_time": 0.002}).train.computation_time
    accelerator = Accelerator(time_of, (1,), Activity(), spin_s=0.001)
    began = now = time.perf_counter()
    for _ in range(50):
        now = accelerator.compute(now)
    assert now - began + 1e-9 >= accelerator.planned_s == pytest.approx(0.1)
