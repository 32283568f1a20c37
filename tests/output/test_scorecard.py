"""What the rows say: who wins, what is marked, and that every output has the same figures."""

import csv
import json
import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path
from unittest.mock import patch

import pytest

import raydlio
from raydlio.cli.main import main
from raydlio.commands import evidence
from raydlio.output.html import page
from raydlio.output.html.bars import bar_of
from raydlio.output.leads import TIMES
from raydlio.output.scorecard import scorecard
from raydlio.output.terminal import summary as terminal_text
from raydlio.results import kinds
from raydlio.results.base import ResultWarning
from raydlio.results.kinds import find_kind, view_of
from raydlio.results.summary import Score, summarize
from raydlio.results.view import Chart
from raydlio.studies.repeat import Repeated, listed
from raydlio.units import MIB
from tests.support.results import saved, stored, suite_of, summary, with_figures
from tests.support.systems import CACHED, parts_at, system

NAMES = ["one", "two", "three"]


def card_of(*sides):
    return scorecard([("Saves", sides)], NAMES[: len(sides)], 5)


def saves(value, key="save_bytes_per_s", **fields):
    return summary("Saves", [value] * 5, key, **fields)


def rows_in(path):
    with open(path, newline="") as file:
        return list(csv.DictReader(file))


def test_the_best_is_set_against_the_runner_up():
    (row,) = card_of(saves(10), saves(100), saves(50)).rows
    assert (row.winner, row.call.verdict) == (1, f"two: 2.0{TIMES} faster")
    assert row.call.sure.startswith("a clear lead over three: ")
    (tie,) = card_of(saves(10), saves(100), saves(103)).rows
    assert (tie.winner, tie.call.verdict) == (None, "No clear winner")


def test_no_system_wins_over_a_bound_that_may_be_higher():
    bound = saves(10)
    bound = replace(bound, scores=(replace(bound.scores[0], bound="at least"),))
    (row,) = card_of(bound, saves(100), saves(50)).rows
    assert (row.winner, row.call.sure) == (None, "two and one: only a bound is known")


def test_a_time_that_is_an_upper_bound_can_win_but_not_lose():
    def takes(seconds, bound=""):
        side = saves(seconds, "checkpoint_stall_s", kind="checkpoint")
        return replace(side, scores=(replace(side.scores[0], bound=bound),))

    (won,) = card_of(takes(10, "at most"), takes(40)).rows
    assert (won.winner, won.call.verdict) == (0, f"one: at least 4.0{TIMES} faster")
    for other in (takes(10), takes(10, "at most")):
        (row,) = card_of(other, takes(40, "at most")).rows
        assert (row.winner, row.call.sure) == (None, "only a bound is known")


def test_an_objection_of_the_judge_holds_among_three():
    lossy = saves(100, warnings=(ResultWarning("failed_requests", ""),))
    (row,) = card_of(saves(10), saves(20), lossy).rows
    assert row.winner is None and row.call.sure.endswith("had failed requests")


def test_a_failed_or_missing_part_is_no_win():
    failed = replace(saves(1000), status="failed")
    for other, text in ((failed, "Failed"), (None, "Not run")):
        card = card_of(saves(10), other)
        assert (card.rows[0].winner, card.rows[0].cells[1].text) == (None, text)
        assert card.headline == "No system is clearly ahead"


def test_the_shorter_time_has_the_longer_bar():
    find_kind("checkpoint")
    (group,) = card_of(saves(40, "checkpoint_stall_s"), saves(10, "checkpoint_stall_s")).groups
    (row,) = group.rows
    slow, quick = (bar_of(group, row, cell) for cell in row.cells)
    assert (row.winner, row.call.verdict) == (1, f"two: 4.0{TIMES} faster")
    assert quick.length == pytest.approx(4 * slow.length, rel=0.01)
    assert quick.low < quick.length < quick.high


