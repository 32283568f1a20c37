"""How long `raydlio demo` takes, from the command to its exit, against its limit of 30 s."""

import subprocess
import sys
import tempfile
import time

from benchmarks.common.figure import Figure, median_of

LIMIT_S = 30


def measure(*, rounds: int = 3):
    figures = []
    for _ in range(rounds):
        with tempfile.TemporaryDirectory(dir=".") as folder:
            began = time.monotonic()
            command = [sys.executable, "-m", "raydlio", "demo"]
            subprocess.run(command, cwd=folder, check=True, capture_output=True)
            figures.append(Figure("`raydlio demo`", time.monotonic() - began, "s", at_most=LIMIT_S))
    yield median_of(figures)
