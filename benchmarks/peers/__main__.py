"""raydlio beside DLIO 2.0.0 and fio: the same files, in turns, repeated. Run it alone."""

import argparse
import shutil
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from benchmarks.memory_guard import memory_guard
from benchmarks.peers.cases import CASES, Bench
from benchmarks.peers.tools import Dlio
from raydlio.units import GIB

NEEDED_BYTES = 20 * GIB


def main():
    cases = {case.__name__: case for case in CASES}
    parser = argparse.ArgumentParser(prog="python -m benchmarks.peers", description=__doc__)
    parser.add_argument("--dlio", required=True, help="a virtual environment with DLIO 2.0.0")
    parser.add_argument("--folder", default=".", help="on the disk to measure")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", nargs="+", choices=cases, default=list(cases))
    arguments = parser.parse_args()
    if shutil.disk_usage(arguments.folder).free < NEEDED_BYTES:
        parser.error(f"{arguments.folder} needs {NEEDED_BYTES // GIB} GiB free")
    print(f"{'what: against':<50} {'raydlio':>9} {'peer':>9}  ratio (range)")
    with memory_guard(), tempfile.TemporaryDirectory(dir=arguments.folder) as folder:
        bench = Bench(Path(folder).absolute(), Dlio(arguments.dlio))
        for name in arguments.only:
            pairs = defaultdict(list)
            for _ in range(arguments.repeats):
                for label, ours, theirs in cases[name](bench):
                    pairs[label].append((ours, theirs))
            for label, figures in pairs.items():
                ours, theirs = map(statistics.median, zip(*figures, strict=True))
                ratios = [a / b if b else float("inf") for a, b in figures]
                print(
                    f"{label:<50} {ours:9.5g} {theirs:9.5g}  {statistics.median(ratios):.3f} "
                    f"({min(ratios):.3f} to {max(ratios):.3f})",
                    flush=True,
                )


if __name__ == "__main__":
    main()
