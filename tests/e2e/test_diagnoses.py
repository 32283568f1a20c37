"""Diagnoses of real ranks on a real server, each with a fault that dwarfs the machine's noise.

A busy machine only ever slows a run, so figures are bounded from one side. `test_causes.py` has
the exact figures and the narrow cases, in simulated time.
"""

import os
import subprocess
import sys

import pyarrow.parquet as pq
import pytest

import raydlio
from tests.support.faulty_proxy import FaultyProxy
from tests.support.s3 import s3_server  # noqa: F401
from tests.support.slow_storage import ANY_AU, BYTES_PER_ACCELERATOR_S, SLOW, STEP_S, uploaded
from tests.support.workloads import tiny, write_dataset

pytestmark = pytest.mark.usefixtures("cluster")


@pytest.fixture
def proxy(s3_server):  # noqa: F811
    with FaultyProxy(s3_server) as proxy:
        yield proxy


class Slowing(raydlio.Observer):
    """Delays the reads that are measured, and spares the checks before them."""

    def __init__(self, proxy):
        self.proxy = proxy

    def progress(self, progress):
        measured = progress.label.startswith(("epoch", "probing"))
        self.proxy.latency_s = 4 * STEP_S if measured else 0


def run(proxy, steps, ranks=1, env=None, progress=False, keys=(), **options):
    return raydlio.run(
        SLOW.override({"train.total_training_steps": steps, **dict(keys)}),
        data_dir=uploaded(proxy.server),
        num_accelerators=ranks,
        env=env or proxy.env,
        progress=progress,
        **options,
    )


def codes(result):
    return {warning.code for warning in result.warnings}


def test_a_healthy_run_has_no_bottleneck_and_its_evidence_adds_up(proxy):
    proxy.latency_s = 0.02
    result = run(proxy, 10, ranks=2, keys=ANY_AU, calibrate=True)
    evidence = result.evidence
    assert result.diagnosis.bottleneck == "none", result.diagnosis
    assert evidence.probe is None
    assert "short_run" in codes(result) and "page_cache" not in codes(result)
    assert result.calibration.steps == 10 and 0 < result.calibration.au_percent <= 100
    assert result.train.steps_by_rank == (10, 10)  # The calibration's steps are not the run's.

    def saved(name):
        return pq.read_table(f"{result.results_path}/{name}.parquet").to_pydict()

    reads, timeline = saved("reads"), saved("timeline")
    assert evidence.latency.reads == sum(saved("latencies")["reads"]) == 20
    assert len(set(reads["file"])) == 20 and min(reads["duration_s"]) >= 0.02
    assert sum(reads["bytes"]) == result.train.bytes_read == evidence.bytes_from_storage
    assert evidence.slowest_reads[0].duration_s == max(reads["duration_s"])
    moved = sum(timeline["read_bytes_per_s"]) * timeline["duration_s"][0]
    assert moved == pytest.approx(result.train.bytes_read)
    hosts = saved("host_figures")
    assert hosts["host"] == ["h1", "h2"] and hosts["reads"] == [10, 10]
    assert all(0 < percent <= 100 for percent in hosts["cpu_percent"])


def test_a_throttled_server_is_storage_bandwidth(proxy):
    proxy.bytes_per_s = BYTES_PER_ACCELERATOR_S / 2
    result = run(proxy, 8)  # One rank: a server may share its rate so unevenly that one straggles.
    assert result.diagnosis.bottleneck == "storage_bandwidth", result.diagnosis
    assert result.evidence.probe.wide.bytes_per_s < 1.05 * proxy.bytes_per_s
    assert result.evidence.sustained_percent < 51


@pytest.mark.slow
def test_a_throttled_server_is_found_at_the_deepest_queue_too(proxy):
    proxy.bytes_per_s = 4e6
    deep = {"storage.storage_options.prefetch_window": 64, "reader.read_threads": 4}
    result = raydlio.run(
        SLOW.override({**deep, "train.computation_time": 0.004}),
        data_dir=uploaded(proxy.server),
        num_accelerators=1,
        env=proxy.env,
        progress=False,
    )
    assert result.diagnosis.bottleneck == "storage_bandwidth", result.diagnosis
    assert result.evidence.probe.wide.reads_in_flight == result.plan.reading.reads_in_flight


def test_a_slow_server_is_storage_latency(proxy):
    result = run(proxy, 8, progress=Slowing(proxy))
    assert result.diagnosis.bottleneck == "storage_latency", result.diagnosis
    assert "reader.read_threads=8" in result.diagnosis.next_step


def test_one_slow_host_is_named(proxy):
    with FaultyProxy(proxy.server) as slow:
        endpoints = f"{proxy.endpoint},{slow.endpoint},{proxy.server.endpoint}"
        env = proxy.env | {"S3_ENDPOINT_URIS": endpoints}
        del env["AWS_ENDPOINT_URL"]
        result = run(proxy, 6, ranks=3, env=env, progress=Slowing(slow))
    assert (result.diagnosis.bottleneck, result.diagnosis.host) == ("straggler", "h2")
    assert "h2" in result.diagnosis.summary
    assert {read.host for read in result.evidence.slowest_reads[:6]} == {"h2"}
    first_byte_s = {e.endpoint: e.operations.first_byte.p50_s for e in result.evidence.endpoints}
    assert len(first_byte_s) == 3 and max(first_byte_s, key=first_byte_s.get) == slow.endpoint


def test_a_dataset_left_in_the_cache_does_not_pass_for_fast_storage(tmp_path):
    workload = SLOW.override({"reader.evict": False, "dataset.num_files_train": 5, **ANY_AU})
    data = write_dataset(workload, tmp_path / "data")
    result = raydlio.run(workload, data_dir=data, num_accelerators=1, progress=False)
    assert "page_cache" in codes(result) and result.evidence.cached_percent > 50
    assert "memory served" in result.diagnosis.summary


def test_busy_cpus_are_client_cpu(tmp_path):
    workload = tiny(
        dataset={"num_files_train": 8, "record_length_bytes": 8 << 20},
        reader={"batch_size": 1, "evict": False, "verify": True},
        train={"computation_time": 0.001, "epochs": 4},
    )
    data = write_dataset(workload, tmp_path / "data")
    burners = []

    class Burning(raydlio.Observer):
        def progress(self, progress):
            if progress.label.startswith("epoch") and not burners:
                core = min(os.sched_getaffinity(0))  # Where `bind_to` puts the rank.
                for _ in range(6):
                    command = [sys.executable, "-S", "-c", "while True: pass"]
                    burners.append(subprocess.Popen(command, start_new_session=True))
                    os.sched_setaffinity(burners[-1].pid, {core})

    try:
        result = raydlio.run(
            workload, data_dir=data, num_accelerators=1, bind_to="core", progress=Burning()
        )
    finally:
        for burner in burners:
            burner.kill()
            burner.wait()
    assert result.diagnosis.bottleneck == "client_cpu", result.diagnosis
    assert result.evidence.cpu.queued_cores > 0.3
