"""The hosts that a batch scheduler has given to this shell."""

from __future__ import annotations

import os
import re
from collections.abc import Callable, Iterator
from itertools import islice, repeat

from raydlio.config.hosts import HostEntry, file_entries, list_entries
from raydlio.config.textfile import read_text
from raydlio.errors import UsageError
from raydlio.mpi.driver.mapping import MAX_RANKS

_RANGE = re.compile(r"([0-9]{1,9})(?:-([0-9]{1,9}))?")
_NAME_THE_HOSTS = "Name the hosts with -H or --hostfile."


def expanded(ranges: str) -> list[str]:
    """The names in Slurm's notation: `n[08-10,12],m` is n08, n09, n10, n12 and m."""
    patterns = re.split(r",(?![^\[]*\])", ranges)
    names = list(islice((name for each in patterns for name in _names(each)), MAX_RANKS + 1))
    if len(names) > MAX_RANKS:
        raise UsageError(f"{ranges[:80]} is over {MAX_RANKS:,} hosts", "Check the ranges.")
    return names


def _names(pattern: str) -> Iterator[str]:
    if not (match := re.fullmatch(r"([^\[]*)\[([^\]]*)\](.*)", pattern)):
        yield pattern
        return
    head, ranges, tail = match.groups()
    for each in ranges.split(","):
        ends = _RANGE.fullmatch(each)
        if not ends or not (numbers := range(int(ends[1]), int(ends[2] or ends[1]) + 1)):
            raise UsageError(f"{pattern[:80]} is not a range of hosts", "Write it as n[01-04,7].")
        for number in numbers:
            yield from (f"{head}{number:0{len(ends[1])}}{rest}" for rest in _names(tail))


def _slurm_hosts(nodes: str) -> tuple[HostEntry, ...]:
    names, tasks = expanded(nodes), os.environ.get("SLURM_TASKS_PER_NODE")
    if not tasks:
        return list_entries(names)
    runs = re.findall(r"([0-9]{1,9})(?:\(x([0-9]{1,5})\))?", tasks)  # 2(x3),1 is 2, 2, 2 and 1.
    counts = [count for each, times in runs for count in repeat(each, int(times or 1))]
    if len(counts) != len(names):
        raise UsageError("SLURM_TASKS_PER_NODE has counts for other hosts", _NAME_THE_HOSTS)
    return list_entries([f"{name}:{count}" for name, count in zip(names, counts, strict=True)])


def _lsf_hosts(pairs: str) -> tuple[HostEntry, ...]:
    return list_entries(re.sub(r"\s+([0-9]+)(?!\S)", r":\1", pairs))


def _grid_engine_hosts(path: str) -> tuple[HostEntry, ...]:
    lines = read_text(path, "hostfile").splitlines()
    return list_entries([":".join(line.split()[:2]) for line in lines])


SCHEDULERS: dict[str, tuple[str, Callable[[str], tuple[HostEntry, ...]]]] = {
    "SLURM_JOB_NODELIST": ("slurm", _slurm_hosts),
    "SLURM_NODELIST": ("slurm", _slurm_hosts),
    "PBS_NODEFILE": ("tm", file_entries),
    "LSB_MCPU_HOSTS": ("lsf", _lsf_hosts),
    "PE_HOSTFILE": ("gridengine", _grid_engine_hosts),
    "LOADL_HOSTFILE": ("loadleveler", file_entries),
    "COBALT_NODEFILE": ("cobalt", file_entries),
}
"""By the variable that shows an allocation: Open MPI's name for the scheduler, and its reader."""
