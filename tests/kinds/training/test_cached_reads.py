"""One thread reads what is cached, and slow storage still gets the loader's whole depth."""

import os
import threading

import pytest

from raydlio.kinds.training.loaders import turns
from raydlio.storage.cached_opens import CachedOpens
from tests.support.ranks import train_on_threads
from tests.support.scripted_storage import ScriptedRun, ScriptedStorage
from tests.support.workloads import tiny, write_dataset

FILES = tiny(dataset={"num_files_train": 48}, reader={"read_threads": 3, "evict": False})
RECORDS = FILES.override({"dataset.format": "tfrecord"})


@pytest.fixture
def folder(tmp_path):
    if not CachedOpens.below(str(tmp_path)):
        pytest.skip("this needs a folder on a local device, and Linux 5.12")
    return tmp_path


@pytest.mark.parametrize(
    ("workload", "threads"),
    [
        (FILES, 1),
        (FILES.override({"reader.evict": True}), 3),
        (FILES.override({"dataset.record_length_bytes": 300_000}), 3),
        (FILES.override({"reader.preprocess_time": 1e-6}), 3),
    ],
)
def test_only_light_work_on_cached_files_is_left_to_one_thread(
    folder, monkeypatch, workload, threads
):
    monkeypatch.setattr(ScriptedStorage, "is_cached", True)
    with ScriptedRun(workload, write_dataset(workload, folder), lambda file, offset: True) as run:
        assert len(run.in_flight) == threads
        run.hold(lambda file, offset: False)
        assert run.take(24) == 24
        assert sorted(file for file, _, _ in run.storage.requests) == list(range(48))


@pytest.mark.parametrize(("evicts", "threads"), [(False, 1), (True, 3)])
def test_tf_data_opens_its_next_cached_files_on_one_thread(folder, monkeypatch, evicts, threads):
    monkeypatch.setattr(ScriptedStorage, "is_cached", True)
    workload = RECORDS.override({"reader.batch_size": 3, "reader.evict": evicts})
    with ScriptedRun(workload, write_dataset(workload, folder)) as run:
        run.hold(lambda file, offset: True)
        run.take(1)
        assert len(run.in_flight) == threads


def test_each_worker_has_a_read_in_flight_once_files_stop_being_cached(folder):
    with ScriptedRun(FILES, write_dataset(FILES, folder), lambda file, offset: file >= 13) as run:
        assert run.take(24) == 6
        assert run.in_flight == [13, 14, 16]
        assert run.hold(lambda file, offset: file == 21) == 10
        assert run.files == list(range(26))
        assert run.hold(lambda file, offset: False) == 24


@pytest.mark.parametrize(("samples_apart", "threads"), [(2, 1), (100, 3)])
def test_workers_that_have_waited_read_side_by_side_for_a_while(
    folder, monkeypatch, samples_apart, threads
):
    monkeypatch.setattr(turns, "SAMPLES_APART", samples_apart)
    with ScriptedRun(FILES, write_dataset(FILES, folder), lambda file, offset: True) as run:
        run.storage.is_cached = True
        run.hold(lambda file, offset: file >= 6)
        assert run.take(3) == 3
        assert len(run.in_flight) == threads


@pytest.mark.parametrize(("workload", "depth"), [(FILES, 3), (RECORDS, 9)])
def test_slow_opens_are_all_in_flight(folder, monkeypatch, workload, depth):
    write_dataset(workload, folder)
    together, plain_open = threading.Barrier(depth), os.open
    opens = iter(range(10**6))

    def slow_open(path, *arguments, **settings):
        if threading.current_thread().name.startswith("reader") and next(opens) < depth:
            together.wait(60)
        return plain_open(path, *arguments, **settings)

    monkeypatch.setattr(CachedOpens, "open", lambda self, key: None)
    monkeypatch.setattr(os, "open", slow_open)
    assert train_on_threads(workload, folder).status == "completed"
    assert next(opens) >= 48
