"""What a Ray job adds to a run, beyond the same command typed on the head.

Each is timed from the command to its saved results. The cluster is that of the tests, with two
workers and only Ray (see `.ci/install-bare-ray`). Its first job installs the libraries from an
index on this machine, and the rounds then alternate.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time

from benchmarks.common.figure import Figure, beside, median_of
from tests.support.bare_cluster import bare_cluster

LIMIT_S = 5
RUN = "run -m unet3d -g h100 -na 2 -dd null:// -p train.computation_time=0.1 train.epochs=1"


def timed(python, words, env):
    with tempfile.TemporaryDirectory() as folder:
        began = time.monotonic()
        command = [python, "-m", "raydlio", *RUN.split(), *words]
        subprocess.run(command, cwd=folder, env=os.environ | env, check=True, capture_output=True)
        took_s = time.monotonic() - began
        assert os.listdir(f"{folder}/results")
    return took_s


def measure(*, rounds: int = 5):
    with bare_cluster({}) as cluster:

        def from_laptop(*words):
            return timed(sys.executable, ["--address", cluster.url, *words], cluster.env)

        first_s = from_laptop()
        own = {"PYTHONPATH": cluster.supplied_path(), "RAY_AUTH_MODE": "token", **cluster.env}
        times = [
            (
                timed(cluster.python, ["--address", cluster.address], own),
                from_laptop(),
                from_laptop("-x", "A_TOKEN=to-be-sealed"),
            )
            for _ in range(rounds)
        ]
    head_s, job_s, _ = map(statistics.median, zip(*times, strict=True))
    yield beside(
        "A short run from the laptop, on a warm cluster", job_s, "s", "on the head", head_s
    )
    for what, column in (("What the job adds", 1), ("What a sealed job adds", 2)):
        yield median_of(Figure(what, row[column] - row[0], "s", at_most=LIMIT_S) for row in times)
    yield Figure("The first run, which installs on the head and then on a worker", first_s, "s")