def test_a_load_that_failed_gets_no_bar():
    fed, unknown = saves(1, "max_accelerators"), saves(16, "max_accelerators")
    unknown = replace(unknown, scores=(replace(unknown.scores[0], bound="fewer than"),))
    (group,) = card_of(fed, unknown).groups
    (row,) = group.rows
    assert (row.winner, row.cells[1].text) == (None, "fewer than 16")
    assert bar_of(group, row, row.cells[1]).length == 0 < bar_of(group, row, row.cells[0]).length


def test_a_flattered_winner_is_in_doubt():
    card = card_of(saves(100, warnings=(CACHED,)), saves(10))
    assert [cell.doubts for cell in card.rows[0].cells] == [["flattered"], []]
    assert card.headline.endswith("(1 in doubt)")
    assert card.caveats[0].text == (
        "The clients' memory served reads (one), which flatters the storage."
    )


def test_a_caveat_is_said_once_with_the_parts_that_have_it():
    parts = [(a.name, (a, b)) for a, b in zip(parts_at(200), parts_at(50), strict=True)]
    assert [each.text for each in scorecard(parts, NAMES[:2], 5).caveats] == [
        "The data was small enough to fit in a storage system's own cache.",
        "Samples were shrunk to fit the budget (Large files, Medium files, Packed records).",
        "The model was scaled down (Checkpoints, Model loading).",
    ]


def test_a_figure_that_fails_the_gate_has_a_row():
    a, b = (
        with_figures(stored(), "evidence", latency=replace(stored().evidence.latency, p50_s=each))
        for each in (0.01, 0.04)
    )
    rows, verdict = raydlio.compare(a, b).text.split("\n\n")[1:3]
    assert "Read latency p50" in rows and "Read latency p99" not in rows
    assert verdict.startswith("REGRESSION: ")


def test_the_terminal_and_both_csvs_have_the_same_figures(tmp_path, capsys):
    fast, slow = system(tmp_path, "fast", 2000), system(tmp_path, "=slow", 500)
    assert main(["compare", str(fast), str(slow), "--csv", str(tmp_path / "a.csv"), "--json"]) == 0
    printed = capsys.readouterr()
    assert json.loads(printed.out)["csv_path"] == str(tmp_path / "a.csv")
    assert printed.err.startswith(f"fast is ahead in all 10 figures, by 4.0{TIMES}")
    assert len(printed.err.splitlines()) < 32
    compared = rows_in(tmp_path / "a.csv")
    assert list(compared[0])[:7] == ["system", "part", "figure", "value", "low", "high", "unit"]
    assert [row["system"] for row in compared] == ["fast", "'=slow"] * 10
    assert {row["winner"] for row in compared} == {"fast"}
    read = compared[0]
    assert (float(read["value"]), read["unit"]) == (pytest.approx(2000 * MIB), "bytes/s")
    assert float(read["low"]) < float(read["value"]) < float(read["high"])

    raydlio.report(fast, csv=tmp_path / "b.csv")
    plotted = [row for row in rows_in(tmp_path / "b.csv") if row["value"]]
    leading = list(read)[:8]
    assert [[row[key] for key in leading] for row in plotted] == [
        [row[key] for key in leading] for row in compared[::2]
    ]
    alone = terminal_text(raydlio.load_result(fast))
    assert all(row["text"] in alone and row["text"] in printed.err for row in plotted)


def test_a_part_that_answers_no_question_is_plotted_by_its_runs(tmp_path):
    folder = Path(__file__).parents[1] / "released/v0.2.0/results/suite"
    raydlio.report(folder, output=tmp_path / "a.html", csv=tmp_path / "a.csv")
    plotted = [row for row in rows_in(tmp_path / "a.csv") if row["value"]]
    assert {(row["part"], row["figure"]) for row in plotted} == {("save", "save_bytes_per_s")}
    values = raydlio.load_result(folder).parts[0].scores[0].values
    assert tuple(float(row["value"]) for row in plotted) == values


