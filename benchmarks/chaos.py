"""Runs with one fault each, drawn by seed: in Ray, in the driver, or in the results folder.

Each must end within 30 s with one message that names the fault, status 1, a partial result and no
process left. A killed driver must leave an unfinished result. The mounts need root and bindfs.
"""

import sys
import tempfile
from collections import defaultdict
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Annotated

from benchmarks.common.figure import Figure
from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import AtLeast
from tests.support import chaos


def one_run(seed):
    fault, delay_s = chaos.draw(seed)
    with tempfile.TemporaryDirectory() as folder:
        ending = chaos.run_with(fault, delay_s, Path(folder))
    if ending.took_s > chaos.LIMIT_S:
        ending.problems.append(f"it took {ending.took_s:.1f} s")
    for problem in ending.problems:
        print(f"seed {seed}, {' '.join(fault)} after {delay_s:.1f} s: {problem}", file=sys.stderr)
    return fault, ending


def measure(
    *,
    runs: int = 200,
    first_seed: Annotated[int, AtLeast(0)] = 0,
    at_once: Annotated[int, "the runs mostly sleep"] = 6,
):
    with memory_guard(), ThreadPoolExecutor(at_once) as pool:
        endings = list(pool.map(one_run, range(first_seed, first_seed + runs)))
    right = sum(not ending.problems for _, ending in endings)
    yield Figure("Runs that ended as described", f"{right} of {runs}", passed=right == runs)
    times_s = defaultdict(list)
    for fault, ending in endings:
        is_silent = bool({"stop", "hang"} & set(fault))
        cause = "a stop or a hang" if is_silent else "a kill or a full folder"
        times_s[cause].append(ending.took_s)
    for cause, own in sorted(times_s.items()):
        yield Figure(f"The slowest end after {cause}", max(own), "s", at_most=chaos.LIMIT_S)
