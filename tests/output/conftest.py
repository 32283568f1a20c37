import pytest

from tests.support.browser import chromium


@pytest.fixture(scope="module")
def new_tab():
    with chromium() as visit:
        yield visit


@pytest.fixture
def visit(new_tab):
    """Opens a file in a new tab. The test fails if the page had a problem."""
    tabs = []

    def visit(path, *size, **settings):
        tabs.append(new_tab(path, *size, **settings))
        return tabs[-1]

    yield visit
    for tab in tabs:
        tab.page.close()
        assert tab.problems == []
