"""What a host's ranks are doing now: state, CPU use and, where a tool is at hand, the stack."""

from __future__ import annotations

import contextlib
import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, replace

import psutil

_SAMPLE_S = 0.3
STACKS_S = 6.0
"""The most that a host spends on stacks."""
_MAX_FRAMES = 24


@dataclass(frozen=True, kw_only=True)
class Snapshot:
    rank: int
    pid: int
    """The rank's busiest process. Behind a wrapper script, that is not the first."""
    name: str
    state: str
    cpu_percent: float
    """Summed over the rank's processes. 100 is one CPU."""
    stack: str = ""


def take_snapshots(pids: Mapping[int, int]) -> list[Snapshot]:
    """Snapshots of the ranks that still run. Stacks are taken in order, until time runs out."""
    families = {}
    for rank, pid in pids.items():
        with contextlib.suppress(psutil.Error):
            root = psutil.Process(pid)
            families[rank] = {each: _cpu_s(each) for each in [root, *root.children(recursive=True)]}
    began = time.monotonic()
    time.sleep(_SAMPLE_S)
    snapshots = []
    for rank, before in families.items():
        used_s = {each: max(0.0, _cpu_s(each) - then) for each, then in before.items()}
        percent = 100 * sum(used_s.values()) / (time.monotonic() - began)
        main = max(before, key=lambda each: (used_s[each], before[each], each.pid))
        with contextlib.suppress(psutil.Error):
            name, state = main.name(), main.status()
            snapshots.append(
                Snapshot(rank=rank, pid=main.pid, name=name, state=state, cpu_percent=percent)
            )
    deadline = time.monotonic() + STACKS_S
    with ThreadPoolExecutor(4) as pool:
        return list(pool.map(lambda s: replace(s, stack=_stack(s.pid, deadline)), snapshots))


def _cpu_s(process: psutil.Process) -> float:
    try:
        return sum(process.cpu_times()[:2])
    except psutil.Error:
        return 0.0


def _stack(pid: int, deadline: float) -> str:
    """The main thread's stack, without arguments, which may be secrets."""
    py_spy = ["py-spy", "dump", "--nonblocking", "--pid", str(pid)]
    threads = re.split(r"(?m)^Thread .*\n", _output(py_spy, deadline))
    if len(threads) > 1 and (frames := re.findall(r"(?m)^    (?!.*<frozen )(\S.*)", threads[1])):
        return "\n".join(frames[:_MAX_FRAMES])
    gdb = ["gdb", "-nx", "-batch", "-iex", "set debuginfod enabled off"]
    gdb += ["-iex", "set auto-load off", "-iex", "set print frame-arguments none"]
    for tool in (["eu-stack", "-1", "-p", str(pid)], [*gdb, "-p", str(pid), "-ex", "backtrace"]):
        if frames := re.findall(r"(?m)^#\d+ +(?:0x\w+ +(?:in )?)?+(\w.*)", _output(tool, deadline)):
            return "\n".join(frames[:_MAX_FRAMES])
    return ""


def _output(words: list[str], deadline: float) -> str:
    # py-spy comes with Ray, so it is beside this Python.
    path = f"{os.path.dirname(sys.executable)}:{os.environ.get('PATH', os.defpath)}"
    if not (tool := shutil.which(words[0], path=path)) or time.monotonic() >= deadline:
        return ""
    try:
        with subprocess.Popen(
            [tool, *words[1:]],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            errors="replace",
        ) as process:
            try:
                return process.communicate(timeout=deadline - time.monotonic())[0]
            except subprocess.TimeoutExpired:
                process.terminate()  # A debugger that is killed could leave the rank stopped.
                with contextlib.suppress(subprocess.TimeoutExpired):
                    process.wait(1)
                process.kill()
    except OSError:
        pass
    return ""
