"""Each built-in kind in the studies that once served only training. Threads stand in for ranks."""

import json
import time
from dataclasses import replace
from pathlib import Path
from unittest.mock import Mock

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.kinds.model_load.driver import ModelLoad
from raydlio.kinds.training.driver import Training
from raydlio.results.kinds import view_of
from raydlio.units import MIB
from tests.support import jobs
from tests.support.checkpoints import small
from tests.support.workloads import tiny

MODEL = {"model": "llama3-8b", "model_dir": "m", "scale": 1e-4, "probe": False}
CACHE = {"model": "tiny-1b", "cache_dir": "c", "scale": 0.001, "prefill_rate": 1e6}


@pytest.fixture(autouse=True)
def threads_for_ranks(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with jobs.without_ray():
        yield


def trials_of(sweep):
    return [raydlio.load_result(trial.results_path) for trial in sweep.trials]


def test_checkpoints_are_swept_over_a_setting_and_a_workload_key():
    values = {"num_processes": ["1", 2], "checkpoint.scale": [0.01, "0.02"]}
    done = raydlio.sweep(small(), values, checkpoint_folder="c", num_processes=9, probe=False)
    ran = [(each.plan.ranks, each.plan.scale) for each in trials_of(done)]
    assert ran == [(1, 0.01), (1, 0.02), (2, 0.01), (2, 0.02)]
    assert [tuple(trial.settings.values()) for trial in done.trials] == ran
    assert raydlio.load_result(done.results_path) == done


def test_a_required_setting_can_come_from_the_sweep_alone():
    done = raydlio.sweep(
        kind="kvcache",
        settings={"model": ["tiny-1b", "mistral-7b"]},
        **CACHE | {"model": None, "num_accelerators": 1, "duration": 0.1, "rate": 20},
    )
    assert [each.model for each in trials_of(done)] == ["tiny-1b", "mistral-7b"]


def test_a_swept_key_wins_over_the_setting_that_is_short_for_it():
    given = {"data_dir": "null://", "num_accelerators": 1, "trial_seconds": 0.01, "probe": False}
    done = raydlio.sweep(tiny(), {"reader.batch_size": [1, 2]}, batch_size=3, **given)
    assert [each.plan.batch_size for each in trials_of(done)] == [1, 2]


def test_a_sweeps_workload_is_that_of_its_best_trial():
    given = {"data_dir": "null://", "num_accelerators": 1, "trial_seconds": 0.01, "probe": False}
    done = raydlio.sweep(
        tiny(), {"step_time": [0.2, 0.002]}, steps=6, params={"metric.au": 0.01}, **given
    )
    assert (done.best, done.workload["train"]["computation_time"]) == (1, 0.002)


def test_training_is_swept_over_the_hosts():
    given = {"data_dir": "null://", "trial_seconds": 0.01, "probe": False}
    done = raydlio.sweep(tiny(), {"num_client_hosts": [1, 2]}, accelerators_per_host=1, **given)
    assert [trial.accelerators for trial in done.trials] == [1, 2]


def test_the_most_replicas_are_found(monkeypatch):
    """Each replica is made to add a second, as on storage of a fixed bandwidth."""
    result = ModelLoad.result

    def planted(job, *given):
        made = result(job, *given)
        return replace(made, model_load=replace(made.model_load, ready_s=job.plan.replicas))

    monkeypatch.setattr(ModelLoad, "result", planted)
    done = raydlio.find_max(ready_within="3.5s", **MODEL)
    assert (done.of, done.max_load, done.confirmed) == ("model-load", 3, True)
    assert not list(Path("m").glob("*.safetensors"))


def test_a_suite_searches_a_cache_and_a_model(tmp_path):
    (tmp_path / "s.yaml").write_text(
        "jobs:\n"
        "- {name: a, kind: find-max, model: tiny-1b, scale: 0.001, prefill_rate: 1e6, ttft: 1h,\n"
        "   trial_seconds: 0.3, max_load: 1}\n"
        "- {name: b, kind: find-max, of: model-load, model: llama3-8b, ready_within: 100h,\n"
        "   max_load: 1, probe: false}\n"
    )
    done = raydlio.suite(data_dir="d", file="s.yaml", space_budget="16MiB")
    cache, model = done.parts
    assert (cache.kind, cache.limited_by, model.kind) == (
        "find-max-rate",
        "max_load",
        "find-max-load",
    )
    assert cache.data_bytes < MIB < done.plan.parts[0].estimated_bytes
    assert "a time to ready of 5.94 min" in model.answer  # Shrunk with the model, by 0.00099.
    assert "Limit: the highest load allowed" in Path(raydlio.report(done).html_path).read_text()


def test_a_study_is_saved_before_each_further_run():
    seen = []

    class Watcher(raydlio.Observer):
        def note(self, text):
            if text.startswith("trial 2: loading"):
                (saved,) = Path("results").glob("*/search.json")
                seen.append(json.loads(saved.read_text()))

    raydlio.sweep(settings={"concurrency": [1, 2]}, progress=Watcher(), **MODEL)
    assert [(each["status"], len(each["trials"]), each["best"]) for each in seen] == [
        ("interrupted", 1, None)
    ]


def test_jobs_of_a_mix_are_timed_only_once_all_are_prepared(tmp_path, monkeypatch):
    events, steps = (
        [],
        {name: getattr(ModelLoad, name) for name in ("prepare", "measure", "follow_up")},
    )

    def noted(name):
        def step(job, group):
            time.sleep(0.2 * job.location.endswith("slow"))
            steps[name](job, group)
            events.append(name)

        return step

    for name in steps:
        monkeypatch.setattr(ModelLoad, name, noted(name))
    job = "kind: model-load, model: llama3-8b, scale: 0.0001, probe: false, model_dir:"
    (tmp_path / "m.yaml").write_text(f"jobs: [{{name: a, {job} quick}}, {{name: b, {job} slow}}]")
    raydlio.mix("m.yaml")
    assert events[6:] == ["prepare"] * 2 + ["measure"] * 2 + ["follow_up"] * 2


def test_a_sweep_of_a_checkpoints_reader_is_judged_by_its_loads():
    given = {"checkpoint_folder": "c", "num_processes": 1, "probe": False}
    workload = small({"checkpoint.scale": 0.01})
    assert (
        "Checkpoint load"
        in raydlio.sweep(workload, {"reader.read_threads": [1, 2]}, **given).summary
    )
    saves_only = raydlio.sweep(
        workload, {"reader.read_threads": [1]}, num_checkpoints_read=0, **given
    )
    assert saves_only.best is None


def test_a_cache_that_falls_short_says_why(capsys):
    """No storage beats a prefill of this speed."""
    line = "kvcache -m tiny-1b --cache-dir c -na 1 --scale 0.001 --prefill-rate 1e9 --rate 100"
    assert main([*line.split(), "--duration", "1", "--strict"]) == 3
    assert "fails this: reading was slower than recomputing" in capsys.readouterr().err


def test_an_interrupted_run_with_no_step_says_that_it_was_interrupted(monkeypatch):
    monkeypatch.setattr(Training, "measure", Mock(side_effect=KeyboardInterrupt))
    with pytest.raises(raydlio.Interrupted) as ended:
        raydlio.run(tiny(), data_dir="null://", num_accelerators=1)
    assert view_of(ended.value.result).verdict.headline.startswith("INTERRUPTED")
