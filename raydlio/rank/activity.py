"""What a rank is doing. Its tasks only set attributes, and `beat` copies them for the driver."""

from __future__ import annotations

import sys
import threading
import traceback
from collections import Counter
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from time import perf_counter

from raydlio.storage.base import Lane, join_key

WAITING_FOR_DATA = "waiting for data"
COMPUTING = "computing"
AT_BARRIER = "at the barrier"


@dataclass(frozen=True, kw_only=True)
class Heartbeat:
    phase: str = "start-up"
    epoch: int = 0
    step: int = 0
    state: str = ""
    done: int = 0
    moved_bytes: int = 0
    compute_s: float = 0.0
    steps_s: float = 0.0
    """The duration of the phase's steps that count for AU. `compute_s` is their compute time."""
    ticks: int = 0
    """Changes whenever the rank makes progress."""
    resting: bool = False
    """Whether it is inside a wait that it announced, such as a flush or the compute time."""
    sleeping: bool = False
    """Whether that wait is part of the workload, as the compute time is."""
    file: str = ""
    """The file of the oldest operation under way."""
    file_age_s: float = 0.0
    silent_s: float = 0.0
    """For how long its requests have had no answer, while the run is timed."""
    last_file: str = ""
    """A recently used file, to name when no operation is under way."""
    root: str = ""
    """The location that the phase works in, for when no file is known."""

    def position(self) -> str:
        parts = [f"phase {self.phase}"]
        parts += [f"epoch {self.epoch}"] if self.epoch else []
        parts += [f"step {self.step}"] if self.step else []
        return ", ".join([*parts, self.state] if self.state else parts)


class Activity:
    def __init__(self) -> None:
        self.ticks = 0
        self.changing_phase: Callable[[], AbstractContextManager[None]] = nullcontext
        self.side_lanes: Sequence[tuple[str, Lane]] = ()
        """Lanes of background work, such as a checkpoint, each with its storage's root."""
        self.begin("start-up")

    def begin(self, phase: str, epoch: int = 0, lanes: Sequence[Lane] = (), root: str = "") -> None:
        """Lanes that the last phase used too are to be reset after this, not before."""
        with self.changing_phase():
            self.phase, self.epoch, self.step, self.state = phase, epoch, 0, ""
            self.lanes, self.root = lanes, root
            self.writers: Sequence[Lane] = ()
            """Those of the lanes that write while the others read. Their pace is judged apart."""
        self.done = 0
        self.compute_s = self.steps_s = 0.0
        self.rest_until = self._sleep_until = 0.0
        self.failed_key = ""
        self.ticks += 1

    def rest(self, seconds: float) -> None:
        """Allow this long for work that shows no progress. The user is told if it drags on."""
        self.rest_until = max(self.rest_until, perf_counter() + seconds)

    def plan_sleep(self, seconds: float) -> None:
        """Announce a sleep that is part of the workload, so that no wait is reported."""
        self._sleep_until = max(self._sleep_until, perf_counter() + seconds)

    def beat(self) -> Heartbeat:
        now, lanes = perf_counter(), self.lanes
        rooted = [*((self.root, lane) for lane in lanes), *self.side_lanes]
        busy = [
            (since + lane.patience_s, root, lane.key)
            for root, lane in rooted
            if (since := lane.busy_since)
        ]
        since, root, key = min(busy, default=(now, "", ""))
        return Heartbeat(
            phase=self.phase,
            epoch=self.epoch,
            step=self.step,
            state=self.state,
            done=self.done,
            moved_bytes=sum(lane.bytes_read for lane in lanes),
            compute_s=self.compute_s,
            steps_s=self.steps_s,
            ticks=self.ticks
            + self.done
            + sum(lane.requests + lane.bytes_read for _, lane in rooted),
            resting=now < max(self.rest_until, self._sleep_until),
            sleeping=now < self._sleep_until,
            file=_uri(self.root, self.failed_key) or _uri(root, key),
            last_file=_uri(self.root, next((lane.key for lane in lanes if lane.key), "")),
            root=self.root,
            file_age_s=max(0.0, now - since),
        )


def _uri(root: str, key: str) -> str:
    return join_key(root, key) if key else ""


def _is_ours(filename: str) -> bool:
    """Ray's own idle thread begins in the fork server."""
    return "/raydlio/" in filename and not filename.endswith("/fork_server.py")


def stacks(idle_in: Sequence[str] = ()) -> str:
    """The Python stacks of the other threads that are in raydlio's code, equal ones merged.

    Those that only wait in one of the files `idle_in` are left out.
    """
    counts: Counter[str] = Counter()
    names: dict[str, str] = {}
    threads = {thread.ident: thread.name for thread in threading.enumerate()}
    for ident, frame in sys._current_frames().items():
        frames = traceback.extract_stack(frame)
        ours = [i for i, entry in enumerate(frames) if _is_ours(entry.filename)]
        if ours and ident != threading.get_ident() and frames[ours[-1]].filename not in idle_in:
            text = "".join(traceback.format_list(frames[ours[0] :]))
            counts[text] += 1
            names.setdefault(text, threads.get(ident, "main"))
    return "".join(
        f"Thread {names[text]}{f' and {count - 1} more' if count > 1 else ''}:\n{text}"
        for text, count in counts.items()
    )
