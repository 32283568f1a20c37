"""The driver's calls and CPU for each stage and each heartbeat, beside an earlier raydlio's.

Each version makes real training runs on one host and on several, in turn. Heartbeats are counted
in the middle of the epoch, with all that the driver does meanwhile, its journal and live metrics
too. A stage is an empty task on every rank. The difference between the two runs is what a host
costs; the rest is Ray's idling and the driver's own polls, which do not grow with the run.
"""

import contextlib
import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Annotated

from benchmarks import metered_run
from benchmarks.common.figure import beside, median_of
from benchmarks.common.options import AtLeast, Refused
from benchmarks.common.record import CHECKOUT

RELEASE_0_2_0 = "9ad282a"
PARTS = {"stage": "a stage", "beat": "a second of heartbeats"}
COSTS = {"calls": ("calls", "", 1), "cpu": ("CPU", "ms", 1e3)}


@contextlib.contextmanager
def checked_out(revision):
    with tempfile.TemporaryDirectory(prefix="raydlio-bench-") as folder:
        command = ["git", "-C", CHECKOUT, "archive", "--end-of-options", revision]
        archive = subprocess.run(command, capture_output=True)
        if archive.returncode:
            raise Refused(f"--beside {revision}: {archive.stderr.decode().strip()}")
        subprocess.run(["tar", "-xC", folder], input=archive.stdout, check=True)
        yield Path(folder)


def costs_in(checkout, hosts, per_host, seconds):
    """Those of each further host, and those of the larger run."""
    with tempfile.TemporaryDirectory(prefix="raydlio-bench-") as folder:
        words = [metered_run.__file__, folder, *map(str, (hosts, per_host, seconds))]
        env = os.environ | {"PYTHONPATH": str(checkout)}
        if subprocess.call([sys.executable, "-P", *words], cwd=checkout, env=env):
            sys.exit(f"The runs in {checkout} failed.")
        one, many = json.loads(Path(folder, "costs.json").read_text())
    return {name: (many[name] - one[name]) / (hosts - 1) for name in one}, many


def figures(ours, theirs, peer, hosts, per_host):
    for part, occasion in PARTS.items():
        for cost, (noun, unit, factor) in COSTS.items():
            new, old = (each[0][f"{part}_{cost}"] * factor for each in (ours, theirs))
            what = f"The driver's {noun} for {occasion}, for each host of {per_host} ranks"
            yield beside(what, new, unit, peer, old, at_most=0.25)
    for part, occasion in PARTS.items():
        new, old = (each[1][f"{part}_cpu"] * 1e3 for each in (ours, theirs))
        what = f"The driver's whole CPU for {occasion}, with {hosts * per_host} ranks"
        yield beside(what, new, "ms", peer, old)


def measure(
    *,
    beside: Annotated[str, "a git revision; the default is release 0.2.0"] = RELEASE_0_2_0,
    hosts: Annotated[int, AtLeast(2)] = 4,
    per_host: int = 8,
    seconds: Annotated[int, "of heartbeats, in each run"] = 20,
    rounds: int = 3,
):
    peer, measured = "0.2.0" if beside == RELEASE_0_2_0 else beside, []
    with checked_out(beside) as earlier:
        for _ in range(rounds):
            both = [costs_in(each, hosts, per_host, seconds) for each in (CHECKOUT, earlier)]
            measured.append(list(figures(*both, peer, hosts, per_host)))
    yield from map(median_of, zip(*measured, strict=True))
