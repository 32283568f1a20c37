"""The charts along a result's time, in a real browser."""

import contextlib
import re
import time
from dataclasses import replace
from datetime import datetime, timedelta
from pathlib import Path
from unittest.mock import patch

import pytest

import raydlio
from raydlio.output.html import plotting as plot
from raydlio.results.incidents import Outage, Slowdown
from raydlio.results.kinds import view_of
from raydlio.storage.posix import PosixSource
from tests.support import jobs
from tests.support.results import stored
from tests.support.workloads import tiny, write_dataset

OUTAGE_S = 4
ALONG_TIME = ["AU over time", "Throughput over time", "Which ranks waited for data"]
RANGES = """() => [...document.querySelectorAll(".chart")]
    .filter(chart => chart.layout?.meta).map(chart => chart.layout.xaxis.range.join(" to "))"""


@contextlib.contextmanager
def storage_that_stops(after_reads):
    """Yields a list that gets the moment at which it stopped."""
    fetch, reads, stopped = PosixSource._fetch, [], []

    def waiting(source, *arguments):
        reads.append(source)
        if len(reads) >= after_reads:
            stopped[:] = stopped or [time.time()]
            time.sleep(max(0, stopped[0] + OUTAGE_S - time.time()))
        return fetch(source, *arguments)

    with patch.object(PosixSource, "_fetch", waiting):
        yield stopped


@pytest.fixture(scope="module")
def planted(tmp_path_factory):
    """A training run with an outage, and when that began."""
    folder = tmp_path_factory.mktemp("planted")
    workload = tiny(dataset={"num_files_train": 240}, train={"computation_time": 0.06})
    data = write_dataset(workload, folder / "data")
    with jobs.without_ray(), storage_that_stops(120) as stopped:
        result = raydlio.run(
            workload, data_dir=data, results_dir=folder, num_accelerators=2, probe=False
        )
    return result, datetime.fromtimestamp(stopped[0])


@pytest.fixture
def show(visit, tmp_path):
    def show(*results, **settings):
        made = raydlio.report(*results, output=tmp_path / "report.html")
        tab = visit(Path(made.html_path), **settings)
        tab.drawn()
        return tab

    return show


def chart(tab, title):
    return tab.page.locator(f'.chart[aria-label="{title}"]').first


def middle_of(tab, title):
    chart(tab, title).evaluate("chart => chart.scrollIntoView({block: 'center'})")
    box = chart(tab, title).locator(".nsewdrag").bounding_box()
    return box["x"] + box["width"] / 2, box["y"] + box["height"] / 2


def zoom_in(tab, title):
    x, y = middle_of(tab, title)
    tab.page.mouse.move(x - 60, y)
    tab.page.mouse.down()
    tab.page.mouse.move(x + 60, y, steps=5)
    tab.page.mouse.up()


