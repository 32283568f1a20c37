"""Planning a suite within its budgets, and running one."""

import json
import re
import signal
import sys
from functools import partial
from pathlib import Path
from unittest.mock import patch

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.config.command_line import command_line
from raydlio.kinds.model_load.driver import ModelLoad
from raydlio.studies.suite.plan import plan_parts, read_suite, space_for
from raydlio.studies.suite.settings import SuiteSettings
from raydlio.units import GIB, MIB
from tests.support import jobs
from tests.support.storages import mounted

SUITE = """\
jobs:
  - {name: Train, kind: find-max, model: retinanet, accelerator_type: b200, max_accelerators: 1,
     trial_seconds: 0.5, probe: false, share: 2}
  - {name: Save, kind: checkpoint, model: llama3-8b, num_processes: 1, probe: false}
"""
SAVE = "checkpoint, model: llama3-8b, num_processes: 1"


@pytest.mark.parametrize("space", [64 * MIB, GIB, 500 * GIB])
@pytest.mark.parametrize("time", ["2m", "1h"])
def test_the_plan_fits_both_budgets(space, time):
    plan = raydlio.plan_suite(data_dir="s3://b/p", time_budget=time, space_budget=space)
    assert sum(part.seconds for part in plan.parts) == pytest.approx(plan.time_budget_s)
    assert all(0 < part.estimated_bytes <= space for part in plan.parts)
    is_shrunk = any("1/" in text and text.startswith("Large files") for text in plan.cautions)
    assert is_shrunk == ((space, time) != (500 * GIB, "1h"))


def test_kept_data_fits_the_budget_in_sum(capsys):
    words = "suite --data-dir s3://b/p --space-budget 1GiB --keep-data --what-if --json"
    assert main(words.split()) == 0
    plan = json.loads(capsys.readouterr().out)
    assert sum(part["estimated_bytes"] for part in plan["parts"]) <= GIB
    assert plan["space_budget_bytes"] == GIB


@pytest.fixture
def part_of(tmp_path):
    def part_of(keys, space=500 * GIB):
        (file := tmp_path / "suite.yaml").write_text(f"jobs: [{{{keys}}}]")
        return plan_parts(read_suite(file), SuiteSettings(data_dir="/d", time_budget=60), space)[1][
            0
        ]

    return part_of


def test_a_jobs_own_step_time_shrinks_with_its_samples(part_of):
    part = part_of("kind: find-max, model: unet3d, step_time: 8, batch_size: 2, share: ~", 64 * MIB)
    fitted, whole = part.settings.chosen, raydlio.Workload.preset("unet3d")
    divisor = whole.dataset.record_length_bytes // fitted.dataset.record_length_bytes
    assert divisor > 1
    assert fitted.train.computation_time.mean_s == 8 / divisor
    assert fitted.reader.batch_size == 2


def test_samples_of_a_given_shape_are_not_called_shrunk(part_of):
    assert not part_of("kind: find-max, model: flux, accelerator_type: b200").warnings


@pytest.mark.parametrize(
    ("job", "key"),
    [
        ("kind: training, model: unet3d", "num_accelerators"),
        ("kind: kvcache, model: llama3.1-8b", "num_accelerators"),
        ("kind: checkpoint, model: llama3-70b, params: {checkpoint.scale: 0.01}", "num_processes"),
    ],
)
def test_the_counts_of_a_jobs_hosts_size_it(part_of, job, key):
    by_hosts, by_key = part_of(f"{job}, hosts: 'a:2,b:2'"), part_of(f"{job}, {key}: 4")
    assert by_hosts.data_bytes == by_key.data_bytes != part_of(f"{job}, {key}: 1").data_bytes


def test_the_command_that_repeats_a_suite_has_all_that_shapes_it():
    line = command_line(
        "suite",
        SuiteSettings(data_dir="/d", time_budget=300, keep_data=True, node_selector={"rack": "!a"}),
    )
    assert line == (
        "raydlio suite --data-dir /d --time-budget 5m --keep-data --node-selector 'rack=!a'"
    )


def test_the_free_space_bounds_the_budget():
    assert [space_for(None, 100), space_for(1000, 100), space_for(10, 100)] == [50, 90, 10]
    assert space_for(None, None) == 500 * GIB


