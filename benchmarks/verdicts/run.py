"""raydlio's verdicts on storage with planted faults, against answers known beforehand.

Each scenario runs one kind of job alone, in a search, in a suite or in a comparison, on a FUSE
mount or an S3 proxy. Those on busy clients come last, beside a CPU burner for each core.
docs/verdicts-benchmark.md has the method.
"""

import contextlib
import os
import signal
import sys
import tempfile
from collections.abc import Sequence
from pathlib import Path
from typing import Annotated, Literal

from benchmarks.common.options import AtLeast, Refused, require_space
from benchmarks.verdicts import report
from benchmarks.verdicts.lanes import outcomes
from benchmarks.verdicts.scenarios import FAULTS, KINDS, MODES, STORAGES, drawn
from benchmarks.verdicts.stage import busy_cpus, staged
from raydlio.units import GIB
from tests.support import s3, slow_filesystem

CLIENTS = ("idle", "busy")


def measure(
    *,
    seed: Annotated[int, "draws the scenarios", AtLeast(0)] = 0,
    count: Annotated[int, "how many to draw"] = 200,
    numbers: Annotated[Sequence[int] | None, "of those, play only these"] = None,
    kinds: Sequence[Literal[KINDS]] = KINDS,
    modes: Sequence[Literal[MODES]] = MODES,
    faults: Sequence[Literal[FAULTS]] = FAULTS,
    storages: Sequence[Literal[STORAGES]] = STORAGES,
    clients: Sequence[Literal[CLIENTS]] = CLIENTS,
    lanes: Annotated[int, "scenarios at a time"] = 4,
    log: Annotated[Path | None, "a file that gets a JSON line as each scenario ends"] = None,
    keep: Annotated[Path | None, "a folder that keeps each scenario's results, by number"] = None,
):
    chosen = [
        each
        for each in drawn(seed, count)
        if each.number in (numbers or [each.number])
        and (each.kind in kinds and each.mode in modes and each.fault in faults)
        and (each.storage in storages and CLIENTS[each.busy] in clients)
    ]
    _require_rigs(chosen)
    chosen.sort(
        key=lambda each: each.mode == "alone"
    )  # The long ones first, so that all end together.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    done = []
    with _opened(log) as file, staged(chosen, keep) as stage:
        for outcome in _played(stage, chosen, lanes):
            done.append(outcome)
            print(report.json_line(outcome), file=file, flush=True)
            misses, scenario = ", ".join(report.misses_of(outcome)) or "right", outcome.scenario
            text = f"{scenario.number}. {scenario}: {misses}, in {outcome.took_s:g} s"
            print(f"[{len(done)}/{len(chosen)}] {text}", file=sys.stderr, flush=True)
    for outcome in sorted(done, key=lambda outcome: outcome.scenario.number):
        if report.misses_of(outcome):
            print(report.line(outcome))
    yield from report.figures(done)


def _played(stage, scenarios, lanes):
    yield from outcomes(stage, [each for each in scenarios if not each.busy], lanes)
    if busy := [each for each in scenarios if each.busy]:
        with busy_cpus():
            yield from outcomes(stage, busy, lanes)


def _require_rigs(scenarios):
    storages = {scenario.storage for scenario in scenarios}
    if not storages:
        raise Refused("no scenario passes the filters")
    if "fuse" in storages and not slow_filesystem.fuse_is_usable():
        raise Refused(slow_filesystem.MISSING)
    if "s3" in storages and not s3.find_server():
        raise Refused(s3.MISSING)
    require_space(Path(tempfile.gettempdir()), 4 * GIB)


@contextlib.contextmanager
def _opened(log):
    try:
        file = open(log or os.devnull, "w", encoding="utf-8")  # noqa: SIM115
    except OSError as error:
        raise Refused(f"cannot write {log}: {error.strerror}") from None
    with file:
        yield file
