"""A mix and a suite on the user's own data, which they only read. Threads stand in for ranks."""

import os
from pathlib import Path
from unittest.mock import patch

import numpy as np
import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.kinds.training.driver import Training
from tests.support import jobs

OWN = "data_dir: mine, batch_size: 2, step_time: 0.002, probe: false, params: {metric.au: 1e-6}"
TRAIN = f"{{name: Train, kind: training, {OWN}}}"
SEARCH = f"{{name: Search, kind: find-max, max_accelerators: 2, {OWN}}}"
LOAD = "{name: Load, kind: model-load, model: llama3-8b, scale: 0.0001, probe: false}"


def state():
    paths = (Path("mine"), *Path("mine").rglob("*"))
    return {path: (path.stat().st_mtime_ns, path.stat().st_size) for path in paths}


@pytest.fixture(autouse=True)
def mine(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    os.mkdir("mine")
    for number in range(40):
        np.save(f"mine/{number}.npy", np.zeros(4096, np.uint8))
    before = state()
    with jobs.without_ray():
        yield
    assert state() == before


def listed(*entries):
    Path("jobs.yaml").write_text(f"jobs: [{', '.join(entries)}]")
    return "jobs.yaml"


def test_a_suite_that_only_reads_needs_no_folder_and_counts_no_space():
    done = raydlio.suite(file=listed(TRAIN, SEARCH), keep_data=True)
    train, search = done.parts
    assert (train.runs, search.limited_by) == (1, "max_accelerators")
    assert (done.peak_bytes, done.work_dir, done.data_dir) == (0, "", os.path.abspath("mine"))
    assert train.data_bytes == pytest.approx(40 * 4096, rel=0.1)
    assert sorted(os.listdir()) == ["jobs.yaml", "mine", "results"]


def test_a_suite_with_own_data_is_planned_and_resumed(capsys):
    words = ["suite", "--file", listed(LOAD, TRAIN), "--data-dir", "bench"]
    assert main([*words, "--what-if"]) == 0
    assert f"only read  your data in {os.path.abspath('mine')}" in capsys.readouterr().out
    with patch.object(Training, "measure", side_effect=raydlio.RunError("it broke")):
        assert main(words) == 1
    done = raydlio.suite(file="jobs.yaml", data_dir="bench", resume=True)
    assert [run.name for run in done.runs] == ["Load", "Train"]
    assert done.peak_bytes == done.parts[0].data_bytes and not Path("bench").exists()


def test_an_epoch_that_is_too_long_for_its_part_is_cut():
    file = listed(TRAIN.replace("0.002", "0.5"))
    stopped = patch.object(Training, "measure", autospec=True, side_effect=KeyboardInterrupt)
    with stopped as measure, pytest.raises(raydlio.Interrupted):
        raydlio.suite(file=file, time_budget=10)
    assert measure.call_args.args[0].plan.steps_per_epoch == 5


@pytest.mark.parametrize(
    ("entries", "given", "said"),
    [
        ([TRAIN], {"results_dir": "mine/results"}, "results would go to .* inside the data"),
        ([TRAIN, LOAD], {"data_dir": "mine"}, "would write in .* the data that Train reads"),
        ([TRAIN, LOAD], {}, "--data-dir is missing"),
        ([TRAIN.replace("batch_size: 2,", "")], {}, "line 1: the job Train: .* needs --batch-size"),
        ([TRAIN.replace("metric.au: 1e-6", "workflow.generate_data: true")], {}, "would write"),
        ([TRAIN.replace("mine", "absent")], {}, "line 1: the job Train: .*absent"),
    ],
)
def test_a_suite_refuses_what_would_touch_the_data_or_cannot_read_it(entries, given, said):
    with pytest.raises(raydlio.UsageError, match=said):
        raydlio.suite(file=listed(*entries), **given)


def test_a_mix_reads_own_data():
    train = TRAIN.replace("training,", "training, num_accelerators: 1,")
    file = listed(train, train.replace("Train", "Other"))
    assert all("au_percent" in job.alone for job in raydlio.mix(file).jobs)
    with pytest.raises(raydlio.UsageError, match="inside the data"):
        raydlio.mix(file, results_dir="mine/results")
