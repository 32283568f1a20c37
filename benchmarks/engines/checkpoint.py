"""`--layout dcp` beside real torch.distributed.checkpoint on gloo, on slow filesystems."""

import shutil
import tempfile
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Annotated, NamedTuple

from benchmarks.common.figure import median_of
from benchmarks.common.options import Refused, require_space
from benchmarks.engines.conditions import CONDITIONS, cell, mounted
from raydlio.kinds.checkpoint.kind import CHECKPOINT
from raydlio.kinds.checkpoint.settings import CheckpointSettings
from raydlio.launch.options import Launch
from raydlio.runner.session import session
from tests.support.real_dcp import real_dcp, write_config
from tests.support.slow_filesystem import MISSING, fuse_is_usable

TIME_TOLERANCE, BYTES_TOLERANCE = 0.10, 0.05
SAVING_RANKS = 2
NAME = "global_epoch1_step1"
NAMES_EXPIRE_S = 1.1  # The mount caches names for a second, and raydlio's checks look some up.


class Row(NamedTuple):
    title: str
    background: bool = False
    restoring_ranks: int = 0


ROWS = {
    "save": Row("DCP, save"),
    "background": Row("DCP, background save", background=True),
    "restore": Row("DCP, restore", restoring_ranks=SAVING_RANKS),
    "resharded": Row("DCP, resharded restore", restoring_ranks=3),
}


class Sides:
    """Each does a row in a folder, and returns its seconds and when they began."""

    def __init__(self, job, current, config):
        self._job, self._current, self._config = job, current, config
        self._copy_s = 0.0

    def engine(self, row, folder):
        if row.restoring_ranks:
            done = self._job.load(f"{folder}/{NAME}", row.restoring_ranks)
        else:
            done = self._job.save(f"{folder}/{NAME}", SAVING_RANKS, background=row.background)
        self._copy_s = max(each.copy_s for each in done)
        return max(each.seconds for each in done), 0.0

    def raydlio(self, row, folder):
        pause_s = NAMES_EXPIRE_S if row.restoring_ranks else 0
        settings = CheckpointSettings(
            model=str(self._config),
            layout="dcp",
            num_processes=SAVING_RANKS,
            restore_processes=row.restoring_ranks or None,
            num_checkpoints_write=int(not row.restoring_ranks),
            num_checkpoints_read=int(bool(row.restoring_ranks)),
            background=row.background,
            checkpoint_folder=folder,
            params={"checkpoint.time_between_checkpoints": pause_s},
            probe=False,
        )
        if row.background:  # The rate is the user's to give: here, that of the engine's last copy.
            held_bytes = settings.chosen_layout.most_held_bytes()
            settings = replace(settings, copy_rate=round(held_bytes / self._copy_s))
        run = CHECKPOINT.new_run(settings)
        result = run.run_below(self._current, self._config.parent / "results", run.name)
        figures = result.checkpoint
        seconds = figures.load_duration_s or figures.save_duration_s
        began_at = min(result.transfers["started_unix_s"].to_pylist())
        return seconds + (figures.stall_s if row.background else 0), began_at


def timed(side, row, backing, condition):
    """The seconds, and the bytes of the checkpoint's files that the storage moved in them."""
    with mounted(backing, condition, writable=True) as (folder, storage):
        seconds, began_at = side(row, folder)
        operation = "read" if row.restoring_ranks else "write"
        moved = (
            each.size_bytes
            for each in storage.requests()
            if each.operation == operation and each.at >= began_at
            if each.key.endswith((".distcp", ".metadata", ".metadata.tmp"))
        )
        return seconds, sum(moved)


def measure(
    *,
    folder: Annotated[Path, "for the files behind the slow filesystem"] = Path(),
    rows: Sequence[str] = tuple(ROWS),
    conditions: Sequence[str] = tuple(CONDITIONS),
    rounds: Annotated[int, "of each cell, whose median counts"] = 1,
):
    if unknown := ({*rows} - {*ROWS}) | ({*conditions} - {*CONDITIONS}):
        raise Refused(f"{min(unknown)} is none of {', '.join((*ROWS, *CONDITIONS))}")
    if not fuse_is_usable():
        raise Refused(MISSING)
    require_space(folder, 1e9)
    with tempfile.TemporaryDirectory(dir=folder) as name:
        own = Path(name).resolve()
        # Few and large tensors, or the time that PyTorch takes to plan would be a limit too.
        config = write_config(own, layers=1, hidden=512, vocabulary=9000)
        with real_dcp(config, 3) as job, session(Launch(progress=False)) as current:
            sides = Sides(job, current, config)
            both = {"engine": sides.engine, "raydlio": sides.raydlio}
            for who, side in both.items():
                side(ROWS["save"], own / who)
            for row in (ROWS[each] for each in rows):
                # PyTorch imports much at a first call.
                sides.engine(row, own / ("engine" if row.restoring_ranks else "warm-up"))
                shutil.rmtree(own / "warm-up", ignore_errors=True)
                for condition in conditions:
                    done = [compared(both, row, own, condition) for _ in range(rounds)]
                    yield from map(median_of, zip(*done, strict=True))


def compared(sides, row, own, condition):
    found = []
    for who, side in sides.items():
        with tempfile.TemporaryDirectory(dir=own) as empty:
            found.append(timed(side, row, own / who if row.restoring_ranks else empty, condition))
    (their_s, their_bytes), (our_s, our_bytes) = found
    yield cell(row.title, condition, our_s, their_s, "s", TIME_TOLERANCE)
    yield cell(
        f"{row.title}: moved", condition, our_bytes / 1e6, their_bytes / 1e6, "MB", BYTES_TOLERANCE
    )