def test_an_outage_is_labelled_at_its_time_of_day_where_the_curve_falls(planted, show):
    result, stopped = planted
    tab = show(result, timezone_id="Asia/Kolkata")  # The reader's zone plays no part.
    for title in ALONG_TIME:
        (label,) = chart(tab, title).locator(".annotation-text").all_text_contents()
        assert re.fullmatch(r"Outage, [\d.]+ s", label)
        ticks = chart(tab, title).locator(".xtick text").all_text_contents()
        near = {f"{stopped + timedelta(seconds=s):%H:%M:%S}" for s in range(-20, 40)}
        assert len(ticks) > 1 and set(ticks) <= near
    curve, band = chart(tab, "Throughput over time").evaluate(
        "chart => [chart.data[0], chart.layout.shapes[0]]"
    )
    start, end = map(datetime.fromisoformat, (band["x0"], band["x1"]))
    assert abs((start - stopped).total_seconds()) < 1
    rates = dict(zip(map(datetime.fromisoformat, curve["x"]), curve["y"], strict=True))
    inside = [rate for at, rate in rates.items() if start < at < end]
    before = [rate for at, rate in rates.items() if at < start]
    assert sorted(inside)[len(inside) // 2] < sorted(before)[len(before) // 2] / 5


def test_the_time_charts_of_one_result_zoom_together(planted, show):
    other = replace(planted[0], results_path="/results/other")
    tab = show([planted[0], other])
    tab.page.evaluate("document.querySelectorAll('details').forEach(each => each.open = true)")
    tab.drawn()
    (whole,) = set(tab.page.evaluate(RANGES))
    zoom_in(tab, "AU over time")
    tab.page.wait_for_function(f"new Set(({RANGES})()).size == 2")
    zoomed = tab.page.evaluate(RANGES)
    assert zoomed[0] != whole
    assert zoomed == [zoomed[0]] * 3 + [whole] * 3
    tab.page.mouse.dblclick(*middle_of(tab, "Throughput over time"))
    tab.page.wait_for_function(f"whole => ({RANGES})().every(each => each == whole)", arg=whole)


def test_a_swipe_over_a_chart_scrolls_the_page(planted, show):
    tab = show(planted[0], width=390, height=700, has_touch=True, is_mobile=True)
    x, y = middle_of(tab, "AU over time")
    ranges, top = tab.page.evaluate(RANGES), tab.page.evaluate("scrollY")
    touch = tab.page.context.new_cdp_session(tab.page)
    for kind, up in (("touchStart", 0), *(("touchMove", 20 * n) for n in range(1, 11))):
        point = {"x": x + up / 5, "y": y - up}
        touch.send("Input.dispatchTouchEvent", {"type": kind, "touchPoints": [point]})
    touch.send("Input.dispatchTouchEvent", {"type": "touchEnd", "touchPoints": []})
    tab.page.wait_for_function("top => scrollY > top + 100", arg=top, timeout=20_000)
    assert tab.page.evaluate(RANGES) == ranges


def test_charts_in_folded_sections_are_drawn_for_printing(show):
    tab = show(stored("find-max"))
    undrawn = "[...document.querySelectorAll('.chart')].filter(c => !c.querySelector('svg')).length"
    assert tab.page.evaluate(undrawn) > 0
    assert tab.page.evaluate(f"dispatchEvent(new Event('beforeprint')), {undrawn}") == 0


def test_a_chart_is_drawn_once_all_the_sections_around_it_are_open(show):
    tab = show(stored("find-max"))
    tab.page.evaluate("""() => {
        const inner = document.querySelector("details.result");
        const outer = document.createElement("details");
        inner.replaceWith(outer), outer.append(inner), outer.id = "outer", inner.open = true;
    }""")
    assert "AU over time" not in tab.drawn()
    tab.page.evaluate("document.getElementById('outer').open = true")
    assert "AU over time" in tab.drawn()


def io(place, results):
    return raydlio.io(
        data_dir=place,
        results_dir=results,
        tests="write,read",
        num_processes=1,
        depth=1,
        duration=0.6,
        file_size="8MiB",
    )


def mix(place, results):
    job = "kind: kvcache, model: tiny-1b, num_accelerators: 1, scale: 0.001, duration: 1, rate: 20"
    both = ", ".join(f"{{name: {name}, {job}, cache_dir: {place}/{name}}}" for name in "ab")
    (file := results.with_name("mix.yaml")).write_text(f"jobs: [{both}]")
    return raydlio.mix(file, results_dir=results)


@pytest.mark.parametrize(
    "verb", [jobs.train, jobs.checkpoint, jobs.kvcache, jobs.model_load, io, mix]
)
def test_every_kind_draws_its_time_within_its_run_and_marks_incidents(verb, show, tmp_path):
    with jobs.without_ray():
        result = raydlio.load_result(verb(tmp_path / "d", tmp_path / "r").results_path)
    when = {"start_s": 0, "at": result.timed_from, "hosts": ("h",)}
    slow = Slowdown(**when, duration_s=0.02, phase="", bytes_per_s=1, usual_bytes_per_s=9)
    result = replace(
        result, outages=(Outage(**when, duration_s=0.01, requests=1),), slowdowns=(slow,)
    )
    timed = [each for each in view_of(result).charts if "meta" in each.figure["layout"]]
    assert timed
    tab = show(result)
    began, ended = (at[:23].replace("T", " ") for at in (result.timed_from, result.ended_at))
    for each in timed:
        assert all(began <= at[:23] <= ended for trace in each.figure["data"] for at in trace["x"])
        labels = chart(tab, each.title).locator(".annotation-text").all_text_contents()
        assert labels == ["Slowdown, 20 ms", "Outage, 10 ms"]


def test_a_chart_with_nothing_to_show_is_left_out():
    result = stored()
    steps = result.steps.set_column(
        result.steps.column_names.index("bytes_read"), "bytes_read", [[0] * len(result.steps)]
    )
    titles = [each.title for each in view_of(replace(result, steps=steps, timeline=None)).charts]
    assert "AU over time" in titles
    assert "Throughput over time" not in titles


@pytest.mark.parametrize(
    ("unit", "value", "fitting", "shown"),
    [("MiB/s", 3 * 2**20, "TiB/s", 3), ("MiB/s", 2**-10, "KiB/s", 1), ("ms", 180_000, "min", 3)],
)
def test_an_axis_takes_the_unit_that_fits_its_values(unit, value, fitting, shown):
    data = [plot.bars("", [0, 1], [value, None], plot.BLUE)]
    figure = plot.chart("", "", data, {}, plot.rate_axis(unit)).figure
    assert figure["layout"]["yaxis"]["title"]["text"] == fitting
    assert figure["data"][0]["y"] == [shown, None]
