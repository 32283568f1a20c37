"""`inspect` on a million files, and the driver's memory for a run on 10 million listed files.

The first are hard links on tmpfs. The second are made up by a storage plug-in, which the ranks find
through PYTHONPATH: every name leads to one small PNG file. Each part is the real command, in a
process of its own, with the start of Ray included. The run deals out all of the files, and is then
interrupted at its first steps.
"""

import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import psutil
from PIL import Image

from benchmarks.common.figure import Figure
from benchmarks.common.memory_guard import memory_guard
from benchmarks.common.options import Refused
from raydlio.storage.posix import PosixStorage

FOLDER_FILES = 10_000
MOST_SECONDS, MOST_GIB = 30, 2
COMMAND = [sys.executable, "-m", "raydlio"]


def key(index):
    """58 characters, of which 32 are random."""
    name = index * 0x9E3779B97F4A7C15F39CC0605CEDC835 % 2**128
    return f"train/n{index // FOLDER_FILES:08}/{name:032x}_small.png"


class MadeUp(PosixStorage):
    """`madeup://FILES/folder` lists so many files, and each is `folder/image.png`."""

    def __init__(self, root, options):
        files, _, folder = root.removeprefix("madeup://").partition("/")
        super().__init__(f"/{folder}", options)
        self._files = int(files)

    def list(self, folder=""):
        return map(key, range(self._files))

    def open(self, key, lane):
        return super().open("image.png" if key.endswith(".png") else key, lane)


def inspect_seconds(folder, files):
    if os.statvfs(folder).f_favail < 1.1 * files:
        raise Refused(f"{folder} has too few free inodes for {files:,} links")
    for index in range(files):
        path = folder / key(index)
        if not index % FOLDER_FILES:
            path.parent.mkdir(parents=True)
            Image.new("L", (64, 64)).save(first := path)
        else:
            os.link(first, path)
    began = time.monotonic()
    found = json.loads(subprocess.check_output([*COMMAND, "inspect", folder, "--json"]))
    assert found["files"] == files
    return time.monotonic() - began


def driver_gib(folder, files, ranks):
    Image.new("L", (64, 64)).save(folder / "image.png")
    (info := folder / "madeup-1.dist-info").mkdir()
    (info / "METADATA").write_text("Metadata-Version: 2.1\nName: madeup\nVersion: 1\n")
    (info / "entry_points.txt").write_text(
        "[raydlio.storages]\nmadeup = benchmarks.own_data:MadeUp\n"
    )
    env = os.environ | {"PYTHONPATH": f"{folder}:{Path(__file__).resolve().parents[1]}"}
    words = f"run --data-dir madeup://{files}{folder} --batch-size 8 --step-time 0.05 -na {ranks}"
    words += f" --results-dir {folder}/results -x PYTHONPATH --json"
    with subprocess.Popen([*COMMAND, *words.split()], env=env, stdout=subprocess.PIPE) as driver:
        peak_kib, stopped = 0, False
        while driver.poll() is None:
            status = Path(f"/proc/{driver.pid}/status").read_text().partition("VmHWM:")[2].split()
            peak_kib = int(status[0]) if status else peak_kib
            if not stopped and any(folder.glob("results/*/unfinished.json")):
                time.sleep(3)
                driver.send_signal(signal.SIGINT)
                stopped = True
            time.sleep(0.1)
        result = json.loads(driver.stdout.read())
    assert result["plan"]["num_files_train"] == files and min(result["train"]["steps_by_rank"])
    return peak_kib / 2**20


def measure(
    *,
    inspect_files: int = 1_000_000,
    listed_files: int = 10_000_000,
    ranks: int = 2,
    tmpfs: Path = Path("/dev/shm"),
):
    if psutil.virtual_memory().available < 1000 * inspect_files + 600 * listed_files:
        raise Refused("too little free memory for so many files")
    with tempfile.TemporaryDirectory(prefix="raydlio-own-data-", dir=tmpfs) as name, memory_guard():
        (links := Path(name, "links")).mkdir()
        seconds = inspect_seconds(links, inspect_files)
        shutil.rmtree(links)
        what = f"`inspect` on {inspect_files:,} hard links on tmpfs, with the start of Ray"
        yield Figure(what, seconds, "s", at_most=MOST_SECONDS)
        what = f"The driver's peak in a run of {ranks} ranks on {listed_files:,} listed files"
        yield Figure(what, driver_gib(Path(name), listed_files, ranks), "GiB", at_most=MOST_GIB)
