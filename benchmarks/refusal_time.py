"""How long `raydlio datagen` takes to refuse a billion files, from the command to its exit.

The limit is 5 s. A refusal of a thousand files shows how much of that is the start of Ray.
"""

import subprocess
import sys
import tempfile
import time

from benchmarks.common.figure import Figure, median_of

LIMIT_S = 5


def refusal_s(files, file_bytes):
    sizes = [f"dataset.num_files_train={files}", f"dataset.record_length_bytes={file_bytes}"]
    with tempfile.TemporaryDirectory(dir=".") as folder:
        words = ["datagen", "--model", "unet3d", "--data-dir", folder, "--params", *sizes]
        began = time.monotonic()
        done = subprocess.run([sys.executable, "-m", "raydlio", *words], capture_output=True)
        duration_s = time.monotonic() - began
    if done.returncode != 2 or b"the dataset needs" not in done.stderr:
        sys.exit(f"not refused for its size:\n{done.stderr.decode()}")
    return duration_s


def measure(*, rounds: int = 3):
    for files, file_bytes in ((10**9, 146_600_628), (1000, 10**14)):
        what = f"`datagen` refuses {files:,} files"
        yield median_of(
            Figure(what, refusal_s(files, file_bytes), "s", at_most=LIMIT_S) for _ in range(rounds)
        )
