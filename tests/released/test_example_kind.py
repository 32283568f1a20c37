"""The kind that the manual of 0.2.0 shows still runs, unchanged."""

import csv
import json
import os
import shutil
import signal
import sys
from importlib import import_module
from pathlib import Path

import pytest
from ray import cloudpickle

import raydlio
from tests.released.outputs import HERE

MODULE = "lookups_0_2_0"
cloudpickle.register_pickle_by_value(sys.modules[__name__])  # The ranks cannot import this file.


@pytest.fixture
def example(tmp_path, monkeypatch):
    """The module, in a package that names its kind under the entry-point group."""
    (package := tmp_path / "site/lookups-1.dist-info").mkdir(parents=True)
    (package / "METADATA").write_text("Metadata-Version: 2.1\nName: lookups\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[raydlio.kinds]\nlookups = {MODULE}:LOOKUPS\n")
    shutil.copy(HERE / "v0.2.0/lookups.py.txt", package.parent / f"{MODULE}.py")
    monkeypatch.syspath_prepend(package.parent)
    module = import_module(MODULE)
    cloudpickle.register_pickle_by_value(module)
    yield module
    cloudpickle.unregister_pickle_by_value(module)
    del sys.modules[MODULE]


def test_it_runs_and_the_command_opens_its_result(example, cluster, raydlio_cli, tmp_path):
    result = example.run_job(example.Lookups(str(tmp_path), ranks=3), example.Launch(hosts="h1,h2"))
    raydlio.report(result, csv="lookups.csv")
    [row] = csv.DictReader(Path("lookups.csv").read_text().splitlines())
    assert (row["kind"], float(row["lookup_s"])) == ("lookups", result.mean_s)
    loaded = raydlio.load_result(result.results_path, expect=example.LookupResult)
    assert loaded == result and loaded.operations.num_rows == 150
    assert not raydlio.compare(result.results_path, loaded).regressed

    words = ("report", result.results_path, "--output", "a.html", "--trace", "a.json")
    done = raydlio_cli(*words, env={"PYTHONPATH": os.pathsep.join(sys.path)})
    assert done.status == 0, done.stderr
    assert "Look-ups of missing files" in Path("a.html").read_text()
    events = json.loads(Path("a.json").read_text())["traceEvents"]
    assert sum(event["name"] == "look-up" for event in events) == 150


def die_once(context, marker):
    if context.rank == 1 and not os.path.exists(marker):
        Path(marker).touch()
        os.kill(os.getpid(), signal.SIGKILL)


def test_a_retry_starts_from_the_job_as_it_was_given(example, cluster, tmp_path):
    class Unlucky(example.Lookups):
        def measure(self, group):
            earlier = self.rows
            super().measure(group)
            earlier += self.rows  # In place, so a shallow copy of the job would keep them.
            self.rows = earlier
            group.all(die_once, str(tmp_path / "died"))

    launch = example.Launch(hosts="h1,h2", retries=1, progress=False)
    result = example.run_job(Unlucky(str(tmp_path), ranks=2), launch)
    assert (result.status, result.operations.num_rows) == ("completed", 100)
    assert [warning.code for warning in result.warnings] == ["retried"]
