"""The tables that `mpirun` and `exec` print: where the ranks run, and what they are doing."""

from __future__ import annotations

import textwrap
from collections import defaultdict
from collections.abc import Sequence

from raydlio.mpi.driver.hosts import RankLayout
from raydlio.mpi.driver.request import RankExit
from raydlio.mpi.driver.roster import number_ranges, rank_list
from raydlio.mpi.host.tasks import Readiness
from raydlio.output.text import table


def layout_listing(layout: RankLayout, readiness: dict[str, Readiness]) -> str:
    rows = [
        (str(rank), seat.host, number_ranges(seat.cpus) if seat.cpus else "all")
        for rank, seat in enumerate(layout.seats)
    ]
    lines = [table([("RANK", "HOST", "CPUS"), *rows])]
    for host, ready in readiness.items():
        offers = ["PMI-1"] * ready.pmi + [f"PMIx from {ready.libpmix}"] * bool(ready.libpmix)
        if library := ready.library:
            guess = "perhaps " if library.is_guess else ""
            lines.append(f"{host}: {' and '.join(offers)}, for {guess}{library.path}")
        elif offers:
            lines.append(f"{host}: {' and '.join(offers)}; no MPI library was found")
    return "\n".join(lines)


def status_listing(statuses: Sequence[RankExit]) -> str:
    rows, stacks = [], defaultdict[str, list[int]](list)
    for each in statuses:
        cpu = "" if each.cpu_percent is None else f"{each.cpu_percent:.0f}%"
        rows.append((str(each.rank), each.host, str(each.pid or ""), cpu, each.process, each.state))
        if each.pid:
            stacks[each.stack].append(each.rank)
    lines = [table([("RANK", "HOST", "PID", "CPU", "PROCESS", "STATE"), *rows])]
    for stack, ranks in stacks.items():
        if stack:
            lines += [f"Stack of {rank_list(ranks)}:", textwrap.indent(stack, "  ")]
    if "" in stacks:
        lines.append(
            f"No stack of {rank_list(stacks[''])}: that needs py-spy, eu-stack or gdb on the host, "
            "permission to trace, and time."
        )
    return "\n".join(lines)
