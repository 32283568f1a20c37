"""Sweeps, searches, mixes and suites of a loader, on a real cluster."""

import json
import os
from pathlib import Path

import pytest

import raydlio
from tests.support.page_cache import cached, require_page_cache
from tests.support.tools import library

WATCHFUL = """
import json, os, pathlib
from raydlio.storage.page_cache import cached_share

PLACE = {name: os.environ[name] for name in ("RANK", "WORLD_SIZE", "LOCAL_RANK", "MASTER_PORT")}

def batches(rank, world_size, epoch, scale=0, token=""):
    paths = sorted(pathlib.Path(os.environ["RAYDLIO_DATA_DIR"]).iterdir())[rank::world_size]
    warm = 0
    for path in paths:
        with open(path, "rb") as file:
            warm += cached_share(file.fileno(), 8192) > 0
    with open("calls", "a") as log:
        print(json.dumps({**PLACE, "epoch": epoch, "scale": scale, "warm": warm}), file=log)
    return map(pathlib.Path.read_bytes, paths)

def leaky(rank, world_size, epoch, token):
    yield 1
    raise PermissionError(f"{token} is refused")

hidden = lambda rank, world_size, epoch, depth=1: [0] * 9
"""
DISTRIBUTED = """
import os
import torch
import torch.distributed as dist

dist.init_process_group("gloo")

def batches(rank, world_size, epoch, job):
    with open("ports", "a") as log:
        print(os.environ["MASTER_PORT"], file=log)
    while True:
        total = torch.tensor(job * (rank + 1))
        dist.all_reduce(total)
        assert (dist.get_rank(), total.item()) == (rank, job * sum(range(world_size + 1)))
        yield total
"""
QUICK = {"step_time": 0.01, "probe": False, "progress": False}
GLOO = {"env": {"GLOO_SOCKET_IFNAME": "lo"}}
SECRET = "sesame-sesame"


@pytest.fixture
def files(cluster, tmp_path):
    """Of no format that raydlio reads, and in the cache."""
    require_page_cache(tmp_path)
    Path("mine.py").write_text(WATCHFUL)
    os.mkdir("data")
    for path in (paths := [Path(f"data/{number}.lance") for number in range(40)]):
        path.write_bytes(os.urandom(8192))
    return paths


def calls():
    return [json.loads(line) for line in Path("calls").read_text().splitlines()]


def test_no_trial_or_epoch_finds_the_cache_warm(files):
    given = {"loader": "mine.py:batches", "data_dir": "data", "num_accelerators": 2, **QUICK}
    done = raydlio.sweep(
        settings={"loader.scale": ["0.5", "none"]}, loader_args={"token": SECRET}, **given
    )
    assert not cached(files)
    result = raydlio.run(steps=9, params={"train.epochs": 2}, env={"LOCAL_RANK": "7"}, **given)
    assert not cached(files)
    assert [(call["epoch"], call["scale"], call["warm"]) for call in calls()[::2]] == [
        (0, 0.5, 0),
        (1, None, 0),
        (0, 0, 0),
        (1, 0, 0),
    ]
    assert not any(call["warm"] for call in calls())
    assert [call["LOCAL_RANK"] == "7" for call in calls()] == [False] * 4 + [True] * 4
    assert {(call["RANK"], call["WORLD_SIZE"]) for call in calls()} == {("0", "2"), ("1", "2")}
    assert ["metadata_warmed" in str(each.warnings) for each in (done, result)] == [True, False]
    assert done.loader_arguments["token"] == "***"
    assert not any(SECRET.encode() in path.read_bytes() for path in Path().glob("results/**/*.*"))


def test_the_ranks_refuse_an_argument_and_mask_a_secret(files):
    given = {"num_accelerators": 1, "steps": 5, **QUICK}
    with pytest.raises(raydlio.UsageError, match="takes no argument width") as refused:
        raydlio.run(loader="mine.py:hidden", loader_args={"width": 2}, **given)
    assert refused.value.hint == "It takes: depth."
    with pytest.raises(raydlio.RunError, match=r"\*\*\* is refused") as failed:
        raydlio.run(loader="mine.py:leaky", loader_args={"token": SECRET}, **given)
    assert SECRET not in json.dumps(failed.value.result.to_dict())


def test_code_for_torchrun_runs_over_several_epochs(cluster):
    library("torch")
    Path("mine.py").write_text(DISTRIBUTED)
    given = {"loader_args": {"job": 1}, "steps": 3, "params": {"train.epochs": 2}}
    result = raydlio.run(loader="mine.py:batches", num_accelerators=2, **given, **QUICK, **GLOO)
    assert result.train.steps_by_rank == (6, 6)


@pytest.mark.slow
def test_a_search_starts_a_process_group_for_each_trial(cluster):
    library("torch")
    Path("mine.py").write_text(DISTRIBUTED)
    given = {"loader_args": {"job": 1}, "params": {"metric.au": 1e-6}, "max_accelerators": 3}
    given["trial_seconds"] = 0.3
    found = raydlio.find_max(loader="mine.py:batches", **given, **QUICK, **GLOO)
    assert (found.max_accelerators, found.confirmed) == (3, True)


@pytest.mark.slow
def test_two_loaders_in_a_mix_have_a_process_group_each(cluster):
    library("torch")
    Path("mine.py").write_text(DISTRIBUTED)
    job = (
        "kind: training, loader: 'mine.py:batches', steps: 40, step_time: 0.05, num_accelerators: 2"
    )
    jobs = (f"{{name: j{n}, {job}, loader_args: {{job: {n}}}}}" for n in (1, 2))
    Path("mix.yaml").write_text(f"jobs: [{', '.join(jobs)}]")
    done = raydlio.mix("mix.yaml", progress=False, **GLOO)
    assert all(job.alone["au_percent"] and job.together["au_percent"] for job in done.jobs)
    assert len(set(Path("ports").read_text().split()[-4:])) == 2


@pytest.mark.slow
def test_a_suite_runs_and_searches_a_loader(files):
    job = "loader: 'mine.py:batches', data_dir: data, step_time: 0.01, params: {metric.au: 1e-6}"
    Path("suite.yaml").write_text(
        f"jobs: [{{kind: training, steps: 9, {job}}},"
        f" {{kind: find-max, max_accelerators: 1, {job}}}]"
    )
    done = raydlio.suite(file="suite.yaml", time_budget="40s", progress=False)
    assert [part.status for part in done.parts] == ["completed"] * 2
    assert sorted(Path("data").iterdir()) == sorted(files)
    assert not any(call["warm"] for call in calls())
