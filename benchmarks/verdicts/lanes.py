"""Processes that play scenarios side by side. One that hangs or dies is replaced."""

import collections
import contextlib
import multiprocessing
import signal
import time
import traceback
from dataclasses import replace
from multiprocessing.connection import wait

import psutil

from benchmarks.verdicts.playing import NotPlanted, Outcome, mount_point, play
from tests.support.slow_filesystem import unmount

_LIMIT_S = 120


def outcomes(stage, scenarios, lanes, work=play, limit_s=_LIMIT_S):
    """In the order in which they end."""
    waiting, running = collections.deque(scenarios), []
    try:
        for _ in range(min(lanes, len(waiting))):
            running.append(_Lane(stage, work))
            running[-1].begin(waiting.popleft())
        while running:
            wait([lane.pipe for lane in running], timeout=0.5)
            for lane in list(running):
                if outcome := lane.outcome(limit_s):
                    yield outcome
                    if waiting:
                        lane.begin(waiting.popleft())
                    else:
                        lane.end()
                        running.remove(lane)
    finally:
        for lane in running:
            lane.end()


class _Lane:
    def __init__(self, stage, work):
        self._stage, self._work, self._process = stage, work, None

    def begin(self, scenario):
        if not self._process:
            context = multiprocessing.get_context("spawn")
            self.pipe, theirs = context.Pipe()
            self._process = context.Process(target=_serve, args=(theirs, self._stage, self._work))
            self._process.start()
            theirs.close()
        self._scenario, self._began = scenario, time.monotonic()
        with contextlib.suppress(OSError):  # `outcome` tells of its death.
            self.pipe.send(scenario)

    def outcome(self, limit_s):
        """None while it is under way."""
        took_s = round(time.monotonic() - self._began, 1)
        try:
            if self.pipe.poll():
                return replace(self.pipe.recv(), took_s=took_s)
            if took_s < limit_s:
                return None
            said = f"hung for {limit_s} s"
        except (EOFError, OSError):
            said = "crashed: its process died"
        self.end()
        return Outcome(scenario=self._scenario, said=said, took_s=took_s)

    def end(self):
        """With its mount or proxy, since a process that waits for a mount cannot end."""
        if process := self._process:
            with contextlib.suppress(psutil.Error):
                for child in psutil.Process(process.pid).children(recursive=True):
                    with contextlib.suppress(psutil.Error):
                        child.kill()
            process.kill()
            process.join(10)
            self.pipe.close()
            self._process = None
            if (path := mount_point(self._stage, self._scenario)).name in _names_in(path.parent):
                unmount(path)


def _names_in(folder):
    """A mount whose server has died can be listed, but not looked up."""
    return {path.name for path in folder.iterdir()}


def _serve(pipe, stage, work):
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    stage.connect()
    with contextlib.suppress(EOFError):
        while scenario := pipe.recv():
            try:
                outcome = work(stage, scenario)
            except NotPlanted as error:
                outcome = Outcome(scenario=scenario, said=f"the fault never struck; {error}")
            except Exception as error:
                place = traceback.extract_tb(error.__traceback__)[-1]
                said = f"crashed at {place.filename}:{place.lineno}: {error!r}"
                outcome = Outcome(scenario=scenario, said=said)
            pipe.send(outcome)
