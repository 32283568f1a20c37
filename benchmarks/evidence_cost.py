"""What collecting the evidence costs a rank: epochs with and without it, taken in turns.

The files stay in the page cache, so that the storage adds no noise and hides no cost.
"""

import contextlib
import statistics
import tempfile
from typing import Annotated
from unittest import mock

from benchmarks.common.figure import Figure, beside, medians
from raydlio import Workload
from raydlio.dataset import writer
from raydlio.dataset.names import Names
from raydlio.dataset.shards import PatternFiles
from raydlio.kinds.training import rank as loop
from raydlio.kinds.training.diagnosis.totals import sampled_reads
from raydlio.kinds.training.epochs import figures_of
from raydlio.kinds.training.read_plan import plan_reading
from raydlio.metrics.records import steps_table
from raydlio.rank.context import RankContext
from raydlio.rank.process import tune_process
from raydlio.storage.base import Lane, StorageOptions
from raydlio.units import counted

STEP_S = 0.0035
FILES = 512
TARGET_POINTS = 0.5


@contextlib.contextmanager
def without_evidence():
    """No read is logged and no recorder runs. Two clock readings a file remain."""
    reset = Lane.reset
    with (
        mock.patch.object(Lane, "reset", lambda lane, log=None: reset(lane)),
        mock.patch.object(loop, "Recorder", mock.MagicMock()),
        mock.patch.object(loop.CpuMeter, "count_reader", lambda meter: None),
    ):
        yield


def epoch(context, workload, steps):
    """Its AU, and the rank's CPU time for each read."""
    batch = workload.reader.batch_size
    files = list(PatternFiles(Names.of(workload, "train"), FILES, 1).deal(FILES, 1)(0))
    orders = loop.Epoch(
        phase="train",
        number=1,
        steps=steps,
        batch_size=batch,
        reading=plan_reading(workload, batch, objects=False),
        sampled_reads=sampled_reads(1, 1),
    )
    loop.prepare_epoch(context, orders, [files[i % FILES] for i in range(steps * batch)])
    counter = loop.run_epoch(context)
    table = steps_table([context.steps.take()])
    figures = figures_of(workload, table, "train", 1, steps, completed=True)
    return figures.au_percent, 1e6 * counter.cpu.running_s / counter.requests


def measure(*, seconds: Annotated[float, "the length of an epoch"] = 2, rounds: int = 10):
    steps = max(2, int(seconds / STEP_S))
    tune_process("none", 0)
    costs = []
    for batch in (1, 16):
        workload = Workload.from_dict(
            {
                "dataset": {"format": "npz", "num_files_train": FILES},
                "reader": {"batch_size": batch, "read_threads": 4, "evict": False},
                "train": {"computation_time": STEP_S},
            }
        )
        with tempfile.TemporaryDirectory() as folder:
            context = RankContext()
            writer.set_up(context, workload, folder)
            writer.write(context, [])
            loop.set_up(context, workload, folder, StorageOptions())
            epoch(context, workload, FILES // batch)  # Fills the cache.
            runs = {False: [], True: []}
            for turn in range(rounds):
                for collects in (False, True) if turn % 2 else (True, False):
                    with contextlib.nullcontext() if collects else without_evidence():
                        runs[collects].append(epoch(context, workload, steps))
        (au_off, cpu_off), (au_on, cpu_on) = map(medians, runs.values())
        pairs = zip(runs[False], runs[True], strict=True)
        costs.append(statistics.median(off[0] - on[0] for off, on in pairs))
        case = f"while collecting evidence, {counted(batch, 'read')} a step"
        yield Figure(f"AU {case}", au_on, "%", peer="without", peer_value=au_off)
        yield beside(f"CPU time of a read {case}", cpu_on, "µs", "without", cpu_off)
    what = f"AU lost to collecting evidence, {STEP_S * 1e3:g} ms steps"
    yield Figure(what, max(costs), "points", at_most=TARGET_POINTS)
