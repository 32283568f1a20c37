"""The command that a result records. A real shell splits it, and the real parser reads it."""

import functools
import json
import os
import random
import subprocess
from dataclasses import MISSING, replace
from pathlib import Path
from typing import get_args

import pytest

import raydlio
from raydlio.cli.main import build_parser, main
from raydlio.config.flags import given_flags
from raydlio.config.parsing.scalars import base_and_marks
from raydlio.config.value_types import Range
from raydlio.errors import UsageError
from raydlio.kinds.training.kind import TRAINING
from raydlio.kinds.training.settings import TrainingSettings
from raydlio.launch.selector import parse_selector
from raydlio.results.kinds import view_of
from raydlio.runner.benchmark import find_benchmark, settings_for
from tests.support import jobs
from tests.support.checkpoints import small
from tests.support.results import stored
from tests.support.workloads import save, tiny, write_dataset

TEXTS = ["a b", "it's", '"q"', "$(touch x)", "`id`; #", "-d", "--json", "é\\n*", "a\nb", "!~", "%s"]
PARAMS = {
    "dataset.record_length_bytes": [4096, "3MiB", 1001],
    "train.computation_time": [0.1, "1e-5"],
    "reader.odirect": [True, "no"],
    "dataset.record_dims": [[3, 4], "5,6"],
    "dataset.data_folder": ["a b", "it's", "$HOME/x"],
    "Data_Reader.read_threads": [7],
}
SECRET = "hunter2hunter2"
CACHE = {"model": "tiny-1b", "cache_dir": "c", "scale": 0.001, "prefill_rate": 1e6, "probe": False}
parser = functools.cache(build_parser)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words_of(command, **variables):
    assert command
    script = f"raydlio() {{ printf '%s\\0' \"$@\"; }}; {command}"
    done = subprocess.run(["sh", "-c", script], capture_output=True, env=variables, check=True)
    return os.fsdecode(done.stdout).split("\0")[:-1]


def pasted(command, kind=TRAINING, searching=False, **variables):
    arguments = parser().parse_words(words_of(command, **variables))
    assert getattr(arguments, "kind", kind.name) == kind.name
    return settings_for(kind, given_flags(arguments, kind.model(searching)), searching=searching)


def any_value(each, chance):
    text = chance.choice(TEXTS)
    special = {
        "model": ["llama3-8b"],
        "params": [{key: chance.choice(PARAMS[key]) for key in chance.sample(list(PARAMS), 3)}],
        "loader": ["a.b:c", "/my dir/x.py:f"],
        "loader_args": [{"n": 8, "s": "8", "t": text, "l": [1, "a"], "m": {"k": None}, "f": 0.5}],
        "hosts": ["a:2,b", ["a", "b"]],
        "node_selector": ["a=b", ["a=b", "c!=d"], {"a": "!b"}],
        "env": [["A", "B"]],
        "meta": [{"-k": text}, [f"k={text}", "auth_key=shown anyway"]],
        "tests": ["read,write", ["read", "write"]],
        "require": ["read=1GiB/s", {"read": "5GB/s"}],
        "block_size": [4096, "3MiB"],
    }
    base, marks = base_and_marks(each.scalar)
    if each.name in special:
        return chance.choice(special[each.name])
    if each.is_place:
        return chance.choice([f"/{text}", Path("/d") / text, "s3://b/key=12345678", "null://"])
    if base is bool:
        return chance.random() < 0.5
    if base in (int, float):
        (limits,) = (mark for mark in marks if isinstance(mark, Range))
        number = chance.choice([chance.random(), 10 ** chance.uniform(-6, 13), 2**22, 7200, 10**9])
        return base(min(max(number, limits.ge or 1e-7), limits.le))
    return chance.choice(get_args(each.scalar)) if each.scalar else text


def meaning(settings):
    """Its values, where several spellings mean the same."""
    values = {
        k: os.fspath(v) if isinstance(v, Path) else v for k, v in settings.as_keywords().items()
    }
    for name in ("cancel", "progress", "results_dir", "tests", "require"):
        values.pop(name, None)
    if "params" in values:
        values["params"] = raydlio.Workload().override(settings.given_params)
    hosts = [settings.hosts] if isinstance(settings.hosts, str) else settings.hosts
    same = ("loader_arguments", "chosen_tests", "requirements", "meta_pairs")
    return values | {
        "hosts": hosts,
        "node_selector": parse_selector(settings.node_selector),
        "env": list(settings.env),
        "meta": [getattr(settings, name, None) for name in same],
        "loader_args": None,
    }


