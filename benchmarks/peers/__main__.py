"""raydlio beside DLIO 2.0.0 and fio: the same files, in turns, repeated. Run it alone."""

import argparse
import math
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.memory_guard import memory_guard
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


def line(repeats):
    """The medians, the range of the ratio, and whether its median meets the target."""
    ours = statistics.median(row.ours for row in repeats)
    theirs = statistics.median(row.theirs for row in repeats)
    ratios = [row.ours / row.theirs if row.theirs else math.inf for row in repeats]
    ratio, (label, *_, low, high) = statistics.median(ratios), repeats[0]
    bounds = [f"{sign} {bound:.3g}" for sign, bound in ((">=", low), ("<=", high)) if bound]
    verdict = "met" if (low or 0) <= ratio <= (high or math.inf) else "MISSED"
    target = f"  {verdict}: {', '.join(bounds)}" if bounds else ""
    spread = f"({min(ratios):.3f} to {max(ratios):.3f})"
    return f"{label:<56} {ours:9.5g} {theirs:9.5g}  {ratio:.3f} {spread}{target}"


def main():
    cases = {case.__name__: case for case in USUAL + ON_REQUEST}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--dlio", required=True, help="a virtual environment with DLIO 2.0.0")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases)[: len(USUAL)])
    arguments = parser.parse_args()
    if not shutil.which("dlio_benchmark", path=Path(arguments.dlio, "bin")):
        parser.error(f"{arguments.dlio} has no bin/dlio_benchmark: see docs/performance.md")
    if missing := [program for program in ("fio", "mpirun") if not shutil.which(program)]:
        parser.error(f"install {' and '.join(missing)} first")
    if shutil.disk_usage(arguments.folder).free < NEEDED_BYTES:
        parser.error(f"{arguments.folder} needs {NEEDED_BYTES // GIB} GiB free")
    print(f"{'what: against':<56} {'raydlio':>9} {'peer':>9}  ratio (range)  target")
    with memory_guard(), tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder).absolute(), Dlio(arguments.dlio))
        for name in arguments.only:
            rows = defaultdict(list)
            for _ in range(arguments.repeats):
                for row in cases[name](bench):
                    rows[row.label].append(row)
            print(*map(line, rows.values()), sep="\n", flush=True)


if __name__ == "__main__":
    main()
