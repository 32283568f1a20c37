"""Whole runs on storage with a planted fault, in simulated time: what they conclude and say."""

import errno
import threading
import time

import pytest

import raydlio
from raydlio.errors import RunError, StorageError, UsageError
from raydlio.metrics.progress import Progress
from raydlio.output import progress
from raydlio.output.terminal import summary
from raydlio.results.kinds import view_of
from tests.support.checkpoints import small
from tests.support.jobs import without_ray
from tests.support.simulated_time import Queue, slow_files
from tests.support.workloads import tiny, write_dataset

TWELVE_EPOCHS = tiny(
    dataset={"num_files_train": 20},
    reader={"batch_size": 1, "read_threads": 2},
    train={"computation_time": 0.5, "epochs": 12},
)


@pytest.fixture
def run(tmp_path):
    def train(workload, reading, verb=raydlio.run, **settings):
        if not (tmp_path / "data").exists():
            write_dataset(workload, tmp_path / "data")
        places = {"data_dir": tmp_path / "data", "results_dir": tmp_path / "results"}
        counts = {"num_accelerators": 2} if verb is raydlio.run else {}
        with without_ray(), slow_files(reading=reading):
            return verb(workload, **places | counts | settings)

    return train


class During:
    """Reads take 20 ms. From so long after the first, for so long, `fault` is called too."""

    def __init__(self, start_s, length_s, fault=None):
        self._start_s, self._length_s, self._fault, self._first = start_s, length_s, fault, None

    def __call__(self, key):
        self._first = self._first or time.monotonic()
        if 0 <= (into_s := time.monotonic() - self._first - self._start_s) < self._length_s:
            self._fault(key) if self._fault else time.sleep(self._length_s - into_s)
        time.sleep(0.02)


def in_order_of_readers(queue):
    """Readers that start together reach the queue in the scheduler's order. In an epoch of 20
    steps, each place that an early batch slips would cost 4 points."""

    def read(key):
        role, _, number = threading.current_thread().name.partition(" ")
        time.sleep(0.001 * int(number) if role == "reader" else 0)
        queue(key)

    return read


def eio(key):
    raise StorageError(f"cannot read {key}: {errno.errorcode[errno.EIO]}")


def test_an_outage_in_one_of_twelve_epochs_is_a_miss_with_its_time_and_length(run):
    result = run(TWELVE_EPOCHS, During(22, 45))
    assert result.train.meets_au_bar and result.train.busy_percent == pytest.approx(58, abs=2)
    (outage,) = result.outages
    assert (outage.start_s, outage.duration_s) == pytest.approx((22, 45), abs=0.7)
    assert (result.diagnosis.bottleneck, outage.hosts) == ("storage_outage", ("h1",))
    verdict, text = view_of(result).verdict, summary(result)
    assert verdict.tone == "poor" and verdict.headline.startswith("Busy 5")
    assert outage.at[11:19] in text and "prefetch" not in text and "ustained" not in text
    assert "MLPerf" not in text and result.rules.category == "INVALID"
    assert raydlio.load_result(result.results_path).outages == result.outages


def test_a_fall_of_the_rate_in_the_last_epochs_is_a_slowdown_from_that_moment(run):
    result = run(TWELVE_EPOCHS, During(50, 999, Queue(0.9)))
    assert result.slowdowns[0].start_s == pytest.approx(50, abs=3) and not result.outages
    assert (result.diagnosis.bottleneck, result.train.meets_bar) == ("storage_slowdown", False)


def test_training_that_stands_still_for_saves_is_limited_by_them(run, tmp_path, monkeypatch):
    from raydlio.storage.posix import PosixStorage

    write = PosixStorage.write

    def slowly(storage, key, chunks, **options):
        time.sleep(0.9 * key.endswith(".pt"))
        return write(storage, key, chunks, **options)

    monkeypatch.setattr(PosixStorage, "write", slowly)
    saving = {"workflow.checkpoint": True, "checkpoint.steps_between_checkpoints": 4}
    saving |= {"model": small().to_dict()["model"], "checkpoint.scale": 0.01, "train.epochs": 2}
    workload, folder = TWELVE_EPOCHS.override(saving), {"checkpoint_folder": tmp_path / "saves"}
    result = run(workload, During(0, 0), **folder)
    assert result.train.meets_au_bar and not result.train.meets_bar
    assert result.diagnosis.bottleneck == "checkpoints", result.diagnosis
    advised = run(workload, During(0, 0), **folder, **result.diagnosis.settings)
    assert advised.train.busy_percent > result.train.busy_percent + 10


