"""The tasks that begin and end the record of a rank's operations."""

from __future__ import annotations

import os
from typing import NamedTuple

from raydlio.rank.context import RankContext
from raydlio.rank.kernel import MachineMeter, NicenessMeter
from raydlio.rank.recorder import OperationRecorder


class CpuTaken(NamedTuple):
    cores: float
    """By this rank's process."""
    busy_share: float
    """Of the whole machine's CPU time, by all programs."""
    cpus: int
    niceness: int = 0
    queued_share: float = 0.0
    """Of the time, what it waited for a CPU at a niceness above 0."""


def start(context: RankContext) -> None:
    context.state[MachineMeter] = MachineMeter()
    context.state[NicenessMeter] = NicenessMeter()
    context.meet()  # So that all ranks count from one moment.
    context.recorder = OperationRecorder(context.rank, context.activity)


def stop(context: RankContext) -> CpuTaken:
    assert context.recorder
    machine: MachineMeter = context.state.pop(MachineMeter)
    priority: NicenessMeter = context.state.pop(NicenessMeter)
    return CpuTaken(
        context.recorder.close(),
        machine.busy_share(),
        os.cpu_count() or 1,
        priority.niceness,
        priority.queued_share(),
    )
