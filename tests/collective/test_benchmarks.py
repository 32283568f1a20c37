import subprocess
import sys
from pathlib import Path

BENCHMARKS = Path(__file__).resolve().parents[2] / "benchmarks"

# The child holds the output pipes, so they close only if the guard ends it.
GUARDED_PROGRAM = """
import subprocess, time, types, psutil
from memory_guard import memory_guard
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
        [sys.executable, *args], cwd=BENCHMARKS, capture_output=True, text=True, timeout=60
    )


def test_the_memory_guard_ends_the_benchmark_and_its_children():
    done = python("-c", GUARDED_PROGRAM)
    assert (done.returncode, done.stdout) == (1, "alive below the limit\n")
    assert "76% of memory" in done.stderr


def test_the_scale_benchmark_prints_a_row_for_each_size():
    done = python("barrier_scale.py", "--ranks", "2", "9", "--steps", "5")
    assert done.returncode == 0, done.stderr
    rows = [line.split() for line in done.stdout.splitlines()[2:]]
    assert [row[:3] for row in rows] == [["2", "1", "1"], ["9", "3", "2"]]
    assert all(0 < float(row[3]) <= float(row[4]) for row in rows)
