"""One real run of `raydlio io`, whose tests take turns with a peer's."""

import tempfile

from raydlio.kinds.io.driver import Io
from raydlio.kinds.io.settings import IoSettings
from raydlio.runner.run import run_job


def in_a_run(work, **given):
    """Returns `work(tester)`, which is called in place of the run's own order of tests."""
    settings, returned = IoSettings(progress=False, **given), []

    class Turns(Io):
        def measure(self, group):
            returned.append(work(self._tester))
            self._tests.append(self._tester.metadata())  # A result needs one.

        def verify(self, group):
            """The peer has written its own bytes into the files."""

    with tempfile.TemporaryDirectory() as results:
        run_job(Turns(settings), settings, results)
    return returned[0]


def in_turns(ours, theirs, rounds):
    """Pairs of what the two return. Each goes first in every other round."""
    for turn in range(rounds):
        if turn % 2:
            peer = theirs()
            yield ours(), peer
        else:
            yield ours(), theirs()