def test_a_suites_summary_has_a_line_for_each_part(tmp_path):
    result = raydlio.load_result(system(tmp_path, "a", 200, failed="Medium files"))
    lines = terminal_text(result).split("\n\n")[1].splitlines()
    assert [line.split("  ")[1] for line in lines] == [part.name for part in result.parts]
    assert lines[2].endswith("FAILED: No space left on device")
    assert lines[4].endswith("projected]") and "recomputing is quicker" in lines[6]


def test_a_new_process_knows_the_figures_of_a_saved_suite(tmp_path):
    """Its scores are read before their kinds are loaded."""
    path = system(tmp_path, "a", 200)
    score = f"raydlio.load_result({str(path)!r}).parts[0].scores[0]"
    script = f"import raydlio; print({score}.text_with_range())"
    said = subprocess.run(
        [sys.executable, "-c", script], capture_output=True, text=True, check=True
    )
    assert said.stdout.strip() == parts_at(200)[0].scores[0].text_with_range()


def test_fewer_tests_by_choice_are_no_regression_but_a_lost_score_is():
    def ran(tests, *keys):
        find_kind("io")
        scores = tuple(Score.of(f"io_{key}_per_s", [9, 9]) for key in keys)
        side = replace(summary("", [9, 9], kind="io", settings={"tests": tests}), scores=scores)
        fields = {
            n: getattr(suite_of(), n) for n in ("status", "error", "results_path", "started_at")
        }
        return Repeated(**fields, ended_at="", runs=(), place="", summary=side)

    whole = ran("write,read,metadata", "write_bytes", "read_bytes", "stat_operations")
    fewer = raydlio.compare(whole, ran("write", "write_bytes"))
    assert not fewer.regressed and "REGRESSION" not in fewer.text
    assert "They differ in what was run: B did not run Read, Metadata: stat/s." in fewer.text
    lost = raydlio.compare(whole, ran("write,read", "write_bytes"))
    assert lost.regressed and "B has no Read, so it cannot pass." in lost.text


def test_the_evidence_is_of_the_deciding_run(tmp_path):
    like = stored("checkpoint")
    runs = [
        replace(
            with_figures(like, "checkpoint", save_bytes_per_s=rate),
            results_path=f"/results/None/rate{rate}",
        )
        for rate in (300, 200, 100)
    ]
    suite = suite_of(summarize(list(map(view_of, runs)), "Saves"))
    folder = saved(replace(suite, runs=tuple(listed(run, "Saves") for run in runs)), tmp_path)
    for run, name in zip(runs, ("rate300", "rate200", "rate100"), strict=True):
        saved(run, tmp_path).rename(folder / name)
    text = Path(raydlio.report(folder).html_path).read_text()
    assert "· rate200" in text and "rate300" not in text and "rate100" not in text


def test_a_suite_without_its_runs_still_has_its_limits(tmp_path):
    whole = system(tmp_path, "a", 200)
    alone = shutil.copy(whole / "result.json", tmp_path / "a.json")
    shutil.rmtree(whole)
    pages = (
        raydlio.compare(alone, alone, html=tmp_path / "a.html"),
        raydlio.report(alone, output=tmp_path / "b.html"),
    )
    for made in pages:
        text = Path(made.html_path).read_text()
        assert "Try next: Add drives or servers." in text and "were not found" in text


def test_evidence_beyond_the_pages_size_loses_only_its_charts(tmp_path, monkeypatch):
    monkeypatch.setattr(evidence, "_DETAIL_BYTES", 8000)
    made = raydlio.report(system(tmp_path, "a", 200))
    text = Path(made.html_path).read_text()
    assert "To keep the page small" in made.notes[-1]
    assert text.count("Try next: ") == 7 and 0 < text.count("<h3>Trials</h3>") < 3


def test_a_chart_without_values_is_left_out():
    charts = [Chart(str(y), "", {"data": [{"x": [1], "y": y}]}) for y in ([], [None], [0], [2])]
    result = stored()
    kind = find_kind(result.kind)
    charted = replace(kind, view=lambda each: replace(kind.view(each), charts=charts))
    with patch.dict(kinds._registered, {kind.name: charted}):
        assert [chart.title for chart in page.section(view_of(result)).charts] == ["[2]"]
