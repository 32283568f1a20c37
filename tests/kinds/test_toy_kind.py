"""A kind defined outside the package gets every verb, study and output. The manual shows it."""

import csv
import json
import re
import shutil
import sys
from dataclasses import dataclass, replace
from pathlib import Path
from time import perf_counter
from typing import Any, ClassVar, Literal

import pyarrow as pa
import pytest
from ray import cloudpickle

import raydlio
from raydlio.cli.main import main
from raydlio.config.locations import PathLike, normalize_location
from raydlio.config.settings import option
from raydlio.config.value_types import Duration, HowMany
from raydlio.output.scorecard import scorecard_of_one
from raydlio.results import kinds
from raydlio.results.base import RunResult, table_field
from raydlio.results.figures import Quantity
from raydlio.results.view import Timeline, Verdict, View
from raydlio.runner.benchmark import Benchmark
from raydlio.runner.job import Job
from raydlio.runner.settings import RunSettings, SearchSettings
from raydlio.runner.trials import LoadAxis
from raydlio.storage.base import Lane
from raydlio.workspace.proof import Proof
from raydlio.workspace.recipe import Recipe
from tests.support import jobs


class LookupSettings(RunSettings, group="look-ups"):
    folder: PathLike = option("the folder to look in", metavar="D")
    num_processes: HowMany | None = option("ranks (default: 1)", default=None, flags="--* -np")
    count: HowMany = option("look-ups by each rank", default=50)


@dataclass(frozen=True)
class Note(Recipe):
    what = "note"
    text: str

    def names(self, key):
        return key == "note.txt"

    def match(self, file):
        return file.compare([self.text.encode()], len(self.text), None)


def write_note(context, location, records, note):
    proof = Proof(context.open_storage(location), records, [Note])
    proof.write("note.txt", [note.text.encode()], Lane(0))


def look_up(context, location, count):
    storage, rows = context.open_storage(location), []
    context.meet()
    began = perf_counter()
    for _ in range(count):
        asked = perf_counter()
        storage.size("note.txt")
        times = {"start_s": asked - began, "duration_s": perf_counter() - asked}
        rows.append({"rank": context.rank, "lane": 0, "operation": "look-up", **times})
        context.activity.done += 1
    return rows


@dataclass(frozen=True, kw_only=True)
class LookupResult(RunResult):
    kind: Literal["lookups"] = "lookups"
    location: str
    mean_s: float | None
    operations: Any = table_field("rank lane operation start_s duration_s")


class Lookups(Job[LookupResult]):
    command = "lookups"

    def __init__(self, settings):
        super().__init__("lookups", settings.ranks(settings.num_processes, "--num-processes", 1))
        self.location, self.count = normalize_location(settings.folder), settings.count
        self.rows = []

    def locations(self):
        return [self.location]

    def prepare(self, group):
        note = Note("Looked up by raydlio")
        self.workspace.claim(group, self.location, Note)
        self.workspace.remove(group, self.location, Note)  # What earlier runs left.
        records = self.workspace.declare(group, self.location, note)
        group.first(write_note, self.location, records, note)

    def measure(self, group):
        self.rows = [row for rows in group.all(look_up, self.location, self.count) for row in rows]

    def result(self, group, common):
        times = [row["duration_s"] for row in self.rows]
        return LookupResult(
            **common,
            location=self.location,
            mean_s=sum(times) / len(times) if times else None,
            operations=pa.Table.from_pylist(self.rows) if times else None,
        )


LOOKUP = Quantity("lookup_s", "Look-up", "{:.6f} s".format, better="lower", axis=("ms", 1e-3))


def view(result):
    return View(
        result=result,
        title="Look-ups of one file",
        verdict=Verdict("plain", f"Looked up a file in {result.location}"),
        figures=LOOKUP.of(result.mean_s),
        settings={"location": result.location},
        place=result.location,
        timeline=Timeline(result.operations),
    )


class LookupSearch(LookupSettings, SearchSettings, group="look-ups"):
    within: Duration = option("the bar for the mean time of a look-up")

    left_out: ClassVar = {"num_processes": "It searches for that number."}


