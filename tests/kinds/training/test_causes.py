"""Storage that misbehaves in one way, and what a run and its probe then say.

Ranks are threads, and time is simulated.
"""

import time

import pytest

import raydlio
from raydlio.config.overrides import parse_params
from raydlio.runner import probe
from tests.support.jobs import without_ray
from tests.support.ranks import train_on_threads
from tests.support.simulated_time import Queue, slow_files
from tests.support.slow_storage import BYTES_PER_ACCELERATOR_S, SLOW, STEP_S
from tests.support.workloads import tiny, write_dataset


@pytest.fixture
def slowed(tmp_path):
    def train(workload, ranks=1, **delays):
        if not (tmp_path / "train").exists():
            write_dataset(workload, tmp_path)
        with slow_files(**delays):
            return train_on_threads(workload, tmp_path, ranks)

    return train


def number(key):
    return int(key.split("_")[1])


def steps(count):
    return SLOW.override({"train.total_training_steps": count})


def four_steps_each(key):
    time.sleep(4 * STEP_S)


def test_quick_storage_is_no_bottleneck_and_the_calibration_loses_nothing(tmp_path):
    places = {"data_dir": write_dataset(SLOW, tmp_path / "data"), "results_dir": tmp_path / "r"}
    with without_ray(), slow_files(reading=lambda key: time.sleep(0.02)):
        result = raydlio.run(steps(10), num_accelerators=2, calibrate=True, **places)
    assert (result.diagnosis.bottleneck, result.evidence.probe) == ("none", None)
    assert result.train.au_percent > 99 and result.calibration.au_percent > 99


def test_a_limit_on_bytes_is_bandwidth(slowed):
    result = slowed(steps(20), reading=Queue(STEP_S), ranks=2)
    assert result.diagnosis.bottleneck == "storage_bandwidth", result.diagnosis
    evidence = result.evidence
    assert evidence.probe.wide.bytes_per_s == pytest.approx(BYTES_PER_ACCELERATOR_S, rel=0.03)
    assert evidence.sustained_percent == pytest.approx(50, abs=1)


def test_slow_reads_are_latency_and_the_advice_cures_them(slowed, tmp_path):
    result = slowed(steps(8), reading=four_steps_each)
    assert result.diagnosis.bottleneck == "storage_latency", result.diagnosis
    assert "reader.read_threads=8" in result.diagnosis.next_step

    options = {"data_dir": tmp_path, "results_dir": tmp_path / "results", "probe": False}
    with without_ray(), slow_files(reading=four_steps_each):
        depths = {"reader.read_threads": ["2", "8"]}
        done = raydlio.sweep(steps(8), depths, num_accelerators=1, **options)
    assert [trial.passed for trial in done.trials] == [False, True]
    assert done.trials[0].diagnosis.bottleneck == "unknown"  # Without a probe, it does not guess.
    assert done.trials[done.best].settings == {"reader.read_threads": 8}


def test_a_probe_that_fails_costs_the_run_nothing(slowed, monkeypatch):
    def refuse(*_):
        raise raydlio.StorageError("the server has gone")

    monkeypatch.setattr(probe, "_probe", refuse)
    result = slowed(steps(3), reading=four_steps_each)
    assert (result.status, result.diagnosis.bottleneck) == ("completed", "unknown")
    assert result.train.au_percent and "probe_failed" in {each.code for each in result.warnings}


def test_unequal_compute_times_are_lost_at_the_barrier(slowed):
    workload = steps(8).override({"train.computation_time": {"mean": 0.2, "stdev": 0.15}})
    result = slowed(workload, ranks=3)
    assert result.diagnosis.bottleneck == "barrier", result.diagnosis


def test_a_limit_on_opens_is_metadata(slowed):
    workload = tiny(dataset={"num_files_train": 80}, train={"computation_time": 0.01})
    result = slowed(workload, opening=Queue(1 / 40))
    assert result.diagnosis.bottleneck == "storage_metadata", result.diagnosis
    assert "files a second" in result.diagnosis.summary
    operations = result.evidence.operations
    assert operations.files_per_s == operations.reads_per_s == pytest.approx(40, rel=0.02)
    assert operations.per_s == pytest.approx(2 * operations.files_per_s)
    assert operations.open.reads == operations.first_byte.reads == 80 and not operations.transfer
    assert operations.open.p50_s > 0.02 > operations.first_byte.p50_s


def test_files_that_are_slow_only_once_are_not_excused_by_the_probe(slowed):
    seen = set()

    def cold(key):
        time.sleep(0.01 if key in seen else 0.1)
        seen.add(key)

    result = slowed(tiny(dataset={"num_files_train": 40}), reading=cold)
    assert result.diagnosis.bottleneck == "storage_latency", result.diagnosis
    assert "first read" in result.diagnosis.summary


def test_outliers_are_named_and_the_read_ahead_that_is_advised_hides_them(slowed):
    def tail(key):
        time.sleep(0.6 if number(key) == 21 else 0.002)

    workload = tiny(dataset={"num_files_train": 60}, train={"computation_time": 0.05})
    result = slowed(workload, reading=tail)
    outliers = result.evidence.outliers
    assert result.train.au_percent < 80
    assert "outliers" in result.diagnosis.summary and outliers.setting in result.diagnosis.next_step
    cured = slowed(workload.override(parse_params(outliers.setting.split())), reading=tail)
    assert cured.train.meets_au_bar and not cured.evidence.outliers


def test_a_probe_may_end_inside_a_file(slowed):
    workload = tiny(
        dataset={"format": "tfrecord", "num_files_train": 2, "num_samples_per_file": 1500},
        reader={"transfer_size": 4096},
        train={"total_training_steps": 60},
    )
    result = slowed(workload, reading=lambda key: time.sleep(0.025))
    assert result.diagnosis.bottleneck == "storage_latency", result.diagnosis
    assert result.evidence.operations.transfer.reads > 100
    assert not result.evidence.probe.narrow.reread


def test_a_probe_that_runs_out_of_files_says_so(slowed):
    result = slowed(tiny(), reading=lambda key: time.sleep(0.12))
    assert result.evidence.probe.wide.reread
    assert any("more than once" in fact for fact in result.diagnosis.evidence)


def test_a_probe_with_files_enough_opens_each_once(slowed):
    workload = tiny(
        dataset={"num_files_train": 600},
        train={"computation_time": 0.01, "total_training_steps": 30},
    )
    opened = []
    result = slowed(workload, opening=opened.append, reading=lambda key: time.sleep(0.1))
    assert result.diagnosis.bottleneck == "storage_latency", result.diagnosis
    probe = result.evidence.probe
    probed = opened[-round(sum(point.bytes_read for point in probe.points) / 4600) :]
    assert not probe.wide.reread and len(set(probed)) == len(probed) > 50


def test_one_slow_rank_of_a_host_is_named(slowed):
    workload = tiny(
        reader={"file_shuffle": "off", "batch_size": 1}, train={"computation_time": 0.02}
    )
    result = slowed(
        workload, reading=lambda key: time.sleep(0.3 if number(key) >= 16 else 0.01), ranks=3
    )
    assert (result.diagnosis.bottleneck, result.evidence.slow_rank.rank) == ("straggler", 2)
    assert "rank 2" in result.diagnosis.summary
