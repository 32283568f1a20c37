"""`run --loader` beside the same loop in a bare script, with a PyTorch DataLoader on slow storage.

Target: the two AUs lie within 1 point.
"""

import json
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import raydlio
from benchmarks.common.figure import medians, within_points
from tests.support.delays import Behaviour
from tests.support.slow_filesystem import slow_filesystem

EXAMPLES = Path(__file__).resolve().parents[1] / "examples" / "loaders"
STEPS, STEP_S = 80, 0.05
BARE = """
import json, sys, time
from pytorch_files import batches

steps, step_s, arguments = json.loads(sys.argv[1])
iterator, compute_s = iter(batches(0, 1, 0, **arguments)), 0.0
for step in range(steps):
    if step == 1:
        began, compute_s = time.perf_counter(), 0.0
    next(iterator)
    loaded = time.perf_counter()
    time.sleep(step_s)
    compute_s += time.perf_counter() - loaded
print(100 * compute_s / (time.perf_counter() - began))
"""


def bare(folder, steps=STEPS, step_s=STEP_S, **arguments):
    env = os.environ | {"PYTHONPATH": str(EXAMPLES), "RAYDLIO_DATA_DIR": folder}
    words = [sys.executable, "-c", BARE, json.dumps([steps, step_s, arguments])]
    return float(subprocess.check_output(words, env=env))


def ours(folder, results):
    return raydlio.run(
        loader=f"{EXAMPLES}/pytorch_files.py:batches",
        step_time=STEP_S,
        steps=STEPS,
        num_accelerators=1,
        env={"RAYDLIO_DATA_DIR": folder},
        results_dir=results,
        progress=False,
    ).train.au_percent


def measure(*, rounds: int = 3):
    with tempfile.TemporaryDirectory() as root:
        (data := Path(root, "data")).mkdir()
        for number in range(8 * STEPS):
            (data / f"{number}.bin").write_bytes(os.urandom(4096))
        for name, behaviour in (("fast", Behaviour()), ("slow", Behaviour(latency_s=0.018))):
            pairs = []
            for _ in range(rounds):
                with slow_filesystem(data, behaviour) as a, slow_filesystem(data, behaviour) as b:
                    pairs.append((ours(a.addresses[0], f"{root}/results"), bare(b.addresses[0])))
            mine, theirs = medians(pairs)
            what = f"AU of `run --loader` on {name} storage"
            yield within_points(what, mine, "a bare script", theirs, 1)
