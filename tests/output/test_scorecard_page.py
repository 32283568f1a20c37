"""The page of a suite and of a comparison, in a real browser."""

import csv
import re
from pathlib import Path

import pytest

import raydlio
from tests.support.results import STORED
from tests.support.systems import CACHED, OUTAGE, system

LONG = "Vendor X HyperScale 9000 all-flash cluster with 48 nodes, firmware 12.4, "
MARKUP = "<img src=x onerror=alert(1)></script>"
SUITES = ["one", "one, broken", "two", "two, long labels", "four", "four, broken"]
BEYOND_THE_SCREEN = """() => {
    const texts = document.createTreeWalker(document.querySelector("main"), NodeFilter.SHOW_TEXT);
    const range = document.createRange(), found = [];
    while (texts.nextNode()) {
        if (texts.currentNode.parentElement.closest(".chart")) continue;
        range.selectNode(texts.currentNode);
        const box = range.getBoundingClientRect();
        if (box.right > innerWidth || box.left < 0) found.push(texts.currentNode.data);
    }
    return found;
}"""
OPEN_ALL = "() => document.querySelectorAll('details').forEach(each => { each.open = true })"


@pytest.fixture(scope="module")
def pages(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pages")
    fast = system(folder, "NVMe array", 12_000, hosts=12, meta={"drives": "24 NVMe"})
    slow, third = system(folder, "Object store", 900, hosts=4), system(folder, "NFS", 200)
    doubts = {"Large files": OUTAGE, "Raw speed": CACHED}
    shaky = system(folder, f"{LONG}tuned", 11_500, warnings=doubts, meta={MARKUP: MARKUP})
    failed = system(folder, MARKUP, 3000, failed="Checkpoints")
    compared = {
        "two": (fast, slow),
        "two, long labels": (system(folder, f"{LONG}stock", 2000), shaky),
        "four": (slow, fast, third, system(folder, "Parallel FS", 5000)),
        "four, broken": (fast, slow, shaky, failed),
        "runs": (STORED / "training", STORED / "training"),
    }
    for name, results in compared.items():
        raydlio.compare(*results, html=folder / f"{name}.html", csv=folder / f"{name}.csv")
    for name, result in {"one": slow, "one, broken": failed, "run": STORED / "training"}.items():
        raydlio.report(result, output=folder / f"{name}.html")
    return folder


@pytest.fixture
def show(visit, pages):
    def show(name, width=1280, height=800, **settings):
        return visit(pages / f"{name}.html", width, height, **settings)

    return show


@pytest.mark.parametrize("name", SUITES)
def test_the_first_screen_answers_the_four_questions(show, name):
    tab, systems = show(name), {"one": 1, "two": 2, "fou": 4}[name[:3]]
    assert tab.texts(".question h2") == ["Raw speed", "Training", "Checkpoints", "Inference"]
    rows = 9 if name == "one, broken" else 10
    assert (len(tab.texts(".row")), len(tab.texts("a.line"))) == (rows, rows * systems)
    key = tab.page.locator(".key").bounding_box()
    assert key["y"] + key["height"] <= 800
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 1280


@pytest.mark.parametrize("name", ["two", "four"])
def test_the_winner_has_the_longest_bar_and_the_csv_the_same_figures(show, pages, name):
    tab = show(name)
    for row in tab.page.locator(".row").all():
        widths = [bar.bounding_box()["width"] for bar in row.locator(".bar").all()]
        assert row.locator(".line.won .bar").bounding_box()["width"] == max(widths) > 100
        assert row.locator(".call").text_content().startswith(("NVMe array: ", "NVMe array is"))
    with open(pages / f"{name}.csv", newline="") as file:
        assert tab.texts(".figure") == [row["text"] for row in csv.DictReader(file)]
    assert tab.texts(".row h3 .tag") == ["projected"] * 3


def test_what_broke_is_said_first_and_marked_in_its_rows(show):
    tab = show("four, broken")
    (alert,) = tab.texts(".alert")
    assert "had an outage in Large files" in alert and "Checkpoints failed" in alert
    above, below = (tab.page.locator(each).first.bounding_box() for each in (".alert", ".headline"))
    assert above["y"] < below["y"]
    assert tab.texts(".line .tag") == ["flattered"] * 3 + ["outage"]
    assert tab.texts(".line.failed .figure") == ["Failed"] * 2
    assert not tab.texts(".line.failed .bar")
    assert tab.texts(".systems b")[2:] == [f"[C] {LONG}tuned", f"[D] {MARKUP}"]


@pytest.mark.parametrize("name", ["one", "two", "four, broken", "runs", "run"])
def test_nothing_is_off_the_screen_of_a_phone(show, name):
    tab = show(name, 390, 844)
    tab.page.evaluate(OPEN_ALL)
    assert tab.drawn()
    assert tab.page.evaluate(BEYOND_THE_SCREEN) == []
    assert tab.page.evaluate("document.documentElement.scrollWidth") == 390


@pytest.mark.parametrize(("name", "line", "title"), [("one", 3, ""), ("two", 7, " · Object store")])
def test_a_bar_opens_its_evidence_at_the_limit(show, name, line, title):
    tab = show(name)
    for _ in range(2):  # The second click changes no address.
        tab.page.locator("a.line").nth(line).click()
        opened = tab.page.locator("details.result[open]")
        opened.wait_for()
        assert opened.locator("summary").first.text_content().startswith(f"Large files{title}: ")
        assert opened.locator(".verdict p").all_text_contents() == [
            "Limit: the storage's bandwidth",
            "The storage gives no more bytes a second.",
            "Try next: Add drives or servers.",
        ]
        assert "AU by accelerators" in tab.drawn()
        assert 0 <= opened.locator(".verdict").bounding_box()["y"] < 200
        assert opened.locator(".tiles b").first.text_content() == tab.texts(".figure")[line]
        opened.locator("summary").first.click()


def test_every_bar_leads_somewhere(show):
    tab = show("four, broken")
    targets = tab.page.locator("a.line").evaluate_all("all => all.map(a => a.hash.slice(1))")
    assert set(targets) == set(
        tab.page.locator("details.result").evaluate_all("all => all.map(d => d.id)")
    )
    tab.page.locator("a.line.failed").first.click()
    tab.page.locator("details.result[open]").wait_for()
    assert "No space left on device" in tab.texts("details[open] .verdict p")


@pytest.mark.parametrize("has_clipboard_api", [True, False])
def test_the_button_copies_the_command(show, has_clipboard_api):
    tab = show("two")
    if not has_clipboard_api:
        tab.page.evaluate("delete Navigator.prototype.clipboard")
    assert tab.texts(".commands pre")[0] == "raydlio suite --data-dir /d"
    for command in tab.page.locator(".command").all()[1:]:
        command.locator("button").click()
        command.get_by_text("Copied").wait_for()
        tab.page.evaluate("document.body.appendChild(document.createElement('textarea')).focus()")
        tab.page.keyboard.press("Control+V")
        pasted = tab.page.locator("textarea").last.input_value()
        assert pasted == command.locator("pre").text_content()
    assert pasted.startswith("raydlio compare /")


def test_the_focus_shows_in_the_dark(show):
    tab = show("two", color_scheme="dark")
    tab.page.keyboard.press("Tab")
    kind, colour = tab.page.evaluate("""() => {
        const style = getComputedStyle(document.activeElement);
        return [style.outlineStyle, style.outlineColor];
    }""")
    assert kind == "solid" and min(map(int, re.findall(r"\d+", colour))) > 200


def test_printing_unfolds_everything_and_folds_it_again(show):
    tab = show("two")
    tab.page.evaluate("""() => matchMedia("print").addEventListener("change", (event) => {
        if (event.matches) window.printed = {
            folded: document.querySelectorAll("details:not([open])").length,
            blank: document.querySelectorAll(".chart:not(:has(.point, .js-line))").length,
            charts: document.querySelectorAll(".chart").length,
        };
    })""")
    assert tab.page.pdf().startswith(b"%PDF")
    printed = tab.page.evaluate("window.printed")
    assert (printed["folded"], printed["blank"]) == (0, 0) and printed["charts"] > 10
    assert tab.page.locator("details[open]").count() == 0


@pytest.mark.parametrize("name", ["four, broken", "runs", "run"])
def test_a_printed_page_cuts_nothing_off_and_has_no_codes_or_raw_numbers(show, pages, name):
    tab = show(name, 720)
    tab.page.emulate_media(media="print")
    tab.page.wait_for_function("!document.querySelector('details:not([open])')")
    assert tab.page.evaluate(BEYOND_THE_SCREEN) == []
    text = tab.page.inner_text("main")
    assert not re.search(r"storage_bandwidth|page_cache|short_run|146600628|\d\.\d{7}", text)
    assert name == "run" or "±" not in text  # A single run's page has its epochs' deviation.
    first = re.search(r"(Accelerator utilization \()?\bAU\b.*", text)[0]
    assert "accelerator utilization" in first.lower()
    assert Path(pages / f"{name}.html").stat().st_size < 10e6