def test_a_short_epoch_is_failed_for_its_first_batch_and_a_trial_is_not(run):
    workload = TWELVE_EPOCHS.override({"train.epochs": 1, "train.total_training_steps": 5})
    result = run(workload, lambda key: time.sleep(0.6))
    assert (result.train.meets_au_bar, result.diagnosis.bottleneck) == (True, "first_batch")
    search = run(workload, lambda key: time.sleep(0.6), raydlio.find_max, max_accelerators=2)
    assert search.max_accelerators == 2 and search.trials[0].busy_percent > 95


def test_read_ahead_carries_no_trial_over_the_bar(run):
    workload = TWELVE_EPOCHS.override({"reader.read_threads": 8, "train.epochs": 1})
    search = run(workload, in_order_of_readers(Queue(0.4)), raydlio.find_max, max_accelerators=2)
    assert search.max_accelerators == 1 and search.trials[0].busy_percent < 65


def test_a_failover_is_counted_and_timed_and_the_run_goes_on_and_does_not_pass(run):
    with pytest.raises(RunError, match="EIO"):
        run(TWELVE_EPOCHS, During(10, 3, eio))
    result = run(TWELVE_EPOCHS, During(10, 3, eio), on_error="continue")
    failed = result.failed_requests
    assert (failed.start_s, failed.duration_s) == pytest.approx((10, 3), abs=0.8)
    assert failed.count > 10 and not failed.skipped_samples and "EIO" in failed.messages[0]
    assert result.train.steps_by_rank == (120, 120) and result.train.busy_percent > 90
    assert (result.train.meets_bar, result.diagnosis.bottleneck) == (False, "storage_errors")
    assert view_of(result).verdict.tone == "poor" and len(result.outages) == 1


def test_one_bad_file_is_skipped_but_a_dead_storage_ends_the_run(run):
    workload = TWELVE_EPOCHS.override({"train.epochs": 2})
    result = run(
        workload, During(0.1, 1e9, lambda key: "_07_" in key and eio(key)), on_error="continue"
    )
    assert result.failed_requests.skipped_samples in (1, 2) and not result.train.meets_bar
    with pytest.raises(RunError, match="EIO"):
        run(workload, During(2, 1e9, eio), on_error="continue", duration="2h")


def test_a_deleted_file_is_no_outage(run, tmp_path):
    def delete(key):
        (tmp_path / "data/train/img_07_of_20.npz").unlink(missing_ok=True)

    result = run(TWELVE_EPOCHS, During(8, 1, delete), on_error="continue")
    assert result.failed_requests.skipped_samples >= 9 and not result.outages
    assert "raydlio verify" in result.diagnosis.next_step


@pytest.mark.parametrize(("duration_s", "slow_s"), [(3, 0), (12, 0), (100, 0), (100, 0.5)])
def test_a_run_lasts_about_its_duration(run, duration_s, slow_s):
    result = run(TWELVE_EPOCHS, Queue(slow_s + 0.001), duration=duration_s, probe=False)
    epochs_s = [epoch.duration_s for epoch in result.train.epochs]
    assert sum(epochs_s) == pytest.approx(duration_s, rel=0.06)
    assert result.plan.epochs == len(epochs_s)


def test_a_duration_and_a_number_of_epochs_are_refused_together(run):
    with pytest.raises(UsageError, match="both set the run's length"):
        run(TWELVE_EPOCHS, Queue(0), duration="1h", params={"train.epochs": 3})


def test_the_live_line_says_that_no_data_comes(monkeypatch, capsys):
    clock = iter(range(1000))
    monkeypatch.setattr(progress.time, "monotonic", lambda: next(clock) / 2)
    lines = progress.Lines()
    for silent_s in (0, 1, 38):
        lines.progress(Progress("epoch 3", 7, 50, "steps", 10**7, 99.9, silent_s))
    last = capsys.readouterr().err.splitlines()[-1]
    assert last.endswith("epoch 3: 7/50 steps, no data for 38 s")
