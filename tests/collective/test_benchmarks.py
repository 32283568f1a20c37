import subprocess
import sys
from pathlib import Path

from benchmarks.common import record

CHECKOUT = Path(__file__).resolve().parents[2]

# The child holds the output pipes, so they close only if the guard ends it.
GUARDED_PROGRAM = """
import subprocess, time, types, psutil
from benchmarks.common.memory_guard import memory_guard
memory = types.SimpleNamespace(percent=74.0)
psutil.virtual_memory = lambda: memory
with memory_guard(interval_s=0.01):
    subprocess.Popen(["sleep", "90"])
    time.sleep(0.1)
    print("alive below the limit", flush=True)
    memory.percent = 76.0
    time.sleep(90)
"""


def python(*args):
    return subprocess.run(
        [sys.executable, *args], cwd=CHECKOUT, capture_output=True, text=True, timeout=60
    )


def test_the_memory_guard_ends_the_benchmark_and_its_children():
    done = python("-c", GUARDED_PROGRAM)
    assert (done.returncode, done.stdout) == (1, "alive below the limit\n")
    assert "76% of memory" in done.stderr


def test_the_scale_benchmark_records_figures_for_each_size(tmp_path):
    path = tmp_path / "figures.json"
    words = ["run", "barrier_scale", "--ranks", "2", "9", "--steps", "5", "--figures", path]
    done = python("-m", "benchmarks", *words)
    assert done.returncode == 0, done.stderr
    (run,) = record.read(path)
    values = {figure.what: figure.value for figure in run.figures}
    for ranks, depth in ((2, 1), (9, 2)):
        what = f"A barrier of {ranks} processes"
        assert values[f"{what}, depth of the tree"] == depth
        assert 0 < values[f"{what}, median"] <= values[f"{what}, p99"]
        assert f"{what}, median: " in done.stdout
