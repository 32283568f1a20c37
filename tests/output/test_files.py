"""The files that `report` writes, and where."""

import csv
import json
import shutil
from dataclasses import replace
from pathlib import Path

import pytest

import raydlio
from raydlio import UsageError
from raydlio.cli.main import main
from raydlio.output import trace
from raydlio.output.html import page
from tests.support.results import STORED, saved, stored, synthetic, unfinished


@pytest.fixture(autouse=True)
def folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return shutil.copytree(STORED / "training", tmp_path / "results/run")


def rows_of(*results):
    raydlio.report(*results, output="a.html", csv="a.csv")
    with open("a.csv", newline="") as file:
        return list(csv.DictReader(file))


def trace_of(*results):
    made = raydlio.report(*results, output="a.html", trace="a.json")
    return json.loads(Path("a.json").read_text())["traceEvents"], made.notes


def test_the_command_prints_where_it_wrote(folder, capsys):
    assert main(["report", "results/run", "--csv", "new/a.csv", "--json"]) == 0
    made = json.loads(capsys.readouterr().out)
    assert made["html_path"] == str(folder / "report.html")
    assert Path(made["csv_path"]).read_text().startswith('"system","part","figure","value"')


def test_a_default_name_replaces_only_a_report_of_the_same_results(folder):
    (folder / "report.html").write_text("mine")
    assert {raydlio.report(folder).html_path for _ in range(2)} == {str(folder / "report-2.html")}
    assert (folder / "report.html").read_text() == "mine"
    first, second = (raydlio.report(folder, STORED / kind) for kind in ("checkpoint", "find-max"))
    assert Path(first.html_path).name == "raydlio-report.html"
    assert Path(second.html_path).name == "raydlio-report-2.html"


@pytest.mark.parametrize(
    "words",
    [
        ["--trace", "results/run/result.json"],
        ["--csv", "results/run/steps.parquet"],
        ["--output", "results"],
        ["--output", "a", "--csv", "./a"],
        ["--output", "results/run/result.json/a.html"],
    ],
)
def test_an_output_that_would_do_harm_is_refused(folder, words, capsys):
    before = {path: path.read_bytes() for path in folder.iterdir()}
    assert main(["report", "results/run", *words]) == 2
    assert capsys.readouterr().err.startswith("error: ")
    assert {path: path.read_bytes() for path in folder.iterdir()} == before


def test_a_link_is_written_through():
    Path("latest.html").symlink_to("kept.html")
    raydlio.report("results", output="latest.html")
    assert Path("kept.html").read_text().startswith("<!doctype html>")


def test_a_parent_folder_gives_each_result_once_and_names_the_unreadable(folder):
    shutil.copytree(STORED / "find-max", "results/deeper/search")
    Path("results/broken").mkdir()
    Path("results/broken/result.json").write_text("{")
    made = raydlio.report("results", folder)
    assert [Path(path).name for path in made.results] == ["search", "run"]
    (note,) = made.notes
    assert "broken/result.json is damaged" in note
    assert "broken/result.json is damaged" in Path(made.html_path).read_text()
    with pytest.raises(UsageError, match="is damaged"):
        raydlio.report("results/broken", folder)


def test_the_csv_has_a_row_for_each_result_and_trial(tmp_path):
    run, failed, search, *trials = rows_of(
        "results", saved(unfinished(), tmp_path), stored("find-max")
    )
    assert float(run["au_percent"]) == stored().train.au_percent
    assert (run["reader.batch_size"], run["hosts"]) == ("2", "h1:1, h2:1")
    assert (failed["status"], failed["au_percent"]) == ("failed", "")
    assert int(search["max_accelerators"]) == stored("find-max").max_accelerators
    assert [int(row["ranks"]) for row in trials] == [
        trial.accelerators for trial in stored("find-max").trials
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1+1", "@SUM(A1)", " =1+1", "\t=1+1"])
def test_a_formula_stays_text_in_the_csv(text):
    result = synthetic([text], 1, 2)
    result.workload["model"]["name"] = text
    (row,) = rows_of(replace(result, data_dir=text))
    assert (row["model.name"], row["data_dir"], row["hosts"]) == (f"'{text}",) * 2 + (f"'{text}:1",)
    assert row["train.total_training_steps"] == "-1"


def test_the_trace_holds_each_step_with_its_parts_inside_it_and_each_read():
    result = stored()
    events, notes = trace_of(result)
    steps = [event for event in events if event["name"] == "train step"]
    computed = [event for event in events if event["name"] == "compute"]
    assert (len(steps), notes) == (result.steps.num_rows, ())
    for step, part in zip(steps, computed, strict=True):
        assert step["ts"] <= part["ts"] < part["ts"] + part["dur"] <= step["ts"] + step["dur"]
    total_s = sum(result.steps["compute_s"].to_pylist())
    assert sum(part["dur"] for part in computed) == pytest.approx(1e6 * total_s, rel=1e-3)
    files = [event["args"]["file"] for event in events if event["name"] == "read"]
    assert sorted(files) == sorted(result.reads["file"].to_pylist())


def test_traces_of_several_results_keep_apart():
    events, _ = trace_of(stored(), stored("checkpoint"))
    pids = {name: {e["pid"] for e in events if e["name"] == name} for name in ("compute", "save")}
    assert pids == {"compute": {1, 2}, "save": {3, 4}}


def test_a_large_trace_is_bounded_and_keeps_the_slow_rank(monkeypatch):
    monkeypatch.setattr(trace, "MAX_STEPS", 640)
    monkeypatch.setattr(trace, "MAX_OPERATIONS", 100)
    events, notes = trace_of(synthetic(["a", "b"], 100, 30, slow_rank=177))
    names = [event["args"]["name"] for event in events if event["name"] == "process_name"]
    assert (len(names), "rank 177 on b" in names) == (64, True)
    counts = [sum(event["name"] == name for event in events) for name in ("train step", "read")]
    assert (counts, len(notes)) == ([640, 100], 3)


def test_a_trace_of_nothing_is_refused_before_any_file_is_written(folder):
    for table in folder.glob("*.parquet"):
        table.unlink()
    with pytest.raises(UsageError, match="nothing to trace"):
        raydlio.report(folder, trace="a.json")
    assert not (folder / "report.html").exists()


def test_the_largest_page_stays_under_10_mb():
    """Each further result in detail adds as much as the second, up to `MAX_SECTIONS`."""
    large = synthetic([f"node-{n}.cluster.example" for n in range(1024)], 1, 160)
    results = [replace(large, results_path=f"/r/{n}") for n in range(2)]
    one, two = (Path(raydlio.report(results[:n]).html_path).stat().st_size for n in (1, 2))
    assert one + (two - one) * page.MAX_SECTIONS < 10e6


def test_results_beyond_the_limit_are_listed_without_detail(monkeypatch):
    monkeypatch.setattr(page, "MAX_SECTIONS", 2)
    made = raydlio.report(STORED, output="a.html")
    assert Path("a.html").read_text().count('<details class="result') == 2
    assert "last 2 of 3" in made.notes[0]
