"""`pytest --quick`: the tests that stay inside pytest's own process.

Those that ask for a cluster, a server, a browser or the command are left out. Any other is stopped,
and reported as skipped, at the moment when it would start a program or connect to Ray. A test
with many cases runs those that fit into its share of the minute.
"""

import contextlib
import multiprocessing.process
import os
import sys
from collections import Counter
from unittest.mock import patch

import pytest

SERVICES = {"shared_cluster", "s3_server", "start", "visit"}
"""Fixtures. Every other that needs one of them is left out with it."""
_LARGE_FILES = "fixtures"
_SHARE_S = 0.15
_STARTS = {"subprocess.Popen", "os.fork", "os.forkpty", "os.posix_spawn", "os.system"}
_OF_THE_STANDARD_LIBRARY = {"uname", "ldconfig"}  # `platform` and `ctypes` ask these.
_REASON = "it starts a program or uses Ray"


class QuickTier:
    """A plug-in of pytest."""

    def __init__(self):
        self._is_guarding = self._has_refused = False
        self._spent_s = Counter()
        sys.addaudithook(self._audit)

    @pytest.hookimpl(trylast=True)
    def pytest_collection_modifyitems(self, config, items):
        kept = {item for item in items if not {*SERVICES, _LARGE_FILES} & set(item.fixturenames)}
        config.hook.pytest_deselected(items=[item for item in items if item not in kept])
        items[:] = [item for item in items if item in kept]

    @pytest.hookimpl(wrapper=True)
    def pytest_runtestloop(self, session):
        if session.config.pluginmanager.has_plugin("dsession"):  # It only starts the workers.
            return (yield)
        with contextlib.ExitStack() as stack:
            stack.enter_context(patch("ray.init", self._refuse))
            stack.enter_context(
                patch.object(multiprocessing.process.BaseProcess, "start", self._refuse)
            )
            stack.enter_context(patch.object(self, "_is_guarding", True))
            return (yield)

    def pytest_sessionstart(self, session):
        if reporter := session.config.pluginmanager.get_plugin("terminalreporter"):
            reporter.reportchars = "fE"  # Hundreds of skips are expected.

    @pytest.hookimpl(tryfirst=True)
    def pytest_runtest_setup(self, item):
        if self._spent_s[item.path, item.originalname] > _SHARE_S:
            pytest.skip("a further case")

    @pytest.hookimpl(wrapper=True)
    def pytest_runtest_makereport(self, item):
        """The refusal may have reached the test as another error, or from another thread."""
        report = yield
        self._spent_s[item.path, item.originalname] += report.duration
        if self._has_refused and not report.passed:
            report.outcome, report.longrepr = "skipped", (__file__, 0, _REASON)
        if report.when == "teardown":
            self._has_refused = False
        return report

    def _audit(self, event, arguments):
        if self._is_guarding and event in _STARTS:
            program = os.path.basename(str(arguments[0])) if arguments else ""
            if program not in _OF_THE_STANDARD_LIBRARY:
                self._refuse()

    def _refuse(self, *_, **__):
        self._has_refused = True
        pytest.skip(_REASON)
