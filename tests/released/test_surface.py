"""Whatever a release promised is still there. Additions pass, and removals fail."""

import ast
import functools
import json
import os
import shutil
import sys
import threading
from pathlib import Path

import pytest

import raydlio
from raydlio.cli.main import main
from tests.released import outputs, samples, surface

RELEASES = {
    path.parent.name: json.loads(path.read_text()) for path in outputs.HERE.glob("v*/surface.json")
}
TRACE = '{"timestamp": 0, "input_length": 512, "output_length": 1, "hash_ids": [1]}\n'
each_release = pytest.mark.parametrize("release", sorted(RELEASES))


def lost(release, section, current):
    return sorted(set(RELEASES[release][section]) - current)


@functools.cache
def api(release):
    return surface.Api(RELEASES[release].get("names") or RELEASES[release]["offers"])


@each_release
def test_names_parameters_and_fields_remain(release):
    assert lost(release, "offers", api(release).offers) == []


@each_release
def test_callers_and_plugins_need_supply_nothing_new(release):
    offers, demands = RELEASES[release]["offers"], RELEASES[release]["demands"]
    new = api(release).demands - set(demands)
    assert sorted(demand for demand in new if demand.split(":")[0] in offers) == []


def test_the_launch_options_are_accepted_at_run_time(tmp_path):
    (tmp_path / "hosts").write_text("a\n")
    (tmp_path / "env").write_text("A=1\n")
    options = {
        "accelerators_per_host": 2,
        "address": "127.0.0.1:9",
        "bind_to": "core",
        "cancel": threading.Event(),
        "env": ["A=1"],
        "env_file": tmp_path / "env",
        "hostfile": tmp_path / "hosts",
        "hosts": "a",
        "interface": "lo",
        "node_selector": "rack=a",
        "num_client_hosts": 1,
        "progress": False,
        "retries": 1,
        "stall_timeout": 5,
        "startup_timeout": 5,
    }
    released = {fact for fact in RELEASES["v0.1.0"]["offers"] if fact.startswith("cluster_up(")}
    assert {f"cluster_up({name}=)" for name in options} == {f for f in released if "=" in f}
    workload = raydlio.Workload.from_file(outputs.TRAINING)
    for name, value in options.items():
        assert raydlio.plan(workload, num_accelerators=2, **{name: value}).ranks == 2


def test_commands_and_flags_remain():
    flags = surface.flags()
    assert [fact for release in RELEASES for fact in lost(release, "flags", flags)] == []


@pytest.mark.parametrize("command", ["mix", "suite --data-dir bench --file"])
def test_the_keys_of_job_files_remain(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for path in (outputs.TRAINING, outputs.CHECKPOINT):
        shutil.copy(path, tmp_path)
    Path("trace.jsonl").write_text(TRACE)
    Path("my_loader.py").write_text(samples.LOADER)
    jobs = outputs.HERE / f"{command.split()[0]}_keys.yaml"
    assert main([*command.split(), str(jobs), "--what-if"]) == 0


def test_warning_codes_remain():
    strings = {node.value for node in surface.source_nodes() if isinstance(node, ast.Constant)}
    assert [code for release in RELEASES for code in lost(release, "warning_codes", strings)] == []
    for check in ("probe", "calibration"):  # These codes may be put together from two parts.
        assert f"{check}_failed" in strings or {check, "_failed"} <= strings


@pytest.mark.parametrize(
    ("group", "words"),
    [
        ("raydlio.formats", ["plan", "--config", outputs.TRAINING, "-p", "dataset.format=toy"]),
        ("raydlio.storages", ["report", "toy://results"]),
    ],
)
def test_plugins_are_found_in_their_group(group, words, raydlio_cli, tmp_path):
    package = tmp_path / "toy-1.dist-info"
    package.mkdir()
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: toy\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[{group}]\ntoy = toy:Toy\n")
    (tmp_path / "toy.py").write_text("open(__file__ + '.imported', 'w').close()\n")
    path = os.pathsep.join([str(tmp_path), *sys.path])
    done = raydlio_cli(*words, *["-na", 1] * (words[0] == "plan"), env={"PYTHONPATH": path})
    assert (tmp_path / "toy.py.imported").exists(), done.stderr
