"""Retries and the last resorts, with a job that ends as it is told, and no Ray."""

import json
import os
import signal
import tempfile
from dataclasses import dataclass
from pathlib import Path

import pytest

from raydlio.errors import BarrierError, Interrupted, RunError, StorageError, UsageError
from raydlio.launch.ranks import failures
from raydlio.launch.ranks.failures import LostError
from raydlio.launch.ranks.watchdog import RankStatus, Watchdog
from raydlio.rank.activity import Heartbeat
from raydlio.results.base import RunResult
from raydlio.results.folder import ResultsFolder
from raydlio.runner import ephemeral
from raydlio.runner.job import Job
from raydlio.runner.run import Run
from raydlio.runner.settings import RunSettings
from tests.support.ranks import ThreadSession


@dataclass(frozen=True, kw_only=True)
class Outcome(RunResult):
    counters: tuple


@pytest.fixture
def execute(tmp_path, monkeypatch):
    monkeypatch.setattr("raydlio.launch.cluster.placement.wait_for_dead_nodes", lambda *_: None)

    def execute(*endings, folder=None, **options):
        endings = list(endings)

        class Scripted(Job):
            def __init__(self):
                super().__init__("tiny", 1)
                self.counters = []

            def prepare(self, group):
                self.counters.append(len(endings))
                if endings:
                    raise endings.pop(0)

            def measure(self, group):
                pass

            def result(self, group, common):
                return Outcome(**common, counters=tuple(self.counters))

        run = Run(RunSettings(), Scripted)
        return run.run_in(ThreadSession(**options), folder or ResultsFolder(tmp_path, run.name))

    return execute


def statuses(folder):
    return [json.loads(path.read_text())["status"] for path in sorted(folder.glob("*/result.json"))]


def test_each_attempt_starts_afresh_in_a_folder_of_its_own(execute, tmp_path):
    result = execute(LostError("h1 is gone"), LostError("h2 is gone"), retries=3)
    assert result.counters == (0,)
    assert statuses(tmp_path) == ["failed", "failed", "completed"]
    folders = sorted(tmp_path.iterdir())
    assert result.results_path == str(folders[2])
    for warning, host, folder in zip(result.warnings, ("h1", "h2"), folders[:2], strict=True):
        assert f"{host} is gone. Its result is in {folder}." in warning.message


@pytest.mark.parametrize(
    ("endings", "retries", "attempts"),
    [
        ([LostError("gone")], 0, 1),
        ([LostError("gone")] * 3, 1, 2),
        ([RunError("a short file")], 2, 1),
        ([LostError("gone"), UsageError("too few hosts are left")], 2, 2),
    ],
)
def test_only_a_loss_is_retried_and_only_so_often(execute, tmp_path, endings, retries, attempts):
    with pytest.raises(RunError, match=endings[-1].message) as failed:
        execute(*endings, retries=retries)
    assert statuses(tmp_path) == ["failed"] * attempts
    assert len(failed.value.result.warnings) == attempts - 1


def test_a_dead_rank_or_silent_host_is_a_loss_but_a_stall_or_a_missing_module_is_not():
    training, connecting = RankStatus("h"), RankStatus("h", Heartbeat(state=failures.CONNECTING))
    assert isinstance(failures.died(0, training, Exception("killed")), LostError)
    assert not isinstance(failures.died(0, training, Exception("No module named 'x'")), LostError)
    assert isinstance(failures.raised(0, training, BarrierError("lost")), LostError)
    assert not isinstance(failures.raised(0, connecting, BarrierError("refused")), LostError)
    for hosts, is_lost in ((["a", "b"], True), (["a", "a"], False)):
        watchdog = Watchdog(hosts, 20)
        watchdog.statuses[1].asked_at = 0
        error = failures.stalled(watchdog.stall([], 30), watchdog.statuses, {})
        assert isinstance(error, LostError) == is_lost


def test_a_result_that_cannot_be_saved_is_kept_elsewhere(execute, tmp_path, monkeypatch):
    class Full(ResultsFolder):
        def write(self, name, content):
            raise StorageError("no space")

    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path))
    with pytest.raises(RunError, match="not saved: no space") as failed:
        execute(folder=Full(tmp_path / "full", "a"))
    kept = Path(failed.value.result.results_path)
    assert str(kept) in failed.value.hint
    assert json.loads((kept / "result.json").read_text())["status"] == "completed"


def test_a_signal_during_the_saving_does_not_lose_the_result(execute, tmp_path):
    class Signalled(ResultsFolder):
        def save(self, result):
            os.kill(os.getpid(), signal.SIGINT)
            super().save(result)

    with pytest.raises(Interrupted):
        execute(folder=Signalled(tmp_path, "a"))
    assert statuses(tmp_path) == ["completed"]


@pytest.mark.parametrize(
    ("in_pod", "filesystem", "location", "warns"),
    [
        (True, "overlay", "/home/ray/results", True),
        (True, "nfs4", "/mnt/results", False),
        (True, "overlay", "s3://bucket/results", False),
        (False, "overlay", "/home/ray/results", False),
    ],
)
def test_results_on_a_pods_own_disk_get_a_warning(monkeypatch, in_pod, filesystem, location, warns):
    monkeypatch.setenv("RAY_JOB_CONFIG_JSON_ENV_VAR", "{}")
    monkeypatch.setenv("KUBERNETES_SERVICE_HOST", "127.0.0.1")
    if not in_pod:
        monkeypatch.delenv("KUBERNETES_SERVICE_HOST")
    monkeypatch.setattr(ephemeral, "filesystem_of", lambda path: filesystem)
    assert bool(ephemeral.ephemeral_results(location)) == warns


def test_an_unexpected_exception_saves_a_failed_result_first(execute, tmp_path):
    with pytest.raises(ZeroDivisionError):
        execute(ZeroDivisionError("from an observer"))
    assert statuses(tmp_path) == ["failed"]
