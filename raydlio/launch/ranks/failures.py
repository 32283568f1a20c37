"""The error for a failed job: which ranks, on which hosts, in which phase and on which file."""

from __future__ import annotations

import os
import re
import shutil
import subprocess
import sys
import textwrap
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from raydlio.errors import BarrierError, InUseError, RaydlioError, RunError, UsageError
from raydlio.launch.ranks.watchdog import RankStatus, Stall
from raydlio.rank.activity import AT_BARRIER
from raydlio.units import counted

MAX_NAMED = 8
_MAX_NAMED_WAITING = 2
MAX_STACKS = 3
CONNECTING = "connecting the barrier"
_MAX_CALLS = 3
_OWN_FRAME = re.compile(r'File "(?P<file>.*)", line (?P<line>\d+), in (?P<function>\S+)')
_PY_SPY_FRAME = re.compile(r"^ +(?P<function>\S+) \((?P<file>.*):(?P<line>\d+)\)$", re.M)
_FILES_THAT_WAIT = ("threading.py", "queue.py", "selectors.py", "thread.py")


class LostError(RunError):
    """A rank or its node is gone. The storage is not at fault, so the run may be repeated."""

    node_ids: frozenset[str] = frozenset()
    """The Ray nodes that may be at fault."""


@dataclass(frozen=True, kw_only=True)
class Culprit:
    rank: int
    host: str
    phase: str
    epoch: int
    step: int
    file: str


def culprit(rank: int, status: RankStatus) -> Culprit:
    beat = status.beat
    return Culprit(
        rank=rank,
        host=status.host,
        phase=beat.phase,
        epoch=beat.epoch,
        step=beat.step,
        file=beat.file or beat.last_file,
    )


def raised(rank: int, status: RankStatus, error: RaydlioError) -> RaydlioError:
    """A usage error keeps its type, since only the job knows whether timing had begun."""
    if isinstance(error, InUseError):  # No rank is at fault.
        return error
    kind = type(error) if isinstance(error, UsageError) else RunError
    if isinstance(error, BarrierError) and status.beat.state != CONNECTING:
        kind = LostError  # A peer's host may vanish well before Ray says so.
    where = _where(
        status,
        with_file=bool(status.beat.file) and status.beat.file not in error.message,
    )
    return kind(f"rank {rank} on {status.host} failed in {where}: {error.message}", error.hint)


def died(rank: int, status: RankStatus, error: Exception) -> RaydlioError:
    text = str(error)
    kind: type[RunError] = LostError
    cause = "its process was killed or crashed"
    hint = "Look for an out-of-memory kill in that host's kernel log (`dmesg`)."
    if "No module named" in text:
        kind = RunError
        cause = text[text.index("No module named") :].splitlines()[0]
        hint = "Install raydlio, and any plug-in, in the Python that runs Ray on every host."
    elif any(words in text for words in ("node has died", "node was terminated", "preempted")):
        cause = "its Ray node is gone"
        hint = "Check whether that host was preempted, restarted or cut off."
    return kind(f"rank {rank} on {status.host} died, last seen in {_where(status)}: {cause}", hint)


def stalled(
    stall: Stall, statuses: Sequence[RankStatus], stacks: Mapping[int, str]
) -> RaydlioError:
    lines = _named(stall.causes, statuses, MAX_NAMED)
    others = (status for rank, status in enumerate(statuses) if rank not in stall.causes)
    if waiting := sum(status.beat.state == AT_BARRIER for status in others):
        lines.append(f"waiting at the barrier: {counted(waiting, 'other rank')}")
    places = {rank: _innermost_calls(text) for rank, text in stacks.items()}
    lines += (f"rank {rank} is in {calls}" for rank, calls in places.items() if calls)
    kind = LostError if stall.host_is_silent else RunError
    error = kind("stalled: " + "\n".join(lines), stall.hint)
    error.stacks = "\n".join(
        f"Stacks of rank {rank}:\n{textwrap.indent(text.rstrip(), '  ')}"
        for rank, text in stacks.items()
    )
    return error


def _innermost_calls(stacks: str) -> str:
    """Where the threads are. Those that only wait for another thread count if no other does."""
    frames = []
    for thread in re.split(r"^Thread ", stacks, flags=re.M):
        found = [*_OWN_FRAME.finditer(thread)][-1:] or [*_PY_SPY_FRAME.finditer(thread)][:1]
        frames += [
            (each["function"], os.path.basename(each["file"]), each["line"]) for each in found
        ]
    busy = [frame for frame in frames if frame[1] not in _FILES_THAT_WAIT]
    calls = dict.fromkeys(f"{function} ({file}:{line})" for function, file, line in busy or frames)
    return ", ".join(list(calls)[:_MAX_CALLS])


def waiting(causes: Mapping[int, str], statuses: Sequence[RankStatus]) -> str:
    """One line, which is empty if no rank waits."""
    return "; ".join(_named(causes, statuses, _MAX_NAMED_WAITING))


def _named(causes: Mapping[int, str], statuses: Sequence[RankStatus], most: int) -> list[str]:
    lines = [
        f"rank {rank} on {statuses[rank].host} {cause}, in {_where(statuses[rank])}"
        for rank, cause in list(causes.items())[:most]
    ]
    if rest := list(causes)[most:]:
        hosts = ", ".join(dict.fromkeys(statuses[rank].host for rank in rest))
        lines.append(f"and {counted(len(rest), 'more rank')}, on {textwrap.shorten(hosts, 400)}")
    return lines


def stacks_of_process(pid: int) -> str:
    """The stacks of a hung rank on this host. py-spy comes with Ray, but needs ptrace rights."""
    py_spy = shutil.which("py-spy", path=os.path.dirname(sys.executable)) or "py-spy"
    command = [py_spy, "dump", "--nonblocking", "--pid", str(pid)]
    try:
        dump = subprocess.run(command, capture_output=True, text=True, timeout=3, check=True)
    except (OSError, subprocess.SubprocessError):
        return ""
    return dump.stdout[dump.stdout.find("Thread") :]


def _where(status: RankStatus, with_file: bool = True) -> str:
    beat = status.beat
    places = (("file", beat.file), ("after file", beat.last_file), ("under", beat.root))
    place = next((f", {word} {place}" for word, place in places if place), "")
    return beat.position() + (place if with_file else "")