class Processes(LoadAxis):
    model = LookupSearch
    setting = "num_processes"

    def bar(self):
        return f"a look-up of {self.settings.within:g} s"

    def share_of_bar(self, result):
        return self.settings.within / result.mean_s


LOOKUPS = Benchmark(
    "lookups",
    LookupResult,
    view,
    summary="time look-ups of one file",
    settings=LookupSettings,
    job=Lookups,
    place="folder",
    recipes=[Note],
    load=Processes,
)

# The end of the kind. Its tests follow.


@pytest.fixture(autouse=True)
def installed(monkeypatch, tmp_path):
    monkeypatch.setitem(kinds._registered, "lookups", LOOKUPS)
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def say(capsys):
    """Runs a command in this process, with threads for ranks, and returns its JSON document."""

    def say(line, status=0):
        with jobs.without_ray():
            assert main([*line.split(), "--json"]) == status, capsys.readouterr().err
        return json.loads(capsys.readouterr().out)

    return say


def install(folder, name, source, entries):
    """A package of one module, with these entry points of kinds."""
    (folder / f"{name}.py").write_text(source)
    (package := folder / f"{name}-1.dist-info").mkdir()
    (package / "METADATA").write_text(f"Metadata-Version: 2.1\nName: {name}\nVersion: 1\n")
    (package / "entry_points.txt").write_text(f"[raydlio.kinds]\n{entries}\n")


def test_an_entry_point_gives_it_a_verb_that_runs_on_ray_and_clean(cluster, raydlio_cli, tmp_path):
    source = Path(__file__).read_text().partition("# The end of the kind")[0]
    source = source.replace("from tests.support import jobs\n", "")
    # The ranks cannot import this module, as they could an installed one.
    by_value = f"{cloudpickle.register_pickle_by_value.__name__}(sys.modules[__name__])"
    install(tmp_path, "lookups", f"{source}cloudpickle.{by_value}\n", "lookups = lookups:LOOKUPS")
    env = {"PYTHONPATH": ":".join([str(tmp_path), *sys.path])}

    assert "lookups     time look-ups of one file" in raydlio_cli("--help", env=env).stdout
    done = raydlio_cli("lookups", "--folder", "d", "--hosts", "h1:2,h2:1", "--json", env=env)
    assert done.status == 0, done.stderr
    assert [(host["name"], host["ranks"]) for host in done.json["hosts"]] == [("h1", 2), ("h2", 1)]
    (tmp_path / "d/mine.txt").write_text("mine")
    cleaned = raydlio_cli("clean", "d", "--json", env=env)
    assert [(each["what"], each["files"]) for each in cleaned.json["removed"]] == [("note", 1)]
    assert [path.name for path in (tmp_path / "d").iterdir()] == ["mine.txt"]


def test_it_is_planned(say):
    for line in ("plan", "plan --kind lookups", "lookups --what-if"):
        plan = say(f"{line} --folder d -np 3 --hosts a,b")
        assert [(host["name"], host["ranks"]) for host in plan["hosts"]] == [("a", 2), ("b", 1)]
    assert raydlio.plan(folder="d", num_processes=3).ranks == 3
    assert (
        "--count must be at least 1" in say("lookups --folder d --count 0", 2)["error"]["message"]
    )


def test_it_is_saved_loaded_reported_and_compared():
    with jobs.without_ray():
        result = raydlio.lookups(folder="d", num_processes=3)
    loaded = raydlio.load_result(result.results_path, expect=LookupResult)
    assert loaded == result and loaded.operations.num_rows == 150
    assert "<b>Looked up a file in" in loaded._repr_mimebundle_()["text/html"]

    slower = replace(loaded, mean_s=2 * loaded.mean_s, location="other", results_path="/slower")
    made = raydlio.report(result.results_path, slower, output="a.html", csv="a.csv", trace="a.json")
    page = Path(made.html_path).read_text()
    assert "Look-ups of one file" in page and f"{slower.mean_s:.6f} s" in page
    rows = list(csv.DictReader(Path(made.csv_path).read_text().splitlines()))
    assert [float(row["lookup_s"]) for row in rows] == [result.mean_s, slower.mean_s]
    events = json.loads(Path(made.trace_path).read_text())["traceEvents"]
    assert sum(event["name"] == "look-up" for event in events) == 300

    worse, better = raydlio.compare(result.results_path, slower), raydlio.compare(slower, loaded)
    assert worse.regressed and "times faster than B in Look-up" in worse.summary
    assert [each.key for each in worse.config] == ["location"]
    assert not better.regressed and better.figures[0].verdict == "improved"


