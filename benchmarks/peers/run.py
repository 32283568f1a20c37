"""raydlio beside DLIO 2.0.0 and fio: the same files, in turns, repeated."""

import tempfile
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from benchmarks.common.figure import median_of
from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import (
    require_in_venv,
    require_programs,
    require_space,
)
from benchmarks.peers import cost, sameness, speed
from benchmarks.peers.bench import Bench
from benchmarks.peers.tools import Dlio
from raydlio.units import GIB

NEEDED_BYTES = 20 * GIB
USUAL = (
    *(speed.large_reads, speed.small_files, cost.cpu, cost.accelerators, speed.null_au),
    *(cost.memory, cost.flat_memory, speed.start_up, speed.datagen, sameness.agreement),
)
ON_REQUEST = (sameness.long_agreement, sameness.formats)
CASES = {case.__name__: case for case in USUAL + ON_REQUEST}


def measure(
    *,
    dlio: Annotated[Path, "a virtual environment with DLIO 2.0.0"],
    folder: Annotated[Path, "on the disk to measure"] = Path(),
    repeats: int = 3,
    only: Sequence[Literal[tuple(CASES)]] = tuple(case.__name__ for case in USUAL),
):
    require_in_venv(dlio, "dlio_benchmark", "--dlio")
    require_programs("fio", "mpirun")
    require_space(folder, NEEDED_BYTES)
    with memory_guard(), tempfile.TemporaryDirectory(dir=folder) as own:
        bench = Bench(Path(own).absolute(), Dlio(dlio))
        for name in only:
            figures = defaultdict(list)
            for _ in range(repeats):
                for figure in CASES[name](bench):
                    figures[figure.what].append(figure)
            yield from map(median_of, figures.values())