@pytest.mark.parametrize(
    ("old", "new", "arguments", "said"),
    [
        ("", "", {"time_budget": "soon"}, "--time-budget must be .* such as 90s"),
        ("", "", {"time_budget": "5s"}, "too short for 2 parts"),
        ("", "", {"space_budget": "1KiB"}, "Train: it needs .* may use 1 KiB"),
        ("share: 2", "share: -1", {}, "line 3: share must be above 0"),
        ("share: 2", "share: 0", {}, "line 3: share must be above 0"),
        ("share: 2", "share: 2, Share: 3", {}, "line 3: share is given twice"),
        ("num_processes: 1", "num_processes: 0", {}, "line 4: .*num_processes must be at least 1"),
        ("num_processes: 1", "num_checkpoints_write: 0", {}, "line 4: .*saves no checkpoint"),
        (SAVE, "training, model: unet3d, loader: 'a:b'", {}, "line 4: .*a suite cannot keep"),
        (SAVE, "training, model: unet3d, params: {workflow.checkpoint: true}", {}, "cannot keep"),
        (
            f"{SAVE}, probe: false",
            "kvcache, model: llama3.1-8b, capacity: much",
            {},
            "line 4: .*capacity",
        ),
        ("share: 2", "data_dir: /x", {}, "line 3: the suite chooses data_dir"),
        (
            "probe: false}",
            "params: {checkpoint.scale: 1}}",
            {"space_budget": "1G"},
            "Save: it needs",
        ),
        ("num_processes: 1", "num_checkpoints_read: 9", {}, "line 4: .*cannot load 9 checkpoints"),
        ("", "", {"resume": True}, "no such file or folder"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(tmp_path, old, new, arguments, said):
    (file := tmp_path / "suite.yaml").write_text(SUITE.replace(old, new))
    with pytest.raises(raydlio.UsageError, match=said):
        raydlio.suite(data_dir=tmp_path / "d", file=file, results_dir=tmp_path / "r", **arguments)
    assert list(tmp_path.iterdir()) == [file]


def test_a_suite_survives_ctrl_c_and_a_failed_part_and_leaves_nothing(cluster, start, tmp_path):
    (data := tmp_path / "data").mkdir()
    (data / "mine.txt").write_text("keep")
    broken = SUITE.replace("num_processes: 1", "num_processes: 1, hosts: absent")
    (tmp_path / "s.yaml").write_text(broken)
    line = "suite --data-dir data/new --file s.yaml --space-budget 64MiB --hosts h1 --json"
    words = line.split()

    running = start(*words, "--time-budget", "10m", "--label", "a disk")
    running.wait_for("Train: trial 1")
    (saved,) = (tmp_path / "results").glob("*/result.json")
    for line in (["clean", data], [*words, "--time-budget", "10m", "--resume"]):
        refused = start(*line).finish()
        assert refused.status == 2
        assert re.search(
            rf"in use by `raydlio \S+` .*process {running.process.pid}", refused.stderr
        )
    assert "in use by `raydlio suite`" in refused.stderr
    assert list((tmp_path / "results").iterdir()) == [saved.parent]
    running.process.send_signal(signal.SIGINT)
    assert (running.finish().status, list(data.iterdir())) == (130, [data / "mine.txt"])

    # The first run of a part may take half of the later parts' time too.
    words += ["--time-budget", "45s", "--resume", "--keep-data"]
    failed = start(*words).finish()
    assert [part["status"] for part in failed.json["parts"]] == ["completed", "failed"]
    assert failed.status == 1
    (note := Path(failed.json["work_dir"], "save/notes.txt")).parent.mkdir(exist_ok=True)
    note.write_text("why it failed")
    assert re.search("Save failed: .*absent", failed.stderr)

    (tmp_path / "s.yaml").write_text(SUITE)
    done = start(*words).finish()
    assert (done.status, "Train: trial" in done.stderr) == (0, False), done.stderr
    result = raydlio.load_result(done.json["results_path"], expect=raydlio.Suite)
    assert (result.label, len(list((tmp_path / "results").iterdir()))) == ("a disk", 1)
    assert {raydlio.load_result(run.results_path).kind for run in result.runs} == {
        "find-max",
        "checkpoint",
    }
    kept = sum(path.stat().st_size for path in data.rglob("*.pt"))
    assert 0 < kept <= 64 * MIB
    assert result.peak_bytes == sum(part.data_bytes for part in result.parts)
    assert raydlio.load_result(tmp_path / "results").results_path == result.results_path
    made = raydlio.report(tmp_path / "results")
    assert (made.results, "that it does not count" in made.notes[0]) == (
        (result.results_path,),
        True,
    )
    assert note.read_text() == "why it failed"
    assert raydlio.clean(data, what_if=True, progress=False).other_files == 2
    note.unlink()
    assert raydlio.clean(data, progress=False).other_files == 1
    assert not list(data.rglob("raydlio-suite-*"))


def test_repeated_runs_give_a_mean_and_an_interval(cluster, raydlio_cli):
    words = "checkpoint -m llama3-8b -np 1 -cf ckpt -ncw 1 -ncr 0 --repeat 2 --json --label x -p"
    done = raydlio_cli(
        *words.split(), "checkpoint.scale=1e-4", "checkpoint.time_between_checkpoints=0"
    )
    assert done.status == 0, done.stderr
    rates = [
        raydlio.load_result(r["results_path"]).checkpoint.save_bytes_per_s
        for r in done.json["runs"]
    ]
    score, stall = done.json["summary"]["scores"]
    assert stall["mean"] > 0
    assert (score["values"], score["mean"]) == (rates, pytest.approx(sum(rates) / 2))
    assert score["high"] - score["mean"] == pytest.approx(12.706 * abs(rates[0] - rates[1]) / 2)
    assert len(raydlio.report(done.json["results_path"]).results) == 1


def test_any_callable_can_be_repeated(cluster):
    small = {"checkpoint.scale": 1e-4, "checkpoint.time_between_checkpoints": 0}
    workload = raydlio.Workload.preset("llama3-8b").override(small)
    verb = partial(raydlio.checkpoint, workload, num_processes=1, num_checkpoints_write=1)
    done = raydlio.repeat(1, verb, checkpoint_folder="ckpt", num_checkpoints_read=0, probe=False)
    assert [run.status for run in done.runs] == ["completed"]


@pytest.mark.parametrize(
    ("old", "new", "changes", "again"),
    [
        ("", "", {}, []),
        ("0.00001", "0.00002", {}, ["save"]),
        ("", "", {"time_budget": "600s", "space_budget": GIB}, []),
        ("", "", {"time_budget": "11m"}, ["save"]),
        ("", "", {"space_budget": "2GiB"}, ["save"]),
        ("", "", {"label": "another array"}, ["save"]),
    ],
)
def test_a_resumed_suite_runs_a_changed_part_again(tmp_path, old, new, changes, again):
    (file := tmp_path / "suite.yaml").write_text(jobs.SUITE)
    broken = patch.object(ModelLoad, "measure", side_effect=raydlio.RunError("the storage is gone"))
    given = {"data_dir": tmp_path / "data", "file": file, "results_dir": tmp_path / "results"}
    given |= {"time_budget": "10m", "space_budget": "1GiB", "label": "an array"}
    with jobs.without_ray():
        with broken, pytest.raises(raydlio.RunError, match="load did not complete") as failed:
            raydlio.suite(**given)
        file.write_text(jobs.SUITE.replace(old, new))
        done = raydlio.suite(resume=True, **given | changes)
    before = {run.results_path for run in failed.value.result.runs}
    assert [run.name for run in done.runs if run.results_path not in before] == [*again, "load"]
    assert [run.name for run in done.runs] == ["save", "load"]


@pytest.mark.parametrize("is_stopped", [False, True])
def test_a_mount_that_hangs_ends_a_suite_that_says_what_it_left(
    cluster, start, tmp_path, is_stopped
):
    (tmp_path / "files").mkdir()
    (tmp_path / "s.yaml").write_text(jobs.SUITE)
    view = (sys.executable, "-m", "tests.support.fuse_views", "hanging", tmp_path / "files")
    with mounted(*view) as point:
        words = f"--file s.yaml --time-budget 2m --hosts h1 --json --data-dir {point}"
        running = start("suite", *words.split(), "--stall-timeout", 900 if is_stopped else 3)
        if is_stopped:
            running.wait_for("s for storage")
            running.process.send_signal(signal.SIGTERM)
        done = running.finish(100)
    result = raydlio.load_result(done.json["results_path"])
    assert (done.status, result.status) == ((130, "interrupted") if is_stopped else (1, "failed"))
    assert is_stopped or "stalled" in result.error.message + result.parts[0].answer
    assert f"`raydlio clean {result.work_dir}` removes" in result.warnings[-1].message