def test_it_is_repeated(say):
    done = say("lookups --folder d --repeat 3")
    means = [raydlio.load_result(run["results_path"]).mean_s for run in done["runs"]]
    assert done["summary"]["scores"][0]["values"] == means and len(means) == 3


def test_it_is_swept(say):
    done = say(
        "lookups --folder d --accelerators-per-host 2 --sweep num-client-hosts=1,2 count=3,5"
    )
    results = [raydlio.load_result(trial["results_path"]) for trial in done["trials"]]
    assert [result.operations.num_rows for result in results] == [6, 10, 12, 20]
    assert done["trials"][3]["settings"] == {"num_client_hosts": 2, "count": 5}
    assert results[done["best"]].mean_s <= min(result.mean_s for result in results) / 0.99
    page = Path(raydlio.report(done["results_path"]).html_path).read_text()
    assert "lookups, sweep of num_client_hosts, count" in page


def test_its_limit_is_found(say, monkeypatch):
    """A look-up is made to take a millisecond for each rank."""
    result = Lookups.result
    monkeypatch.setattr(
        Lookups, "result", lambda job, *given: replace(result(job, *given), mean_s=job.ranks / 1000)
    )
    done = say("find-max --folder d --within 5.5ms --count 1")
    assert (done["max_load"], done["confirmed"], done["limited_by"]) == (5, True, "unknown")
    assert [trial["settings"]["num_processes"] for trial in done["trials"]] == [2, 4, 8, 5, 6, 5]
    assert done["summary"].startswith(
        "The highest load that held a look-up of 0.0055 s was num_processes=5; at"
    )

    bounded = say("find-max --kind lookups --folder d --within 1s --count 1 --max-load 3")
    assert (bounded["max_load"], bounded["limited_by"]) == (3, "max_load")
    assert bounded["summary"].startswith("At least num_processes=3 held")
    assert (
        "whole number"
        in say("find-max --folder d --within 1s --max-load 0.5", 2)["error"]["message"]
    )
    assert say("find-max --folder d --within 1s --what-if")["setting"] == "num_processes"
    assert say("find-max --folder d --within 0.1ms --count 1 --strict", 3)["max_load"] == 0
    compared = raydlio.compare(done["results_path"], bounded["results_path"], html="c.html")
    assert (compared.figures[0].a, compared.figures[0].b) == (5, 3)


def test_it_has_a_place_in_a_suite(say, tmp_path):
    (tmp_path / "suite.yaml").write_text(
        "jobs: [{kind: lookups, count: 5}, "
        "{name: most, kind: find-max, of: lookups, within: 1h, max_load: 2}]"
    )
    done = say("suite --data-dir data --file suite.yaml")
    assert [part["scores"][0]["key"] for part in done["parts"]] == ["lookup_s", "max_load"]
    assert done["parts"][1]["answer"] == "Holds a look-up of 3600 s with num_processes=2 or more"
    assert not (tmp_path / "data").exists()
    shutil.copytree(done["results_path"], "other")
    assert raydlio.compare(done["results_path"], "other", html="c.html").workloads


def test_a_suite_does_not_vouch_for_data_of_unknown_size(say, tmp_path, monkeypatch):
    (tmp_path / "suite.yaml").write_text("jobs: [{kind: lookups, count: 5}]")
    done = raydlio.load_result(say("suite --data-dir data --file suite.yaml")["results_path"])
    (caveat,) = scorecard_of_one([replace(done.parts[0], runs=30)], None).caveats
    assert "unknown size" in caveat.text
    assert dict(kinds.view_of(done).footer)["Used"].endswith("not counting lookups")
    assert any("space budget does not bound it" in text for text in done.plan.cautions)


