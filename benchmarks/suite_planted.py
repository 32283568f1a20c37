"""Whether two suites, on storage of known speeds, find the truth and the winner. Needs root.

Each system is a loop device on the real disk, which the kernel caps: one at 200 MiB/s and 4,000
reads a second, and the other at a quarter of both. Each try runs the default suite on both, and
compares them. The truth of each figure follows from the caps and from the full-size workloads.
"""

import contextlib
import math
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import Annotated

import raydlio
from benchmarks.common.figure import Figure
from benchmarks.peers.throttle import disk_limited
from raydlio.units import GIB, MIB
from tests.support.command import RAYDLIO

SYSTEMS = {"fast": (200 * MIB, 4000), "slow": (50 * MIB, 1000)}
"""Bytes a second, and reads a second."""
NEEDS = {
    "Large files": 0.9 * 7 * 146_600_628 / 0.323,
    "Medium files": 0.7 * 2_828_486 / 0.0035,
    "Packed records": 0.9 * 400 * 114_660 / 0.224,
}
"""The bytes a second of one H100 at its bar, from MLPerf Storage's workloads."""
PARAMETERS = 8_030_261_248
"""Of Llama 3 8B. A served one takes 2 bytes, and a checkpoint 12 more for the optimizer."""


def truths(bytes_per_s, reads_per_s):
    """By the part's name and the score's key."""
    fed = {name: bytes_per_s / need for name, need in NEEDS.items()}
    return {
        ("Raw speed", "io_read_bytes_per_s"): bytes_per_s,
        ("Raw speed", "io_write_bytes_per_s"): bytes_per_s,
        ("Raw speed", "io_randread_operations_per_s"): reads_per_s,
        **{(name, "max_accelerators"): math.floor(each) or each for name, each in fed.items()},
        ("Checkpoints", "checkpoint_stall_s"): 14 * PARAMETERS / bytes_per_s,
        ("Checkpoints", "checkpoint_restart_s"): 14 * PARAMETERS / bytes_per_s,
        ("Model loading", "ready_s"): 2 * 2 * PARAMETERS / bytes_per_s,
        ("KV cache", "max_requests_per_s"): 0,  # Recomputing is quicker below some GiB/s.
    }


@contextlib.contextmanager
def own_device(folder):
    """Under a cap on the whole disk, a rank could also wait for the pages of its own program."""
    folder.mkdir()
    with tempfile.NamedTemporaryFile(dir=folder.parent) as image:
        image.truncate(8 * GIB)
        # A journal's thread would write past the cap.
        subprocess.run(["mkfs.ext4", "-q", "-O", "^has_journal", image.name], check=True)
        attach = ["losetup", "--find", "--show", "--direct-io=on", image.name]
        device = subprocess.check_output(attach, text=True).strip()
        try:
            subprocess.run(["mount", device, folder], check=True)
        finally:  # While it is mounted, the kernel puts this off.
            subprocess.run(["losetup", "--detach", device], check=True)
        try:
            yield folder
        finally:
            subprocess.run(["umount", "--lazy", folder], check=True)


def run_suite(folder, system, budget):
    """In a process of its own, which the caps hold with all its children."""
    (folder := folder / system).mkdir(parents=True)
    bytes_per_s, reads_per_s = SYSTEMS[system]
    words = ["suite", "--data-dir", "data", "--time-budget", budget, "--space-budget", "4GiB"]
    with (
        own_device(folder / "data") as data,
        disk_limited(data, rbps=bytes_per_s, wbps=bytes_per_s, riops=reads_per_s),
        (folder / "log").open("w") as log,
    ):
        subprocess.run([*RAYDLIO, *words, "--label", system], cwd=folder, stdout=log, stderr=log)
    return folder / "results"


def untrue(suite):
    """A sentence for each figure whose range misses the truth."""
    parts = {part.name: part for part in suite.parts}
    for (name, key), truth in truths(*SYSTEMS[suite.label]).items():
        score = parts[name].score(key)
        low, high = score.range if score else (None, None)
        is_within = (low or 0) <= truth <= (high or math.inf)
        if not (score and (is_within if score.mean else truth == 0)):
            found = score.text_with_range() if score else parts[name].answer
            yield f"{suite.label}, {name}, {key}: {found}, and the truth is {truth:.4g}"


def checked(suite):
    parts = {part.name: part for part in suite.parts}
    return filter(None, (parts[name].score(key) for name, key in truths(1, 1)))


def misjudged(comparison):
    """The fast system wins every row in which the truths differ, and nobody wins another."""
    fast, slow = (truths(*caps) for caps in SYSTEMS.values())
    found = {(w.name, c.figure): c.finding for w in comparison.workloads for c in w.contrasts}
    for row in fast:
        if found.get(row) != ("within_noise" if fast[row] == slow[row] else "worse"):
            yield f"{', '.join(row)}: {found.get(row)}"


def measure(
    *,
    folder: Annotated[Path, "on the disk to use"] = Path(),
    tries: int = 10,
    budget: Annotated[str, "of each suite"] = "5m",
    at_once: Annotated[int, "suites, each under its own caps"] = 2,
    keep: Annotated[Path | None, "a new folder for the results and the logs"] = None,
):
    true = right = same = bounds = 0
    longest_s = 0.0
    with tempfile.TemporaryDirectory(dir=folder) as name, ProcessPoolExecutor(at_once) as pool:
        folder = (keep or Path(name)).resolve()
        pairs = [
            [pool.submit(run_suite, folder / f"try{n}", system, budget) for system in SYSTEMS]
            for n in range(1, tries + 1)
        ]
        for number, pair in enumerate(pairs, 1):
            suites = [raydlio.load_result(each.result()) for each in pair]
            comparison = raydlio.compare(*suites)
            misses = [text for suite in suites for text in untrue(suite)]
            wrong = list(misjudged(comparison))
            other_work = [f"{each.key} differs" for each in comparison.config]
            print(f"try {number}:", "; ".join(misses + wrong + other_work) or "right", flush=True)
            true, right, same = true + (not misses), right + (not wrong), same + (not other_work)
            bounds += sum(bool(score.bound) for suite in suites for score in checked(suite))
            longest_s = max(longest_s, *(suite.elapsed_s for suite in suites))
    of, most = f"of {tries}", math.ceil(0.9 * tries)
    yield Figure("Tries in which every figure's range held the truth", true, of, at_least=most)
    yield Figure("Tries in which every row named the right winner", right, of, at_least=most)
    yield Figure("Tries in which both systems got the same work", same, of, at_least=tries)
    figures = tries * len(SYSTEMS) * len(truths(1, 1))
    yield Figure("Figures that were only a bound, such as at least 1", bounds, f"of {figures}")
    yield Figure("The longest suite", longest_s, "s")
