"""raydlio beside real data loaders, on the same files over storage that misbehaves.

It fails if a loader could not be measured. See docs/fidelity.md.
"""

import contextlib
import json
import signal
import sys
import traceback
from collections.abc import Sequence
from importlib.util import find_spec
from pathlib import Path
from typing import Annotated, Literal

from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import (
    AtLeast,
    Refused,
    require_in_venv,
    require_programs,
)
from benchmarks.fidelity import table
from benchmarks.fidelity.bench import Bench
from benchmarks.fidelity.cells import measure_cells
from benchmarks.fidelity.conditions import CONDITIONS
from benchmarks.fidelity.loaders import LOADERS
from tests.support import dataset_libraries, s3, slow_filesystem

LOADER_NAMES = tuple(loader.name for loader in LOADERS)
CONDITION_NAMES = tuple(condition.name for condition in CONDITIONS)


def measure(
    *,
    dlio: Annotated[Path | None, "a virtual environment with DLIO 2.0.0, torch, TensorFlow"] = None,
    fork: Annotated[Path | None, "a virtual environment with MLPerf's DLIO"] = None,
    loaders: Sequence[Literal[LOADER_NAMES]] = LOADER_NAMES,
    conditions: Sequence[Literal[CONDITION_NAMES]] = CONDITION_NAMES,
    # With fewer steps, some faults would not occur.
    steps: Annotated[int, "about this many of 0.1 s", AtLeast(40)] = 100,
    at_once: Annotated[int, "cells side by side"] = 2,
    output: Annotated[Path, "for all that is known of each cell"] = Path("results/fidelity.json"),
    requests: Annotated[bool, "also save each request that the storage saw"] = False,
):
    loaders = [LOADERS[LOADER_NAMES.index(name)] for name in loaders]
    conditions = [CONDITIONS[CONDITION_NAMES.index(name)] for name in conditions]
    environments, output = {"dlio": dlio, "fork": fork}, output.absolute()
    for loader in loaders:
        require_all_of(loader, environments.get(loader.environment))
    cells, failed = [], []

    def save():
        documents = [table.document(cell, requests) for cell in cells]
        output.write_text(json.dumps({"cells": documents, "failed": failed}, indent=1))

    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it unmounts and cleans up.
    output.parent.mkdir(parents=True, exist_ok=True)
    save()
    with contextlib.ExitStack() as stack:
        stack.enter_context(memory_guard())
        suited = (each for each in conditions if any(map(each.suits, loaders)))
        bench = Bench(stack, environments, steps, max((each.ranks for each in suited), default=1))
        print(table.header(), file=sys.stderr)
        for loader in loaders:
            try:
                for cell in measure_cells(bench, loader, conditions, at_once):
                    cells.append(cell)
                    print(table.row(cell), file=sys.stderr)
            except Exception:  # The other loaders' rows are still worth having.
                traceback.print_exc()
                failed.append(loader.name)
            save()
    print(f"\n{table.summary(cells)}\n", file=sys.stderr)
    yield from map(table.figure, cells)
    yield from table.peak_memory(cells)
    # A part must not replace the whole's totals.
    if len(cells) == sum(each.suits(loader) for loader in LOADERS for each in CONDITIONS):
        yield from table.totals(cells)
    if failed:
        sys.exit(f"Not measured to the end: {', '.join(failed)}.")


def require_all_of(loader, venv):
    if loader.environment:
        require_in_venv(venv, "python", f"for {loader.name}, --{loader.environment}")
    elif not (dataset_libraries.are_installed() and find_spec("torch")):
        raise Refused(f"{loader.name} needs PyTorch here, and .ci/install-dataset-libraries")
    if loader.uses_mpi:
        require_programs("mpirun")
    if loader.on_s3 and not s3.find_server():
        raise Refused(s3.MISSING)
    if not loader.on_s3 and not slow_filesystem.fuse_is_usable():
        raise Refused(slow_filesystem.MISSING)