@pytest.mark.parametrize(
    ("name", "searching"),
    [
        *((name, False) for name in ("training", "checkpoint", "kvcache", "model-load", "io")),
        *((name, True) for name in ("training", "kvcache", "model-load")),
    ],
)
def test_any_settings_come_back_from_their_command(name, searching):
    kind, chance = find_benchmark(name), random.Random(29)
    options = [each for each in kind.model(searching).options().values() if each.flags]
    unused, checked = {each.name for each in options}, 0
    while checked < 150:
        chosen = (each for each in options if each.default is MISSING or chance.random() < 0.2)
        given = {each.name: any_value(each, chance) for each in chosen}
        try:
            settings = settings_for(kind, given, searching=searching)
        except UsageError:
            continue
        command = kind.command_line(settings, searching=searching)
        assert meaning(pasted(command, kind, searching)) == meaning(settings), command
        unused, checked = unused - given.keys(), checked + 1
    assert len(unused) <= 1, unused  # Such as one that goes only with two others.
    assert not Path("x").exists()


def test_a_command_reads_as_a_user_would_write_it(tmp_path):
    io = find_benchmark("io")
    settings = settings_for(io, {"data_dir": "d", "block_size": 2**22, "duration": 120})
    command = f"raydlio io --data-dir {tmp_path}/d --block-size 4MiB --duration 2m"
    assert io.command_line(settings) == command


def workloads(folder):
    preset = raydlio.Workload.preset("unet3d", "a100")
    uniform = {"train.computation_time": {"type": "uniform", "min": 0.1, "max": 0.2}}
    (folder / "w").mkdir()
    (folder / "w" / "w.yaml").write_text("dataset: {data_folder: near}\ntrain: {epochs: 1}")
    yield from (preset, preset.override(uniform), tiny(), tiny().override(uniform), small())
    yield preset.override(uniform).override({"train.computation_time": 3})
    spread = raydlio.Workload.preset("unet3d").override({"train.computation_time_stdev": 0.1})
    yield from (spread, spread.override({"train.computation_time": 2}))
    yield replace(preset, reader=replace(preset.reader, batch_size=5))
    yield replace(tiny(), train=replace(tiny().train, epochs=9))
    yield raydlio.Workload.from_dict(raydlio.Workload.preset("dlrm").to_dict())
    yield raydlio.Workload.from_file(folder / "w" / "w.yaml")


def test_a_workload_that_a_script_made_comes_back_whole(tmp_path):
    for workload in workloads(tmp_path):
        settings = TrainingSettings(workload, params={"reader.read_threads": 3}, batch_size=2)
        again = pasted(TRAINING.command_line(settings))
        assert again.data == settings.data
        assert again.chosen.preset_name == workload.preset_name
        folder = {"dataset.data_folder": "."}
        assert again.chosen.override(folder) == settings.chosen.override(folder)


@pytest.mark.parametrize(
    "given",
    [
        {"env": {"A": SECRET}},
        {"env": [f"A={SECRET}"]},
        {"params": {"storage": {"storage_options": {"secret_access_key": SECRET}}}},
        {"params": [f"++workload.storage.storage_options.access_key_id={SECRET}"]},
        {"params": {"hydra.password": SECRET}},
        {"params": {"storage.storage_options.endpoint_url": f"http://h/?sig={SECRET}"}},
        {"workload": tiny(storage={"storage_options": {"secret_access_key": SECRET}})},
        {"workload": tiny().override({"storage.storage_options.secret_access_key": SECRET})},
        {"workload": tiny(storage={"storage_options": {"endpoint_url": f"http://h?a={SECRET}"}})},
        {"config": json.dumps({"storage.storage_options.secret_access_key": SECRET})},
        {"loader": "a:b", "loader_args": [f"hf_token={SECRET}"]},
        {"loader": "a:b", "loader_args": {"options": {"password": SECRET}}},
        {"loader": "a:b", "loader_args": {"url": f"https://me:{SECRET}@h/d"}},
        {"loader": "a:b", "loader_args": {"dsn": f"host=db user=u password={SECRET} port=1"}},
        {"loader": "a:b", "loader_args": {"headers": f"Authorization: Bearer {SECRET}"}},
        {"address": f"http://me:{SECRET}@head:8265"},
        {"data_dir": f"s3://me:{SECRET}@bucket/d"},
    ],
)
def test_no_secret_reaches_a_command(given):
    command = TRAINING.command_line(TrainingSettings(**given))
    assert command.startswith("raydlio run")
    assert SECRET not in command


