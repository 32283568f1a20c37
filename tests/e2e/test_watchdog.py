"""A rank that raises, dies or stalls, and Ctrl-C: each ends the run, says why, keeps records."""

import json
import os
import re
import signal
import time
from pathlib import Path

import psutil
import pyarrow.parquet as pq
import pytest

from tests.support.command import eventually
from tests.support.workloads import save, tiny, write_dataset

# Two epochs are enough to strike in, and the run would last minutes if nothing ended it.
LONG = tiny(
    dataset={"num_files_train": 120},
    reader={"evict": False, "file_shuffle": "off"},
    train={"epochs": 200, "computation_time": 0.02},
)


@pytest.fixture
def long_run(tmp_path, start):
    write_dataset(LONG, tmp_path / "data")
    save(LONG, tmp_path / "long.yaml")

    def begin(*words):
        common = ("--config", "long.yaml", "--data-dir", "data", "--num-accelerators", 2, "--json")
        running = start("run", *common, *words)
        running.wait_for("epoch 1/200: 30 steps")
        return running

    return begin


def saved(done, status):
    """The result, after checking that it is on disk, has records, and does not look finished."""
    assert "Traceback" not in done.stderr
    result = done.json
    folder = Path(result["results_path"])
    assert result == json.loads((folder / "result.json").read_text())
    assert result["status"] == status
    assert result["train"]["au_percent"] is None
    assert result["train"]["epochs"][0]["au_percent"] > 0
    assert min(result["train"]["steps_by_rank"]) >= 30
    assert len(pq.read_table(folder / "steps.parquet")) == sum(result["train"]["steps_by_rank"])
    return result


def ranks_of(root):
    ranks = (p for p in root.children(recursive=True) if p.name().startswith("ray::Rank"))
    return sorted(ranks, key=lambda process: process.pid)


def test_a_rank_that_raises_is_named_with_its_file(cluster, long_run, tmp_path):
    running = long_run("--hosts", "h1,h2")
    victim = tmp_path / "data/train/img_100_of_120.npz"
    os.truncate(victim, 1000)
    done = running.finish()
    assert done.status == 1
    assert re.search(r"rank 1 on h2 failed in phase train, epoch \d+, step \d+", done.stderr)
    assert str(victim) in done.stderr
    (culprit,) = saved(done, "failed")["error"]["ranks"]
    assert (culprit["rank"], culprit["host"], culprit["file"]) == (1, "h2", str(victim))


def test_a_read_that_hangs_is_named_with_stacks(cluster, long_run, tmp_path):
    running = long_run("--hosts", "h1,h2", "--stall-timeout", 3)
    victim = tmp_path / "data/train/img_100_of_120.npz"
    os.mkfifo(tmp_path / "fifo")  # Opening one blocks in the kernel, as a dead mount does.
    os.replace(tmp_path / "fifo", victim)
    done = running.finish(60)
    assert done.status == 1
    assert re.search(r"stalled: rank 1 on h2 .* phase train, epoch \d+, step \d+", done.stderr)
    assert f"file {victim}" in done.stderr
    assert "waiting at the barrier: 1 other rank" in done.stderr
    assert re.search(r"rank 1 is in .*\(posix\.py:\d+\)", done.stderr)
    assert "error.stacks" in done.stderr and "Thread " not in done.stderr
    stacks = saved(done, "failed")["error"]["stacks"]
    assert re.search(r"Stacks of rank 1:.*posix\.py.*os\.open", stacks, re.DOTALL)
    assert "fork_server" not in stacks
    assert [each["rank"] for each in saved(done, "failed")["error"]["ranks"]] == [1]
    eventually(lambda: not ranks_of(psutil.Process()))


def node_of(rank):
    """A rank's fork server stands beside its raylet."""
    words = [word for each in rank.parent().parent().children() for word in each.cmdline()]
    return next(word for word in words if word.startswith("--node-name=")).partition("=")[2]


def test_a_killed_rank_is_blamed_rather_than_its_neighbour(cluster, long_run):
    running = long_run("--hosts", "h1,h2")
    ranks = ranks_of(psutil.Process())
    next(rank for rank in ranks if node_of(rank) == "h2").kill()
    done = running.finish(60)
    assert done.status == 1
    assert re.search(r"rank 1 on h2 died, last seen in phase \w+, epoch \d+", done.stderr)
    saved(done, "failed")


def test_a_stopped_rank_is_named_and_then_ended(cluster, long_run):
    running = long_run("--hosts", "h1", "--stall-timeout", 3)
    victim = ranks_of(psutil.Process())[0]
    victim.suspend()
    done = running.finish(60)
    assert done.status == 1
    assert re.search(r"stalled: rank \d on h1 has not answered", done.stderr)
    assert len(saved(done, "failed")["error"]["ranks"]) == 1
    eventually(lambda: not victim.is_running())


@pytest.mark.parametrize(
    "ending", [signal.SIGINT, pytest.param(signal.SIGTERM, marks=pytest.mark.slow)]
)
def test_ctrl_c_keeps_the_records_and_leaves_no_process(long_run, ending):
    running = long_run()
    family = psutil.Process(running.process.pid).children(recursive=True)
    assert len(ranks_of(psutil.Process(running.process.pid))) == 2
    for _ in range(2):  # People press it twice.
        os.killpg(running.process.pid, ending)
        time.sleep(0.05)
    done = running.finish(60)
    assert done.status == 130
    saved(done, "interrupted")
    assert [process for process in family if process.is_running()] == []


def test_a_killed_driver_takes_its_cluster_with_it(long_run):
    running = long_run()
    family = psutil.Process(running.process.pid).children(recursive=True)
    running.process.kill()
    eventually(lambda: all(not p.is_running() or p.status() == "zombie" for p in family))


def test_with_default_settings_a_hang_is_named_within_ten_seconds(cluster, long_run, tmp_path):
    running = long_run("--hosts", "h1,h2")
    victim = tmp_path / "data/train/img_100_of_120.npz"
    os.mkfifo(tmp_path / "fifo")
    os.replace(tmp_path / "fifo", victim)
    line = rf"waiting at \S+ rank 1 on h2 has waited (\d+) s .* phase train, .* file {victim}\n"
    eventually(lambda: len(re.findall(line, running.stderr)) > 1, 40)
    first_s, second_s = map(int, re.findall(line, running.stderr)[:2])
    assert first_s < 10 < second_s
    running.process.terminate()
    saved(running.finish(60), "interrupted")
