"""Headless Chromium, with a record of all that a page logs and asks for."""

import contextlib
import os
import shutil
from dataclasses import dataclass, field

import pytest

MISSING = "no Chromium is on PATH: install Debian's chromium"
_QUIET = (
    "--disable-gpu",
    "--disable-quic",
    "--no-first-run",
    "--disable-background-networking",
    "--disable-component-update",
    "--disable-sync",
    "--host-resolver-rules=MAP * ~NOTFOUND",
)


@dataclass
class Tab:
    page: object
    problems: list = field(default_factory=list)
    """Console errors and warnings, exceptions, dialogs, and requests for anything but the page."""

    def texts(self, selector):
        return self.page.locator(selector).all_text_contents()

    def drawn(self):
        """The titles of the open charts, once each has put marks on the screen."""
        self.page.wait_for_function(
            """() => [...document.querySelectorAll(".chart")]
                .filter(chart => !chart.closest("details:not([open])"))
                .every(chart => chart.querySelector(".point, .js-line, .hm image"))""",
            timeout=90_000,
        )
        charts = self.page.locator(".chart.js-plotly-plot").all()
        return [chart.get_attribute("aria-label") for chart in charts]


@contextlib.contextmanager
def chromium():
    """Yields a function that opens a file in a new tab."""
    if not (binary := shutil.which("chromium") or shutil.which("chromium-browser")):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(MISSING)
    from playwright.sync_api import sync_playwright

    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=binary, args=_QUIET)

        def visit(path, width=1200, height=900, **settings):
            page = browser.new_page(viewport={"width": width, "height": height}, **settings)
            tab, url = Tab(page), path.as_uri()
            note = tab.problems.append
            page.on("console", lambda line: line.type in ("error", "warning") and note(line.text))
            page.on("pageerror", note)
            page.on("dialog", lambda dialog: (note(dialog.message), dialog.dismiss()))
            page.on("request", lambda request: request.url != url and note(request.url))
            page.goto(url, timeout=90_000)
            return tab

        with contextlib.closing(browser):
            yield visit
