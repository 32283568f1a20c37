"""A thread that summarizes reads and samples the host, so that the timed threads need not."""

from __future__ import annotations

import contextlib
import threading

from raydlio.metrics.reads import ReadLog
from raydlio.metrics.usage import HostSample
from raydlio.rank.kernel import HostMeter

_INTERVAL_S = 0.5
_MAX_SAMPLES = 480


class Recorder:
    """Runs for one epoch. Only one rank of each host samples that host."""

    def __init__(self, log: ReadLog, samples_host: bool) -> None:
        self._log = log
        self._meter: HostMeter | None = None
        if samples_host:
            with contextlib.suppress(OSError):  # A sandbox may hide parts of /proc.
                self._meter = HostMeter()
        self._samples: list[HostSample] = []
        self._stopped = threading.Event()
        self._thread = threading.Thread(target=self._work, name="recorder", daemon=True)

    def start(self) -> None:
        self._sample()
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()
        self._sample()

    def host_samples(self, origin: float) -> tuple[HostSample, ...]:
        return tuple(sample._replace(at_s=sample.at_s - origin) for sample in self._samples)

    def _work(self) -> None:
        ticks, every = 0, 1
        while not self._stopped.wait(_INTERVAL_S):
            self._log.fold()
            ticks += 1
            if ticks % every == 0:
                self._sample()
            if len(self._samples) > _MAX_SAMPLES:  # They are running totals, so this loses none.
                del self._samples[1::2]
                every *= 2

    def _sample(self) -> None:
        if self._meter:
            with contextlib.suppress(OSError):
                self._samples.append(self._meter.sample())
