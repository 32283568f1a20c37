"""One sweep takes the shipped PyTorch loader from a miss to a pass, on slow storage.

Targets: the example's own setting misses the bar, and the advised one meets it. A bare script with
the advised setting has an AU within 2 points of the sweep's.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

from benchmarks.common.figure import Figure, check, within_points
from benchmarks.user_loader import EXAMPLES, bare
from tests.support.delays import Behaviour
from tests.support.slow_filesystem import slow_filesystem

DEFAULT_WORKERS, BATCH_SIZE = 2, 8
STEP_S, BARE_STEPS = 0.1, 200


def swept(folder, results):
    words = [sys.executable, "-m", "raydlio", "run", "--json", "--results-dir", results]
    words += ["--loader", f"{EXAMPLES}/pytorch_files.py:batches", "--data-dir", folder]
    words += ["--loader-arg", f"batch_size={BATCH_SIZE}", "--step-time", str(STEP_S)]
    words += ["--num-accelerators", "1"]
    words += ["--sweep", f"loader.num_workers=16,{DEFAULT_WORKERS},8,4"]
    return json.loads(subprocess.check_output(words))


def measure(*, latency_ms: float = 70.0):
    behaviour = Behaviour(latency_s=latency_ms / 1000)
    with tempfile.TemporaryDirectory() as root:
        (data := Path(root, "data")).mkdir()
        for number in range(4 * BATCH_SIZE * BARE_STEPS):
            (data / f"{number}.bin").write_bytes(os.urandom(4096))
        with slow_filesystem(data, behaviour) as storage:
            sweep = swept(storage.addresses[0], f"{root}/results")
        trials = {trial["settings"]["loader.num_workers"]: trial for trial in sweep["trials"]}
        advised = sweep["trials"][sweep["best"]]["settings"]["loader.num_workers"]
        passes = [trials[workers]["passed"] for workers in (DEFAULT_WORKERS, advised)]
        yield check("A sweep takes the PyTorch example from a miss to a pass", passes == [0, 1])
        yield Figure("The setting that it advises", f"`{sweep['best_flags']}`")
        for workers, what in ((DEFAULT_WORKERS, "the example's own"), (advised, "the advised")):
            with slow_filesystem(data, behaviour) as storage:  # A new mount has nothing cached.
                theirs = bare(storage.addresses[0], BARE_STEPS, STEP_S, num_workers=workers)
            ours = trials[workers]["au_percent"]
            yield within_points(
                f"AU of a trial with {what} setting", ours, "a bare script", theirs, 2
            )
