"""`model-load` beside Run:ai's Model Streamer, on the same cold files at the same concurrency.

`--streamer` is a virtual environment that has `runai-model-streamer` and torch.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from pathlib import Path

import raydlio
from benchmarks.common.figure import beside, medians
from benchmarks.common.options import require_in_venv
from tests.support.delays import Behaviour
from tests.support.slow_filesystem import slow_filesystem

CONCURRENCY = 16
PEER = """
import sys, time
from runai_model_streamer import SafetensorsStreamer
began = time.perf_counter()
with SafetensorsStreamer() as streamer:
    streamer.stream_files(sys.argv[1:])
    size = sum(tensor.nbytes for _, tensor in streamer.get_tensors())
    print(time.perf_counter() - began, size)
"""
STORAGES = {
    "a cold disk": (0.4, None),
    "storage capped at 100 MB/s": (0.025, Behaviour(bytes_per_s=100e6)),
    "storage with 500 ms a read": (0.25, Behaviour(latency_s=0.5)),
}


def peer_s(venv, folder, model_bytes):
    files = sorted(Path(folder).glob("*.safetensors"))
    for path in files:
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    env = os.environ | {"RUNAI_STREAMER_CONCURRENCY": str(CONCURRENCY)}
    printed = subprocess.check_output(
        [f"{venv}/bin/python", "-c", PEER, *files], env=env, text=True
    )
    seconds, size = map(float, printed.splitlines()[-1].split())
    if size < 0.99 * model_bytes:
        sys.exit("The streamer did not read the whole model.")
    return seconds


def measure(*, streamer: Path, repeats: int = 3):
    require_in_venv(streamer, "python", "--streamer")
    for name, (scale, behaviour) in STORAGES.items():
        with contextlib.ExitStack() as stack:
            root = stack.enter_context(tempfile.TemporaryDirectory(dir="."))
            options = {"results_dir": f"{root}/results", "progress": False, "probe": False}
            folder = f"{root}/model"
            made = raydlio.model_load(
                model_dir=folder, model="llama3-8b", scale=scale, keep=True, **options
            )
            if behaviour:
                folder = stack.enter_context(slow_filesystem(folder, behaviour)).addresses[0]
            pairs = [
                (
                    raydlio.model_load(
                        model_dir=folder, concurrency=CONCURRENCY, **options
                    ).model_load.ready_s,
                    peer_s(streamer, folder, made.plan.model_bytes),
                )
                for _ in range(repeats)
            ]
        ours, theirs = medians(pairs)
        # Never slower, and within 10% where the storage is the limit.
        target = {"at_least": 0.9 if behaviour else None, "at_most": 1.02}
        yield beside(f"Loading from {name}", ours, "s", "Model Streamer", theirs, **target)