def test_a_fault_in_its_driver_costs_a_suite_only_that_part(say, tmp_path, monkeypatch):
    measure = Lookups.measure
    monkeypatch.setattr(Lookups, "measure", lambda job, g: 1 / (job.count - 1) and measure(job, g))
    (tmp_path / "suite.yaml").write_text(
        "jobs: [{name: a, kind: lookups, count: 1}, {name: b, kind: lookups, count: 2}]"
    )
    done = say("suite --data-dir data --file suite.yaml", 1)
    assert [part["status"] for part in done["parts"]] == ["failed", "completed"]
    assert "ZeroDivisionError" in done["parts"][0]["answer"]


@pytest.mark.parametrize(
    ("name", "flags", "said"),
    [
        ("json", "--*", "all kinds have `json`"),
        ("hosts", "--*", "all kinds have `hosts`"),
        ("size", "--* -s", "-s is taken"),
        ("times", "--repeat", "--repeat is taken"),
    ],
)
def test_a_setting_that_clashes_with_every_commands_is_refused(name, flags, said):
    body = {"__annotations__": {name: HowMany}, name: option("", default=1, flags=flags)}
    with pytest.raises(TypeError, match=said):
        replace(LOOKUPS, settings=type("Clashing", (LookupSettings,), body))


def test_a_flag_of_another_kind_stays_that_kinds(say, monkeypatch):
    body = {"__annotations__": {"area": HowMany}, "area": option("", default=1, flags="--* -na")}
    clashing = replace(LOOKUPS, settings=type("Clashing", (LookupSettings,), body))
    monkeypatch.setitem(kinds._registered, "lookups", clashing)
    assert say("plan --model tiny-1b -na 3")["ranks"] == 3
    assert say("plan --folder d --area 3")["ranks"] == 1


def test_a_broken_plug_in_is_named_and_stops_no_other_command(say, tmp_path, monkeypatch, caplog):
    entries = "broken = broken:KIND\nkvcache = broken:OTHER"
    install(tmp_path, "broken", "raise SystemExit('need libfoo')", entries)
    monkeypatch.syspath_prepend(tmp_path)
    monkeypatch.setattr(kinds, "_entries", kinds._entries.__wrapped__)
    assert say("plan --model tiny-1b -na 3")["ranks"] == 3
    assert "the kind broken cannot be loaded" in caplog.text and "need libfoo" in caplog.text
    assert "broken:OTHER is left out" in caplog.text


def test_it_has_a_place_in_a_mix(say, tmp_path):
    (tmp_path / "mix.yaml").write_text(
        "jobs: [{name: a, kind: lookups, folder: a, count: 2000}, "
        "{name: b, kind: lookups, folder: b, count: 2000}]"
    )
    done = say("mix mix.yaml")
    assert [job["alone"]["operations_per_s"] > 0 for job in done["jobs"]] == [True, True]
    assert {raydlio.load_result(job["together_path"]).status for job in done["jobs"]} == {
        "completed"
    }


def test_a_refusal_leaves_no_result_and_a_failure_leaves_a_failed_one(say, tmp_path, monkeypatch):
    (tmp_path / "file").write_text("")
    say("lookups --folder file/d", 2)
    assert not list(tmp_path.glob("results/*"))

    def fail(job, group):
        raise raydlio.RunError("the storage is gone")

    monkeypatch.setattr(Lookups, "measure", fail)
    done = say("lookups --folder d --repeat 2", 1)
    assert (done["status"], done["error"]["message"]) == ("failed", "run 1/2: the storage is gone")
    assert [run["status"] for run in done["runs"]] == ["failed"]


def test_the_manual_shows_this_kind():
    page = (Path(__file__).parents[2] / "docs/add-a-kind.md").read_text()
    blocks = re.findall(r"```python\n(.*?)```", page, re.S)
    assert len(blocks) >= 4 and all(block in Path(__file__).read_text() for block in blocks)
