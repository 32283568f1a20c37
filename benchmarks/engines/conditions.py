"""The storages on which raydlio is held against real engines, and a cell of that table."""

import contextlib

from benchmarks.common.figure import beside
from tests.support.delays import Behaviour
from tests.support.slow_filesystem import slow_filesystem

CONDITIONS = {
    # As a network filesystem in good health. With less delay, two cores would be the limit.
    "healthy": Behaviour(latency_s=0.002, bytes_per_s=100e6),
    "latency": Behaviour(latency_s=0.02, bytes_per_s=100e6),
    "cap": Behaviour(latency_s=0.002, bytes_per_s=20e6),
    "metadata": Behaviour(latency_s=0.002, bytes_per_s=100e6, metadata_s=0.05),
}


@contextlib.contextmanager
def mounted(folder, condition, *, writable=False):
    """A new and cold view of the folder: its path, and the `Remote` that logs its requests."""
    with slow_filesystem(folder, CONDITIONS[condition], writable=writable, remote=True) as storage:
        yield storage.addresses[0], storage


def cell(row, condition, ours, theirs, unit, tolerance):
    """`tolerance` is the share by which the two may differ."""
    target = {"at_least": 1 - tolerance, "at_most": 1 + tolerance}
    return beside(f"{row}; {condition}", ours, unit, "the engine", theirs, **target)
