"""Progress on standard error: bars on a terminal, plain lines in a log."""

from __future__ import annotations

import contextlib
import sys
import threading
import time
from collections import deque
from collections.abc import Iterator
from typing import TextIO

from raydlio.metrics.progress import Observer, Progress
from raydlio.output.text import printable
from raydlio.units import format_rate, format_seconds

_LINE_INTERVAL_S = 10.0
_RECENT_S = 5.0
_SILENT_S = 2.0

_diverted: list[Observer] = []


class _Stage:
    def __init__(self, label: str) -> None:
        self.label, self.began = label, time.monotonic()
        self._moved = deque([(self.began, 0)])
        """The last few seconds' counts, each with the time at which it came."""

    def follow(self, progress: Progress) -> None:
        if progress.moved_bytes != self._moved[-1][1]:  # Counts arrive only with the heartbeats.
            self._moved.append((now := time.monotonic(), progress.moved_bytes))
            while len(self._moved) > 2 and self._moved[1][0] <= now - _RECENT_S:
                self._moved.popleft()

    def detail(self, progress: Progress) -> str:
        total = f"/{progress.total:,}" if progress.total else ""
        parts = [f"{progress.done:,}{total} {progress.unit}"] if progress.unit else []
        (began, before_bytes), (ended, moved_bytes) = self._moved[0], self._moved[-1]
        if self.is_silent(progress):
            return ", ".join([*parts, f"no data for {progress.silent_s:.0f} s"])
        if progress.au_percent is not None:
            parts.append(f"AU {progress.au_percent:.1f}%")
        if moved_bytes > before_bytes and ended > began:
            parts.append(format_rate((moved_bytes - before_bytes) / (ended - began)))
        return ", ".join(parts)

    def is_silent(self, progress: Progress) -> bool:
        """Requests wait, and no other rank has got any data meanwhile either."""
        return min(progress.silent_s, time.monotonic() - self._moved[-1][0]) >= _SILENT_S


class Lines(Observer):
    def __init__(self, stream: TextIO | None = None) -> None:
        self._stream = stream
        self._began = self._printed_at = time.monotonic()
        self._stage, self._was_silent = _Stage(""), False

    def progress(self, progress: Progress) -> None:
        if progress.label != self._stage.label:
            self._stage = _Stage(progress.label)
            self.note(progress.label)
        self._stage.follow(progress)
        was_silent, self._was_silent = self._was_silent, self._stage.is_silent(progress)
        fell_silent = self._was_silent and not was_silent
        if fell_silent or time.monotonic() - self._printed_at >= _LINE_INTERVAL_S:
            waited = f"for {format_seconds(time.monotonic() - self._stage.began)}"
            self.note(f"{progress.label}: {self._stage.detail(progress) or waited}")

    def note(self, text: str) -> None:
        self._printed_at = time.monotonic()
        with contextlib.suppress(OSError):  # A closed log must not cost the run its result.
            line = f"[{self._printed_at - self._began:6.1f} s] {printable(text)}"
            print(line, file=self._stream or sys.stderr, flush=True)


class Bars(Observer):
    def __init__(self) -> None:
        from rich import progress as columns
        from rich.console import Console

        self.bars = columns.Progress(
            columns.SpinnerColumn(),
            columns.TextColumn("{task.description}", markup=False),
            columns.BarColumn(),
            columns.TextColumn("{task.fields[detail]}", markup=False),
            columns.TimeElapsedColumn(),
            console=Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        )
        self._stage = _Stage("")

    def progress(self, progress: Progress) -> None:
        if progress.label != self._stage.label:
            self._stage = _Stage(progress.label)
            for task in self.bars.task_ids:
                self.bars.remove_task(task)
            self.bars.add_task(progress.label, total=progress.total or None, detail="")
        self._stage.follow(progress)
        detail = self._stage.detail(progress)
        self.bars.update(self.bars.task_ids[0], completed=progress.done, detail=detail)

    def note(self, text: str) -> None:
        self.bars.console.print(printable(text), markup=False, highlight=False, emoji=False)


def divert(observer: Observer) -> None:
    """In a Ray job, whose progress is shown on the machine that follows it."""
    _diverted[:] = [observer]


@contextlib.contextmanager
def showing(progress: bool | Observer) -> Iterator[Observer]:
    if isinstance(progress, Observer):
        yield progress
    elif not progress:
        yield Observer()
    elif _diverted:
        yield _diverted[0]
    # Jobs side by side would draw over each other's bars.
    elif sys.stderr.isatty() and threading.current_thread() is threading.main_thread():
        observer = Bars()
        with observer.bars:
            yield observer
    else:
        yield Lines()