def test_the_shell_asks_for_a_secret_that_the_command_needs():
    settings = TrainingSettings(loader="a:b", loader_args={"hf_token": SECRET})
    command = TRAINING.command_line(settings)
    assert pasted(command, RAYDLIO_HF_TOKEN=SECRET).loader_arguments == {"hf_token": SECRET}
    with pytest.raises(subprocess.CalledProcessError) as stopped:
        words_of(command)
    assert b"RAYDLIO_HF_TOKEN" in stopped.value.stderr


def test_what_only_python_can_give_has_no_command():
    for given in (
        {"loader": lambda *_: ()},
        {"loader": functools.partial(json.loads)},
        {"loader": "a:b", "loader_args": {"transform": object()}},
    ):
        assert TRAINING.command_line(TrainingSettings(**given)) == ""
    assert pasted(TRAINING.command_line(TrainingSettings(loader=json.loads))).loader == "json:loads"


def test_config_that_is_no_json_is_refused_without_its_text():
    with pytest.raises(UsageError, match="--config is not valid JSON") as refused:
        raydlio.plan(config=f'{{"a": {SECRET}', num_accelerators=1)
    assert SECRET not in str(refused.value)


def mixed():
    job = "kind: kvcache, model: tiny-1b, num_accelerators: 1, scale: 0.001, duration: 0.2"
    (file := Path("m.yaml").absolute()).write_text(
        f"jobs: [{{name: a, {job}, cache_dir: a}}, {{name: b, {job}, cache_dir: b}}]"
    )
    return raydlio.mix(file)


def trained(verb=raydlio.run, *arguments, **keywords):
    data = write_dataset(tiny(), Path("it's here").absolute())
    return verb(tiny(), *arguments, data_dir=data.name, probe=False, **keywords)


JOBS = {
    "run": lambda: trained(num_accelerators=2, label="-a b"),
    # Under a real bar, one late wake-up fails so short a trial, and no second one confirms it.
    "find-max": lambda: trained(
        raydlio.find_max, max_accelerators=1, trial_seconds=0.1, params={"metric.au": 0.01}
    ),
    "sweep": lambda: raydlio.sweep(
        small(),
        {"num_processes": [1, 2], "checkpoint.scale": [0.01]},
        checkpoint_folder="c",
        probe=False,
    ),
    "repeat": lambda: raydlio.repeat(2, raydlio.kvcache, num_accelerators=1, duration=0.2, **CACHE),
    "mix": mixed,
}


@pytest.mark.parametrize("job", JOBS)
def test_a_scripts_job_runs_again_from_its_command(job, capsys):
    with jobs.without_ray():
        first = raydlio.load_result(JOBS[job]().results_path)
        capsys.readouterr()
        assert main([*words_of(first.command), "--json"]) == 0
    again = raydlio.load_result(json.loads(capsys.readouterr().out)["results_path"])
    assert (again.kind, again.command) == (first.kind, first.command)
    view, other = view_of(first), view_of(again)
    assert view.commands == [first.command]
    assert (view.title, len(view.parts)) == (other.title, len(other.parts))
    if job != "sweep":  # Its settings are those of the best trial.
        moving = {"capacity_bytes": None}
        assert view.settings | moving == other.settings | moving
    own = first.command.removesuffix(" --repeat 2")
    assert all(raydlio.load_result(path).command == own for path in view.parts)


def test_a_result_of_an_earlier_release_shows_no_command():
    assert not view_of(stored()).commands


@pytest.mark.parametrize("workload", [tiny(workflow={"generate_data": True}), small()])
def test_a_run_in_dlios_spelling_records_raydlios_own(workload, tmp_path, capsys):
    (tmp_path / "workload").mkdir()
    save(workload, tmp_path / "workload" / "mine.yaml")
    results = []
    with jobs.without_ray():
        words = ["dlio", "-n", "1", "--config-dir", str(tmp_path), "workload=mine"]
        for _ in range(2):
            assert main([*words, "--json"]) == 0
            results.append(json.loads(capsys.readouterr().out))
            words = words_of(results[0]["command"])
    assert results[0]["plan"] == results[1]["plan"]
