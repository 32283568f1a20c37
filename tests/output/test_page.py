"""The report in a real browser."""

import json
from dataclasses import replace
from pathlib import Path

import pytest

import raydlio
from raydlio.kinds.training.view.step_charts import training_charts
from raydlio.results.base import ResultWarning
from raydlio.units import MIB
from tests.support.results import (
    STORED,
    saved,
    stored,
    synthetic,
    unfinished,
    with_figures,
)
from tests.support.workloads import tiny, write_dataset

MARKUP = ["<script>", "<b>h</b>", "<img src=x onerror=alert(1)>", "</script><!--", "&lt;%{x}"]
TRAINING_CHARTS = [
    "AU over time",
    "Throughput over time",
    "Where each step's time went",
    "Which ranks waited for data",
    "Read latency by host",
    "Read latency",
]


@pytest.fixture
def show(visit, tmp_path):
    def show(*results, **settings):
        made = raydlio.report(*results, output=tmp_path / "report.html")
        return visit(Path(made.html_path), **settings)

    return show


def figure(tab, title):
    return json.loads(tab.page.locator(f'.chart[aria-label="{title}"] + script').text_content())


def test_a_real_run_loads_back_and_is_drawn(cluster, show, tmp_path):
    workload = tiny(model={"name": "<script>"}, train={"epochs": 2})
    data = write_dataset(workload, tmp_path / "<script>")
    for number, path in enumerate(sorted(data.glob("train/*"))):
        path.rename(path.with_name(f"<script>{number}.npz"))
    result = raydlio.run(workload, data_dir=data, num_accelerators=2, hosts="h1,h2")

    loaded = raydlio.load_result(result.results_path)
    assert loaded == result
    for table in ("steps", "reads", "latencies", "host_figures", "timeline"):
        assert getattr(loaded, table).equals(getattr(result, table))

    tab = show(result.results_path)
    assert tab.drawn() == TRAINING_CHARTS
    assert tab.texts("h1") == ["<script>, 2 accelerators"]
    assert f"AU {result.train.au_percent:.2f}%" in tab.texts(".headline")[0]
    assert result.diagnosis.summary in tab.texts(".verdict p")
    assert "<script>" in result.evidence.slowest_reads[0].file
    assert result.evidence.slowest_reads[0].file in tab.texts("td")


def test_markup_in_names_stays_text_on_a_narrow_dark_screen(show):
    result = replace(synthetic(MARKUP, 1, 4), warnings=tuple(ResultWarning(m, m) for m in MARKUP))
    tab = show(result, width=380, color_scheme="dark")
    assert tab.drawn() == TRAINING_CHARTS
    ticks = tab.texts(".ytick text")
    for rank, name in enumerate(MARKUP):
        assert {name, f"{name} · {rank}"} <= set(ticks)
        assert name in tab.texts("td")
        assert name in tab.texts(".warnings li")
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 380


def test_one_slow_rank_of_1024_stands_out(show, tmp_path):
    hosts = [f"node{number:03}" for number in range(128)]
    tab = show(saved(synthetic(hosts, 8, 500, slow_rank=777), tmp_path))
    assert tab.drawn() == TRAINING_CHARTS
    assert (tmp_path / "report.html").stat().st_size < 10e6
    (heat,) = figure(tab, "Which ranks waited for data")["data"]
    assert [row for row, shares in enumerate(heat["z"]) if max(shares) > 30] == [777 // 16]
    assert set(figure(tab, "AU over time")["data"][0]["y"]) == {25}
    assert set(figure(tab, "Throughput over time")["data"][0]["y"]) == {1 / 0.4}  # GiB/s
    labels = figure(tab, "Read latency by host")["layout"]["yaxis"]["ticktext"]
    assert (len(labels), labels[0]) == (10, "node127")


def test_a_pause_between_short_epochs_does_not_dilute_their_throughput():
    result = stored()
    (chart,) = (each for each in training_charts(result) if each.title == "Throughput over time")
    rates = chart.figure["data"][0]["y"]
    assert None in rates
    assert max(filter(None, rates)) >= result.train.read_bytes_per_s / MIB


def test_a_failed_run_looks_it_and_shows_no_figure(show):
    tab = show(unfinished())
    assert tab.drawn() == TRAINING_CHARTS[:4]
    assert tab.texts(".verdict.broken .headline") == ["FAILED: this is not a result"]
    assert "rank 1 on h2 stalled" in tab.texts(".verdict p")
    assert not {"AU", "Throughput"} & set(tab.texts(".tiles span"))


def test_a_search_shows_its_curve_and_draws_a_trial_when_opened(show):
    search, tab = stored("find-max"), show(STORED / "find-max")
    assert tab.drawn() == ["AU by accelerators", "DLIO's throughput by accelerators"]
    assert tab.texts(".headline")[0] == search.summary
    assert figure(tab, "AU by accelerators")["data"][0]["x"] == sorted(
        trial.accelerators for trial in search.trials
    )
    tab.page.locator("details.result > summary").first.click()
    assert "AU over time" in tab.drawn()


def test_several_results_are_set_side_by_side(show):
    small = with_figures(stored(), au_percent=95, meets_au_bar=True)
    large = with_figures(synthetic(["h1"], 8, 2), au_percent=60, meets_au_bar=False)
    before_any_step = replace(unfinished("interrupted"), steps=stored().steps[:0])
    results = (large, small, before_any_step, stored("checkpoint"))
    tab = show([replace(each, results_path=f"/r/{n}") for n, each in enumerate(results)])
    curve = figure(tab, "AU by accelerators")["data"][0]
    assert (curve["x"], curve["y"]) == ([2, 8], [95, 60])
    assert tab.texts(".headline")[0].endswith("1 failed or interrupted")
    assert "INTERRUPTED" in tab.texts("td")
    tab.page.locator("details.result > summary").last.click()
    assert tab.drawn()[-2:] == ["Checkpoints", "Each rank's own time"]
